"""gpt-oss: attention with sinks and alternating windows, then a biased router and clamped experts.

    x = embedding[token]
    in each layer:
        q, k, v = project(rms_norm(x)), with q and k rotated by YaRN
        p = softmax([q . k / sqrt(head_dim) for the unmasked keys, then the head's sink])
        x += o_proj(p @ v), where the sink has no value

        h = rms_norm(x)
        logits, ids = top_k(router(h))
        x += sum(softmax(logits)[e] * down[e](swiglu(gate[e](h), up[e](h))) for e in ids)
    return lm_head(rms_norm(x))

Every projection except the LM head has a bias.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moejax.checkpoint.weight_map import StoredWeightSpec, WeightMap
from moejax.files.io import drop_nulls
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder, DecoderLayer
from moejax.layers.linear import Embedding
from moejax.layers.moe import MixtureOfExperts, softmax_over_topk
from moejax.layers.norm import RmsNorm
from moejax.layers.rope import Rope, Yarn
from moejax.models.base import LanguageModel, build_attention
from moejax.models.config import ATTENTION_LAYER_TYPES, SLIDING_ATTENTION, Config
from moejax.models.config_validation import merge_sections, validate_supported_values
from moejax.models.weight_maps import GGUF_NAMES
from moejax.utils.validation import PositiveFloat, PositiveInt, validate_positive

# config.json lists only `<|return|>` as a stop token, but a tool call must end generation too.
_RETURN_TOKEN_ID = 200002
_CALL_TOKEN_ID = 200012

# For each field of `Yarn`, its key in OpenAI's `original/config.json` and its default there.
_ORIGINAL_YARN_KEYS = {
    "factor": ("rope_scaling_factor", 32.0),
    "original_max_position_embeddings": ("initial_context_length", 4096),
    "beta_fast": ("rope_ntk_beta", 32.0),
    "beta_slow": ("rope_ntk_alpha", 1.0),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssConfig(Config):
    """The config of gpt-oss. The defaults are gpt-oss-20b; the 120b has 36 layers and 128 experts.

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
        rope: The rotary position embedding, with YaRN scaling by default.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the RMS norms.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
        sliding_window: The number of keys that a query in a sliding layer attends to.
        swiglu_limit: The bound at which the gate and up outputs are clamped.
        swiglu_alpha: The multiplier of the gate inside the sigmoid.
        layer_types: `"sliding_attention"` or `"full_attention"` for each layer. With None, the
            layers with an even index are sliding.
    """

    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    key_aliases = {"num_local_experts": "num_experts"}
    per_layer_fields = {"layer_types": ATTENTION_LAYER_TYPES}
    gguf_architecture = "gpt-oss"
    gguf_keys = {
        "intermediate_size": "expert_feed_forward_length",
        "sliding_window": "attention.sliding_window",
    }
    tiny_overrides = {"sliding_window": 8}

    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    num_local_experts: PositiveInt = 32
    num_experts_per_tok: PositiveInt = 4
    rope: Rope = Rope(150000.0, Yarn(32.0, 4096, truncate=False))
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt = 128
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: PositiveFloat = 1.702
    layer_types: tuple[str, ...] | None = None

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        config = super().from_dict(hf_config)
        # OpenAI's and EasyDeL's configs repeat settings under keys that transformers does not
        # read. Such a key may keep its published value when the setting is edited.
        repeated_values: dict[str, tuple] = {
            "experts_per_token": (config.num_experts_per_tok, cls.num_experts_per_tok),
            "mlp_activations_limit": (config.swiglu_limit, cls.swiglu_limit),
        }
        if yarn := config.rope.yarn:
            for field, (key, published_value) in _ORIGINAL_YARN_KEYS.items():
                repeated_values[key] = (getattr(yarn, field), published_value)
        validate_supported_values(repeated_values, hf_config)
        return config

    @classmethod
    def convert_publisher_config(cls, original_config: Mapping[str, Any]) -> dict[str, Any] | None:
        if "experts_per_token" not in original_config:
            return None
        hf_config = {"model_type": cls.model_type, **drop_nulls(original_config)}
        yarn = {
            field: hf_config.pop(key, default)
            for field, (key, default) in _ORIGINAL_YARN_KEYS.items()
        }
        # OpenAI's code applies no scaling unless the factor exceeds 1.
        yarn["factor"] = max(validate_positive("config: rope_scaling_factor", yarn["factor"]), 1.0)
        translated_keys = {
            "num_local_experts": hf_config.pop("num_experts", None),
            "num_experts_per_tok": hf_config.pop("experts_per_token", None),
            "rope_scaling": {"rope_type": "yarn", "truncate": False, **yarn},
        }
        return merge_sections(
            {"OpenAI's keys": drop_nulls(translated_keys), "transformers' keys": hf_config}
        )

    def get_sliding_window(self, layer_index: int) -> int | None:
        """Returns a layer's attention window.

        Args:
            layer_index: The index of the layer.

        Returns:
            `sliding_window`, or None if the layer has full attention.
        """
        if self.layer_types:
            is_sliding = self.layer_types[layer_index] == SLIDING_ATTENTION
        else:
            is_sliding = layer_index % 2 == 0
        return self.sliding_window if is_sliding else None

    @property
    def stop_tokens(self) -> frozenset[int]:
        return super().stop_tokens | {_RETURN_TOKEN_ID, _CALL_TOKEN_ID}


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu:
    """The experts' activation: SwiGLU with clamped inputs, and 1 added to the up output."""

    limit: float
    alpha: float

    def __call__(
        self,
        gate: Float[Array, "rows intermediate_size"],
        up: Float[Array, "rows intermediate_size"],
    ) -> Float[Array, "rows intermediate_size"]:
        gate = jnp.minimum(gate, self.limit)
        up = jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


