"""Runs the code of docs/adding-a-family.md on a tiny Granite that transformers builds and saves."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import nlg_jax as nlg
from nlg_jax.models.components import ModelConfig
from tests import checkpoint_fixtures
from tests.parity import reference_models
from tests.vocabularies import update_json

pytestmark = pytest.mark.usefixtures("fast_compilation")

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-family.md"
CHECKPOINT = "ibm-granite/granite-3.3-2b-base"  # A local directory takes precedence over the hub.
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}


def test_granite_matches_transformers_before_and_after_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    settings = checkpoint_fixtures.get_config_dict("llama", tie_word_embeddings=True, **MULTIPLIERS)
    model = transformers.GraniteForCausalLM(transformers.GraniteConfig(**settings))
    for name, weight in model.state_dict().items():
        weight.normal_(float("norm.weight" in name), 0.3)
    directory = checkpoint_fixtures.write_tokenizer(tmp_path / CHECKPOINT, "llama")
    update_json(directory / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    model.save_pretrained(directory)
    with pytest.raises(nlg.InputError, match=f"'granite', which is not supported.*{PAGE.name}"):
        nlg.load(CHECKPOINT)

    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())))
    with mock.patch.dict(ModelConfig.registry):
        namespace = runpy.run_path(str(script))  # Its last block compares the log-probabilities.
        nlg.export(CHECKPOINT, "exported")
        lm, reference = reference_models.load_with_reference("exported")
    assert isinstance(reference, transformers.GraniteForCausalLM)
    for compared_lm in (namespace["lm"], lm):
        error = reference_models.compute_max_logit_error(
            compared_lm, reference, namespace["tokens"]
        )
        assert error < 1e-4
