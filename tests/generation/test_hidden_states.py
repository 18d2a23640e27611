"""The `layer` argument of `hidden_states`. `tests/parity` compares the values with transformers."""

import dataclasses

import numpy as np
import pytest

import nlg_jax as nlg
from tests import checkpoint_fixtures, reference_gpt2


def test_first_layer_of_a_causal_model_is_the_embeddings(lm):
    weights = reference_gpt2.create_weights()
    _, actual = lm.hidden_states(["a longer text", "abc"], layer=0)
    expected = weights["wte.weight"][[*b"abc"]] + weights["wpe.weight"][:3]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_last_layer_of_a_causal_model_includes_the_final_norm(lm):
    [actual] = lm.hidden_states("abc", layer=len(lm.model.blocks))
    expected, _ = reference_gpt2.forward(reference_gpt2.create_weights(), [*b"abc"])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_first_layer_of_an_encoder_does_not_depend_on_other_tokens(tmp_path):
    lm = nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, "bert"))
    first, second = lm.hidden_states(["ab", "ac"], layer=0)
    np.testing.assert_allclose(first[0], second[0], atol=1e-6)
    assert np.abs(first[1] - second[1]).max() > 0.1


@pytest.mark.parametrize("layer", [-1, 99, 1.0, "1"])
def test_invalid_layer_raises(lm, layer):
    with pytest.raises(nlg.InputError, match=r"has the layers 0 to \d, but layer="):
        lm.hidden_states("abc", layer=layer)


def test_layer_of_a_model_without_blocks_raises(lm):
    model = nlg.FunctionModel(lambda table, tokens: table[tokens], np.eye(257), vocab_size=257)
    with pytest.raises(nlg.InputError, match="only its final hidden states"):
        dataclasses.replace(lm, model=model).hidden_states("abc", layer=0)
