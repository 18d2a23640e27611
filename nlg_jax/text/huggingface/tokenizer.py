"""The tokenizer of a pretrained model."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from nlg_jax.core.errors import InputError
from nlg_jax.io.json_files import read_json, write_json
from nlg_jax.text.huggingface.components import FIRST_TEXT, SECOND_TEXT, create_template
from nlg_jax.text.huggingface.config_files import TOKENIZER_FILE
from nlg_jax.text.huggingface.loading import load_document
from nlg_jax.text.huggingface.saving import save_document
from nlg_jax.text.huggingface.tokenizer_classes import MBART_50_LANGUAGES
from nlg_jax.text.tokenizer import SpecialTokenTemplate, Tokenizer

if TYPE_CHECKING:
    from nlg_jax.text.chat_template import ChatTemplate

DEFAULT_MASK_TOKENS = ("[MASK]", "<mask>", "<extra_id_0>")  # For files that name no mask_token.


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that gives the same ids as transformers' `AutoTokenizer`.

    As in transformers, the literal text of a special token is encoded as that token.

    Args:
        directory: Contains `tokenizer.json` or the legacy vocabulary files, and any settings.
        is_resolved: Whether to use `tokenizer.json` unchanged, without applying the settings.

    Raises:
        InputError: If the files are missing, corrupt or unsupported.
    """

    def __init__(self, directory: Path, *, is_resolved: bool = False) -> None:
        try:
            document, self._tokenizer_class = load_document(directory, is_resolved=is_resolved)
            self._document_json = json.dumps(document)  # Far smaller than the parsed document.
            tokenizer: Any = tokenizers.Tokenizer.from_str(self._document_json)
        except InputError:
            raise
        except Exception as error:  # tokenizers raises plain Exception.
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"Cannot read the tokenizer in {directory}: {cause}") from None
        self._encode_options = {}
        splits_special_tokens = bool(self._tokenizer_class.settings.get("split_special_tokens"))
        # tokenizers 1.x compiles a tokenizer. 0.x is supported because transformers requires it.
        self._is_compiled = hasattr(tokenizer, "compile")
        if self._is_compiled:
            tokenizer = tokenizer.compile()
            self._encode_options = {"encode_special_tokens": splits_special_tokens}
        else:
            tokenizer.encode_special_tokens = splits_special_tokens
        self._tokenizer = tokenizer
        added_tokens = document.get("added_tokens") or []
        self.special_tokens = tuple(token["id"] for token in added_tokens if token["special"])
        self.mask_token = self._find_mask_token()
        self.special_token_template = self._infer_special_token_template()

    @functools.cached_property
    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @functools.cached_property
    def fingerprint(self) -> str:
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()

    def id_to_token(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token)

    def encode(self, text: str) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=False, **self._encode_options).ids
        )

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        arguments = [(first, second)] if self._is_compiled else [first, second]
        encoding = self._tokenizer.encode(*arguments, **self._encode_options)
        return list(encoding.ids), list(encoding.type_ids)

    def get_chat_template(self) -> ChatTemplate:
        from nlg_jax.text.chat_template import ChatTemplate  # Defers importing Jinja.

        settings = self._tokenizer_class.settings
        if not settings.get("chat_template"):
            return super().get_chat_template()
        control_tokens = []
        if settings.get("sanitize_control_tokens"):
            control_tokens = [str(self.id_to_token(token)) for token in self.special_tokens]
            control_tokens += settings.get("chat_control_tokens") or []
        return ChatTemplate(
            settings["chat_template"], self._tokenizer_class.named_tokens, control_tokens
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([int(token) for token in tokens], skip_special_tokens=False)

    def save(self, directory: Path) -> None:
        save_document(directory, json.loads(self._document_json), self._tokenizer_class)

    def save_for_model(
        self, directory: Path, model_type: str, target_tokens: Sequence[int] = ()
    ) -> None:
        """Writes the files from which `AutoTokenizer` gives the same ids as this tokenizer.

        Args:
            directory: The output directory.
            model_type: The `model_type` of the model's `config.json`, which can override the
                declared tokenizer class.
            target_tokens: The decoder's first tokens, which contain mBART's target language code.
        """
        settings = dict(self._tokenizer_class.settings)
        source_tokens = self.special_token_template.wrap([])
        for name, tokens in ("src_lang", source_tokens), ("tgt_lang", target_tokens):
            for text in map(self.id_to_token, tokens):
                if text in MBART_50_LANGUAGES:
                    settings[name] = text
        document = json.loads(self._document_json)
        save_document(directory, document, type(self._tokenizer_class)(settings), model_type)

    def _find_mask_token(self) -> int | None:
        declared_text = self._tokenizer_class.named_tokens.get("mask_token")
        for text in filter(None, (declared_text, *DEFAULT_MASK_TOKENS)):
            if (token_id := self._tokenizer.token_to_id(text)) is not None:
                return token_id
        return None

    def _infer_special_token_template(self) -> SpecialTokenTemplate:
        """Compares the ids of a sample text with and without the post-processor."""
        wrapped_ids = tuple(self._tokenizer.encode("a").ids)
        text_ids = self.encode("a")
        start = wrapped_ids.index(text_ids[0]) if text_ids else 0
        return SpecialTokenTemplate(wrapped_ids[:start], wrapped_ids[start + len(text_ids) :])


def set_special_token_template(directory: Path, template: SpecialTokenTemplate) -> None:
    """Replaces the post-processor of a saved tokenizer, unless it already applies `template`.

    Args:
        directory: Contains the `tokenizer.json` to rewrite.
        template: The special tokens to add around every text.
    """
    tokenizer = HuggingFaceTokenizer(directory, is_resolved=True)
    if tokenizer.special_token_template == template:
        return
    prefix = [str(tokenizer.id_to_token(token)) for token in template.prefix]
    suffix = [str(tokenizer.id_to_token(token)) for token in template.suffix]
    single = [*prefix, FIRST_TEXT, *suffix]
    token_ids = dict(zip(prefix + suffix, template.wrap([]), strict=True))
    post_processor = create_template(single, [*single, SECOND_TEXT, *suffix], token_ids)
    path = directory / TOKENIZER_FILE
    write_json(path, read_json(path) | {"post_processor": post_processor}, indent=None)
