"""Backend resolution, the reports of which kernel ran, and the replacement of fused ops."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.ops import registry
from moejax.ops.add_norm import reference_add_and_normalize
from moejax.ops.cached_attention import reference_attend_with_cache
from moejax.ops.kernel_table import Kernel
from moejax.ops.matmul import grouped_matmul
from moejax.ops.moe import reference_moe_mlp
from moejax.ops.projections import reference_multi_projection
from moejax.ops.registry import (
    KernelSelection,
    list_backends,
    record_kernels,
    require_kernels,
    resolve_backend,
)
from moejax.ops.testing import make_matmul_inputs
from moejax.quant.scheme import Scheme
from tests.support.cases import TINY_DIRECTORY
from tests.support.kernels import expect_kernels

UNSUPPORTED_SCHEME = Scheme("affine", 4, 8)  # The CPU kernel needs groups of 16.


def make_gpu(device_kind, compute_capability):
    return types.SimpleNamespace(
        platform="gpu", device_kind=device_kind, compute_capability=compute_capability
    )


def run_matmul(layout, kernels):
    x, weights, _, group_ids = make_matmul_inputs(layout, jnp.float32, 2, 1, 1, 32, 16)
    return grouped_matmul(x, weights, group_ids, kernels=kernels)


@pytest.fixture
def register_fake_kernel(monkeypatch):
    """A function that adds a CPU row, named "fake", to the kernel table for one test."""

    def add_row(op_name, run, is_supported=lambda _: True):
        kernel = Kernel(
            name="fake",
            op=op_name,
            backend="cpu",
            is_supported=is_supported,
            run=lambda operands, _: run(operands),
        )
        monkeypatch.setattr(registry, "KERNELS", [kernel, *registry.KERNELS])

    return add_row


def test_only_hopper_gets_gpu_kernels():
    hopper = make_gpu("H100", "9.0")
    assert resolve_backend("auto", hopper) == "gpu"
    assert resolve_backend("gpu", hopper) == "gpu"
    assert resolve_backend("portable", hopper) == "portable"
    assert list_backends(hopper) == ["portable", "gpu"]
    for device in (make_gpu("A100", "8.0"), make_gpu("B200", "10.0")):
        assert list_backends(device) == ["auto"]
        assert resolve_backend("auto", device) == "auto"
        with pytest.warns(UserWarning, match=f"{device.device_kind} uses the XLA fallback"):
            assert resolve_backend("gpu", device) == "portable"


@pytest.mark.parametrize("kernels", ["gpu", "tpu"])
def test_load_rejects_kernels_of_another_platform(kernels):
    with pytest.raises(moejax.MoejaxError, match=f"kernels='{kernels}' cannot run on .* cpu"):
        moejax.load(TINY_DIRECTORY / "hf", kernels=kernels)


def test_record_kernels_reports_function_that_was_already_compiled():
    run = jax.jit(lambda: run_matmul("unquantized", "cpu"))
    run()
    for _ in range(2):
        with record_kernels() as selections:
            run()
        assert selections == [KernelSelection("grouped_matmul", "cpu_matmul", is_fallback=False)]


def test_record_kernels_reports_fallback_and_rejecting_kernel():
    with record_kernels() as selections:
        run_matmul(UNSUPPORTED_SCHEME, "cpu")
    assert selections == [KernelSelection("grouped_matmul", "xla", True, ("cpu_matmul",))]


def test_require_kernels_raises_if_kernel_rejects_operands():
    run_matmul(UNSUPPORTED_SCHEME, "cpu")  # A cached lowering must not hide the fallback.
    with require_kernels():
        run_matmul("unquantized", "cpu")
        run_matmul("unquantized", "portable")
        with pytest.raises(moejax.MoejaxError, match="fell back to xla: .* by cpu_matmul"):
            run_matmul(UNSUPPORTED_SCHEME, "cpu")


def test_require_kernels_raises_if_named_op_has_no_kernel():
    with require_kernels("grouped_matmul"), pytest.raises(moejax.MoejaxError, match="no kernel"):
        run_matmul("unquantized", "portable")


def test_require_kernels_rejects_unknown_op():
    with pytest.raises(moejax.MoejaxError, match="unknown op 'matmul'"), require_kernels("matmul"):
        pass


def test_expect_kernels_fails_if_kernel_did_not_run():
    with pytest.raises(AssertionError, match="xla"), expect_kernels(grouped_matmul="cpu_matmul"):
        run_matmul(UNSUPPORTED_SCHEME, "cpu")


@pytest.mark.parametrize("mesh", ["data=1", pytest.param("expert=2", marks=pytest.mark.slow)])
def test_fused_kernel_replaces_forward_pass_while_reference_gives_gradients(
    register_fake_kernel, mesh
):
    config = moejax.GptOssConfig.tiny(num_hidden_layers=1)
    model = moejax.random_model(config, mesh=mesh, dtype="float32", kernels="cpu")
    moe = model.model.layers[0].mlp
    x = np.random.default_rng(0).standard_normal((3, config.hidden_size), np.float32)
    run_forward = jax.jit(lambda moe: moe(x))
    run_backward = jax.jit(nnx.grad(lambda moe: jnp.sin(moe(x)).sum()))
    expected_output = run_forward(moe)
    expected_gradients = run_backward(moe)

    register_fake_kernel("moe_mlp", lambda operands: 2 * reference_moe_mlp(operands, "cpu"))
    with expect_kernels(moe_mlp="fake"):
        output = run_forward(moe)
    with expect_kernels(moe_mlp="reference"):
        gradients = run_backward(moe)
    np.testing.assert_allclose(output, 2 * expected_output, rtol=1e-5, atol=1e-6)
    assert_equal_arrays = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(assert_equal_arrays, gradients, expected_gradients)


def test_fused_op_runs_reference_if_kernel_rejects_operands(register_fake_kernel, tiny_model):
    moe = tiny_model.model.layers[0].mlp
    x = np.ones((1, tiny_model.config.hidden_size), np.float32)
    moe.experts.context = dataclasses.replace(moe.experts.context, kernels="cpu")
    run_forward = jax.jit(lambda moe: moe(x))
    expected = run_forward(moe)
    register_fake_kernel("moe_mlp", run=None, is_supported=lambda _: False)
    with expect_kernels(moe_mlp="reference"):
        np.testing.assert_array_equal(run_forward(moe), expected)


@pytest.mark.slow
def test_generation_selects_kernel_of_every_fused_op(register_fake_kernel, tiny_golden):
    references = {
        "moe_mlp": reference_moe_mlp,
        "attend_with_cache": reference_attend_with_cache,
        "add_and_normalize": reference_add_and_normalize,
        "multi_projection": reference_multi_projection,
    }
    for op_name, reference in references.items():
        register_fake_kernel(op_name, functools.partial(reference, kernels="cpu"))
    model = moejax.load(TINY_DIRECTORY / "hf", mesh="tensor=2", dtype="float32", kernels="cpu")
    with expect_kernels(**dict.fromkeys(references, "fake")):
        [completion] = moejax.Engine(model).generate(tiny_golden["input_ids"][:1], max_tokens=3)
    assert completion.tokens == tiny_golden["greedy"][0, :3].tolist()
