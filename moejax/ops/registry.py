"""Selects the implementation of each op call, and reports the selection.

An op is a JAX primitive. When it is lowered, the target platform is known, and `_select_kernel`
takes the first row of `kernel_table.KERNELS` that supports the operands, or else the fallback.
Only the selected implementation is traced and compiled.
"""

import contextlib
import functools
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from moejax.errors import MoejaxError
from moejax.ops.kernel_table import KERNELS, Backend, Kernel, OpName

Kernels = Literal["auto", "portable", "cpu", "gpu", "tpu", "gpu-interpreted", "tpu-interpreted"]

_BACKEND_BY_PLATFORM: dict[str, Backend] = {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}
_INTERPRETED_BACKENDS: dict[Kernels, Backend] = {"gpu-interpreted": "gpu", "tpu-interpreted": "tpu"}


def resolve_backend(kernels: Kernels, device: jax.Device | None = None) -> Kernels:
    """Validates the `kernels` option, and resolves it for a device.

    Args:
        kernels: The requested value.
        device: A device of the mesh, or None for an abstract mesh.

    Returns:
        The value to pass to the ops.

    Raises:
        MoejaxError: If `kernels` is unknown, or names a backend other than the device's.
    """
    if kernels not in typing.get_args(Kernels):
        raise MoejaxError(f"unknown kernels {kernels!r}: expected auto, portable, cpu, gpu or tpu")
    if kernels == "auto" and _is_hopper(device):  # A lowering rule knows only the platform.
        return "gpu"
    if device is None or kernels not in _BACKEND_BY_PLATFORM.values():
        return kernels
    if kernels != device.platform:
        raise MoejaxError(
            f"kernels={kernels!r} cannot run on this mesh's device, {device.device_kind}"
        )
    if kernels == "gpu" and not _is_hopper(device):
        warnings.warn(
            f"kernels='gpu' requires Hopper (H100, H200): {device.device_kind} uses the XLA "
            "fallback",
            stacklevel=2,
        )
        return "portable"
    return kernels


def list_backends(device: jax.Device) -> list[Kernels]:
    """Returns every value of `kernels` that runs different code on `device`."""
    if device.platform == "cpu":
        return ["portable", "cpu"]
    if device.platform == "tpu":
        return ["auto", "tpu"]
    return ["portable", "gpu"] if _is_hopper(device) else ["auto"]


def _is_hopper(device: jax.Device | None) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


def list_kernels(op_name: OpName, kernels: Kernels) -> list[Kernel]:
    """Returns the table rows, of any backend, that the `kernels` option enables for an op."""
    requested_backend = _INTERPRETED_BACKENDS.get(kernels, kernels)
    return [
        kernel
        for kernel in KERNELS
        if kernel.op == op_name
        and (kernel.is_default if kernels == "auto" else kernel.backend == requested_backend)
    ]


class KernelSelection(NamedTuple):
    """The implementation that one op call selected.

    Attributes:
        op: The name of the op.
        implementation: A kernel's name, "xla" for a base op's fallback, or "reference" for a
            fused op's.
        is_fallback: Whether no kernel was selected.
        rejected_by: The enabled kernels whose `is_supported` returned False.
    """

    op: OpName
    implementation: str
    is_fallback: bool
    rejected_by: tuple[str, ...] = ()


# The callbacks that receive each selection. JAX includes this value in the keys of its tracing
# and lowering caches, so a function that was compiled earlier cannot bypass a new callback.
_selection_callbacks = jax.make_user_context(default_value=())


@contextlib.contextmanager
def record_kernels() -> Iterator[list[KernelSelection]]:
    """Records the implementation that each op call in this thread selects.

    Jitted functions are traced and compiled again at their first call inside the block, even if
    they were cached. Identical op calls within one compiled function may be recorded once.

    Yields:
        The list to which the selections are appended.
    """
    selections: list[KernelSelection] = []

    def append_selection(selection: KernelSelection) -> None:
        selections.append(selection)

    with _selection_callbacks((*_selection_callbacks.value, append_selection)):
        yield selections


