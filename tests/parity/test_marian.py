"""Tiny random Marian checkpoints that transformers builds and saves."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import nlg_jax as nlg
from nlg_jax.text.huggingface.marian import MarianTokenizer
from tests import marian_fixtures
from tests.marian_fixtures import END, PAD
from tests.parity import reference_models
from tests.vocabularies import TEXTS, update_json

pytestmark = [
    pytest.mark.usefixtures("fast_compilation"),
    pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses"),
]

VARIANTS = {
    "opus_mt": {},
    "untied_with_odd_size": {"tie_word_embeddings": False, "scale_embedding": False, "d_model": 15}
    | {"encoder_attention_heads": 3, "decoder_attention_heads": 5, "activation_function": "relu"}
    | {"encoder_layers": 2, "decoder_layers": 2},
}
SOURCES = [">>de<< the cat sat on the mat", ">>fr<< a", "The dog ate 12 red apples.", "he hums"]


def save_random_model(directory, **changes):
    torch.manual_seed(0)
    config = transformers.MarianConfig(**marian_fixtures.MODEL_CONFIG | changes)
    model = transformers.MarianMTModel(config).requires_grad_(False)
    for name, weight in model.state_dict().items():
        if "embed_positions" not in name:
            weight.normal_(float("norm.weight" in name), 0.3)
    for stack in (model.model.encoder, model.model.decoder):
        stack.embed_tokens.weight.copy_(model.model.shared.weight)
    # Without its ban the padding token would be frequent, and some texts must end early.
    model.final_logits_bias[0, [PAD, END]] = torch.tensor([4.0, 6.0])
    model.generation_config.update(**marian_fixtures.GENERATION_CONFIG)
    model.save_pretrained(marian_fixtures.write_tokenizer(directory))
    return directory


def compute_long_input_error(lm, reference):
    tokens = np.random.default_rng(0).integers(PAD, size=lm.model.context_length).tolist()
    return reference_models.compute_max_logit_error(lm, reference, tokens, tokens[:3:-1])


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_before_and_after_export(tmp_path, name):
    directory = save_random_model(tmp_path / "saved", **VARIANTS[name])
    lm, reference = reference_models.load_with_reference(directory)
    error = compute_long_input_error(lm, reference)
    assert error < 2e-4
    nlg.export(directory, tmp_path / "exported")
    exported_lm, exported_reference = reference_models.load_with_reference(tmp_path / "exported")
    assert compute_long_input_error(exported_lm, exported_reference) == error
    for key, value in marian_fixtures.GENERATION_CONFIG.items():
        assert getattr(exported_reference.generation_config, key) == value
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert tokenizer(SOURCES[0]).input_ids == reference_models.encode_input(lm, SOURCES[0])


def test_stored_position_embeddings_and_tied_copies_load(tmp_path):
    _, reference = reference_models.load_with_reference(save_random_model(tmp_path))
    tensors = {name: tensor.numpy().copy() for name, tensor in reference.state_dict().items()}
    assert len(tensors) > len(load_file(tmp_path / "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    assert compute_long_input_error(nlg.load(tmp_path), reference) < 2e-4


def test_greedy_and_beam_tokens_match_on_an_unequal_batch(tmp_path):
    # With a tied LM head, a random model would only repeat its input token.
    save_random_model(tmp_path, tie_word_embeddings=False, d_model=32)
    lm, reference = reference_models.load_with_reference(tmp_path)
    source_ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(SOURCES).input_ids

    def generate_reference(**options):
        return reference_models.generate(reference, source_ids, [END], **options)

    def generate_tokens(decoder, **options):
        return [result.tokens for result in lm.generate(SOURCES, decoder, **options)]

    greedy_tokens = generate_reference(num_beams=1)
    assert greedy_tokens != generate_reference(num_beams=1, bad_words_ids=None)
    assert len({*map(len, greedy_tokens)}) > 1
    assert generate_tokens("greedy", max_new_tokens=11) == greedy_tokens
    beam_tokens = generate_reference()
    assert beam_tokens != generate_reference(renormalize_logits=False)
    assert generate_tokens("checkpoint") == beam_tokens


def test_every_config_key_is_classified():
    # test_config_keys.py classifies the keys of BART, whose parser Marian shares.
    keys = transformers.MarianConfig().to_dict().keys() - transformers.BartConfig().to_dict().keys()
    assert keys == {"decoder_vocab_size", "share_encoder_decoder_embeddings"}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"split_special_tokens": True},
        {"additional_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {"101": {"content": "<new>", "lstrip": True, "rstrip": True}}},
    ],
    ids=lambda settings: next(iter(settings), "defaults"),
)
def test_tokenizer_gives_the_same_ids(tmp_path, settings):
    directory = marian_fixtures.write_tokenizer(tmp_path / "published", **settings)
    update_json(directory / "config.json", model_type="marian")
    reference = transformers.AutoTokenizer.from_pretrained(directory)
    reference.save_pretrained(tmp_path / "resaved")
    texts = [*TEXTS, *SOURCES, ">>de<<the;", " >>de<< a", ">> a <<b", "a</s>>>fr<< <pad>"]
    for tokenizer in map(MarianTokenizer, (directory, tmp_path / "resaved")):
        wrap = tokenizer.special_token_template.wrap
        for text in texts:
            assert wrap(tokenizer.encode_source(text)) == reference(text).input_ids, repr(text)
            assert wrap(tokenizer.encode(text)) == reference(text_target=text).input_ids, repr(text)
        for text in marian_fixtures.TARGET_CORPUS[:2]:
            tokens = tokenizer.encode(text)
            assert tokenizer.decode(tokens) == reference.decode(tokens) == text
