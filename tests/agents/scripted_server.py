"""An OpenAI-style and vLLM-style server on loopback, driven by a function of the request.

    with ScriptedServer(lambda request: call("submit") if request.turn else "Hello.", delay=1) as server:
        rollout(tasks, "openai:scripted", base_url=server.url)

The function, which may be `async` and must not block, returns text, `chat(...)`, `call(...)`,
`completion(...)`, `responded(...)`, `error(...)`, a `Response` or `DROP`. It speaks bare HTTP/1.1 on one thread, so that
benchmarks measure the client.
"""

import asyncio
import inspect
import json
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

DROP = object()
"""Close the connection without an answer."""


@dataclass
class Request:
    path: str
    headers: dict
    """With names in lower case."""
    body: dict | None

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def turn(self):
        """How many replies the conversation holds."""
        return sum(message["role"] == "assistant" for message in self.messages)


@dataclass
class Response:
    body: object
    """A string is sent as it is, and anything else as JSON."""
    status: int = 200
    headers: dict = field(default_factory=dict)

    def encode(self):
        is_text = isinstance(self.body, str)
        data = (self.body if is_text else json.dumps(self.body)).encode()
        kind = "text/plain" if is_text else "application/json"
        headers = {"Content-Type": kind, "Content-Length": len(data), **self.headers}
        lines = [f"HTTP/1.1 {self.status} Scripted", *(f"{key}: {value}" for key, value in headers.items())]
        return "\r\n".join(lines).encode() + b"\r\n\r\n" + data


def chat(text=None, *, calls=(), finish_reason=None, tokens=(100, 10), **fields):
    """`calls` holds names with their arguments; arguments that are a string are sent as they are."""
    message = {"role": "assistant", "content": text, **fields}
    for number, (name, arguments) in enumerate(calls):
        spelled = arguments if isinstance(arguments, str) else json.dumps(arguments)
        tool_call = {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": spelled}}
        message.setdefault("tool_calls", []).append(tool_call)
    reason = finish_reason or ("tool_calls" if calls else "stop")
    return Response(
        {
            "id": "scripted",
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]},
        }
    )


def call(name, /, **arguments):
    return chat(calls=[(name, arguments)])


def completion(token_ids, logprobs=None, *, finish_reason="stop", **fields):
    """What vLLM's /v1/completions answers to `return_token_ids`."""
    logprobs = {"token_logprobs": [-1.0] * len(token_ids) if logprobs is None else logprobs}
    choice = {"index": 0, "token_ids": token_ids, "logprobs": logprobs, "finish_reason": finish_reason}
    return Response({"object": "text_completion", "choices": [{**choice, **fields}]})


def responded(*output, status="completed", reason=None, tokens=(100, 10, 4), **fields):
    """What /v1/responses answers. `tokens` are those read, those sampled, and the thoughts among them."""
    usage = {
        "input_tokens": tokens[0],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": tokens[1],
        "output_tokens_details": {"reasoning_tokens": tokens[2]},
        "total_tokens": tokens[0] + tokens[1],
    }
    echoed = {"model": "scripted", "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    ending = {"status": status, "error": None, "incomplete_details": reason and {"reason": reason}}
    body = {"id": "resp_1", "object": "response", "created_at": 0, "output": list(output), "usage": usage}
    return Response(body | echoed | ending | fields)


def error(status, message="Scripted failure.", *, retry_after=None, **fields):
    headers = {} if retry_after is None else {"Retry-After": retry_after}
    return Response({"error": {"message": message, **fields}}, status, headers)


class ScriptedServer:
    """`models` answers GET /v1/models at once; with None the script does. `delay` comes before other answers."""

    def __init__(self, script, *, delay=0.0, models=({"id": "scripted"},), record=True, socket=None):
        self._socket = socket
        self.script, self.delay, self.models, self._record = script, delay, models, record
        self.requests = []
        """Those that the script got, unless `record` is off."""
        self.served = self.connections = self.most_at_once = self._at_once = 0
        self._failures = []

    def __enter__(self):
        started = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)], daemon=True)
        self._thread.start()
        address = started.result(60)
        self.url = None if self._socket else f"http://127.0.0.1:{address[1]}/v1"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()
        if self._failures:
            raise self._failures[0]

    async def _serve(self, started):
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        if self._socket:
            server = await asyncio.start_unix_server(self._converse, self._socket)
        else:
            server = await asyncio.start_server(self._converse, "127.0.0.1", 0, backlog=4096)
        started.set_result(server.sockets[0].getsockname())
        await self._stopped.wait()
        server.close()

    async def _converse(self, reader, writer):
        self.connections += 1
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while (response := await self._answer(await _read_request(reader))) is not DROP:
                writer.write(response.encode())
                await writer.drain()
        writer.close()
        self.connections -= 1

    async def _answer(self, request):
        if self.models is not None and request.path.partition("?")[0] == "/v1/models":
            return Response({"object": "list", "data": list(self.models)})
        self.served += 1
        if self._record:
            self.requests.append(request)
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            await asyncio.sleep(self.delay)
            answer = self.script(request)
            answer = await answer if inspect.isawaitable(answer) else answer
            return chat(answer) if isinstance(answer, str) else answer
        except Exception as failure:  # noqa: BLE001 - raised in the test when the server stops.
            self._failures.append(failure)
            return error(400, f"The script failed: {failure!r}")
        finally:
            self._at_once -= 1


async def _read_request(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    data = await reader.readexactly(int(headers.get("content-length", 0)))
    return Request(first.split()[1], headers, json.loads(data) if data else None)
