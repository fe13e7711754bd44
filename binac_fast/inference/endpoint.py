"""The web application of `binac serve`."""

import asyncio
import hmac
import ipaddress
import json
import logging
import time
from collections.abc import Sequence
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from binac_fast.errors import PartFailed, UserError
from binac_fast.inference.batcher import Batcher, Question
from binac_fast.inference.protocol import Json, Refusal, completion, events, read_request
from binac_fast.inference.solver import TooLong, Turns

MOST_BYTES = 2**20  # of a request's body
MOST_REQUESTS = 1024  # in flight or waiting


def make_app(batcher: Batcher, name: str, key: str) -> FastAPI:
    async def admit(request: Request) -> None:
        if key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        elif not _names_loopback(request.headers.get("host", "")):  # a web page's own name may resolve to loopback
            raise Refusal(403, "without a key, this server answers only as localhost or a loopback address")

    def require_model(given: str) -> Json:
        if given != name:
            raise Refusal(404, f"there is no model {given!r:.60}; this server has {name!r}", "model", "model_not_found")
        return card

    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "binac-fast"}
    app, guarded = FastAPI(openapi_url=None), [Depends(admit)]

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{given:path}", dependencies=guarded)
    async def model(given: str) -> Response:
        return _json(require_model(given))

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        asked = read_request(await _body(request))
        require_model(asked.model or name)
        if len(batcher) >= MOST_REQUESTS:
            raise Refusal(429, f"{MOST_REQUESTS} requests are waiting already", code="rate_limit_exceeded")
        whole = completion(asked, name, await _answers(batcher, asked.question(), request))
        return Response("".join(events(asked, whole)), media_type="text/event-stream") if asked.stream else _json(whole)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}; this server has /v1/chat/completions and /v1/models")
        return _json(error.body, error.status) if isinstance(error, Refusal) else Response(status_code=499)

    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    return app


async def _body(request: Request) -> bytes:
    # Any web page may post the other types to a local port.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "the Content-Type must be application/json")
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise Refusal(413, f"the request is over {MOST_BYTES:,} bytes", code="request_too_large")
    return bytes(body)


async def _answers(batcher: Batcher, question: Question, request: Request) -> Sequence[Turns]:
    """Wait for the answers. If the caller hangs up, its rollouts are cancelled."""
    answered, gone = asyncio.wrap_future(batcher.submit(question)), asyncio.ensure_future(request.receive())
    both: list[asyncio.Future[Any]] = [answered, gone]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        if not answered.done():
            raise ClientDisconnect
        return _result(answered)
    finally:
        for future in both:
            future.cancel()


def _result(answered: "asyncio.Future[Sequence[Turns]]") -> Sequence[Turns]:
    try:
        return answered.result()
    except TooLong as error:
        raise Refusal(400, str(error), "messages", "context_length_exceeded") from None
    except PartFailed as error:
        logging.getLogger(__name__).error("%s", error)
        raise Refusal(502, f"the run's {error.part} failed; see the server's log") from None
    except UserError as error:
        raise Refusal(400, str(error), "messages") from None
    except Exception:
        logging.getLogger(__name__).exception("a request failed")
        raise Refusal(500, "the request failed; see the server's log") from None


def _json(value: Json, status: int = 200) -> Response:
    """Respond in ASCII, since an error may quote half of a surrogate pair, which UTF-8 cannot encode."""
    return Response(json.dumps(value), status, media_type="application/json")


def _names_loopback(header: str) -> bool:
    host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