@contextlib.contextmanager
def require_kernels(*op_names: OpName) -> Iterator[None]:
    """Makes a fallback an error in this thread. Functions recompile as in `record_kernels`.

    Args:
        *op_names: The ops that must run a kernel. By default, these are the ops for which the
            backend has an enabled kernel.

    Raises:
        MoejaxError: When a call of one of those ops is compiled and selects the fallback.
    """
    if unknown_names := set(op_names) - set(typing.get_args(OpName)):
        accepted_names = ", ".join(typing.get_args(OpName))
        raise MoejaxError(f"unknown op {min(unknown_names)!r}; accepted: {accepted_names}")

    def check_selection(selection: KernelSelection) -> None:
        is_required = selection.op in op_names if op_names else bool(selection.rejected_by)
        if is_required and selection.is_fallback:
            reason = "no kernel is enabled for this backend"
            if selection.rejected_by:
                reason = f"its operands are not supported by {', '.join(selection.rejected_by)}"
            raise MoejaxError(f"{selection.op} fell back to {selection.implementation}: {reason}")

    with _selection_callbacks((*_selection_callbacks.value, check_selection)):
        yield


def _report_selection(selection: KernelSelection) -> None:
    for callback in _selection_callbacks.value:
        callback(selection)


class _OpCall(NamedTuple):
    """The static description of an op call, which is the parameter of its primitive."""

    operands_structure: Any  # A `PyTreeDef`, which includes the record's static options.
    output_types: tuple[jax.core.ShapedArray, ...]
    kernels: Kernels


def define_op[OperandsT, OutputT](
    name: OpName,
    infer_output: Callable[[OperandsT], Any],
    fallback: Callable[[OperandsT, Backend | None], OutputT],
) -> Callable[[OperandsT, Kernels], OutputT]:
    """Defines a base op, which has no differentiation rule.

    Args:
        name: The op's name in the kernel table.
        infer_output: Returns the output, with `jax.ShapeDtypeStruct` leaves, for the operands.
        fallback: The XLA implementation. It receives the backend so that it can specialize.

    Returns:
        A function of the operands record and the `kernels` option.
    """
    return _define_primitive(
        name,
        lambda operands, _: infer_output(operands),
        "xla",
        lambda operands, backend, _: fallback(operands, backend),
    )


def define_fused_op[OperandsT, OutputT](
    name: OpName, reference: Callable[[OperandsT, Kernels], OutputT]
) -> Callable[[OperandsT, Kernels], OutputT]:
    """Defines an op that a backend may replace as a whole.

    Without an enabled kernel, `reference` is traced inline, so the op adds nothing to the program.
    Under differentiation, `reference` computes both the result and the gradients, so a fused
    kernel needs no backward pass.

    Args:
        name: The op's name in the kernel table.
        reference: The implementation that is composed of smaller ops.

    Returns:
        A function of the operands record and the `kernels` option.
    """

    def infer_output(operands: OperandsT, kernels: Kernels) -> Any:
        with _selection_callbacks(()):  # Nothing that is traced here will run.
            return jax.eval_shape(lambda operands: reference(operands, kernels), operands)

    def run_reference(operands: OperandsT, kernels: Kernels) -> OutputT:
        _report_selection(KernelSelection(name, "reference", is_fallback=True))
        return reference(operands, kernels)

    bind_primitive = _define_primitive(
        name, infer_output, "reference", lambda operands, _, kernels: reference(operands, kernels)
    )

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
    def call_kernel(structure: Any, kernels: Kernels, *arrays: Array) -> OutputT:
        return bind_primitive(structure.unflatten(arrays), kernels)

    def compute_jvp(structure: Any, kernels: Kernels, primals: tuple, tangents: tuple) -> tuple:
        # Frozen operands stay constants, so that no gradient is computed for them.
        active_tangents = {
            index: tangent
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        }

        def run_on_active(active_primals: dict[int, Array]) -> OutputT:
            arrays = _replace_arrays(primals, active_primals)
            return run_reference(structure.unflatten(arrays), kernels)

        active_primals = {index: primals[index] for index in active_tangents}
        return jax.jvp(run_on_active, (active_primals,), (active_tangents,))

    call_kernel.defjvp(compute_jvp, symbolic_zeros=True)
    # Outside `jit`, `shard_map` rejects a rule that has symbolic zeros.
    jitted_call_kernel = jax.jit(call_kernel, static_argnums=(0, 1), inline=True)

    def call_fused_op(operands: OperandsT, kernels: Kernels) -> OutputT:
        if not list_kernels(name, kernels):
            return run_reference(operands, kernels)
        arrays, structure = jax.tree.flatten(operands)
        return jitted_call_kernel(structure, kernels, *arrays)

    return call_fused_op


