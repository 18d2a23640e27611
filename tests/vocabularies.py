"""Tiny vocabularies in the files that predate `tokenizer.json`."""

import functools
import io
import json
import string

import sentencepiece

CORPUS = ["the cat sat on the mat", "The dog ate 12 red apples.", "Zoë sings; he hums a tune"] * 5
TEXTS = [
    "the cat sat",
    " the  cat ",
    "The Zoë ate 12  apples.\n\tok",
    "Zoe\u0308 ﬁ 猫 🙂",
    "a</s> the<s>cat <mask> x [MASK] <extra_id_0> y<|endoftext|> z <unk>",
    "the <new> cat<new>sat",
    "",
]
BYTE_LEVEL_MERGES = ["t h", "th e", "Ġ c", "a t", "Ġc at", "Ġ the", "Ġ Ġ", "1 2"]
BYTE_LEVEL_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
WORDPIECE_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cat", "\u2028"]
WORDPIECE_TOKENS += [
    prefix + character for character in string.ascii_letters + "ë猫." for prefix in ("", "##")
]
SENTENCEPIECE_OPTIONS = {
    "tokenizer.model": {
        "model_type": "bpe",
        "vocab_size": 320,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "user_defined_symbols": ["<sep>"],
    },
    "spiece.model": {"vocab_size": 50, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    "sentencepiece.bpe.model": {"vocab_size": 50},
}
GEMMA_OPTIONS = {
    **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "add_dummy_prefix": False},
    **{"eos_piece": "<eos>", "bos_piece": "<bos>", "user_defined_symbols": ["<mask>", "<sep>"]},
}


@functools.cache
def train_sentencepiece(file_name, *, is_gemma=False):
    """Returns a serialized model with the options of the family that uses `file_name`."""
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=output,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **SENTENCEPIECE_OPTIONS[file_name] | (GEMMA_OPTIONS if is_gemma else {}),
    )
    return output.getvalue()


def write_vocabulary(directory, file_name, model_type, **settings):
    """Writes the vocabulary `file_name`, a config.json and a tokenizer_config.json."""
    directory.mkdir(parents=True, exist_ok=True)
    if file_name == "vocab.txt":
        (directory / file_name).write_text("\n".join(WORDPIECE_TOKENS) + "\n", encoding="utf-8")
    elif file_name == "vocab.json":
        code_points = [*range(33, 127), *range(161, 173), *range(174, 324)]
        tokens = [*BYTE_LEVEL_SPECIAL_TOKENS, *map(chr, code_points)]
        tokens += [merge.replace(" ", "") for merge in BYTE_LEVEL_MERGES]
        tokens += ["<|padding|>"] if model_type == "gpt_neox" else []
        (directory / file_name).write_text(
            json.dumps({token: id_ for id_, token in enumerate(tokens)})
        )
        merges = "\n".join(["#version: 0.2", *BYTE_LEVEL_MERGES, ""])
        (directory / "merges.txt").write_text(merges, encoding="utf-8")
    else:
        model = train_sentencepiece(file_name, is_gemma=str(model_type).startswith("gemma"))
        (directory / file_name).write_bytes(model)
    update_json(directory / "config.json", model_type=model_type)
    update_json(directory / "tokenizer_config.json", **settings)
    return directory


def update_json(path, **changes):
    """Sets top-level keys of a JSON file, which is created if it does not exist."""
    content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(content | changes))
