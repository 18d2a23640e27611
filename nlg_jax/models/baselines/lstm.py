"""An LSTM language model (Zaremba et al., 2014) with tied input and output embeddings."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.core.arrays import pad_axis, tree_take
from nlg_jax.core.model import Prompt
from nlg_jax.layers.dropout import dropout, split_dropout_key
from nlg_jax.layers.linear import init_embedding
from nlg_jax.layers.rnn_cells import Carry, LSTMCell
from nlg_jax.models.config import ModelConfig
from nlg_jax.ops.lm_head import LMHead
from nlg_jax.ops.lm_output import Output

LSTMState = list[Carry]  # [B, W, D] for each layer.


class LSTMConfig(ModelConfig):
    """The hyperparameters of an `LSTMModel`.

    Attributes:
        features: The size of the embeddings and hidden states.
        layers: The number of stacked LSTM layers.
        dropout: The dropout rate on each layer's inputs and on the LM head's.
    """

    name = "lstm"

    _: dataclasses.KW_ONLY
    vocab_size: int = 8000
    features: int = 256
    layers: int = 2
    dropout: float = 0.1

    def validate(self) -> None:
        self.check_sizes("features", "layers")

    def build(self, rngs: nnx.Rngs) -> LSTMModel:
        return LSTMModel(
            token_embedding=init_embedding(rngs, self.vocab_size, self.features, stddev=0.1),
            layers=[LSTMCell(self.features, self.features, rngs=rngs) for _ in range(self.layers)],
            dropout_rate=self.dropout,
        )


class LSTMModel(nnx.Module):
    """Implements `Model`, `Explorer`, `TeacherForcedModel` and `SoftInputModel`."""

    context_length = None
    row_axes = 0
    accepts_max_length = True

    def __init__(
        self, *, token_embedding: nnx.Param, layers: list[LSTMCell], dropout_rate: float
    ) -> None:
        self.token_embedding = token_embedding
        self.layers = nnx.List(layers)
        self.dropout_rate = dropout_rate

    @property
    def vocab_size(self) -> int:
        return self.token_embedding.shape[0]

    @property
    def lm_head(self) -> LMHead:
        """The LM head, which is tied to the token embedding."""
        return LMHead(self.token_embedding[...])

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.token_embedding[...][tokens]

    def forward(
        self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array, **kwargs: Any
    ) -> Output:
        return self.forward_embedded(self.embed(tokens), positions, segment_ids, **kwargs)

    def forward_embedded(
        self,
        embedded: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array,
        *,
        key: jax.Array | None = None,
        rematerialise: bool = False,
    ) -> Output:
        del segment_ids  # The state is reset at position 0, which separates packed documents.
        layers_key, output_key = split_dropout_key(key, 2)
        carries = self._run_layers(embedded, positions == 0, layers_key, rematerialise)
        hidden = dropout(carries[-1].hidden, self.dropout_rate, output_key)
        return Output.from_lm_head(hidden, self.lm_head)

    def prefill(
        self, prompt: Prompt, *, width: int, capacity: int, max_length: int | None = None
    ) -> tuple[LSTMState, jax.Array]:
        tokens = prompt.tokens[:, :max_length]
        carries = self._run_layers(self.embed(tokens), resets=jnp.zeros(tokens.shape, bool))
        last_positions = jnp.repeat(prompt.length[:, None] - 1, width, axis=1)
        hidden = pad_axis(carries[-1].hidden, prompt.tokens.shape[1], axis=1)
        return tree_take(carries, last_positions, axis=1), hidden

    def predict(self, state: LSTMState) -> jax.Array:
        return self.lm_head.compute_step_logits(state[-1].hidden)

    def step(self, state: LSTMState, tokens: jax.Array) -> LSTMState:
        hidden = self.embed(tokens)
        carries = []
        for layer, carry in zip(self.layers, state, strict=True):
            carries.append(layer.step(carry, hidden))
            hidden = carries[-1].hidden
        return carries

    def select(self, state: LSTMState, parents: jax.Array) -> LSTMState:
        return tree_take(state, parents, axis=1)

    def explore(
        self, state: LSTMState, candidates: jax.Array
    ) -> tuple[jax.Array, Callable[[jax.Array], LSTMState]]:
        # Broadcasting gives every carry the shape [B, W, K, D].
        carries = self.step(jax.tree.map(lambda leaf: leaf[:, :, None], state), candidates)
        return carries[-1].hidden, lambda choice: tree_take(carries, choice, axis=2)

    def _run_layers(
        self,
        embedded: jax.Array,
        resets: jax.Array,
        key: jax.Array | None = None,
        rematerialise: bool = False,
    ) -> list[Carry]:
        """Returns each layer's states [B, T, D]. `resets` [B, T] zeroes the state before a step."""
        call_layer = jax.checkpoint(LSTMCell.__call__) if rematerialise else LSTMCell.__call__
        hidden = embedded.swapaxes(0, 1)
        layer_keys = split_dropout_key(key, len(self.layers))
        carries = []
        for layer, layer_key in zip(self.layers, layer_keys, strict=True):
            inputs = dropout(hidden, self.dropout_rate, layer_key)
            carries.append(call_layer(layer, inputs, resets.T))
            hidden = carries[-1].hidden
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), carries)
