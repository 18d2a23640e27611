"""Luong and Bahdanau attention of an RNN decoder over the encoder states, with coverage."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.layers.encoders import EncoderOutput
from nlg_jax.layers.linear import create_lecun_linear, init_normal, init_zeros
from nlg_jax.ops.additive_attention import compute_additive_scores
from nlg_jax.ops.rnn_scan import ApplyWeight, Weights


class SourceAttentionCache(NamedTuple):
    """The keys and values of each source, which all of its hypotheses share."""

    # The matmul operands, which `rnn_scan` treats as per-row weights: "values" [B, E, S], and
    # "keys" [B, S, D] unless the attention is additive.
    weights: Weights
    additive_keys: jax.Array | None  # [B, S, D], for additive attention only.
    mask: jax.Array  # [B, S], false at padding.


class SourceAttention(nnx.Module):
    """Computes α = softmax(e) and the context Σ α_j h_j, for a query s and encoder states h_j.

    Args:
        score_function: "dot" is e_j = sᵀh_j and "multiplicative" is sᵀW·h_j (Luong et al., 2015,
            section 3.1). "additive" is vᵀtanh(W_h·h_j + b + W_s·s) (Bahdanau et al., 2015, section
            A.1.2).
        query_size: The decoder's hidden size D.
        encoder_hidden_size: The size E of the encoder states.
        use_coverage: Whether to add w·k_j, where k_j is the sum of the earlier attention weights on
            token j. Additive attention adds it inside the tanh (See et al., 2017, eq. 11), and the
            other score functions add it to e_j.
        rngs: Supplies the `params` keys.

    Attributes:
        key: W or W_h, with the bias b.
        query: W_s.
        score: v.
        coverage: w.
    """

    def __init__(
        self,
        score_function: Literal["dot", "multiplicative", "additive"],
        query_size: int,
        encoder_hidden_size: int,
        *,
        use_coverage: bool,
        rngs: nnx.Rngs,
    ) -> None:
        has_key_projection = score_function != "dot"
        is_additive = score_function == "additive"
        stddev = query_size**-0.5
        self.key = (
            create_lecun_linear(encoder_hidden_size, query_size, rngs)
            if has_key_projection
            else None
        )
        self.query = (
            init_normal(rngs, (query_size, query_size), stddev, ("mlp", "embed"))
            if is_additive
            else None
        )
        self.score = init_normal(rngs, (query_size,), stddev, ("mlp",)) if is_additive else None
        coverage_size = query_size if is_additive else 1
        self.coverage = init_zeros(coverage_size, "mlp") if use_coverage else None

    def get_scan_weights(self) -> Weights:
        """Returns the parameters that `__call__` applies through `apply_weight`, by name."""
        return {} if self.query is None else {"query": self.query[...]}

    def project_key_value(self, source: EncoderOutput) -> SourceAttentionCache:
        """Computes the keys and values of `source`, once for all decoder steps."""
        keys = source.states if self.key is None else self.key(source.states)
        values = source.states.mT
        if self.query is None:
            return SourceAttentionCache({"keys": keys, "values": values}, None, source.mask)
        return SourceAttentionCache({"values": values}, keys, source.mask)

    def __call__(
        self,
        apply_weight: ApplyWeight,
        cache: SourceAttentionCache,
        query: jax.Array,
        coverage: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Attends to the source for one decoder step.

        Args:
            apply_weight: Multiplies by an entry of `get_scan_weights()` or of `cache.weights`.
            cache: The result of `project_key_value`.
            query: The decoder's hidden state [B, ..., D].
            coverage: The sum [B, ..., S] of the earlier attention weights.

        Returns:
            Float32 attention weights [B, ..., S], and the context vector [B, ..., E].
        """
        coverage_weight = None if self.coverage is None else self.coverage[...]
        if cache.additive_keys is None or self.score is None:
            scores = apply_weight("keys", query).astype(jnp.float32)
            if coverage_weight is not None:
                scores += coverage_weight * coverage
        else:
            scores = compute_additive_scores(
                cache.additive_keys,
                apply_weight("query", query),
                coverage,
                self.score[...],
                coverage_weight,
            )
        mask = jnp.expand_dims(cache.mask, range(1, query.ndim - 1))
        attention = jax.nn.softmax(scores, where=mask)
        return attention, apply_weight("values", attention.astype(query.dtype))
