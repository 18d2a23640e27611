"""Every tokenizer setting of each family, with and without `tokenizer.json`."""

import inspect
import json
import re
import shutil

import huggingface_hub
import pytest
import transformers
from transformers import AutoTokenizer

import nlg_jax as nlg
from nlg_jax.text.huggingface import config_files, vocabulary_files
from nlg_jax.text.huggingface.tokenizer import HuggingFaceTokenizer
from tests import checkpoint_fixtures
from tests.parity import reference_models
from tests.training import runs
from tests.vocabularies import TEXTS, update_json, write_vocabulary

pytestmark = pytest.mark.usefixtures("fast_compilation")

# The model type, the vocabulary file and the declared tokenizer_class.
FAMILIES = {
    "gpt2": ("gpt2", "vocab.json", None),
    "smollm": ("llama", "vocab.json", "GPT2Tokenizer"),
    "llama": ("llama", "tokenizer.model", "LlamaTokenizer"),
    "mistral": ("mistral", "tokenizer.model", "LlamaTokenizer"),
    "qwen2": ("qwen2", "vocab.json", None),
    "gpt_neox": ("gpt_neox", "vocab.json", None),
    "gemma": ("gemma3_text", "tokenizer.model", None),
    "phi3": ("phi3", "tokenizer.model", "LlamaTokenizer"),
    "t5": ("t5", "spiece.model", None),
    "bart": ("bart", "vocab.json", "BartTokenizer"),
    "mbart": ("mbart", "sentencepiece.bpe.model", None),
    "mbart50": ("mbart", "sentencepiece.bpe.model", "MBart50Tokenizer"),
    "bert": ("bert", "vocab.txt", None),
    "roberta": ("roberta", "vocab.json", None),
    "xlm_roberta": ("roberta", "sentencepiece.bpe.model", "XLMRobertaTokenizer"),
}
NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
# Each dictionary is one variant. Together they hold every setting that can change an id.
VARIANTS = [
    {"add_prefix_space": True, "legacy": True, "do_lower_case": False, "src_lang": "de_DE"},
    {"add_prefix_space": False, "strip_accents": False, "tokenize_chinese_chars": False},
    {"legacy": False, "add_bos_token": True, "add_eos_token": True, "extra_ids": 3},
    {"split_special_tokens": True, "additional_special_tokens": ["<new>"]},
    {"extra_special_tokens": {"image_token": "<new>"}},
    {"added_tokens_decoder": {"5000": {"content": "<new>", "lstrip": True, "rstrip": True}}},
    {"pad_token": "<new>", "sep_token": "<last>"},
]
# Checked by the tests of chat templates, or rejected.
OTHER_SETTINGS = {"chat_template", "chat_control_tokens", "sanitize_control_tokens"}
OTHER_SETTINGS |= {"fix_mistral_regex", *(f"{name}_token" for name in NAMED_TOKENS)}
IGNORED_SETTINGS = {
    # Padding, truncation and offsets, which are never applied here.
    *("model_max_length", "max_len", "padding_side", "truncation_side", "trim_offsets"),
    *("tokenizer_padding", "tokenizer_truncation", "model_input_names"),
    # Decoding, response parsing and labels.
    *("errors", "clean_up_tokenization_spaces", "response_template", "response_schema", "tgt_lang"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    # Unused, or passed by from_pretrained itself.
    *("use_default_system_prompt", "verbose", "backend", "processor_class", "name_or_path"),
    *("vocab", "merges", "unk_id", "vocab_file", "tokenizer_file", "gguf_file", "files_loaded"),
    *("tokenizer", "tokenizer_object", "post_processor", "model_specific_special_tokens"),
}


def write_family(directory, family, **settings):
    model_type, file_name, class_name = FAMILIES[family]
    declared = {"tokenizer_class": class_name} if class_name else {}
    return write_vocabulary(directory, file_name, model_type, **declared | settings)


def assert_same_ids(tokenizer, reference, texts=TEXTS):
    for text in texts:
        expected = reference(text).input_ids
        assert tokenizer.special_token_template.wrap(tokenizer.encode(text)) == expected, repr(text)
        decoded = reference.decode(expected, clean_up_tokenization_spaces=False)
        assert tokenizer.decode(expected) == decoded
    pair = reference(*texts[:2], return_token_type_ids=True)
    assert tokenizer.encode_pair(*texts[:2])[0] == pair.input_ids
    if "token_type_ids" in reference.model_input_names:
        assert tokenizer.encode_pair(*texts[:2])[1] == pair.token_type_ids


def assert_matches_and_exports(directory, model_type):
    tokenizer = HuggingFaceTokenizer(directory)
    reference = AutoTokenizer.from_pretrained(directory)
    assert_same_ids(tokenizer, reference)
    exported = directory / "exported"
    tokenizer.save_for_model(exported, model_type)
    shutil.copy(directory / "config.json", exported)
    assert_same_ids(tokenizer, AutoTokenizer.from_pretrained(exported))
    assert_same_ids(HuggingFaceTokenizer(exported), reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_classified(tmp_path, family):
    reference_class = type(AutoTokenizer.from_pretrained(write_family(tmp_path, family)))
    settings = {*reference_class.SPECIAL_TOKENS_ATTRIBUTES}
    for base in reference_class.__mro__[:-1]:
        if "__init__" in vars(base):
            settings |= {*inspect.signature(base.__init__).parameters}
            source = inspect.getsource(base.__init__)
            settings |= {*re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', source)}
    settings = {name for name in settings if name[0] != "_"} - {"self", "args", "kwargs"}
    assert "split_special_tokens" in settings
    assert settings - OTHER_SETTINGS - IGNORED_SETTINGS - set().union(*VARIANTS) == set()


@pytest.mark.parametrize(
    "variant", [{}, *VARIANTS], ids=lambda variant: next(iter(variant), "defaults")
)
@pytest.mark.parametrize("family", FAMILIES)
def test_settings_give_the_same_ids(tmp_path, family, variant):
    model_type = FAMILIES[family][0]
    assert_matches_and_exports(write_family(tmp_path / "old", family, **variant), model_type)

    # A tokenizer.json that was written without the settings.
    defaults = {"extra_ids": variant["extra_ids"]} if "extra_ids" in variant else {}
    converted = AutoTokenizer.from_pretrained(write_family(tmp_path / "new", family, **defaults))
    converted.backend_tokenizer.save(str(tmp_path / "new" / "tokenizer.json"))
    update_json(tmp_path / "new" / "tokenizer_config.json", **variant)
    assert_matches_and_exports(tmp_path / "new", model_type)


@pytest.mark.parametrize(
    ("model_type", "family", "settings"),
    [
        ("opt", None, {"add_bos_token": True, "bos_token": "</s>"}),
        ("gpt_neo", None, {}),
        ("qwen3", None, {}),
        ("qwen3_moe", None, {}),
        ("gpt_neox", "gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("gemma2", "gemma", {"tokenizer_class": "GemmaTokenizer"}),
        ("olmo2", "qwen2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("phi3", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("smollm3", "qwen2", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_model_type_selects_the_same_class(tmp_path, model_type, family, settings):
    """`family` provides a tokenizer.json that adds a BOS token. None leaves only vocab.json."""
    write_vocabulary(tmp_path / "a", "vocab.json", model_type, **settings)
    if family:
        directory = write_family(tmp_path / "b", family, add_bos_token=True, bos_token="<s>")
        converted = AutoTokenizer.from_pretrained(directory)
        converted.backend_tokenizer.save(str(tmp_path / "a" / "tokenizer.json"))
    assert_matches_and_exports(tmp_path / "a", model_type)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "EleutherAI/gpt-neo-125m"])
def test_published_tokenizer_matches_and_exports(tmp_path, name):
    files = ["config.json", "tokenizer.json", *config_files.SETTINGS_FILES]
    snapshot = huggingface_hub.snapshot_download(name, allow_patterns=files)
    shutil.copytree(snapshot, tmp_path / "a", ignore=shutil.ignore_patterns("*.safetensors"))
    model_type = json.loads((tmp_path / "a" / "config.json").read_text())["model_type"]
    assert_matches_and_exports(tmp_path / "a", model_type)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma", {}),
        ("mistral", {}),
        ("mistral", {"added_tokens_decoder": {3: {"content": "<new>"}}}),
    ],
)
def test_user_defined_tokens_of_sentencepiece(tmp_path, family, settings):
    write_family(tmp_path, family, **settings)
    texts = ["the <sep> cat<sep>sat", "<sep>a <new> b"]
    assert_same_ids(HuggingFaceTokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path), texts)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_legacy_settings_files_give_the_same_ids(tmp_path, family):
    write_family(tmp_path, family, pad_token="<sep>")
    update_json(
        tmp_path / "special_tokens_map.json", pad_token={"content": "<new>", "lstrip": True}
    )
    update_json(tmp_path / "added_tokens.json", **{"apples": 5000})
    assert_matches_and_exports(tmp_path, FAMILIES[family][0])


@pytest.mark.parametrize(
    "name",
    [
        "google/flan-t5-small",
        "distilbert/distilgpt2",
        "google-bert/bert-base-cased",
        "unitary/toxic-bert",
    ],
)
def test_published_tokenizers_with_and_without_tokenizer_json(tmp_path, name):
    files = ["config.json", "tokenizer.json", *config_files.SETTINGS_FILES]
    files += vocabulary_files.VOCABULARY_FILES
    snapshot = huggingface_hub.snapshot_download(name, allow_patterns=files)
    shutil.copytree(snapshot, tmp_path / "a", ignore=shutil.ignore_patterns("*.safetensors"))
    reference = AutoTokenizer.from_pretrained(tmp_path / "a")
    assert_same_ids(HuggingFaceTokenizer(tmp_path / "a"), reference)
    (tmp_path / "a" / "tokenizer.json").unlink(missing_ok=True)
    assert_same_ids(HuggingFaceTokenizer(tmp_path / "a"), reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_empty_tokenizer_saved_by_transformers_raises(tmp_path, family):
    reference_class = type(AutoTokenizer.from_pretrained(write_family(tmp_path, family)))
    if reference_class is transformers.TokenizersBackend:
        reference_class = transformers.LlamaTokenizer
    reference_class().save_pretrained(tmp_path)
    with pytest.raises(nlg.InputError, match="empty vocabulary"):
        HuggingFaceTokenizer(tmp_path)


def assert_export_gives_the_same_ids(source, output_directory, **options):
    nlg.export(source, output_directory)
    reference = AutoTokenizer.from_pretrained(output_directory, **options)
    for lm in nlg.load(source), nlg.load(output_directory):
        suffix = [*lm.end_tokens] if isinstance(lm.model, nlg.MaskedModel) else []
        for text in TEXTS[:4]:
            assert reference(text).input_ids == reference_models.encode_input(lm, text) + suffix
    return reference


@pytest.mark.parametrize("family", checkpoint_fixtures.FAMILIES)
def test_export_preserves_tokenizer_of_another_family(tmp_path, family):
    assert_export_gives_the_same_ids(
        checkpoint_fixtures.write_checkpoint(tmp_path / "a", family), tmp_path / "b"
    )


def test_export_preserves_ids_of_qwen2_trained_from_scratch(tmp_path):
    architecture = "qwen2(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)"
    config = runs.make_config(
        runs.write_corpus(tmp_path / "a.txt"), steps=1, architecture=architecture
    )
    nlg.train(config, tmp_path / "run")
    assert_export_gives_the_same_ids(tmp_path / "run", tmp_path / "default")
    assert_export_gives_the_same_ids(tmp_path / "run", tmp_path / "trusted", trust_remote_code=True)


@pytest.mark.parametrize("family", ["mbart", "mbart50"])
def test_export_preserves_mbart_languages(tmp_path, family):
    directory = checkpoint_fixtures.write_checkpoint(tmp_path / "a", "mbart", eos_token_id=2)
    (directory / "tokenizer.json").unlink()
    write_family(directory, family, src_lang="en_XX")
    reference = assert_export_gives_the_same_ids(f"{directory}@de_DE:fr_XX", tmp_path / "b")
    assert (reference.src_lang, reference.tgt_lang) == ("de_DE", "fr_XX")


CHAT_TEMPLATE = """{{ bos_token }}{% set state = namespace(count=0) %}
{% for message in messages %}
    {% set state.count = state.count + 1 %}
    {{ dict(index=state.count, keys=message.keys() | list) | tojson(false, 1) }}
    {% generation %}
        {% set role = message.role %}
        [{{ role }}] {{ message.reasoning_content }} {{ CONTENT }}{{ eos_token }}
    {% endgeneration %}{{ role }}
{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""


@pytest.mark.parametrize("content", ["message.content", "message.content | trim"])
@pytest.mark.parametrize("final_content", [None, "", "It is ", " a\n"])
def test_chat_templates_render_the_same(tmp_path, content, final_content):
    write_family(tmp_path, "gpt2", chat_template=CHAT_TEMPLATE.replace("CONTENT", content))
    messages = [
        {"role": "user", "content": "It is <é>", "name": None},
        {"role": "assistant", "content": "No ", "thinking": "Hm."},
        {"role": "user", "content": "Why?"},
    ]
    is_continued = final_content is not None
    if is_continued:
        messages.append({"role": "assistant", "content": final_content})
    before = json.dumps(messages)
    actual = HuggingFaceTokenizer(tmp_path).get_chat_template().render(messages)
    assert json.dumps(messages) == before
    assert actual == AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=not is_continued,
        continue_final_message=is_continued,
    )
