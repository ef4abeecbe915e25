"""`moejax serve`."""

import asyncio
import contextlib
import ipaddress
import os
import signal
import socket
import threading
import warnings
from argparse import Namespace
from types import FrameType

from tqdm import tqdm

from moejax.cli.checkpoint import open_checkpoint
from moejax.cli.console import print_stderr
from moejax.cli.engine import load_engine
from moejax.errors import MoejaxError, require_extra
from moejax.generation.config import EngineConfig
from moejax.loading.tokenizer import read_tokenizer
from moejax.parallel.devices import warn_if_accelerator_unused
from moejax.utils.validation import validate_integer

with require_extra("serve"):
    import uvicorn
    from starlette.applications import Starlette

    from moejax.server.app import create_app

_GRACE_SECONDS = 5  # for requests that are in flight when the server is stopped
_FLUSH_SECONDS = 1  # after that, for their errors to be sent


def run_command(options: Namespace) -> None:
    """Validates the options and binds the port, and only then loads the model and serves it."""
    # tqdm's default lock is a semaphore, which is reported as leaked when a signal ends the server.
    tqdm.set_lock(threading.RLock())
    api_key = _get_api_key(options)
    checkpoint = open_checkpoint(options)
    max_context = checkpoint.config.max_position_embeddings
    validate_integer("--context", options.context or max_context, minimum=2, maximum=max_context)
    tokenizer = read_tokenizer(checkpoint, options.tokenizer)
    with _bind_socket(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        if not is_loopback and not api_key:
            warnings.warn("anyone who reaches this port can use it: set --api-key", stacklevel=1)
        warn_if_accelerator_unused()
        config = EngineConfig(
            batch_size=options.batch_size,
            context=options.context,
            cache_tokens=options.cache_tokens or "max",
        )
        engine = load_engine(checkpoint, options, tokenizer, config)
        if options.warm_up:
            engine.warm_up(progress=True)
        # JSON cannot carry the bytes of a path that is not UTF-8.
        model_name = (options.name or options.source).encode(errors="backslashreplace").decode()
        app = create_app(
            engine,
            model_name=model_name,
            max_tokens=options.max_tokens or max_context,
            max_body_bytes=options.max_body,
            max_queue_size=options.queue,
            max_response_bytes=options.max_response_memory,
            api_key=api_key,
            is_loopback=is_loopback,
        )
        server = _Server(app)
        listener.listen(server.config.backlog)
        host = f"[{address}]" if ":" in address else address
        print_stderr(
            f"serving {engine.batch_size} sequences of up to {engine.max_model_len} tokens, with a "
            f"KV cache of {engine.cache_tokens} tokens, at http://{host}:{port}/v1"
        )
        server.run([listener])


def _get_api_key(options: Namespace) -> str | None:
    api_key = os.environ.get("MOEJAX_API_KEY") if options.api_key is None else options.api_key
    if api_key is None:
        return None
    if not api_key.strip():
        raise MoejaxError("the API key is empty")
    return api_key.strip()


class _Server(uvicorn.Server):
    """Ends requests by closing their connections, since uvicorn logs a task that it cancels."""

    def __init__(self, app: Starlette) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning"))
        self._app = app
        self._grace_period_ended = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the shutdown. A second signal ends the grace period, and a third the process."""
        if self._grace_period_ended.is_set():
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        elif self.should_exit:
            self._grace_period_ended.set()  # uvicorn's polling wakes the event loop
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        abort_task = asyncio.create_task(self._abort_requests())
        await super().shutdown(sockets)
        abort_task.cancel()

    async def _abort_requests(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._grace_period_ended.wait(), _GRACE_SECONDS)
        self._app.state.worker.abort_all_requests()
        await asyncio.sleep(_FLUSH_SECONDS)
        # These clients are still uploading, or are not reading their responses.
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _bind_socket(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a connection is refused until the model has loaded."""
    validate_integer("--port", port, minimum=0, maximum=65535)
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = candidates[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise MoejaxError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    except UnicodeError as error:
        raise MoejaxError(f"cannot listen on {host}: it is not a valid host name") from error
    return listener
