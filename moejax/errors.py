"""The exceptions that moejax raises for invalid input."""

import contextlib
from collections.abc import Iterator

# The packages that each extra installs. Error messages suggest these instead of `moejax[extra]`,
# because they can be installed from PyPI however moejax itself was installed.
EXTRAS = {
    "audio": "av",
    "cuda": '"jax[cuda13]"',
    "image": "pillow pillow-heif",
    "plots": "matplotlib",
    "serve": "fastapi starlette uvicorn",
    "tpu": '"jax[tpu]"',
}


class MoejaxError(Exception):
    """An invalid checkpoint, option or input. The message names the cause."""


class PromptTooLongError(MoejaxError):
    """A prompt exceeds the context length."""


class InvalidSchemaError(MoejaxError):
    """A JSON schema cannot be compiled into a grammar for constrained decoding."""


class TruncatedFileError(MoejaxError):
    """A file ends before the requested byte range does."""


class DistributedError(MoejaxError):
    """An error that every process of a job raises, so that none blocks in a collective."""


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Converts a `ModuleNotFoundError` into a `MoejaxError` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MoejaxError(
            f"this needs moejax's {extra} extra ({error}): pip install {EXTRAS[extra]}"
        ) from error
