"""The tokenizer for a trained SentencePiece vocabulary (Kudo and Richardson, 2018)."""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import (  # type: ignore[attr-defined]
    ModelProto,
    TrainerSpec,
)

from nlg_jax.core.errors import InputError
from nlg_jax.io.json_files import JsonObject, write_json
from nlg_jax.io.paths import parse_path
from nlg_jax.text.huggingface import components, config_files
from nlg_jax.text.huggingface.components import SPACE_MARK
from nlg_jax.text.tokenizer import Tokenizer

FILE_NAME = "sentencepiece.model"
# Stored as the proto's `model_prefix`. A change to `_WORD` requires a new format name.
FORMAT_NAME = "nlg_jax-vocabulary-1"

# Never part of a longer token. SentencePiece reserves the last two, and cannot learn tab or NUL.
SEPARATORS = f"\n\r\t\0{SPACE_MARK}\u2585"
MAX_WORD_LENGTH = 256
# The pre-tokenizer: a word with its preceding space, or else one character. Literal text such as
# "<0x41>" is split, so that it cannot match the byte token of that name.
_WORD = re.compile(rf" ?(?:(?!<0x[0-9A-F]{{2}}>)[^ {SEPARATORS}]){{1,{MAX_WORD_LENGTH}}}|[\s\S]")


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer from `train_vocabulary`.

    It departs from SentencePiece in two ways, so that text round-trips exactly: a literal U+2581 is
    not a space, and a lossless word vocabulary encodes an unknown word character by character.

    Attributes:
        start_token: The id of the start-of-text token.
        end_token: The id of the end-of-text token.
    """

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(
            model_proto=model.SerializeToString()
        )
        # The keys have real spaces, so that a literal U+2581 in a text matches no token.
        self._token_ids = {
            entry.piece.replace(SPACE_MARK, " "): token_id
            for token_id, entry in enumerate(model.pieces)
        }
        self._encode_word = functools.lru_cache(maxsize=2**16)(self._encode_word_uncached)
        self.start_token: int = self._processor.bos_id()
        self.end_token: int = self._processor.eos_id()
        self._unknown_id: int = self._processor.unk_id()
        self.unknown_token = None if model.trainer_spec.byte_fallback else self._unknown_id
        self.whole_words = model.trainer_spec.model_type == TrainerSpec.WORD

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Loads a tokenizer that `save` wrote.

        Args:
            directory: Contains `sentencepiece.model`.

        Returns:
            The tokenizer.

        Raises:
            InputError: If the file is missing, corrupt, or not from `train_vocabulary`.
        """
        path = parse_path(directory) / FILE_NAME
        try:
            model = ModelProto.FromString(path.read_bytes())
        except (OSError, DecodeError) as error:
            raise InputError(f"Cannot read the vocabulary {path}: {error}. Restore it.") from None
        if model.trainer_spec.model_prefix != FORMAT_NAME:
            raise InputError(
                f"{path} is not in the format {FORMAT_NAME}. "
                "Load it with the program that trained it."
            )
        return cls(model)

    def save(self, directory: Path) -> None:
        directory = parse_path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / FILE_NAME).write_bytes(self._model.SerializeToString())

    @property
    def vocab_size(self) -> int:
        return len(self._token_ids)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(list(self._token_ids)).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        tokens = self.encode_with_oov(text)
        return [self._unknown_id if isinstance(token, str) else token for token in tokens]

    def encode_with_oov(self, text: str) -> list[int | str]:
        return [token for word in _WORD.findall(text) for token in self._encode_word(word)]

    def id_to_token(self, token: int) -> str:
        return self._model.pieces[token].piece

    def decode(self, tokens: Sequence[int]) -> str:
        size = self.vocab_size
        return self._processor.decode([int(token) for token in tokens if 0 <= token < size])

    def export(self, directory: Path) -> None:
        """Writes the files from which transformers' `AutoTokenizer` gives the same ids and text."""
        tokens = list(self._token_ids)
        start, end = tokens[self.start_token], tokens[self.end_token]
        replace_unknown = components.create_replace(
            tokens[self._unknown_id], self._model.trainer_spec.unk_surface
        )
        tokenizer = {
            "version": "1.0",
            "added_tokens": [
                {
                    "id": self._token_ids[token],
                    **config_files.create_added_token(token, special=True),
                }
                for token in (start, end)
            ],
            "normalizer": None,
            "pre_tokenizer": components.create_split(_WORD.pattern),
            "model": self._export_model(),
            "decoder": {
                "type": "Sequence",
                "decoders": [replace_unknown, {"type": "ByteFallback"}, {"type": "Fuse"}],
            },
        }
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": start,
            "eos_token": end,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        write_json(parse_path(directory) / config_files.TOKENIZER_FILE, tokenizer, indent=None)
        write_json(parse_path(directory) / config_files.TOKENIZER_CONFIG_FILE, config)

    def _encode_word_uncached(self, word: str) -> list[int | str]:
        spec = self._model.trainer_spec
        if spec.model_type in (TrainerSpec.BPE, TrainerSpec.UNIGRAM) and word != SPACE_MARK:
            ids = self._processor.encode(word)
            if self._unknown_id not in ids:
                return ids
            texts = self._processor.encode(word, out_type=str)
            return [
                text.replace(SPACE_MARK, " ") if token_id == self._unknown_id else token_id
                for token_id, text in zip(ids, texts, strict=True)
            ]
        if word in self._token_ids:
            return [self._token_ids[word]]
        if len(word) > 1 and (spec.model_type == TrainerSpec.CHAR or spec.byte_fallback):
            return [token for character in word for token in self._encode_word(character)]
        if spec.byte_fallback:
            return [self._token_ids[f"<0x{byte:02X}>"] for byte in word.encode()]
        return [word]

    def _export_model(self) -> JsonObject:
        """Returns the `model` entry of `tokenizer.json`."""
        spec = self._model.trainer_spec
        ids = self._token_ids
        unknown = list(ids)[self._unknown_id]
        if spec.model_type == TrainerSpec.UNIGRAM:
            return {
                "type": "Unigram",
                "vocab": [[text, self._model.pieces[id_].score] for text, id_ in ids.items()],
                "unk_id": self._unknown_id,
                "byte_fallback": spec.byte_fallback,
            }
        if spec.model_type == TrainerSpec.WORD and not spec.byte_fallback:
            return {"type": "WordLevel", "vocab": ids, "unk_token": unknown}
        # Character and lossless word vocabularies are exported as BPE with no merges.
        normal = ModelProto.SentencePiece.NORMAL
        tokens = (text for text, id_ in ids.items() if self._model.pieces[id_].type == normal)
        merges = components.derive_merges(tokens, ids) if spec.model_type == TrainerSpec.BPE else []
        return {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "unk_token": unknown,
            "fuse_unk": spec.model_type == TrainerSpec.BPE,
            "byte_fallback": spec.byte_fallback,
            "ignore_merges": spec.model_type == TrainerSpec.WORD,  # Looks up whole words first.
        }
