"""Translates GGUF metadata to the keys of a `config.json`, with llama.cpp's defaults.

A key with the architecture's prefix is applied, or has a value that leaves the model unchanged, or
is rejected. A key that llama.cpp adds later is therefore rejected too.
"""

import math
from collections.abc import Mapping
from typing import Any

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls
from moejax.layers.rope import Yarn
from moejax.models.config import FULL_ATTENTION, MAX_LAYERS, SLIDING_ATTENTION, Config
from moejax.models.rope_config import ROTARY_FACTOR_KEY
from moejax.utils.indexing import Shape
from moejax.utils.validation import validate_integer, validate_positive

_COMMON_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROPE_TYPES = ("none", "linear", "yarn")
_YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# Unless a family reads them, these repeat a tensor's shape, describe a layer that the family
# lacks, or affect only embedding outputs or positions with several axes.
_NO_EFFECT_KEYS = (
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "pooling_type",
    "rope.dimension_sections",
)
# The values that leave a model unchanged. llama.cpp reads a scale or a limit of 0 as unset.
_NEUTRAL_VALUES: dict[str, tuple] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "expert_gating_func": (0, 1, 3),  # unset, softmax, and softmax of the selected logits
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "nextn_predict_layers": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (True, False),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}

_VISION_KEYS = {
    "image_size": "vision.image_size",
    "patch_size": "vision.patch_size",
    "hidden_size": "vision.embedding_length",
    "intermediate_size": "vision.feed_forward_length",
    "num_attention_heads": "vision.attention.head_count",
    "layer_norm_eps": "vision.attention.layer_norm_epsilon",
    "image_mean": "vision.image_mean",
    "image_std": "vision.image_std",
}
_VISION_NO_EFFECT_KEYS = ("projector_type", "has_text_encoder", "vision.projection_dim")
_VISION_NEUTRAL_VALUES: dict[str, tuple] = {
    "has_vision_encoder": (True,),
    "has_llava_projector": (True,),
    "has_audio_encoder": (False,),
    "has_minicpmv_projector": (False,),
    "vision.mm_patch_merge_type": ("flat",),
    "vision.image_grid_pinpoints": ([],),
}


class _GgufKeys:
    """Holds the keys that have one prefix, and tracks which of them have not been read."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._unread = {
            key.removeprefix(f"{prefix}."): value
            for key, value in metadata.items()
            if key.startswith(f"{prefix}.")
        }

    def read_key(self, key: str, default: Any = None) -> Any:
        return self._unread.pop(key, default)

    def read_fields(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """Returns the stored values by field name. `keys` maps field names to GGUF keys."""
        return drop_nulls({field: self.read_key(key) for field, key in keys.items()})

    def reject_unread_keys(
        self, neutral_values: Mapping[str, tuple], no_effect_keys: tuple
    ) -> None:
        for key, value in self._unread.items():
            accepted = neutral_values.get(key, ())
            if key not in no_effect_keys and value not in accepted:
                raise _build_key_error(f"{self.prefix}.{key}", value, accepted)


def read_model_config(
    config_class: type[Config], metadata: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> dict[str, Any]:
    """Returns the config of a GGUF file that has `metadata` and tensors with `shapes`."""
    if "token_embd.weight" not in shapes:
        raise MoejaxError("the checkpoint has 1 missing tensor (token_embd.weight)")
    # These weights are stored in a rotated basis, and llama.cpp rotates activations to match.
    _GgufKeys(metadata, "prism").reject_unread_keys({}, ())

    keys = _GgufKeys(metadata, str(config_class.gguf_architecture))
    field_keys = _COMMON_KEYS | dict(config_class.gguf_keys)
    hf_config = keys.read_fields(field_keys)

    def get_size(field: str, maximum: float = math.inf) -> int:
        name = f"GGUF key {keys.prefix}.{field_keys[field]}"
        return validate_integer(name, hf_config.get(field), minimum=1, maximum=maximum)

    if "head_dim" not in hf_config:
        hf_config["head_dim"] = get_size("hidden_size") // get_size("num_attention_heads")
    head_dim = get_size("head_dim")
    if "sliding_window" in field_keys:
        hf_config |= _read_layer_types(keys, get_size("num_hidden_layers", MAX_LAYERS))
    hf_config |= _read_rope(keys, config_class, head_dim, hf_config.get("max_position_embeddings"))

    is_yarn = hf_config["rope_scaling"]["rope_type"] == "yarn"
    repeated_values = {
        "attention.value_length": (head_dim,),
        "attention.key_length_swa": (head_dim,),
        "attention.value_length_swa": (head_dim,),
        "rope.dimension_count_swa": (head_dim,),
        "rope.freq_base_swa": (hf_config["rope_theta"],),
        "rope.scaling.yarn_ext_factor": (-1, 1) if is_yarn else (-1, 0),
        "embedding_length_out": (hf_config.get("hidden_size"),),
    }
    neutral_values = _NEUTRAL_VALUES | repeated_values | dict(config_class.gguf_supported_values)
    keys.reject_unread_keys(neutral_values, _NO_EFFECT_KEYS)
    return config_class.apply_gguf_defaults(hf_config) | {
        "model_type": config_class.model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_q.bias" in shapes,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": _read_stop_tokens(metadata),
    }


def _read_stop_tokens(metadata: Mapping[str, Any]) -> list[int] | None:
    """Returns the ids that end a sequence, a turn or a message. llama.cpp stops at all three."""
    token_ids = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return [token_id for token_id in token_ids if token_id is not None] or None


def read_vision_config(metadata: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Returns the `vision_config` of a GGUF projector file that has a LLaVA-style MLP."""
    keys = _GgufKeys(metadata, "clip")
    hf_config = keys.read_fields(_VISION_KEYS)
    block_count = keys.read_key("vision.block_count")
    # llama.cpp skips the last block, so files store one more than the model has.
    layer_count = validate_integer("GGUF key clip.vision.block_count", block_count, minimum=2) - 1
    if keys.read_key("use_gelu"):
        activation = "gelu_pytorch_tanh"
    elif keys.read_key("use_silu"):
        activation = "silu"
    else:
        activation = "quick_gelu"
    repeated_values = {
        "use_silu": (False,),
        "vision.feature_layer": ([layer_count], []),
        "vision.attention.head_count_kv": (hf_config.get("num_attention_heads"),),
    }
    keys.reject_unread_keys(_VISION_NEUTRAL_VALUES | repeated_values, _VISION_NO_EFFECT_KEYS)
    return hf_config | {
        "hidden_act": activation,
        "num_hidden_layers": layer_count,
        "projector_size": shapes.get("mm.0.bias", [None])[0],
    }


