"""The public names for defining a model family. `docs/adding-a-family.md` explains each one."""

from nlg_jax.layers.attention import SelfAttention
from nlg_jax.layers.block import Block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.linear import init_embedding
from nlg_jax.layers.mlp import MLP
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import ModelConfig
from nlg_jax.models.families.llama import LlamaConfig
from nlg_jax.models.weight_mapping import TensorMapping

__all__ = [
    "MLP",
    "Block",
    "BlockConfig",
    "CausalLM",
    "LlamaConfig",
    "ModelConfig",
    "SelfAttention",
    "TensorMapping",
    "init_embedding",
]
