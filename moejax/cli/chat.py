"""`moejax chat`."""

import contextlib
import itertools
import re
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from moejax.cli.checkpoint import open_checkpoint
from moejax.cli.console import StreamPrinter, print_dimmed_text, print_stderr
from moejax.cli.engine import load_engine, read_sampling_options, reject_unused_sampling_options
from moejax.cli.main import report_error
from moejax.errors import MoejaxError
from moejax.generation.engine import Engine
from moejax.generation.outputs import Completion
from moejax.loading.tokenizer import read_tokenizer
from moejax.parallel.devices import warn_if_accelerator_unused
from moejax.text.conversation import Conversation

type _Message = dict[str, str]

_MULTILINE_DELIMITER = '"""'
_HELP = (
    f"Ctrl-C stops a reply. {_MULTILINE_DELIMITER} starts and ends a multi-line message. "
    "/undo removes the last turn, /clear removes all turns, and /exit or Ctrl-D exits."
)


def run_command(options: Namespace) -> None:
    sampling_options = read_sampling_options(options)
    reject_unused_sampling_options(options)
    checkpoint = open_checkpoint(options)
    tokenizer = read_tokenizer(checkpoint, options.tokenizer)
    system_messages = [{"role": "system", "content": options.system}] if options.system else []
    # Rendering an empty turn validates the chat options before the weights are read.
    messages = [*system_messages, {"role": "user", "content": ""}]
    tokenizer.encode(
        Conversation.from_messages(messages, reasoning_effort=options.reasoning_effort)
    )
    warn_if_accelerator_unused()
    engine = load_engine(checkpoint, options, tokenizer)
    _run_chat_loop(engine, system_messages, sampling_options)


def _run_chat_loop(
    engine: Engine, system_messages: list[_Message], sampling_options: dict[str, Any]
) -> None:
    turns: list[list[_Message]] = []
    if sys.stdin.isatty():
        print_dimmed_text(_HELP)
    for text in _read_user_inputs():
        if text == "/exit":
            return
        if text == "/undo":
            del turns[-1:]
        elif text == "/clear":
            turns.clear()
        elif re.fullmatch(r"/[a-z?]+", text):
            print_dimmed_text(_HELP)
        else:
            user_message = {"role": "user", "content": text}
            messages = [*system_messages, *itertools.chain(*turns), user_message]
            try:
                reply = _stream_reply(engine, messages, sampling_options)
            except (MoejaxError, KeyboardInterrupt) as error:
                if not sys.stdin.isatty():
                    raise
                report_error(error)
            else:
                # A turn with no reply adds no messages, but /undo still counts it.
                assistant_message = {"role": "assistant", "content": reply}
                turns.append([user_message, assistant_message] if reply else [])


def _read_user_inputs() -> Iterator[str]:
    """Yields each non-empty message or slash command from standard input."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        import readline  # importing it gives `input` line editing and a history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    while True:
        try:
            text = _read_message()
        except EOFError:
            if is_interactive:
                print_stderr("")
            return
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            print_dimmed_text("\n/exit or Ctrl-D exits.")
        else:
            if text:
                yield text


def _read_message() -> str:
    """Reads one line, or all the lines between two multi-line delimiters."""
    text = _read_line("\n> ").removeprefix("\N{BYTE ORDER MARK}").strip()
    if not text.startswith(_MULTILINE_DELIMITER):
        return text
    text = text.removeprefix(_MULTILINE_DELIMITER)
    with contextlib.suppress(EOFError):
        while not text.rstrip().endswith(_MULTILINE_DELIMITER):
            text += "\n" + _read_line(". ")
    return text.rstrip().removesuffix(_MULTILINE_DELIMITER).strip("\n")


def _read_line(prompt: str) -> str:
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    return input(prompt if is_terminal else "").removesuffix("\r")


def _stream_reply(
    engine: Engine, messages: list[_Message], sampling_options: dict[str, Any]
) -> str:
    """Prints the reply as it is generated, then its statistics, and returns its text."""
    request_group = engine.prepare_request([messages], **sampling_options)
    printer = StreamPrinter()
    pieces = []
    with _cancel_request_on_sigint(request_group.cancel) as cancelled:
        for piece in request_group:
            printer.print_piece(piece)
            pieces.append(piece)
    print(flush=True)
    completion = Completion.from_pieces(pieces)
    statistics = engine.statistics
    fields = []
    if cancelled.is_set():
        fields.append("stopped")
    elif completion.finish_reason == "length":
        fields.append("truncated")
    fields.append(f"prefill {statistics.prefill.tokens} tokens, reused {statistics.reused}")
    speed = statistics.decode.tokens_per_second
    fields.append(f"generated {len(completion.tokens)} tokens at {speed:.1f} tokens/s")
    print_dimmed_text(f"[{'; '.join(fields)}]")
    return completion.text


@contextlib.contextmanager
def _cancel_request_on_sigint(cancel_request: Callable[[], None]) -> Iterator[threading.Event]:
    """Makes the first SIGINT call `cancel_request` and set the event, instead of raising.

    A KeyboardInterrupt during a step would lose the KV cache. A second SIGINT still raises one.
    """
    cancelled = threading.Event()

    def handle_sigint(*_: Any) -> None:
        cancelled.set()
        cancel_request()
        signal.signal(signal.SIGINT, previous_handler)

    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield cancelled
    finally:
        signal.signal(signal.SIGINT, previous_handler)
