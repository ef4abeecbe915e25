"""`moejax finetune`: validation before loading, and resuming a killed run."""

import datetime
import json
import signal
import subprocess
import sys
import types

import pytest

import moejax
from moejax.cli.main import main
from tests.support.helpers import assert_trees_equal, get_float32_weights
from tests.support.training import DATE, make_chat_record, write_records

TRAINING_OPTIONS = ["--mesh", "data=1", "--batch-size", "2", "--steps", "6", "--every", "2"]
# Runs the command on `DATE`, and kills it at the start of the fourth step.
KILLED_RUN_SCRIPT = """
import datetime, os, signal, sys, types
from moejax.cli.main import main
from moejax.tuning import run

class FixedDate(datetime.date):
    today = staticmethod(lambda: datetime.date(2025, 8, 5))

original_step = run.Trainer.step

def step_or_kill(trainer, batch):
    if trainer.steps == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_step(trainer, batch)

run.datetime = types.SimpleNamespace(date=FixedDate)
run.Trainer.step = step_or_kill
main(sys.argv[1:])
"""


class FixedDate(datetime.date):
    today = staticmethod(lambda: DATE)


@pytest.fixture
def run_failing_command(tokenizer_checkpoint_directory, tmp_path, capsys, monkeypatch):
    """A function that returns the error of a run, which must read no weights and write nothing."""
    monkeypatch.delattr("moejax.loading.restore.restore_params")

    def run_command(data, *options):
        arguments = [tokenizer_checkpoint_directory, data, tmp_path / "out", *options]
        assert main(["finetune", *map(str, arguments)]) == 1
        assert not list(tmp_path.glob("out*"))
        return capsys.readouterr().err

    return run_command


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b'{"text": "cut', " is not valid JSON"),
        (b'{"text": "caf\xe9"}', ""),
        (b'["text"]', ": a record is an object with one of"),
        (b'{"question": "a", "answer": "b"}', ": a record is an object with one of"),
        (b'{"text": ""}', ': "text" must be a string that is not empty'),
        (b'{"tokens": [1, 512]}', ": token id 512 is out of range"),
        (b'{"messages": "Hi"}', ': "messages" must be a list'),
        (b'{"messages": [{"role": "user", "content": "Hi"}]}', ": a conversation needs a message"),
        (b'{"messages": [{"from": "human", "value": "Hi"}]}', ": a message must have a role"),
        (
            json.dumps(make_chat_record("a" * 400, "b")).encode(),
            ": the conversation has 655 tokens, which exceeds length=512",
        ),
    ],
    ids=range(10),
)
def test_finetune_reports_line_of_invalid_record(
    run_failing_command, tmp_path, line, expected_message
):
    data = write_records(tmp_path / "data.jsonl")
    data.write_bytes(data.read_bytes() + b"\n" + line)
    assert f"line 23{expected_message}" in run_failing_command(data, "--length", 512)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--full", "--quantize", "mxfp4"], "quantized weights cannot be trained"),
        (["--full", "--rank", "4"], "--rank describes a new adapter"),
        (["--targets", "attention,mlp"], "the target 'mlp' matches nothing"),
        (["--optimizer", "adamz"], "optax has no optimizer 'adamz'"),
        (["--held-out", "1"], "held_out=1.0 (--held-out) must be a fraction"),
        (["--held-out", "nowhere.jsonl"], "nowhere.jsonl is missing"),
        (["--learning-rate", "0"], "learning_rate must be a number > 0"),
        (["--checkpoints", "."], "contains something other than a run's checkpoints"),
        (["--length", "1000000000"], "exceeds the model's context length"),
    ],
)
def test_finetune_rejects_invalid_options(run_failing_command, tmp_path, options, expected_message):
    assert expected_message in run_failing_command(write_records(tmp_path / "data.jsonl"), *options)


def test_finetune_checks_memory_before_loading(run_failing_command, tmp_path, monkeypatch):
    monkeypatch.setattr("moejax.tuning.trainer.get_min_free_bytes", lambda devices: 2e6)
    data = write_records(tmp_path / "data.jsonl")
    assert "the run is too large" in run_failing_command(data, "--full")


@pytest.mark.exhaustive
@pytest.mark.parametrize("full", [False, True])
def test_finetune_resumed_on_later_date_matches_uninterrupted_run(
    tokenizer_checkpoint_directory, tmp_path, capsys, monkeypatch, full
):
    source = tokenizer_checkpoint_directory

    def build_command(name):
        paths = [source, write_records(tmp_path / "data.jsonl"), tmp_path / name]
        parameter_options = ["--full"] if full else ["--rank", "2"]
        return ["finetune", *map(str, paths), *TRAINING_OPTIONS, *parameter_options, "--json"]

    def finish_run(name):
        assert main(build_command(name)) == 0
        output = capsys.readouterr()
        assert "held out" in output.err
        assert not (tmp_path / f"{name}.unfinished").exists()
        report = json.loads(output.out)
        destination = tmp_path / name
        model = moejax.load(destination) if full else moejax.load(source, adapter=destination)
        return report["training"], report["held_out"], get_float32_weights(model)

    killed = subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, *build_command("resumed")])
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / "resumed.unfinished/2").is_dir()
    assert main([*build_command("resumed"), "--learning-rate", "0.1"]) == 1
    assert "differs in its optimizer" in capsys.readouterr().err
    assert main([*build_command("resumed"), "--balance", "0.1"]) == 1
    assert "differs in its balance" in capsys.readouterr().err
    resumed = finish_run("resumed")

    monkeypatch.setattr("moejax.tuning.run.datetime", types.SimpleNamespace(date=FixedDate))
    assert_trees_equal(resumed, finish_run("uninterrupted"))
    _, held_out_losses, _ = resumed
    assert list(held_out_losses) == ["0", "2", "4", "6"]
    assert held_out_losses["6"] < held_out_losses["0"]
