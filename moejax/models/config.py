"""The config fields that all families share, and their conversion from and to `config.json`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from moejax.errors import MoejaxError
from moejax.layers.rope import Rope
from moejax.models.config_validation import (
    SubConfig,
    apply_key_aliases,
    parse_eos_token_ids,
    parse_sub_config,
    select_init_fields,
    validate_config_fields,
    validate_layer_types,
    validate_supported_values,
)
from moejax.models.quantization_config import validate_quantization
from moejax.models.rope_config import read_rope, standardize_rope, validate_rope, write_rope
from moejax.utils.validation import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    validate_integer,
    validate_names,
)

SLIDING_ATTENTION = "sliding_attention"
FULL_ATTENTION = "full_attention"
ATTENTION_LAYER_TYPES = (SLIDING_ATTENTION, FULL_ATTENTION)
DENSE_MLP = "dense"
MLP_LAYER_TYPES = (DENSE_MLP, "sparse")
MAX_LAYERS = 4096

DENSE_SIZE_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_EXPERT_FIELDS = ("num_local_experts", "num_experts_per_tok")
_TINY_SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "head_dim": 16,
}
_TINY_TOP_K = 4
# Keys that a library applies to a model of any family, with the values that change nothing.
_COMMON_SUPPORTED_VALUES: dict[str, tuple] = {
    "is_causal": (True,),
    "per_layer_config": ({}, []),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
    "dual_chunk_attention_config": (),  # vLLM
    "model_file": (),  # mlx-lm
    "_external_rope_config_kwargs": ({},),  # EasyDeL
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The hyperparameters of a model. Each family has a frozen subclass with further fields.

    Fields are named as in transformers' `config.json`, except where a family's class says
    otherwise. A constructor raises `MoejaxError` if a value is invalid or contradicts another.

    Attributes:
        vocab_size: The number of rows of the embedding.
        hidden_size: The size of the residual stream.
        intermediate_size: The inner size of each expert or dense MLP.
        num_hidden_layers: The number of decoder layers, at most 4096.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads, a divisor of the query heads.
        num_local_experts: The number of routed experts in each MoE layer, or 0 in a dense model.
        num_experts_per_tok: The number of experts that each token is routed to.
        head_dim: The size of each attention head.
        rope: The rotary position embedding, which `config.json` stores as `rope_theta` and
            `rope_scaling`, or as `rope_parameters`.
        max_position_embeddings: The context length, in tokens.
        rms_norm_eps: The epsilon of the decoder's norms.
        attention_bias: Whether the attention projections have biases.
        tie_word_embeddings: Whether the LM head is the embedding.
        eos_token_id: The ids of the tokens that end generation.
    """

    model_type: ClassVar[str]
    # The name of transformers' model class.
    architecture: ClassVar[str]
    # The fields that `config.json` must set, because a wrong default would give wrong results.
    required_fields: ClassVar[tuple[str, ...]] = (
        *DENSE_SIZE_FIELDS,
        "num_key_value_heads",
        *_EXPERT_FIELDS,
    )
    # By field, the key that is read and written in place of the field's name.
    stored_keys: ClassVar[Mapping[str, str]] = {}
    # By field, a second key that is read and never written.
    key_aliases: ClassVar[Mapping[str, str]] = {}
    # Keys that change the model and have no field, with the values that the family implements.
    supported_values: ClassVar[Mapping[str, tuple]] = {}
    # Fields that have an entry for each layer, with the accepted entries.
    per_layer_fields: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Fields that are nested configs, such as an encoder's, with their classes.
    sub_configs: ClassVar[Mapping[str, type[SubConfig]]] = {}
    # The value of `general.architecture` in the family's GGUF files.
    gguf_architecture: ClassVar[str | None] = None
    # The value of `clip.projector_type` in the GGUF vision files that the family accepts.
    gguf_projector: ClassVar[str | None] = None
    # By field, GGUF keys that add to or replace those that all families share.
    gguf_keys: ClassVar[Mapping[str, str]] = {}
    # Like `supported_values`, for GGUF keys.
    gguf_supported_values: ClassVar[Mapping[str, tuple]] = {}
    # Whether transformers has a processor for the family's images or audio.
    has_processor: ClassVar[bool] = False
    # The keys that `tiny` sets for this family.
    tiny_overrides: ClassVar[dict[str, Any]] = {}

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    head_dim: PositiveInt
    rope: Rope = Rope(10000.0)
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat
    attention_bias: bool
    tie_word_embeddings: bool = False
    eos_token_id: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "eos_token_id", parse_eos_token_ids(self.eos_token_id))
        validate_config_fields(self)
        validate_rope(self.rope)
        for name in self.sub_configs:
            if sub_config := getattr(self, name):
                validate_config_fields(sub_config)
        validate_integer(
            "config: num_hidden_layers", self.num_hidden_layers, minimum=1, maximum=MAX_LAYERS
        )
        for name, accepted_types in self.per_layer_fields.items():
            layer_types = getattr(self, name)
            if layer_types is not None:
                validate_layer_types(name, layer_types, accepted_types, self.num_hidden_layers)
        if self.num_attention_heads % self.num_key_value_heads:
            raise MoejaxError(
                "config: num_key_value_heads must divide num_attention_heads, got "
                f"{self.num_key_value_heads} and {self.num_attention_heads}"
            )
        if self.num_experts_per_tok > self.num_local_experts:
            raise MoejaxError(
                "config: num_experts_per_tok must not exceed num_local_experts, got "
                f"{self.num_experts_per_tok} and {self.num_local_experts}"
            )
        rotary_dim = self.rope.get_rotary_dim(self.head_dim)
        if self.rope.partial_rotary_factor > 1 or rotary_dim % 2:
            raise MoejaxError(
                "config: head_dim * partial_rotary_factor must be even and at most head_dim, got "
                f"head_dim={self.head_dim} and "
                f"partial_rotary_factor={self.rope.partial_rotary_factor}"
            )

    @classmethod
    def tiny(cls, **changes: Any) -> Self:
        """Returns the config of a two-layer model that is small enough for tests.

        Args:
            **changes: Values that replace the defaults, named as in `config.json`.

        Returns:
            A config of this family.

        Raises:
            MoejaxError: If a name is unknown or a value is invalid.
        """
        accepted_keys = [field.name for field in dataclasses.fields(cls) if field.name != "rope"]
        accepted_keys += ["rope_theta", "rope_scaling", "rope_parameters"]
        accepted_keys += cls.stored_keys.values()
        validate_names("config key", changes, accepted_keys)
        null_keys = {key: None for key, value in changes.items() if value is None}
        changes = apply_key_aliases(changes, cls.stored_keys, cls.key_aliases) | null_keys
        top_k = min(_TINY_TOP_K, changes.get("num_local_experts") or _TINY_TOP_K)
        return cls.from_dict(
            {**_TINY_SIZES, "num_experts_per_tok": top_k, **cls.tiny_overrides, **changes}
        )

    @classmethod
    def from_dict(cls, hf_config: Mapping[str, Any]) -> Self:
        """Parses the contents of a `config.json`.

        Args:
            hf_config: The decoded JSON object.

        Returns:
            A config of this family.

        Raises:
            MoejaxError: If a required key is missing, a value is invalid, or a key selects a
                variant of the model that moejax does not implement.
        """
        has_null_window = "sliding_window" in hf_config and hf_config["sliding_window"] is None
        values = apply_key_aliases(hf_config, cls.stored_keys, cls.key_aliases)
        missing_keys = [
            cls.stored_keys.get(name, name) for name in cls.required_fields if name not in values
        ]
        if missing_keys:
            raise MoejaxError(f"config.json is missing the required keys {', '.join(missing_keys)}")
        validate_supported_values(_COMMON_SUPPORTED_VALUES | dict(cls.supported_values), values)
        validate_quantization(values)
        cls._validate_sliding_layers(values.get("layer_types"), has_null_window)
        for name in values.keys() & cls.sub_configs.keys():
            values[name] = parse_sub_config(name, cls.sub_configs[name], values[name])

        # These two are derived from other keys, unless the family's class has a default.
        num_heads = values.get("num_attention_heads")
        if "head_dim" not in values and not hasattr(cls, "head_dim"):
            hidden_size = validate_integer("config: hidden_size", values["hidden_size"], minimum=1)
            num_heads = validate_integer("config: num_attention_heads", num_heads, minimum=1)
            values["head_dim"] = hidden_size // num_heads
        if not hasattr(cls, "num_key_value_heads"):
            values.setdefault("num_key_value_heads", num_heads)

        values["rope"] = read_rope(values, default=cls.rope)
        return cls(**select_init_fields(cls, values))

    def to_dict(self) -> dict[str, Any]:
        """Converts the config to the contents of a `config.json`.

        Returns:
            A JSON-serializable object that both transformers and `from_dict` read.
        """
        hf_config: dict[str, Any] = {
            "model_type": self.model_type,
            "architectures": [self.architecture],
        }
        for name, value in dataclasses.asdict(self).items():
            if value is not None and name != "rope":
                hf_config[self.stored_keys.get(name, name)] = value
        return hf_config | write_rope(self.rope, default=type(self).rope)

    def truncate_layers(self, num_layers: int | None) -> Self:
        """Returns the config of the model's first layers.

        Args:
            num_layers: The number of layers to keep, or None for all.

        Returns:
            A config with `num_layers` layers.

        Raises:
            MoejaxError: If `num_layers` is not an integer from 1 to `num_hidden_layers`.
        """
        if num_layers is None:
            return self
        num_layers = validate_integer(
            "layers", num_layers, minimum=1, maximum=self.num_hidden_layers
        )
        truncated_fields = {
            name: getattr(self, name)[:num_layers]
            for name in self.per_layer_fields
            if getattr(self, name)
        }
        return dataclasses.replace(self, num_hidden_layers=num_layers, **truncated_fields)

    def validate_tokens(self, tokens: Any, *, ndim: int, allow_any_length: bool = False) -> Any:
        """Checks that the model accepts `tokens`.

        Args:
            tokens: Token ids, as an array or nested lists. The values of a tracer are not checked.
            ndim: The expected number of axes: 1 for a sequence, or 2 for a batch.
            allow_any_length: Whether a sequence may exceed the context length.

        Returns:
            `tokens` as an int32 array.

        Raises:
            MoejaxError: If `tokens` is empty or too long, has another shape or dtype, or contains
                an id outside the vocabulary.
        """
        expected_shape = "[batch, seq_len]" if ndim == 2 else "[seq_len]"
        expectation = f"expected integer token ids of shape {expected_shape}"
        if not isinstance(tokens, jax.core.Tracer):
            try:
                tokens = np.asarray(tokens)
            except ValueError:
                raise MoejaxError(f"{expectation}, got rows of unequal length") from None
        if tokens.size == 0:
            raise MoejaxError("the prompt is empty")
        if tokens.ndim != ndim or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise MoejaxError(f"{expectation}, got {tokens.dtype}{list(tokens.shape)}")
        if tokens.shape[-1] > self.max_position_embeddings and not allow_any_length:
            raise MoejaxError(
                f"the prompt has {tokens.shape[-1]} tokens, which exceeds the model's context "
                f"length of {self.max_position_embeddings}"
            )
        if isinstance(tokens, np.ndarray):
            invalid_ids = tokens[(tokens < 0) | (tokens >= self.vocab_size)]
            if invalid_ids.size:
                raise MoejaxError(
                    f"token id {invalid_ids[0]} is out of range (0 to {self.vocab_size - 1})"
                )
        return tokens.astype(np.int32)

    @property
    def axis_sizes(self) -> dict[str, int]:
        """For each logical sharding axis, a common divisor of all dimensions with that axis."""
        if self.num_local_experts:
            mlp_sizes = {
                "experts": self.num_local_experts,
                "intermediate": self.expert_intermediate_size,
            }
        else:
            mlp_sizes = {"mlp": self.intermediate_size}
        return mlp_sizes | {
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads,
            "vocabulary": self.vocab_size,
        }

    @property
    def expert_intermediate_size(self) -> int:
        """The inner size of each routed expert."""
        return self.intermediate_size

    @property
    def num_logits(self) -> int:
        """The number of logits for each token, which is below `vocab_size` if that is padded."""
        return self.vocab_size

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids of the tokens that end generation: `eos_token_id`, and any of the family's."""
        return frozenset(self.eos_token_id)

    # The loader calls the methods below, and a family overrides those that it needs.

    @classmethod
    def convert_publisher_config(cls, original_config: Mapping[str, Any]) -> dict[str, Any] | None:
        """Translates a config from the publisher's own format.

        Args:
            original_config: The contents of a `config.json` that has no `model_type`.

        Returns:
            The config with transformers' keys, or None if it is not this family's.
        """
        return None

    @classmethod
    def standardize_keys(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """Rewrites the keys that transformers and moejax would interpret differently.

        Args:
            hf_config: The contents of `config.json`.

        Returns:
            A config from which transformers builds the same model as moejax.
        """
        return standardize_rope(hf_config, cls.rope)

    @classmethod
    def apply_gguf_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """Fills in llama.cpp's values for the keys that a GGUF file leaves unset.

        Args:
            hf_config: The values that the GGUF file sets, by field name.

        Returns:
            The completed config.
        """
        return dict(hf_config)

    @classmethod
    def apply_processor_keys(
        cls, hf_config: Mapping[str, Any], processor_config: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Adds preprocessing keys to a config. A family with `has_processor` implements this.

        Args:
            hf_config: The contents of `config.json`.
            processor_config: The merged contents of the checkpoint's processor configs.

        Returns:
            `hf_config` with the processor's keys that the family applies.

        Raises:
            MoejaxError: If a processor key has an unsupported value.
        """
        raise NotImplementedError

    def adapt_config_to_checkpoint(self, tensor_names: Collection[str]) -> Self:
        """Adjusts the config to the optional tensors that a checkpoint stores.

        Args:
            tensor_names: The names of the checkpoint's tensors.

        Returns:
            The adjusted config. A stored LM head is used even if the config calls it tied.
        """
        if self.tie_word_embeddings and any("lm_head" in name for name in tensor_names):
            return dataclasses.replace(self, tie_word_embeddings=False)
        return self

    def is_ignored_tensor(self, tensor_name: str) -> bool:
        """Checks whether the loader skips a stored tensor.

        Args:
            tensor_name: The tensor's name in the checkpoint.

        Returns:
            True if the tensor is known to be no part of the model.
        """
        return False

    def get_chat_template(self, *, tokenizer_has_template: bool) -> str | None:
        """Selects the family's built-in chat template.

        Args:
            tokenizer_has_template: Whether the checkpoint's tokenizer has a chat template.

        Returns:
            The Jinja source of the template, or None if only the tokenizer's is used.
        """
        return None

    @classmethod
    def _validate_sliding_layers(cls, layer_types: Any, has_null_window: bool) -> None:
        """Rejects sliding layers in a family that has none, or with `sliding_window` null."""
        is_all_full = isinstance(layer_types, list | tuple) and all(
            layer_type == FULL_ATTENTION for layer_type in layer_types
        )
        accepted_types = cls.per_layer_fields.get("layer_types", ())
        if not accepted_types and layer_types is not None and not is_all_full:
            raise MoejaxError(
                f"config: layer_types={layer_types!r:.80} is not supported for {cls.model_type}; "
                f"accepted: {FULL_ATTENTION!r} for every layer"
            )
        if SLIDING_ATTENTION in accepted_types and has_null_window and not is_all_full:
            raise MoejaxError(
                "config: sliding_window is null, and the model has sliding layers; set it to a "
                f"positive integer, or set layer_types to {FULL_ATTENTION!r} for every layer"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseConfig(Config):
    """The base class of configs for families with no experts.

    Attributes:
        num_local_experts: Always 0.
        num_experts_per_tok: Always 0.
    """

    required_fields: ClassVar[tuple[str, ...]] = DENSE_SIZE_FIELDS

    num_local_experts: NonNegativeInt = dataclasses.field(default=0, init=False)
    num_experts_per_tok: NonNegativeInt = dataclasses.field(default=0, init=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key not in _EXPERT_FIELDS}
