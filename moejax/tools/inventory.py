"""Lists the tensors of a checkpoint of any family from its headers, and compares two of them."""

import collections
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from moejax.checkpoint.formats.safetensors import DTYPE_NAMES
from moejax.checkpoint.reader import CheckpointReader
from moejax.checkpoint.tensor import Weight
from moejax.errors import MoejaxError
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.shards import iter_slabs
from moejax.quant.tensor import QuantizedTensor
from moejax.tools.convert import dequantize_weight

_LARGEST_TENSOR_COUNT = 20
_MAX_METADATA_LIST_LENGTH = 16  # a longer list in a GGUF's metadata is abbreviated
_COMPARISON_CHUNK_SIZE = 1 << 22  # in values; it bounds the float64 temporaries
# A component of a tensor's name that is a number, such as a layer index.
_NUMBER_PATTERN = re.compile(r"(?<![^./])\d+(?![^./])")


def get_dtype_name(weight: Weight) -> str:
    """Returns the name of the quantization scheme, or safetensors' name for the dtype."""
    if isinstance(weight, QuantizedTensor):
        return str(weight.scheme)
    return DTYPE_NAMES.get(weight.dtype, weight.dtype.name)


def build_inventory(reader: CheckpointReader) -> dict[str, Any]:
    """Describes the tensors as they are stored, for `moejax inspect --json`.

    A GGUF's tensors are in file order, and its shapes have the innermost axis first.
    """
    header = reader.header
    entries: dict[str, dict[str, Any]] = {}
    parameters_by_dtype: collections.Counter = collections.Counter()
    for name, tensor in sorted(reader.tensors.items()):
        entry: dict[str, Any] = {
            "name": name,
            "dtype": get_dtype_name(tensor),
            "shape": list(tensor.shape),
            "parameters": math.prod(tensor.shape),
        }
        if header:
            entry.update(header.tensors[name])
        entries[name] = entry
        parameters_by_dtype[entry["dtype"]] += entry["parameters"]
    entries_by_size = sorted(entries.values(), key=lambda entry: -entry["parameters"])
    report = {
        "format": reader.format,
        "folder": str(reader.directory),
        "tensor_count": len(entries),
        "parameter_count": parameters_by_dtype.total(),
        "parameters_by_dtype": dict(sorted(parameters_by_dtype.items())),
        "size_bytes": sum(map(reader.get_stored_bytes, entries)),
        "tensors": list(entries.values()),
        "largest_tensors": entries_by_size[:_LARGEST_TENSOR_COUNT],
    }
    if header:
        report["tensors"] = [entries[name] for name in header.tensors if name in entries]
        report["version"] = header.version
        report["num_params"] = parameters_by_dtype.total()  # the name in other tools' GGUF dumps
        report["metadata"] = {
            key: _abbreviate_header_metadata(value)
            for key, value in sorted(header.metadata.items())
        }
    return report


def group_tensors_by_pattern(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any, list[str]]]:
    """Groups the tensors that have equal attributes and whose names differ only in numbers.

    Yields:
        A pattern such as `layers.{0-23}.bias`, the common attributes, and the names.
    """
    groups = collections.defaultdict(list)
    for name, value in attributes.items():
        groups[tuple(_NUMBER_PATTERN.split(name)), repr(value)].append(name)
    for (text_parts, _), names in sorted(groups.items()):
        numbers_by_name = [map(int, _NUMBER_PATTERN.findall(name)) for name in names]
        columns = zip(*numbers_by_name, strict=True)
        number_parts = [_format_number_set(sorted(set(column))) for column in columns]
        pairs = zip(text_parts, [*number_parts, ""], strict=True)
        yield "".join(text + numbers for text, numbers in pairs), attributes[names[0]], names


def compare_checkpoints(
    source: ModelCheckpoint, other: ModelCheckpoint, *, compare_values: bool
) -> dict[str, Any]:
    """Lists the differences between two checkpoints, for `moejax inspect --against --json`.

    Checkpoints of a supported family are compared by parameter path, so their formats may differ.
    """
    if compare_values:
        source.download_weights()
        other.download_weights()
    try:
        source_weights = source.param_weights
        other_weights = other.param_weights
    except MoejaxError:  # a mismatch with the config then appears among the differences
        source_weights = source.reader.weights
        other_weights = other.reader.weights
    shape_differences = {}
    dtype_differences = {}
    value_differences = {}
    for name, source_weight in source_weights.items():
        other_weight = other_weights.get(name)
        if other_weight is None:
            continue
        if get_dtype_name(source_weight) != get_dtype_name(other_weight):
            dtype_differences[name] = [get_dtype_name(source_weight), get_dtype_name(other_weight)]
        if source_weight.shape != other_weight.shape:
            shape_differences[name] = [list(source_weight.shape), list(other_weight.shape)]
        elif compare_values:
            difference = _compare_values(source_weight, other_weight)
            if difference["count"]:
                value_differences[name] = difference
    report: dict[str, Any] = {
        "only_in_source": sorted(source_weights.keys() - other_weights.keys()),
        "only_in_other": sorted(other_weights.keys() - source_weights.keys()),
        "shapes": shape_differences,
        "dtypes": dtype_differences,
    }
    if compare_values:
        report["values"] = value_differences
    return report


def _abbreviate_header_metadata(value: Any) -> Any:
    """Returns `value` without long lists, and with non-finite floats as strings for JSON."""
    if isinstance(value, list):
        if len(value) > _MAX_METADATA_LIST_LENGTH:
            return f"... ({len(value)} values)"
        return [_abbreviate_header_metadata(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _format_number_set(numbers: Sequence[int]) -> str:
    """Formats sorted numbers as `3`, `{0-23}`, `{0,2,...,22}` or `{0-3,7}`."""
    if len(numbers) == 1:
        return str(numbers[0])
    strides = set(np.diff(numbers).tolist())
    if len(numbers) > 3 and len(strides) == 1 and strides != {1}:
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(ranges) + "}"


def _compare_values(first: Weight, second: Weight) -> dict[str, Any]:
    """Returns how many values differ, and the largest difference or None if it is not finite."""
    count = 0
    max_difference = 0.0
    for x, y in _iter_value_chunks(first, second):
        if x.dtype == y.dtype and np.array_equal(x.view(np.uint8), y.view(np.uint8)):
            continue
        x = _upcast_floats(x)
        y = _upcast_floats(y)
        is_different = (x != y) & ~(np.isnan(x) & np.isnan(y))
        count += int(is_different.sum())
        # The float factor keeps a difference of integers from overflowing.
        differences = np.abs(1.0 * x[is_different] - y[is_different])
        max_difference = np.max(differences, initial=max_difference)
    largest = float(max_difference) if np.isfinite(max_difference) else None
    return {"count": count, "largest": largest}


def _iter_value_chunks(first: Weight, second: Weight) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields flat, corresponding chunks of two weights that have the same shape."""
    tensors = [dequantize_weight(first), dequantize_weight(second)]
    indices = iter_slabs(tensors, [tensors[0].full_index]) if first.shape else [()]
    for index in indices:
        first_values, second_values = (tensor.read_slice(index).reshape(-1) for tensor in tensors)
        for start in range(0, len(first_values), _COMPARISON_CHUNK_SIZE):
            chunk = slice(start, start + _COMPARISON_CHUNK_SIZE)
            yield first_values[chunk], second_values[chunk]


def _upcast_floats(array: np.ndarray) -> np.ndarray:
    """Converts `array` to float64, unless it holds integers or complex numbers."""
    return array if array.dtype.kind in "iuc" else array.astype(np.float64)
