"""The text API on tiny checkpoints of the pretrained model families."""

import json

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from tests import checkpoint_fixtures, reference_gpt2
from tests.checkpoint_fixtures import END, START

CHAT_TEMPLATE = """\
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
{{ bos_token }}{{ message.role }} {{ message.content | tojson }}
{% endfor %}
{% if add_generation_prompt %}reply{% endif %}"""


def load_chat_model(directory, template):
    checkpoint_fixtures.write_checkpoint(directory, "llama", num_hidden_layers=1)
    (directory / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    (directory / "chat_template.jinja").write_text(template)
    return nlg.load(directory)


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    directory = tmp_path_factory.mktemp("roberta")
    return nlg.load(checkpoint_fixtures.write_checkpoint(directory, "roberta", num_hidden_layers=1))


@pytest.mark.slow
def test_forced_tokens_always_apply_but_search_settings_need_the_checkpoint_decoder(tmp_path):
    forced_tokens = {"forced_bos_token_id": START, "forced_eos_token_id": END}
    search_settings = {"num_beams": 2, "no_repeat_ngram_size": 1, "max_length": 7}
    lm = nlg.load(
        checkpoint_fixtures.write_checkpoint(tmp_path, "bart", **forced_tokens, **search_settings)
    )
    [greedy] = lm.generate("abc", max_new_tokens=6)
    assert (greedy.tokens[0], greedy.tokens[-1], greedy.finish_reason) == (START, END, "length")
    assert greedy.text == lm.tokenizer.decode(greedy.tokens[1:-1])
    explicit_spec = 'no_repeat_ngram(1) + beam(2, stopping="heuristic")'
    [expected] = lm.generate("abc", explicit_spec, max_new_tokens=6)
    assert lm.generate("abc", "checkpoint") == [expected]
    assert len(set(greedy.tokens)) < len(set(expected.tokens)) == 6
    with pytest.raises(nlg.InputError, match="stands alone"):
        lm.generate("abc", "top_k(3) + checkpoint")


def test_chat_template_applies_only_with_chat_true(tmp_path):
    lm = load_chat_model(tmp_path, CHAT_TEMPLATE)
    content = "é<{{1}}"
    messages = [{"role": "user", "content": content}]
    rendered = '<s>user "é<{{1}}"\nreply'
    assert lm.chat_prompt(content) == lm.chat_prompt(messages) == rendered
    options = {"decoder": "greedy(draft_tokens=0)", "max_new_tokens": 4}
    from_string, from_messages = lm.generate([content, messages], chat=True, **options)
    expected, untemplated = lm.generate([rendered, content], **options)
    assert from_string.log_prob == from_messages.log_prob == expected.log_prob
    assert untemplated.log_prob != expected.log_prob
    assert (from_string.prompt, from_messages.prompt) == (content, rendered)


def test_chat_prompt_gets_no_extra_start_token(tmp_path):
    lm = load_chat_model(tmp_path, "{{ messages[0].content }}")
    assert lm.encode_prompt(lm.chat_prompt("a")) == [ord("a")]
    assert lm.encode_prompt("a") == [START, ord("a")]


def test_scored_continuation_gets_no_prefix_space(tmp_path):
    path = checkpoint_fixtures.write_checkpoint(tmp_path, "llama") / "tokenizer.json"
    normalizer = {"normalizer": {"type": "Prepend", "prepend": " "}}
    path.write_text(json.dumps(json.loads(path.read_text()) | normalizer))
    lm = nlg.load(tmp_path)
    [scores] = lm.score([" b"], prompts=["a"])
    assert lm.encode(" b") == list(b"  b")
    assert scores.tokens.tolist() == list(b" b")


@pytest.mark.parametrize(
    ("template", "conversation", "message"),
    [
        (CHAT_TEMPLATE, [{"role": "tool", "content": ""}], "No tools"),
        (CHAT_TEMPLATE, [1, 2], "a list of messages"),
        ("{{ messages.__class__.__mro__ }}", "a", "unsafe"),
        ("{{ messages.append(1) }}", "a", "unsafe"),
        ("{% for %}", "a", "Cannot read the chat template"),
        ("", "a", "no chat template"),
    ],
    ids=["raise_exception", "not_messages", "dunder", "mutation", "syntax_error", "empty"],
)
def test_invalid_conversation_or_template_raises(tmp_path, template, conversation, message):
    with pytest.raises(nlg.InputError, match=message):
        load_chat_model(tmp_path, template).generate([conversation], chat=True)


@pytest.mark.slow
def test_gibbs_result_is_independent_of_the_batch(roberta):
    options = {"decoder": "gibbs(9, burn_in=4)", "max_new_tokens": 6}
    first, second = roberta.generate(["a longer prompt than that", "ab"], **options)
    [unbatched] = roberta.generate(["ab"], ids=[1], **options)
    assert unbatched.tokens == second.tokens != first.tokens
    assert len(unbatched.tokens) == 6
    assert max(unbatched.tokens + first.tokens) < reference_gpt2.END_TOKEN


def test_packed_hidden_states_match_an_unbatched_forward_pass(roberta):
    tokens = np.array([[START, *b"ab", END]])
    encode = jax.jit(lambda model, *inputs: model.encode(*inputs))
    states = encode(roberta.model, tokens, np.zeros_like(tokens), np.ones(tokens.shape, bool))
    _, actual = roberta.hidden_states(["a longer prompt than that", "ab"])
    np.testing.assert_allclose(actual, np.asarray(states)[0, 1:-1], atol=1e-4)


def test_masked_language_model_rejects_unsupported_calls(roberta):
    with pytest.raises(nlg.InputError, match="no probability"):
        roberta.score("ab")
    with pytest.raises(nlg.InputError, match="65 tokens, and the model reads 64"):
        roberta.hidden_states("a" * 63)
    with pytest.raises(nlg.InputError, match="no classification head"):
        roberta.classify("ab")


def test_classify_accepts_texts_and_pairs(tmp_path):
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "yes", "0": "no"}}
    lm = nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, "bert", **head))
    logits = lm.classify(["a", ("a", "b"), "a</s>b", "a much longer text than these"])
    assert lm.labels == ("no", "yes")
    assert logits.shape == (4, 2)
    np.testing.assert_allclose(logits[1], logits[2], atol=1e-5)
    assert np.abs(logits[0] - logits[1]).max() > 1e-3
    with pytest.raises(nlg.InputError, match="cannot generate"):
        lm.generate("a", "gibbs")
