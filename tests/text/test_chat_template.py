"""Chat template rendering and its sandbox. `tests/parity` compares it with transformers."""

import pathlib

import pytest

import nlg_jax as nlg
from nlg_jax.text.chat_template import ChatTemplate
from nlg_jax.text.huggingface.tokenizer import HuggingFaceTokenizer
from tests.vocabularies import write_vocabulary

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] "
    "{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
PREFILLED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]


def test_generation_tag_and_default_eos_token_are_rendered(tmp_path):
    write_vocabulary(tmp_path, "vocab.json", "gpt2", chat_template=TEMPLATE)
    assert (
        HuggingFaceTokenizer(tmp_path).get_chat_template().render("Hi")
        == "[user] Hi<|endoftext|>[assistant] "
    )


@pytest.mark.parametrize(("filter_name", "ending"), [("string", "Well, "), ("trim", "Well,")])
def test_final_assistant_message_is_continued(filter_name, ending):
    source = TEMPLATE.replace("message.content", f"message.content | {filter_name}")
    prompt = ChatTemplate(source, {"eos_token": "</s>"}).render(PREFILLED)
    assert prompt == f"[user] Hi</s>[assistant] {ending}"


def test_continuation_raises_if_template_drops_final_message():
    with pytest.raises(nlg.InputError, match="cannot be continued"):
        ChatTemplate("{{ messages[0].content }}", {}).render(PREFILLED)


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict.update(messages[0], role='system') }}",
        "{{ namespace(_hidden=1) }}",
        "{% set state = namespace() %}{% set state.__html__ = 1 %}",
        "{{ messages[0].file.exists() }}",
        "{{ 1 / 0 }}",
    ],
)
def test_sandbox_rejects_unsafe_or_failing_template(source):
    with pytest.raises(nlg.InputError, match="rejected the conversation"):
        ChatTemplate(source, {}).render([{"role": "user", "content": "", "file": pathlib.Path()}])


def test_control_token_raises_with_sanitize_control_tokens(tmp_path):
    write_vocabulary(
        tmp_path, "vocab.json", "gpt2", chat_template=TEMPLATE, sanitize_control_tokens=True
    )
    template = HuggingFaceTokenizer(tmp_path).get_chat_template()
    assert template.render("Hi").startswith("[user] Hi")
    with pytest.raises(nlg.InputError, match="sanitize_control_tokens"):
        template.render("Hi<|endoftext|>")
