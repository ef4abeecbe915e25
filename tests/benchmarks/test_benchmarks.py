"""What the benchmarks count and report, and the model file that they run."""

import numpy as np
import pytest

import moejax
from benchmarks.make_random_gguf import write_random_gguf
from benchmarks.report import ROOFLINE, Report
from benchmarks.roofline import count_step_flops
from moejax.ops.testing import compute_relative_error
from tests.support.helpers import get_float32_weights


def test_random_gguf_has_weights_of_random_model(tmp_path):
    config = moejax.GptOssConfig.tiny(intermediate_size=64)
    write_random_gguf(tmp_path / "random.gguf", config)
    model = moejax.load(tmp_path / "random.gguf", mesh="data=1")
    assert model.config.rope == config.rope
    expected_weights = get_float32_weights(moejax.random_model(config, mesh="data=1"))
    actual_weights = get_float32_weights(model)
    for path, expected in expected_weights.items():
        if expected.ndim == 3:  # the codes are in another order
            assert np.std(actual_weights[path]) == pytest.approx(np.std(expected), rel=0.05)
        else:
            assert compute_relative_error(actual_weights[path], expected) < 1 / 127


def test_count_step_flops_matches_20b_model_card():
    model = moejax.abstract_model(moejax.GptOssConfig(), mesh="data=1")
    first_step_flops = count_step_flops(model, 1, 0)
    assert first_step_flops / 2 == pytest.approx(3.61e9, rel=0.002)  # the active parameters
    key_count = 12 * 8192 + 12 * 127
    assert count_step_flops(model, 1, 8192) - first_step_flops == 4 * 64 * 64 * key_count


def test_report_compares_medians():
    report = Report()
    report.add_results("model", {"llama.cpp": {"decode": 4.0}, ROOFLINE: {"decode": 20.0}})
    for speed in (9.0, 30.0, 12.0):
        report.add_results("model", {"moejax": {"decode": speed}})
    expected_row = "| model | decode | 12 (9 to 30) | llama.cpp | 4 | 3.00 | 20 |"
    assert expected_row in report.format_table().splitlines()
