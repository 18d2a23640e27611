"""Resolves a checkpoint's tokenizer files and settings into one `tokenizer.json` document."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nlg_jax.core.errors import InputError
from nlg_jax.io.json_files import JsonObject, read_optional_json
from nlg_jax.text.huggingface import components, config_files
from nlg_jax.text.huggingface.components import FIRST_TEXT, SECOND_TEXT, SPACE_MARK
from nlg_jax.text.huggingface.config_files import TOKENIZER_FILE
from nlg_jax.text.huggingface.tokenizer_classes import TokenizerClass, select_class

# With any of these settings, the class's template replaces the post-processor of tokenizer.json.
TEMPLATE_SETTINGS = ("tokenizer_class", "src_lang", "cls_token", "sep_token")
# transformers applies fix_mistral_regex only to a larger vocabulary.
MAX_UNPATCHED_MISTRAL_VOCAB_SIZE = 100_000


def load_document(directory: Path, *, is_resolved: bool) -> tuple[JsonObject, TokenizerClass]:
    """Builds the `tokenizer.json` document that `AutoTokenizer` would run for a checkpoint.

    Args:
        directory: Contains the tokenizer's files, and usually the model's `config.json`.
        is_resolved: Whether `tokenizer.json` is final, so that no setting changes its ids.

    Returns:
        The document, and the tokenizer class with the checkpoint's settings.

    Raises:
        InputError: If the vocabulary is missing or empty, or a setting is unsupported.
    """
    model_config = read_optional_json(directory / config_files.MODEL_CONFIG_FILE)
    settings = config_files.read_settings(directory)
    class_name = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    class_type = select_class(class_name, model_config.get("model_type"))
    tokenizer_class = (class_type or TokenizerClass)(settings)

    has_file = (directory / TOKENIZER_FILE).is_file()
    if has_file:
        # A file may enable padding and truncation, which would change prompts silently.
        document = json.loads((directory / TOKENIZER_FILE).read_bytes())
        document |= {"padding": None, "truncation": None}
        if not tokenizer_class.is_compatible(document):
            tokenizer_class = TokenizerClass(settings)
        if is_resolved:
            return document, tokenizer_class
        tokenizer_class.apply_settings(document)
    elif class_type is None:
        raise InputError(
            f"{directory} has no {TOKENIZER_FILE}, and its tokenizer_class {class_name} is not "
            f"supported without one. Add the {TOKENIZER_FILE} of the same vocabulary."
        )
    else:
        document = {"version": "1.0", **tokenizer_class.read_vocabulary(directory)}
        document |= tokenizer_class.create_pipeline(document)

    _add_tokens(document, directory, tokenizer_class)
    token_ids = components.get_token_ids(document)
    _require_vocabulary(document, token_ids, directory)
    if model_config.get("model_type") == "mistral":
        _reject_regex_patch(document, len(token_ids), settings)
    _set_post_processor(document, token_ids, tokenizer_class, has_file=has_file)
    return document, tokenizer_class


def _add_tokens(document: JsonObject, directory: Path, tokenizer_class: TokenizerClass) -> None:
    """Merges the settings' tokens into `added_tokens`. A new token takes the next free id."""
    settings = tokenizer_class.settings
    token_ids = components.get_token_ids(document)
    file_tokens = document.get("added_tokens") or []
    added_tokens = config_files.read_added_tokens(directory, settings, file_tokens)
    tokens = {token["content"]: token for token in added_tokens}
    # A default that the vocabulary lacks would get an id that the model has no embedding for.
    default_texts = [*tokenizer_class.named_tokens.values(), *tokenizer_class.list_extra_tokens()]
    default_tokens = [
        config_files.create_added_token(text, special=True)
        for text in default_texts
        if text in token_ids
    ]
    for token in (*config_files.list_special_tokens(settings), *default_tokens):
        tokens.setdefault(token["content"], token)
    for text in tokens.keys() & tokenizer_class.named_tokens.values():
        tokens[text]["special"] = True
    next_id = max(token_ids.values(), default=-1) + 1
    new_tokens = (text for text in tokens if text not in token_ids)
    token_ids |= {text: id_ for id_, text in enumerate(new_tokens, next_id)}
    entries = ({"id": token_ids[text], **token} for text, token in tokens.items())
    document["added_tokens"] = sorted(entries, key=lambda token: token["id"])


def _set_post_processor(
    document: JsonObject,
    token_ids: Mapping[str, int],
    tokenizer_class: TokenizerClass,
    *,
    has_file: bool,
) -> None:
    """Sets the template of special tokens. `has_file` is whether `tokenizer.json` exists."""
    settings = tokenizer_class.settings
    second_type_id = tokenizer_class.second_type_id
    if document.get("post_processor") and not any(map(settings.get, TEMPLATE_SETTINGS)):
        return
    templates = tokenizer_class.create_templates(document)
    if templates is None:
        if has_file:  # transformers then disregards add_bos_token and add_eos_token.
            return
        prefix = _get_enabled_token(tokenizer_class, "bos_token")
        suffix = _get_enabled_token(tokenizer_class, "eos_token")
        single = [*prefix, FIRST_TEXT, *suffix]
        templates = single, [*single, *prefix, SECOND_TEXT, *suffix]
        second_type_id = 1
    missing = [item for item in templates[0] if item != FIRST_TEXT and item not in token_ids]
    if missing:
        if has_file and missing != [settings.get("src_lang")]:
            return
        raise InputError(
            f"{tokenizer_class.name} puts {missing[0]} around each text, and the vocabulary has no "
            f"such token. Correct {config_files.TOKENIZER_CONFIG_FILE}."
        )
    document["post_processor"] = components.create_template(
        *templates, token_ids, second_type_id=second_type_id
    )


def _get_enabled_token(tokenizer_class: TokenizerClass, name: str) -> list[str]:
    """Returns the named token in a list if a setting such as add_bos_token enables it, else []."""
    if tokenizer_class.settings.get(f"add_{name}") and name in tokenizer_class.named_tokens:
        return [tokenizer_class.named_tokens[name]]
    return []


def _require_vocabulary(
    document: JsonObject, token_ids: Mapping[str, int], directory: Path
) -> None:
    """Rejects the tokenizer that transformers saves when it has no vocabulary file to convert."""
    special_tokens = {token["content"] for token in document["added_tokens"] if token["special"]}
    if not token_ids.keys() - special_tokens - {SPACE_MARK, ""}:
        raise InputError(
            f"The tokenizer in {directory} has an empty vocabulary, so it cannot encode any text. "
            f"Delete its {TOKENIZER_FILE}, if any, and restore the checkpoint's vocabulary files."
        )


def _reject_regex_patch(document: JsonObject, vocab_size: int, settings: Mapping[str, Any]) -> None:
    if not settings.get("fix_mistral_regex") or vocab_size <= MAX_UNPATCHED_MISTRAL_VOCAB_SIZE:
        return
    # Only the corrected regex distinguishes uppercase letters.
    split = components.find_component(document.get("pre_tokenizer"), "Split")
    if split is None or r"\p{Lu}" not in split["pattern"].get("Regex", ""):
        raise InputError(
            f"fix_mistral_regex is not supported. Save the tokenizer with transformers, which "
            f"writes the corrected regex into {TOKENIZER_FILE}."
        )