def _read_layer_types(keys: _GgufKeys, layer_count: int) -> dict[str, Any]:
    """Reads the sliding window pattern: a flag for each layer, or the period of full layers."""
    key = "attention.sliding_window_pattern"
    pattern = keys.read_key(key)
    if pattern is None:
        return {}
    if not isinstance(pattern, list):
        period = validate_integer(f"GGUF key {keys.prefix}.{key}", pattern, minimum=0)
        pattern = [period == 0 or (index + 1) % period != 0 for index in range(layer_count)]
    return {
        "layer_types": [
            SLIDING_ATTENTION if is_sliding else FULL_ATTENTION for is_sliding in pattern
        ]
    }


def _read_rope(
    keys: _GgufKeys, config_class: type[Config], head_dim: int, context_length: Any
) -> dict[str, Any]:
    rope = {"rope_theta": keys.read_key("rope.freq_base", 10000.0)}
    rotary_dim = keys.read_key("rope.dimension_count", head_dim)
    validate_integer(
        f"GGUF key {keys.prefix}.rope.dimension_count", rotary_dim, minimum=2, maximum=head_dim
    )
    if config_class.rope.partial_rotary_factor != 1:
        rope[ROTARY_FACTOR_KEY] = rotary_dim / head_dim
    elif rotary_dim != head_dim:
        raise _build_key_error(f"{keys.prefix}.rope.dimension_count", rotary_dim, (head_dim,))

    rope_type = keys.read_key("rope.scaling.type", "linear")
    if rope_type not in _ROPE_TYPES:
        raise _build_key_error(f"{keys.prefix}.rope.scaling.type", rope_type, _ROPE_TYPES)
    factor = keys.read_key("rope.scaling.factor", keys.read_key("rope.scale_linear")) or 1.0
    factor = validate_positive(f"GGUF key {keys.prefix}.rope.scaling.factor", factor)
    stored_yarn = keys.read_fields(_YARN_KEYS)
    if rope_type == "yarn":
        default_yarn = config_class.rope.yarn
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": context_length,
            # Older files omit the key, including those of gpt-oss, which does not truncate.
            "truncate": default_yarn.truncate if default_yarn else True,
            **stored_yarn,
            **_read_yarn_attention_factor(keys, factor),
        }
    elif rope_type == "linear" and factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        scaling = {"rope_type": "default"}
    return rope | {"rope_scaling": scaling}


def _read_yarn_attention_factor(keys: _GgufKeys, factor: float) -> dict[str, float]:
    """Returns transformers' `attention_factor`, or no key if it has the default value."""
    default_scaling = Yarn.compute_default_scaling(factor)
    attention_scaling = default_scaling
    # llama.cpp's converter writes this key from `attention_factor`, which replaces the scaling,
    # or from `attn_factor`, which multiplies it. Only two values show which one it was.
    name = f"GGUF key {keys.prefix}.rope.scaling.yarn_attn_factor"
    value = validate_positive(name, keys.read_key("rope.scaling.yarn_attn_factor", default_scaling))
    if math.isclose(value * default_scaling, 1, rel_tol=1e-6):
        attention_scaling = 1.0
    elif not math.isclose(value, default_scaling, rel_tol=1e-6):
        raise MoejaxError(
            f"{name}={value} is ambiguous: it may be YaRN's attention scaling (attention_factor) "
            f"or a multiplier of {default_scaling:.6g} (attn_factor). Pass the model's original "
            "config.json as config= (--config)."
        )
    name = f"GGUF key {keys.prefix}.rope.scaling.attn_factor"
    attention_scaling *= validate_positive(name, keys.read_key("rope.scaling.attn_factor", 1))
    return {} if attention_scaling == default_scaling else {"attention_factor": attention_scaling}


def _build_key_error(key: str, value: Any, accepted: tuple) -> MoejaxError:
    values = ", ".join(map(repr, accepted)) or "only files without this key"
    return MoejaxError(f"GGUF key {key}={value!r:.80} is not supported; accepted: {values}")
