"""A stored LoRA adapter: its factors, and moejax's record of its base model."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax.checkpoint.formats import safetensors
from moejax.checkpoint.metadata import compute_checksum
from moejax.checkpoint.quantized import make_dequantized_tensor
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.checkpoint.weight_map import FLOAT_DTYPES, format_tensor_names
from moejax.errors import MoejaxError
from moejax.files.io import read_json
from moejax.files.paths import Source, StoragePath
from moejax.layers.lora import merge_weight
from moejax.lora import peft, peft_config, retention
from moejax.lora.fingerprint import Fingerprint
from moejax.lora.inject import LoraTarget, attach_abstract_factors, list_lora_targets
from moejax.models.base import LanguageModel
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, Shape
from moejax.utils.pytree import get_param_shapes

RECORD_FILE = "moejax_adapter.json"
RECORD_VERSION = 2
ADAPTER_FILES = (peft.CONFIG_FILE, peft.WEIGHTS_FILE, RECORD_FILE)
_MIN_PEFT_VERSION = (0, 19, 1)

_jitted_merge_weight = jax.jit(merge_weight, static_argnums=(3, 4))


def build_adapter_record(model: LanguageModel, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns the content of `RECORD_FILE` for the adapter of `model`, stored as `tensors`.

    It reads the base weights from their devices, so every process of the mesh must call it.
    """
    metadata = model.checkpoint_metadata
    return {
        "version": RECORD_VERSION,
        "base": metadata.source if metadata else None,
        "checksums": {name: compute_checksum(array) for name, array in tensors.items()},
        "base_fingerprint": Fingerprint.from_model(model).to_dict(),
    }


