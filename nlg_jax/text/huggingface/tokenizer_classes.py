"""Reimplements how each tokenizer class of transformers interprets a checkpoint's files.

A class has default special tokens, a vocabulary file, a template of special tokens around a text,
and a pipeline (normalizer, pre-tokenizer and decoder) that depends on some settings.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from nlg_jax.io.json_files import JsonObject
from nlg_jax.text.huggingface import components, vocabulary_files
from nlg_jax.text.huggingface.components import FIRST_TEXT, SECOND_TEXT, SPACE_MARK
from nlg_jax.text.huggingface.config_files import ADDED_TOKENS_KEY, get_named_tokens

END_OF_TEXT = "<|endoftext|>"
SENTENCEPIECE_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
FAIRSEQ_NAMED_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{"unk_token": "<unk>", "pad_token": "<pad>", "mask_token": "<mask>"},
}
# In the order of their ids.
MBART_LANGUAGES = (
    *("ar_AR", "cs_CZ", "de_DE", "en_XX", "es_XX", "et_EE", "fi_FI", "fr_XX", "gu_IN", "hi_IN"),
    *("it_IT", "ja_XX", "kk_KZ", "ko_KR", "lt_LT", "lv_LV", "my_MM", "ne_NP", "nl_XX", "ro_RO"),
    *("ru_RU", "si_LK", "tr_TR", "vi_VN", "zh_CN"),
)
MBART_50_LANGUAGES = (
    *MBART_LANGUAGES,
    *("af_ZA", "az_AZ", "bn_IN", "fa_IR", "he_IL", "hr_HR", "id_ID", "ka_GE", "km_KH", "mk_MK"),
    *("ml_IN", "mn_MN", "mr_IN", "pl_PL", "ps_AF", "pt_XX", "sv_SE", "sw_KE", "ta_IN", "te_IN"),
    *("th_TH", "tl_XX", "uk_UA", "ur_PK", "xh_ZA", "gl_ES", "sl_SI"),
)
QWEN2_WORD_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The items of a post-processor for one text and for a pair.
PostProcessorTemplates = tuple[list[str], list[str]]


class TokenizerClass:
    """The generic class: it uses `tokenizer.json` unchanged, or converts a SentencePiece model.

    Attributes:
        name: The `tokenizer_class` in `tokenizer_config.json`.
        default_tokens: The text of each named special token that the settings do not set.
        second_type_id: The token type id of a pair's second text.
        has_byte_fallback: Whether the class builds its BPE model with `byte_fallback`.
        settings: The checkpoint's settings, without the class's defaults.
        named_tokens: The text of each named special token, including the defaults.
    """

    name: ClassVar[str] = "PreTrainedTokenizerFast"
    default_tokens: ClassVar[Mapping[str, str]] = {}
    second_type_id: ClassVar[int] = 0
    has_byte_fallback: ClassVar[bool] = False

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.named_tokens = get_named_tokens({**self.default_tokens, **settings})

    def is_compatible(self, document: JsonObject) -> bool:
        """Returns whether `document` has the type of model that this class builds."""
        return True

    def read_vocabulary(self, directory: Path) -> JsonObject:
        """Returns the document for a checkpoint `directory` that has no `tokenizer.json`."""
        document = vocabulary_files.read_sentencepiece(directory)
        self.named_tokens = get_named_tokens({**SENTENCEPIECE_NAMED_TOKENS, **self.settings})
        added_tokens = self.settings.get(ADDED_TOKENS_KEY, {})
        vocabulary = document["model"]["vocab"]
        if isinstance(vocabulary, dict):
            # An added token with the id of a reserved BPE token renames it.
            renamed = {
                int(id_): token["content"]
                for id_, token in added_tokens.items()
                if token["content"] not in vocabulary
            }
            document["model"]["vocab"] = {
                renamed.get(id_, text): id_ for text, id_ in vocabulary.items()
            }
        if metaspace := components.find_component(document["pre_tokenizer"], "Metaspace"):
            for token in added_tokens.values():  # Normalization would give them the prefix too.
                token["normalized"] = False
            if self.settings.get("legacy", True):
                # Metaspace adds no prefix to a text that starts with a space. SentencePiece does.
                prefix = components.create_replace(
                    rf"\A{SPACE_MARK}", SPACE_MARK * 2, is_regex=True
                )
                normalizers = [*components.iterate_components(document["normalizer"]), prefix]
                document["normalizer"] = components.create_sequence("normalizers", *normalizers)
            else:
                metaspace["prepend_scheme"] = "first"
        return document

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        """Returns the components with which transformers replaces those of `document`."""
        return {}

    def apply_settings(self, document: JsonObject) -> None:
        """Updates, in place, the components of `document` that the settings override."""
        document |= self.create_pipeline(document)

    def list_extra_tokens(self) -> Sequence[str]:
        """Returns the class's unnamed special tokens, such as sentinels and language codes."""
        return ()

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates | None:
        """Returns the post-processor's templates, or None to keep those of `tokenizer.json`."""
        return None

    def _get_setting(self, name: str, default: Any) -> Any:
        return default if self.settings.get(name) is None else self.settings[name]