def _select_kernel(
    op_name: OpName, operands: Any, backend: Backend | None, kernels: Kernels, fallback_name: str
) -> Kernel | None:
    """Returns the first enabled kernel that supports `operands`, and reports the selection."""
    is_empty = jax.tree.leaves(operands)[0].size == 0
    rejected_by: tuple[str, ...] = ()
    for kernel in list_kernels(op_name, kernels):
        if kernel.backend != backend or is_empty:
            continue
        if kernel.is_supported(operands):
            _report_selection(KernelSelection(op_name, kernel.name, False, rejected_by))
            return kernel
        rejected_by += (kernel.name,)
    _report_selection(KernelSelection(op_name, fallback_name, True, rejected_by))
    return None


def _define_primitive(
    name: OpName,
    infer_output: Callable[[Any, Kernels], Any],
    fallback_name: str,
    fallback: Callable[[Any, Backend | None, Kernels], Any],
) -> Callable[[Any, Kernels], Any]:
    """Registers the primitive of an op, and returns the function that binds it."""
    primitive = Primitive(f"moejax_{name}")
    primitive.multiple_results = True

    def run_op(backend: Backend | None, *arrays: Array, call: _OpCall) -> list[Array]:
        operands = call.operands_structure.unflatten(arrays)
        if kernel := _select_kernel(name, operands, backend, call.kernels, fallback_name):
            output = kernel.run(operands, call.kernels in _INTERPRETED_BACKENDS)
        else:
            output = fallback(operands, backend, call.kernels)
        typed_outputs = zip(jax.tree.leaves(output), call.output_types, strict=True)
        return [array.astype(output_type.dtype) for array, output_type in typed_outputs]

    def map_over_batch_axis(
        arrays: tuple, batch_axes: tuple, *, call: _OpCall
    ) -> tuple[list, list]:
        def bind_slice(slices: dict[int, Array]) -> list[Array]:
            return primitive.bind(*_replace_arrays(arrays, slices), call=call)

        batched_arrays = {
            index: jnp.moveaxis(arrays[index], axis, 0)
            for index, axis in enumerate(batch_axes)
            if axis is not None
        }
        outputs = jax.lax.map(bind_slice, batched_arrays)
        return outputs, [0] * len(outputs)

    @jax.jit(static_argnames="call")
    def bind_jitted_primitive(*arrays: Array, call: _OpCall) -> list[Array]:
        return primitive.bind(*arrays, call=call)

    def run_op_eagerly(*arrays: Array, call: _OpCall) -> list[Array]:
        with jax.disable_jit(False):
            return bind_jitted_primitive(*arrays, call=call)

    def bind_primitive(operands: Any, kernels: Kernels) -> Any:
        arrays, operands_structure = jax.tree.flatten(operands)
        outputs, output_structure = jax.tree.flatten(infer_output(operands, kernels))
        output_types = tuple(jax.core.ShapedArray(output.shape, output.dtype) for output in outputs)
        call = _OpCall(operands_structure, output_types, kernels)
        if kernels in _INTERPRETED_BACKENDS:
            # An interpreter calls back into Python, an effect that JAX must see during tracing.
            interpret_op = functools.partial(run_op, _INTERPRETED_BACKENDS[kernels], call=call)
            return jax.tree.unflatten(output_structure, sequential_vmap(interpret_op)(*arrays))
        return jax.tree.unflatten(output_structure, primitive.bind(*arrays, call=call))

    primitive.def_impl(run_op_eagerly)
    primitive.def_abstract_eval(lambda *_, call: list(call.output_types))
    for platform, backend in [(None, None), *_BACKEND_BY_PLATFORM.items()]:
        lowering = mlir.lower_fun(functools.partial(run_op, backend))
        mlir.register_lowering(primitive, lowering, platform)
    batching.primitive_batchers[primitive] = map_over_batch_axis
    return bind_primitive


def _replace_arrays(arrays: Sequence[Array], replacements: dict[int, Array]) -> list[Array]:
    return [replacements.get(index, array) for index, array in enumerate(arrays)]
