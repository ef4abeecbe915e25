"""Counts the bytes of arrays, concrete or abstract, and the free memory of devices."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh, Sharding

from moejax.errors import MoejaxError

_CONTAINER_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")


def get_free_host_bytes() -> int:
    """Returns the available host memory, within the cgroup's limit if there is one."""
    available_bytes = psutil.virtual_memory().available
    if _CONTAINER_LIMIT_FILE.exists():
        limit = _CONTAINER_LIMIT_FILE.read_text().strip()
        if limit.isdigit():
            return min(available_bytes, int(limit) - psutil.Process().memory_info().rss)
    return available_bytes


def get_min_free_bytes(devices: Sequence[Any]) -> int:
    """Returns the minimum free memory over `devices`, in bytes.

    For CPU devices, including simulated ones, returns the available host memory.
    """
    device_stats = [device.memory_stats() for device in devices if device.platform != "cpu"]
    free_bytes = [stats["bytes_limit"] - stats["bytes_in_use"] for stats in device_stats if stats]
    return min(free_bytes) if free_bytes else get_free_host_bytes()


def check_free_memory(description: str, required_bytes: int, mesh: Mesh, advice: str = "") -> None:
    """Raises `MoejaxError` unless every local device of `mesh` has `required_bytes` free.

    Args:
        description: The allocation, as the subject of the error message.
        required_bytes: The size of the allocation on one device.
        mesh: The mesh on which it will be made.
        advice: A remedy to append to the error message.
    """
    free_bytes = get_min_free_bytes(mesh.local_devices)
    if required_bytes > free_bytes:
        message = (
            f"{description} needs {required_bytes / 1e9:.1f} GB, "
            f"but only {free_bytes / 1e9:.1f} GB is free"
        )
        raise MoejaxError(f"{message}: {advice}" if advice else message)


def count_bytes(tree: Any) -> int:
    """Returns the unsharded size of the leaves of `tree`, which need only a shape and a dtype."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_device_bytes(tree: Any) -> int:
    """Returns the size of one device's shards of `tree`. An unsharded leaf counts in full."""
    total_bytes = 0
    for leaf in jax.tree.leaves(tree):
        sharding = get_sharding(leaf)
        shard_shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
        total_bytes += math.prod(shard_shape) * leaf.dtype.itemsize
    return total_bytes


def get_required_bytes(tree: Any) -> int:
    """Returns the memory that `tree` takes on one accelerator, or on the host for a CPU mesh.

    CPU devices share one copy of each shard, so the host stores every array exactly once.
    """
    return sum(
        count_bytes(leaf) if is_on_host(leaf) else count_device_bytes(leaf)
        for leaf in jax.tree.leaves(tree)
    )


def get_sharding(array: Any) -> Sharding | None:
    """Returns the sharding of `array`, or None for a tracer or a numpy array."""
    return None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)


def is_on_host(array: Any) -> bool:
    """Returns whether `array` is sharded over a mesh of CPU devices."""
    return array.sharding.mesh.devices.flat[0].platform == "cpu"
