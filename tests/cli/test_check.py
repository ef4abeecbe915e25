"""`moejax check` reports which implementation ran, and detects faulty or missing kernels."""

import dataclasses
import json

import jax.numpy as jnp
import pytest

import moejax
from moejax.cli import check as check_command
from moejax.cli.main import main
from moejax.ops import registry
from moejax.quant.scheme import MXFP4
from moejax.tools import check
from tests.support.cases import TINY_DIRECTORY


@pytest.fixture
def check_arguments(monkeypatch):
    """The command line of a check at the tiny checkpoint's sizes, with a short benchmark."""
    workload = {"batch_size": 2, "prompt_tokens": 9, "max_tokens": 3}
    monkeypatch.setattr("moejax.tools.bench._PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(check_command, "_WORKLOADS", [workload])
    return ["check", "--like", str(TINY_DIRECTORY / "hf"), "--mesh", "expert=2"]


@pytest.fixture
def replace_kernel(monkeypatch):
    """A function that replaces fields of one row of the kernel table for one test."""

    def replace_row(name, **fields):
        rows = [
            dataclasses.replace(kernel, **fields) if kernel.name == name else kernel
            for kernel in registry.KERNELS
        ]
        monkeypatch.setattr(registry, "KERNELS", rows)

    return replace_row


@pytest.fixture
def check_dense_matmul(monkeypatch):
    """A function that returns the result of the first dense matmul case on one backend."""

    def build_cases(config, _):
        return check._build_matmul_cases(config, jnp.float32, "unquantized", has_experts=False)

    monkeypatch.setattr(check, "_build_cases", build_cases)
    return lambda kernels: next(check.run_checks(moejax.GptOssConfig.tiny(), [kernels], None))


def get_kernel(name):
    return next(kernel for kernel in registry.KERNELS if kernel.name == name)


@pytest.mark.slow
def test_check_passes_and_benchmarks_kernels(check_arguments, capsys):
    assert main([*check_arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    results = report["checks"]
    assert {result["kernels"] for result in results} == {"portable", "cpu"}
    assert len(results) == 114
    assert all(result["passed"] for result in results)
    assert {result["status"] for result in results} == {"ok"}
    for result in results:
        assert (result["implementations"] == ["xla"]) == (result["kernels"] == "portable")
    [benchmark] = report["benchmarks"]
    assert benchmark["kernels"] == "cpu"
    assert benchmark["decode_tokens_per_second"] > 0


@pytest.mark.exhaustive
def test_check_reports_incorrect_kernel_and_compile_error(check_arguments, replace_kernel, capsys):
    run_matmul = get_kernel("cpu_matmul").run
    run_attention = get_kernel("cpu_paged_attention").run

    def run_incorrect_matmul(operands, interpret):
        output = run_matmul(operands, interpret)
        has_only_scales = operands.scales is not None and operands.biases is None
        return 1.01 * output if has_only_scales else output

    def run_failing_attention(operands, interpret):
        if len(operands.query_lens) == 9:
            raise NotImplementedError("no such layout")
        return run_attention(operands, interpret)

    replace_kernel("cpu_matmul", run=run_incorrect_matmul)
    replace_kernel("cpu_paged_attention", run=run_failing_attention)
    assert main(check_arguments) == 1
    captured = capsys.readouterr()
    failed_lines = [line for line in captured.out.splitlines() if line.startswith("FAILED")]
    assert all(line.split()[1] == "cpu" for line in failed_lines)
    assert "tokens/s" not in captured.out
    assert sum(f"{MXFP4} experts" in line for line in failed_lines) >= 6
    assert sum("no such layout" in line for line in failed_lines) == 2
    assert not any("unquantized" in line or "prefill" in line for line in failed_lines)
    assert "do not use --kernels cpu" in captured.err


def test_check_fails_if_expected_kernel_did_not_run(check_dense_matmul, replace_kernel):
    assert check_dense_matmul("cpu")["implementations"] == ["cpu_matmul"]
    replace_kernel("cpu_matmul", is_supported=lambda _: False)
    result = check_dense_matmul("cpu")
    assert not result["passed"]
    line = check_command._format_check_result(result)
    assert line.startswith("FAILED")
    assert line.endswith("the kernel cpu_matmul did not run  [xla]")


def test_check_reports_fallback_as_not_supported(check_dense_matmul):
    result = check_dense_matmul("tpu-interpreted")
    assert result["passed"]
    line = check_command._format_check_result(result)
    assert line.startswith("not supported")
    assert line.endswith("[xla]")
