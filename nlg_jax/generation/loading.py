"""Creates models from a checkpoint or with random weights."""

import dataclasses
import numbers
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nlg_jax.checkpoints.model_sources import open_model
from nlg_jax.core.errors import InputError, make_unknown_name_error
from nlg_jax.core.spec_parser import parse_spec
from nlg_jax.generation.sharding import get_model_shardings
from nlg_jax.generation.tokenized_model import TokenizedModel
from nlg_jax.models.attention_backend import (
    check_backend_name,
    resolve_attention_backend,
    with_attention_backend,
)
from nlg_jax.models.baselines.count_based import CountBasedConfig
from nlg_jax.models.config import ModelConfig
from nlg_jax.models.params import create_abstract_model
from nlg_jax.ops.platform import get_platform_defaults
from nlg_jax.runtime.compilation_cache import enable_compilation_cache
from nlg_jax.runtime.mesh import create_mesh

if TYPE_CHECKING:
    from nlg_jax.text.seq2seq_processor import Seq2SeqProcessor

DTYPES = ("auto", "float32", "bfloat16")


def load_pretrained[ModelT: TokenizedModel](
    model_class: type[ModelT],
    source: str,
    *,
    revision: str,
    dtype: DTypeLike,
    attention_backend: str,
    shards: int,
    max_source_length: int,
) -> ModelT:
    """Implements `nlg_jax.load`, which documents the arguments, and returns a `model_class`."""
    dtype = _parse_dtype(dtype)
    check_backend_name(attention_backend)
    mesh = create_mesh(shards)
    enable_compilation_cache()
    checkpoint = open_model(source, revision)
    metadata = checkpoint.metadata
    processor = metadata.seq2seq_processor
    if max_source_length:
        processor = _set_max_source_length(processor, max_source_length)
    if dtype == "auto":
        dtype = get_platform_defaults().half_precision_dtype
        if dtype != "float32" and jnp.dtype(checkpoint.stored_dtype).itemsize != 2:
            dtype = "float32"
    abstract_model = create_abstract_model(metadata.architecture)
    backend = resolve_attention_backend(attention_backend, abstract_model, dtype)
    shardings = get_model_shardings(mesh, abstract_model) if shards > 1 else None
    model = checkpoint.read_model(jnp.dtype(dtype), shardings)
    return model_class(
        model=with_attention_backend(model, backend),
        tokenizer=metadata.tokenizer,
        start_token=metadata.start_token,
        end_tokens=metadata.end_tokens,
        always_start=metadata.add_start_token,
        name=source,
        revision=checkpoint.revision,
        dtype=dtype,
        shards=shards,
        processor=processor,
        generation_config=metadata.generation_config,
        architecture=metadata.architecture,
    )


def create_model(
    architecture: str | ModelConfig,
    *,
    dtype: DTypeLike = "auto",
    seed: int = 0,
    attention_backend: str = "auto",
) -> Any:
    """Creates a randomly initialized model, for `decode`, `check_model` and benchmarks.

    Args:
        architecture: A spec, such as "llama(hidden_size=2048, num_hidden_layers=16)".
        dtype: As for `load`. "auto" is float32 on a CPU and bfloat16 on an accelerator.
        seed: The random seed of the weights.
        attention_backend: As for `load`.

    Returns:
        The model, which is a pytree of its weights. It has no tokenizer.

    Raises:
        InputError: An argument is invalid, or the architecture is a count-based model.
    """
    config = parse_spec(architecture, ModelConfig)  # type: ignore[type-abstract]
    if isinstance(config, CountBasedConfig):
        raise InputError(
            f"{config.name} is fitted by counting, so it has no random weights. Use nlg.train."
        )
    if not isinstance(seed, numbers.Integral):
        raise InputError(f"seed must be an integer, not {seed!r:.80}.")
    dtype = _parse_dtype(dtype)
    if dtype == "auto":
        dtype = get_platform_defaults().half_precision_dtype
    backend = resolve_attention_backend(attention_backend, create_abstract_model(config), dtype)
    enable_compilation_cache()

    @jax.jit  # Fuses the cast, so that no float32 copy of the model is allocated.
    def init_model(key: jax.Array) -> Any:
        return jax.tree.map(lambda weight: weight.astype(dtype), config.build(nnx.Rngs(key)))

    return with_attention_backend(init_model(jax.random.key(seed)), backend)


def _parse_dtype(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise make_unknown_name_error("dtype", name, DTYPES)
    return name


def _set_max_source_length(
    processor: Seq2SeqProcessor | None, max_source_length: int
) -> Seq2SeqProcessor:
    if processor is None or not isinstance(max_source_length, int) or max_source_length < 0:
        raise InputError(
            f"max_source_length={max_source_length!r:.80} is invalid. It must be a non-negative "
            "number of tokens, and applies only to a conditional model."
        )
    preprocessing = dataclasses.replace(
        processor.preprocessing, max_source_length=max_source_length
    )
    return dataclasses.replace(processor, preprocessing=preprocessing)
