"""The hyperparameters of a Transformer block, which its sublayers share."""

import dataclasses
from typing import Literal

from flax import nnx

from nlg_jax.layers.linear import Linear
from nlg_jax.layers.normalization import LayerNorm, Norm

ProjectionKind = Literal["query_key_value", "attention_output", "mlp"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """The hyperparameters of one block. The defaults are a pre-norm Vaswani et al. (2017).

    Attributes:
        hidden_size: The size of the residual stream.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads. Fewer than `num_heads` is grouped-query
            attention. 0 is replaced by `num_heads`.
        head_dim: The size of one head. 0 is replaced by `hidden_size // num_heads`.
        attention_scale: Multiplies the attention logits. None means 1 / √head_dim.
        sliding_window: The number of tokens that a query attends to, itself included, or None.
        intermediate_size: The size of the MLP's hidden layer.
        activation: The MLP's activation, a key of `ACTIVATIONS`.
        gated_mlp: Whether the MLP is a gated linear unit, such as SwiGLU.
        biased_projections: The projections that have a bias.
        norm_class: `LayerNorm`, `RMSNorm` or a subclass of one.
        norm_epsilon: The epsilon of the norms.
        pre_norm: True normalizes each sublayer's input, and False each residual sum.
        residual_dropout: The dropout rate on each sublayer's output.
        attention_dropout: The dropout rate on the attention weights.
        activation_dropout: The dropout rate on the MLP's activations.
        input_stddev: The initializer's standard deviation for the sublayers' input projections.
        output_stddev: The same for the projections back to the residual stream.
    """

    hidden_size: int
    num_heads: int
    num_kv_heads: int = 0
    head_dim: int = 0
    attention_scale: float | None = None
    sliding_window: int | None = None
    intermediate_size: int
    activation: str = "relu"
    gated_mlp: bool = False
    biased_projections: tuple[ProjectionKind, ...] = ("query_key_value", "attention_output", "mlp")
    norm_class: type[Norm] = LayerNorm
    norm_epsilon: float = 1e-5
    pre_norm: bool = True
    residual_dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    input_stddev: float
    output_stddev: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_kv_heads", self.num_kv_heads or self.num_heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.num_heads)

    @property
    def query_size(self) -> int:
        """The total size of all query heads."""
        return self.num_heads * self.head_dim

    @property
    def key_value_size(self) -> int:
        """The total size of all key heads, which equals that of all value heads."""
        return self.num_kv_heads * self.head_dim

    def get_attention_scale(self) -> float:
        """Returns `attention_scale`, or its default of 1 / √head_dim."""
        return self.attention_scale or self.head_dim**-0.5

    def create_norm(self) -> Norm:
        """Returns a new norm over the residual stream."""
        return self.norm_class(self.hidden_size, epsilon=self.norm_epsilon)

    def create_input_projection(
        self,
        kind: ProjectionKind,
        out_features: int,
        rngs: nnx.Rngs,
        in_features: int | None = None,
    ) -> Linear:
        """Creates a sublayer's input projection, which is column-parallel when sharded.

        Args:
            kind: Determines the bias and the logical axes.
            out_features: The size of the outputs.
            rngs: Supplies one `params` key.
            in_features: The size of the inputs. None means `hidden_size`.

        Returns:
            The initialized layer.
        """
        return Linear(
            in_features or self.hidden_size,
            out_features,
            axes=("mlp" if kind == "mlp" else "heads", "embed"),
            stddev=self.input_stddev,
            use_bias=kind in self.biased_projections,
            rngs=rngs,
        )

    def create_output_projection(
        self, kind: ProjectionKind, in_features: int, rngs: nnx.Rngs
    ) -> Linear:
        """Creates a sublayer's projection to `hidden_size`, which is row-parallel when sharded.

        Args:
            kind: Determines the bias and the logical axes.
            in_features: The size of the inputs.
            rngs: Supplies one `params` key.

        Returns:
            The initialized layer.
        """
        return Linear(
            in_features,
            self.hidden_size,
            axes=("embed", "mlp" if kind == "mlp" else "heads"),
            stddev=self.output_stddev,
            use_bias=kind in self.biased_projections,
            rngs=rngs,
        )
