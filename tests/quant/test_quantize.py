"""The quantizer, and models in which every matrix is quantized."""

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.loading import shards
from moejax.loading.abstract import get_quantized_weights
from moejax.quant.quantize import quantize_weights
from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.pytree import get_variables
from tests.support.cases import FULL_QUANTIZATION_PLAN, TINY_DIRECTORY, make_prompts
from tests.support.helpers import assert_trees_equal, compile_step, get_float32_weights

OUT_FEATURES = 5


def dequantize_integer_codes(quantized):
    """Dequantizes an affine tensor by reading each column's bit stream as a Python integer."""
    scheme = quantized.scheme
    in_features, out_features = quantized.shape
    weights = np.empty((in_features, out_features))
    for column in range(out_features):
        stream = int.from_bytes(quantized.codes[:, column].tobytes(), "little")
        for row in range(in_features):
            level = (stream >> (row * scheme.bits)) % 2**scheme.bits - scheme.zero_point
            index = (row // scheme.group, column)
            bias = 0 if scheme.symmetric else float(quantized.biases[index])
            weights[row, column] = level * float(quantized.scales[index]) + bias
    return weights


def make_weights(distribution, in_features, seed):
    weights = np.random.default_rng(seed).normal(size=(in_features, OUT_FEATURES))
    match distribution:
        case "offset":
            weights += 9
        case "outlier":
            weights[0] *= 100
        case "constant":
            weights[:] = -3
        case "zero":
            weights *= 0
    return weights


def assign_weights(model, weights):
    for path, variable in get_variables(model).items():
        variable[...] = jnp.asarray(weights[path])


@given(
    bits=st.integers(2, 8),
    group_size=st.sampled_from([1, 9, 16, 32, 128]),
    symmetric=st.booleans(),
    num_groups=st.integers(1, 3),
    magnitude=st.sampled_from([1e-20, 1e-3, 1, 1e9]),
    distribution=st.sampled_from(["normal", "offset", "outlier", "constant", "zero"]),
    dtype=st.sampled_from([np.float32, ml_dtypes.bfloat16]),
)
def test_quantize_weights_bounds_and_reports_affine_error(
    bits, group_size, symmetric, num_groups, magnitude, distribution, dtype
):
    weights = (magnitude * make_weights(distribution, num_groups * group_size, bits)).astype(dtype)
    scheme = Scheme("affine", bits, group_size, symmetric)
    quantized, (squared_error, _) = quantize_weights(weights, scheme)
    original = weights.astype(np.float64)
    dequantized = dequantize_integer_codes(quantized)
    np.testing.assert_allclose(
        jax.jit(QuantizedTensor.dequantize)(quantized),
        dequantized,
        atol=1e-6 * np.abs(original).max(),
    )
    errors = dequantized - original
    if magnitude > 1e-9:
        assert squared_error == pytest.approx((errors**2).sum(), rel=1e-2, abs=1e-12 * magnitude**2)

    # The bound is half a step of min-max quantization, plus the rounding of the scale and bias.
    grouped_shape = (num_groups, group_size, OUT_FEATURES)
    groups = original.reshape(grouped_shape)
    max_abs = np.abs(groups).max(axis=1)
    if symmetric:
        step = max_abs / (2 ** (bits - 1) - 1)
    else:
        step = np.ptp(groups, axis=1) / (2**bits - 1)
    rms_error = np.sqrt((errors.reshape(grouped_shape) ** 2).mean(axis=1))
    assert (rms_error <= step / 2 + max_abs / 128).all()


@pytest.mark.parametrize(
    "scheme", [Scheme("affine", 4, 32), Scheme("affine", 4, 64, symmetric=False)], ids=str
)
def test_quantize_weights_has_lower_error_than_q4_0_at_same_size(scheme):
    weights = np.random.default_rng(0).standard_t(8, (256, 512)).astype(np.float32)
    ggml_type = gguf.GGMLQuantizationType.Q4_0
    q4_0_weights = gguf.dequantize(gguf.quantize(weights, ggml_type), ggml_type)
    _, (squared_error, _) = quantize_weights(weights.T, scheme)
    assert squared_error < ((q4_0_weights - weights) ** 2).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "mesh", "kernels"),
    [
        pytest.param("square", "data=1", "cpu", marks=pytest.mark.exhaustive),
        ("square", "expert=2,tensor=4", "portable"),
        pytest.param("granite", "data=2,tensor=2", "cpu", marks=pytest.mark.exhaustive),
        ("odd", "tensor=2", "cpu"),
    ],
)
def test_quantized_model_matches_dequantized_model(
    make_checkpoint, monkeypatch, case, mesh, kernels
):
    directory = make_checkpoint(case)
    options = {"dtype": "float32", "quantize": FULL_QUANTIZATION_PLAN}
    single_device_model = moejax.load(directory, mesh="data=1", **options)
    monkeypatch.setattr(shards, "_SLAB_BYTES", 2048)
    model = moejax.load(directory, mesh=mesh, kernels=kernels, **options)
    quantized_paths = list(get_quantized_weights(model))
    assert len(quantized_paths) == (17 if case == "granite" else 18)
    dequantized = get_float32_weights(model)
    assert_trees_equal(dequantized, get_float32_weights(single_device_model))

    reference_model = moejax.load(directory, mesh="data=1", dtype="float32")
    original = get_float32_weights(reference_model)
    error_sum = sum(((dequantized[path] - original[path]) ** 2).sum() for path in quantized_paths)
    weight_sum = sum((original[path] ** 2).sum() for path in quantized_paths)
    assert model.packing_error == pytest.approx(np.sqrt(error_sum / weight_sum), rel=1e-3)

    assign_weights(reference_model, dequantized)
    prompts = make_prompts(case)
    np.testing.assert_allclose(model(prompts), reference_model(prompts), atol=1e-3)
    completions = moejax.Engine(model).generate(prompts, max_tokens=4)
    assert completions == moejax.Engine(reference_model).generate(prompts, max_tokens=4)


