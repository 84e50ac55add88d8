"""The routes: each reads its body and gives it to a handler in `api/`, on a worker thread."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from warpdecode.options import ServerOptions
from warpdecode.protocol import EngineClient, EngineInfo
from warpdecode.server import respond
from warpdecode.server.api import chat, completions, messages, responses, tokenize
from warpdecode.server.body import Fields, parse_body
from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Writer
from warpdecode.server.generate import Generation, engine_gone
from warpdecode.server.http.auth import KEY_INDEX
from warpdecode.server.http.drain import IS_DRAINING
from warpdecode.server.http.uploads import Uploads
from warpdecode.server.prompt.prepare import Job
from warpdecode.server.prompt.served_model import ServedModel, load_served_model

# A handler returns the reply itself, or what to generate and how to write it.
Handler = Callable[[Json, ServedModel], Json | tuple[Job, Writer]]

Admit = Callable[[], AbstractContextManager[None]]
Routes = dict[str, tuple[Handler, list[type[Fields]]]]  # With the forms that the body may take.

_GENERATING_ROUTES: Routes = {
    "/v1/chat/completions": (chat.accept, [chat.ChatBody]),
    "/v1/completions": (completions.accept, [completions.CompletionsBody]),
    "/v1/responses": (responses.accept, [responses.ResponsesBody]),
    "/v1/messages": (messages.accept, [messages.MessagesBody]),
}
_POST_ROUTES: Routes = _GENERATING_ROUTES | {
    "/v1/messages/count_tokens": (messages.count_tokens, [messages.CountBody]),
    "/tokenize": (tokenize.tokenize, [tokenize.TokenizeTextBody, tokenize.TokenizeChatBody]),
    "/detokenize": (tokenize.detokenize, [tokenize.DetokenizeBody]),
}


def create_app(
    options: ServerOptions, engine: EngineClient, preparing: Admit = nullcontext
) -> FastAPI:
    """Raises `StartupError` if one of the checkpoint's text files is missing or damaged.

    `preparing` surrounds the tokenizing of each request for generation, and may refuse it.
    """
    model = load_served_model(options)
    names = [model.name, *options.model_aliases]
    created = datetime.now(UTC).replace(microsecond=0)
    uploads = Uploads()
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    async def post(request: Request) -> Response:
        path = request.scope["route"].path
        (handler, _), info = _POST_ROUTES[path], _ready(engine, request)
        own = replace(model, max_model_len=info.max_model_len, vocab_size=info.vocab_size)
        own = replace(own, key_index=request.scope.get(KEY_INDEX))
        try:
            async with uploads.body(request) as raw:
                with preparing() if path in _GENERATING_ROUTES else nullcontext():
                    result = await asyncio.get_running_loop().run_in_executor(
                        uploads.pool_for(raw), lambda: handler(parse_body(raw), own)
                    )
        except asyncio.CancelledError:
            raise respond.shutting_down() from None
        if isinstance(result, dict):
            return respond.json_response(result)
        job, writer = result
        return respond.GenerationResponse(Generation(job, engine), writer)

    for path in _POST_ROUTES:
        app.post(path, summary=path)(post)
    app.get("/openapi.json", include_in_schema=False)(_openapi)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health(request: Request) -> Response:
        _ready(engine, request)
        return respond.json_response({"status": "ok"})

    @app.get("/version")
    def get_version() -> Response:
        return respond.json_response({"version": version("warpdecode")})

    @app.get("/v1/models")
    @app.get("/v1/models/", include_in_schema=False)
    async def list_models(request: Request) -> Response:
        cards = [_model_card(name, created, _ready(engine, request)) for name in names]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return respond.json_response({"object": "list", "data": cards} | page)

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        if name not in names:
            message = f"There is no model {name[:200]!r}. /v1/models lists the names."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return respond.json_response(_model_card(name, created, _ready(engine, request)))

    return app


def _openapi(request: Request) -> Response:
    """The routes read their own bodies, so FastAPI has to be told what they are."""
    references, schemas = models_json_schema(
        [(form, "validation") for _, forms in _POST_ROUTES.values() for form in forms],
        ref_template="#/components/schemas/{model}",
    )
    document = get_openapi(title="warpdecode", version="1", routes=request.app.routes)
    for path, (_, forms) in _POST_ROUTES.items():
        schema = {"anyOf": [references[form, "validation"] for form in forms]}
        content = {"application/json": {"schema": schema}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return respond.json_response(document | {"components": {"schemas": schemas["$defs"]}})


def _model_card(name: str, created: datetime, info: EngineInfo) -> Json:
    """OpenAI's and Anthropic's SDKs ask at the same path, so this has the fields of both."""
    openai = {"object": "model", "created": int(created.timestamp()), "owned_by": "warpdecode"}
    anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": created.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": info.max_model_len,
    }
    return {"id": name, "max_model_len": info.max_model_len} | openai | anthropic


def _ready(engine: EngineClient, request: Request) -> EngineInfo:
    if engine.failure is not None:
        raise engine_gone(engine.failure)
    if IS_DRAINING in request.scope.get("state", ()):
        raise respond.shutting_down()
    if engine.info is None:
        raise ApiError("The model is still loading.", status=503)
    return engine.info


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        if request.method == "OPTIONS" and error.status_code == 405:  # Not a CORS preflight.
            return Response(status_code=204, headers=error.headers)
        headers = error.headers
        message = f"{error.detail}: {request.method} {request.url.path}"
        error = ApiError(message, status=error.status_code).logged_as(error.detail)
    elif not isinstance(error, ApiError):
        # Starlette raises it again after this reply, so the traceback reaches the log.
        error = ApiError("Internal server error.", status=500).logged_as(type(error).__name__)
    response = respond.error_response(error, request.scope)
    if IS_DRAINING in request.scope.get("state", ()):  # So that a retry can reach another replica.
        response.headers["Connection"] = "close"
    response.headers.update(headers or {})
    return response
