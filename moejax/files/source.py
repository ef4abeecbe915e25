"""Resolves a user's source, which is a local path, a bucket URL or a Hub id, to a directory."""

import os
from pathlib import Path

from moejax.errors import MoejaxError
from moejax.files import hub, staging
from moejax.files.bucket import BucketPath
from moejax.files.io import check_file_exists, read_text
from moejax.files.paths import (
    Source,
    StoragePath,
    is_url,
    parse_local_path,
    validate_relative_path,
)

# Only a URL with one of these suffixes is probed as an object. Probing a directory's URL would
# request a key outside that directory, which an access policy may forbid.
_FILE_SUFFIXES = (".json", ".safetensors", ".gguf")


def resolve_source(source: Source) -> tuple[StoragePath, StoragePath | None]:
    """Returns the directory of `source`, and the file in it if `source` names a file.

    An existing local path takes precedence over a Hub id with the same spelling.

    Raises:
        MoejaxError: If `source` does not exist or cannot be accessed.
    """
    if not isinstance(source, str | os.PathLike):
        raise MoejaxError(f"expected a path, a URL or a Hub id, not a {type(source).__name__}")
    if is_url(source):
        return _resolve_url(str(source))
    path = parse_local_path(source)
    if not path.exists():
        staging.restore_interrupted_save(path.resolve())
    if os.path.lexists(path):
        return _resolve_local_path(path)
    for ancestor in path.parents:
        if ancestor.is_dir() and not os.access(ancestor, os.X_OK):
            raise MoejaxError(f"cannot read {source}: no permission to enter {ancestor}")
    return _resolve_hub_id(source)


def parse_path(source: Source) -> Path | BucketPath:
    """Parses `source` as a bucket URL or a local path, which need not exist."""
    return BucketPath.from_url(str(source)) if is_url(source) else parse_local_path(source)


def get_absolute_name(source: Source) -> str:
    """Returns a spelling of `source` that does not depend on the working directory."""
    path = parse_local_path(source)
    return str(path.absolute() if path.exists() else source)


def _resolve_url(url: str) -> tuple[StoragePath, StoragePath | None]:
    path = BucketPath.from_url(url)
    if not path.key.endswith(_FILE_SUFFIXES) or (not path.exists() and path.list_keys()):
        return path, None
    return _resolve_file(path)


def _resolve_local_path(path: Path) -> tuple[StoragePath, StoragePath | None]:
    if not path.is_dir():
        return _resolve_file(path)
    reference_file = path / "refs/main"
    if reference_file.is_file():  # `path` is a repository in the Hub's cache
        revision = validate_relative_path(read_text(reference_file).strip(), reference_file)
        return path / "snapshots" / revision, None
    return path, None


def _resolve_hub_id(source: Source) -> tuple[StoragePath, StoragePath | None]:
    match = hub.HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # A longer path whose first component exists locally is a mistyped local path.
    if not match or (match["key"] and Path(match["repository"]).parent.exists()):
        raise MoejaxError(
            f"{source} does not exist, and is not a Hub id such as openai/gpt-oss-20b"
        )
    try:
        path = hub.resolve_repository(match["repository"])
    except MoejaxError as error:  # the source may also be a mistyped local path
        raise MoejaxError(f"{source} is not a directory, and {error}") from error
    if match["key"]:
        path /= validate_relative_path(match["key"].rstrip("/"), source)
    return (path, None) if path.list_keys() else _resolve_file(path)


def _resolve_file(path: StoragePath) -> tuple[StoragePath, StoragePath]:
    check_file_exists(path)
    return path.parent, path
