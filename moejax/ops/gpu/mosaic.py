"""Helpers that the kernels share, including all that differs between releases of Mosaic GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array
lazy from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

_TERMS_PER_FLOAT32 = 3  # Three bfloat16 significands of 8 bits hold float32's 24.


def build_kernel(
    body: Callable, out_type: Any, grid: Mapping[str, int], *, interpret: bool
) -> Callable:
    """Builds a kernel with one warpgroup per point of `grid`, whose last axis varies fastest."""
    return plgpu.kernel(
        body,
        out_type=out_type,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=InterpretGPUParams() if interpret else None,
    )


def load_registers(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def make_swizzle_transforms(row_size: int, dtype: DTypeLike) -> Sequence[Any]:
    """Returns the shared-memory layout that tensor cores read, for rows of `row_size` elements."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(8 * itemsize * row_size)
    return (
        plgpu.TilingTransform((8, swizzle // itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )


def split_bfloat16_terms(x: Array) -> list[Array]:
    """Returns bfloat16 terms that sum to `x` exactly, because tensor cores would round float32."""
    if x.dtype == jnp.bfloat16:
        return [x]
    terms = []
    for _ in range(_TERMS_PER_FLOAT32):
        # A bit mask truncates, because XLA on a GPU removes a cast that is immediately undone.
        high_bits = lax.bitcast_convert_type(x, jnp.int32) & jnp.int32(-1 << 16)
        term = lax.bitcast_convert_type(high_bits, jnp.float32)
        terms.append(term.astype(jnp.bfloat16))
        x = x - term
    return terms


def accumulate_product(
    accumulator_ref: Any, left_terms: Sequence[Array], right_terms: Sequence[Any]
) -> None:
    """Adds the product of two split operands, omitting the terms below float32's precision."""
    for left_index, left_term in enumerate(left_terms):
        for right_term in right_terms[: _TERMS_PER_FLOAT32 - left_index]:
            plgpu.wgmma(accumulator_ref, left_term, right_term)


def make_float32_struct(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
