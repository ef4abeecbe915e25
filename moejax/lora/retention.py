"""Measures how much of an adapter's update is retained when merged weights are rounded.

An update is usually smaller than one step of the grid that the weights are rounded to. If the
base weights lie on that grid, rounding restores them: the error is small, and the update is lost.
"""

import collections
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping

import numpy as np

from moejax.checkpoint.quantized import dequantize
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.errors import MoejaxError
from moejax.lora import samples
from moejax.quant.scheme import MXFP4, Scheme
from moejax.utils.math import round_up
lazy from moejax.quant.quantize import quantize_weights  # numba is slow to import

StorageType = Scheme | np.dtype

MIN_RETAINED_FRACTION = 0.9
# Without the adapter the fraction is an estimate, which also varies with the weights' distribution.
_MIN_ESTIMATED_FRACTION = 0.85
_MAX_MEASURED_VALUES = 1 << 20  # of each weight
_ESTIMATE_BLOCK_SIZE = 256
_MAX_STANDARD_ERRORS = 4
_BOUNDARY_WIDTH = 0.1  # in steps, on each side of a rounding boundary


class Retention:
    """The projection of the stored change onto the update, relative to the update.

    It is summed by group, so that a large update of attention cannot hide a lost one of experts.
    """

    def __init__(self) -> None:
        self._sums: dict[tuple[str, StorageType], np.ndarray] = collections.defaultdict(
            lambda: np.zeros(2)
        )

    def add_retention_sums(self, path: str, storage_type: StorageType, sums: np.ndarray) -> None:
        """Adds the sums of `change * update` and of `update ** 2` for the weight at `path`."""
        self._sums[_get_module_group(path), storage_type] += sums

    def get_retained_fraction(self) -> float:
        """Returns the retained fraction of the whole update. A zero update is fully retained."""
        projection, squared_norm = sum(self._sums.values(), np.zeros(2))
        return float(projection / squared_norm) if squared_norm else 1.0

    def find_lossy_groups(self) -> dict[tuple[str, StorageType], float]:
        """Returns the retained fraction of each group that is below `MIN_RETAINED_FRACTION`."""
        return {
            (group, storage_type): float(projection / squared_norm)
            for (group, storage_type), (projection, squared_norm) in self._sums.items()
            if projection < MIN_RETAINED_FRACTION * squared_norm
            and str(storage_type) != "float32"  # the adapter itself is applied in float32
        }


def select_storage_types[T: StorageType](
    defaults: Mapping[str, T],
    measure: Callable[[str, T | np.dtype], np.ndarray],
    requested_paths: Collection[str] = (),
) -> tuple[dict[str, T | np.dtype], Retention]:
    """Returns a storage type for each merged weight that retains the update, and how much it does.

    Args:
        defaults: The storage type of each weight, by path. Float32 replaces one that is too coarse.
        measure: Returns the retention sums, given a path and a storage type.
        requested_paths: Weights whose type the user chose. A loss in those is an error.
    """
    storage_types: dict[str, T | np.dtype] = dict(defaults)
    sums = {path: measure(path, storage_type) for path, storage_type in defaults.items()}

    def sum_group_retention() -> Retention:
        retention = Retention()
        for path, storage_type in storage_types.items():
            retention.add_retention_sums(path, storage_type, sums[path])
        return retention

    losses = sum_group_retention().find_lossy_groups()
    for path, storage_type in defaults.items():
        group = _get_module_group(path)
        if (group, storage_type) not in losses:
            continue
        if path in requested_paths:
            raise MoejaxError(
                f"merging and rounding to {storage_type} would retain "
                f"{max(losses[group, storage_type], 0):.0%} of the adapter's update to {group}, "
                f"and at least {MIN_RETAINED_FRACTION:.0%} is required. Merge without --quantize "
                "and --dtype, use more bits, or convert the base model alone and load it with "
                "--adapter"
            )
        storage_types[path] = np.dtype(np.float32)
        sums[path] = measure(path, np.dtype(np.float32))
    return storage_types, sum_group_retention()


