"""The tokenizer of Marian checkpoints, which no `tokenizer.json` document can express."""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nlg_jax.core.errors import InputError, make_unknown_name_error
from nlg_jax.io.json_files import JsonObject, read_json, read_optional_json, write_json
from nlg_jax.text.huggingface import config_files
from nlg_jax.text.huggingface.components import SPACE_MARK
from nlg_jax.text.tokenizer import SpecialTokenTemplate, Tokenizer

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

CLASS_NAME = "MarianTokenizer"
SOURCE_MODEL_FILE = "source.spm"
TARGET_MODEL_FILE = "target.spm"
VOCABULARY_FILE = "vocab.json"
VOCABULARY_FILES = (SOURCE_MODEL_FILE, TARGET_MODEL_FILE, VOCABULARY_FILE)
DEFAULT_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
UNSUPPORTED_SETTINGS = ("separate_vocabs", "sp_model_kwargs")

_LANGUAGE_CODE = re.compile(r">>\w+<<")
_LANGUAGE_PREFIX = re.compile(r">>.*?<<", re.DOTALL)  # What transformers reads as one token.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def has_marian_tokenizer(directory: Path) -> bool:
    """Returns whether the settings in a checkpoint `directory` select `MarianTokenizer`."""
    model_config = read_optional_json(directory / config_files.MODEL_CONFIG_FILE)
    settings = read_optional_json(directory / config_files.TOKENIZER_CONFIG_FILE)
    if class_name := settings.get("tokenizer_class") or model_config.get("tokenizer_class"):
        return class_name == CLASS_NAME
    has_document = (directory / config_files.TOKENIZER_FILE).exists()
    return model_config.get("model_type") == "marian" and not has_document


