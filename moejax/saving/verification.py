"""Opens a save again before it is committed, and compares it with what was planned."""

import contextlib
from collections.abc import Iterator, Mapping

from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.formats.registry import WRITABLE_FORMATS
from moejax.checkpoint.metadata import apply_metadata
from moejax.checkpoint.tensor import LazyTensor
from moejax.errors import MoejaxError
from moejax.files.bucket import WritablePath
from moejax.files.io import read_bytes


def verify_checkpoint(
    directory: WritablePath,
    format: str,
    arrays: Mapping[str, ArraySpec],
    auxiliary_files: Mapping[str, bytes],
) -> None:
    """Raises `MoejaxError` unless `directory` holds `arrays` in `format`, and `auxiliary_files`.

    It compares names, shapes and dtypes and checks that every chunk exists. It decodes no weights.
    """
    with _report_failure():
        tensors = WRITABLE_FORMATS[format].read_index(directory, None).tensors
        _compare_headers(tensors, arrays)
        WRITABLE_FORMATS[format].check_chunks(directory, tensors, arrays)
        apply_metadata(directory, tensors)
    verify_files(directory, auxiliary_files)


def verify_files(directory: WritablePath, contents: Mapping[str, bytes]) -> None:
    """Raises `MoejaxError` unless each file named in `contents` has those bytes in `directory`."""
    with _report_failure():
        for name, content in contents.items():
            if read_bytes(directory / name) != content:
                raise MoejaxError(f"{name} differs from the {len(content)} bytes that were written")


def _compare_headers(tensors: Mapping[str, LazyTensor], arrays: Mapping[str, ArraySpec]) -> None:
    def describe_array(array: LazyTensor | ArraySpec | None) -> str:
        return "no tensor" if array is None else f"{array.dtype}{list(map(int, array.shape))}"

    for name in sorted(tensors.keys() | arrays.keys()):
        actual = describe_array(tensors.get(name))
        expected = describe_array(arrays.get(name))
        if actual != expected:
            raise MoejaxError(f"{name} is stored as {actual}, expected {expected}")


@contextlib.contextmanager
def _report_failure() -> Iterator[None]:
    try:
        yield
    except MoejaxError as error:
        raise MoejaxError(f"the save failed verification and replaced nothing: {error}") from error
