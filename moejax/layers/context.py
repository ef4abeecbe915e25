"""The mesh, dtype and kernels that layers compute with, and the variables that they hold."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moejax.ops.registry import Kernels
from moejax.parallel.sharding import Axes, MeshLayout
from moejax.quant.tensor import QuantizedTensor


@dataclasses.dataclass(frozen=True)
class ModelContext:
    """The settings that a model family passes to each of its layers, without reading them.

    Attributes:
        mesh_layout: The mesh, and how logical axes map onto it.
        dtype: The dtype of weights, the KV cache and matmul operands. Accumulators, norms and the
            residual stream are always float32.
        kernels: Which kernels the ops may select.
    """

    mesh_layout: MeshLayout
    dtype: jnp.dtype
    kernels: Kernels

    def create_param(
        self, shape: tuple[int, ...], axes: Axes, dtype: DTypeLike | None = None
    ) -> nnx.Param:
        """Returns an abstract parameter, which has a shape, dtype and sharding but no values."""
        sharding = self.mesh_layout.get_sharding(*axes)
        abstract_value = jax.ShapeDtypeStruct(shape, dtype or self.dtype, sharding=sharding)
        return nnx.Param(abstract_value, axes=axes)

    def get_weight_specs(self, weight: Any, axes: Axes) -> Any:
        """Returns the `PartitionSpec` of a weight, or of each part of a quantized weight."""
        if not isinstance(weight, QuantizedTensor):
            return self.mesh_layout.get_spec(*axes)
        *stack_axes, input_axis, output_axis = axes[::-1] if weight.transposed else axes

        def get_part_spec(part_name: str, _: Any) -> jax.P:
            row_axis = None if part_name == "divisors" else input_axis
            return self.mesh_layout.get_spec(*stack_axes, row_axis, output_axis)

        return weight.map_parts(get_part_spec)


class QuantizedParam(nnx.Variable):
    """A quantized weight. It is not an `nnx.Param`, so `nnx.grad` treats it as frozen."""

    def expand(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Dequantizes the weight.

        Args:
            dtype: The dtype of the result.

        Returns:
            An array with the shape of the unquantized weight.
        """
        return self.get_value().dequantize(dtype)
