"""Objects at `gs://` and `s3://` URLs, accessed through tensorstore's key-value drivers."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import tensorstore as ts

from moejax.errors import MoejaxError, TruncatedFileError
from moejax.files.paths import RemotePath

# About 16 seconds in total. tensorstore's default retries for a quarter of an hour.
RETRY_POLICY = {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"}
# The retry count does not bound the wait for a host that never responds.
REQUEST_TIMEOUT_SECONDS = 60.0

_DRIVERS_BY_SCHEME = {"gs": "gcs", "s3": "s3"}
_CAUSES_BY_STATUS = {
    "PERMISSION_DENIED": "access was denied",
    "UNAUTHENTICATED": "access was denied",
    "UNAVAILABLE": "the storage cannot be reached",
    "DEADLINE_EXCEEDED": "the storage cannot be reached",
    "ABORTED": "the storage cannot be reached",  # every retry failed
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BucketPath(RemotePath):
    """An object in a bucket, or a key prefix that acts as a directory.

    Attributes:
        root: The key-value store of the whole bucket, which all derived paths share.
    """

    scheme: str
    bucket: str
    root: ts.KvStore = dataclasses.field(compare=False, repr=False)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Parses `url`. As in `gcloud` and `aws`, the key is literal and is not percent-decoded."""
        scheme, _, location = url.partition("://")
        bucket, _, key = location.partition("/")
        # These two messages omit the URL, which may contain a password or a signature.
        if scheme not in _DRIVERS_BY_SCHEME:
            raise MoejaxError(f"unknown URL scheme {scheme}://; moejax reads gs:// and s3://")
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise MoejaxError(
                f"{scheme}:// must be followed by a bucket name; "
                "credentials come from the environment"
            )
        if re.search(r"[\ud800-\udfff]", key):  # Python's representation of undecodable bytes
            raise MoejaxError(f"a bucket key must be valid UTF-8, got {key!r}")
        driver = _DRIVERS_BY_SCHEME[scheme]
        spec = {"driver": driver, "bucket": bucket, f"{driver}_request_retries": RETRY_POLICY}
        if scheme == "s3":
            spec |= _get_s3_endpoint_options()
        with _translate_errors(url):
            root = ts.KvStore.open(spec).result()
        return cls(scheme=scheme, bucket=bucket, key=key.strip("/"), root=root)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}"

    @property
    def kvstore(self) -> ts.KvStore:
        """The key-value store of the objects below this directory."""
        return self.root + self.key_prefix

    def exists(self) -> bool:
        with _translate_errors(self):
            request = self.root.read(self.key, byte_range=slice(0, 0))
            return request.result(timeout=REQUEST_TIMEOUT_SECONDS).state == "value"

    def list_keys(self) -> list[str]:
        with _translate_errors(self):
            keys = [key.decode() for key in self.kvstore.list().result()]
        # Some tools represent a directory as an empty object whose key ends with a slash.
        return [key for key in keys if key.rpartition("/")[2]]

    def read_bytes(self) -> bytes:
        [content] = self.read_ranges([slice(None)])
        return content

    def read_ranges(self, byte_ranges: Sequence[slice]) -> Iterator[bytes]:
        """Requests all `byte_ranges` concurrently, and yields them in order."""
        with _translate_errors(self):
            requests = [self.root.read(self.key, byte_range=part) for part in byte_ranges]
            while requests:  # popping frees each response once the caller has consumed it
                response = requests.pop(0).result()
                if response.state != "value":
                    raise super().build_missing_error()
                yield response.value

    def build_missing_error(self) -> MoejaxError:
        # tensorstore's drivers report a missing bucket exactly as they report a missing object.
        return MoejaxError(
            f"{super().build_missing_error()}, or there is no bucket {self.bucket!r}"
        )

    def write_bytes(self, content: bytes) -> None:
        with _translate_errors(self, "write"):
            self.root.write(self.key, content).result()

    def unlink(self) -> None:
        with _translate_errors(self, "write"):
            self.root.write(self.key, None).result()

    def read_with_generation(self) -> tuple[bytes, bytes]:
        """Returns the object's content, which is empty if it is missing, and its generation."""
        with _translate_errors(self):
            response = self.root.read(self.key).result(timeout=REQUEST_TIMEOUT_SECONDS)
        return response.value, response.stamp.generation

    def write_if_generation_matches(self, content: bytes | None, generation: bytes) -> None:
        """Writes `content`, or deletes the object for None, only if it still has `generation`."""
        with _translate_errors(self, "write"):
            self.root.write(self.key, content, if_equal=generation).result()


WritablePath = Path | BucketPath


def format_error(error: Exception) -> str:
    """Formats a tensorstore error without its dump of specs and responses, or a URL's password."""
    return re.sub(r"//[^/\s]*@", "//", str(error).partition(" [")[0])


def describe_storage_failure(error: Exception) -> str | None:
    """Describes a tensorstore error of access or connectivity. Returns None for other errors."""
    cause = _CAUSES_BY_STATUS.get(get_status_code(error))
    return f"{cause} ({format_error(error)})" if cause else None


def get_status_code(error: Exception) -> str:
    """Returns the Abseil status code, which tensorstore exposes only as a prefix of its message."""
    return str(error).partition(":")[0]


@contextlib.contextmanager
def _translate_errors(path: BucketPath | str, operation: str = "read") -> Iterator[None]:
    # The errors are not chained, because a traceback would print what `format_error` removes.
    try:
        yield
    except TimeoutError:
        raise MoejaxError(
            f"cannot read {path}: the storage did not respond "
            f"in {REQUEST_TIMEOUT_SECONDS:g} seconds"
        ) from None
    except ValueError as error:
        if get_status_code(error) == "OUT_OF_RANGE":
            raise TruncatedFileError(f"{path} is truncated") from None
        cause = describe_storage_failure(error) or format_error(error)
        raise MoejaxError(f"cannot {operation} {path}: {cause}") from None


def _get_s3_endpoint_options() -> dict[str, Any]:
    """Returns the driver options for a custom endpoint, if the environment sets one.

    For Amazon's own endpoint the driver discovers the bucket's region, which may differ from the
    region in the environment.
    """
    endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    if not endpoint:
        return {}
    region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or ""
    return {"endpoint": endpoint.rstrip("/"), "aws_region": region}
