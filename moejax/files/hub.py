"""Repositories on the Hugging Face Hub. Whole files are read through its cache on disk."""

import contextlib
import dataclasses
import glob
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

lazy import huggingface_hub as client
lazy from huggingface_hub.utils.tqdm import tqdm

from moejax.errors import MoejaxError
from moejax.files.paths import RemotePath

# A repository, optionally followed by the path of a directory or a file in it.
HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<key>\w.*))?")
_MAX_SUMMARY_FILES = 1000  # the summary of a repository with more files may omit some
# Without these optional files a model still loads, with other stop tokens or another prompt.
# transformers requests each of them, so its cache records their presence or absence.
_BEHAVIOR_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


@dataclasses.dataclass(frozen=True)
class HubPath(RemotePath):
    """A file or a directory in one revision of a repository.

    Attributes:
        files: Every file of the revision, whether or not it is cached.
        offline_reason: Why the Hub is unavailable. If it is set, only the cache is read.
    """

    repository: str
    revision: str
    files: frozenset[str] = dataclasses.field(repr=False)
    offline_reason: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}/{self.key}".rstrip("/")

    def exists(self) -> bool:
        return self.key in self.files

    def list_keys(self) -> list[str]:
        prefix = self.key_prefix
        return [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]

    def read_bytes(self) -> bytes:
        if cached_file := self._find_cached_file(self.key):
            return cached_file.read_bytes()
        with _translate_errors(self):
            downloaded_file = client.hf_hub_download(
                self.repository, self.key, revision=self.revision, tqdm_class=_make_progress_class()
            )
        # Offline use needs a reference and a listing. An existing reference is kept, because its
        # revision has weights, which this one may never get.
        if not _get_reference_file(self.repository).exists():
            self.parent.download_files([self.name])
        return Path(downloaded_file).read_bytes()

    def read_ranges(self, byte_ranges: Sequence[slice]) -> Iterator[bytes]:
        """Yields each byte range, truncated at the end of the file, and downloads nothing else."""
        cached_file = self._find_cached_file(self.key)
        for byte_range in byte_ranges:
            if cached_file:
                with cached_file.open("rb") as file:
                    file.seek(byte_range.start)
                    yield file.read(byte_range.stop - byte_range.start)
            else:
                yield self._download_range(byte_range)

    def download_files(self, patterns: Sequence[str]) -> Path:
        """Returns this directory in the cache, with the files that match `patterns`.

        Only `*` is special in a pattern. Offline loads then use this revision, so read its small
        files before calling this.
        """
        keys = [(self / pattern).key for pattern in patterns]
        escaped_patterns = ["*".join(map(glob.escape, key.split("*"))) for key in keys]
        if self.offline_reason:
            matches = client.utils.filter_repo_objects(self.files, allow_patterns=escaped_patterns)
            for key in sorted(matches):
                self._find_cached_file(key)
            return _get_snapshot_directory(self.repository, self.revision) / self.key
        with _translate_errors(self):
            snapshot_directory = client.snapshot_download(
                self.repository,
                revision=self.revision,
                allow_patterns=escaped_patterns,
                tqdm_class=_make_progress_class(),
            )
        self._write_main_reference()
        return Path(snapshot_directory, self.key)

    def _find_cached_file(self, key: str) -> Path | None:
        """Returns the cached copy of `key`, or None if it can still be downloaded."""
        snapshot_directory = _get_snapshot_directory(self.repository, self.revision)
        if (snapshot_directory / key).is_file():
            return snapshot_directory / key
        if self.offline_reason:
            raise MoejaxError(
                f"the cached revision {self.revision:.12} of {self.repository} lacks {key}, and "
                f"the Hub is unavailable ({self.offline_reason}). Load it once with network "
                f"access, or pass {snapshot_directory} to use only the files that are there."
            )
        return None

    def _download_range(self, byte_range: slice) -> bytes:
        url = client.hf_hub_url(self.repository, self.key, revision=self.revision)
        headers = client.utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        headers["Range"] = f"bytes={byte_range.start}-{byte_range.stop - 1}"
        timeout = client.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            _translate_errors(self),
            client.utils.http_stream_backoff(
                "GET", url, headers=headers, timeout=timeout
            ) as response,
        ):
            client.hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise ValueError("the server does not support range requests")
            return response.read()

    def _write_main_reference(self) -> None:
        """Points the cached `main` at this revision. The client skips that for a commit hash."""
        reference_file = _get_reference_file(self.repository)
        temporary_file = reference_file.with_name(f".main-{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):  # the cache may be read-only
            reference_file.parent.mkdir(exist_ok=True)
            temporary_file.write_text(self.revision)
            temporary_file.replace(reference_file)


# A process keeps the first revision that it sees, so that a model's files never come from two.
_RESOLVED: dict[str, HubPath] = {}


def resolve_repository(repository: str) -> HubPath:
    """Returns the newest revision of `repository`, or the cached one if the Hub is unavailable."""
    if repository not in _RESOLVED:
        _RESOLVED.setdefault(repository, _select_revision(repository))
    return _RESOLVED[repository]


def get_resolved_revisions() -> dict[str, str]:
    """Returns the revision of every repository that this process has opened."""
    return {repository: root.revision for repository, root in _RESOLVED.items()}


def _select_revision(repository: str) -> HubPath:
    try:
        return _fetch_newest_revision(repository)
    except Exception as error:  # the client also raises HTTP library errors and OSError
        reason = _format_error(error)
        is_rate_limited = (
            isinstance(error, client.errors.HfHubHTTPError)
            and error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
        )
        if is_rate_limited:
            raise MoejaxError(
                f"the Hub is limiting this client's request rate ({reason}). Retry later, or set "
                "HF_HUB_OFFLINE=1 to use a cached revision."
            ) from error
        if not _get_reference_file(repository).is_file():
            raise MoejaxError(f"the Hub request failed: {reason}") from error
    root = _open_cached_revision(repository, reason)
    if not client.is_offline_mode():
        warnings.warn(
            f"using the cached revision {root.revision:.12} of {repository}, which may be "
            f"outdated, because the Hub request failed: {reason}",
            stacklevel=2,
        )
    return root


def _fetch_newest_revision(repository: str) -> HubPath:
    # `model_info` never retries. This retries rate limits and server errors, but no connection
    # error, so that a machine with no network reaches its cache at once.
    response = client.utils.http_backoff(
        "GET",
        f"{client.constants.ENDPOINT}/api/models/{repository}",
        headers=client.utils.build_hf_headers(),
        timeout=client.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_exceptions=(),
    )
    client.hf_raise_for_status(response)
    summary = client.ModelInfo(**response.json())
    keys = [sibling.rfilename for sibling in summary.siblings or ()]
    if not 0 < len(keys) <= _MAX_SUMMARY_FILES:
        keys = client.list_repo_files(repository, revision=summary.sha)
    return HubPath(repository, str(summary.sha), frozenset(keys))


def _open_cached_revision(repository: str, offline_reason: str) -> HubPath:
    """Lists the files of the revision, so that an uncached file does not count as absent."""
    revision = _get_reference_file(repository).read_text().strip()
    try:
        keys = {entry.path for entry in client.get_cached_repo_tree(repository, revision=revision)}
    except client.errors.CachedRepoTreeNotFoundError:
        # Downloads of single files, such as transformers', cache no listing. They do record each
        # file that was requested and does not exist.
        snapshot_directory = _get_snapshot_directory(repository, revision)
        cached_files = filter(Path.is_file, snapshot_directory.rglob("*"))
        keys = {str(file.relative_to(snapshot_directory)) for file in cached_files}
        for key in _BEHAVIOR_FILES:
            if client.try_to_load_from_cache(repository, key, revision=revision) is None:
                keys.add(key)
    return HubPath(repository, revision, frozenset(keys), offline_reason=offline_reason)


def _get_cache_directory(repository: str) -> Path:
    return Path(client.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _get_snapshot_directory(repository: str, revision: str) -> Path:
    return _get_cache_directory(repository) / "snapshots" / revision


def _get_reference_file(repository: str) -> Path:
    """Returns the file in which the cache names the revision of `main`."""
    return _get_cache_directory(repository) / "refs/main"


def _make_progress_class() -> Any:
    class DelayedProgress(tqdm):
        """Shows nothing for files that are small or cached."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    return DelayedProgress


def _format_error(error: Exception) -> str:
    """Joins all lines: the explanation of a gated or private repository follows the status."""
    return " ".join(str(error).split())


@contextlib.contextmanager
def _translate_errors(path: HubPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client also raises HTTP library errors and OSError
        reason = _format_error(error)
        raise MoejaxError(f"cannot read {path}: the Hub request failed: {reason}") from error