class GPT2Tokenizer(TokenizerClass):
    """Byte-level BPE."""

    name = "GPT2Tokenizer"
    default_tokens: ClassVar = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)

    def is_compatible(self, document: JsonObject) -> bool:
        return components.get_model_type(document) == "BPE" and _is_byte_level(document)

    def read_vocabulary(self, directory: Path) -> JsonObject:
        return vocabulary_files.read_byte_level_bpe(directory)

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        add_prefix_space = self._get_setting("add_prefix_space", False)
        return {
            "normalizer": None,
            "pre_tokenizer": components.create_byte_level(add_prefix_space),
            "decoder": components.create_byte_level(True),
        }

    def apply_settings(self, document: JsonObject) -> None:
        """Keeps the file's other pre-tokenizers, since the model was trained with them."""
        byte_level = components.find_component(document["pre_tokenizer"], "ByteLevel")
        assert byte_level is not None
        file_value = byte_level["add_prefix_space"]
        byte_level["add_prefix_space"] = self._get_setting("add_prefix_space", file_value)


class GPTNeoXTokenizer(GPT2Tokenizer):
    """Byte-level BPE with NFC normalization. It discards the template of `tokenizer.json`."""

    name = "GPTNeoXTokenizer"
    default_tokens: ClassVar = {**GPT2Tokenizer.default_tokens, "pad_token": "<|padding|>"}

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        return super().create_pipeline(document) | {"normalizer": {"type": "NFC"}}

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates | None:
        return ([FIRST_TEXT], [FIRST_TEXT, SECOND_TEXT]) if document.get("post_processor") else None


