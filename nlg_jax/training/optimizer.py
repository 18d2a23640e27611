"""Builds the Optax optimizer and the learning-rate schedule from a `TrainConfig`.

Checkpoints store each array of the optimizer state under its path. The names and the nesting of the
transformations below are therefore part of the checkpoint format.
"""

import jax
import jax.numpy as jnp
import optax

from nlg_jax.models.params import Params
from nlg_jax.training.config import TrainConfig

ADAM_UPDATE_RMS = 0.2  # The typical RMS of an Adam update (Liu et al., 2025).


def create_learning_rate_schedule(config: TrainConfig) -> optax.Schedule:
    """Creates a linear warmup followed by `config.decay`.

    Args:
        config: A config in which `learning_rate` is set.

    Returns:
        A function from the number of completed steps to the learning rate of the next step. The
        rate is above 0 at both the first and the last step.
    """
    peak_rate, warmup_steps = config.learning_rate, config.warmup_steps
    assert peak_rate is not None

    def warmup_schedule(step: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        return peak_rate * (step + 1) / max(warmup_steps, 1)

    def inverse_sqrt_schedule(step: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        return peak_rate * jnp.sqrt(warmup_steps / (warmup_steps + step + 1))

    decay_steps = config.steps - warmup_steps
    match config.decay:
        case "linear":
            decay_schedule = optax.linear_schedule(peak_rate, 0, decay_steps)
        case "cosine":
            decay_schedule = optax.cosine_decay_schedule(peak_rate, decay_steps)
        case "inverse_sqrt":
            decay_schedule = inverse_sqrt_schedule
        case _:
            decay_schedule = optax.constant_schedule(peak_rate)
    return optax.join_schedules([warmup_schedule, decay_schedule], [warmup_steps])


def create_optimizer(
    config: TrainConfig, embedding_paths: frozenset[str] = frozenset()
) -> optax.GradientTransformation:
    """Creates AdamW, Adafactor or Muon, with gradient clipping and decoupled weight decay.

    All three take learning rates on Adam's scale, and shrink each matrix by the fraction
    `learning_rate * weight_decay` per step.

    Args:
        config: A config in which `learning_rate` is set.
        embedding_paths: The paths of the embeddings and LM heads, which Muon leaves to Adam.

    Returns:
        An optimizer for a flat dictionary of parameters.
    """
    if config.optimiser == "adamw":
        preconditioner = optax.scale_by_adam()
    elif config.optimiser == "muon":
        preconditioner = _scale_by_muon_and_adam(embedding_paths)
    else:
        # Without parameter scaling, Adafactor takes Adam's learning rates. It negates its updates
        # even without a learning rate, so undo that: the last stage below negates them.
        adafactor = optax.adafactor(learning_rate=None, multiply_by_parameter_scale=False)
        preconditioner = optax.chain(adafactor, optax.scale(-1))
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.named_chain(
        ("clip", clip),
        ("direction", preconditioner),
        ("decay", optax.add_decayed_weights(config.weight_decay, mask=_make_weight_decay_mask)),
        ("rate", optax.scale_by_learning_rate(create_learning_rate_schedule(config))),
    )


def _scale_by_muon_and_adam(embedding_paths: frozenset[str]) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the hidden weight matrices, and Adam for other parameters.

    Muon's updates are scaled to the RMS of Adam's (Liu et al., 2025, eq. 4), so that both share one
    learning rate.

    `optax.contrib.muon(consistent_rms=0.2)` gives the same matrix updates, but is not a drop-in
    replacement. Its single `nesterov` flag applies to both branches, so it would either turn Adam
    into NAdam or remove Muon's Nesterov momentum. It also nests Adam's state under other checkpoint
    keys. Its RMS scaling is not exported separately, so only that product is computed here.
    """

    def label_params(params: Params) -> dict[str, str]:
        labels = {}
        for path, param in params.items():
            is_matrix = param.ndim == 2 and min(param.shape) > 1
            labels[path] = "muon" if is_matrix and path not in embedding_paths else "adam"
        return labels

    def get_dimension_numbers(params: optax.Params) -> optax.Params:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), params)

    def scale_to_adam_rms(update: jax.Array, param: jax.Array | None) -> jax.Array:
        del param
        return ADAM_UPDATE_RMS * max(update.shape) ** 0.5 * update

    muon = optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=get_dimension_numbers),
        optax.stateless_with_tree_map(scale_to_adam_rms),
    )
    return optax.partition({"muon": muon, "adam": optax.scale_by_adam()}, label_params)


def _make_weight_decay_mask(params: optax.Params) -> optax.Params:
    """Excludes biases and normalization scales, which have one dimension."""
    return jax.tree.map(lambda param: param.ndim > 1, params)
