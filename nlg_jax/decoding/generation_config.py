"""The `checkpoint` decoder, built from the `generation_config.json` of a transformers model."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from nlg_jax.core.errors import InputError
from nlg_jax.decoding.base import Chain, Decoder, Search, Transform, TransformedSearch
from nlg_jax.decoding.search.beam_search import Beam
from nlg_jax.decoding.search.greedy import Greedy
from nlg_jax.decoding.search.sampling import Sample
from nlg_jax.decoding.transforms.min_p_epsilon_eta import Epsilon, Eta, MinP
from nlg_jax.decoding.transforms.penalties import MinLength, NoRepeatNgram, RepetitionPenalty
from nlg_jax.decoding.transforms.renormalize import Renormalize
from nlg_jax.decoding.transforms.temperature import Temperature
from nlg_jax.decoding.transforms.top_k_top_p import TopK, TopP
from nlg_jax.decoding.transforms.typical import Typical

DEFAULT_TOP_K = 50  # transformers applies it when sampling, unless the checkpoint sets top_k.

# Each setting's transform and the value that disables it, in the order that transformers applies.
PENALTY_SETTINGS: dict[str, tuple[Callable[[Any], Transform], float]] = {
    "repetition_penalty": (RepetitionPenalty, 1),
    "no_repeat_ngram_size": (NoRepeatNgram, 0),
    "min_new_tokens": (MinLength, 0),
}
SAMPLING_SETTINGS: dict[str, tuple[Callable[[Any], Transform], float]] = {
    "temperature": (Temperature, 1),
    "top_k": (TopK, 0),
    "top_p": (TopP, 1),
    "min_p": (MinP, 0),
    "typical_p": (Typical, 1),
    "epsilon_cutoff": (Epsilon, 0),
    "eta_cutoff": (Eta, 0),
}
# From the `early_stopping` setting to the `stopping` option of `Beam`.
STOPPING_MODES: dict[Any, Any] = {True: "full_pool", False: "heuristic", "never": "exact"}
SEARCH_SETTINGS = (
    "do_sample",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "renormalize_logits",
)
LENGTH_SETTINGS = ("max_length", "min_length", "max_new_tokens")
FORCED_TOKEN_SETTINGS = ("forced_bos_token_id", "forced_eos_token_id")
# Settings that no decoder implements, with the value other than None that disables each.
UNSUPPORTED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("force_words_ids", "constraints", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("max_time", "top_h", "assistant_ensemble_weight")),
    "token_healing": False,
}
# Settings that affect speed, memory or the output format, but not the distribution of the tokens.
IGNORED_SETTINGS = (
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "low_memory"),
    *("return_dict_in_generate", "remove_invalid_values", "use_mtp", "speculation_type"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
SUPPORTED_SETTINGS = (*PENALTY_SETTINGS, *SAMPLING_SETTINGS, *SEARCH_SETTINGS, *LENGTH_SETTINGS)
DECODING_SETTINGS = (*SUPPORTED_SETTINGS, *UNSUPPORTED_SETTINGS)


class Checkpoint(Decoder):
    """A placeholder for the decoder that transformers uses by default for the loaded model."""

    def split(self) -> NoReturn:
        raise InputError(
            "The decoder checkpoint stands alone: it cannot be chained, and needs the generation "
            "config of a loaded model. Pass it to generate, or specify the decoder explicitly."
        )


def build_checkpoint_decoder(
    settings: Mapping[str, Any], *, conditional: bool, suppressed_tokens: Collection[int] = ()
) -> Decoder:
    """Builds the decoder that a generation config describes.

    Args:
        settings: The contents of `generation_config.json`.
        conditional: Whether the model is an encoder-decoder.
        suppressed_tokens: The tokens that the model bans under every decoder.

    Returns:
        The decoder that matches `generate` of transformers under these settings.

    Raises:
        InputError: If a setting would change the generated tokens and is not supported.
    """
    settings = {"top_k": DEFAULT_TOP_K, **settings}
    if conditional:  # min_length includes the prompt, which is the decoder start token.
        min_length = settings.pop("min_length", 0)
        settings.setdefault("min_new_tokens", max(min_length - 1, 0))
    num_beams = settings.get("num_beams", 1)
    do_sample = settings.get("do_sample")
    if suppressed_tokens and (bad_words := settings.get("bad_words_ids")):
        # transformers disregards an entry that is only the end token.
        handled_words = [[token] for token in (*suppressed_tokens, settings.get("eos_token_id"))]
        settings["bad_words_ids"] = [word for word in bad_words if word not in handled_words]
    if not do_sample:
        settings.pop("top_h", None)
    for name, value in settings.items():
        if _is_unsupported(name, value, conditional=conditional):
            raise InputError(
                f"The checkpoint sets {name}={value!r:.40}, which is not supported. Specify a "
                "decoder explicitly."
            )
    if do_sample and num_beams > 1:
        raise InputError(
            f"The checkpoint samples within beam search (do_sample=True, num_beams={num_beams}), "
            "which is not supported. Specify a decoder explicitly."
        )

    transform_settings = PENALTY_SETTINGS | SAMPLING_SETTINGS if do_sample else PENALTY_SETTINGS
    transforms = tuple(
        make_transform(settings[name])
        for name, (make_transform, disabled_value) in transform_settings.items()
        if settings.get(name, disabled_value) != disabled_value
    )
    search: Search = Sample() if do_sample else Greedy()
    if num_beams > 1:
        early_stopping = settings.get("early_stopping", False)
        stopping: Any = STOPPING_MODES.get(early_stopping, early_stopping)
        length_penalty = settings.get("length_penalty", 1.0)
        search = Beam(num_beams, length_penalty=length_penalty, stopping=stopping)
        if settings.get("renormalize_logits"):  # It affects only beam scores.
            transforms += (Renormalize(),)
    return TransformedSearch(Chain(transforms), search) if transforms else search


def get_checkpoint_max_new_tokens(settings: Mapping[str, Any], *, conditional: bool) -> int | None:
    """Reads the limit on generated tokens from a generation config.

    Args:
        settings: The contents of `generation_config.json`.
        conditional: Whether the model is an encoder-decoder, whose prompt is one start token.

    Returns:
        `max_new_tokens`, or `max_length` minus the start token, or None if neither is set.

    Raises:
        InputError: If a language model sets only `max_length`, which depends on the prompt length.
    """
    if "max_new_tokens" in settings or "max_length" not in settings:
        return settings.get("max_new_tokens")
    if not conditional:
        raise InputError(
            f"The checkpoint's max_length, {settings['max_length']}, counts the prompt. Pass "
            "max_new_tokens."
        )
    return settings["max_length"] - 1


def _is_unsupported(name: str, value: Any, *, conditional: bool) -> bool:
    """Whether the setting would change the tokens in transformers and has no equivalent here."""
    if value is None or value in ([], {}):
        return False
    if name in FORCED_TOKEN_SETTINGS:  # An encoder-decoder model applies them under every decoder.
        return not conditional
    if name in UNSUPPORTED_SETTINGS:
        return value != UNSUPPORTED_SETTINGS[name]
    is_known = name in (*SUPPORTED_SETTINGS, *IGNORED_SETTINGS) or name.endswith("_token_id")
    return bool(value) and (not is_known or name == "min_length")
