"""The per-prompt settings of generation."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any

import numpy as np

from moejax.errors import MoejaxError
from moejax.text.conversation import Schema
from moejax.utils.validation import (
    Bounds,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    validate_fields,
    validate_names,
)

MAX_LOGPROBS = 20
CHAT_SETTINGS = ("tools", "tool_choice", "reasoning_effort")
# Settings that may be a list with one value for each prompt.
_PER_PROMPT_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
# Integer settings for which False means None, and True means 1.
_OPTIONAL_INTEGER_SETTINGS = ("top_k", "seed", "logprobs", "prompt_logprobs")

_LogprobCount = Annotated[int, Bounds(ge=0, le=MAX_LOGPROBS)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The validated settings of one prompt. `Engine.generate` documents each field."""

    max_tokens: NonNegativeInt = 256
    temperature: NonNegativeFloat = 0.0
    top_k: NonNegativeInt | None = None
    top_p: Annotated[float, Bounds(gt=0, le=1)] = 1.0
    seed: NonNegativeInt | None = None
    n: PositiveInt = 1
    stop: Sequence[str] = ()
    stop_tokens: Sequence[NonNegativeInt] = ()
    ignore_eos: bool = False
    logprobs: _LogprobCount | None = None
    prompt_logprobs: _LogprobCount | None = None
    # `Conversation` and the grammar compiler validate these four.
    json_schema: Schema | None = None
    tools: Any = None
    tool_choice: Any = None
    reasoning_effort: Any = None

    def __post_init__(self) -> None:
        self._normalize_fields()
        validate_fields(self)
        if not all(self.stop):
            raise MoejaxError(f"stop must contain only non-empty strings, got {self.stop!r}")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> SamplingParams:
        """Builds the parameters from `settings`, and rejects an unknown key."""
        validate_names("setting", settings, [field.name for field in dataclasses.fields(cls)])
        return cls(**settings)

    def _normalize_fields(self) -> None:
        """Converts the alternative spellings of a value to its field's annotated type."""
        for name in _OPTIONAL_INTEGER_SETTINGS:
            if isinstance(value := getattr(self, name), bool):
                object.__setattr__(self, name, 1 if value else None)
        if isinstance(self.ignore_eos, Integral | np.bool_):
            object.__setattr__(self, "ignore_eos", bool(self.ignore_eos))
        for name in ("stop", "stop_tokens"):
            object.__setattr__(self, name, _to_tuple(getattr(self, name)))


def build_sampling_params(settings: Mapping[str, Any], num_prompts: int) -> list[SamplingParams]:
    """Returns each prompt's parameters, where a numeric setting may have a value for each."""
    per_prompt_values = {
        name: tuple(settings[name])
        for name in _PER_PROMPT_SETTINGS
        if is_sequence_value(settings.get(name))
    }
    shared_params = SamplingParams.from_dict(
        {name: value for name, value in settings.items() if name not in per_prompt_values}
    )
    if not per_prompt_values:
        return [shared_params] * num_prompts
    for name, values in per_prompt_values.items():
        if len(values) != num_prompts:
            raise MoejaxError(f"{name} has {len(values)} entries for {num_prompts} prompts")
    return [
        dataclasses.replace(shared_params, **dict(zip(per_prompt_values, values, strict=True)))
        for values in zip(*per_prompt_values.values(), strict=True)
    ]


def is_sequence_value(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def _to_tuple(value: Any) -> tuple:
    if value is None:
        return ()
    return tuple(value) if is_sequence_value(value) else (value,)
