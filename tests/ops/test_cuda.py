"""Properties of the programs that XLA compiles for an H100 from two full-size layers.

No test here runs a program, so none needs a GPU.
"""

import math
import re

import pytest

import moejax
from tests.support import h100
from tests.support.generation import build_abstract_step
from tests.support.kernels import expect_kernels

pytestmark = pytest.mark.cuda
all_backends = pytest.mark.parametrize("kernels", ["portable", "gpu"])


def compile_step(kernels, *, batch_size=1, query_len=1, device_count=1, num_experts=32, **options):
    config = moejax.GptOssConfig(num_hidden_layers=2, num_local_experts=num_experts)
    options = {"quantize": "mxfp4"} | options
    mesh = h100.make_mesh(device_count)
    model = moejax.abstract_model(config, mesh=mesh, kernels=kernels, **options)
    step, arguments = build_abstract_step(
        model, batch_size=batch_size, query_len=query_len, num_slots=32, capacity=4096
    )
    if kernels == "gpu":
        # The GPU kernel does not support the dense matmuls.
        expected = {
            "grouped_matmul": {"gpu_matmul", "xla"},
            "paged_attention": "gpu_paged_attention",
        }
    else:
        expected = {"grouped_matmul": "xla", "paged_attention": "xla"}
    with expect_kernels(**expected):
        lowered = step.lower(*arguments)
    return lowered.compile(h100.NO_AUTOTUNING)


@all_backends
@pytest.mark.parametrize("quantize", [None, "mxfp4"])
@pytest.mark.parametrize(("query_len", "max_bytes"), [(1, 100e6), (512, 400e6)])
def test_temporary_memory_scales_with_active_experts(kernels, quantize, query_len, max_bytes):
    """One stack of 128 experts takes 2.1 GB dequantized, and the full layer's keys take 134 MB."""
    step = compile_step(kernels, query_len=query_len, num_experts=128, quantize=quantize)
    assert step.memory_analysis().temp_size_in_bytes < max_bytes


@pytest.mark.parametrize(
    ("kernels", "batch_size", "dtype"),
    [
        ("portable", 1, "bfloat16"),
        ("portable", 8, "bfloat16"),
        ("gpu", 1, "float32"),
        ("gpu", 32, "bfloat16"),
    ],
)
def test_decode_step_has_no_host_synchronization(kernels, batch_size, dtype):
    hlo = compile_step(kernels, batch_size=batch_size, dtype=dtype).as_text()
    assert not re.search(r" (while|conditional)\(", hlo)


@all_backends
def test_decode_step_has_few_kernel_launches(kernels):
    entry_computation = compile_step(kernels).as_text().partition("\nENTRY")[2]
    assert 0 < len(re.findall(r" (?:fusion|custom-call|copy)\(", entry_computation)) <= 75


@all_backends
def test_collectives_on_eight_gpus_are_no_larger_than_logits(kernels):
    hlo = compile_step(kernels, device_count=8).as_text()
    shapes = re.findall(r"= \(?\w+\[([\d,]*)\]\S* (?:all-|collective-)", hlo)
    sizes = [math.prod(int(size) for size in shape.split(",") if size) for shape in shapes]
    assert sizes
    assert max(sizes) <= moejax.GptOssConfig().vocab_size
