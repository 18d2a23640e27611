"""The RNN decoder of a sequence-to-sequence model, with optional attention and input feeding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.model import Prompt
from nlg_jax.layers.dropout import dropout, split_dropout_key
from nlg_jax.layers.encoders import EncoderOutput
from nlg_jax.layers.linear import create_lecun_linear, init_normal
from nlg_jax.layers.rnn_cells import Carry, RecurrentCell
from nlg_jax.layers.source_attention import SourceAttention, SourceAttentionCache
from nlg_jax.layers.stack import DecoderOutput
from nlg_jax.ops import rnn_scan
from nlg_jax.ops.lm_head import LMHead
from nlg_jax.ops.lm_output import Output


class DecoderCarry(NamedTuple):
    """The values passed from one time step to the next. Without attention, only `layers` is set."""

    layers: list[Carry]  # [B, ..., D] for each layer.
    context: jax.Array | None = None  # [B, ..., E], the context vector.
    attention: jax.Array | None = None  # [B, ..., S], the attention weights of the last step.
    coverage: jax.Array | None = None  # [B, ..., S], the sum of the weights of all steps so far.


class RNNDecoderState(NamedTuple):
    """The decoding state of an `RNNDecoder`."""

    attention_cache: SourceAttentionCache | None
    carry: DecoderCarry  # [B, W, ...], after each hypothesis's last token.
    last_output: DecoderOutput  # [B, W, ...], at each hypothesis's last token.


class RNNDecoder(nnx.Module):
    """Computes s_t = f(s_{t−1}, y_{t−1}, c_{t−1}), then attends with s_t to get the context c_t.

    This is the order of See et al. (2017). The LM head is tied to the token embedding, and reads
    the attentional hidden state tanh(W·[s_t; c_t] + b) (Luong et al., 2015, eq. 5).

    Args:
        cell_class: The recurrent cell.
        token_embedding: [V, embedding size].
        hidden_size: The size D of each layer's state.
        encoder_hidden_size: The size E of the encoder states.
        num_layers: The number of stacked cells.
        attention: The attention over the source, or None.
        dropout_rate: The dropout rate on each layer's inputs and on the LM head's.
        rngs: Supplies the `params` keys.

    Attributes:
        bridge: Projects the encoder's pooled state to the initial state of every layer.
        feed: The input feeding weight, which projects c_{t−1} to the first layer's gates.
        readout: W and b of the attentional hidden state.
    """

    def __init__(
        self,
        cell_class: type[RecurrentCell],
        *,
        token_embedding: nnx.Param,
        hidden_size: int,
        encoder_hidden_size: int,
        num_layers: int,
        attention: SourceAttention | None,
        dropout_rate: float,
        rngs: nnx.Rngs,
    ) -> None:
        embedding_size = token_embedding.shape[1]
        context_size = 0 if attention is None else encoder_hidden_size
        input_sizes = [embedding_size] + [hidden_size] * (num_layers - 1)
        feed_shape = (cell_class.num_gates * hidden_size, context_size)
        feed_stddev = (3 * encoder_hidden_size) ** -0.5

        self.token_embedding = token_embedding
        self.bridge = create_lecun_linear(encoder_hidden_size, num_layers * hidden_size, rngs)
        self.cells = nnx.List(cell_class(size, hidden_size, rngs=rngs) for size in input_sizes)
        self.attention = attention
        self.feed = (
            init_normal(rngs, feed_shape, feed_stddev, ("mlp", "embed")) if context_size else None
        )
        self.readout = create_lecun_linear(hidden_size + context_size, embedding_size, rngs)
        self.dropout_rate = dropout_rate

    @property
    def row_axes(self) -> RNNDecoderState:
        return RNNDecoderState._make((0, 0, 0))

    @property
    def lm_head(self) -> LMHead:
        """The LM head, which is tied to the token embedding."""
        return LMHead(self.token_embedding[...])

    def embed(self, tokens: jax.Array) -> jax.Array:
        """Embeds `tokens`, scaled by √size because the tied LM head needs small weights."""
        return self.token_embedding.shape[1] ** 0.5 * self.token_embedding[...][tokens]

    def forward(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array,
        *,
        source: EncoderOutput,
        key: jax.Array | None = None,
        rematerialise: bool = False,
    ) -> Output:
        del positions, segment_ids  # Each row holds one target.
        input_key, interlayer_key, output_key = split_dropout_key(key, 3)
        attention_cache, initial_carry = self._init_from_source(source)
        embedded = dropout(self.embed(tokens.T), self.dropout_rate, input_key)  # Time-major.
        mask_shape = (len(embedded), len(self.cells) - 1, *initial_carry.layers[0].hidden.shape)
        dropout_masks = dropout(
            jnp.ones(mask_shape, embedded.dtype), self.dropout_rate, interlayer_key
        )

        scan = functools.partial(rnn_scan.scan, RNNDecoder._scan_step)
        if rematerialise:
            scan = jax.checkpoint(scan)  # type: ignore[assignment]
        weights = self._get_scan_weights(attention_cache)
        if attention_cache is not None:
            # The scan gets the keys and values through `weights`, so do not pass them twice.
            attention_cache = attention_cache._replace(weights={})
        scan_inputs = (self.cells[0].input(embedded), dropout_masks)
        top_hidden, context, attention = scan(
            weights, (self, attention_cache), initial_carry, scan_inputs
        )

        hidden = self._compute_attentional_hidden(top_hidden, context).swapaxes(0, 1)
        hidden = dropout(hidden, self.dropout_rate, output_key)
        attention = None if attention is None else attention.swapaxes(0, 1)
        return Output.from_lm_head(hidden, self.lm_head, attention)

    def prefill(
        self, prompt: Prompt, *, width: int, capacity: int
    ) -> tuple[RNNDecoderState, jax.Array]:
        attention_cache, initial_carry = self._init_from_source(prompt.source)

        def prefill_step(
            carry: DecoderCarry, tokens: jax.Array
        ) -> tuple[DecoderCarry, tuple[DecoderCarry, DecoderOutput]]:
            carry, output = self._decode_step(attention_cache, carry, tokens)
            return carry, (carry, output)

        _, time_major = jax.lax.scan(prefill_step, initial_carry, prompt.tokens.T)
        carries, outputs = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), time_major)
        last_positions = jnp.repeat(prompt.length[:, None] - 1, width, axis=1)
        carry, last_output = tree_take((carries, outputs), last_positions, axis=1)
        return RNNDecoderState(attention_cache, carry, last_output), outputs.hidden

    def predict(self, state: RNNDecoderState) -> jax.Array:
        return self.lm_head.compute_step_logits(state.last_output.hidden)

    def step(self, state: RNNDecoderState, tokens: jax.Array) -> RNNDecoderState:
        carry, output = self._decode_step(state.attention_cache, state.carry, tokens)
        return state._replace(carry=carry, last_output=output)

    def select(self, state: RNNDecoderState, parents: jax.Array) -> RNNDecoderState:
        carry, output = tree_take((state.carry, state.last_output), parents, axis=1)
        return state._replace(carry=carry, last_output=output)

    def explore(
        self, state: RNNDecoderState, candidates: jax.Array
    ) -> tuple[jax.Array, Callable[[jax.Array], RNNDecoderState]]:
        num_candidates = candidates.shape[-1]
        repeated = jax.tree.map(
            lambda leaf: leaf[:, :, None].repeat(num_candidates, 2), state.carry
        )
        carries, outputs = self._decode_step(state.attention_cache, repeated, candidates)

        def commit_candidate(choice: jax.Array) -> RNNDecoderState:
            carry, output = tree_take((carries, outputs), choice, axis=2)
            return state._replace(carry=carry, last_output=output)

        return outputs.hidden, commit_candidate

    def _init_from_source(
        self, source: EncoderOutput
    ) -> tuple[SourceAttentionCache | None, DecoderCarry]:
        """Returns the attention's keys and values, and the carry before the first token."""
        initial_states = jnp.split(jnp.tanh(self.bridge(source.summary)), len(self.cells), axis=-1)
        layer_carries = [
            cell.init_carry(hidden) for cell, hidden in zip(self.cells, initial_states, strict=True)
        ]
        if self.attention is None:
            return None, DecoderCarry(layer_carries)
        zero_attention = jnp.zeros(source.mask.shape, jnp.float32)
        zero_context = jnp.zeros_like(source.summary)
        carry = DecoderCarry(layer_carries, zero_context, zero_attention, coverage=zero_attention)
        return self.attention.project_key_value(source), carry

    def _get_scan_weights(self, attention_cache: SourceAttentionCache | None) -> rnn_scan.Weights:
        """Returns every matrix that `_update_carry` applies through `apply_weight`, by name."""
        weights = {}
        for index, cell in enumerate(self.cells):
            weights[f"recurrent {index}"] = cell.recurrent[...]
            if index > 0:  # The first layer's input projection runs outside the scan.
                weights[f"input {index}"] = cell.input.weight[...]
        if attention_cache is None or self.attention is None or self.feed is None:
            return weights
        weights["feed"] = self.feed[...]
        return weights | self.attention.get_scan_weights() | attention_cache.weights

    def _decode_step(
        self, attention_cache: SourceAttentionCache | None, carry: DecoderCarry, tokens: jax.Array
    ) -> tuple[DecoderCarry, DecoderOutput]:
        weights = self._get_scan_weights(attention_cache)
        apply_weight = functools.partial(rnn_scan.apply_weight, weights)
        input_gates = self.cells[0].input(self.embed(tokens))
        carry = self._update_carry(apply_weight, attention_cache, carry, input_gates, None)
        hidden = self._compute_attentional_hidden(carry.layers[-1].hidden, carry.context)
        return carry, DecoderOutput(hidden, carry.attention)

    @staticmethod
    def _scan_step(
        apply_weight: rnn_scan.ApplyWeight,
        constants: tuple[RNNDecoder, SourceAttentionCache | None],
        carry: DecoderCarry,
        step_inputs: tuple[jax.Array, jax.Array],
    ) -> tuple[DecoderCarry, tuple[jax.Array | None, ...]]:
        """One teacher-forced step. It is static because `rnn_scan.scan` allows no closure."""
        decoder, attention_cache = constants
        carry = decoder._update_carry(apply_weight, attention_cache, carry, *step_inputs)
        return carry, (carry.layers[-1].hidden, carry.context, carry.attention)

    def _update_carry(
        self,
        apply_weight: rnn_scan.ApplyWeight,
        attention_cache: SourceAttentionCache | None,
        carry: DecoderCarry,
        input_gates: jax.Array,
        dropout_masks: jax.Array | None,
    ) -> DecoderCarry:
        """Runs the cells and the attention for one time step.

        `input_gates` is the first layer's W·x + b. `dropout_masks` [layers − 1, B, D] multiplies
        the inputs of the other layers.
        """
        if carry.context is not None:
            input_gates += apply_weight("feed", carry.context)
        layer_carries: list[Carry] = []
        for index, (cell, layer_carry) in enumerate(zip(self.cells, carry.layers, strict=True)):
            if index > 0:
                inputs = layer_carries[-1].hidden
                if dropout_masks is not None:
                    inputs *= dropout_masks[index - 1]
                input_gates = cell.input.add_bias(apply_weight(f"input {index}", inputs))
            hidden_gates = apply_weight(f"recurrent {index}", layer_carry.hidden)
            layer_carries.append(cell.update(layer_carry, input_gates, hidden_gates))
        if attention_cache is None or self.attention is None or carry.coverage is None:
            return DecoderCarry(layer_carries)
        query = layer_carries[-1].hidden
        attention, context = self.attention(apply_weight, attention_cache, query, carry.coverage)
        return DecoderCarry(layer_carries, context, attention, carry.coverage + attention)

    def _compute_attentional_hidden(
        self, top_hidden: jax.Array, context: jax.Array | None
    ) -> jax.Array:
        inputs = top_hidden if context is None else jnp.concatenate([top_hidden, context], axis=-1)
        return jnp.tanh(self.readout(inputs))
