"""Stop strings: the automaton, each kind of search, and truncation of the text."""

import itertools

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.decoding.stop_automaton import MATCHED, ROOT, TEXT_START, build_stop_automaton
from nlg_jax.generation.outputs import count_tokens_in_prefix
from nlg_jax.text.token_bytes import get_token_bytes
from nlg_jax.text.vocabulary import train_vocabulary
from tests import checkpoint_fixtures, reference_decoders

VOCABULARY = ["<s>", "a", "b", "ab", "ba", "\n", "a\n", "\n\nb", " a"]
LOGITS_TABLE = reference_decoders.make_random_table(3, len(VOCABULARY), scale=1.0)
STOP_STRINGS = ["\n\n", "aba"]


class ToyTokenizer(nlg.Tokenizer):
    """A tokenizer over `VOCABULARY`. Like SentencePiece, it drops a text's leading space."""

    vocab_size = len(VOCABULARY)
    fingerprint = "toy"

    def encode(self, text):
        return [VOCABULARY.index(character) for character in text]

    def decode(self, tokens):
        return "".join(VOCABULARY[token] for token in tokens if token).removeprefix(" ")

    def save(self, directory):
        pass


@pytest.fixture(scope="module")
def toy_lm():
    model = reference_decoders.make_table_model(LOGITS_TABLE)
    return nlg.TextModel(model, ToyTokenizer(), start_token=0, end_tokens=(0,))


def has_stop_string(tokens):
    text = "".join(VOCABULARY[token] for token in tokens)
    return any(string in text for string in STOP_STRINGS)


@pytest.mark.parametrize("seed", range(20))
def test_automaton_matches_substring_search(seed):
    random = np.random.default_rng(seed)

    def sample_string(min_length, max_length):
        return "".join(random.choice([*"ab é"], random.integers(min_length, max_length + 1)))

    stop_strings = [sample_string(2, 5) for _ in range(3)]
    token_bytes = [sample_string(1, 4).encode() for _ in range(30)]
    token_bytes += [b"\xc3", b"\xa9", b"", b"", b""]
    token_classes, transitions, _ = build_stop_automaton(
        stop_strings, token_bytes, start_token=0, strips_first_space=True
    )
    for initial_state, _ in itertools.product((ROOT, TEXT_START), range(50)):
        state = initial_state
        text = b""
        for token in random.integers(len(token_bytes), size=8):
            state = transitions[state, token_classes[token]]
            text += token_bytes[token]
            decoded_text = text.removeprefix(b" ") if initial_state == TEXT_START else text
            expected = any(string.encode() in decoded_text for string in stop_strings)
            assert (state == MATCHED) == expected


def test_sample_is_the_unstopped_sample_truncated_at_its_first_stop_string(toy_lm):
    prompts = ["", "a", "ab"] * 10
    stop_strings = [*STOP_STRINGS, " ab"]
    options = {"max_new_tokens": 5, "batch_size": 8}
    unstopped_results = toy_lm.generate(prompts, "sample", trace=True, **options)
    results = toy_lm.generate(prompts, "sample", stop_strings=stop_strings, **options)
    assert {result.finish_reason for result in results} == {"stop_string", "end_token", "length"}
    for result, unstopped in zip(results, unstopped_results, strict=True):
        prompt_tokens = toy_lm.encode(unstopped.prompt)
        for length in range(1, len(unstopped.tokens) + 1):
            text = toy_lm.tokenizer.decode_continuation(prompt_tokens, unstopped.tokens[:length])
            stop_indices = [text.find(string) for string in stop_strings if string in text]
            if stop_indices:
                break
        assert result.tokens == unstopped.tokens[:length]
        assert result.text == text[: min(stop_indices, default=None)]
        assert result.finish_reason == ("stop_string" if stop_indices else unstopped.finish_reason)
        expected_log_prob = unstopped.trace.model.log_prob[:length].sum()
        assert result.log_prob == pytest.approx(expected_log_prob, abs=1e-4)


