"""The two files that moejax adds to a checkpoint: its quantization metadata and its checksums."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from moejax.checkpoint.quantized import validate_quantized_weight
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.errors import MoejaxError
from moejax.files.io import read_json
from moejax.files.paths import StoragePath
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, Shape, get_relative_index, make_index
from moejax.utils.math import ceil_div

METADATA_FILE = "moejax.json"
CHECKSUMS_FILE = "moejax_checksums.json"
METADATA_FILES = (METADATA_FILE, CHECKSUMS_FILE)
FORMAT_VERSION = 1

_CHECKSUM_ADVICE = f"if it was modified on purpose, delete {CHECKSUMS_FILE}"


def compute_checksum(values: np.ndarray) -> str:
    """Returns the XXH3 hash of the bytes of `values` in C order."""
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def describe_quantized_weight(
    weight: QuantizedTensor, names: Mapping[str, str], *, outputs_first: bool
) -> dict[str, Any]:
    """Returns the entry of `weight` in `METADATA_FILE`.

    Args:
        weight: The quantized weight, concrete or abstract.
        names: The name of the tensor that stores each part.
        outputs_first: Whether the parts are stored transposed, as `[..., out, in]`.
    """
    return dataclasses.asdict(weight.scheme) | {
        "shape": weight.shape,
        "transposed": weight.transposed,
        "outputs_first": outputs_first,
        "parts": dict(names),
    }


def apply_metadata(directory: StoragePath, tensors: Mapping[str, LazyTensor]) -> dict[str, Weight]:
    """Applies the metadata files in `directory`, where they exist, to its `tensors`.

    Returns:
        The weights by name. Tensors verify their checksums when they are read, and the parts of
        each quantized weight are grouped into one entry.

    Raises:
        MoejaxError: If the metadata has an unknown version, or does not match `tensors`.
    """
    metadata = read_json(directory / METADATA_FILE, optional=True)
    if metadata and metadata.get("version") != FORMAT_VERSION:
        raise MoejaxError(
            f"{directory / METADATA_FILE} has version {metadata.get('version')!r}, and this moejax "
            f"reads version {FORMAT_VERSION}: upgrade it"
        )
    weights: dict[str, Weight] = dict(tensors)
    with _translate_malformed_entry(directory / CHECKSUMS_FILE):
        for name, entry in read_json(directory / CHECKSUMS_FILE, optional=True).items():
            if name not in tensors:
                raise MoejaxError(f"{name} was saved, and is missing from {directory}")
            chunk_shape = tuple(map(int, entry["chunk"]))
            weights[name] = _add_checksum_verification(tensors[name], chunk_shape, entry["xxh3"])
    with _translate_malformed_entry(directory / METADATA_FILE):
        for name, entry in metadata.get("packed", {}).items():
            weights[name] = _pop_quantized_weight(weights, entry)
    return weights


def _pop_quantized_weight(weights: dict[str, Weight], entry: Mapping[str, Any]) -> QuantizedTensor:
    """Removes from `weights` the parts that `entry` lists, and returns them as one weight."""
    parts = {part_name: weights.pop(name) for part_name, name in entry["parts"].items()}
    scheme = Scheme(*(entry[field.name] for field in dataclasses.fields(Scheme)))
    weight = QuantizedTensor(
        **parts, shape=tuple(entry["shape"]), scheme=scheme, transposed=entry["transposed"]
    )
    if entry["outputs_first"]:
        weight = weight.map_parts(lambda _, part: part.mT)
    return validate_quantized_weight(weight)


def _add_checksum_verification(
    tensor: LazyTensor, chunk_shape: Shape, checksums: Sequence[str]
) -> LazyTensor:
    """Returns `tensor` such that a read compares each chunk with `checksums`, in C order."""
    grid_shape = tuple(map(ceil_div, tensor.shape, chunk_shape, strict=True))
    if math.prod(grid_shape) != len(checksums):
        raise MoejaxError(
            f"{tensor.name} does not have the shape that was saved; {_CHECKSUM_ADVICE}"
        )

    def read_verified_chunk(index: Index) -> np.ndarray:
        values = tensor.read_slice(index)
        chunk_starts = [
            range(axis_slice.start, axis_slice.stop, chunk_size)
            for axis_slice, chunk_size in zip(index, chunk_shape, strict=True)
        ]
        for origin in itertools.product(*chunk_starts):
            chunk_number = 0
            for start, chunk_size, chunk_count in zip(origin, chunk_shape, grid_shape, strict=True):
                chunk_number = chunk_number * chunk_count + start // chunk_size
            chunk = values[get_relative_index(make_index(origin, chunk_shape), index)]
            if compute_checksum(chunk) != checksums[chunk_number]:
                raise MoejaxError(
                    f"{tensor.name} is corrupt: its checksum differs; {_CHECKSUM_ADVICE}"
                )
        return values

    def get_chunk_shape() -> Shape:
        tensor.open()  # reports a missing array before any values are read
        return chunk_shape

    return tensor.derive_tensor(tensor.shape, tensor.dtype, read_verified_chunk, get_chunk_shape)


@contextlib.contextmanager
def _translate_malformed_entry(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise MoejaxError(f"{path} does not match the stored tensors ({error!r})") from error
