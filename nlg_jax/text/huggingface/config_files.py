"""Merges `tokenizer_config.json` with the legacy settings files, as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nlg_jax.io.json_files import JsonObject, read_optional_json

MODEL_CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILES = (TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE, CHAT_TEMPLATE_FILE)

EXTRA_TOKENS_KEY = "extra_special_tokens"
LEGACY_EXTRA_TOKENS_KEY = "additional_special_tokens"
ADDED_TOKENS_KEY = "added_tokens_decoder"
# In the order in which transformers assigns ids to those that the vocabulary lacks.
TOKEN_NAMES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
STRIP_FLAGS = ("single_word", "lstrip", "rstrip")


def read_settings(directory: Path) -> JsonObject:
    """Reads a tokenizer's settings files, all of which are optional.

    Args:
        directory: A checkpoint directory.

    Returns:
        The merged settings. The extra special tokens are one list under `EXTRA_TOKENS_KEY`, and
        `chat_template` is the source of the default template.
    """
    settings = read_optional_json(directory / TOKENIZER_CONFIG_FILE)
    if ADDED_TOKENS_KEY not in settings:  # That key supersedes the two legacy files.
        settings |= read_optional_json(directory / SPECIAL_TOKENS_FILE)
    extra_tokens = settings.get(EXTRA_TOKENS_KEY) or []
    legacy_extra_tokens = settings.pop(LEGACY_EXTRA_TOKENS_KEY, None) or []
    if isinstance(extra_tokens, Mapping):  # Maps names, such as image_token, to tokens.
        settings |= extra_tokens
        extra_tokens = []
    settings[EXTRA_TOKENS_KEY] = extra_tokens or legacy_extra_tokens

    template_file = directory / CHAT_TEMPLATE_FILE
    if template_file.is_file():
        settings["chat_template"] = template_file.read_text(encoding="utf-8")
    elif isinstance(settings.get("chat_template"), list):
        templates = {entry["name"]: entry["template"] for entry in settings["chat_template"]}
        settings["chat_template"] = templates.get("default")
    return settings


def get_named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text of each named special token in `settings`, keyed as in "eos_token"."""
    return {
        name: get_content(token)
        for name, token in (dict.fromkeys(TOKEN_NAMES) | dict(settings)).items()
        if name.endswith("_token") and isinstance(token, Mapping | str) and get_content(token)
    }


def list_special_tokens(settings: Mapping[str, Any]) -> list[JsonObject]:
    """Returns the named and the extra special tokens of `settings` as added-token entries."""
    named_tokens = [settings[name] for name in get_named_tokens(settings)]
    tokens = [*named_tokens, *settings.get(EXTRA_TOKENS_KEY, ())]
    return [create_added_token(token, special=True) for token in tokens]


def read_added_tokens(
    directory: Path, settings: Mapping[str, Any], file_tokens: list[JsonObject]
) -> list[JsonObject]:
    """Merges the added tokens of all files.

    Args:
        directory: A checkpoint directory, which may contain `added_tokens.json`.
        settings: The result of `read_settings`.
        file_tokens: The `added_tokens` of `tokenizer.json`.

    Returns:
        The entries in order of their ids, without the ids.
    """
    tokens = {token["id"]: token for token in file_tokens}
    if ADDED_TOKENS_KEY in settings:
        tokens |= {int(id_): token for id_, token in settings[ADDED_TOKENS_KEY].items()}
    else:
        special_texts = {token["content"] for token in list_special_tokens(settings)}
        for text, id_ in read_optional_json(directory / ADDED_TOKENS_FILE).items():
            tokens.setdefault(id_, {"content": text, "special": text in special_texts})
    return [create_added_token(tokens[id_]) for id_ in sorted(tokens)]


def create_added_token(token: str | Mapping[str, Any], *, special: bool = False) -> JsonObject:
    """Creates an entry of `added_tokens` in `tokenizer.json`.

    Args:
        token: The token's text, or a serialized `AddedToken` with any of its flags.
        special: Whether to mark the token as special even if its flags do not.

    Returns:
        The entry with every flag set, and without an id.
    """
    flags = {} if isinstance(token, str) else token
    special = special or bool(flags.get("special"))
    return {
        "content": get_content(token),
        **{name: bool(flags.get(name)) for name in STRIP_FLAGS},
        "normalized": flags.get("normalized", not special),
        "special": special,
    }


def get_content(token: str | Mapping[str, Any]) -> str:
    """Returns the text of a token that is a string or a serialized `AddedToken`."""
    return token if isinstance(token, str) else token["content"]
