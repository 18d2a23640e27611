"""Conversion of a `generation_config.json` to a decoder."""

import pytest

import nlg_jax as nlg
from nlg_jax.decoding.generation_config import (
    build_checkpoint_decoder,
    get_checkpoint_max_new_tokens,
)

SUMMARIZER_CONFIG = {
    "num_beams": 4,
    "length_penalty": 2.0,
    "early_stopping": True,
    "pad_token_id": 1,
    "min_length": 56,
    "max_length": 142,
    "no_repeat_ngram_size": 3,
    "top_k": 5,
}


@pytest.mark.parametrize(
    ("settings", "spec"),
    [
        ({"temperature": 0.5, "num_beam_groups": 1, "bad_words_ids": []}, "greedy"),
        ({"encoder_repetition_penalty": 1.0, "num_assistant_tokens": 20}, "greedy"),
        ({"do_sample": True, "temperature": 0.6}, "temperature(0.6) + top_k(50) + sample"),
        ({"renormalize_logits": True}, "greedy"),
        (
            {"renormalize_logits": True, "num_beams": 2, "early_stopping": "never"},
            "renormalize + beam(2)",
        ),
        ({"do_sample": True, "top_k": 0, "top_p": 1.0}, "sample"),
        (
            {"do_sample": True, "top_k": 0, "eta_cutoff": 0.01, "min_p": 0.05, "epsilon_cutoff": 0},
            "min_p(0.05) + eta(0.01) + sample",
        ),
        (
            SUMMARIZER_CONFIG,
            "no_repeat_ngram(3) + min_length(55) + "
            'beam(4, length_penalty=2.0, stopping="full_pool")',
        ),
    ],
)
def test_settings_map_to_the_equivalent_decoder(settings, spec):
    assert repr(build_checkpoint_decoder(settings, conditional=True)) == spec


def test_max_length_includes_the_decoder_start_token():
    assert get_checkpoint_max_new_tokens(SUMMARIZER_CONFIG, conditional=True) == 141
    assert (
        get_checkpoint_max_new_tokens({"max_new_tokens": 9, "max_length": 20}, conditional=False)
        == 9
    )
    with pytest.raises(nlg.InputError, match="counts the prompt"):
        get_checkpoint_max_new_tokens(SUMMARIZER_CONFIG, conditional=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bad_words_ids": [[3]]}, "sets bad_words_ids"),
        ({"encoder_repetition_penalty": 1.5}, "sets encoder_repetition_penalty"),
        ({"guidance_scale": 0}, "sets guidance_scale"),
        ({"forced_eos_token_id": 0}, "sets forced_eos_token_id"),
        ({"min_length": 5}, "sets min_length=5"),
        ({"do_sample": True, "num_beams": 2}, "samples within beam search"),
    ],
)
def test_unsupported_setting_raises(settings, message):
    with pytest.raises(nlg.InputError, match=message):
        build_checkpoint_decoder(settings, conditional=False)
