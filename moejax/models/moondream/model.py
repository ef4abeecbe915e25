"""Phi: parallel attention and MLP, with biases, LayerNorm and partial RoPE.

moondream2 is Phi with a vision encoder.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

from moejax.checkpoint.weight_map import WeightMap
from moejax.errors import MoejaxError
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder, DecoderLayer
from moejax.layers.linear import Embedding
from moejax.layers.mlp import Mlp, tanh_gelu
from moejax.layers.norm import LayerNorm
from moejax.layers.rope import Rope
from moejax.models.base import LanguageModel, build_attention
from moejax.models.config import DenseConfig
from moejax.models.moondream.vision import VISION_WEIGHT_MAPS, VisionConfig, VisionEncoder
from moejax.models.weight_maps import GGUF_NAMES
from moejax.utils.validation import NonNegativeInt, PositiveFloat, PositiveInt, validate_integer

_CHAT_TEMPLATE = r"""{{ bos_token }}
{%- for message in messages %}
    {%- if message.role == "user" %}{{ "\n\nQuestion: " + message | text + "\n\nAnswer:" }}
    {%- else %}{{ message | text }}{% endif %}
    {%- if message.role == "assistant" %}{{ eos_token }}{% endif %}
{%- endfor %}"""
_TRANSFORMERS_NAMES = {"self_attn/o_proj": "self_attn.dense", "model/norm": "model.final_layernorm"}
_GGUF_NAMES = GGUF_NAMES | {
    "self_attn/q_proj": "attn_qkv",
    "self_attn/k_proj": "attn_qkv",
    "self_attn/v_proj": "attn_qkv",
    "mlp/fc1": "ffn_up",
    "mlp/fc2": "ffn_down",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhiConfig(DenseConfig):
    """The config of Phi-1.5, Phi-2 and moondream2.

    The defaults are transformers' values for absent keys.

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
        rope: The rotary position embedding, which by default rotates half of each head.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the LayerNorms, which `config.json` stores as `layer_norm_eps`.
        attention_bias: Always true.
        tie_word_embeddings: Must be false, because the LM head has a bias.
        eos_token_id: The ids of the tokens that end generation.
        bos_token_id: The token that precedes an image in a prompt with no placeholder.
        vision_config: The config of the vision encoder, or None for a text-only model.
    """

    model_type = "phi"
    architecture = "PhiForCausalLM"
    stored_keys = {"rms_norm_eps": "layer_norm_eps"}
    supported_values = {
        "hidden_act": ("gelu_new", "gelu_pytorch_tanh"),
        "qk_layernorm": (False,),
        "sliding_window": (),
    }
    sub_configs = {"vision_config": VisionConfig}
    gguf_architecture = "phi2"
    gguf_projector = "mlp"
    gguf_keys = {"rms_norm_eps": "attention.layer_norm_epsilon"}
    gguf_supported_values = {"use_parallel_residual": (True,)}

    rope: Rope = Rope(10000.0, partial_rotary_factor=0.5)
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = dataclasses.field(default=True, init=False)
    bos_token_id: NonNegativeInt = 1
    vision_config: VisionConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tie_word_embeddings:
            raise MoejaxError(
                "config: tie_word_embeddings=True is not supported: Phi's LM head has a bias"
            )

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        config = super().from_dict(hf_config)
        if hf_config.get("rotary_dim") is None:
            return config
        rotary_dim = validate_integer("config: rotary_dim", hf_config["rotary_dim"], minimum=2)
        rope = config.rope
        if rope.get_rotary_dim(config.head_dim) == rotary_dim:
            return config
        if rope.partial_rotary_factor != cls.rope.partial_rotary_factor:
            raise MoejaxError(
                f"config: rotary_dim={rotary_dim} contradicts partial_rotary_factor="
                f"{rope.partial_rotary_factor} for head_dim={config.head_dim}; remove one of them"
            )
        rope = dataclasses.replace(rope, partial_rotary_factor=rotary_dim / config.head_dim)
        return dataclasses.replace(config, rope=rope)

    @classmethod
    def apply_gguf_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return {cls.stored_keys.get(key, key): value for key, value in hf_config.items()}

    def is_ignored_tensor(self, tensor_name: str) -> bool:
        # A GGUF vision file stores one more layer than the encoder has.
        if self.vision_config is None:
            return False
        return tensor_name.startswith(f"v.blk.{self.vision_config.num_hidden_layers}.")

    def get_chat_template(self, *, tokenizer_has_template: bool) -> str | None:
        return _CHAT_TEMPLATE if self.vision_config or not tokenizer_has_template else None


class Phi(LanguageModel):
    """The Phi model, which is moondream2 if its config has a `vision_config`."""

    config_class = PhiConfig
    weight_maps = {
        "transformers": WeightMap(_TRANSFORMERS_NAMES),
        "mlx": WeightMap(_TRANSFORMERS_NAMES),
        **{
            name: WeightMap(_GGUF_NAMES, layers="blk", parts={"vision": vision_map})
            for name, vision_map in VISION_WEIGHT_MAPS.items()
        },
    }
    peft_module_renames = {".o_proj": ".dense"}

    def __init__(self, config: PhiConfig, context: ModelContext) -> None:
        hidden_size = config.hidden_size
        make_norm = functools.partial(LayerNorm, hidden_size, config.rms_norm_eps, context)

        def build_layer() -> DecoderLayer:
            attention = build_attention(config, context)
            mlp_sizes = (hidden_size, config.intermediate_size, hidden_size)
            mlp = Mlp(mlp_sizes, tanh_gelu, context, axis="mlp")
            return DecoderLayer(attention, mlp, make_norm, parallel=True)

        layers = [build_layer() for _ in range(config.num_hidden_layers)]
        decoder = Decoder(layers, Embedding(config.vocab_size, hidden_size, context), make_norm())
        encoder = None
        if config.vision_config:
            # The vocabulary has no image token, so the placeholder is its last id, a padding entry.
            encoder = VisionEncoder(
                config.vision_config,
                hidden_size,
                context,
                placeholder=config.vocab_size - 1,
                bos_token_id=config.bos_token_id,
            )
        super().__init__(config, context, decoder, has_head_bias=True, vision=encoder)
