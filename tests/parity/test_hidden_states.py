"""`hidden_states(layer=...)` of causal models against `hidden_states[layer]` of transformers."""

import numpy as np
import pytest
import torch

from tests import checkpoint_fixtures, reference_gpt2
from tests.parity import reference_models

pytestmark = pytest.mark.usefixtures("fast_compilation")


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_every_layer_matches(tmp_path, family):
    if family == "gpt2":
        reference_gpt2.write_gpt2(tmp_path)
    else:
        checkpoint_fixtures.write_checkpoint(tmp_path, family, sliding_window=4)
    lm, reference = reference_models.load_with_reference(tmp_path)
    texts = ["ab", "a longer text"]
    outputs = [
        reference(torch.tensor([lm.encode_prompt(text)]), output_hidden_states=True)
        for text in texts
    ]
    assert len(outputs[0].hidden_states) >= 3
    for layer in range(len(outputs[0].hidden_states)):
        states = lm.hidden_states(texts, layer=layer, include_special_tokens=True)
        for actual, output in zip(states, outputs, strict=True):
            np.testing.assert_allclose(actual, output.hidden_states[layer][0], atol=1e-4)
