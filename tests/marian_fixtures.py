"""A tiny Marian checkpoint with the files and settings of a multilingual OPUS-MT model."""

import functools
import io

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

from nlg_jax.models.families.marian import MarianConfig
from nlg_jax.models.params import create_abstract_model, get_params
from nlg_jax.models.weight_mapping import get_tensor_mapping
from tests.vocabularies import CORPUS, update_json

TARGET_CORPUS = ["die Katze sitzt auf der Matte", "Der Hund aß 12 rote Äpfel."] * 5
END, UNKNOWN, GERMAN, FRENCH = range(4)
VOCAB_SIZE = 101  # Odd, like the published 58101.
PAD = VOCAB_SIZE - 1
TOKEN_CONFIG = {
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": PAD,
    "decoder_start_token_id": PAD,
    "forced_eos_token_id": END,
}
MODEL_CONFIG = TOKEN_CONFIG | {
    "vocab_size": VOCAB_SIZE,
    "d_model": 16,
    "max_position_embeddings": 512,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 8,
    "activation_function": "swish",
    "scale_embedding": True,
}
GENERATION_CONFIG = TOKEN_CONFIG | {
    "bad_words_ids": [[PAD]],
    "max_length": 12,
    "num_beams": 4,
    "renormalize_logits": True,
}


@functools.cache
def train_sentencepiece(file_name):
    """Returns the serialized model of source.spm or target.spm."""
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS if file_name == "source.spm" else TARGET_CORPUS),
        model_writer=output,
        vocab_size=45,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
    )
    return output.getvalue()


def write_tokenizer(directory, **settings):
    """Writes the tokenizer's files, and returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    pieces = set()
    for file_name in ("source.spm", "target.spm"):
        (directory / file_name).write_bytes(train_sentencepiece(file_name))
        model = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(file_name))
        pieces |= {model.id_to_piece(index) for index in range(3, len(model))}
    # As in the published files, the vocabulary lacks some pieces of the models.
    tokens = ["</s>", "<unk>", ">>de<<", ">>fr<<", *sorted(pieces - {";"})]
    tokens += [*(f"▁unused{index}" for index in range(len(tokens), PAD)), "<pad>"]
    update_json(directory / "vocab.json", **{token: index for index, token in enumerate(tokens)})
    update_json(directory / "tokenizer_config.json", source_lang="en", target_lang="de", **settings)
    return directory


def write_checkpoint(directory):
    """Writes random weights that make the padding token the most probable one."""
    write_tokenizer(directory)
    update_json(directory / "config.json", model_type="marian", **MODEL_CONFIG)
    update_json(directory / "generation_config.json", **GENERATION_CONFIG)
    config = MarianConfig.from_dict(MODEL_CONFIG)
    rng = np.random.default_rng(0)
    tensors = {}
    for path, param in get_params(create_abstract_model(config)).items():
        mapping = get_tensor_mapping(config.get_weight_mapping(), path)
        tensors |= mapping.split(rng.normal(0, 0.5, param.shape).astype(np.float32))
    tensors["final_logits_bias"][0, PAD] = 20
    save_file(tensors, directory / "model.safetensors")
    return directory