@dataclasses.dataclass(frozen=True)
class AdapterRecord:
    """The parsed `RECORD_FILE` of an adapter."""

    directory: StoragePath
    base_name: str
    checksums: Mapping[str, str]
    fingerprint: Fingerprint | str  # version 1 has a hash of two norms

    @classmethod
    def from_directory(cls, directory: StoragePath) -> AdapterRecord | None:
        """Returns None if `directory` has no record, as when another tool wrote the adapter."""
        path = directory / RECORD_FILE
        fields = read_json(path, optional=True)
        if not fields:
            return None
        version = fields.get("version")
        if version not in (1, RECORD_VERSION):
            raise MoejaxError(
                f"{path} is of version {version!r}, and this moejax reads versions 1 to "
                f"{RECORD_VERSION}: upgrade it"
            )
        if not isinstance(fields.get("checksums"), dict):
            raise MoejaxError(f"{path} has no checksums")
        try:
            stored = fields["base_fingerprint"]
            fingerprint = str(stored) if version == 1 else Fingerprint.from_dict(stored)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise MoejaxError(f"{path} has an invalid base_fingerprint: {error!r}") from error
        base_name = fields.get("base") or "an unnamed model"
        return cls(directory, base_name, fields["checksums"], fingerprint)

    def check_model(self, model: LanguageModel, source: Source) -> None:
        """Compares every weight of `model`, which was loaded from `source`, with no more reads."""
        if isinstance(self.fingerprint, Fingerprint):
            difference = self.fingerprint.find_difference(Fingerprint.from_model(model))
            self.raise_base_mismatch(difference, source)

    def raise_base_mismatch(self, difference: str | None, source: Source) -> None:
        """Raises `MoejaxError` if the model at `source` has a `difference` from the base model."""
        if difference is not None:
            raise MoejaxError(
                f"{self.directory} was trained on {self.base_name}, and {source} has other "
                f"weights: {difference}. To use it anyway, delete {RECORD_FILE}"
            )


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in host memory.

    Attributes:
        targets: The projections that it changes.
        rank: The rank of its factors.
        alpha: The update is scaled by `alpha / rank`.
        factors: The float32 factors, by parameter path.
        record: Identifies the base model, or None if another tool wrote the adapter.
    """

    targets: list[LoraTarget]
    rank: int
    alpha: float
    factors: dict[str, np.ndarray]
    record: AdapterRecord | None

    @classmethod
    def from_directory(
        cls,
        directory: StoragePath,
        adapter_config: Mapping[str, Any],
        record: AdapterRecord | None,
        model: LanguageModel,
    ) -> Adapter:
        """Reads the factors, and checks their shapes against `model` and their checksums."""
        rank, alpha = peft_config.get_rank_and_alpha(adapter_config)
        header = safetensors.read_header(directory / peft.WEIGHTS_FILE)
        tensors = {tensor.name: tensor for tensor in header}
        targets = _find_stored_targets(model, tensors.keys(), adapter_config, directory)
        _check_peft_version(model, targets, adapter_config, directory)
        targets = _select_configured_targets(model, targets, adapter_config, directory)

        def read_factor(name: str, expected_shape: Shape) -> np.ndarray:
            tensor = tensors[name]
            if tensor.shape != expected_shape or tensor.dtype.name not in FLOAT_DTYPES:
                raise MoejaxError(
                    f"the adapter does not fit: {name} is {tensor.dtype}{list(tensor.shape)}, "
                    f"expected floats of shape {list(expected_shape)}"
                )
            array = tensor.read()
            if record and record.checksums.get(name) != compute_checksum(array):
                raise MoejaxError(f"{name} of {directory} is corrupt: its checksum differs")
            return array.astype(np.float32, copy=False)

        param_shapes = get_param_shapes(model)
        factors: dict[str, np.ndarray] = {}
        for target in targets:
            kernel_shapes = [param_shapes[f"{path}/kernel"] for path in target.paths]
            a_name, b_name = peft.get_tensor_names(model, target, targets)
            a_shape, b_shape = peft.get_stored_shapes(kernel_shapes, rank)
            a = read_factor(a_name, a_shape)
            b = read_factor(b_name, b_shape)
            factors |= peft.from_peft_layout(model, target, a, b, kernel_shapes[0][:-2])
        return cls(targets, rank, alpha, factors, record)

    def attach_to_model(self, model: LanguageModel) -> None:
        """Adds abstract factors, which `tensors` can fill, to the layers that `model` has."""
        num_layers = len(model.model.layers)
        targets = [target for target in self.targets if target.layer_index < num_layers]
        attach_abstract_factors(model, targets, self.rank, self.alpha)

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The factors as weights that can be restored, by path."""
        return {path: LazyTensor.from_array(path, array) for path, array in self.factors.items()}

    @property
    def kernel_factors(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The factors A and B of each kernel that the adapter changes, by path."""
        return {
            f"{path}/kernel": (
                self.factors[f"{target.paths[0]}/lora/a"],
                self.factors[f"{path}/lora/b"],
            )
            for target in self.targets
            for path in target.paths
        }

    def merge_weights(
        self, weights: Mapping[str, Weight], schemes: Mapping[str, Scheme], dtype: str | None
    ) -> tuple[dict[str, LazyTensor], float]:
        """Merges the adapter into stored weights. The values are computed as they are read.

        Args:
            weights: The base weights, by path.
            schemes: The scheme of each weight that the caller will quantize, by path.
            dtype: The dtype that the caller will cast the other weights to, or None.

        Returns:
            The merged weights by path, and the fraction of the update that they will retain.

        Raises:
            MoejaxError: If `schemes` or `dtype` would lose the update.
        """
        factors = self.kernel_factors
        scale = self.alpha / self.rank
        base_weights = {path: _dequantize_weight(weights[path]) for path in factors}

        def get_default_type(path: str) -> retention.StorageType:
            weight = weights[path]
            stored_dtype = jnp.bfloat16 if isinstance(weight, QuantizedTensor) else weight.dtype
            return schemes.get(path) or jnp.dtype(dtype or stored_dtype)

        def measure_weight_retention(path: str, storage_type: retention.StorageType) -> np.ndarray:
            a, b = factors[path]
            return retention.measure_retained_update(
                path, base_weights[path], scale * a, b, storage_type
            )

        defaults = {path: get_default_type(path) for path in factors}
        requested_paths: Collection[str] = factors if dtype else schemes
        storage_types, retained = retention.select_storage_types(
            defaults, measure_weight_retention, requested_paths
        )
        merged = {}
        for path, storage_type in storage_types.items():
            # A weight that will be quantized is rounded only by its quantizer.
            merge_dtype = np.dtype(np.float32) if isinstance(storage_type, Scheme) else storage_type
            merged[path] = _build_merged_tensor(
                base_weights[path], *factors[path], scale, merge_dtype
            )
        return merged, retained.get_retained_fraction()


def _dequantize_weight(weight: Weight) -> LazyTensor:
    return (
        make_dequantized_tensor(weight, np.float32)
        if isinstance(weight, QuantizedTensor)
        else weight
    )


def _build_merged_tensor(
    weight: LazyTensor, a: np.ndarray, b: np.ndarray, scale: float, dtype: np.dtype
) -> LazyTensor:
    """Returns `weight + scale * a @ b` as a tensor that is computed one chunk at a time."""

    def compute_chunk(index: Index) -> np.ndarray:
        a_chunk = a[index[:-1]]
        b_chunk = b[(*index[:-2], slice(None), index[-1])]
        values = weight.read_slice(index)
        output = values if values.dtype == dtype else np.empty(values.shape, dtype)
        for expert in np.ndindex(values.shape[:-2]):  # a chunk may contain every expert
            output[expert] = _jitted_merge_weight(
                values[expert], a_chunk[expert], b_chunk[expert], scale, dtype
            )
        return output

    return weight.derive_tensor(weight.shape, dtype, compute_chunk, weight.get_chunk_shape)


def _find_stored_targets(
    model: LanguageModel,
    tensor_names: Collection[str],
    adapter_config: Mapping[str, Any],
    directory: StoragePath,
) -> list[LoraTarget]:
    """Returns the targets that have factors in `tensor_names`, and rejects any other tensor."""
    # The two projections of experts have the same tensor names when only one of them is adapted,
    # so the config must distinguish them.
    candidates = {
        target
        for target in list_lora_targets(model)
        if peft.is_linear_module(target)
        or peft_config.selects_parameter(adapter_config, peft.get_target_name(model, target))
    }
    targets = [
        target
        for target in sorted(candidates)
        if all(name in tensor_names for name in peft.get_tensor_names(model, target, candidates))
    ]
    expected_names = {
        name for target in targets for name in peft.get_tensor_names(model, target, targets)
    }
    if unknown_names := set(tensor_names) - expected_names:
        raise MoejaxError(
            f"{directory} does not fit the model: it has "
            f"{format_tensor_names('unknown', unknown_names)}"
        )
    if not targets:
        raise MoejaxError(f"{directory / peft.WEIGHTS_FILE} has no tensors")
    return targets


def _check_peft_version(
    model: LanguageModel,
    targets: Sequence[LoraTarget],
    adapter_config: Mapping[str, Any],
    directory: StoragePath,
) -> None:
    """Rejects expert factors that a PEFT version before 0.19.1 stored with A and B swapped."""
    version_text = str(adapter_config.get("peft_version"))
    version = tuple(map(int, re.findall(r"[0-9]{1,9}", version_text)))
    expert_paths = [target.paths[0] for target in targets if "experts" in target.paths[0]]
    if not expert_paths or not version or version >= _MIN_PEFT_VERSION:
        return
    weight_map = model.weight_maps["transformers"]
    is_transposed = any(
        weight_map.get_stored_spec(f"{path}/kernel", (1, 1, 1)).transposed for path in expert_paths
    )
    # Earlier versions swapped the factors of transposed experts, and 0.19.0 those of all experts.
    if is_transposed or version >= _MIN_PEFT_VERSION[:2]:
        raise MoejaxError(f"{directory} has experts' factors in a layout from before PEFT 0.19.1")


def _select_configured_targets(
    model: LanguageModel,
    targets: Sequence[LoraTarget],
    adapter_config: Mapping[str, Any],
    directory: StoragePath,
) -> list[LoraTarget]:
    """Omits the modules that have stored factors and that PEFT would not adapt."""

    def is_target_selected(target: LoraTarget) -> bool:
        if not peft.is_linear_module(target):
            return True
        name = peft.get_target_name(model, target)
        return peft_config.selects_module(adapter_config, name, target.layer_index)

    selected_targets = list(filter(is_target_selected, targets))
    if not selected_targets:
        raise MoejaxError(
            f"{directory / peft.CONFIG_FILE} selects none of the adapter's tensors: target_modules "
            f"is {adapter_config.get('target_modules')!r:.80}, expected names such as "
            f"{peft.get_target_name(model, targets[0])!r}"
        )
    return selected_targets
