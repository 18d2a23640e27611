"""Tiny random models that transformers builds and saves, in every variant of each family."""

import json

import numpy as np
import pytest
import torch
import transformers

import nlg_jax as nlg
from tests import checkpoint_fixtures
from tests.checkpoint_fixtures import END, START
from tests.parity import reference_models
from tests.training import runs

pytestmark = pytest.mark.usefixtures("fast_compilation")

ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {ORIGINAL_LENGTH_KEY: 256, "rope_theta": 500_000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH_KEY: 512, "rope_theta": 100.0}
FORCED_TOKENS = {"forced_bos_token_id": START, "forced_eos_token_id": END}
VARIANTS = {
    "llama_1": ("LlamaForCausalLM", {"num_key_value_heads": 4}),
    "llama_3": ("LlamaForCausalLM", {"rope_parameters": LLAMA_3, "head_dim": 32}),
    "llama_biased": (
        "LlamaForCausalLM",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
    ),
    "mistral": ("MistralForCausalLM", {"sliding_window": 5, "num_key_value_heads": 1}),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
        | {"rope_parameters": YARN, "num_attention_heads": 2},
    ),
    "t5": ("T5ForConditionalGeneration", {"num_decoder_layers": 1}),
    "flan_t5": (
        "T5ForConditionalGeneration",
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "bart": ("BartForConditionalGeneration", {}),
    "mbart": ("MBartForConditionalGeneration", {"scale_embedding": True}),
    "bert": ("BertForMaskedLM", {"hidden_act": "relu"}),
    "roberta": ("RobertaForMaskedLM", {"hidden_act": "relu"}),
}


def save_random_model(directory, class_name, changes):
    model_class = getattr(transformers, class_name)
    family = model_class.config_class.model_type
    torch.manual_seed(0)
    model = model_class(
        model_class.config_class(**checkpoint_fixtures.get_config_dict(family, **changes))
    ).requires_grad_(False)
    if changes.get("tie_word_embeddings") is False:  # transformers ties a new T5 regardless.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
    for name, weight in model.state_dict().items():
        weight.normal_(float("norm.weight" in name.lower()), 0.3)
    if "bart" in family and model.can_generate():
        model.generation_config.update(**FORCED_TOKENS)
    model.save_pretrained(checkpoint_fixtures.write_tokenizer(directory, family))
    return directory


def compute_long_input_error(lm, reference):
    # Long enough to reach every RoPE scaling regime and relative position bucket.
    length = min(1100, lm.model.context_length or 300)
    tokens = np.random.default_rng(0).integers(256, size=length).tolist()
    return reference_models.compute_max_logit_error(
        lm, reference, tokens, tokens[:3:-1] if lm.processor else None
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_before_and_after_export(tmp_path, name):
    lm, reference = reference_models.load_with_reference(
        save_random_model(tmp_path / "saved", *VARIANTS[name])
    )
    assert compute_long_input_error(lm, reference) < 5e-4
    nlg.export(tmp_path / "saved", tmp_path / "exported")
    exported_lm, reference = reference_models.load_with_reference(tmp_path / "exported")
    assert (
        compute_long_input_error(exported_lm, reference)
        == compute_long_input_error(lm, reference)
        < 5e-4
    )
    if "bart" in name:
        assert reference.generation_config.forced_bos_token_id == START


def test_legacy_rope_keys_give_the_same_logits(tmp_path):
    lm, reference = reference_models.load_with_reference(
        save_random_model(tmp_path, *VARIANTS["llama_3"])
    )
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    scaling["type"] = scaling.pop("rope_type")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        compute_long_input_error(nlg.load(tmp_path), reference)
        == compute_long_input_error(lm, reference)
        < 5e-4
    )


@pytest.mark.parametrize("name", ["qwen2", "flan_t5", "mbart"])
def test_beam_tokens_with_two_frequent_end_tokens(tmp_path, name):
    lm, reference = reference_models.load_with_reference(
        save_random_model(tmp_path, *VARIANTS[name])
    )
    prompts = [f"{number**7}"[: 1 + number % 13] for number in range(20)]
    options = {"max_new_tokens": 20}
    search = {"num_beams": 3, "early_stopping": "never"}
    prompt_ids = [reference_models.encode_input(lm, prompt) for prompt in prompts]
    generated_tokens = np.concatenate(
        reference_models.generate(reference, prompt_ids, [END], **options, **search)
    )
    end_tokens = [
        END,
        *np.argsort(-np.bincount(generated_tokens[generated_tokens < 256]))[1:3].tolist(),
    ]
    results = lm.generate(prompts, "beam(3)", end_tokens=end_tokens, **options)
    assert any(result.finish_reason == "end_token" for result in results)
    assert [result.tokens for result in results] == reference_models.generate(
        reference, prompt_ids, end_tokens, **options, **search
    )


@pytest.mark.parametrize(("family", "label_count"), [("Bert", 3), ("Roberta", 1), ("Bart", 3)])
def test_classification_and_regression(tmp_path, family, label_count):
    save_random_model(
        tmp_path / "saved", f"{family}ForSequenceClassification", {"num_labels": label_count}
    )
    nlg.export(tmp_path / "saved", tmp_path / "exported")
    lm = nlg.load(tmp_path / "saved")
    _, reference = reference_models.load_with_reference(tmp_path / "exported")
    texts = ["a", "a longer text"]
    expected = [reference(torch.tensor([[START, *text.encode(), END]])).logits[0] for text in texts]
    np.testing.assert_allclose(lm.classify(texts), np.stack(expected), atol=1e-4)
    assert lm.labels == tuple(reference.config.id2label.values())
    assert len(lm.labels) == label_count


@pytest.mark.parametrize(
    ("architecture", "objective"),
    [
        ("bert(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)", "masked_lm(0.5)"),
        ("t5(d_model=16, d_kv=4, d_ff=16, num_layers=1)", "denoising"),
    ],
)
def test_model_trained_from_scratch_loads_in_transformers(tmp_path, architecture, objective):
    text = runs.write_corpus(tmp_path / "a.txt")
    nlg.train(
        runs.make_config(text, steps=2, architecture=architecture, objective=objective),
        tmp_path / "run",
    )
    nlg.export(tmp_path / "run", tmp_path / "out")
    lm = nlg.load(tmp_path / "run")
    _, reference = reference_models.load_with_reference(tmp_path / "out")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("the cat").input_ids
    assert tokens == reference_models.encode_input(lm, "the cat") + (
        [] if lm.processor else [*lm.end_tokens]
    )
    assert (
        reference_models.compute_max_logit_error(
            lm, reference, tokens, tokens if lm.processor else None
        )
        < 1e-4
    )
