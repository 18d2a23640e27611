"""Gibbs sampling on a masked language model with a known joint distribution."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from tests.reference_decoders import make_constant_model, run_decoder

MASK_TOKEN = 3
CLOSING_TOKEN = 4
JOINT = np.array([[0.30, 0.05, 0.10], [0.02, 0.20, 0.08], [0.05, 0.05, 0.15]])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TwoTokenMaskedModel:
    """Predicts the exact conditionals of `joint` for the two tokens before the closing token."""

    joint: jax.Array
    mask_token = MASK_TOKEN
    closing_token = CLOSING_TOKEN
    special_tokens = (MASK_TOKEN, CLOSING_TOKEN)
    vocab_size = 5
    context_length = 8

    def fill(self, tokens, mask, positions):
        def predict_row(tokens, length, position):
            first, second, last = jax.lax.dynamic_slice(tokens, (length - 3,), (3,))
            is_first = position == length - 3
            table = jnp.where(is_first, self.joint.T, self.joint)
            # The row of the mask token holds the marginal distribution.
            probs = jnp.vstack([table, table.sum(axis=0)])[jnp.where(is_first, second, first)]
            is_valid_input = (last == CLOSING_TOKEN) & (tokens[position] == MASK_TOKEN)
            return jnp.where(is_valid_input, jnp.log(jnp.append(probs, jnp.ones(2))), jnp.nan)

        return jax.vmap(predict_row)(tokens, mask.sum(axis=1), positions)


def run_gibbs(decoder, joint=JOINT):
    model = TwoTokenMaskedModel(jnp.asarray(joint))
    decoded = run_decoder(model, [[0], [1, 2, 0]], decoder, max_new_tokens=2, num_samples=2000)
    return jax.device_get(decoded)


def estimate_joint(decoder):
    decoded = run_gibbs(decoder)
    assert (decoded.finish == nlg.Finish.LENGTH).all()
    assert np.isnan(decoded.log_prob).all()
    pair_ids = decoded.tokens @ [3, 1]
    return np.bincount(pair_ids.ravel(), minlength=9).reshape(3, 3) / pair_ids.size


@pytest.mark.parametrize("iterations", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_samples_match_the_joint_and_remaining_masks_are_filled(iterations):
    np.testing.assert_allclose(estimate_joint(nlg.gibbs(iterations)), JOINT, atol=0.025)


@pytest.mark.slow
def test_top_k_applies_after_the_burn_in():
    # Given either token, the most probable value of the other is the same token.
    assert np.trace(estimate_joint(nlg.gibbs(30, burn_in=20, k=1))) == pytest.approx(1)


@pytest.mark.slow
def test_temperature_applies_to_the_joint():
    expected = JOINT**0.5 / np.sum(JOINT**0.5)
    np.testing.assert_allclose(estimate_joint("temperature(2) + gibbs(30)"), expected, atol=0.025)


def test_nan_logits_fail_the_row():
    decoded = run_gibbs("gibbs(3)", np.full((3, 3), np.nan))
    assert (decoded.finish == nlg.Finish.FAILED).all()
    assert (decoded.length == 0).all()


@pytest.mark.parametrize(
    ("decoder", "options", "message"),
    [
        ("beam(2)", {}, "beam generates from left to right.*Use gibbs"),
        ("top_p(0.9)", {}, "Use gibbs"),
        ("no_repeat_ngram(2) + gibbs", {}, r"no_repeat_ngram\(2\) requires left-to-right"),
        ("gibbs", {"trace": True}, "no trace"),
        ("gibbs", {"max_new_tokens": 7}, "past the context of 7"),
    ],
)
def test_unsupported_decoder_or_option_raises(decoder, options, message):
    with pytest.raises(nlg.InputError, match=message):
        run_decoder(TwoTokenMaskedModel(JOINT), [[0]], decoder, **{"max_new_tokens": 2} | options)


def test_autoregressive_model_raises():
    with pytest.raises(nlg.InputError, match="gibbs needs a masked language model"):
        run_decoder(make_constant_model([0.5, 0.5]), [[0]], "gibbs", max_new_tokens=2)
