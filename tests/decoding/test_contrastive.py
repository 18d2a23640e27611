"""Contrastive search and contrastive decoding against uncached NumPy implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from tests import reference_gpt2
from tests.reference_decoders import (
    get_token_lists,
    make_constant_model,
    pad_prompts,
    run_decoder,
    run_reference_beam_search,
)

PROMPTS = [[5, 6], [7, 8, 9, 10, 0]]


def compute_next_log_probs(weights, tokens, temperature=1):
    _, logits = reference_gpt2.forward(weights, tokens)
    return reference_gpt2.log_softmax(logits[-1] / temperature)


def run_reference_contrastive_search(weights, prompt, k, alpha, max_new_tokens):
    tokens = list(prompt)
    for _ in range(max_new_tokens):
        probs = np.exp(compute_next_log_probs(weights, tokens))
        scores = {}
        for token in np.argsort(-probs)[:k].tolist():
            hidden_states, _ = reference_gpt2.forward(weights, [*tokens, token])
            hidden_states /= np.linalg.norm(hidden_states, axis=1, keepdims=True)
            penalty = max(hidden_states[:-1] @ hidden_states[-1])
            scores[token] = (1 - alpha) * probs[token] - alpha * penalty
        tokens.append(max(scores, key=scores.get))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("k", "alpha"), [(4, 0.6), (4, 0.9), (4, 0), pytest.param(1, 0.6, marks=pytest.mark.slow)]
)
def test_contrastive_search_matches_the_uncached_reference(lm, k, alpha):
    weights = reference_gpt2.create_weights()
    decoded = run_decoder(lm.model, PROMPTS, nlg.contrastive_search(k, alpha), max_new_tokens=20)
    actual = get_token_lists(decoded)
    assert actual == [
        run_reference_contrastive_search(weights, prompt, k, alpha, 20) for prompt in PROMPTS
    ]
    # With one candidate, the reference is greedy search.
    greedy = [run_reference_contrastive_search(weights, prompt, 1, 0, 20) for prompt in PROMPTS]
    assert (actual == greedy) == (k == 1 or alpha == 0)


@jax.tree_util.register_static
class FixedHiddenStateModel:
    """p = [0.6, 0.3, 0.1]. Tokens 0 and 1 have cosine similarities 0.9 and 0.2 with the prompt."""

    vocab_size = 3
    context_length = None

    def prefill(self, prompt, *, width, capacity):
        # The hidden state of the padding is almost equal to that of token 1.
        return (), jnp.where(prompt.mask[..., None], jnp.array([1.0, 0]), jnp.array([0.2, 0.98]))

    def predict(self, state):
        return jnp.log(jnp.array([[[0.6, 0.3, 0.1]]]))

    def explore(self, state, candidates):
        return jnp.array([[0.9, 0.19**0.5], [0.2, 0.96**0.5]])[candidates], lambda indices: ()


FIXED_HIDDEN_STATE_MODEL = FixedHiddenStateModel()


@pytest.mark.parametrize(("alpha", "token"), [(0.6, 1), (0.31, 1), (0.29, 0)])
def test_contrastive_search_weights_probabilities_and_ignores_padding(alpha, token):
    tokens, mask = pad_prompts([[2]], padded_length=3)
    keys = nlg.example_keys(0, [0])
    decoder = nlg.contrastive_search(2, alpha)
    decoded = nlg.decode(FIXED_HIDDEN_STATE_MODEL, tokens, mask, keys, decoder, max_new_tokens=1)
    assert get_token_lists(decoded) == [[token]]


def test_contrastive_search_requires_hidden_states():
    with pytest.raises(nlg.InputError, match="hidden states, which FunctionModel does not expose"):
        run_decoder(make_constant_model([0.5, 0.5]), [[0]], "contrastive_search", max_new_tokens=1)


@pytest.mark.parametrize(
    "amateur_context", ["last_token", pytest.param("prompt", marks=pytest.mark.slow)]
)
def test_contrastive_decoding_matches_the_uncached_reference(lm, tmp_path, amateur_context):
    amateur = nlg.load(reference_gpt2.write_gpt2(tmp_path, seed=1)).model
    expert_weights = reference_gpt2.create_weights(0)
    amateur_weights = reference_gpt2.create_weights(1)

    def compute_step_scores(prompt, tokens):
        amateur_prompt = prompt[-1:] if amateur_context == "last_token" else prompt
        expert_log_probs = compute_next_log_probs(expert_weights, prompt + tokens)
        amateur_log_probs = compute_next_log_probs(amateur_weights, amateur_prompt + tokens, 0.5)
        is_plausible = np.exp(expert_log_probs) >= 0.1 * np.exp(expert_log_probs.max())
        return np.where(is_plausible, expert_log_probs - amateur_log_probs, -np.inf)

    # The end token is one that the search generates, so that the results differ in length.
    _, best_tokens = run_reference_beam_search(compute_step_scores, PROMPTS[0], 3, 4)[0]
    end_tokens = best_tokens[-1:]
    decoder = nlg.contrastive_decoding(amateur, beams=3, n_best=3, amateur_context=amateur_context)
    decoded = run_decoder(lm.model, PROMPTS, decoder, max_new_tokens=12, end_tokens=end_tokens)
    decoded = jax.device_get(decoded)
    for row, prompt in enumerate(PROMPTS):
        expected = run_reference_beam_search(
            compute_step_scores, prompt, 3, 12, end_tokens, lambda score, length: score
        )
        actual_tokens = [get_token_lists(decoded, rank)[row] for rank in range(3)]
        assert actual_tokens == [tokens for _, tokens in expected]
        np.testing.assert_allclose(decoded.score[row], [score for score, _ in expected], atol=1e-3)


@pytest.mark.parametrize(
    ("alpha", "min_new_tokens", "token"), [(0.1, 0, 1), (1, 0, 0), (1, 1, 1), (0, 0, 2)]
)
def test_plausibility_constraint_applies_to_the_transformed_expert(alpha, min_new_tokens, token):
    expert_probs = [0.6, 0.35, 0.05]
    amateur = make_constant_model([0.7, 0.299, 0.001])
    decoder = nlg.contrastive_decoding(amateur, alpha=alpha, beams=1, amateur_temperature=1)
    options = {"max_new_tokens": 1, "min_new_tokens": min_new_tokens, "end_tokens": [0]}
    decoded = run_decoder(make_constant_model(expert_probs), [[0]], decoder, **options)
    assert get_token_lists(decoded) == [[token]]
    assert decoded.log_prob.item() == pytest.approx(np.log(expert_probs[token]), abs=1e-5)


def test_amateur_with_a_different_vocab_size_raises():
    decoder = nlg.contrastive_decoding(make_constant_model([0.5, 0.5]))
    with pytest.raises(nlg.InputError, match="vocab_size=3 and the amateur has vocab_size=2"):
        run_decoder(make_constant_model([0.2, 0.3, 0.5]), [[0]], decoder, max_new_tokens=1)
