"""Converts the vocabulary files that predate `tokenizer.json` into parts of such a document."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nlg_jax.core.errors import InputError
from nlg_jax.io.json_files import JsonObject, read_json
from nlg_jax.text.huggingface import components, config_files
from nlg_jax.text.huggingface.components import SPACE_MARK
from nlg_jax.text.huggingface.config_files import create_added_token

if TYPE_CHECKING:
    from sentencepiece.sentencepiece_model_pb2 import (  # type: ignore[attr-defined]
        ModelProto,
        NormalizerSpec,
    )

WORDPIECE_FILE = "vocab.txt"
BPE_VOCABULARY_FILE = "vocab.json"
BPE_MERGES_FILE = "merges.txt"
SENTENCEPIECE_FILE = "tokenizer.model"
T5_SENTENCEPIECE_FILE = "spiece.model"
FAIRSEQ_SENTENCEPIECE_FILE = "sentencepiece.bpe.model"
# These are read only if a checkpoint has no tokenizer.json.
VOCABULARY_FILES = (
    WORDPIECE_FILE,
    BPE_VOCABULARY_FILE,
    BPE_MERGES_FILE,
    SENTENCEPIECE_FILE,
    T5_SENTENCEPIECE_FILE,
    FAIRSEQ_SENTENCEPIECE_FILE,
)


def read_wordpiece(directory: Path, unknown_token: str) -> JsonObject:
    """Returns a document with the WordPiece model of `vocab.txt` in `directory`."""
    text = _find_file(directory, [WORDPIECE_FILE]).read_bytes().decode()
    lines = text.removesuffix("\n").split("\n")  # `splitlines` would split at tokens like U+2028.
    model = {
        "type": "WordPiece",
        "vocab": {line.removesuffix("\r"): id_ for id_, line in enumerate(lines)},
        "unk_token": unknown_token,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return {"model": model}


def read_byte_level_bpe(directory: Path) -> JsonObject:
    """Returns a document with the BPE model of `vocab.json` and `merges.txt` in `directory`."""
    vocabulary = read_json(_find_file(directory, [BPE_VOCABULARY_FILE]))
    text = _find_file(directory, [BPE_MERGES_FILE]).read_text(encoding="utf-8")
    lines = text.split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}


def read_sentencepiece(
    directory: Path,
    file_name: str = SENTENCEPIECE_FILE,
    *,
    appended_tokens: Sequence[str] = (),
    fairseq_tokens: Sequence[str] = (),
    adds_user_tokens: bool = False,
) -> JsonObject:
    """Converts a SentencePiece model.

    Args:
        directory: Contains the model.
        file_name: The model's file. `SENTENCEPIECE_FILE` is also accepted.
        appended_tokens: Special tokens whose ids follow the model's.
        fairseq_tokens: The start, padding, end and unknown token, which replace the first three.
        adds_user_tokens: The model's user-defined tokens become added tokens, which are matched
            before the pre-tokenizer runs.

    Returns:
        A document that gives the same ids as the model, without a post-processor.

    Raises:
        InputError: If the file is missing, or is not a unigram or BPE model.
    """
    file_names = sorted({file_name, SENTENCEPIECE_FILE})
    proto = _read_proto(_find_file(directory, file_names))
    piece_types = proto.SentencePiece
    spec = proto.trainer_spec
    scores = [(entry.piece, entry.score) for entry in proto.pieces]
    unknown_id = spec.unk_id
    if fairseq_tokens:
        scores = [(token, 0.0) for token in fairseq_tokens] + scores[3:]
        unknown_id = len(fairseq_tokens) - 1
    scores += [(token, 0.0) for token in appended_tokens]
    token_ids = {token: id_ for id_, (token, _) in enumerate(scores)}

    def select_tokens(*types: int) -> list[str]:
        return [
            entry.piece
            for entry in proto.pieces
            if entry.type in types and entry.piece in token_ids
        ]

    special_tokens = [*select_tokens(piece_types.CONTROL, piece_types.UNKNOWN), *appended_tokens]
    added_tokens = [create_added_token(token, special=True) for token in special_tokens]
    user_tokens = select_tokens(piece_types.USER_DEFINED)
    if adds_user_tokens:
        added_tokens += [
            create_added_token({"content": token, "normalized": False}) for token in user_tokens
        ]
        user_tokens = []
    model: JsonObject = {"type": "Unigram", "vocab": scores, "unk_id": unknown_id}
    if spec.model_type == spec.BPE:
        normal_tokens = dict.fromkeys(select_tokens(piece_types.NORMAL))
        ranked_tokens = sorted(normal_tokens, key=lambda token: -scores[token_ids[token]][1])
        model = {
            "type": "BPE",
            "vocab": token_ids,
            "merges": components.derive_merges(ranked_tokens, normal_tokens),
            "unk_token": scores[unknown_id][0],
            "fuse_unk": True,
            "ignore_merges": bool(user_tokens),  # No merge gives a user-defined token.
        }
    return {
        "model": model | {"byte_fallback": spec.byte_fallback},
        "added_tokens": [token | {"id": token_ids[token["content"]]} for token in added_tokens],
        **_convert_normalizer_spec(proto.normalizer_spec, user_tokens),
    }


def _convert_normalizer_spec(spec: NormalizerSpec, user_tokens: Sequence[str]) -> JsonObject:
    normalizers = [components.create_precompiled(spec.precompiled_charsmap)]
    if spec.remove_extra_whitespaces:
        normalizers.append(components.create_replace(r"\A +| +\z| +(?= )", "", is_regex=True))
    normalizers.append(components.create_replace(" ", SPACE_MARK))
    pre_tokenizers = []
    if spec.add_dummy_prefix:
        pre_tokenizers.append(components.create_metaspace("always", split=False))
    if user_tokens:
        longest_first = sorted(user_tokens, key=len, reverse=True)
        pre_tokenizers.append(components.create_split("|".join(map(re.escape, longest_first))))
    return {
        "normalizer": components.create_sequence("normalizers", *normalizers),
        "pre_tokenizer": components.create_sequence("pretokenizers", *pre_tokenizers),
        "decoder": components.create_byte_fallback_decoder(
            strips_prefix_space=spec.add_dummy_prefix
        ),
    }


def _read_proto(path: Path) -> ModelProto:
    # Most checkpoints have a tokenizer.json, and load without these imports.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = ModelProto()
    spec = proto.trainer_spec
    if not proto.pieces or spec.model_type not in (spec.UNIGRAM, spec.BPE):
        raise InputError(f"{path} is not a SentencePiece model of type unigram or BPE.")
    return proto


def _find_file(directory: Path, names: Sequence[str]) -> Path:
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise InputError(
        f"{directory} has no {config_files.TOKENIZER_FILE} and no {' or '.join(names)}. Copy "
        "the tokenizer's files from the checkpoint that this model was trained from."
    )
