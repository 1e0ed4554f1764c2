"""HTTP: from a request to its episode's turn, and back. Imported only when a server starts."""

import asyncio
import hashlib
import json
import logging
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web

from tailrace.rollout.endpoint.bodies import MODEL, Body
from tailrace.rollout.endpoint.completions import Completion
from tailrace.rollout.endpoint.errors import ApiError
from tailrace.rollout.endpoint.responses import Response
from tailrace.rollout.endpoint.turns import ServedEpisode, ServedTurn

BODY_LIMIT = 16 * 2**20
HEARTBEAT = 2.0  # seconds between the comments of a stream that waits

_BODIES: dict[str, type[Body]] = {"/v1/chat/completions": Completion, "/v1/responses": Response}
_MODELS = "/v1/models"
_RETRY_COUNT = "x-stainless-retry-count"  # the header by which OpenAI's clients mark a retry


async def serve(
    listener: socket.socket, backlog: int, episodes: Mapping[str, ServedEpisode], closing: asyncio.Event
) -> None:
    # aiohttp logs a traceback for whatever is not HTTP, which its sender is told of already.
    silent = logging.Logger(__name__, logging.CRITICAL)
    server = web.Server(
        partial(_handle, episodes),
        handler_cancellation=True,  # so that `ServedTurn.waiting` falls when a connection drops
        keepalive_timeout=75,
        auto_decompress=False,
        access_log=None,
        logger=silent,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=backlog).start()
        await closing.wait()
    finally:
        await runner.cleanup()


async def _handle(episodes: Mapping[str, ServedEpisode], request: web.BaseRequest) -> web.StreamResponse:
    try:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        episode = episodes.get(key.strip()) if scheme.lower() == "bearer" else None
        if episode is None:
            message = "the key opens no running episode. Send episode.api_key, before the agent returns"
            raise ApiError(401, message, "invalid_api_key")
        path = request.path.rstrip("/")
        if request.method == "POST" and path in _BODIES:
            return await _take_turn(request, _BODIES[path], episode)
        if request.method == "GET" and path == _MODELS:
            return _json({"object": "list", "data": [_model(MODEL)]})
        if request.method == "GET" and path.startswith(f"{_MODELS}/"):
            return _json(_model(path.removeprefix(f"{_MODELS}/")))
        served = ", ".join([*(f"POST {known}" for known in _BODIES), f"GET {_MODELS}"])
        status = 405 if path in (*_BODIES, _MODELS) else 404
        raise ApiError(status, f"there is no {request.method} {path}, only {served}", "unknown_url")
    except Exception as error:
        return _error_response(ApiError.of(error))


async def _take_turn(
    request: web.BaseRequest, kind: type[Body], episode: ServedEpisode
) -> web.StreamResponse:
    data = await _read(request)
    try:
        body = msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ApiError.invalid(f"the body cannot be used: {error}") from None
    idempotency_key = request.headers.get("Idempotency-Key", "")
    digest = hashlib.sha256(f"{kind.__name__} {idempotency_key!a} ".encode())
    digest.update(data)
    retry = bool(idempotency_key) or request.headers.get(_RETRY_COUNT, "0") != "0"
    turn = episode.join(digest.digest(), body.query(), retry=retry)
    turn.waiting += 1
    try:
        response = await _answer(request, body, turn)
        turn.delivered = True
        return response
    finally:
        turn.waiting -= 1


async def _read(request: web.BaseRequest) -> bytearray:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise ApiError(415, "the body must not be compressed", "unsupported_encoding")
    data = bytearray()
    if (request.content_length or 0) <= BODY_LIMIT:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while len(data) <= BODY_LIMIT:
            if not (chunk := await request.content.readany()):
                return data
            data += chunk
    raise ApiError(413, f"the body is larger than {BODY_LIMIT >> 20} MiB", "request_too_large")


async def _answer(request: web.BaseRequest, body: Body, turn: ServedTurn) -> web.StreamResponse:
    """A stream begins only at its first comment, so that an error that comes sooner has its own status."""
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    interval = _heartbeat(request) if body.stream else None
    while not (await asyncio.wait([turn.task], timeout=interval))[0]:
        await stream.prepare(request)
        await stream.write(b": waiting\n\n")
    outcome = turn.outcome()
    if isinstance(outcome, ApiError):
        if not stream.prepared:
            return _error_response(outcome)
    elif not body.stream:
        return _json(body.response(outcome))
    await stream.prepare(request)
    await stream.write_eof("".join(body.events(outcome)).encode())
    return stream


def _heartbeat(request: web.BaseRequest) -> float:
    """OpenAI's clients state their timeout, which may be shorter than the usual interval."""
    with suppress(KeyError, ValueError):
        return max(0.05, min(HEARTBEAT, float(request.headers["x-stainless-read-timeout"]) / 4))
    return HEARTBEAT


def _model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "tailrace"}


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=json.dumps(value).encode(), status=status, content_type="application/json")


def _error_response(error: ApiError) -> web.Response:
    response = _json({"error": error.json()}, error.status)
    response.headers["x-should-retry"] = "false"
    return response