def run_reference_beam_search(prompt, num_beams, max_new_tokens):
    """Returns the best token lists by mean log-probability. A stop string finishes a hypothesis."""
    get_logits = reference_decoders.make_table_logits_fn(LOGITS_TABLE)
    get_log_probs = reference_decoders.make_log_prob_fn(get_logits)

    def is_finished(tokens):
        return tokens[-1] == 0 or has_stop_string(tokens) or len(tokens) == max_new_tokens

    live = [(0.0, [])]
    finished = []
    for _ in range(max_new_tokens):
        candidates = [
            (score + log_prob, [*tokens, token])
            for score, tokens in live
            for token, log_prob in enumerate(get_log_probs(prompt, tokens))
        ]
        candidates.sort(reverse=True)
        finished += [
            (score, tokens) for score, tokens in candidates[:num_beams] if is_finished(tokens)
        ]
        live = [(score, tokens) for score, tokens in candidates if not is_finished(tokens)]
        live = live[:num_beams]
    finished.sort(key=lambda hypothesis: -hypothesis[0] / len(hypothesis[1]))
    return [tokens for _, tokens in finished[:num_beams]]


def test_beam_search_treats_a_stop_string_as_an_end_token(toy_lm):
    prompts = [[token] for token in range(1, len(VOCABULARY))]
    results = toy_lm.generate(
        prompts, "beam(3, n_best=3)", max_new_tokens=6, stop_strings=STOP_STRINGS
    )
    assert "stop_string" in {result.finish_reason for result in results}
    for index, prompt in enumerate(prompts):
        actual = [result.tokens for result in results if result.id == index]
        assert actual == run_reference_beam_search(prompt, num_beams=3, max_new_tokens=6)


def test_min_new_tokens_bans_the_tokens_that_complete_a_stop_string(toy_lm):
    options = {"max_new_tokens": 12, "min_new_tokens": 6, "stop_strings": STOP_STRINGS}
    results = toy_lm.generate(["a"] * 30, "sample", **options)
    assert not any(has_stop_string(result.tokens[:6]) for result in results)
    assert min(len(result.tokens) for result in results) == 7


@pytest.mark.slow
def test_conditional_model_stops_at_a_stop_string(tmp_path):
    lm = nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, "t5"))
    options = {"max_new_tokens": 12, "end_tokens": []}
    [unstopped] = lm.generate("abc", "sample", **options)
    stop_string = next(character for character in unstopped.text[2:] if character.isascii())
    [result] = lm.generate("abc", "sample(draft_tokens=2)", stop_strings=stop_string, **options)
    assert result.text == unstopped.text.partition(stop_string)[0]
    assert len(result.tokens) < 12


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


def test_text_token_count_matches_a_linear_scan():
    text = "é🙂 a🙂🙂bé"
    tokens = list(text.encode())
    for prefix in (text[:length] for length in range(len(text) + 1)):
        assert count_tokens_in_prefix(prefix, tokens, decode_bytes) == len(prefix.encode())


def test_text_token_count_decodes_a_logarithmic_number_of_prefixes():
    decoded_lengths = []

    def decode(tokens):
        decoded_lengths.append(len(tokens))
        return decode_bytes(tokens)

    assert count_tokens_in_prefix("ab", list(b"ab." * 1000), decode) == 2
    assert len(decoded_lengths) < 20


def test_token_bytes_concatenate_to_the_text_with_byte_fallback():
    tokenizer = train_vocabulary(["the cat sat on the mat"] * 9, nlg.VocabularyConfig(size=280))
    token_bytes = get_token_bytes(tokenizer, tokenizer.vocab_size)
    text = "the 🙂 mät\n"
    assert b"".join(token_bytes[token] for token in tokenizer.encode(text)) == text.encode()


@pytest.mark.parametrize(
    ("stop_strings", "message"),
    [
        pytest.param(["a", ""], "empty string", id="empty_element"),
        pytest.param("", "empty string", id="empty"),
        pytest.param([10], "end_tokens", id="token_id"),
        pytest.param("x" * 10_001, "limit", id="too_long"),
    ],
)
def test_invalid_stop_strings_raise(lm, stop_strings, message):
    with pytest.raises(nlg.InputError, match=message):
        lm.generate("a", max_new_tokens=2, stop_strings=stop_strings)
