"""Saves a tokenizer so that `HuggingFaceTokenizer` and `AutoTokenizer` both reproduce its ids."""

import functools
import re
from pathlib import Path

from nlg_jax.io.json_files import JsonObject, write_json
from nlg_jax.text.huggingface import components, config_files
from nlg_jax.text.huggingface.components import FIRST_TEXT
from nlg_jax.text.huggingface.config_files import ADDED_TOKENS_KEY, EXTRA_TOKENS_KEY
from nlg_jax.text.huggingface.tokenizer_classes import FORCED_CLASSES, TokenizerClass

# These refer to code or files that are not saved, or are already part of the document.
DROPPED_SETTINGS = re.compile(r"auto_map|.*_file|add_[be]os_token|fix_mistral_regex|chat_template")
# AutoTokenizer obeys tokenizer_class for a model type in FORCED_CLASSES only if the tokenizer has
# an auto_map. It imports this module only under trust_remote_code=True, with the same result.
MODULE_NAME = "tokenization_from_file"
MODULE_SOURCE = '''"""Loads tokenizer.json as it is."""

from transformers import PreTrainedTokenizerFast


class TokenizerFromFile(PreTrainedTokenizerFast):
    pass
'''


def save_document(
    directory: Path,
    document: JsonObject,
    tokenizer_class: TokenizerClass,
    model_type: str | None = None,
) -> None:
    """Writes `tokenizer.json`, `tokenizer_config.json` and any chat template.

    Args:
        directory: The output directory.
        document: The contents of `tokenizer.json`.
        tokenizer_class: Provides the settings. It is declared as `tokenizer_class` only if it would
            rebuild `document`; otherwise the generic class is declared.
        model_type: The `model_type` of the model's `config.json`, if there is one.
    """
    added_tokens = document.get("added_tokens") or []
    added_texts = {token["content"] for token in added_tokens}
    settings = {
        name: value
        for name, value in tokenizer_class.settings.items()
        if not DROPPED_SETTINGS.fullmatch(name)
    }
    # transformers would give a new id to a special token that is not yet an added token.
    for name, text in tokenizer_class.named_tokens.items():
        settings[name] = text if text in added_texts else None
    extra_texts = map(config_files.get_content, settings.pop(EXTRA_TOKENS_KEY, ()))
    if extra_tokens := [text for text in extra_texts if text in added_texts]:
        settings[config_files.LEGACY_EXTRA_TOKENS_KEY] = extra_tokens
    settings[ADDED_TOKENS_KEY] = {
        token["id"]: config_files.create_added_token(token) for token in added_tokens
    }

    is_rebuilt = _is_rebuilt_by_class(document, tokenizer_class, added_texts)
    saved_class = type(tokenizer_class) if is_rebuilt else TokenizerClass
    settings["tokenizer_class"] = saved_class.name
    if saved_class is TokenizerClass and model_type == "bert":
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    directory.mkdir(parents=True, exist_ok=True)
    if FORCED_CLASSES.get(str(model_type), saved_class) is not saved_class:
        settings["tokenizer_class"] = TokenizerClass.name
        if FORCED_CLASSES[str(model_type)] is not TokenizerClass:
            settings["auto_map"] = {"AutoTokenizer": [None, f"{MODULE_NAME}.TokenizerFromFile"]}
            (directory / f"{MODULE_NAME}.py").write_text(MODULE_SOURCE, encoding="utf-8")

    write_json(directory / config_files.TOKENIZER_FILE, document, indent=None)
    write_json(directory / config_files.TOKENIZER_CONFIG_FILE, settings)
    if template := tokenizer_class.settings.get("chat_template"):
        (directory / config_files.CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")


def _is_rebuilt_by_class(
    document: JsonObject, tokenizer_class: TokenizerClass, added_texts: set[str]
) -> bool:
    """Returns whether the class, which keeps only the vocabulary, reproduces the document's ids."""
    required_tokens = {*tokenizer_class.named_tokens.values(), *tokenizer_class.list_extra_tokens()}
    model = document["model"]
    pipeline = tokenizer_class.create_pipeline(document)
    if (
        not required_tokens <= added_texts
        or model.get("ignore_merges")
        or bool(model.get("byte_fallback")) != tokenizer_class.has_byte_fallback
    ):
        return False
    for key in pipeline.keys() & {"normalizer", "pre_tokenizer"}:
        if _normalize_component(document.get(key)) != _normalize_component(pipeline[key]):
            return False
    templates = tokenizer_class.create_templates(document)
    return templates is None or templates[0] == _get_single_template(document)


def _normalize_component(component: JsonObject | None) -> list[JsonObject]:
    """Flattens `component` for comparison, and fixes the options that cannot change an id."""
    members = components.iterate_components(component)
    return [{"use_regex": True} | member | {"trim_offsets": True} for member in members]


def _get_single_template(document: JsonObject) -> list[str]:
    find_processor = functools.partial(components.find_component, document.get("post_processor"))
    if processor := find_processor("RobertaProcessing") or find_processor("BertProcessing"):
        return [processor["cls"][0], FIRST_TEXT, processor["sep"][0]]
    if processor := find_processor("TemplateProcessing"):
        return [item.get("SpecialToken", {"id": FIRST_TEXT})["id"] for item in processor["single"]]
    return [FIRST_TEXT]
