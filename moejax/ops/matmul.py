"""Dense and grouped matmul on unquantized or quantized weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moejax.errors import MoejaxError
from moejax.ops.operands import MatmulOperands, WeightGradOperands
from moejax.ops.registry import Kernels, define_op
from moejax.ops.xla import matmul as xla_matmul
from moejax.quant.tensor import QuantizedTensor

# A weight gradient with fewer columns, such as LoRA's, is computed transposed to fill SIMD lanes.
_MIN_GRADIENT_COLUMNS = 64


def reference_matmul(
    x: Float[Array, "num_tokens in_features"],
    weights: Float[Array, "num_groups in_features out_features"],
    group_ids: Int[Array, "num_tokens top_k"],
) -> Float[Array, "num_tokens top_k out_features"]:
    """Computes `grouped_matmul` by evaluating every group. All backends are tested against it."""
    one_hot = jax.nn.one_hot(group_ids, len(weights), dtype=jnp.float32)
    x = x.astype(jnp.float32)
    weights = weights.astype(jnp.float32)
    return jnp.einsum("ti,gio,tkg->tko", x, weights, one_hot, precision="highest")


def grouped_matmul(
    x: Float[Array, "num_tokens in_features"],
    weights: Array | QuantizedTensor,
    group_ids: Int[Array, "num_tokens top_k"],
    *,
    transposed: bool = False,
    out_dtype: DTypeLike = jnp.float32,
    kernels: Kernels = "auto",
) -> Float[Array, "num_tokens top_k out_features"]:
    """Computes `x[t] @ weights[group_ids[t, k]]`, accumulating in float32.

    Args:
        x: The activations.
        weights: `[num_groups, in_features, out_features]`. A dense layer has one group.
        group_ids: The groups of each token. An out-of-range id gives zeros and, where the backend
            allows, costs nothing. That is how padding and other devices' experts are skipped.
        transposed: Whether unquantized weights are `[num_groups, out_features, in_features]`.
        out_dtype: The dtype of the result.
        kernels: Which kernels may be selected.

    Returns:
        The products. For quantized weights, `out_features` includes their padding.

    Raises:
        MoejaxError: If the shapes do not match.
    """
    _validate_shapes(x, weights, group_ids, transposed)
    flat_group_ids = group_ids.reshape(-1).astype(jnp.int32)
    if isinstance(weights, QuantizedTensor):
        output = _compute_quantized_matmul(x, weights, flat_group_ids, out_dtype, kernels)
    else:
        dtype = jnp.promote_types(x.dtype, weights.dtype)
        operands = MatmulOperands(
            x=x.astype(dtype),
            group_ids=flat_group_ids,
            weights=weights.astype(dtype),
            transposed=transposed,
            out_dtype=out_dtype,
        )
        output = _jitted_matmul(operands, kernels)
    return output.reshape(*group_ids.shape, output.shape[-1])


def dense_matmul(
    x: Float[Array, "num_tokens in_features"],
    weight: Array | QuantizedTensor,
    token_mask: Bool[Array, " num_tokens"],
    *,
    transposed: bool = False,
    kernels: Kernels = "auto",
) -> Float[Array, "num_tokens out_features"]:
    """Computes `x @ weight` in float32, as a grouped matmul with one group.

    Args:
        x: The activations.
        weight: `[in_features, out_features]`.
        token_mask: False for padding tokens, whose results are zero.
        transposed: Whether the first axis of `weight` is the output, and all others are inputs.
        kernels: Which kernels may be selected.
    """
    stacked = jax.tree.map(lambda array: array.reshape(1, len(array), -1), weight)
    if isinstance(weight, QuantizedTensor):
        stacked = dataclasses.replace(stacked, shape=(1, *weight.matrix_shape), transposed=False)
    group_ids = jnp.where(token_mask, 0, -1).reshape(-1, 1)
    return grouped_matmul(x, stacked, group_ids, transposed=transposed, kernels=kernels)[:, 0]


def _validate_shapes(
    x: Array, weights: Array | QuantizedTensor, group_ids: Array, transposed: bool
) -> None:
    """Rejects mismatched operands, because a kernel would read out of bounds."""
    if isinstance(weights, QuantizedTensor):
        weight_shape = weights.matrix_shape
        accepted_sizes = [weight_shape[-2], weights.padded_shape[-2]]
    else:
        weight_shape = weights.shape
        accepted_sizes = [weight_shape[-1 if transposed else -2]]
    if x.shape[1] not in accepted_sizes or len(x) != len(group_ids):
        raise MoejaxError(
            f"cannot multiply x of shape {list(x.shape)} by weights of shape {list(weight_shape)} "
            f"with group_ids of shape {list(group_ids.shape)}"
        )


def _compute_quantized_matmul(
    x: Array, weights: QuantizedTensor, group_ids: Array, out_dtype: DTypeLike, kernels: Kernels
) -> Array:
    operands = MatmulOperands(
        x=jnp.pad(x, ((0, 0), (0, weights.padded_shape[1] - x.shape[1]))),
        group_ids=group_ids,
        weights=weights.codes,
        scales=weights.scales,
        biases=weights.biases,
        scheme=weights.scheme,
        out_dtype=out_dtype if weights.divisors is None else jnp.float32,
    )
    output = _jitted_matmul(operands, kernels)
    if weights.divisors is None:
        return output
    divisors = jnp.asarray(weights.divisors).at[group_ids, 0].get(mode="clip")
    divisors = jnp.where(divisors == 0, 1, divisors)  # The divisors of padding columns are zero.
    return (output / divisors).astype(out_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _compute_differentiable_matmul(operands: MatmulOperands, kernels: Kernels) -> Array:
    return _dispatch_matmul(operands, kernels)


def _matmul_fwd(primals: Any, kernels: Kernels) -> tuple[Array, tuple]:
    """Runs the forward pass. `primals` is `MatmulOperands` with `CustomVJPPrimal` leaves."""
    operands = custom_vjp_primal_tree_values(primals)
    needs_weight_grad = primals.weights.perturbed and not operands.scheme  # Codes are frozen.
    # The flag is encoded in a shape: JAX keeps one residual tree for all calls that share a trace.
    weight_grad_flag = jnp.zeros(int(needs_weight_grad))
    return _jitted_matmul(operands, kernels), (operands, weight_grad_flag)


def _matmul_bwd(kernels: Kernels, residuals: tuple, d_output: Array | SymbolicZero) -> tuple:
    operands, weight_grad_flag = residuals
    if isinstance(d_output, SymbolicZero):
        return (None,)
    x = operands.x
    group_ids = operands.group_ids
    d_output = d_output.astype(x.dtype)
    d_weights = None
    if weight_grad_flag.size:
        d_weights = _compute_weight_grad(operands, d_output, kernels)
        # This data dependency schedules `d_weights` before `d_x`. XLA on the CPU ignores
        # optimization barriers, and would otherwise keep every layer's `d_output` alive.
        group_ids = jnp.where(jnp.isnan(d_weights[0, 0, 0]), 0, group_ids)
        d_weights = d_weights.astype(x.dtype)
    transposed_operands = dataclasses.replace(
        operands,
        x=d_output,
        group_ids=group_ids,
        transposed=not operands.transposed,
        out_dtype=jnp.float32,
    )
    d_rows = _jitted_matmul(transposed_operands, kernels)
    d_x = d_rows.reshape(len(x), -1, x.shape[1]).sum(axis=1).astype(x.dtype)
    no_gradients = jax.tree.map(lambda _: None, operands)
    return (dataclasses.replace(no_gradients, x=d_x, weights=d_weights),)


def _compute_weight_grad(operands: MatmulOperands, d_output: Array, kernels: Kernels) -> Array:
    left = d_output if operands.transposed else operands.x
    right = operands.x if operands.transposed else d_output
    swap_operands = right.shape[1] < min(left.shape[1], _MIN_GRADIENT_COLUMNS)
    grad_operands = WeightGradOperands(
        left=right if swap_operands else left,
        group_ids=operands.group_ids,
        right=left if swap_operands else right,
        num_groups=operands.num_groups,
    )
    d_weights = _dispatch_weight_grad(grad_operands, kernels)
    return d_weights.mT if swap_operands else d_weights


def _infer_output(operands: MatmulOperands | WeightGradOperands) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(operands.output_shape, operands.out_dtype)


_compute_differentiable_matmul.defvjp(_matmul_fwd, _matmul_bwd, symbolic_zeros=True)
# Outside `jit`, `shard_map` rejects a rule that has symbolic zeros.
_jitted_matmul = jax.jit(_compute_differentiable_matmul, static_argnums=1, inline=True)

_dispatch_matmul = define_op("grouped_matmul", _infer_output, xla_matmul.grouped_matmul)
_dispatch_weight_grad = define_op(
    "grouped_matmul_weight_grad", _infer_output, xla_matmul.grouped_matmul_weight_grad
)
