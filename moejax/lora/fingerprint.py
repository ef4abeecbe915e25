"""Identifies the base model of an adapter."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from moejax.checkpoint.metadata import compute_checksum
from moejax.checkpoint.weight_map import format_tensor_names
from moejax.lora.inject import get_lora_params
from moejax.lora.merge import get_merge_count
from moejax.lora.samples import Sample
from moejax.lora.source_samples import get_model_source_samples
from moejax.models.base import LanguageModel
from moejax.utils.pytree import get_variables

# The version 1 fingerprint covers the first two of these that a model has.
_FINGERPRINT_PARAMS = (
    "model/norm/kernel",
    "model/layers/0/post_attention_layernorm/kernel",
    "model/layers/0/input_layernorm/kernel",
)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """A sample of each weight of a base model, and the number of adapters merged into it."""

    samples: Mapping[str, Sample]
    merge_count: int

    @classmethod
    def from_model(cls, model: LanguageModel) -> Fingerprint:
        """Samples `model` without its adapter. Every process of its mesh must call this."""
        factors = get_lora_params(model)
        base_samples = {
            path: sample
            for path, sample in get_model_source_samples(model).items()
            if path not in factors
        }
        return cls(base_samples, get_merge_count(_get_hf_config(model)))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Fingerprint:
        parsed = {path: Sample.from_dict(sample) for path, sample in fields["samples"].items()}
        return cls(parsed, int(fields["merged_adapters"]))

    def to_dict(self) -> dict[str, Any]:
        encoded = {path: sample.to_dict() for path, sample in self.samples.items()}
        return {"merged_adapters": self.merge_count, "samples": encoded}

    def find_difference(self, other: Fingerprint) -> str | None:
        """Returns how `other` differs in the weights that both have, or None."""
        if other.merge_count != self.merge_count:
            return f"merged_adapters is {other.merge_count}, expected {self.merge_count}"
        differing_paths = [
            path
            for path in self.samples.keys() & other.samples.keys()
            if not self.samples[path].matches_sample(other.samples[path])
        ]
        return format_tensor_names("different", differing_paths) if differing_paths else None


def hash_version_1_model(model: LanguageModel) -> str:
    """Returns the fingerprint that version 1 adapters and training runs record, for `model`."""
    variables = get_variables(model)
    return hash_version_1_weights(variables, lambda variable: variable[...], _get_hf_config(model))


def hash_version_1_weights(
    weights: Mapping[str, Any], read_values: Callable[[Any], Any], hf_config: Mapping[str, Any]
) -> str:
    """Hashes two norms, whose values `read_values` extracts from `weights`, and the merge count."""
    norms = [read_values(weights[path]) for path in _FINGERPRINT_PARAMS if path in weights][:2]
    checksum = compute_checksum(np.hstack([np.asarray(norm, jnp.bfloat16) for norm in norms]))
    merge_count = get_merge_count(hf_config)
    return f"{checksum}+{merge_count}" if merge_count else checksum


def _get_hf_config(model: LanguageModel) -> Mapping[str, Any]:
    return model.checkpoint_metadata.hf_config if model.checkpoint_metadata else {}