def measure_retained_update(
    path: str, weight: LazyTensor, a: np.ndarray, b: np.ndarray, storage_type: StorageType
) -> np.ndarray:
    """Returns the retention sums of one weight, if `weight + a @ b` is stored as `storage_type`.

    A large weight is measured on `_MAX_MEASURED_VALUES` of its values, in experts that are updated.
    """
    *stack, input_count, output_count = weight.shape
    output_count = min(output_count, max(_MAX_MEASURED_VALUES // input_count, 1))
    matrix_count = max(_MAX_MEASURED_VALUES // (input_count * output_count), 1)
    indices = [index for index in np.ndindex(*stack) if b[index].any()]
    indices.sort(key=lambda index: samples.hash_path(f"{path}{index}"))
    sums = np.zeros(2)
    for index in indices[:matrix_count]:
        stack_slices = [slice(start, start + 1) for start in index]
        slices = (*stack_slices, slice(0, input_count), slice(0, output_count))
        base = weight.read_slice(slices).astype(np.float32).reshape(input_count, output_count)
        update = a[index] @ b[index][:, :output_count]
        change = _compute_rounded_update(base, update, storage_type)
        sums += np.sum(change * update, dtype=np.float64), np.sum(update**2, dtype=np.float64)
    return sums


def check_merged_weights(
    weights: Mapping[str, Weight], storage_types: Mapping[str, StorageType]
) -> None:
    """Rejects `storage_types` that would erase an update that was merged into `weights` earlier.

    The adapter is not available, so this estimates the retained fraction: it equals the density of
    values at the rounding boundaries, relative to that of weights that lie on no grid.
    """
    unquantized = {
        path: weights[path] for path in storage_types if isinstance(weights[path], LazyTensor)
    }

    def count_values(path: str) -> np.ndarray:
        block = samples.read_block(path, weights[path], *_get_estimate_shape(storage_types[path]))
        return _count_boundary_values(np.nan_to_num(block), storage_types[path])

    counts = samples.map_paths_in_threads(count_values, samples.select_within_budget(unquantized))
    totals: dict[tuple[str, StorageType], np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for path in sorted(counts):
        totals[re.sub(r"/\d+/", "/*/", path), storage_types[path]] += counts[path]
    for (pattern, storage_type), (boundary_count, value_count) in totals.items():
        expected_count = value_count * _get_generic_boundary_fraction(storage_type)
        if not expected_count:
            continue
        fraction = boundary_count / expected_count
        if fraction < _MIN_ESTIMATED_FRACTION - _MAX_STANDARD_ERRORS / math.sqrt(expected_count):
            raise MoejaxError(
                f"this checkpoint has a merged adapter, and rounding {pattern} to {storage_type} "
                f"would retain an estimated {fraction:.0%} of its update. Leave these weights as "
                "they are, use more bits, or apply the adapter unmerged to the base model with "
                "--adapter. To round them anyway, remove merged_adapters from config.json"
            )


def _get_module_group(path: str) -> str:
    """Returns the module that holds the projection at `path`, such as `mlp/experts`."""
    return "/".join(path.split("/")[3:-2])


def _round_values(values: np.ndarray, storage_type: StorageType) -> np.ndarray:
    """Returns the float32 `[in, out]` matrix `values` as `storage_type` would store it."""
    if isinstance(storage_type, Scheme):
        return np.asarray(dequantize(quantize_weights(values, storage_type)[0], np.float32))
    return values.astype(storage_type).astype(np.float32)


def _compute_rounded_update(
    base: np.ndarray, update: np.ndarray, storage_type: StorageType
) -> np.ndarray:
    """Returns how much of `update` each value of `base` gains when their sum is rounded."""
    merged = base + update
    rounded = _round_values(merged, storage_type)
    change = rounded - base
    if storage_type != MXFP4:
        return change
    # If a group's maximum is a power of two, any decrease halves the scale and clips that value by
    # a quarter. That error has the update's sign, and must not count as many times the update.
    is_clipped = np.abs(merged - rounded) > _get_grid_spacing(merged, storage_type) / 2
    return np.where(is_clipped, np.clip(change, -np.abs(update), np.abs(update)), change)


def _get_estimate_shape(storage_type: StorageType) -> tuple[int, int]:
    """Returns the shape of the block that is examined, which has whole groups of inputs."""
    group = storage_type.group if isinstance(storage_type, Scheme) else 1
    return round_up(_ESTIMATE_BLOCK_SIZE, group), _ESTIMATE_BLOCK_SIZE


@functools.cache
def _get_generic_boundary_fraction(storage_type: StorageType) -> float:
    """Returns the fraction of Gaussian weights that lie near a rounding boundary.

    It depends on the scheme, because a quantizer fits its grid to a small group.
    """
    values = np.random.default_rng(0).standard_normal(_get_estimate_shape(storage_type), np.float32)
    boundary_count, value_count = _count_boundary_values(values, storage_type)
    return boundary_count / max(value_count, 1)


def _count_boundary_values(values: np.ndarray, storage_type: StorageType) -> np.ndarray:
    """Counts the `values` that are near a rounding boundary, and all that are not clipped."""
    errors = np.abs(values - _round_values(values, storage_type))
    # Weights that are exactly on either grid were not updated.
    if not errors.any() or not quantize_weights(values, MXFP4)[1][0]:
        return np.zeros(2)
    steps = _get_grid_spacing(values, storage_type)
    in_range = errors <= steps / 2
    near_boundary = in_range & (errors > (0.5 - _BOUNDARY_WIDTH) * steps)
    return np.array([near_boundary.sum(), in_range.sum()])


def _get_grid_spacing(values: np.ndarray, storage_type: StorageType) -> np.ndarray:
    """Returns the grid step at each of `values`. `storage_type` is a scheme, or bfloat16."""
    if not isinstance(storage_type, Scheme):
        return samples.get_bfloat16_spacing(values)
    quantized, _ = quantize_weights(values, storage_type)
    scales = np.repeat(quantized.scales.astype(np.float64), storage_type.group, axis=0)
    scales = scales[: len(values)]
    if storage_type != MXFP4:
        return np.abs(scales)
    scales = 2.0 ** (scales - 127)
    magnitudes = np.abs(values) / scales
    return scales * np.select([magnitudes < 2, magnitudes < 4], [0.5, 1.0], 2.0)
