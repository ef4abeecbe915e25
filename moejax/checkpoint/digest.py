"""Hashes a checkpoint's tensors, wherever it is stored, with a bound on the bytes that it reads."""

import collections
import re
from collections.abc import Mapping

from moejax.checkpoint.metadata import CHECKSUMS_FILE, compute_checksum
from moejax.checkpoint.reader import CheckpointReader
from moejax.checkpoint.sources import VirtualArray
from moejax.checkpoint.tensor import LazyTensor
from moejax.utils.concurrency import map_items_in_threads
from moejax.utils.indexing import make_full_index
from moejax.utils.memory import count_bytes

_MAX_FULL_READ_BYTES = 256 << 20  # a checkpoint up to this size is hashed in full
_MAX_CHUNK_READ_BYTES = 2 << 30  # for compressed formats, in which a read decodes a whole chunk
_SAMPLED_ROW_COUNT = 4
_MAX_WORKERS = 8


def hash_tensors(checkpoint: CheckpointReader) -> dict[str, list]:
    """Returns the shape, the dtype and a checksum of the values of each tensor, by name.

    The checksums that moejax saves cover every value and cost no read. Without them, a large
    checkpoint is sampled: rows of every matrix and of every expert, or one chunk of each tensor.
    """
    tensors = checkpoint.tensors
    checksums = checkpoint.read_json(CHECKSUMS_FILE)
    unhashed = {name: tensors[name] for name in sorted(tensors) if name not in checksums}
    if count_bytes(unhashed) > _MAX_FULL_READ_BYTES:
        unhashed = _sample_tensors(unhashed)
    new_checksums = map_items_in_threads(
        lambda tensor: compute_checksum(tensor.read()), unhashed.values(), _MAX_WORKERS
    )
    checksums.update(zip(unhashed, new_checksums, strict=True))
    return {
        name: [tensor.shape, tensor.dtype.name, checksums.get(name)]
        for name, tensor in tensors.items()
    }


def _sample_tensors(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns a lazy view of a part of each tensor that the limit on reads allows."""
    samples = {}
    chunks = []
    layer_counts: collections.Counter[str] = collections.Counter()
    for name, tensor in tensors.items():
        source = tensor.open()
        if isinstance(source, VirtualArray):
            samples[name] = _sample_dequantized_rows(tensor, source)
        elif source.is_compressed:
            pattern = re.sub(r"\d+", "", name)
            layer_counts[pattern] += 1
            first_chunk = tensor.select_region(make_full_index(source.chunk_shape))
            chunks.append((layer_counts[pattern], name, first_chunk))
        else:
            samples[name] = _sample_rows(tensor)
    # Layer by layer, so that every type of weight is sampled before the limit is reached.
    remaining_bytes = _MAX_CHUNK_READ_BYTES
    for _, name, chunk in sorted(chunks):
        if count_bytes(chunk) <= remaining_bytes:
            samples[name] = chunk
            remaining_bytes -= count_bytes(chunk)
    return samples


def _sample_rows(tensor: LazyTensor) -> LazyTensor:
    """Returns a view of a whole vector, some rows of a matrix, or one row of each in a stack."""
    match tensor.shape:
        case (row_count, _):
            step = max(row_count // _SAMPLED_ROW_COUNT, 1)
            return tensor.select_region((slice(None, None, step), slice(None)))
        case (_, _, _, *_):
            return tensor.select_region((slice(None), slice(0, 1), *tensor.full_index[2:]))
    return tensor


def _sample_dequantized_rows(tensor: LazyTensor, source: VirtualArray) -> LazyTensor:
    """Samples a quantized GGUF tensor, which can be dequantized one row at a time."""
    row_shape = (*(1 for _ in tensor.shape[:-1]), tensor.shape[-1])
    rows = tensor.derive_tensor(tensor.shape, tensor.dtype, source.compute, lambda: row_shape)
    if len(tensor.shape) == 2:  # a strided read would dequantize the rows in between
        return rows.select_region((slice(0, _SAMPLED_ROW_COUNT), slice(None)))
    return _sample_rows(rows)
