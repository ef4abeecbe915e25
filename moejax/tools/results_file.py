"""Formats the lines of a JSON Lines file of results, and reads an existing file to resume it."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from moejax.errors import MoejaxError
from moejax.files.io import drop_nulls
from moejax.generation.outputs import Completion
from moejax.tools.prompt_file import Record
from moejax.tools.run_description import Description, list_differences

_RESULT_PREFIX = b'{"id": '
_DESCRIPTION_KEY = "run"


def format_result(record: Record, completion: Completion, description: Description | None) -> str:
    """Returns the line for `record`, without a newline."""
    fields = {"id": record.id, "prompt": record.prompt, **completion.to_dict()}
    for name in ("logprobs", "prompt_logprobs"):
        if logprobs := getattr(completion, name):
            fields[name] = [logprob._asdict() for logprob in logprobs]
    if description is not None:
        fields[_DESCRIPTION_KEY] = drop_nulls(description)
    # A lone surrogate, which an id may hold, is written as the JSON escape that it was read from.
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace").decode()


@dataclasses.dataclass(frozen=True)
class ExistingResults:
    """The results in a file, which belong to the first records of the input."""

    path: Path
    descriptions: list[Description | None]  # None for a result that an older version wrote
    torn_byte_count: int  # of a last line that a killed run wrote in part
    lacks_final_newline: bool

    @classmethod
    def read_file(cls, path: Path, records: Sequence[Record]) -> Self:
        """Reads `path` without changing it, and rejects results of other prompts."""
        lines = path.read_bytes().split(b"\n") if path.is_file() else [b""]
        torn_byte_count = len(lines.pop()) if _is_partial_line(lines[-1]) else 0
        descriptions: list[Description | None] = []
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            result = _parse_line(line)
            index = len(descriptions)
            if index >= len(records) or not _matches_record(result, records[index]):
                raise MoejaxError(
                    f"{path}, line {line_number} is not the result of the input's record number "
                    f"{index + 1}, so this run cannot resume there: choose another --output"
                )
            descriptions.append(result.get(_DESCRIPTION_KEY))
        lacks_final_newline = not torn_byte_count and bool(lines[-1])
        return cls(path, descriptions, torn_byte_count, lacks_final_newline)

    def validate_descriptions(
        self, records: Sequence[Record], descriptions: Sequence[Description]
    ) -> None:
        """Rejects results that differ from the `descriptions` of `records` in any of their keys."""
        for record, stored, current in zip(records, self.descriptions, descriptions, strict=False):
            if stored is not None and (differences := list_differences(stored, current)):
                raise MoejaxError(
                    f"cannot resume {self.path}, because its result for id {record.id!r} has "
                    f"another model or other settings: {'; '.join(differences)}. "
                    "Restore them, or choose another --output"
                )

    def repair_last_line(self) -> None:
        """Removes a torn last line, or ends a complete one, so that results can be appended."""
        with self.path.open("ab") as file:
            if self.torn_byte_count:
                file.truncate(file.tell() - self.torn_byte_count)
            elif self.lacks_final_newline:
                file.write(b"\n")


def _is_partial_line(line: bytes) -> bool:
    is_result_prefix = _RESULT_PREFIX.startswith(line[: len(_RESULT_PREFIX)])
    return bool(line) and is_result_prefix and _parse_line(line) is None


def _parse_line(line: bytes) -> Any:
    try:
        return json.loads(line, object_hook=drop_nulls)
    except ValueError, RecursionError:
        return None


def _matches_record(result: Any, record: Record) -> bool:
    if not isinstance(result, dict) or "finish_reason" not in result:
        return False
    if not isinstance(result.get(_DESCRIPTION_KEY, {}), dict):
        return False
    # Older versions wrote prompts without their nulls.
    prompt = _parse_line(json.dumps(record.prompt).encode())
    return (result.get("id"), result.get("prompt")) == (record.id, prompt)
