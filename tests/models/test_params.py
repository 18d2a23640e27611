import pytest

from nlg_jax.models.params import get_embedding_paths
from tests import model_fixtures


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", {"token_embedding", "position_embedding"}),
        ("llama", {"token_embedding", "separate_head"}),
        ("feed_forward", {"token_embedding", "head"}),
        ("stacked_gru", {"decoder.token_embedding", "spelling.byte_embedding"}),
        (
            "t5",
            {
                "decoder.token_embedding",
                "decoder.relative_positions.embedding",
                "encoder.relative_positions.embedding",
            },
        ),
    ],
)
def test_embedding_paths_are_the_embedding_tables_and_lm_heads(name, expected):
    assert get_embedding_paths(model_fixtures.get_model(name)) == expected
