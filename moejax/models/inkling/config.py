"""Inkling's config, which is read with the authors' keys or with those of transformers."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls
from moejax.media.audio import SAMPLE_RATE
from moejax.models.config import DENSE_MLP, DENSE_SIZE_FIELDS, MAX_LAYERS, MLP_LAYER_TYPES, Config
from moejax.models.config_validation import (
    SubConfig,
    flatten_section,
    merge_sections,
    nest_text_config,
    parse_channel_values,
    validate_section,
    validate_supported_values,
)
from moejax.utils.validation import Bounds, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt

_LOCAL_ATTENTION = "hybrid_sliding"
_GLOBAL_ATTENTION = "hybrid"
_DEFAULT_GLOBAL_LAYER_PERIOD = 6
# The keys of `config.json` that are outside `text_config`.
_OUTER_KEYS = ("audio_config", "vision_config", "audio_token_id", "image_token_id", "eos_token_id")

N_FFT = 1600
HOP_LENGTH = 800
# Keys of transformers' processor that each sub-config has as fields.
_PROCESSOR_FIELDS = {
    "audio_config": ("dmel_min_value", "dmel_max_value"),
    "vision_config": (
        "image_mean",
        "image_std",
        "rescale_image_frac",
        "rescale_image_max_upscaled_long_edge",
    ),
}
_SUPPORTED_PROCESSOR_VALUES: dict[str, tuple] = {
    "sampling_rate": (SAMPLE_RATE,),
    "audio_token_duration_s": (HOP_LENGTH / SAMPLE_RATE,),
    "window_size_multiplier": (N_FFT / HOP_LENGTH,),
    "hop_length": (HOP_LENGTH,),
    "window_size": (N_FFT,),
    "n_fft": (N_FFT,),
    "padding_value": (0,),
    "padding_side": ("right",),
    "do_convert_rgb": (True,),
    "do_resize": (True,),
    "do_rescale": (True,),
    "rescale_factor": (1 / 255,),
    "do_normalize": (True,),
    "resample": (1,),  # Lanczos
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AudioConfig(SubConfig):
    """The config of Inkling's audio encoder, which embeds quantized log-mel frames (dMel).

    Attributes:
        n_mel_bins: The number of mel bins in each frame.
        mel_vocab_size: The number of quantization levels of each bin.
        dmel_min_value: The log10 magnitude of the lowest level.
        dmel_max_value: The log10 magnitude of the highest level.
        audio_rms_norm_floor: Audio with a lower RMS is amplified to this RMS.
    """

    key_aliases = {"n_mel_bins": "num_codebooks", "mel_vocab_size": "codebook_size"}
    supported_values = {"audio_mode": ("dmel",), "use_audio_norm": (True,), "bias": (False,)}

    n_mel_bins: PositiveInt = 80
    mel_vocab_size: PositiveInt = 16
    dmel_min_value: FiniteFloat = -7.0
    dmel_max_value: FiniteFloat = 2.0
    audio_rms_norm_floor: FiniteFloat = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig(SubConfig):
    """The config of Inkling's vision encoder, a hierarchical MLP over each patch.

    Attributes:
        patch_size: The height and width of a patch, in pixels.
        temporal_patch_size: The number of frames in a patch. A still image is repeated.
        n_layers: The number of stages.
        image_mean: The mean of each color channel, on a scale of 0 to 1. The default is CLIP's.
        image_std: The standard deviation of each color channel, on that scale.
        rescale_image_frac: The multiplier of an image's height and width, or None to keep them.
        rescale_image_max_upscaled_long_edge: The limit of the longer edge, in pixels. It applies
            only to upscaling.
    """

    key_aliases = {"n_layers": "num_hidden_layers"}
    supported_values = {
        "num_channels": (3,),
        "n_channels": (3,),
        "vision_encoder_type": ("hmlp",),
        "use_vision_norm": (True,),
    }

    patch_size: PositiveInt = 40
    temporal_patch_size: PositiveInt = 2
    n_layers: PositiveInt = 4
    image_mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    rescale_image_frac: PositiveFloat | None = None
    rescale_image_max_upscaled_long_edge: PositiveInt | None = None

    def __post_init__(self) -> None:
        for name in ("image_mean", "image_std"):
            object.__setattr__(self, name, parse_channel_values(name, getattr(self, name)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class InklingConfig(Config):
    """The config of Inkling. The defaults are transformers' values for absent keys.

    `config.json` stores the decoder's fields in `text_config`.

    Attributes:
        vocab_size: The number of rows of the embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The inner size of each dense MLP.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads in a global layer.
        num_key_value_heads: The number of key and value heads in a global layer.
        num_local_experts: The number of routed experts, stored as `n_routed_experts`.
        num_experts_per_tok: The number of routed experts that each token selects.
        head_dim: The size of each attention head in a global layer.
        rope: Unused.
        max_position_embeddings: The context length in tokens, stored as `model_max_length`.
        rms_norm_eps: The epsilon of the decoder's RMS norms.
        attention_bias: Always false.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
        unpadded_vocab_size: The number of logits, or None for `vocab_size`.
        logits_mup_width_multiplier: The divisor of the logits.
        conv_kernel_size: The kernel size of the short convolutions, stored as `sconv_kernel_size`.
        d_rel: The size of each head's query into the relative position bias table.
        rel_extent: The number of relative distances that have a bias in a global layer. In a local
            layer that number is `sliding_window`.
        log_scaling_n_floor: The sequence length above which a global layer scales its attention
            scores logarithmically, or None for no scaling.
        log_scaling_alpha: The coefficient of that logarithm.
        sliding_window: The number of keys that a query in a local layer attends to, stored as
            `sliding_window_size`.
        swa_num_attention_heads: The number of query heads in a local layer.
        swa_num_key_value_heads: The number of key and value heads in a local layer.
        swa_head_dim: The size of each attention head in a local layer.
        moe_intermediate_size: The inner size of each routed or shared expert.
        n_shared_experts: The number of experts that process every token.
        route_scale: The multiplier of the routing weights.
        layer_types: `"hybrid_sliding"` (local) or `"hybrid"` (global) for each layer, or None to
            use `local_layer_ids`.
        local_layer_ids: The indices of the local layers. With None, every sixth layer is global.
        mlp_layer_types: `"dense"` or `"sparse"` for each layer, or None to use `dense_mlp_idx`.
        dense_mlp_idx: The number of leading layers that have a dense MLP.
        num_mtp_layers: The number of multi-token prediction layers.
        mtp_local_layer_ids: The indices of the multi-token prediction layers that are local.
        audio_config: The config of the audio encoder.
        vision_config: The config of the vision encoder.
        image_token_id: The placeholder token for image embeddings.
        audio_token_id: The placeholder token for audio embeddings.
    """

    model_type = "inkling_mm_model"
    architecture = "InklingForConditionalGeneration"
    required_fields = DENSE_SIZE_FIELDS
    stored_keys = {
        "num_local_experts": "n_routed_experts",
        "sliding_window": "sliding_window_size",
        "conv_kernel_size": "sconv_kernel_size",
        "max_position_embeddings": "model_max_length",
    }
    key_aliases = {"logits_mup_width_multiplier": "embedding_multiplier"}
    supported_values = {
        "hidden_act": ("silu",),
        "use_sconv": (True,),
        "use_embed_norm": (True,),
        "use_gate_bias": (True,),
        "use_global_scale": (True,),
        "q_bias": (False,),
        "o_bias": (False,),
        "shared_expert_sink": (True,),
        "gate_activation": ("sigmoid",),
        "norm_after_topk": (True,),
        "final_logit_softcapping": (0,),
        "chain_hidden_post_norm": (False,),
        "mtp_hidden_states_first": (True,),
    }
    per_layer_fields = {
        "layer_types": (_LOCAL_ATTENTION, _GLOBAL_ATTENTION),
        "mlp_layer_types": MLP_LAYER_TYPES,
    }
    sub_configs = {"audio_config": AudioConfig, "vision_config": VisionConfig}
    has_processor = True
    tiny_overrides = {
        "swa_num_attention_heads": 8,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 16,
        "moe_intermediate_size": 32,
        "dense_mlp_idx": 1,
        "local_layer_ids": [0],
        "sliding_window": 8,
        "rel_extent": 12,
        "logits_mup_width_multiplier": 1.0,
        "vision_config": {"patch_size": 4, "n_layers": 2},
        "num_mtp_layers": 2,
        "image_token_id": 510,
        "audio_token_id": 511,
    }

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    num_local_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 6
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = dataclasses.field(default=False, init=False)
    unpadded_vocab_size: PositiveInt | None = None
    logits_mup_width_multiplier: PositiveFloat = 24.0
    conv_kernel_size: PositiveInt = 4
    d_rel: PositiveInt = 16
    rel_extent: PositiveInt = 1024
    log_scaling_n_floor: PositiveInt | None = None
    log_scaling_alpha: PositiveFloat = 0.1
    sliding_window: PositiveInt = 512
    swa_num_attention_heads: PositiveInt = 64
    swa_num_key_value_heads: PositiveInt = 16
    swa_head_dim: PositiveInt = 128
    moe_intermediate_size: PositiveInt = 3072
    n_shared_experts: PositiveInt = 2
    route_scale: PositiveFloat = 8.0
    layer_types: tuple[str, ...] | None = None
    local_layer_ids: tuple[NonNegativeInt, ...] | None = None
    mlp_layer_types: tuple[str, ...] | None = None
    dense_mlp_idx: NonNegativeInt = 0
    num_mtp_layers: Annotated[int, Bounds(ge=0, le=MAX_LAYERS)] = 0
    mtp_local_layer_ids: tuple[NonNegativeInt, ...] = ()
    audio_config: AudioConfig = AudioConfig()
    vision_config: VisionConfig = VisionConfig()
    image_token_id: NonNegativeInt = 200054
    audio_token_id: NonNegativeInt = 200053

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.swa_num_attention_heads % self.swa_num_key_value_heads:
            raise MoejaxError(
                "config: swa_num_key_value_heads must divide swa_num_attention_heads, got "
                f"{self.swa_num_key_value_heads} and {self.swa_num_attention_heads}"
            )
        audio_config = self.audio_config
        if audio_config.dmel_min_value >= audio_config.dmel_max_value:
            raise MoejaxError(
                f"config: dmel_min_value={audio_config.dmel_min_value} must be less than "
                f"dmel_max_value={audio_config.dmel_max_value}"
            )

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        mtp_config = validate_section("mtp_config", hf_config.get("mtp_config") or {})
        validate_supported_values(cls.supported_values, mtp_config, "config: mtp_config")
        values = {
            "num_mtp_layers": mtp_config.get("num_nextn_predict_layers"),
            "mtp_local_layer_ids": mtp_config.get("local_layer_ids"),
            **drop_nulls(flatten_section(hf_config, "text_config")),
        }
        # With the authors' keys, `intermediate_size` is that of the experts.
        if dense_intermediate_size := values.get("dense_intermediate_size"):
            values["moe_intermediate_size"] = values.get("intermediate_size")
            values["intermediate_size"] = dense_intermediate_size
        return super().from_dict(values)

    def to_dict(self) -> dict[str, Any]:
        hf_config = {key: value for key, value in super().to_dict().items() if "rope" not in key}
        hf_config["num_mtp_layers"] = self.num_mtp_layers or None
        return nest_text_config(hf_config, _OUTER_KEYS)

    @classmethod
    def standardize_keys(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return dict(hf_config)  # the model has no RoPE

    @classmethod
    def apply_processor_keys(
        cls, hf_config: Mapping[str, Any], processor_config: Mapping[str, Any]
    ) -> dict[str, Any]:
        config = cls.from_dict(hf_config)
        patch_size = config.vision_config.patch_size
        supported_values = _SUPPORTED_PROCESSOR_VALUES | {
            "feature_size": (config.audio_config.n_mel_bins,),
            "num_dmel_bins": (config.audio_config.mel_vocab_size,),
            "size": ({"height": patch_size, "width": patch_size},),
        }
        validate_supported_values(supported_values, processor_config, "processor config")
        if processor_config.get("rescale_image_frac") is not None:
            processor_config = {"rescale_image_max_upscaled_long_edge": 2048, **processor_config}
        merged = dict(hf_config)
        for name, fields in _PROCESSOR_FIELDS.items():
            if values := drop_nulls({field: processor_config.get(field) for field in fields}):
                section = drop_nulls(hf_config.get(name) or {})
                merged[name] = merge_sections({name: section, "the processor config": values})
        return merged

    def adapt_config_to_checkpoint(self, tensor_names: Collection[str]) -> Self:
        # A quantized checkpoint may omit the multi-token prediction layers.
        if any("mtp" in name for name in tensor_names):
            return self
        return dataclasses.replace(self, num_mtp_layers=0)

    def is_local_layer(self, layer_index: int) -> bool:
        """Checks a layer's attention type.

        Args:
            layer_index: The index of the layer.

        Returns:
            True if the layer has sliding-window attention, and False if it has global attention.
        """
        if self.layer_types:
            return self.layer_types[layer_index] == _LOCAL_ATTENTION
        if self.local_layer_ids is not None:
            return layer_index in self.local_layer_ids
        return (layer_index + 1) % _DEFAULT_GLOBAL_LAYER_PERIOD != 0

    def is_dense_layer(self, layer_index: int) -> bool:
        """Checks a layer's MLP type.

        Args:
            layer_index: The index of the layer.

        Returns:
            True if the layer has a dense MLP, and False if it has experts.
        """
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer_index] == DENSE_MLP
        return layer_index < self.dense_mlp_idx

    @property
    def expert_intermediate_size(self) -> int:
        return self.moe_intermediate_size

    @property
    def num_logits(self) -> int:
        return min(self.unpadded_vocab_size or self.vocab_size, self.vocab_size)

    @property
    def axis_sizes(self) -> dict[str, int]:
        return super().axis_sizes | {
            "mlp": math.gcd(self.intermediate_size, self.moe_intermediate_size),
            "heads": math.gcd(self.num_attention_heads, self.swa_num_attention_heads),
            "kv_heads": math.gcd(self.num_key_value_heads, self.swa_num_key_value_heads),
        }
