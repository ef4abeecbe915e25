"""Error responses in the format of OpenAI's API."""

import dataclasses
import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from moejax.errors import MoejaxError, PromptTooLongError
from moejax.generation.request_fields import UnsupportedFieldError

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclasses.dataclass
class APIError(Exception):
    """An error to be sent to the client.

    Attributes:
        status: The HTTP status code.
        message: The description of the error.
        param: The request field that caused it, if known.
        code: A machine-readable identifier, such as `queue_full`.
    """

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def from_exception(cls, error: Exception, request: Request) -> APIError:
        """Converts an exception that was raised while handling `request`."""
        match error:
            case APIError():
                return error
            case UnsupportedFieldError():
                return cls(400, str(error), error.field, "unsupported_parameter")
            case PromptTooLongError():
                return cls(400, str(error), code="context_length_exceeded")
            case MoejaxError():
                return cls(400, str(error))
            case HTTPException():
                message = f"{error.detail}: {request.method} {request.url.path}"
                return cls(error.status_code, message)
            case ClientDisconnect():
                return cls(400, "the request body is truncated")
            case _:  # the server logs the traceback
                return cls(500, "internal server error")

    def to_dict(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        fields = {"message": self.message, "type": error_type}
        return {"error": fields | {"param": self.param, "code": self.code}}

    def to_response(self) -> Response:
        return build_json_response(self.to_dict(), self.status)


def build_json_response(content: Any, status: int = 200) -> Response:
    """Serializes `content` as ASCII, because an error may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")