class Qwen2Tokenizer(GPT2Tokenizer):
    """Byte-level BPE with NFC normalization and a different pre-tokenizer regex."""

    name = "Qwen2Tokenizer"
    default_tokens: ClassVar = dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT)

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        pipeline = super().create_pipeline(document)
        split = components.create_split(QWEN2_WORD_REGEX)
        byte_level = pipeline["pre_tokenizer"] | {"use_regex": False}
        pre_tokenizer = components.create_sequence("pretokenizers", split, byte_level)
        return pipeline | {"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer}


class RobertaTokenizer(GPT2Tokenizer):
    """Byte-level BPE that wraps each text in <s> and </s>. BART uses it too."""

    name = "RobertaTokenizer"
    default_tokens: ClassVar = FAIRSEQ_NAMED_TOKENS

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates:
        return _create_roberta_templates(self.named_tokens, "cls_token", "sep_token")


class BertTokenizer(TokenizerClass):
    """WordPiece that wraps each text in [CLS] and [SEP]."""

    name = "BertTokenizer"
    default_tokens: ClassVar = {
        f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
    }
    second_type_id = 1
    # Maps each setting to the normalizer option that it controls.
    normalizer_options: ClassVar = {
        "do_lower_case": "lowercase",
        "tokenize_chinese_chars": "handle_chinese_chars",
        "strip_accents": "strip_accents",
    }

    def is_compatible(self, document: JsonObject) -> bool:
        return components.get_model_type(document) == "WordPiece"

    def read_vocabulary(self, directory: Path) -> JsonObject:
        return vocabulary_files.read_wordpiece(directory, self.named_tokens["unk_token"])

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        defaults = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
        return {
            "normalizer": {"type": "BertNormalizer", "strip_accents": None}
            | defaults
            | self._get_normalizer_overrides(),
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        }

    def apply_settings(self, document: JsonObject) -> None:
        overrides = self._get_normalizer_overrides()
        if normalizer := components.find_component(document.get("normalizer"), "BertNormalizer"):
            normalizer |= overrides
        elif overrides:
            super().apply_settings(document)
        if "unk_token" in self.settings:
            document["model"]["unk_token"] = self.named_tokens["unk_token"]

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates:
        single = [self.named_tokens["cls_token"], FIRST_TEXT, self.named_tokens["sep_token"]]
        return single, [*single, SECOND_TEXT, self.named_tokens["sep_token"]]

    def _get_normalizer_overrides(self) -> JsonObject:
        options = self.normalizer_options.items()
        return {option: self.settings[name] for name, option in options if name in self.settings}


class ByteFallbackTokenizer(TokenizerClass):
    """The base of the classes for SentencePiece BPE with byte fallback."""

    has_byte_fallback = True

    def is_compatible(self, document: JsonObject) -> bool:
        return components.get_model_type(document) == "BPE" and not _is_byte_level(document)

    def read_vocabulary(self, directory: Path) -> JsonObject:
        return vocabulary_files.read_sentencepiece(directory, adds_user_tokens=True)


class GemmaTokenizer(ByteFallbackTokenizer):
    """SentencePiece BPE that adds no space before a text."""

    name = "GemmaTokenizer"
    default_tokens: ClassVar = {
        f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")
    }

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        split = {"pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        return {
            "normalizer": components.create_replace(" ", SPACE_MARK),
            "pre_tokenizer": {"type": "Split", **split},
            "decoder": components.create_byte_fallback_decoder(strips_prefix_space=False),
        }


class LlamaTokenizer(ByteFallbackTokenizer):
    """SentencePiece BPE that by default adds a space before a text."""

    name = "LlamaTokenizer"
    default_tokens: ClassVar = SENTENCEPIECE_NAMED_TOKENS

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        # "always" also puts a space before the text that follows a special token.
        add_prefix_space = self._get_setting("add_prefix_space", True)
        scheme = "always" if self.settings.get("legacy") else "first"
        scheme = scheme if add_prefix_space else "never"
        decoder = components.create_byte_fallback_decoder(strips_prefix_space=add_prefix_space)
        metaspace = components.create_metaspace(scheme, split=False)
        return {"normalizer": None, "pre_tokenizer": metaspace, "decoder": decoder}

    def apply_settings(self, document: JsonObject) -> None:
        if any(self.settings.get(name) is not None for name in ("legacy", "add_prefix_space")):
            super().apply_settings(document)


class UnigramTokenizer(TokenizerClass):
    """The base of the unigram classes, whose pipeline always replaces that of `tokenizer.json`.

    Older conversions emit a token for a trailing space and for a space before a special token,
    which the SentencePiece model that the checkpoint was trained with does not.
    """

    def is_compatible(self, document: JsonObject) -> bool:
        return components.get_model_type(document) == "Unigram"

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        metaspace = components.create_metaspace(self._get_prepend_scheme(), split=True)
        splitter = {"type": "WhitespaceSplit"}
        return {
            "normalizer": components.find_component(document.get("normalizer"), "Precompiled"),
            "pre_tokenizer": components.create_sequence("pretokenizers", splitter, metaspace),
            "decoder": metaspace,
        }

    def _get_prepend_scheme(self) -> str:
        return "always"


class T5Tokenizer(UnigramTokenizer):
    """Unigram with sentinel tokens, which appends </s> to each text."""

    name = "T5Tokenizer"
    default_tokens: ClassVar = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

    def read_vocabulary(self, directory: Path) -> JsonObject:
        sentinels = self.list_extra_tokens()[::-1]
        return vocabulary_files.read_sentencepiece(
            directory, vocabulary_files.T5_SENTENCEPIECE_FILE, appended_tokens=sentinels
        )

    def list_extra_tokens(self) -> Sequence[str]:
        return [f"<extra_id_{index}>" for index in range(self._get_setting("extra_ids", 100))]

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates:
        single = [FIRST_TEXT, self.named_tokens["eos_token"]]
        return single, [*single, SECOND_TEXT, self.named_tokens["eos_token"]]


class XLMRobertaTokenizer(UnigramTokenizer):
    """Unigram with fairseq's ids, for multilingual BERT and RoBERTa checkpoints."""

    name = "XLMRobertaTokenizer"
    default_tokens: ClassVar = FAIRSEQ_NAMED_TOKENS

    def read_vocabulary(self, directory: Path) -> JsonObject:
        names = ("bos_token", "pad_token", "eos_token", "unk_token")
        tokens = [*self.list_extra_tokens(), self.named_tokens["mask_token"]]
        return vocabulary_files.read_sentencepiece(
            directory,
            vocabulary_files.FAIRSEQ_SENTENCEPIECE_FILE,
            appended_tokens=tokens,
            fairseq_tokens=[self.named_tokens[name] for name in names],
        )

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates:
        return _create_roberta_templates(self.named_tokens, "bos_token", "eos_token")

    def _get_prepend_scheme(self) -> str:
        return "always" if self._get_setting("add_prefix_space", True) else "never"


class MBartTokenizer(XLMRobertaTokenizer):
    """mBART-25, where the source language code follows the end token."""

    name = "MBartTokenizer"

    def list_extra_tokens(self) -> Sequence[str]:
        return MBART_LANGUAGES

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        return self._collapse_spaces(super().create_pipeline(document), SPACE_MARK)

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates:
        suffix = [self.named_tokens["eos_token"], self._get_source_language(document)]
        return [FIRST_TEXT, *suffix], [FIRST_TEXT, SECOND_TEXT, *suffix]

    def _get_prepend_scheme(self) -> str:
        return "always"

    def _get_source_language(self, document: JsonObject) -> str:
        template = components.find_component(document.get("post_processor"), "TemplateProcessing")
        file_tokens = template["special_tokens"] if template else ()
        file_value = next((token for token in file_tokens if token in MBART_50_LANGUAGES), "en_XX")
        return self._get_setting("src_lang", file_value)

    @staticmethod
    def _collapse_spaces(pipeline: JsonObject, replacement: str) -> JsonObject:
        normalizer = components.create_sequence(
            "normalizers",
            pipeline["normalizer"],
            {"type": "Strip", "strip_left": False, "strip_right": True},
            components.create_replace(" {2,}", replacement, is_regex=True),
        )
        return pipeline | {"normalizer": normalizer}


class MBart50Tokenizer(MBartTokenizer):
    """mBART-50, where the source language code precedes the text."""

    name = "MBart50Tokenizer"

    def list_extra_tokens(self) -> Sequence[str]:
        return MBART_50_LANGUAGES

    def create_pipeline(self, document: JsonObject) -> JsonObject:
        pipeline = self._collapse_spaces(UnigramTokenizer.create_pipeline(self, document), " ")
        return pipeline | {"pre_tokenizer": components.create_metaspace("always", split=True)}

    def create_templates(self, document: JsonObject) -> PostProcessorTemplates:
        language = self._get_source_language(document)
        end = self.named_tokens["eos_token"]
        return [language, FIRST_TEXT, end], [language, FIRST_TEXT, SECOND_TEXT, end]


CLASSES_BY_MODEL_TYPE: dict[str, type[TokenizerClass]] = {
    **dict.fromkeys(("gpt2", "gpt_neo", "opt"), GPT2Tokenizer),
    "gpt_neox": GPTNeoXTokenizer,
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), Qwen2Tokenizer),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), GemmaTokenizer),
    "t5": T5Tokenizer,
    "bart": RobertaTokenizer,
    "mbart": MBartTokenizer,
    "bert": BertTokenizer,
    "roberta": RobertaTokenizer,
}
# AutoTokenizer disregards the declared tokenizer_class of these model types.
FORCED_CLASSES: dict[str, type[TokenizerClass]] = {
    **dict.fromkeys(("mistral", "olmo2", "phi3"), TokenizerClass),
    "qwen2": Qwen2Tokenizer,
}
CLASSES_BY_NAME: dict[str, type[TokenizerClass]] = {
    **{class_type.name: class_type for class_type in CLASSES_BY_MODEL_TYPE.values()},
    **{
        class_type.name: class_type
        for class_type in (LlamaTokenizer, XLMRobertaTokenizer, MBart50Tokenizer)
    },
    **dict.fromkeys(("PreTrainedTokenizer", "TokenizersBackend"), TokenizerClass),
    **dict.fromkeys(("DistilBertTokenizer", "ElectraTokenizer"), BertTokenizer),
    "BartTokenizer": RobertaTokenizer,
}


def select_class(declared_name: str | None, model_type: str | None) -> type[TokenizerClass] | None:
    """Selects the class that `AutoTokenizer` would use.

    Args:
        declared_name: The checkpoint's `tokenizer_class`, if it has one.
        model_type: The `model_type` of its `config.json`, if it has one.

    Returns:
        The class, or None if the declared class is not implemented here.
    """
    if model_type in FORCED_CLASSES:
        return FORCED_CLASSES[model_type]
    if declared_name:
        return CLASSES_BY_NAME.get(declared_name.removesuffix("Fast"))
    return CLASSES_BY_MODEL_TYPE.get(str(model_type), TokenizerClass)


def _is_byte_level(document: JsonObject) -> bool:
    return components.find_component(document.get("pre_tokenizer"), "ByteLevel") is not None


def _create_roberta_templates(
    tokens: Mapping[str, str], start_name: str, end_name: str
) -> PostProcessorTemplates:
    single = [tokens[start_name], FIRST_TEXT, tokens[end_name]]
    return single, [*single, tokens[end_name], SECOND_TEXT, tokens[end_name]]
