"""Models that read their whole input: BERT-style encoders, their heads, and BART's classifier."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.cache.attention_context import SequenceContext
from nlg_jax.core.arrays import tree_take
from nlg_jax.core.results import ProblemType
from nlg_jax.layers.encoders import TransformerEncoder
from nlg_jax.layers.linear import Linear, init_zeros
from nlg_jax.layers.mlp import ACTIVATIONS
from nlg_jax.layers.normalization import Norm
from nlg_jax.layers.stack import TransformerStack
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.ops.attention.inputs import AttentionMetadata
from nlg_jax.ops.lm_head import LMHead
from nlg_jax.ops.lm_output import Output


class EncoderOnlyModel(TransformerStack):
    """A bidirectional Transformer without a head, like `BertModel` in transformers.

    Args:
        token_embedding: [V, D].
        type_embedding: The token type embedding [types, D], which marks the two texts of a pair.
        **stack_kwargs: The arguments of `TransformerStack`.
    """

    def __init__(
        self, *, token_embedding: nnx.Param, type_embedding: nnx.Param, **stack_kwargs: Any
    ) -> None:
        super().__init__(**stack_kwargs)
        self.token_embedding = token_embedding
        self.type_embedding = type_embedding

    @property
    def vocab_size(self) -> int:
        return self.token_embedding.shape[0]

    @property
    def lm_head(self) -> LMHead:
        """A placeholder, so that `forward` can return hidden states. Its logits are untrained."""
        return LMHead(self.token_embedding[...])

    def forward(
        self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array, **kwargs: Any
    ) -> Output:
        """As in `TeacherForcedModel`, but each position predicts its own token, not the next."""
        token_types = jnp.zeros_like(tokens)
        hidden = self._compute_hidden(tokens, token_types, positions, segment_ids, **kwargs)
        return Output.from_lm_head(hidden, self.lm_head)

    def encode(self, tokens: jax.Array, token_types: jax.Array, mask: jax.Array) -> jax.Array:
        """Encodes one right-padded text or text pair in each row.

        Args:
            tokens: Token ids [B, T].
            token_types: Token type ids [B, T].
            mask: [B, T], false at padding.

        Returns:
            The final hidden states [B, T, D].
        """
        positions = jnp.arange(mask.shape[1]) * mask
        return self._compute_hidden(tokens, token_types, positions, segment_ids=mask)

    def _compute_hidden(
        self,
        tokens: jax.Array,
        token_types: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array,
        **kwargs: Any,
    ) -> jax.Array:
        embedded = jnp.take(self.token_embedding[...], tokens, axis=0)
        embedded += jnp.take(self.type_embedding[...], token_types, axis=0)
        is_same_segment = segment_ids[:, :, None] == segment_ids[:, None]
        contexts = [SequenceContext(AttentionMetadata(mask=is_same_segment))] * len(self.blocks)
        output, _ = self.run_blocks(embedded[:, None], positions[:, None], contexts, **kwargs)
        return output.hidden[:, 0]


class MaskedLanguageModel(EncoderOnlyModel):
    """An encoder with the masked LM head of Devlin et al. (2019). It implements `MaskedModel`.

    Args:
        head_input: The dense layer of the head's transform.
        activation: The activation after `head_input`, a key of `ACTIVATIONS`.
        head_norm: The norm after the activation.
        mask_token: The id of the mask token.
        closing_token: The id of the separator token that ends every text.
        special_tokens: The ids of all special tokens.
        **encoder_kwargs: The arguments of `EncoderOnlyModel`.
    """

    def __init__(
        self,
        *,
        head_input: Linear,
        activation: str,
        head_norm: Norm,
        mask_token: int,
        closing_token: int,
        special_tokens: tuple[int, ...],
        **encoder_kwargs: Any,
    ) -> None:
        super().__init__(**encoder_kwargs)
        self.head_input = head_input
        self.activation = activation
        self.head_norm = head_norm
        self.head_bias = init_zeros(self.vocab_size, "vocab")
        self.mask_token = mask_token
        self.closing_token = closing_token
        self.special_tokens = special_tokens

    @property
    def lm_head(self) -> LMHead:
        """The masked LM head, whose projection is tied to the token embedding."""
        return LMHead(self.token_embedding[...], self.head_bias[...], transform=self._transform)

    def fill(self, tokens: jax.Array, mask: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns the float32 logits [B, V] at `positions` [B] of right-padded `tokens` [B, T]."""
        hidden = self.encode(tokens, jnp.zeros_like(tokens), mask)
        return self.lm_head.compute_step_logits(tree_take(hidden, positions, axis=1))

    def _transform(self, hidden: jax.Array) -> jax.Array:
        return self.head_norm(ACTIVATIONS[self.activation](self.head_input(hidden)))


