"""The server as a process: its startup, memory limits and shutdown."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support.chat_cases import (
    build_reference_chain,
)
from tests.support.server import (
    API_KEY,
    CHAT_PATH,
    COMPLETION_PATH,
    GREEDY_OPTIONS,
    LONG_REQUEST,
    MESSAGES,
    SOURCE,
    fetch_json,
    send_request,
    wait_until,
)


@pytest.mark.slow
def test_serve_command_listens_on_loopback_until_interrupted():
    options = ["--port", "0", "--batch-size", "1", "--no-warm-up", "--name", "tiny"]
    command = [sys.executable, "-m", "moejax", "serve", str(SOURCE), *options]
    environment = os.environ | {"MOEJAX_API_KEY": API_KEY}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("serving"))
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])
            assert fetch_json(port, "/v1/models", authorization="")[0] == 401
            fields = GREEDY_OPTIONS | {"prompt": "If the file does not", "max_tokens": 1}
            assert fetch_json(port, COMPLETION_PATH, fields)[1]["choices"][0]["text"] == " exist"
            with send_request(
                port, COMPLETION_PATH, LONG_REQUEST | {"max_tokens": 9999, "n": 200, "stream": True}
            ) as connection:
                response = connection.getresponse()
                server.send_signal(signal.SIGINT)
                assert b"the server was stopped" in response.read()
        except BaseException:
            server.kill()
            raise
        assert "Traceback" not in server.stderr.read()


@contextlib.contextmanager
def start_server_process():
    """Yields `moejax serve` and its port. It is killed after 120 s, or at the end of the block."""
    command = [sys.executable, "-m", "moejax", "serve", str(SOURCE), "--port=0", "--no-warm-up"]
    # A shell's background job ignores SIGINT, and the server would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        timer = threading.Timer(120, server.kill)
        timer.start()
        try:
            line = next(line for line in server.stderr if line.startswith("serving"))
            yield server, int(re.search(r":(\d+)/v1", line)[1])
        finally:
            timer.cancel()
            server.kill()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's rlimit")
def test_oversized_requests_are_rejected_under_a_memory_cap():
    chain = build_reference_chain(1500)
    response_format = {"type": "json_schema", "json_schema": {"name": "chain", "schema": chain}}
    strict_tool = {"name": "chain", "parameters": chain, "strict": True}
    scoring = {"prompt": [10] * 100_000, "n": 272, "echo": True, "logprobs": 20, "max_tokens": 0}
    requests = [
        (COMPLETION_PATH, {"prompt": "a", "response_format": response_format}, "too deep"),
        (CHAT_PATH, {"messages": MESSAGES, "tools": [strict_tool]}, "too deep"),
        (COMPLETION_PATH, scoring, "--max-response-memory"),
        (COMPLETION_PATH, scoring | {"stream": True}, "--max-response-memory"),
    ]
    with start_server_process() as (server, port):
        process = psutil.Process(server.pid)
        max_data_bytes = process.memory_info().data + (512 << 20)
        process.rlimit(psutil.RLIMIT_DATA, (max_data_bytes, max_data_bytes))
        for path, body, message in requests:
            status, reply = fetch_json(port, path, body)
            assert status == 400
            assert message in reply["error"]["message"]
        # The prompt tokens of an lm-eval batch are within the default limit.
        batch = {"prompt": [[10] * 4096] * 32, "echo": True, "logprobs": 10, "max_tokens": 1}
        with send_request(port, COMPLETION_PATH, batch | {"stream": True}) as connection:
            assert connection.getresponse().status == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "return_code"),
    [([signal.SIGTERM], -signal.SIGTERM), ([signal.SIGINT, signal.SIGINT], 130)],
)
def test_shutdown_during_an_upload_prints_no_traceback(signals, return_code):
    def is_port_closed(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    with start_server_process() as (server, port):
        with send_request(port, CHAT_PATH, b'{"mess', **{"content-length": "99"}):
            assert fetch_json(port, "/health")[0] == 200
        with send_request(port, CHAT_PATH, b'{"mess', **{"content-length": "99"}):
            assert fetch_json(port, "/health")[0] == 200
            for signal_number in signals:
                server.send_signal(signal_number)
                wait_until(lambda: is_port_closed(port))
            assert server.stderr.read().strip() in ("", "moejax: interrupted")
        assert server.wait() == return_code
