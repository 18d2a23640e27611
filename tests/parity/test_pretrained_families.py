"""Published checkpoints of the Llama, T5, BART and BERT families."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import nlg_jax as nlg
from tests.parity import reference_models

PROMPT_PREFIXES = {
    "HuggingFaceTB/SmolLM2-135M": "",
    "google-t5/t5-small": "translate English to German: ",
    "google/flan-t5-small": "Continue the story: ",
    "facebook/bart-base": "<mask> ",
}
# These override the checkpoint's generation config.
NEUTRAL_OPTIONS = {"num_beams": 1, "no_repeat_ngram_size": 0, "max_new_tokens": 24}


def assert_ids_and_logits_match(lm, reference, tokenizer, text):
    tokens = tokenizer(text).input_ids
    suffix = [*lm.end_tokens] if isinstance(lm.model, nlg.MaskedModel) else []
    assert reference_models.encode_input(lm, text) + suffix == tokens
    inputs = ([lm.start_token, *tokens[:40]], tokens) if lm.processor else (tokens,)
    error = reference_models.compute_max_logit_error(lm, reference, *inputs)
    print(f"{lm.name}: the largest difference in a logit is {error:.1e}")
    assert error < 2e-3


@pytest.mark.parametrize("name", PROMPT_PREFIXES)
def test_ids_logits_and_greedy_and_beam_tokens(name, prompts):
    lm, reference = reference_models.load_with_reference(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_ids_and_logits_match(lm, reference, tokenizer, " ".join(prompts)[:800] + " Zoë 12")
    prompts = [PROMPT_PREFIXES[name] + prompt for prompt in prompts]
    ids = [reference_models.encode_input(lm, prompt) for prompt in prompts]
    end_tokens = list(lm.end_tokens)
    for spec, options in ("greedy", {}), ("beam(4)", {"num_beams": 4, "early_stopping": "never"}):
        results = lm.generate(
            prompts, spec, max_new_tokens=NEUTRAL_OPTIONS["max_new_tokens"], batch_size=8
        )
        assert [result.tokens for result in results] == reference_models.generate(
            reference, ids, end_tokens, **NEUTRAL_OPTIONS | options
        )
    text = tokenizer.decode(
        results[0].tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert results[0].text == text


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_masked_models(name, prompts):
    lm, reference = reference_models.load_with_reference(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_ids_and_logits_match(
        lm, reference, tokenizer, f"{prompts[0]} {tokenizer.mask_token}. Zoë 12"
    )
    assert lm.model.mask_token == tokenizer.mask_token_id
    assert {*lm.model.special_tokens} == {*tokenizer.all_special_ids}
    expected = tokenizer(prompts[0], prompts[1], return_token_type_ids=True)
    assert lm.tokenizer.encode_pair(*prompts[:2]) == (expected.input_ids, expected.token_type_ids)
    states = reference.base_model(torch.tensor([tokenizer(prompts[0]).input_ids])).last_hidden_state
    np.testing.assert_allclose(lm.hidden_states(prompts[:2])[0], states[0, 1:-1], atol=1e-3)


def test_chat_template_gives_the_same_ids():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lm = nlg.load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    turns = [("user", "Hi {{ 1 }}"), ("assistant", "Hello."), ("user", "Name a colour.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert lm.encode_prompt(lm.chat_prompt(messages)) == expected


def test_summaries_match_under_checkpoint_generation_config(request):
    if (path := request.config.getoption("--articles")) is None:
        pytest.skip("It needs --articles, and downloads 1.6 GB.")
    articles = Path(path).read_text(encoding="utf-8").splitlines()[:5]
    name = "facebook/bart-large-cnn"
    results = nlg.load(name, max_source_length=1022).generate(articles, "checkpoint")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(articles, truncation=True, max_length=1024).input_ids
    assert [result.tokens for result in results] == reference_models.generate(
        reference_models.load_with_reference(name)[1], ids, [2]
    )
