"""Qwen3-ASR: the Qwen3 decoder, which transcribes the output of an audio encoder."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from moejax.checkpoint.weight_map import WeightMap
from moejax.files.io import drop_nulls
from moejax.layers.context import ModelContext
from moejax.models.config_validation import (
    flatten_section,
    nest_text_config,
    validate_section,
    validate_supported_values,
)
from moejax.models.qwen3 import Qwen3, Qwen3Config
from moejax.models.qwen3_asr.audio import AudioConfig, AudioEncoder, build_encoder_weight_map
from moejax.models.rope_config import ROPE_KEYS
from moejax.utils.validation import NonNegativeInt

# The authors' template drops a user's text. This one passes it in the system message, where the
# model reads hints.
_CHAT_TEMPLATE = r"""{{- "<|im_start|>system\n" }}
{{- messages | rejectattr("role", "eq", "assistant") | map("text") | select | join("\n") }}
{{- "<|im_end|>\n<|im_start|>user\n" }}
{%- for message in messages if message.content is not string %}
    {%- for part in message.content if part.type == "audio" %}
        {{- "<|audio_start|><|audio_pad|><|audio_end|>" }}
    {%- endfor %}
{%- endfor %}
{{- "<|im_end|>\n<|im_start|>assistant\n" }}
{%- if messages[-1].role == "assistant" %}{{ messages[-1] | text }}{% endif %}"""

# The keys of `config.json` that are outside `text_config`.
_OUTER_KEYS = ("audio_config", "audio_token_id", "eos_token_id", "tie_word_embeddings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3AsrConfig(Qwen3Config):
    """The config of Qwen3-ASR. `config.json` stores the decoder's fields in `text_config`.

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
        rms_norm_eps: The epsilon of the decoder's RMS norms.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
        audio_config: The config of the audio encoder.
        audio_token_id: The placeholder token whose embeddings the encoder's output replaces.
    """

    model_type = "qwen3_asr"
    architecture = "Qwen3ASRForConditionalGeneration"
    sub_configs = {"audio_config": AudioConfig}
    gguf_architecture = None
    has_processor = True
    tiny_overrides = {
        "audio_config": {
            "d_model": 32,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 64,
            "downsample_hidden_size": 8,
        },
        "audio_token_id": 511,
        "eos_token_id": 1,
    }

    tie_word_embeddings: bool = True
    eos_token_id: tuple[int, ...] = (151643, 151645)
    audio_config: AudioConfig = dataclasses.field(default_factory=AudioConfig)
    audio_token_id: NonNegativeInt = 151676

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        hf_config = flatten_section(hf_config, "thinker_config")
        return super().from_dict(flatten_section(hf_config, "text_config"))

    def to_dict(self) -> dict[str, Any]:
        hf_config = super().to_dict()
        hf_config["audio_config"]["output_dim"] = self.hidden_size
        return nest_text_config(hf_config, _OUTER_KEYS, model_type="qwen3")

    @classmethod
    def standardize_keys(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if not hf_config.get("text_config"):
            return dict(hf_config)
        # transformers reads RoPE keys only from `text_config`, so top-level ones move there.
        outer_rope = drop_nulls({key: hf_config.get(key) for key in ROPE_KEYS})
        text_config = {**validate_section("text_config", hf_config["text_config"]), **outer_rope}
        outer = {key: value for key, value in hf_config.items() if key not in ROPE_KEYS}
        return outer | {"text_config": super().standardize_keys(text_config)}

    @classmethod
    def apply_processor_keys(
        cls, hf_config: Mapping[str, Any], processor_config: Mapping[str, Any]
    ) -> dict[str, Any]:
        supported_values = cls.from_dict(hf_config).audio_config.supported_processor_values
        validate_supported_values(supported_values, processor_config, "processor config")
        return dict(hf_config)

    def get_chat_template(self, *, tokenizer_has_template: bool) -> str:
        return _CHAT_TEMPLATE


def _build_weight_map(*, decoder: str, lm_head: str, encoder_map: WeightMap) -> WeightMap:
    table = {
        "model/embed_tokens": f"{decoder}.embed_tokens",
        "model/norm": f"{decoder}.norm",
        "lm_head": lm_head,
    }
    return WeightMap(table, layers=f"{decoder}.layers", parts={"audio": encoder_map})


_ORIGINAL_WEIGHT_MAP = _build_weight_map(
    decoder="thinker.model",
    lm_head="thinker.lm_head",
    encoder_map=build_encoder_weight_map(
        prefix="thinker.audio_tower",
        projector_fc1="thinker.audio_tower.proj1",
        projector_fc2="thinker.audio_tower.proj2",
    ),
)
_TRANSFORMERS_WEIGHT_MAP = _build_weight_map(
    decoder="model.language_model",
    lm_head="lm_head",
    encoder_map=build_encoder_weight_map(
        prefix="model.audio_tower",
        projector_fc1="model.multi_modal_projector.linear_1",
        projector_fc2="model.multi_modal_projector.linear_2",
    ),
)


class Qwen3Asr(Qwen3):
    """The Qwen3-ASR model."""

    config_class = Qwen3AsrConfig
    weight_maps = {"transformers": _TRANSFORMERS_WEIGHT_MAP, "mlx": _ORIGINAL_WEIGHT_MAP}
    peft_module_renames = {"model.layers": "model.language_model.layers"}

    def __init__(self, config: Qwen3AsrConfig, context: ModelContext) -> None:
        encoder = AudioEncoder(
            config.audio_config, config.hidden_size, context, placeholder=config.audio_token_id
        )
        super().__init__(config, context, audio=encoder)
