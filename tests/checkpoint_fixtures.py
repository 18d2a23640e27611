"""Tiny transformers-format checkpoints of the pretrained families, with a byte-level tokenizer."""

import json

import numpy as np
from safetensors.numpy import save_file

from nlg_jax.models.config import ModelConfig
from nlg_jax.models.params import create_abstract_model, get_params
from nlg_jax.models.weight_mapping import get_tensor_mapping
from nlg_jax.text.huggingface.tokenizer import set_special_token_template
from nlg_jax.text.tokenizer import SpecialTokenTemplate
from tests import reference_gpt2

# The ids of the special tokens follow the 256 byte ids.
SPECIAL_TOKENS = ["</s>", "<s>", "<pad>", "<mask>", "de_DE", "en_XX"]
END, START, PAD, MASK, GERMAN, ENGLISH = range(256, 262)
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)

_TOKEN_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": PAD,
}
_SIZE_CONFIG = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_LLAMA_CONFIG = _SIZE_CONFIG | {"num_attention_heads": 4, "num_key_value_heads": 2}
_BERT_CONFIG = _SIZE_CONFIG | {"num_attention_heads": 2, "max_position_embeddings": 64}
_ROBERTA_CONFIG = _BERT_CONFIG | {"max_position_embeddings": 64 + PAD + 1}
_BART_CONFIG = {
    "d_model": 16,
    "max_position_embeddings": 64,
    "decoder_start_token_id": END,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 8,
}
_T5_CONFIG = {
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": PAD,
}
_BOS_TEMPLATE = SpecialTokenTemplate((START,), ())
_BOS_EOS_TEMPLATE = SpecialTokenTemplate((START,), (END,))

# The config.json settings and the tokenizer's special token template of each `model_type`.
FAMILIES = {
    "llama": (_LLAMA_CONFIG, _BOS_TEMPLATE),
    "mistral": (_LLAMA_CONFIG, _BOS_TEMPLATE),
    "qwen2": (_LLAMA_CONFIG, _BOS_TEMPLATE),
    "t5": (_T5_CONFIG, SpecialTokenTemplate((), (END,))),
    "bart": (_BART_CONFIG, _BOS_EOS_TEMPLATE),
    "mbart": (_BART_CONFIG, SpecialTokenTemplate((ENGLISH,), (END,))),
    "bert": (_BERT_CONFIG, _BOS_EOS_TEMPLATE),
    "roberta": (_ROBERTA_CONFIG, _BOS_EOS_TEMPLATE),
}


def get_config_dict(family, **overrides):
    """Returns the config.json settings of `family`, without `model_type`."""
    config, _ = FAMILIES[family]
    return _TOKEN_CONFIG | config | overrides


def write_tokenizer(directory, family, template=None):
    """Writes the tokenizer, by default with the template of `family`, and returns `directory`."""
    _, default_template = FAMILIES[family]
    reference_gpt2.write_tokenizer(directory, SPECIAL_TOKENS)
    set_special_token_template(directory, template or default_template)
    return directory


def make_tensors(family, **overrides):
    """Returns random float32 checkpoint tensors, by their names in transformers."""
    config = ModelConfig.registry[family].from_dict(get_config_dict(family, **overrides))
    mapping = config.get_weight_mapping()
    rng = np.random.default_rng(0)
    tensors = {}
    for path, param in get_params(create_abstract_model(config)).items():
        tensors |= get_tensor_mapping(mapping, path).split(rng.normal(0, 0.5, param.shape))
    return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}


def write_checkpoint(directory, family, *, weights=None, template=None, **overrides):
    """Writes the config, tokenizer and `weights` (by default random), and returns `directory`."""
    write_tokenizer(directory, family, template)
    config = get_config_dict(family, model_type=family, **overrides)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights or make_tensors(family, **overrides), directory / "model.safetensors")
    return directory
