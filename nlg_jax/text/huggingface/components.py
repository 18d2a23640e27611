"""Creates and searches the components of a `tokenizer.json` document."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nlg_jax.io.json_files import JsonObject

SPACE_MARK = "\u2581"  # SentencePiece's replacement for a space.
FIRST_TEXT, SECOND_TEXT = "$A", "$B"  # The placeholders of a post-processor's template.
SEQUENCE_KEYS = ("normalizers", "pretokenizers", "decoders", "processors")


def iterate_components(component: JsonObject | None) -> Iterator[JsonObject]:
    """Yields `component`, or the members of a Sequence at any depth."""
    if component is None:
        return
    if component.get("type") != "Sequence":
        yield component
    for key in SEQUENCE_KEYS:
        for member in component.get(key, ()):
            yield from iterate_components(member)


def find_component(component: JsonObject | None, type_name: str) -> JsonObject | None:
    """Returns the first result of `iterate_components` that has the type `type_name`, or None."""
    members = iterate_components(component)
    return next((member for member in members if member.get("type") == type_name), None)


def create_sequence(key: str, *members: JsonObject | None) -> JsonObject | None:
    """Chains components.

    Args:
        key: One of `SEQUENCE_KEYS`.
        *members: The components in order. None is skipped.

    Returns:
        A Sequence, the member itself if there is only one, or None if there is none.
    """
    present = [member for member in members if member is not None]
    return {"type": "Sequence", key: present} if len(present) > 1 else next(iter(present), None)


def create_byte_level(add_prefix_space: bool, *, use_regex: bool = True) -> JsonObject:
    """Returns a ByteLevel pre-tokenizer or decoder."""
    options = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def create_metaspace(prepend_scheme: str, *, split: bool) -> JsonObject:
    """Returns a Metaspace pre-tokenizer or decoder."""
    options = {"replacement": SPACE_MARK, "prepend_scheme": prepend_scheme, "split": split}
    return {"type": "Metaspace", **options}


def create_replace(pattern: str, content: str, *, is_regex: bool = False) -> JsonObject:
    """Returns a normalizer or decoder that replaces `pattern` by `content`."""
    kind = "Regex" if is_regex else "String"
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def create_split(regex: str) -> JsonObject:
    """Returns a pre-tokenizer that makes each match of `regex` a word."""
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def create_precompiled(character_map: bytes) -> JsonObject | None:
    """Returns the normalizer for a SentencePiece model's `precompiled_charsmap`, if it has one."""
    encoded = base64.b64encode(character_map).decode()
    return {"type": "Precompiled", "precompiled_charsmap": encoded} if encoded else None


def create_byte_fallback_decoder(*, strips_prefix_space: bool) -> JsonObject | None:
    """Returns the decoder of a SentencePiece vocabulary with byte tokens such as <0x41>."""
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return create_sequence(
        "decoders",
        create_replace(SPACE_MARK, " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        strip if strips_prefix_space else None,
    )


def create_template(
    single: Sequence[str],
    pair: Sequence[str],
    token_ids: Mapping[str, int],
    *,
    second_type_id: int = 0,
) -> JsonObject:
    """Creates a TemplateProcessing post-processor.

    Args:
        single: The special tokens and `FIRST_TEXT`, in order, for one text.
        pair: The same with `SECOND_TEXT`, for a pair of texts.
        token_ids: The id of each special token.
        second_type_id: The token type id from `SECOND_TEXT` on. Earlier items have 0.

    Returns:
        The post-processor.
    """

    def convert_items(items: Sequence[str]) -> Iterator[JsonObject]:
        type_id = 0
        for item in items:
            type_id = second_type_id if item == SECOND_TEXT else type_id
            if item in (FIRST_TEXT, SECOND_TEXT):
                yield {"Sequence": {"id": item.removeprefix("$"), "type_id": type_id}}
            else:
                yield {"SpecialToken": {"id": item, "type_id": type_id}}

    tokens = [item for item in (*single, *pair) if item not in (FIRST_TEXT, SECOND_TEXT)]
    return {
        "type": "TemplateProcessing",
        "single": list(convert_items(single)),
        "pair": list(convert_items(pair)),
        "special_tokens": {
            token: {"id": token, "ids": [token_ids[token]], "tokens": [token]} for token in tokens
        },
    }


def derive_merges(tokens: Iterable[str], vocabulary: Mapping[str, Any]) -> list[list[str]]:
    """Reconstructs the merges of a SentencePiece BPE model.

    SentencePiece stores only the result of each merge, and merges any two adjacent tokens whose
    concatenation is in the vocabulary.

    Args:
        tokens: The results of the merges, in order of priority.
        vocabulary: Its keys are the tokens that can take part in a merge.

    Returns:
        Every [left, right] split of each of `tokens` into two vocabulary entries.
    """
    return [
        [token[:index], token[index:]]
        for token in tokens
        for index in range(1, len(token))
        if token[:index] in vocabulary and token[index:] in vocabulary
    ]


def get_model_type(document: JsonObject) -> str:
    """Returns the type of the document's model. For a legacy file, it is inferred from the keys."""
    model = document["model"]
    if "type" in model:
        return model["type"]
    if "merges" in model:
        return "BPE"
    return "Unigram" if "unk_id" in model else "WordPiece"


def get_token_ids(document: JsonObject) -> dict[str, int]:
    """Returns the id of each token of the model's vocabulary and of each added token."""
    vocabulary = document["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pairs of a token and a score.
        vocabulary = {token: id_ for id_, (token, _) in enumerate(vocabulary)}
    added_tokens = document.get("added_tokens") or ()
    return vocabulary | {token["content"]: token["id"] for token in added_tokens}
