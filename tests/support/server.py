"""Runs the server on a loopback port, and sends requests to it."""

import contextlib
import http.client
import json
import socket
import threading
import time

import pytest
import uvicorn

from moejax.server.app import create_app
from tests.support.helpers import ROOT

API_KEY = "sesame"
CHAT_PATH = "/v1/chat/completions"
COMPLETION_PATH = "/v1/completions"
SOURCE = ROOT / "checkpoints/tiny-gpt-oss"
MESSAGES = [{"role": "user", "content": "What is sorted?"}]
GREEDY_OPTIONS = {"model": "any", "temperature": 0, "max_tokens": 12}
LONG_REQUEST = {"prompt": "If", "max_tokens": 900, "ignore_eos": True}


@contextlib.contextmanager
def run_server(engine, **options):
    """Serves `engine` on a thread, and yields the port. `options` are passed to `create_app`."""
    defaults = {
        "max_tokens": 900,
        "max_body_bytes": 50_000,
        "max_queue_size": 12,
        "max_response_bytes": 10**9,
        "api_key": API_KEY,
    }
    app = create_app(engine, model_name="tiny", **defaults | options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def send_request(port, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    default_headers = {"content-type": "application/json", "authorization": f"Bearer {API_KEY}"}
    content = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, content, default_headers | headers)
    return contextlib.closing(connection)


def fetch_json(port, path, body=None, **headers):
    with send_request(port, path, body, **headers) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("timed out after 120 s waiting for the condition")
