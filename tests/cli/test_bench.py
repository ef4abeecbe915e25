"""`moejax bench`."""

import json

import pytest

from moejax.cli.main import main
from tests.support.cases import TINY_DIRECTORY

OPTIONS = ["--mesh", "data=1", "--dtype", "float32", "--max-tokens", "6", "--prompt-tokens", "9"]


def test_bench_writes_and_measures_random_checkpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("moejax.tools.bench._PROBE_BYTES", 1 << 20)
    command = ["bench", str(tmp_path / "random"), *OPTIONS]
    write_options = ["--write-random", "--like", str(TINY_DIRECTORY / "hf")]
    assert main([*command, *write_options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["experts_woken_per_layer"] == 4
    # A step reads all the float32 weights except the embedding and half of the experts.
    unread_count = 512 * 64 + 4 * 4 * (3 * 64 * 48 + 48 + 48 + 64)
    step_gb = report["decode_gb_per_second"] / report["decode_tokens_per_second"]
    assert step_gb == pytest.approx(report["weights_gb"] - 4e-9 * unread_count)

    assert main(command) == 0
    assert "GB/s" in capsys.readouterr().out
    assert main([*command, *write_options]) == 1
    assert "not an empty directory" in capsys.readouterr().err
