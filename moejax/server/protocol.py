"""Validates the requests of OpenAI's API, and converts them to prompts and sampling options."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from moejax.files.io import drop_nulls
from moejax.generation import request_fields
from moejax.generation.sampling_params import MAX_LOGPROBS, SamplingParams
from moejax.server.errors import APIError
from moejax.text.conversation import MESSAGE_KEYS

_MAX_STOP_COUNT = 16
_MAX_STOP_LENGTH = 256
_MAX_STOP_TOKEN_COUNT = 256
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_StrictModel):
    include_usage: bool | None = None


class BaseRequest(_StrictModel):
    """The fields that the server itself reads, and the JSON types of the sampling fields."""

    # Fields that only the other route applies, with the values that change nothing on this one.
    unsupported_fields: ClassVar[dict[str, tuple]]
    _sampling_options: dict[str, Any]

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        """Validates a request's parsed JSON."""
        if not isinstance(fields, dict):
            raise APIError(400, "the request body must be a JSON object")
        request_fields.reject_unsupported_fields(fields, cls.unsupported_fields)
        try:
            request = cls.model_validate(drop_nulls(fields))
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            raise APIError(400, f"{location}: {first_error['msg']}", location) from None
        request._sampling_options = request_fields.parse_settings(fields)
        return request

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def has_max_tokens(self) -> bool:
        """Whether the client set a limit on new tokens, under any of its names."""
        return "max_tokens" in self._sampling_options

    def build_sampling_options(self, token_limit: int) -> dict[str, Any]:
        """Returns the keywords for `Engine.prepare_request`, within the server's limits.

        Args:
            token_limit: The default and maximum of `max_tokens`.
        """
        defaults = {"max_tokens": token_limit, "temperature": self.temperature}
        options = defaults | self._sampling_options
        params = SamplingParams.from_dict(options)
        if params.max_tokens > token_limit:
            message = f"max_tokens={params.max_tokens} exceeds this server's limit of {token_limit}"
            raise APIError(400, message, "max_tokens")
        longest_stop = max(map(len, params.stop), default=0)
        if len(params.stop) > _MAX_STOP_COUNT or longest_stop > _MAX_STOP_LENGTH:
            message = (
                f"stop accepts at most {_MAX_STOP_COUNT} strings of {_MAX_STOP_LENGTH} characters, "
                f"not {len(params.stop)} of up to {longest_stop}"
            )
            raise APIError(400, message, "stop")
        if len(params.stop_tokens) > _MAX_STOP_TOKEN_COUNT:
            message = (
                f"stop_token_ids accepts at most {_MAX_STOP_TOKEN_COUNT} ids, "
                f"not {len(params.stop_tokens)}"
            )
            raise APIError(400, message, "stop_token_ids")
        return options


class ChatCompletionRequest(BaseRequest):
    """The body of a request to `/v1/chat/completions`."""

    unsupported_fields = {
        "add_special_tokens": (False,),
        "echo": (False,),
        "prompt": ("",),
        "skip_special_tokens": (True,),
        "system": ("",),
    }

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _LogprobCount = 0

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @field_validator("messages")
    @classmethod
    def _remove_client_fields(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Removes the metadata that clients add to a reply before they send it back."""
        for message in messages:
            request_fields.reject_unsupported_message_fields(message)
        return [
            {key: value for key, value in message.items() if key in MESSAGE_KEYS}
            for message in messages
        ]

    def build_sampling_options(self, token_limit: int) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs requires logprobs=true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return super().build_sampling_options(token_limit) | {"logprobs": logprobs}


class CompletionRequest(BaseRequest):
    """The body of a request to `/v1/completions`."""

    unsupported_fields = {
        "add_special_tokens": (True,),
        "messages": ([],),
        "skip_special_tokens": (False,),
        "system": ("",),
        "top_logprobs": (0,),
    }

    prompt: Any
    echo: bool = False
    logprobs: _LogprobCount | None = None

    @property
    def prompts(self) -> list[Any]:
        return self.prompt

    @field_validator("prompt")
    @classmethod
    def _wrap_single_prompt(cls, prompt: Any) -> list[Any]:
        is_batch = isinstance(prompt, list) and not _is_prompt(prompt)
        prompts = prompt if is_batch else [prompt]
        if not all(map(_is_prompt, prompts)):
            message = "prompt must be a string, a list of integer token ids, or a list of either"
            raise APIError(400, message, "prompt")
        return prompts

    def build_sampling_options(self, token_limit: int) -> dict[str, Any]:
        options = super().build_sampling_options(token_limit)
        if not self.has_max_tokens:
            options["max_tokens"] = min(_DEFAULT_COMPLETION_TOKENS, token_limit)
        prompt_logprobs = self.logprobs if self.echo else None
        return options | {"logprobs": self.logprobs, "prompt_logprobs": prompt_logprobs}


def _is_prompt(value: Any) -> bool:
    is_token_ids = isinstance(value, list) and all(type(item) is int for item in value)
    return is_token_ids or isinstance(value, str)
