"""Cohere2-MoE (North Mini Code): parallel attention and MLP, and no RoPE in most full layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from moejax.layers import moe
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder, DecoderLayer
from moejax.layers.linear import Embedding
from moejax.layers.mlp import GatedMlp
from moejax.layers.norm import LayerNorm, RmsNorm
from moejax.layers.rope import Rope
from moejax.models.base import LanguageModel, build_attention
from moejax.models.config import (
    ATTENTION_LAYER_TYPES,
    DENSE_MLP,
    FULL_ATTENTION,
    MLP_LAYER_TYPES,
    Config,
)
from moejax.models.weight_maps import MOE_WEIGHT_MAPS
from moejax.utils.validation import NonNegativeInt, PositiveFloat, PositiveInt


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cohere2MoeConfig(Config):
    """The config of Cohere2-MoE.

    The defaults are transformers' values for absent keys, and not those of North Mini Code.

    Attributes:
        vocab_size: The number of rows of the embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The inner size of each expert.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads.
        num_local_experts: The number of experts in each MoE layer, stored as `num_experts`.
        num_experts_per_tok: The number of experts that each token is routed to.
        head_dim: The size of each attention head.
        rope: The rotary position embedding, which rotates pairs of adjacent elements.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the norms. With `centred_norm`, `config.json` stores it as
            `layer_norm_eps`.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
        centred_norm: Whether the norms are LayerNorm with no bias, instead of RMS norms. It is
            true for a `config.json` with no `rms_norm_eps`.
        logit_scale: The multiplier of the logits.
        expert_selection_fn: `"softmax"` or `"sigmoid"`: the function from the selected experts'
            router logits to their weights.
        norm_topk_prob: Whether sigmoid routing weights are normalized to sum to 1.
        sliding_window: The number of keys that a query in a sliding layer attends to.
        layer_types: `"sliding_attention"` or `"full_attention"` for each layer, or None to use the
            two patterns.
        mlp_layer_types: `"dense"` or `"sparse"` for each layer, or None to use
            `first_k_dense_replace`.
        first_k_dense_replace: The number of leading layers that have a dense MLP.
        sliding_window_pattern: The period of full attention layers after the leading dense layers.
        prefix_dense_sliding_window_pattern: The period of full attention layers among the leading
            dense layers. If it is 1, dense layers apply RoPE even with full attention.
        prefix_dense_intermediate_size: The inner size of a dense MLP, or None for
            `intermediate_size`.
    """

    model_type = "cohere2_moe"
    architecture = "Cohere2MoeForCausalLM"
    stored_keys = {"num_local_experts": "num_experts"}
    supported_values = {
        "hidden_act": ("silu",),
        "num_shared_experts": (0,),
        "use_parallel_block": (True,),
        "use_qk_norm": (False,),
        "rotary_pct": (1,),
        "expert_selection_fn": ("sigmoid", "softmax"),
    }
    per_layer_fields = {"layer_types": ATTENTION_LAYER_TYPES, "mlp_layer_types": MLP_LAYER_TYPES}
    tiny_overrides = {
        "first_k_dense_replace": 1,
        "sliding_window": 8,
        "rms_norm_eps": 1e-6,
        "expert_selection_fn": "sigmoid",
        "norm_topk_prob": False,
        "logit_scale": 1.0,
    }

    head_dim: PositiveInt = 128
    rope: Rope = Rope(10000.0, interleaved=True)
    max_position_embeddings: PositiveInt = 8192
    rms_norm_eps: PositiveFloat = 1e-5
    centred_norm: bool = False
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    logit_scale: PositiveFloat = 0.0625
    expert_selection_fn: str = "softmax"
    norm_topk_prob: bool = True
    sliding_window: PositiveInt = 4096
    layer_types: tuple[str, ...] | None = None
    mlp_layer_types: tuple[str, ...] | None = None
    first_k_dense_replace: NonNegativeInt = 0
    sliding_window_pattern: PositiveInt = 4
    prefix_dense_sliding_window_pattern: PositiveInt = 1
    prefix_dense_intermediate_size: PositiveInt | None = None

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        if hf_config.get("rms_norm_eps") is None:
            epsilon = hf_config.get("layer_norm_eps")
            hf_config = {**hf_config, "centred_norm": True, "rms_norm_eps": epsilon}
        return super().from_dict(hf_config)

    def to_dict(self) -> dict[str, Any]:
        hf_config = super().to_dict()
        if hf_config.pop("centred_norm"):
            hf_config["layer_norm_eps"] = hf_config.pop("rms_norm_eps")
        # transformers reads this family's scaling only from `rope_parameters`.
        rope_scaling = hf_config["rope_scaling"]
        if rope_scaling["rope_type"] != "default":
            hf_config["rope_parameters"] = rope_scaling | {"rope_theta": self.rope.theta}
        return hf_config

    def is_dense_layer(self, layer_index: int) -> bool:
        """Checks a layer's MLP type.

        Args:
            layer_index: The index of the layer.

        Returns:
            True if the layer has a dense MLP, and False if it has experts.
        """
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer_index] == DENSE_MLP
        return layer_index < self.first_k_dense_replace

    def get_sliding_window(self, layer_index: int) -> int | None:
        """Returns a layer's attention window.

        Args:
            layer_index: The index of the layer.

        Returns:
            `sliding_window`, or None if the layer has full attention.
        """
        num_dense_layers = self.first_k_dense_replace
        if self.layer_types:
            is_full = self.layer_types[layer_index] == FULL_ATTENTION
        elif layer_index < num_dense_layers:
            is_full = (layer_index + 1) % self.prefix_dense_sliding_window_pattern == 0
        else:
            is_full = (layer_index + 1 - num_dense_layers) % self.sliding_window_pattern == 0
        return None if is_full else self.sliding_window

    def uses_rope(self, layer_index: int) -> bool:
        """Checks whether a layer has position embeddings.

        Args:
            layer_index: The index of the layer.

        Returns:
            True if the layer applies RoPE.
        """
        if self.is_dense_layer(layer_index) and self.prefix_dense_sliding_window_pattern == 1:
            return True
        return self.get_sliding_window(layer_index) is not None

    @property
    def dense_intermediate_size(self) -> int:
        """The inner size of each dense MLP."""
        return self.prefix_dense_intermediate_size or self.intermediate_size

    @property
    def axis_sizes(self) -> dict[str, int]:
        return super().axis_sizes | {"mlp": self.dense_intermediate_size}


def _select_weighting(config: Cohere2MoeConfig) -> moe.Weighting:
    if config.expert_selection_fn == "softmax":
        return moe.softmax_over_topk
    return moe.normalized_sigmoid if config.norm_topk_prob else moe.sigmoid


class Cohere2Moe(LanguageModel):
    """The Cohere2-MoE model."""

    config_class = Cohere2MoeConfig
    weight_maps = MOE_WEIGHT_MAPS
    peft_module_renames = {".router.": ".gate."}

    def __init__(self, config: Cohere2MoeConfig, context: ModelContext) -> None:
        def make_norm() -> RmsNorm:
            if config.centred_norm:
                return LayerNorm(config.hidden_size, config.rms_norm_eps, context, bias=False)
            return RmsNorm(config.hidden_size, config.rms_norm_eps, context)

        def build_mlp(layer_index: int) -> GatedMlp | moe.MixtureOfExperts:
            if config.is_dense_layer(layer_index):
                return GatedMlp(config.hidden_size, config.dense_intermediate_size, context)
            return moe.MixtureOfExperts(
                config.hidden_size,
                context,
                num_experts=config.num_local_experts,
                top_k=config.num_experts_per_tok,
                intermediate_size=config.intermediate_size,
                weighting=_select_weighting(config),
            )

        def build_layer(layer_index: int) -> DecoderLayer:
            attention = build_attention(
                config,
                context,
                rope=config.rope if config.uses_rope(layer_index) else None,
                window=config.get_sliding_window(layer_index),
            )
            return DecoderLayer(attention, build_mlp(layer_index), make_norm, parallel=True)

        layers = [build_layer(index) for index in range(config.num_hidden_layers)]
        embedding = Embedding(config.vocab_size, config.hidden_size, context)
        decoder = Decoder(layers, embedding, make_norm())
        super().__init__(config, context, decoder, logit_scale=config.logit_scale)
