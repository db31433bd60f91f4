"""Implements the gateway: the HTTP server through which a harness reaches the policy.

It listens on no port. Each episode has its own, and is handed the connections of that episode's relay.
"""

import asyncio
import json
import logging
import re
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from aiohttp import web

from repairgym.agents.harnesses import apis
from repairgym.agents.harnesses.apis import Answer, Json, Refusal, Request
from repairgym.agents.harnesses.calls import BudgetSpent, Calls, Unreadable
from repairgym.agents.policy import ContextFull

_ROUTES: dict[str, type[Request]] = {
    "/chat/completions": apis.ChatRequest,
    "/responses": apis.ResponsesRequest,
    "/messages": apis.MessagesRequest,
    "/messages/count_tokens": apis.MessagesRequest,
}
_LARGEST_REQUEST = 32 << 20
_MOST_AT_ONCE = 16
"""The requests that are read and answered at once. Further ones wait, and take no memory."""
_KEEP_ALIVE_SECONDS = 10.0
_CHARS_PER_TOKEN = 4
_SURROGATE = re.compile(rb"(?i)\\ud[89a-f]")

# What a sandbox sends is no fault of ours, and must not fill the user's terminal.
_quiet = logging.getLogger(__name__)
_quiet.propagate = False
_quiet.addHandler(logging.NullHandler())


class Gateway:
    """Serves one episode, on the event loop on which it was entered."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.key = f"sk-{secrets.token_hex(24)}"
        self.failure: BaseException | None = None
        """What the policy raised. The harness is then stopped, and the episode has no verdict."""
        self._slots = asyncio.Semaphore(_MOST_AT_ONCE)
        self._tasks: set[asyncio.Future[Any]] = set()
        self._is_closed = False

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=_quiet)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closed = True
        for connection in self._server.connections:
            connection.force_close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def accept(self, connection: socket.socket) -> None:
        """Serve a connection. Any thread may call this."""

        def serve() -> None:
            if self._is_closed:
                return connection.close()
            return self._keep(
                asyncio.ensure_future(self._loop.connect_accepted_socket(self._server, connection))
            )

        self._loop.call_soon_threadsafe(serve)

    def must_stop(self) -> bool:
        return self._is_closed or self.failure is not None or self._calls.must_stop()

    def _keep(self, task: "asyncio.Future[Any]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        route = http.path.removeprefix("/v1").rstrip("/")
        kind = _ROUTES.get(route, apis.ChatRequest)
        keys = (http.headers.get("x-api-key", ""), http.headers.get("Authorization", "").partition(" ")[2])
        if not any(secrets.compare_digest(x.encode(errors="replace"), self.key.encode()) for x in keys):
            return _refused(kind, Refusal(401, "This is not this episode's key.", "invalid_api_key"))
        if http.method == "GET" and route == "/models":
            model = {
                "id": apis.MODEL,
                "object": "model",
                "type": "model",
                "created": 0,
                "owned_by": "repairgym",
            }
            return _json({"object": "list", "data": [model], "has_more": False})
        if http.method != "POST" or route not in _ROUTES:
            return _refused(kind, Refusal(404, f"The routes are /v1{', /v1'.join(_ROUTES)} and /v1/models."))
        async with self._slots:
            try:
                body = await http.clone(client_max_size=_LARGEST_REQUEST).read()
                request = kind(_parsed(body), self._calls.histories)
            except web.HTTPRequestEntityTooLarge:
                return _refused(kind, Refusal(413, f"A request may have {_LARGEST_REQUEST >> 20} MB."))
            except apis.MALFORMED as error:
                cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
                return _refused(kind, Refusal(400, f"The request is malformed: {cause}."))
            if route.endswith("/count_tokens"):
                return _json({"input_tokens": self._count(request)})
            self._keep(sampling := asyncio.create_task(self._sample(request)))
            try:
                return await self._respond(http, request, sampling)
            finally:
                sampling.cancel()  # The harness has hung up.

    def _count(self, request: Request) -> int:
        """Estimate a prompt's length, without its template."""
        text = json.dumps([request.tools, request.messages], ensure_ascii=False)
        if (tokenizer := self._calls.policy.tokenizer) is None:
            return len(text) // _CHARS_PER_TOKEN
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    async def _sample(self, request: Request) -> Answer | Refusal:
        """Ask the policy. Where the episode ends instead, the harness is kept waiting until it is stopped."""
        try:
            return await self._calls.answer(request)
        except ContextFull:
            return request.context_full(self._calls.max_context)
        except Unreadable as error:
            return Refusal(400, str(error))
        except BudgetSpent:
            pass
        except (Exception, asyncio.CancelledError) as error:  # The episode raises it.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self.failure = self.failure or error
        return await asyncio.Future[Refusal]()

    async def _respond(
        self, http: web.BaseRequest, request: Request, sampling: "asyncio.Task[Answer | Refusal]"
    ) -> web.StreamResponse:
        """Send the reply. A stream starts early only if sampling is slow, so a refusal has its status."""
        await asyncio.wait([sampling], timeout=_KEEP_ALIVE_SECONDS if request.streams else None)
        if sampling.done() and not request.fails_in_stream:
            if isinstance(answer := sampling.result(), Refusal):
                return _refused(type(request), answer)
            if not request.streams:
                return _json(request.reply(answer))
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        stream.force_close()
        with suppress(ConnectionError):
            await stream.prepare(http)
            while not sampling.done():
                await stream.write(b": keep-alive\n\n")
                await asyncio.wait([sampling], timeout=_KEEP_ALIVE_SECONDS)
            answer = sampling.result()
            events = request.error_events(answer) if isinstance(answer, Refusal) else request.events(answer)
            await stream.write_eof(_event_stream(events))
        return stream


def _parsed(body: bytes) -> Any:
    """Parse JSON without the halves of surrogate pairs, which no tokenizer or file takes."""
    value = json.loads(body.decode(errors="replace"))
    if _SURROGATE.search(body):
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def _json(body: Json, status: int = 200) -> web.Response:
    response = web.json_response(body, status=status)
    response.force_close()  # An open connection keeps the relay busy.
    return response


def _refused(kind: type[Request], refusal: Refusal) -> web.Response:
    return _json(kind.error(refusal), refusal.status)


def _event_stream(events: Iterable[Json | str]) -> bytes:
    def written(event: Json | str) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"

    return "".join(map(written, events)).encode()
