"""The routes of the OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from moejax.errors import MoejaxError
from moejax.generation.engine import Engine
from moejax.generation.engine_core import RequestGroup
from moejax.generation.outputs import Piece
from moejax.server.errors import APIError, build_json_response
from moejax.server.protocol import BaseRequest, ChatCompletionRequest, CompletionRequest
from moejax.server.response_size import estimate_response_size
from moejax.server.responses import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from moejax.server.security import AuthMiddleware, read_json_body
from moejax.server.worker import Worker


def create_app(
    engine: Engine,
    *,
    model_name: str,
    max_tokens: int,
    max_body_bytes: int,
    max_queue_size: int,
    max_response_bytes: int,
    api_key: str | None = None,
    is_loopback: bool = True,
) -> FastAPI:
    """Creates the ASGI application. `app.state.worker` is the `Worker` that runs the engine.

    Args:
        engine: The engine that all requests share. It must have a tokenizer.
        model_name: The id of the model in responses.
        max_tokens: The default and maximum of a request's `max_tokens`.
        max_body_bytes: The maximum size of a request body.
        max_queue_size: The number of completions that may wait, beyond the engine's `batch_size`.
        max_response_bytes: The memory limit for all unsent responses together.
        api_key: The bearer token that clients must send, or None.
        is_loopback: Whether the server listens on a loopback address.
    """
    tokenizer = engine.tokenizer
    if tokenizer is None:
        raise MoejaxError("a server needs a tokenizer, but the engine has none")
    worker = Worker(engine.batch_size + max_queue_size, max_response_bytes)
    max_model_len = engine.max_model_len
    app = FastAPI(lifespan=worker.run_thread, openapi_url=None)
    app.state.worker = worker
    app.add_middleware(AuthMiddleware, api_key=api_key, is_loopback=is_loopback)
    # Starlette re-raises an error, which logs it, only if its handler is that of `Exception`.
    for error_type in (APIError, MoejaxError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)
    model_card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moejax",
    }

    async def generate_response(
        http_request: Request, request_type: type[BaseRequest], builder_type: type[ResponseBuilder]
    ) -> Response:
        request = request_type.from_json(await read_json_body(http_request, max_body_bytes))
        options = request.build_sampling_options(max_tokens)
        cleanup = http_request.state.cleanup
        cleanup.enter_context(worker.reserve_capacity(len(request.prompts) * request.n))
        if options["logprobs"] is not None:  # the first access is slow, and may raise
            await asyncio.to_thread(lambda: tokenizer.vocabulary.token_bytes)
        group = await asyncio.to_thread(engine.prepare_request, request.prompts, **options)
        cleanup.callback(group.cancel)
        prompts = group.prompt_token_ids
        response_size = await asyncio.to_thread(
            estimate_response_size, request, options, prompts, tokenizer, max_model_len
        )
        cleanup.enter_context(worker.reserve_memory(response_size))
        disconnect_task = asyncio.create_task(_cancel_request_on_disconnect(http_request, group))
        cleanup.callback(disconnect_task.cancel)

        builder = builder_type(request, prompts, tokenizer, model_name)
        outputs = worker.generate_pieces(
            group, is_streamed=request.stream, bytes_per_token=response_size.bytes_per_token
        )
        if request.stream:
            return StreamingResponse(
                _stream_events(builder, outputs),
                headers={"cache-control": "no-cache"},
                media_type="text/event-stream",
            )
        pieces = [piece async for new_pieces, _ in outputs for piece in new_pieces]
        return await asyncio.to_thread(lambda: build_json_response(builder.build_response(pieces)))

    @app.post("/v1/chat/completions")
    async def create_chat_completion(http_request: Request) -> Response:
        return await generate_response(http_request, ChatCompletionRequest, ChatResponseBuilder)

    @app.post("/v1/completions")
    async def create_completion(http_request: Request) -> Response:
        return await generate_response(http_request, CompletionRequest, CompletionResponseBuilder)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return build_json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{model_id:path}")
    async def get_model(model_id: str) -> Response:
        if model_id != model_name:
            message = f"model {model_id!r:.100} does not exist; this server has only {model_name}"
            raise APIError(404, message, "model", "model_not_found")
        return build_json_response(model_card)

    @app.get("/health")
    async def get_health() -> Response:
        return build_json_response({"status": "ok", "completions": worker.pending_count})

    return app


async def _stream_events(
    builder: ResponseBuilder, outputs: AsyncIterator[tuple[list[Piece], bool]]
) -> AsyncIterator[str]:
    """Yields server-sent events. The status is already sent, so an error becomes the last event."""
    try:
        async for pieces, is_last in outputs:
            events = [json.dumps(chunk) for chunk in builder.build_chunks(pieces, is_last=is_last)]
            if is_last:
                events.append("[DONE]")
            yield "".join(f"data: {event}\n\n" for event in events)
    except APIError as error:
        yield f"data: {json.dumps(error.to_dict())}\n\n"


async def _cancel_request_on_disconnect(http_request: Request, group: RequestGroup) -> None:
    while (await http_request.receive())["type"] != "http.disconnect":
        pass
    group.cancel()


async def _handle_error(http_request: Request, error: Exception) -> Response:
    return APIError.from_exception(error, http_request).to_response()
