"""Exchanges Python objects and errors among the processes of a `jax.distributed` job.

Messages are sent through device collectives, so every process must make the same calls in the same
order. The `mesh` parameter limits a call to the processes that have a device in that mesh. In a
single process, no function here communicates or compiles anything.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from moejax.errors import DistributedError
from moejax.parallel.sharding import is_tracing
from moejax.utils.math import next_power_of_two, round_up

_MIN_BUFFER_WORDS = 1024  # so that most messages reuse one compiled all-reduce

type _Devices = tuple[Any, ...]


def is_main_process(mesh: Mesh | AbstractMesh | None = None) -> bool:
    """Returns whether this is the process that reads the input and writes the results."""
    devices = _get_participating_devices(mesh)
    return not devices or devices[0].process_index == jax.process_index()


def all_gather_object(value: Any, mesh: Mesh | AbstractMesh | str | None = None) -> list[Any]:
    """Returns the JSON-serializable `value` of every process, in process order."""
    devices = _get_participating_devices(mesh)
    if not devices:
        return [value]
    return [message["value"] for message in _exchange_messages({"value": value}, devices)]


def broadcast_object(value: Any, mesh: Mesh | AbstractMesh | None = None) -> Any:
    """Returns the JSON-serializable `value` of the main process."""
    return all_gather_object(value if is_main_process(mesh) else None, mesh)[0]


def assert_equal_across_processes(
    mesh: Mesh | AbstractMesh | None = None, /, **values: Any
) -> None:
    """Raises `DistributedError` in every process unless all pass equal `values`.

    Unequal settings would otherwise cause a deadlock or silently wrong results.
    """
    devices = _get_participating_devices(mesh)
    if not devices:
        return
    local_hashes = {name: _hash_value(value) for name, value in values.items()}
    main_hashes, *other_hashes = all_gather_object(local_hashes, mesh)
    main_index, *other_indices = _get_process_indices(devices)
    for process_index, hashes in zip(other_indices, other_hashes, strict=True):
        names = [name for name in main_hashes | hashes if main_hashes.get(name) != hashes.get(name)]
        if names:
            raise DistributedError(
                f"processes {main_index} and {process_index} differ in {', '.join(names)}: "
                "every process of a job must receive the same values"
            )


@contextlib.contextmanager
def propagate_errors(mesh: Mesh | AbstractMesh | str | None = None) -> Iterator[None]:
    """Raises `DistributedError` in every process if the block raises an exception in any.

    A failed process sends its error instead of the next message that the others wait for. The block
    must therefore run no other collective, such as a model step.
    """
    try:
        yield
    except DistributedError:
        raise
    except Exception as error:
        if devices := _get_participating_devices(mesh):
            _exchange_messages({"error": str(error)}, devices)
        raise
    all_gather_object(None, mesh)


def _get_participating_devices(mesh: Mesh | AbstractMesh | str | None) -> _Devices:
    """Returns all devices of the processes in `mesh`, or none if no communication is needed."""
    if isinstance(mesh, AbstractMesh) or jax.process_count() == 1 or is_tracing():
        return ()
    mesh_devices = mesh.devices.flat if isinstance(mesh, Mesh) else jax.devices()
    process_indices = _get_process_indices(mesh_devices)
    if len(process_indices) == 1 or jax.process_index() not in process_indices:
        return ()
    return tuple(device for index in process_indices for device in jax.local_devices(index))


def _get_process_indices(devices: Iterable[Any]) -> list[int]:
    return sorted({device.process_index for device in devices})


def _hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=_to_json_value).encode()).hexdigest()


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _exchange_messages(message: dict[str, Any], devices: _Devices) -> list[dict[str, Any]]:
    """Returns the message of every process, or raises `DistributedError` if one is an error.

    The first all-reduce exchanges the message lengths, and the second the messages.
    """
    process_indices = _get_process_indices(devices)
    rank = process_indices.index(jax.process_index())
    encoded = json.dumps(message).encode()
    local_words = np.frombuffer(encoded.ljust(round_up(len(encoded), 4)), np.uint32)

    lengths = _all_reduce_words(np.array([len(local_words)]), rank, len(process_indices), devices)
    end_offsets = np.cumsum(lengths).tolist()
    offset = end_offsets[rank] - len(local_words)
    words = _all_reduce_words(local_words, offset, end_offsets[-1], devices)

    messages = [json.loads(part.tobytes()) for part in np.split(words, end_offsets[:-1])]
    for process_index, received in zip(process_indices, messages, strict=True):
        if "error" in received:
            is_common_error = all(other == received for other in messages)
            prefix = "" if is_common_error else f"process {process_index}: "
            raise DistributedError(prefix + received["error"])
    return messages


def _all_reduce_words(
    local_words: np.ndarray, offset: int, total_length: int, devices: _Devices
) -> np.ndarray:
    """Sums a zeroed buffer over all processes, each of which writes `local_words` at `offset`.

    The processes write disjoint ranges, so the sum is the concatenation of their words.
    """
    row_sharding, sum_rows = _build_all_reduce(devices)
    buffer_length = max(_MIN_BUFFER_WORDS, next_power_of_two(total_length))
    local_rows = np.zeros((len(row_sharding.addressable_devices), buffer_length), np.uint32)
    local_rows[0, offset : offset + len(local_words)] = local_words
    with jax.set_mesh(row_sharding.mesh):  # overrides any mesh that the caller has set
        rows = jax.make_array_from_process_local_data(
            row_sharding, local_rows, (len(devices), buffer_length)
        )
        return np.asarray(sum_rows(rows))[:total_length]


@functools.cache
def _build_all_reduce(devices: _Devices) -> tuple[Any, Callable[[jax.Array], jax.Array]]:
    """Returns the sharding of an array with a row per device, and a function that sums the rows."""
    if devices[0].platform == "cpu":
        # CPU collectives deadlock unless the programs are identical, including the call stacks in
        # their debug locations. Every job reaches this line before it compiles a model.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    mesh = Mesh(np.array(devices), "devices")
    replicated = NamedSharding(mesh, PartitionSpec())
    sum_rows = jax.jit(lambda rows: rows.sum(axis=0, dtype=np.uint32), out_shardings=replicated)
    return NamedSharding(mesh, PartitionSpec("devices")), sum_rows