class MarianTokenizer(Tokenizer):
    """Segments each language with its own SentencePiece model, and shares one vocabulary.

    `encode_source` gives the ids of transformers' `tokenizer(text)`, and `encode` gives those of
    `tokenizer(text_target=text)`. A source may start with a target language code, such as `>>de<<`.

    There are two departures from transformers. A multilingual checkpoint rejects an unknown
    language code instead of encoding it as `<unk>`. Decoding keeps a trailing space and inserts
    none after a special token, so that a longer sequence only appends to the text.

    Args:
        directory: Contains `VOCABULARY_FILES`, and any settings files.

    Attributes:
        language_codes: The target language codes of a multilingual checkpoint.

    Raises:
        InputError: If a file is missing or corrupt, or a setting is unsupported.
    """

    def __init__(self, directory: Path) -> None:
        for name in VOCABULARY_FILES:
            if not (directory / name).is_file():
                raise InputError(
                    f"{directory} has no {name}, which {CLASS_NAME} needs. Copy the tokenizer's "
                    "files from the checkpoint that this model was trained from."
                )
        self._files = {
            name: (directory / name).read_bytes()
            for name in (*VOCABULARY_FILES, *config_files.SETTINGS_FILES)
            if (directory / name).is_file()
        }
        self._source_model = _load_sentencepiece(directory / SOURCE_MODEL_FILE)
        self._target_model = _load_sentencepiece(directory / TARGET_MODEL_FILE)
        self._token_ids: dict[str, int] = read_json(directory / VOCABULARY_FILE)
        if not all(isinstance(token_id, int) for token_id in self._token_ids.values()):
            raise InputError(f"{directory / VOCABULARY_FILE} must map each token to an integer.")

        settings = config_files.read_settings(directory)
        settings |= {name: text for name, text in DEFAULT_TOKENS.items() if not settings.get(name)}
        named_tokens = config_files.get_named_tokens(settings)
        if named_tokens["unk_token"] not in self._token_ids:
            raise InputError(
                f"{directory / VOCABULARY_FILE} has no unknown token {named_tokens['unk_token']}. "
                "Restore the file."
            )
        self._added_tokens = _read_added_tokens(directory, settings)
        self._splits_special_tokens = bool(settings.get("split_special_tokens"))
        for text in self._added_tokens:
            self._token_ids.setdefault(text, len(self._token_ids))
        self._token_texts = {token_id: text for text, token_id in self._token_ids.items()}

        self.language_codes = tuple(filter(_LANGUAGE_CODE.fullmatch, self._token_ids))
        self.unknown_token: int = self._token_ids[named_tokens["unk_token"]]
        self.mask_token = self._token_ids.get(named_tokens.get("mask_token", ""))
        self.special_tokens = tuple(
            self._token_ids[text] for text, token in self._added_tokens.items() if token["special"]
        )
        end_token = self._token_ids[named_tokens["eos_token"]]
        self.special_token_template = SpecialTokenTemplate((), (end_token,))

    @property
    def vocab_size(self) -> int:
        return len(self._token_ids)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(sorted(self._token_ids.items())).encode())
        for name in (SOURCE_MODEL_FILE, TARGET_MODEL_FILE):
            digest.update(self._files[name])
        return digest.hexdigest()

    def id_to_token(self, token: int) -> str | None:
        return self._token_texts.get(token)

    def encode(self, text: str) -> list[int]:
        return self._encode_with_model(self._target_model, text)

    def encode_source(self, text: str) -> list[int | str]:
        match = _LANGUAGE_CODE.match(text)
        if match and self.language_codes and match[0] not in self.language_codes:
            raise make_unknown_name_error("language code", match[0], self.language_codes)
        return list(self._encode_with_model(self._source_model, text))

    def decode(self, tokens: Sequence[int]) -> str:
        chunks = []
        for token in tokens:
            text = self._token_texts.get(int(token), "")
            match = _BYTE_TOKEN.fullmatch(text)
            chunks.append(bytes.fromhex(match[1]) if match else text.encode())
        decoded = b"".join(chunks).decode(errors="replace")
        return decoded.removeprefix(SPACE_MARK).replace(SPACE_MARK, " ")

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            (directory / name).write_bytes(content)
        settings = json.loads(self._files.get(config_files.TOKENIZER_CONFIG_FILE, b"{}"))
        settings["tokenizer_class"] = CLASS_NAME
        write_json(directory / config_files.TOKENIZER_CONFIG_FILE, settings)

    @functools.cached_property
    def _added_token_pattern(self) -> re.Pattern[str]:
        """Matches the longest added token, in a group so that `split` returns it."""
        longest_first = sorted(self._added_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _encode_with_model(self, model: SentencePieceProcessor, text: str) -> list[int]:
        tokens: list[str] = []
        # The spans at odd indices are the added tokens.
        spans = [text] if self._splits_special_tokens else self._added_token_pattern.split(text)
        for index, span in enumerate(spans):
            if index % 2:
                tokens.append(span)
                continue
            if index > 0 and self._added_tokens[spans[index - 1]]["rstrip"]:
                span = span.lstrip()
            if index + 1 < len(spans) and self._added_tokens[spans[index + 1]]["lstrip"]:
                span = span.rstrip()
            if match := _LANGUAGE_PREFIX.match(span):
                tokens.append(match[0])
                span = span[match.end() :]
            tokens += model.encode(span, out_type=str)
        return [self._token_ids.get(token, self.unknown_token) for token in tokens]


def _read_added_tokens(directory: Path, settings: JsonObject) -> dict[str, JsonObject]:
    """Returns the added and the special tokens by text, and rejects the unsupported settings."""
    added_tokens = config_files.read_added_tokens(directory, settings, [])
    tokens = {token["content"]: token for token in added_tokens}
    for token in config_files.list_special_tokens(settings):
        tokens.setdefault(token["content"], token)["special"] = True
    unsupported = [name for name in UNSUPPORTED_SETTINGS if settings.get(name)]
    unsupported += ["single_word" for token in tokens.values() if token["single_word"]]
    if unsupported:
        raise InputError(
            f"{directory / config_files.TOKENIZER_CONFIG_FILE} sets {unsupported[0]}, which is not "
            f"supported for {CLASS_NAME}. Use a checkpoint without it."
        )
    return tokens


def _load_sentencepiece(path: Path) -> SentencePieceProcessor:
    from sentencepiece import SentencePieceProcessor  # Most checkpoints load without this import.

    model = SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(path.read_bytes())
    except RuntimeError, ValueError:
        raise InputError(f"{path} is not a SentencePiece model. Restore the file.") from None
    return model
