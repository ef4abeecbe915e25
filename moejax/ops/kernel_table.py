"""The table of every kernel. An op that has no row for a backend uses its fallback there.

To add a kernel, write its `is_supported` and its implementation in the backend's package, and add
a row. The imports are lazy because numba and Pallas are slow to load, and each row refers to its
module inside a lambda so that the module loads only when that row is tried.
"""

import dataclasses
import platform
from collections.abc import Callable
from typing import Any, Literal

lazy from moejax.ops.cpu import dispatch as cpu
lazy from moejax.ops.gpu import attention as gpu_attention
lazy from moejax.ops.gpu import matmul as gpu_matmul
lazy from moejax.ops.tpu import attention as tpu_attention
lazy from moejax.ops.tpu import matmul as tpu_matmul
lazy from moejax.ops.tpu import splash

Backend = Literal["cpu", "gpu", "tpu"]
OpName = Literal[
    # Base ops, which fall back to `moejax.ops.xla`. Their operands are in `moejax.ops.operands`.
    "grouped_matmul",
    "grouped_matmul_weight_grad",
    "attention",
    "attention_grad",
    "paged_attention",
    "logit_threshold",
    # Fused ops, which fall back to their reference implementations.
    "moe_mlp",
    "attend_with_cache",
    "add_and_normalize",
    "multi_projection",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One implementation of one op on one backend.

    Attributes:
        name: Identifies the kernel in `record_kernels` and in `moejax check`.
        op: The op that it implements.
        backend: The backend that it runs on.
        is_supported: Takes the op's operands record, and decides from shapes, dtypes and options.
        run: Takes the operands record and whether to use Pallas's interpreter, and returns the
            op's result. The registry casts that result to the requested output dtype.
        is_default: Whether `kernels="auto"` may select it. Otherwise `kernels` must name its
            backend. A custom kernel is a default only where it has passed on real hardware.
    """

    name: str
    op: OpName
    backend: Backend
    is_supported: Callable[[Any], bool]
    run: Callable[[Any, bool], Any]
    is_default: bool = False


_IS_X86 = platform.machine() == "x86_64"

# The first row that matches the op and the backend and that supports the operands is selected.
KERNELS: list[Kernel] = [
    Kernel(
        name="cpu_matmul",
        op="grouped_matmul",
        backend="cpu",
        is_supported=lambda operands: cpu.supports_grouped_matmul(operands),
        run=lambda operands, _: cpu.grouped_matmul(operands),
        is_default=_IS_X86,
    ),
    Kernel(
        name="cpu_weight_grad",
        op="grouped_matmul_weight_grad",
        backend="cpu",
        is_supported=lambda operands: cpu.supports_weight_grad(operands),
        run=lambda operands, _: cpu.grouped_matmul_weight_grad(operands),
        is_default=_IS_X86,
    ),
    Kernel(
        name="cpu_attention",
        op="attention",
        backend="cpu",
        is_supported=lambda operands: cpu.supports_attention(operands),
        run=lambda operands, _: cpu.attention(operands),
        is_default=_IS_X86,
    ),
    Kernel(
        name="cpu_attention_grad",
        op="attention_grad",
        backend="cpu",
        is_supported=lambda operands: cpu.supports_attention_grad(operands),
        run=lambda operands, _: cpu.attention_grad(operands),
        is_default=_IS_X86,
    ),
    Kernel(
        name="cpu_paged_attention",
        op="paged_attention",
        backend="cpu",
        is_supported=lambda operands: cpu.supports_paged_attention(operands),
        run=lambda operands, _: cpu.paged_attention(operands),
        is_default=_IS_X86,
    ),
    Kernel(
        name="cpu_logit_threshold",
        op="logit_threshold",
        backend="cpu",
        is_supported=lambda _: True,
        run=lambda operands, _: cpu.logit_threshold(operands),
        is_default=_IS_X86,
    ),
    # The GPU kernels require Hopper, where `resolve_backend` turns "auto" into "gpu".
    Kernel(
        name="gpu_matmul",
        op="grouped_matmul",
        backend="gpu",
        is_supported=lambda operands: gpu_matmul.is_supported(operands),
        run=lambda operands, interpret: gpu_matmul.grouped_matmul(operands, interpret=interpret),
    ),
    Kernel(
        name="gpu_attention",
        op="attention",
        backend="gpu",
        is_supported=lambda operands: gpu_attention.is_supported(operands),
        run=lambda operands, interpret: gpu_attention.attention(operands, interpret=interpret),
    ),
    Kernel(
        name="gpu_paged_attention",
        op="paged_attention",
        backend="gpu",
        is_supported=lambda operands: gpu_attention.supports_paged_attention(operands),
        run=lambda operands, interpret: gpu_attention.paged_attention(
            operands, interpret=interpret
        ),
    ),
    # On a TPU, the kernels that ship with JAX are defaults, and the custom ones are opt-in.
    Kernel(
        name="tpu_mxfp4_matmul",
        op="grouped_matmul",
        backend="tpu",
        is_supported=lambda operands: tpu_matmul.supports_mxfp4_matmul(operands),
        run=lambda operands, interpret: tpu_matmul.mxfp4_matmul(operands, interpret=interpret),
    ),
    Kernel(
        name="tpu_ragged_dot",
        op="grouped_matmul",
        backend="tpu",
        is_supported=lambda operands: tpu_matmul.supports_ragged_matmul(operands),
        run=lambda operands, _: tpu_matmul.ragged_matmul(operands),
        is_default=True,
    ),
    Kernel(
        name="tpu_splash_attention",
        op="attention",
        backend="tpu",
        is_supported=lambda operands: splash.is_supported(operands),
        run=lambda operands, interpret: splash.attention(operands, interpret=interpret),
        is_default=True,
    ),
    Kernel(
        name="tpu_splash_attention_grad",
        op="attention_grad",
        backend="tpu",
        is_supported=lambda operands: splash.is_supported(operands.forward),
        run=lambda operands, interpret: splash.attention_grad(operands, interpret=interpret),
        is_default=True,
    ),
    Kernel(
        name="tpu_attention",
        op="attention",
        backend="tpu",
        is_supported=lambda operands: tpu_attention.is_supported(operands),
        run=lambda operands, interpret: tpu_attention.attention(operands, interpret=interpret),
    ),
    Kernel(
        name="tpu_paged_attention",
        op="paged_attention",
        backend="tpu",
        is_supported=lambda operands: tpu_attention.supports_paged_attention(operands),
        run=lambda operands, interpret: tpu_attention.paged_attention(
            operands, interpret=interpret
        ),
    ),
]
