"""The CPU backend's entry points, and the one FFI handler through which XLA calls its kernels."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding
import numba
from jaxtyping import Array

from moejax.ops.cpu import attention as attention_kernel
from moejax.ops.cpu import attention_grad as attention_grad_kernel
from moejax.ops.cpu import ffi, task, threads
from moejax.ops.cpu import logit_threshold as logit_threshold_kernel
from moejax.ops.cpu import matmul as matmul_kernel
from moejax.ops.cpu import paged_attention as paged_attention_kernel
from moejax.ops.cpu import weight_grad as weight_grad_kernel
from moejax.ops.cpu.intrinsics import build_jump_table
from moejax.ops.operands import (
    AttentionGradients,
    AttentionGradOperands,
    AttentionOperands,
    LogitThresholdOperands,
    MatmulOperands,
    PagedAttentionOperands,
    WeightGradOperands,
)
from moejax.utils.indexing import Shape

_FFI_TARGET = "moejax_cpu"
_SUPPORTED_DTYPES = (jnp.bfloat16, jnp.float32)
_REGISTRATION_LOCK = threading.Lock()

# A kernel's index here is its `kernel_id` attribute. Each module defines:
# - `launch_kernel(launch, operands)`, which JAX traces;
# - `handle_call(frame)`, which splits a call into tasks on the calling thread;
# - `run_tasks(frame, job_handle, task_index)`, which every participating thread runs.
_KERNELS = (
    matmul_kernel,
    attention_kernel,
    weight_grad_kernel,
    attention_grad_kernel,
    paged_attention_kernel,
    logit_threshold_kernel,
)
_handle_call = build_jump_table([kernel.handle_call for kernel in _KERNELS])
_run_tasks = build_jump_table([kernel.run_tasks for kernel in _KERNELS])


def supports_grouped_matmul(operands: MatmulOperands) -> bool:
    return operands.x.dtype in _SUPPORTED_DTYPES and matmul_kernel.is_supported(operands)


def grouped_matmul(operands: MatmulOperands) -> Array:
    return _call_kernel(matmul_kernel, operands)


def supports_weight_grad(operands: WeightGradOperands) -> bool:
    return operands.left.dtype in _SUPPORTED_DTYPES


def grouped_matmul_weight_grad(operands: WeightGradOperands) -> Array:
    return _call_kernel(weight_grad_kernel, operands)


def supports_attention(operands: AttentionOperands) -> bool:
    return operands.query.dtype in _SUPPORTED_DTYPES and attention_kernel.is_supported(operands)


def attention(operands: AttentionOperands) -> Array:
    return _call_kernel(attention_kernel, operands)


def supports_paged_attention(operands: PagedAttentionOperands) -> bool:
    is_supported_dtype = operands.query.dtype in _SUPPORTED_DTYPES
    return is_supported_dtype and paged_attention_kernel.is_supported(operands)


def paged_attention(operands: PagedAttentionOperands) -> Array:
    return _call_kernel(paged_attention_kernel, operands)


def supports_attention_grad(operands: AttentionGradOperands) -> bool:
    return supports_attention(operands.forward) and attention_grad_kernel.is_supported(operands)


def attention_grad(operands: AttentionGradOperands) -> AttentionGradients:
    return _call_kernel(attention_grad_kernel, operands)


def logit_threshold(operands: LogitThresholdOperands) -> Array:
    return _call_kernel(logit_threshold_kernel, operands)


def _call_kernel(kernel: ModuleType, operands: Any) -> Any:
    """Emits the FFI call of `kernel`, which is one of `_KERNELS`."""

    def emit_ffi_call(
        arrays: Sequence[Array], attributes: Any, *output_shapes: Shape
    ) -> Sequence[Array]:
        outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in output_shapes]
        ffi_attributes = ffi.encode_attributes(_KERNELS.index(kernel), attributes)
        return jax.ffi.ffi_call(_FFI_TARGET, outputs)(*arrays, **ffi_attributes)

    with _REGISTRATION_LOCK:
        _register_handler()
    return kernel.launch_kernel(emit_ffi_call, operands)


def _compile_c_function(function: Callable[[int], int]) -> Any:
    try:
        return numba.cfunc("int64(int64)", cache=True)(function)
    except RuntimeError:  # no cache directory is writable, as in a read-only container
        return numba.cfunc("int64(int64)")(function)


def _hash_sources() -> int:
    """Returns a 32-bit hash of this package's source files."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
    return int.from_bytes(digest[:4])


@functools.cache
def _register_handler() -> tuple[Any, ...]:
    """Compiles the kernels or loads them from numba's disk cache, and registers them with XLA.

    Returns the objects that XLA points into, so that `functools.cache` keeps them alive.
    """
    # numba detects edits to this file only, but its cache key also includes closure variables.
    # Each function below therefore references `source_hash`.
    source_hash = _hash_sources()
    shared_state = threads.create_shared_state()
    llvmlite.binding.add_symbol(threads.SHARED_STATE_SYMBOL, shared_state.ctypes.data)

    @_compile_c_function
    def run_matmul_task(scratch: int) -> int:
        task.run_stored_task(scratch)
        return 0 * source_hash

    llvmlite.binding.add_symbol(task.RUN_TASK_SYMBOL, run_matmul_task.address)

    @_compile_c_function
    def run_worker(job_handle: int) -> int:
        while job_handle:
            task_index = threads.claim_task(job_handle)
            if task_index >= 0:  # the frame is valid only while the job has unfinished tasks
                frame = threads.get_frame(job_handle)
                _run_tasks(ffi.get_kernel_id(frame), (frame, job_handle, task_index))
            job_handle = threads.wait_for_next_job(job_handle)
        return 0 * source_hash

    @_compile_c_function
    def handle_ffi_call(frame: int) -> int:
        if not ffi.answer_metadata_query(frame):
            _handle_call(ffi.get_kernel_id(frame), (frame,))
        return 0 * source_hash  # a null error pointer

    shared_state[threads.WORKER_FUNCTION] = run_worker.address
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handle_ffi_call.address))
    jax.ffi.register_ffi_target(_FFI_TARGET, capsule, platform="cpu")
    return shared_state, run_matmul_task, run_worker, handle_ffi_call
