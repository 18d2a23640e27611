"""A sparse mixture of MLPs, computed with grouped matmuls."""

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.dropout import dropout
from nlg_jax.layers.linear import init_normal
from nlg_jax.layers.mlp import apply_activation
from nlg_jax.ops.grouped_matmul import grouped_matmul
from nlg_jax.ops.matmul import project


class MixtureOfExperts(nnx.Module):
    """Routes each token to its `top_k` most probable experts (Shazeer et al., 2017, section 2).

    As in Gale et al. (2022), the token-expert pairs are sorted by expert, and no expert has a
    capacity limit. No token is dropped, so a token's output is independent of the other tokens.
    Unlike in Shazeer et al., the router has no noise and no load-balancing loss.

    Args:
        config: Describes the MLP of one expert, which has no biases.
        num_experts: E.
        top_k: K, the number of experts for each token.
        renormalize: Whether the K router probabilities are divided by their sum.
        rngs: Supplies the `params` keys.

    Attributes:
        router: [E, D].
        expand_experts: [E, D, F], or [E, D, 2F] with the gate first in a gated MLP.
        contract_experts: [E, F, D].
    """

    def __init__(
        self,
        config: BlockConfig,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        rngs: nnx.Rngs,
    ) -> None:
        hidden_size, size = config.hidden_size, config.intermediate_size
        self.router = init_normal(
            rngs, (num_experts, hidden_size), config.input_stddev, ("experts", "embed")
        )
        self.expand_experts = init_normal(
            rngs,
            (num_experts, hidden_size, 2 * size if config.gated_mlp else size),
            config.input_stddev,
            ("experts", "embed", "mlp"),
        )
        self.contract_experts = init_normal(
            rngs,
            (num_experts, size, hidden_size),
            config.output_stddev,
            ("experts", "mlp", "embed"),
        )
        self.config = config
        self.top_k = top_k
        self.renormalize = renormalize

    def __call__(self, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        """Maps `inputs` [..., D] to [..., D]. `key` enables dropout on the activations."""
        tokens = inputs.reshape(-1, inputs.shape[-1])  # [N, D]
        probabilities = jax.nn.softmax(project(tokens, self.router[...], jnp.float32))
        weights, experts = jax.lax.top_k(probabilities, self.top_k)  # [N, K]
        if self.renormalize:
            weights /= weights.sum(axis=-1, keepdims=True)

        order = jnp.argsort(experts.ravel())  # [N · K]
        group_sizes = jnp.bincount(experts.ravel(), length=self.router.shape[0])
        rows = grouped_matmul(tokens[order // self.top_k], self.expand_experts[...], group_sizes)
        rows = dropout(apply_activation(rows, self.config), self.config.activation_dropout, key)
        rows = grouped_matmul(rows, self.contract_experts[...], group_sizes)

        expert_outputs = rows[jnp.argsort(order).reshape(experts.shape)]  # [N, K, D]
        outputs = (weights[..., None] * expert_outputs).sum(axis=1)
        return outputs.reshape(inputs.shape).astype(inputs.dtype)
