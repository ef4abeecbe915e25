"""Granite MoE: SwiGLU experts with no biases, and four constant multipliers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from moejax.checkpoint.weight_map import StoredWeightSpec, WeightMap
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder, DecoderLayer
from moejax.layers.linear import Embedding
from moejax.layers.moe import MixtureOfExperts
from moejax.layers.norm import RmsNorm
from moejax.models.base import LanguageModel, build_attention
from moejax.models.config import Config
from moejax.models.weight_maps import GGUF_NAMES
from moejax.utils.validation import PositiveFloat, PositiveInt


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(Config):
    """The config of Granite 3 MoE. The defaults are transformers' values for absent keys.

    Attributes:
        vocab_size: The number of rows of the embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The inner size of each expert.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads.
        num_local_experts: The number of experts in each layer.
        num_experts_per_tok: The number of experts that each token is routed to.
        head_dim: The size of each attention head.
        rope: The rotary position embedding.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the RMS norms.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
        embedding_multiplier: The multiplier of the token embeddings.
        attention_multiplier: The scale of the attention scores, in place of `head_dim ** -0.5`.
        residual_multiplier: The multiplier of each attention and MoE output.
        logits_scaling: The divisor of the logits.
    """

    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    supported_values = {
        "hidden_act": ("silu",),
        "sliding_window": (),
        "position_embedding_type": ("rope",),
    }
    gguf_architecture = "granitemoe"
    gguf_keys = {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    gguf_supported_values = {"rope.scaling.finetuned": (True,)}  # for Granite, false disables RoPE

    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    @classmethod
    def apply_gguf_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {
            "attention_multiplier": hf_config["head_dim"] ** -0.5,
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
        }
        # llama.cpp reads a multiplier of 0 as unset.
        multipliers = {key: hf_config.get(key) or default for key, default in defaults.items()}
        return {**hf_config, **multipliers}


def _build_weight_map(*, gate: str, up: str, down: str) -> WeightMap:
    return WeightMap(
        {
            "mlp/router": "block_sparse_moe.router.layer",
            "mlp/experts/gate_proj": f"block_sparse_moe.{gate}",
            "mlp/experts/up_proj": f"block_sparse_moe.{up}",
            "mlp/experts/down_proj": f"block_sparse_moe.{down}",
        }
    )


_GGUF_NAMES: dict[str, str | StoredWeightSpec] = {
    **GGUF_NAMES,
    "self_attn/q_proj": StoredWeightSpec("attn_q", rope_interleaved=True),
    "self_attn/k_proj": StoredWeightSpec("attn_k", rope_interleaved=True),
}


class GraniteMoe(LanguageModel):
    """The Granite 3 MoE model."""

    config_class = GraniteMoeConfig
    weight_maps = {
        "transformers": _build_weight_map(
            gate="input_linear", up="input_linear", down="output_linear"
        ),
        "mlx": _build_weight_map(
            gate="switch_mlp.gate_proj", up="switch_mlp.up_proj", down="switch_mlp.down_proj"
        ),
        "gguf": WeightMap(_GGUF_NAMES, layers="blk"),
    }
    peft_module_renames = {".mlp.": ".block_sparse_moe."}

    def __init__(self, config: GraniteMoeConfig, context: ModelContext) -> None:
        make_norm = functools.partial(RmsNorm, config.hidden_size, config.rms_norm_eps, context)

        def build_layer() -> DecoderLayer:
            attention = build_attention(config, context, scale=config.attention_multiplier)
            mlp = MixtureOfExperts(
                config.hidden_size,
                context,
                num_experts=config.num_local_experts,
                top_k=config.num_experts_per_tok,
                intermediate_size=config.intermediate_size,
            )
            return DecoderLayer(
                attention, mlp, make_norm, residual_scale=config.residual_multiplier
            )

        layers = [build_layer() for _ in range(config.num_hidden_layers)]
        embedding = Embedding(config.vocab_size, config.hidden_size, context)
        decoder = Decoder(
            layers, embedding, make_norm(), embedding_scale=config.embedding_multiplier
        )
        super().__init__(config, context, decoder, logit_scale=1 / config.logits_scaling)
