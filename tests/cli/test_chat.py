"""`moejax chat`, from a pipe and at a terminal."""

import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from moejax.cli.main import main
from moejax.generation.engine import Engine
from tests.support.helpers import ROOT

SOURCE = str(ROOT / "checkpoints/tiny-gpt-oss")
TIMEOUT_SECONDS = 180


def read_until_text(file_descriptor, pattern):
    """Reads from a terminal until the output matches `pattern`, and returns the match."""
    output = b""
    while not (match := re.search(pattern, output, re.DOTALL)):
        readable, _, _ = select.select([file_descriptor], [], [], TIMEOUT_SECONDS)
        assert readable, output
        output += os.read(file_descriptor, 4096)
    return match


@pytest.mark.slow
def test_chat_reads_turns_and_commands_from_pipe(monkeypatch, capsys):
    conversations = []
    original_prepare = Engine.prepare_request

    def record_conversation(engine, prompts, **settings):
        conversations.extend(prompts)
        return original_prepare(engine, prompts, **settings)

    monkeypatch.setattr(Engine, "prepare_request", record_conversation)
    stdin = '\ufeffOne\r\n\n"""Two\n  lines"""\n/undo\n/oops\nThree\n/clear\nFour\n/exit\nFive\n'
    monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
    options = ["--mesh=data=1", "--max-tokens=9", "--system=S", "--reasoning-effort=low"]
    assert main(["chat", SOURCE, *options]) == 0
    output = capsys.readouterr()
    first_reply = output.out.split("\n")[0]
    assert [[message["content"] for message in messages] for messages in conversations] == [
        ["S", "One"],
        ["S", "One", first_reply, "Two\n  lines"],
        ["S", "One", first_reply, "Three"],
        ["S", "Four"],
    ]
    assert first_reply
    assert int(re.findall(r"reused (\d+)", output.err)[1]) > 50


def test_chat_rejects_invalid_schema_before_loading(tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"type": "text"}')
    assert main(["chat", SOURCE, "--json-schema", str(tmp_path / "schema.json")]) == 1
    stderr = capsys.readouterr().err
    assert "schema.json cannot be used" in stderr
    assert "of weights" not in stderr


def test_chat_rejects_unsupported_reasoning_effort_before_loading(capsys):
    assert main(["chat", SOURCE, "--reasoning-effort", "none"]) == 1
    stderr = capsys.readouterr().err
    assert "always reasons" in stderr
    assert "of weights" not in stderr


@pytest.mark.slow
def test_sigint_stops_reply_and_keeps_cache(tmp_path):
    """The schema requires a very long reply, so the model is still generating at the signal."""
    schema = {"type": "array", "items": {"const": "abab"}, "minItems": 9999}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    options = ["--json-schema", str(tmp_path / "schema.json"), "--max-tokens", "99999"]
    parent_fd, child_fd = pty.openpty()
    command = [sys.executable, "-m", "moejax", "chat", SOURCE, *options]
    process = subprocess.Popen(command, stdin=child_fd, stdout=child_fd, stderr=child_fd)
    os.close(child_fd)
    try:
        read_until_text(parent_fd, rb"\n> ")
        for min_reused_count in (0, 50):
            os.write(parent_fd, b"Hello\n")
            read_until_text(parent_fd, rb"abab")
            process.send_signal(signal.SIGINT)
            match = read_until_text(parent_fd, rb"\[stopped; .*reused (\d+).*\n> ")
            assert int(match[1]) >= min_reused_count
        os.write(parent_fd, b"/exit\n")
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(parent_fd)
