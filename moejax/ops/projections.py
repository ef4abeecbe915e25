"""The fused op `multi_projection`: several dense projections of one input, such as q, k and v."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from moejax.ops.matmul import dense_matmul
from moejax.ops.operands import ProjectionWeights, declare_static_field, define_record
from moejax.ops.registry import Kernels, define_fused_op
from moejax.quant.tensor import QuantizedTensor


@define_record
class MultiProjectionOperands:
    """The operands of `multi_projection`.

    Attributes:
        x: The shared input.
        token_mask: False for padding tokens, whose results are only the bias.
        projections: The `[in_features, out_features]` weights of each projection.
        compute_dtype: The dtype of the activations in each matmul.
        out_dtype: The dtype of the results.
    """

    x: Float[Array, "num_tokens in_features"]
    token_mask: Bool[Array, " num_tokens"]
    projections: tuple[ProjectionWeights, ...]
    compute_dtype: DTypeLike = declare_static_field()
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)


def reference_multi_projection(
    operands: MultiProjectionOperands, kernels: Kernels
) -> tuple[Float[Array, "num_tokens _"], ...]:
    """Computes each projection with its own matmul, and returns the results in order."""

    def apply_matmul(x: Array, weight: Array | QuantizedTensor) -> Array:
        # Each matmul has its own cast, so that the gradients of `x` are summed in its dtype.
        x = x.astype(operands.compute_dtype)
        return dense_matmul(x, weight, operands.token_mask, kernels=kernels)

    def apply_projection(weights: ProjectionWeights) -> Array:
        output = apply_matmul(operands.x, weights.kernel)
        if weights.lora_a is not None and weights.lora_b is not None:
            lora_hidden = weights.lora_scale * apply_matmul(operands.x, weights.lora_a)
            output += apply_matmul(lora_hidden, weights.lora_b)
        if weights.bias is not None:
            output += weights.bias
        return output.astype(operands.out_dtype)

    return tuple(apply_projection(weights) for weights in operands.projections)


multi_projection = define_fused_op("multi_projection", reference_multi_projection)