@pytest.mark.slow
def test_gradients_propagate_through_quantized_layers():
    options = {"mesh": "data=1", "dtype": "float32"}
    quantized_model = moejax.load(TINY_DIRECTORY / "hf", quantize=FULL_QUANTIZATION_PLAN, **options)
    reference_model = moejax.load(TINY_DIRECTORY / "hf", **options)
    assign_weights(reference_model, get_float32_weights(quantized_model))

    @nnx.jit
    @nnx.grad
    def compute_gradients(model):
        return jnp.sin(model(np.arange(9)[None])).mean()

    actual, expected = (
        compute_gradients(model).model.layers[0].input_layernorm.kernel[...]
        for model in (quantized_model, reference_model)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_load_requantizes_only_to_fewer_bits(make_checkpoint):
    directory = make_checkpoint("mxfp4")

    def load_expert_weights(**options):
        weights = get_float32_weights(moejax.load(directory, **options))
        return weights["model/layers/0/mlp/experts/up_proj/kernel"]

    stored = load_expert_weights()
    assert_trees_equal(load_expert_weights(quantize="decoder=W8/g32"), stored)
    requantized, _ = quantize_weights(stored, Scheme("affine", 3, 32, symmetric=False))
    expected = np.asarray(requantized.dequantize())
    assert_trees_equal(load_expert_weights(quantize="decoder=W3/g32"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpu", "portable"])
def test_full_size_step_does_not_dequantize_whole_matrices(kernels):
    plan = "decoder=W3/g64 embed=W4/g64 lm_head=W8/g32/sym"
    config = moejax.GptOssConfig(num_hidden_layers=2)
    model = moejax.abstract_model(config, mesh="data=1", quantize=plan, kernels=kernels)
    temporary_bytes = compile_step(model, 1).memory_analysis().temp_size_in_bytes
    assert temporary_bytes < 150e6  # the dequantized LM head is 1.2 GB