class SequenceClassifier(EncoderOnlyModel):
    """An encoder with a classification head on the first token. One label means regression.

    Args:
        pooler: The dense layer before the tanh.
        output: The projection to the logits.
        labels: The label of each logit.
        problem_type: The `problem_type` of config.json, or None.
        **encoder_kwargs: The arguments of `EncoderOnlyModel`.
    """

    def __init__(
        self,
        *,
        pooler: Linear,
        output: Linear,
        labels: tuple[str, ...],
        problem_type: ProblemType | None = None,
        **encoder_kwargs: Any,
    ) -> None:
        super().__init__(**encoder_kwargs)
        self.pooler = pooler
        self.output = output
        self.labels = labels
        self.problem_type = problem_type

    def classify(self, tokens: jax.Array, token_types: jax.Array, mask: jax.Array) -> jax.Array:
        """Returns the float32 logits [B, labels]. The arguments are those of `encode`."""
        hidden = self.encode(tokens, token_types, mask)
        pooled = jnp.tanh(self.pooler(hidden[:, 0]))
        return self.output(pooled).astype(jnp.float32)


class EncoderDecoderClassifier(nnx.Module):
    """BART's sequence classifier (Lewis et al., 2020, section 3.1).

    The encoder and the decoder both get the text, and the head reads the decoder's last state.

    Args:
        encoder: BART's encoder.
        decoder: BART's decoder.
        pooler: The dense layer before the tanh.
        output: The projection to the logits.
        labels: The label of each logit.
        decoder_start_token: The id of the first decoder input.
        problem_type: The `problem_type` of config.json, or None.
    """

    def __init__(
        self,
        *,
        encoder: TransformerEncoder,
        decoder: CausalLM,
        pooler: Linear,
        output: Linear,
        labels: tuple[str, ...],
        decoder_start_token: int,
        problem_type: ProblemType | None = None,
    ) -> None:
        self.encoder = encoder
        self.decoder = decoder
        self.pooler = pooler
        self.output = output
        self.labels = labels
        self.decoder_start_token = decoder_start_token
        self.problem_type = problem_type
        self.vocab_size = decoder.vocab_size
        self.context_length = decoder.context_length

    def classify(self, tokens: jax.Array, token_types: jax.Array, mask: jax.Array) -> jax.Array:
        """As `SequenceClassifier.classify`. BART has no token types."""
        del token_types
        # A padding row has no tokens, and the attention softmax needs at least one.
        mask = mask.at[:, 0].set(True)
        source = self.encoder(self.decoder.embed(tokens), mask, None)
        decoder_tokens = jnp.roll(tokens, 1, axis=1).at[:, 0].set(self.decoder_start_token)
        positions = jnp.arange(mask.shape[1]) * mask
        hidden = self.decoder.forward(decoder_tokens, positions, mask, source=source).hidden
        last_hidden = tree_take(hidden, mask.sum(axis=1) - 1, axis=1)
        return self.output(jnp.tanh(self.pooler(last_hidden))).astype(jnp.float32)
