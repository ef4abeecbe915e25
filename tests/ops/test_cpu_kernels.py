"""Edge cases of the CPU kernels, and the op tests on other instruction sets and thread counts."""

import dataclasses
import functools
import platform
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.ops.cpu import dispatch
from moejax.ops.cpu.simd import CPU_FEATURES
from moejax.ops.matmul import grouped_matmul, reference_matmul
from moejax.ops.testing import compute_relative_error, make_matmul_inputs, make_quantized_weights
from moejax.quant.scheme import MXFP4, Scheme
from tests.support.helpers import run_python
from tests.support.kernels import expect_kernels

parametrize_dtype = pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float32], ids=["bf16", "f32"]
)


@parametrize_dtype
@pytest.mark.parametrize(
    "layout", ["unquantized", "transposed", MXFP4, Scheme("affine", 8, 32)], ids=str
)
@pytest.mark.parametrize("shape", [(100, 330), (128, 150), (32, 9001), (64, 15)], ids=str)
def test_matmul_kernel_matches_reference_for_each_row_count(dtype, layout, shape):
    x, weights, dense_weights, _ = make_matmul_inputs(layout, dtype, 52, 1, 1, *shape)
    multiply = jax.jit(
        functools.partial(grouped_matmul, transposed=layout == "transposed", kernels="cpu")
    )
    full_product = x.astype(np.float32) @ dense_weights[0].astype(np.float32)
    with expect_kernels(grouped_matmul="cpu_matmul"):
        for row_count in range(1, len(x) + 1):
            token_mask = np.arange(len(x))[:, None] < row_count
            actual = multiply(x, weights, np.where(token_mask, 0, -1))[:, 0]
            assert compute_relative_error(actual, np.where(token_mask, full_product, 0)) <= 1e-5


@parametrize_dtype
def test_matmul_kernel_handles_zero_and_extreme_scales(dtype):
    x, _, _, group_ids = make_matmul_inputs("unquantized", dtype, 70, 1, 1, 256, 128)
    weights, _ = make_quantized_weights(Scheme("affine", 4, 32), (1, 256, 128), "float32")
    scales = np.random.RandomState(0).choice([0, 1, -3, 1e-12, -1e-30, 1e20], weights.scales.shape)
    scales[..., 0] = 0
    weights = dataclasses.replace(weights, scales=scales.astype(np.float32))
    with expect_kernels(grouped_matmul="cpu_matmul"):
        actual = jax.jit(functools.partial(grouped_matmul, kernels="cpu"))(x, weights, group_ids)
    expected = reference_matmul(x, weights.dequantize(), group_ids)
    assert (abs(actual - expected) <= 1e-5 * abs(expected).max(axis=0)).all()


def test_disk_cache_key_depends_on_every_kernel_source(tmp_path, monkeypatch):
    directory = shutil.copytree(
        Path(dispatch.__file__).parent,
        tmp_path / "cpu",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(dispatch, "__file__", str(directory / "dispatch.py"))
    source_paths = list(directory.rglob("*.py"))
    hashes = {dispatch._hash_sources()}
    for path in source_paths:
        path.write_bytes(path.read_bytes() + b"\n")
        hashes.add(dispatch._hash_sources())
    assert len(hashes) == len(source_paths) + 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "thread_count"),
    [
        pytest.param("+avx512f", 3, marks=pytest.mark.exhaustive),
        pytest.param("+avx2,+fma", 16, marks=pytest.mark.exhaustive),
        ("+sse2", 1),
    ],
)
def test_kernels_pass_op_tests_on_other_instruction_sets(features, thread_count):
    if not CPU_FEATURES.issuperset(features.split(",")):
        pytest.skip(f"this processor does not support {features}")
    test_ids = [
        Path(__file__).with_name("test_matmul.py"),
        Path(__file__).with_name("test_attention.py"),
        Path(__file__).with_name("test_paged_attention.py"),
        Path(__file__).with_name("test_logit_threshold.py"),
        f"{__file__}::{test_matmul_kernel_matches_reference_for_each_row_count.__name__}",
    ]
    options = ["-n0", "-q", "-p", "no:cacheprovider", "-m", "", "-k", "cpu"]
    result = run_python(
        "-m",
        "pytest",
        *test_ids,
        *options,
        NUMBA_CPU_NAME="x86-64",
        NUMBA_CPU_FEATURES=features,
        NUMBA_NUM_THREADS=thread_count,
    )
    assert " passed" in result.stdout
