"""Qwen3 and Qwen3-MoE: normalized queries and keys, and dense or MoE SwiGLU layers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from moejax.checkpoint.weight_map import WeightMap
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder, DecoderLayer
from moejax.layers.encoder import Encoder
from moejax.layers.linear import Embedding
from moejax.layers.mlp import GatedMlp
from moejax.layers.moe import MixtureOfExperts, softmax_over_all, softmax_over_topk
from moejax.layers.norm import RmsNorm
from moejax.models.base import LanguageModel, build_attention
from moejax.models.config import Config, DenseConfig
from moejax.models.weight_maps import GGUF_NAMES, MOE_WEIGHT_MAPS
from moejax.utils.validation import NonNegativeInt, PositiveFloat, PositiveInt

_SUPPORTED_VALUES: dict[str, tuple] = {"hidden_act": ("silu",), "use_sliding_window": (False,)}
_GGUF_NAMES = GGUF_NAMES | {"self_attn/q_norm": "attn_q_norm", "self_attn/k_norm": "attn_k_norm"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3Config(DenseConfig):
    """The config of dense Qwen3 models. The defaults are transformers' values for absent keys.

    Attributes:
        vocab_size: The number of rows of the embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The inner size of each MLP.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads.
        num_local_experts: Always 0.
        num_experts_per_tok: Always 0.
        head_dim: The size of each attention head.
        rope: The rotary position embedding.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the RMS norms, including those of queries and keys.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
    """

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    supported_values = _SUPPORTED_VALUES
    gguf_architecture: ClassVar[str | None] = "qwen3"

    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 32768
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(Config):
    """The config of Qwen3-MoE. The defaults are transformers' values for absent keys.

    Attributes:
        vocab_size: The number of rows of the embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The inner size of each dense MLP.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads.
        num_local_experts: The number of experts in each MoE layer, stored as `num_experts`.
        num_experts_per_tok: The number of experts that each token is routed to.
        head_dim: The size of each attention head.
        rope: The rotary position embedding.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the RMS norms, including those of queries and keys.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
        moe_intermediate_size: The inner size of each expert.
        norm_topk_prob: Whether the routing weights of the selected experts are normalized to sum
            to 1.
        decoder_sparse_step: The period of MoE layers: 2 makes every second layer one.
        mlp_only_layers: The indices of layers that are dense, whatever `decoder_sparse_step` is.
    """

    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    stored_keys = {"num_local_experts": "num_experts"}
    supported_values = _SUPPORTED_VALUES
    gguf_architecture = "qwen3moe"
    gguf_keys = {"moe_intermediate_size": "expert_feed_forward_length"}
    tiny_overrides = {"moe_intermediate_size": 32, "norm_topk_prob": True}

    max_position_embeddings: PositiveInt = 32768
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] = ()

    @classmethod
    def apply_gguf_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return {**hf_config, "norm_topk_prob": True}

    def is_dense_layer(self, layer_index: int) -> bool:
        """Checks a layer's MLP type.

        Args:
            layer_index: The index of the layer.

        Returns:
            True if the layer has a dense MLP, and False if it has experts.
        """
        is_sparse_step = (layer_index + 1) % self.decoder_sparse_step == 0
        return layer_index in self.mlp_only_layers or not is_sparse_step

    @property
    def expert_intermediate_size(self) -> int:
        return self.moe_intermediate_size

    @property
    def axis_sizes(self) -> dict[str, int]:
        axis_sizes = super().axis_sizes
        if any(self.is_dense_layer(index) for index in range(self.num_hidden_layers)):
            axis_sizes["mlp"] = self.intermediate_size
        return axis_sizes


class Qwen3(LanguageModel):
    """The Qwen3 model, whose constructor also builds its subclasses."""

    config_class: ClassVar[type[Config]] = Qwen3Config
    weight_maps = {
        "transformers": WeightMap(),
        "mlx": WeightMap(),
        "gguf": WeightMap(_GGUF_NAMES, layers="blk"),
    }

    def __init__(
        self,
        config: Qwen3Config | Qwen3MoeConfig,
        context: ModelContext,
        *,
        audio: Encoder | None = None,
    ) -> None:
        make_norm = functools.partial(RmsNorm, config.hidden_size, config.rms_norm_eps, context)

        def build_mlp(layer_index: int) -> GatedMlp | MixtureOfExperts:
            if isinstance(config, Qwen3Config) or config.is_dense_layer(layer_index):
                return GatedMlp(config.hidden_size, config.intermediate_size, context)
            return MixtureOfExperts(
                config.hidden_size,
                context,
                num_experts=config.num_local_experts,
                top_k=config.num_experts_per_tok,
                intermediate_size=config.moe_intermediate_size,
                weighting=softmax_over_topk if config.norm_topk_prob else softmax_over_all,
            )

        def build_layer(layer_index: int) -> DecoderLayer:
            attention = build_attention(config, context, qk_norm_epsilon=config.rms_norm_eps)
            return DecoderLayer(attention, build_mlp(layer_index), make_norm)

        layers = [build_layer(index) for index in range(config.num_hidden_layers)]
        embedding = Embedding(config.vocab_size, config.hidden_size, context)
        super().__init__(config, context, Decoder(layers, embedding, make_norm()), audio=audio)


class Qwen3Moe(Qwen3):
    """The Qwen3-MoE model."""

    config_class = Qwen3MoeConfig
    weight_maps = Qwen3.weight_maps | MOE_WEIGHT_MAPS
    peft_module_renames = {".router.": ".gate."}
