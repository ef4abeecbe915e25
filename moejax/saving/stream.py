"""Writes weights one slab at a time, within the host memory budget of a restore."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from moejax.checkpoint.formats.base import ArraySpec, ArrayWriter
from moejax.checkpoint.metadata import compute_checksum
from moejax.errors import MoejaxError
from moejax.files.bucket import WritablePath
from moejax.loading import restore
from moejax.saving.write_spec import WriteSpec
from moejax.utils.concurrency import ByteBudgetPool, get_worker_count, map_items_in_threads

_MAX_WORKERS = 16
_SLAB_COPY_COUNT = 3  # as it is stored, as it is decoded, and as it is passed to the writer


def write_arrays(
    create_writer: Callable[[WritablePath, Mapping[str, ArraySpec]], ArrayWriter],
    directory: WritablePath,
    specs: Sequence[WriteSpec],
    *,
    progress: bool,
    is_single_process: bool,
) -> tuple[dict[str, Any], float | None]:
    """Writes the arrays of `specs` to `directory`.

    Args:
        create_writer: Creates the format's writer.
        directory: The staging directory.
        specs: The weights to write.
        progress: Whether to show a progress bar.
        is_single_process: If False, a read is a collective, so slabs are read one at a time.

    Returns:
        The content of the checksums file, and the relative quantization error, which is None if
        nothing was quantized.
    """
    arrays = {name: array for spec in specs for name, array in spec.arrays.items()}
    if len(arrays) < sum(len(spec.arrays) for spec in specs):
        raise MoejaxError("a quantized weight's scales would take the name of another tensor")
    worker_count = get_worker_count(_MAX_WORKERS)
    # This opens every source, so a missing one is reported before any is read.
    slabs_by_spec = map_items_in_threads(lambda spec: list(spec.iter_slabs()), specs, worker_count)
    writer = create_writer(directory, arrays)
    chunk_checksums: dict[str, dict[int, str]] = {name: {} for name in arrays}

    def write_chunks(spec: WriteSpec, values: list[Any], slab: slice, start: int) -> np.ndarray:
        chunks, squared_error_sums = spec.build_chunks(values, slab, start)
        for chunk in chunks:
            if chunk.values.size:
                chunk_checksums[chunk.array_name][start] = compute_checksum(chunk.values)
                writer.write_chunk(chunk.array_name, chunk.array_index, chunk.values)
                progress_bar.update(chunk.values.nbytes)
        return squared_error_sums

    def write_slab(spec: WriteSpec, slab: slice) -> np.ndarray:
        values = spec.read_slab(slab)
        starts = range(slab.start, slab.stop, spec.chunk_length)
        chunk_sums = chunk_pool.map(lambda start: write_chunks(spec, values, slab, start), starts)
        return sum(chunk_sums, np.zeros(2))

    total_bytes = sum(array.nbytes for array in arrays.values())
    progress_bar = tqdm(
        desc="saving", total=total_bytes, disable=not progress, **restore.PROGRESS_STYLE
    )
    with (
        progress_bar,
        ThreadPoolExecutor(worker_count) as chunk_pool,
        ByteBudgetPool[np.ndarray](worker_count if is_single_process else 1) as slab_pool,
    ):
        for spec, slabs in zip(specs, slabs_by_spec, strict=True):
            for slab, slab_bytes in slabs:
                slab_pool.submit(
                    write_slab,
                    spec,
                    slab,
                    cost_bytes=_SLAB_COPY_COUNT * slab_bytes,
                    budget_bytes=restore.STAGING_BYTES,
                )
    writer.finish()

    checksums = {
        name: {
            "chunk": array.chunk_shape,
            "xxh3": [checksum for _, checksum in sorted(chunk_checksums[name].items())],
        }
        for name, array in arrays.items()
        if array.nbytes
    }
    squared_error, squared_norm = sum(slab_pool.results, np.zeros(2))
    return checksums, math.sqrt(squared_error / squared_norm) if squared_norm else None
