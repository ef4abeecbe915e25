"""Restores the parameters of an abstract model, in parallel and within a host memory budget."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tqdm import tqdm

from moejax.checkpoint.quantized import make_dequantized_tensor
from moejax.checkpoint.tensor import Weight, get_first_tensor
from moejax.loading import shards
from moejax.models.base import LanguageModel
from moejax.parallel.distributed import all_gather_object
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.concurrency import ByteBudgetPool, get_worker_count, map_items_in_threads
from moejax.utils.memory import count_bytes, get_free_host_bytes, get_required_bytes, is_on_host
from moejax.utils.pytree import get_variables

# The host memory for reads in flight. They may also use that of weights that are not yet loaded.
STAGING_BYTES = 1 << 30
PROGRESS_STYLE: dict[str, Any] = {"unit": "B", "unit_scale": True, "delay": 0.5, "mininterval": 0.5}
_MAX_WORKERS = 32


class _ParamRead(NamedTuple):
    """An abstract parameter, the stored weight that fills it, and an observer of its slabs."""

    variable: nnx.Variable
    weight: Weight
    observer: shards.SlabObserver | None = None


# One parameter, or the two halves of a fused tensor, which are read in one pass.
_Task = Sequence[_ParamRead]


def restore_params(
    model: LanguageModel,
    weights: Mapping[str, Weight],
    *,
    progress: bool,
    observers: Mapping[str, shards.SlabObserver] | None = None,
) -> None:
    """Restores every parameter of `model`, and sets `packing_error` if it quantizes any.

    Args:
        model: An abstract model. Every process of its mesh must call this.
        weights: The stored weight of each parameter, by path. Other paths are ignored.
        progress: Whether to show a progress bar.
        observers: Receive the slabs of a weight before they are quantized, by path.
    """
    tasks = _plan_tasks(model, weights, observers or {})
    task_weights = [read.weight for task in tasks for read in task]
    # This opens every array, so a missing one is reported before any is read.
    staging_sizes = map_items_in_threads(_estimate_staging_bytes, tasks, _MAX_WORKERS)
    # The most expensive tasks run first, while the most memory is free.
    schedule = sorted(zip(staging_sizes, tasks, strict=True), key=lambda pair: -pair[0])
    unloaded_bytes = get_required_bytes([read.variable for task in tasks for read in task])
    max_borrowed_bytes = get_free_host_bytes() // 2
    # Remote reads mostly wait for the network.
    is_remote = any(tensor.is_remote for tensor in jax.tree.leaves(task_weights))
    worker_count = _MAX_WORKERS if is_remote else get_worker_count(_MAX_WORKERS)

    def run_task_with_progress(task: _Task) -> np.ndarray | None:
        squared_error_sums = _run_task(task)
        progress_bar.update(count_bytes([read.weight for read in task]))
        return squared_error_sums

    total_bytes = count_bytes(task_weights)
    progress_bar = tqdm(desc="restoring", total=total_bytes, disable=not progress, **PROGRESS_STYLE)
    with progress_bar, ByteBudgetPool[np.ndarray | None](worker_count) as pool:
        for staging_bytes, task in schedule:
            unloaded_bytes -= get_required_bytes([read.variable for read in task])
            budget_bytes = STAGING_BYTES + min(unloaded_bytes, max_borrowed_bytes)
            pool.submit(
                run_task_with_progress, task, cost_bytes=staging_bytes, budget_bytes=budget_bytes
            )
    local_sums = [sums for sums in pool.results if sums is not None]
    model.packing_error = _compute_quantization_error(local_sums, model.mesh)


def restore_param(variable: nnx.Variable, weight: Weight) -> None:
    """Restores one abstract `variable` from `weight`, and quantizes it if the variable is."""
    _run_task([_ParamRead(variable, _adapt_weight_to_target(weight, variable.get_value()))])


def _plan_tasks(
    model: LanguageModel,
    weights: Mapping[str, Weight],
    observers: Mapping[str, shards.SlabObserver],
) -> list[_Task]:
    """Returns a task for each parameter, or for each pair that are equal halves of one tensor."""
    groups: dict[tuple, list[_ParamRead]] = collections.defaultdict(list)
    for path, variable in get_variables(model).items():
        group_key = (get_first_tensor(weights[path]).name, variable.shape, variable.axes)
        weight = _adapt_weight_to_target(weights[path], variable.get_value())
        groups[group_key].append(_ParamRead(variable, weight, observers.get(path)))
    tasks: list[_Task] = []
    for reads in groups.values():
        if len(reads) == 2:
            tasks.append(reads)
        else:
            tasks.extend([read] for read in reads)
    return tasks


def _adapt_weight_to_target(
    weight: Weight, target: jax.ShapeDtypeStruct | QuantizedTensor
) -> Weight:
    """Returns `weight` as an unquantized `[..., in, out]` matrix if `target` quantizes it anew."""
    if not isinstance(target, QuantizedTensor):
        return weight
    if isinstance(weight, QuantizedTensor):
        return (
            weight
            if weight.scheme == target.scheme
            else make_dequantized_tensor(weight, np.float32)
        )
    return weight.flatten_rows().mT if target.transposed else weight


def _run_task(task: _Task) -> np.ndarray | None:
    """Fills the task's variables. If it quantizes them, it returns the squared error sums."""
    weights: list[Any] = [read.weight for read in task]  # all quantized, or all unquantized
    target = task[0].variable.get_value()
    values: Sequence[jax.Array | QuantizedTensor]
    squared_error_sums = None
    if isinstance(weights[0], QuantizedTensor):
        values = shards.read_quantized_weights(weights, target)
    elif isinstance(target, QuantizedTensor):
        observers = [read.observer for read in task]
        values, squared_error_sums = shards.read_and_quantize_weights(weights, target, observers)
    else:
        values = shards.read_unquantized_weights(weights, target)
    for read, value in zip(task, values, strict=True):
        read.variable.set_value(value)
    return squared_error_sums


def _estimate_staging_bytes(task: _Task) -> int:
    """Returns the host memory that `task` uses temporarily."""
    weight = task[0].weight
    target = task[0].variable.get_value()
    will_quantize = isinstance(target, QuantizedTensor) and not isinstance(weight, QuantizedTensor)
    first_array = jax.tree.leaves(target)[0]
    staging_bytes = shards.estimate_slab_bytes(
        weight,
        alignment=target.scheme.alignment if will_quantize else 0,
        is_sharded=not first_array.sharding.is_fully_replicated,
    )
    # A CPU device adopts the shard buffers. For an accelerator they are temporary.
    if not is_on_host(first_array):
        staging_bytes += count_bytes(target)
    return len(task) * staging_bytes


def _compute_quantization_error(local_sums: Sequence[np.ndarray], mesh: Mesh) -> float | None:
    """Returns the relative error over all processes, or None if none of them quantized a weight."""
    gathered = all_gather_object([sums.tolist() for sums in local_sums], mesh)
    all_sums = [sums for process_sums in gathered for sums in process_sums]
    if not all_sums:
        return None
    squared_error, squared_norm = np.sum(all_sums, axis=0)
    return math.sqrt(squared_error / squared_norm) if squared_error else 0.0
