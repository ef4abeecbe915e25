"""Every implementation of `grouped_matmul` matches the reference implementation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.ops.matmul import grouped_matmul, reference_matmul
from moejax.ops.operands import MatmulOperands
from moejax.ops.testing import (
    get_expected_matmul_kernel,
    make_matmul_inputs,
    make_quantized_weights,
)
from moejax.ops.xla import matmul as xla_matmul
from moejax.quant.scheme import MXFP4, NVFP4, SUPPORTED_BITS, Scheme
from tests.support.helpers import INTERPRETED_KERNELS
from tests.support.kernels import (
    ACCELERATOR_KERNELS,
    assert_close,
    expect_kernels,
    skip_unsupported_case,
)

BACKENDS = [*map(pytest.param, ["cpu", "portable"]), *INTERPRETED_KERNELS, *ACCELERATOR_KERNELS]
all_backends = pytest.mark.parametrize("kernels", BACKENDS, indirect=True)
compiled_backends = pytest.mark.parametrize(
    "kernels", ["cpu", "portable", *ACCELERATOR_KERNELS], indirect=True
)
all_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32], ids=["bf16", "f32"])

SCHEMES_AND_SCALE_DTYPES = [
    (NVFP4, None),
    *((Scheme("affine", bits, 64, symmetric=False), jnp.bfloat16) for bits in SUPPORTED_BITS),
    (Scheme("affine", 4, 32), jnp.float16),  # Q4_0
    (Scheme("affine", 8, 32), jnp.float16),  # Q8_0
    (Scheme("affine", 6, 16), jnp.float32),  # Q6_K
    (Scheme("affine", 3, 48, symmetric=False), jnp.float16),
    (Scheme("affine", 5, 9, symmetric=False), jnp.float32),
]


def compute_gradients(matmul, x, weights, group_ids, out_features, argnums):
    """Returns the gradients of a loss whose output gradient is exact in bfloat16."""
    shape = (*group_ids.shape, out_features)
    d_output = np.random.default_rng(2).integers(-9, 10, shape).astype("f4")

    def compute_loss(x, weights):
        return (matmul(x, weights, group_ids) * d_output).sum()

    return jax.jit(jax.grad(compute_loss, argnums))(x, weights)


MATMUL_SIZES = [  # num_tokens, top_k, num_groups, in_features, out_features
    (1, 4, 3, 2880, 2880),  # A decode step at gpt-oss's size, split among threads.
    (3, 1, 1, 51, 33),  # Smaller than a tile.
    (1, 3, 16, 600, 100),  # Too few rows to sort.
    (9, 1, 1, 1099, 8333),  # Few rows, unaligned sizes, several column blocks and panels.
    (40, 3, 12, 96, 70),  # Groups of every size up to a tile.
    (800, 1, 1, 170, 300),  # More rows than one task takes.
]


def list_matmul_cases():
    """The GPU interpreter takes a minute for a large size, so those cases are exhaustive."""
    cases = []
    for backend, sizes in itertools.product(BACKENDS, MATMUL_SIZES):
        [kernels] = backend.values
        is_large = kernels == "gpu-interpreted" and max(sizes) >= 800
        marks = [*backend.marks, *([pytest.mark.exhaustive] if is_large else [])]
        cases.append(pytest.param(kernels, sizes, marks=marks, id=f"{sizes}-{kernels}"))
    return cases


@all_dtypes
@pytest.mark.parametrize("layout", ["unquantized", "transposed", MXFP4], ids=str)
@pytest.mark.parametrize(("kernels", "sizes"), list_matmul_cases(), indirect=["kernels"])
def test_matmul_matches_numpy(kernels, dtype, layout, sizes):
    x, weights, float_weights, group_ids = make_matmul_inputs(layout, dtype, *sizes)
    op = functools.partial(grouped_matmul, transposed=layout == "transposed", kernels=kernels)
    expected_kernel = get_expected_matmul_kernel(kernels, layout, sizes[2:])
    with expect_kernels(grouped_matmul=expected_kernel):
        actual = jax.jit(op)(x, weights, group_ids)
    products = np.einsum("ti,gio->tgo", x.astype("f4"), float_weights.astype("f4"), optimize=True)
    num_groups = len(float_weights)
    selected_products = products[np.arange(len(x))[:, None], group_ids % num_groups]
    is_in_range = (group_ids >= 0) & (group_ids < num_groups)
    assert_close(actual, np.where(is_in_range[..., None], selected_products, 0), 1e-5)
    skip_unsupported_case(kernels, expected_kernel)


@pytest.mark.slow
@compiled_backends
@all_dtypes
@pytest.mark.parametrize(
    ("scheme", "scale_dtype"),
    SCHEMES_AND_SCALE_DTYPES,
    ids=[str(scheme) for scheme, _ in SCHEMES_AND_SCALE_DTYPES],
)
def test_matmul_matches_reference_for_each_scheme(kernels, dtype, scheme, scale_dtype):
    for sizes in [(5, 2, 3, 700, 210), (190, 1, 1, 300, 70)]:  # The GEMV and the GEMM paths.
        x, _, _, group_ids = make_matmul_inputs("unquantized", dtype, *sizes)
        weights, float_weights = make_quantized_weights(scheme, sizes[2:], scale_dtype)
        op = jax.jit(functools.partial(grouped_matmul, kernels=kernels))
        expected_kernel = get_expected_matmul_kernel(kernels, scheme, sizes[2:])
        with expect_kernels(grouped_matmul=expected_kernel):
            actual = op(x, weights, group_ids)
        # The kernel is exact. The fallback rounds dequantized affine weights to `dtype`.
        is_exact = dtype == jnp.float32 or scheme == NVFP4 or expected_kernel == "cpu_matmul"
        expected = jax.jit(reference_matmul)(x, float_weights, group_ids)
        assert_close(actual, expected, 1e-5 if is_exact else 2**-8)
    skip_unsupported_case(kernels, expected_kernel)


@pytest.mark.parametrize("layout", ["unquantized", NVFP4], ids=str)
def test_matmul_rounds_float32_result_to_out_dtype(layout):
    x, weights, _, group_ids = make_matmul_inputs(layout, jnp.float32, 3, 1, 1, 32, 16)
    actual = grouped_matmul(x, weights, group_ids, out_dtype=jnp.bfloat16)
    assert actual.dtype == jnp.bfloat16
    np.testing.assert_array_equal(actual, grouped_matmul(x, weights, group_ids).astype("bfloat16"))


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
@pytest.mark.parametrize("layout", ["unquantized", MXFP4], ids=str)
@pytest.mark.parametrize("sizes", [(2, 3, 12), (40, 3, 12), (1, 1, 1)], ids=str)
def test_xla_fallback_matches_reference_when_specialized_for_accelerator(backend, layout, sizes):
    x, weights, float_weights, group_ids = make_matmul_inputs(layout, jnp.bfloat16, *sizes, 96, 170)
    is_quantized = layout == MXFP4
    operands = MatmulOperands(
        x=x,
        group_ids=group_ids.ravel(),
        weights=weights.codes if is_quantized else weights,
        scales=weights.scales if is_quantized else None,
        scheme=MXFP4 if is_quantized else None,
    )
    actual = jax.jit(xla_matmul.grouped_matmul, static_argnums=1)(operands, backend)
    expected = reference_matmul(x, float_weights, group_ids)
    assert_close(actual.reshape(*group_ids.shape, 170), expected, 1e-5)


@pytest.mark.slow
@all_backends
@pytest.mark.parametrize("layout", ["unquantized", "transposed", MXFP4, NVFP4], ids=str)
def test_matmul_gradients_and_vmap_match_reference(kernels, layout):
    shape = (5, 40, 33)
    x, weights, float_weights, group_ids = make_matmul_inputs(layout, jnp.float32, 9, 2, *shape)
    op = functools.partial(grouped_matmul, transposed=layout == "transposed", kernels=kernels)
    is_quantized = isinstance(layout, Scheme)

    def differentiate_matmul(matmul, weights):
        def compute_loss(x, weights):
            return jnp.sin(matmul(x, weights, group_ids) / 50).sum()

        return jax.jit(jax.grad(compute_loss, (0,) if is_quantized else (0, 1)))(x, weights)

    forward_kernel = get_expected_matmul_kernel(kernels, layout, shape)
    backward_kernel = get_expected_matmul_kernel(kernels, layout, shape, is_backward=True)
    with expect_kernels(grouped_matmul={forward_kernel, backward_kernel}):
        actual = differentiate_matmul(op, weights)
    expected = differentiate_matmul(reference_matmul, float_weights)
    assert_close(actual[0], expected[0], 1e-5)
    if not is_quantized:
        assert_close(actual[1].mT if layout == "transposed" else actual[1], expected[1], 1e-5)
    with expect_kernels(grouped_matmul=forward_kernel):
        mapped = jax.vmap(op, (1, None, None))(np.stack([x, 2 * x], axis=1), weights, group_ids)
    assert_close(mapped[1], reference_matmul(2 * x, float_weights, group_ids), 1e-5)
    skip_unsupported_case(kernels, backward_kernel if forward_kernel == "xla" else forward_kernel)


@pytest.mark.parametrize("trained_indices", [(0, 2), (1, 3)])
def test_trained_weights_get_gradients_among_frozen_weights_of_same_shape(trained_indices):
    x, weights, _, group_ids = make_matmul_inputs("unquantized", jnp.float32, 5, 1, 1, 24, 24)
    argnums = (0, *(1 + index for index in trained_indices))

    def differentiate_chain(matmul):
        def compute_loss(x, *layer_weights):
            for weights in layer_weights:
                x = matmul(x, weights, np.zeros_like(group_ids))[:, 0]
            return jnp.sin(x).sum()

        return jax.jit(jax.grad(compute_loss, argnums))(x, *[weights / 24] * 4)

    actual_gradients = differentiate_chain(grouped_matmul)
    expected_gradients = differentiate_chain(reference_matmul)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(actual, expected, 1e-5)


@compiled_backends
@all_dtypes
@pytest.mark.parametrize(
    "sizes",
    [
        (300, 3, 2, 130, 530),  # Larger on every axis than a tile of the weight gradient.
        (90, 2, 40, 300, 8),  # LoRA's two factors, with some experts inactive.
        (90, 2, 40, 8, 300),
        (70, 1, 1, 90, 70),
    ],
    ids=str,
)
def test_unquantized_weight_gradients_match_reference(kernels, dtype, sizes):
    x, weights, _, group_ids = make_matmul_inputs("unquantized", dtype, *sizes)
    arguments = (group_ids, sizes[-1], (0, 1))
    op = functools.partial(grouped_matmul, kernels=kernels)
    input_kernel = get_expected_matmul_kernel(kernels, "unquantized", sizes[2:], is_backward=True)
    weight_kernel = "cpu_weight_grad" if kernels == "cpu" else "xla"
    with expect_kernels(grouped_matmul=input_kernel, grouped_matmul_weight_grad=weight_kernel):
        actual_gradients = compute_gradients(op, x, weights, *arguments)
    expected_gradients = compute_gradients(
        reference_matmul, x.astype("f4"), weights.astype("f4"), *arguments
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        # Each gradient is rounded to its operand's dtype.
        assert_close(actual, expected, 1e-5 if dtype == jnp.float32 else 2**-8)
    skip_unsupported_case(kernels, weight_kernel)


@pytest.mark.slow
@compiled_backends
@all_dtypes
@pytest.mark.parametrize(
    ("scheme", "scale_dtype"), [(MXFP4, None), *SCHEMES_AND_SCALE_DTYPES[::3]], ids=str
)
def test_input_gradients_match_reference_for_quantized_weights(kernels, dtype, scheme, scale_dtype):
    shape = (2, 330, 210)
    x, _, _, group_ids = make_matmul_inputs("unquantized", dtype, 300, 2, *shape)
    weights, float_weights = make_quantized_weights(scheme, shape, scale_dtype)
    op = functools.partial(grouped_matmul, kernels=kernels)
    expected_kernel = get_expected_matmul_kernel(kernels, scheme, shape, is_backward=True)
    with expect_kernels(grouped_matmul=expected_kernel):
        actual = compute_gradients(op, x, weights, group_ids, 210, 0)
    expected = compute_gradients(reference_matmul, x.astype("f4"), float_weights, group_ids, 210, 0)
    # In bfloat16, both the dequantized weights and the result are rounded.
    assert_close(actual, expected, 1e-5 if dtype == jnp.float32 else 2**-7)
    skip_unsupported_case(kernels, expected_kernel)
