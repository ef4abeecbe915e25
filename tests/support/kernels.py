"""Assertions on which kernel ran, and the test parameters for a real accelerator."""

import contextlib

import jax
import pytest

from moejax.ops.registry import list_backends, record_kernels
from moejax.ops.testing import compute_relative_error

# Any selection other than `-m accelerator` forces the CPU.
_ACCELERATOR_MARKS = [
    pytest.mark.accelerator,
    pytest.mark.skipif("config.option.markexpr != 'accelerator'", reason="needs -m accelerator"),
]
ACCELERATOR_KERNELS = [
    pytest.param("accelerator-baseline", marks=_ACCELERATOR_MARKS),
    pytest.param("accelerator-custom", marks=_ACCELERATOR_MARKS),
]


def resolve_kernels(name):
    """Converts a test parameter to a `kernels` option.

    The baseline is the XLA fallback on a GPU, and JAX's own kernels on a TPU.
    """
    if not name.startswith("accelerator"):
        return name
    device = jax.devices()[0]
    assert device.platform != "cpu", "-m accelerator needs a GPU or a TPU, but JAX has only the CPU"
    return list_backends(device)[0 if name == "accelerator-baseline" else -1]


@contextlib.contextmanager
def expect_kernels(**expected_by_op):
    """Asserts that the calls of each op select exactly the given implementation, or set of them."""
    with record_kernels() as selections:
        yield
    for op_name, expected in expected_by_op.items():
        actual = {selection.implementation for selection in selections if selection.op == op_name}
        expected_names = {expected} if isinstance(expected, str) else expected
        assert actual == expected_names, f"{op_name} selected {actual}, expected {expected_names}"


def skip_unsupported_case(kernels, expected_kernel):
    """Ends a test whose assertions held for the fallback, so that it is not a kernel's pass."""
    if kernels != "portable" and expected_kernel == "xla":
        pytest.skip(f"not supported by kernels={kernels!r}; the XLA fallback ran and is correct")


def assert_close(actual, expected, tolerance):
    """Asserts a maximum relative error. Accelerators get the tolerances of `moejax check`."""
    if jax.default_backend() != "cpu":
        tolerance = max(2 * tolerance, 1e-4)
    assert compute_relative_error(actual, expected) <= tolerance
