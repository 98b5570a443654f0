"""The routes, and who may use them."""

import asyncio
import gc
import json
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial
from importlib.resources import files
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from nightloop.errors import InputError
from nightloop.serving.batcher import Batchers, Piece
from nightloop.serving.protocol import Answer, read_request
from nightloop.training.long.checkpoint import Trained

MOST_BYTES = 2**20
MOST_BYTES_READ_IN_PLACE = 2**12
"""A longer request is tokenised on another thread, so that the streams do not wait for it."""
MOST_AT_ONCE = 16
PAGES = {"/": ("chat.html", "text/html"), "/chat.js": ("chat.js", "text/javascript")}
POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'"


def refusal(status: int, message: str) -> Response:
    return JSONResponse(_error(status, message), status)


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "code": status}}


class Server:
    """The ASGI application: the chat page, and OpenAI's completion API for one model."""

    def __init__(self, trained: Trained, port: int, cores: int) -> None:
        self._trained = trained
        self._name = trained.card.name
        self._began = int(time.time())
        self._at_work = 0
        self._batchers = Batchers(trained, cores)
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")}
        routes = [
            *(Route(path, partial(_page, *page)) for path, page in PAGES.items()),
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", partial(self._complete, chat=True), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, chat=False), methods=["POST"]),
        ]
        self._routes: ASGIApp = Starlette(routes=routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._is_local(Headers(scope=scope)):
            response = refusal(403, "Only this machine's own programs, and this server's own page, may use it.")
            await response(scope, receive, send)
        elif scope["method"] != "POST":
            await self._routes(scope, receive, send)
        elif self._at_work >= MOST_AT_ONCE:
            response = refusal(429, f"{MOST_AT_ONCE} requests are being answered already. Try again shortly.")
            await response(scope, receive, send)
        else:
            self._at_work += 1
            try:
                with suppress(asyncio.CancelledError):  # by a second Ctrl-C, for which uvicorn would print a traceback
                    await self._routes(scope, receive, send)
            finally:
                self._at_work -= 1

    def _is_local(self, headers: Headers) -> bool:
        """Whether no other site sent the request. Any page can reach loopback, under its own origin or host name."""
        host = headers.get("host", "").lower()
        our_origin = f"http://{host}"
        return host in self._hosts and headers.get("origin", our_origin) == our_origin

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"at_work": self._at_work})

    async def _models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._began, "owned_by": "nightloop"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, request: Request, chat: bool) -> Response:
        try:
            content = await _body(request)
            if content is None:
                return refusal(413, f"A request may have {MOST_BYTES:,} bytes.")
            body = json.loads(content)
            read = partial(read_request, self._trained, body, chat)
            generation = read() if len(content) <= MOST_BYTES_READ_IN_PLACE else await run_in_threadpool(read)
        except (ValueError, RecursionError, ClientDisconnect):
            return refusal(400, "The body is not whole JSON.")
        except InputError as error:
            return refusal(400, str(error))
        pieces = _while_connected(request, self._batchers.pieces(generation))
        answer = Answer(model=self._name, generation=generation, chat=chat)
        if body.get("stream"):
            options = body.get("stream_options")
            with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
            return EventStream(_events(answer, pieces, with_usage))

        text = ""
        async with aclosing(pieces):
            async for piece in pieces:
                text += piece.text
                if piece.fault:
                    return refusal(500, _explained(piece.fault))
        return JSONResponse(answer.whole(text))


class EventStream(StreamingResponse):
    """A stream whose source ends when the client leaves. Starlette's watch for that costs as much as ten tokens."""

    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


async def _page(name: str, kind: str, request: Request) -> Response:
    return Response(files(__package__).joinpath(name).read_bytes(), 200, {"Content-Security-Policy": POLICY}, kind)


async def _body(request: Request) -> bytearray | None:
    """The body of a request, or None if it is too long."""
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        return None
    content = bytearray()
    async for block in request.stream():
        content += block
        if len(content) > MOST_BYTES:
            return None
    return content


async def _while_connected(request: Request, pieces: AsyncGenerator[Piece]) -> AsyncGenerator[Piece]:
    """The pieces, until the client leaves."""
    departure = asyncio.ensure_future(request.receive())  # after the body, there is no other message
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                if departure.done():
                    return
                yield piece
    finally:
        departure.cancel()


def _explained(fault: Exception) -> str:
    """What is wrong with the model. Any other fault is raised."""
    if not isinstance(fault, InputError):
        raise fault
    return str(fault)


async def _events(answer: Answer, pieces: AsyncGenerator[Piece], with_usage: bool) -> AsyncIterator[str]:
    """The answer as server-sent events. Those that are ready together are sent together."""
    ready = [_event(answer.piece("", first=True))]
    async with aclosing(pieces):
        async for piece in pieces:
            if piece.text:
                ready.append(_event(answer.piece(piece.text)))
            if piece.fault:
                ready.append(_event(_error(500, _explained(piece.fault))))
            elif piece.is_last:
                ready.append(_event(answer.piece("", last=True)))
                if with_usage:
                    ready.append(_event(answer.usage()))
                ready.append("data: [DONE]\n\n")
            if ready:
                yield "".join(ready)
                ready.clear()


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


class HangingUpServer(uvicorn.Server):
    """A server that hangs up on its clients when it is stopped, so that their requests end as if they had left."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def serve(trained: Trained, port: int, cores: int, announce: Callable[[str], None]) -> None:
    """Serves on loopback until Ctrl-C. Port 0 is any free one."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Port {port} cannot be used: {error.strerror}. Choose another with --port.") from None
    with listener:
        # Connections inherit this. Without it, each reply on one that is kept alive waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        _, port = listener.getsockname()
        app = Server(trained, port, cores)
        config = uvicorn.Config(
            app, log_level="error", lifespan="off", ws="none", access_log=False, proxy_headers=False
        )
        gc.freeze()  # or a collection would go through all of torch now and then, while every client waits
        announce(f"http://127.0.0.1:{port}")
        HangingUpServer(config).run([listener])