def _build_expert_names(
    *, gate_up: str, gate_up_bias: str, down: str, down_bias: str, transposed: bool
) -> dict[str, StoredWeightSpec]:
    """Returns the names of experts whose gate and up projections are stored in one tensor.

    The gate is the even outputs of that tensor, and the up projection is the odd outputs.
    """
    gate_up_spec = StoredWeightSpec(gate_up, transposed, interleaved=True)
    gate_up_bias_spec = StoredWeightSpec(gate_up_bias, interleaved=True)
    return {
        "mlp/experts/gate_proj/kernel": gate_up_spec,
        "mlp/experts/gate_proj/bias": gate_up_bias_spec,
        "mlp/experts/up_proj/kernel": gate_up_spec,
        "mlp/experts/up_proj/bias": gate_up_bias_spec,
        "mlp/experts/down_proj/kernel": StoredWeightSpec(down, transposed),
        "mlp/experts/down_proj/bias": StoredWeightSpec(down_bias),
    }


_TRANSFORMERS_NAMES = _build_expert_names(
    gate_up="mlp.experts.gate_up_proj",
    gate_up_bias="mlp.experts.gate_up_proj_bias",
    down="mlp.experts.down_proj",
    down_bias="mlp.experts.down_proj_bias",
    transposed=False,
)
_ORIGINAL_NAMES: dict[str, str | StoredWeightSpec] = {
    "model/embed_tokens": "embedding",
    "model/norm/kernel": "norm.scale",
    "lm_head": "unembedding",
    "input_layernorm/kernel": "attn.norm.scale",
    "post_attention_layernorm/kernel": "mlp.norm.scale",
    "self_attn/q_proj": "attn.qkv",
    "self_attn/k_proj": "attn.qkv",
    "self_attn/v_proj": "attn.qkv",
    "self_attn/o_proj": "attn.out",
    "self_attn/sinks": "attn.sinks",
    "mlp/router": "mlp.gate",
    **_build_expert_names(
        gate_up="mlp.mlp1_weight",
        gate_up_bias="mlp.mlp1_bias",
        down="mlp.mlp2_weight",
        down_bias="mlp.mlp2_bias",
        transposed=True,
    ),
}
_GGUF_NAMES = GGUF_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn/sinks": "attn_sinks.weight",
}


class GptOss(LanguageModel):
    """The gpt-oss model."""

    config_class = GptOssConfig
    weight_maps = {
        "transformers": WeightMap(_TRANSFORMERS_NAMES),
        "mlx": WeightMap(),
        "original": WeightMap(_ORIGINAL_NAMES, layers="block"),
        "gguf": WeightMap(_GGUF_NAMES, layers="blk"),
    }
    interleaves_gate_up = True
    has_mxfp4_blocks = True
    text_format = "harmony"

    def __init__(self, config: GptOssConfig, context: ModelContext) -> None:
        make_norm = functools.partial(RmsNorm, config.hidden_size, config.rms_norm_eps, context)

        def build_layer(layer_index: int) -> DecoderLayer:
            window = config.get_sliding_window(layer_index)
            attention = build_attention(config, context, sinks=True, window=window)
            mlp = MixtureOfExperts(
                config.hidden_size,
                context,
                num_experts=config.num_local_experts,
                top_k=config.num_experts_per_tok,
                intermediate_size=config.intermediate_size,
                activation=ClampedSwiglu(config.swiglu_limit, config.swiglu_alpha),
                weighting=softmax_over_topk,
                bias=True,
            )
            return DecoderLayer(attention, mlp, make_norm)

        layers = [build_layer(index) for index in range(config.num_hidden_layers)]
        embedding = Embedding(config.vocab_size, config.hidden_size, context)
        super().__init__(config, context, Decoder(layers, embedding, make_norm()))
