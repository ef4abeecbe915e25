"""A lock on a bucket directory, which expires when its holder stops renewing it."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator

from moejax.errors import MoejaxError
from moejax.files.bucket import BucketPath

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0

_LOCK = ".moejax-lock"
_POLL_COUNT = 30


class Lease:
    """An object holding `TOKEN NONCE`. The token names the holder, and a renewal changes the nonce.

    Expiry is measured by watching the object, so the clocks of different hosts need not agree.
    """

    def __init__(self, directory: BucketPath) -> None:
        self._path = directory / _LOCK
        self._token = secrets.token_hex(16).encode()
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Acquires the lease, renews it in a background thread, and releases it on exit."""
        self._acquire_lease()
        stopped = threading.Event()
        thread = threading.Thread(target=self._run_renewal_loop, args=[stopped], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
            with contextlib.suppress(MoejaxError):  # it then expires
                self._path.write_if_generation_matches(None, self._read_generation_as_holder())

    def renew_lease(self) -> None:
        """Extends the lease. Raises `MoejaxError` if another process has taken it over."""
        with self._mutex:
            self._write_lock_object(self._read_generation_as_holder())

    def _acquire_lease(self) -> None:
        content, generation = self._path.read_with_generation()
        for _ in range(_POLL_COUNT):
            if not content:
                break
            time.sleep(EXPIRY_SECONDS / _POLL_COUNT)
            previous_content = content
            content, generation = self._path.read_with_generation()
            if content != previous_content:  # renewed, or released by a save that has finished
                raise self._build_conflict_error()
        self._write_lock_object(generation)

    def _run_renewal_loop(self, stopped: threading.Event) -> None:
        while not stopped.wait(RENEWAL_SECONDS):
            with contextlib.suppress(
                MoejaxError
            ):  # the holder calls `renew_lease` before it commits
                self.renew_lease()

    def _write_lock_object(self, generation: bytes) -> None:
        nonce = secrets.token_hex(8).encode()
        self._path.write_if_generation_matches(self._token + b" " + nonce, generation)
        # A retried request can report a conflict with its own first attempt, so read the outcome.
        self._read_generation_as_holder()

    def _read_generation_as_holder(self) -> bytes:
        content, generation = self._path.read_with_generation()
        if not content.startswith(self._token):
            raise self._build_conflict_error()
        return generation

    def _build_conflict_error(self) -> MoejaxError:
        return MoejaxError(f"another process is writing {self._path.parent}")
