"""Sends requests to an OpenAI-style model server, and repeats them while it is busy or failing."""

import asyncio
import base64
import email.utils
import json
import logging
import math
import os
import random
import re
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp
import certifi
from requests.utils import get_environ_proxies, select_proxy

from repairgym.agents.config import EpisodeConfig, hide_secrets, public_url, secrets_in
from repairgym.agents.policy import RequestRefused
from repairgym.errors import PolicyError, RepairGymError, SetupError
from repairgym.runs.threads import LoopThread

_ACCOUNT_HEADERS = {
    "OPENAI_API_KEY": {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}
}
"""Environment variables that decide who is billed, with the header that carries each."""

_CONTEXT_FULL = re.compile(
    r"""
      context[ _](length|window|size|limit|overflow) | (maximum|model's)\ context | max[_-]model[_-]len
    | maximum\ (model|prompt)\ length | (prompt|input|request)(\ is)?\ too\ long | reduce\ the\ length\ of
    | input\ token\ count | input\ tokens\ exceed | exceeded\ model\ token\ limit
    | `inputs`\ (tokens\ \+|must\ have\ less)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient[_ ](quota|balance|credit)|credit balance", re.IGNORECASE)
_OVER_RATE_LIMIT = re.compile(r"request too large for .* per (min|day)", re.IGNORECASE)
"""One request alone exceeds the account's rate limit, so no wait helps."""
_FILTERED = re.compile(
    r"content[_ ](filter|policy|management)|moderation|flagged|(bio|misalignment)_policy", re.IGNORECASE
)
_FAILED_ENDING = re.compile(r"error|abort|cancel|fail|time_?out|interrupt|overload|insufficient")
_FILTERED_ENDING = re.compile(r"content_filter|safety|sensitive|recitation|prohibited")
_NO_TOOLS = re.compile(r"tool[_ -]choice|tool[_ -]call[_ -]parser|support tool|tools param", re.IGNORECASE)
_QUOTED_CHARS = 500

_CONNECT_SECONDS = 20.0
_IDLE_SECONDS = 4.0
"""This is less than uvicorn's five, so that no request is sent on a connection that is being closed."""
_UNREACHABLE = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)

_Session = tuple[aiohttp.ClientSession, AsyncGenerator[aiohttp.ClientSession, None]]

_T = TypeVar("_T")
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_CONNECT_TRIES = 3
_QUIET_TRIES = 5
_NO_SERVER = (None, 502, 503, 504)
"""The statuses of no answer, and of a gateway with nothing behind it."""

logger = logging.getLogger(__name__)


class Address:
    """A server's URL and credentials. None of `secrets` may reach a file, a log or an error."""

    def __init__(
        self, url: str, key_variable: str, extra_body: Mapping[str, object], socket: Path | None = None
    ) -> None:
        """With a Unix `socket`, requests go there and not to the URL's host."""
        self.socket = socket
        if (public := public_url(url)) is None:
            raise SetupError("The server's address is not usable. Give one such as http://localhost:8000/v1.")
        parts = urlsplit(url.strip())
        self.url = public if parts.path.strip("/") else f"{public}/v1"
        # A cluster's proxy settings often forget to leave out this machine.
        self.proxy = None if parts.hostname in ("localhost", "127.0.0.1", "::1") else _proxy_for(self.url)
        self.query = dict(parse_qsl(parts.query))
        self.key_variable = key_variable
        self.key = _header_value(key_variable)
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        login = base64.b64encode(f"{user}:{password}".encode()).decode() if user or password else ""
        self.headers = {
            header: value
            for variable, header in _ACCOUNT_HEADERS.get(key_variable, {}).items()
            if (value := _header_value(variable))
        }
        if login or self.key:
            self.headers["Authorization"] = f"Basic {login}" if login else f"Bearer {self.key}"
        in_url = (password or user, login, parts.query, *self.query.values())
        of_proxy = urlsplit(self.proxy or "").password or ""
        self.secrets = (self.key, *in_url, of_proxy, *secrets_in(extra_body))


def _header_value(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise SetupError(f"{variable} holds a line break or a character that no key has. Set it again.")
    return value


def _proxy_for(url: str) -> str | None:
    proxy = select_proxy(url, get_environ_proxies(url))
    if not proxy:
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if public_url(proxy) is None:
        raise SetupError(
            f"The proxy that is set for {url} is not an HTTP proxy. "
            "Set HTTPS_PROXY or HTTP_PROXY to one, or add the server to NO_PROXY."
        )
    return proxy


@dataclass
class Failure(Exception):
    """One request that gave no usable answer."""

    status: int | None
    """The HTTP status, or None if no answer came."""
    text: str
    retry_after: float | None = None
    is_unreachable: bool = False
    is_server_down: bool = False
    """The retries are used up, and the server does not even answer a request for its models."""
    is_final: bool = False
    """The failure would recur, whatever its status suggests."""

    @property
    def message(self) -> str:
        """The start of the server's message. Further on, it may quote the conversation."""
        return _message_in(self.text)[:_QUOTED_CHARS]

    @property
    def is_context_full(self) -> bool:
        """Whether the server refused the prompt as too long.

        The episode is then graded, so a rate limit or a crash that mentions the context must not count.
        """
        if self.status == 500:
            return "exceeds the available context size" in self.text  # Older llama.cpp.
        # Further on, a server may quote the conversation.
        return self.status in (400, 413, 422) and bool(_CONTEXT_FULL.search(self.text[:_QUOTED_CHARS]))

    @property
    def is_retryable(self) -> bool:
        """Whether the same request may succeed later."""
        if self.status is None or self.status == 200:  # The text of a 200 may be the model's own.
            return not self.is_final
        is_busy = self.status in (408, 409, 425, 429) or (self.status >= 500 and self.status != 501)
        is_lasting = self.is_final or self.is_context_full or _OVER_RATE_LIMIT.search(self.message)
        return is_busy and not (is_lasting or _NO_CREDIT.search(self.text))

    def explain(self, name: str, address: Address, advice: str = "", *, has_answered: bool) -> RepairGymError:
        """Build the error to raise: a `SetupError`, which stops the run, if every episode would fail too."""
        message = hide_secrets(_message_in(self.text), address.secrets)
        cause = " ".join(message.split())[:_QUOTED_CHARS].rstrip(".")
        what = "gave no answer" if self.status is None else f"answered {self.status}"
        said = f"{name}: {address.url} {what} ({cause})."
        if self.is_unreachable and not has_answered:
            return SetupError(f"{said} Start the server, or correct --base-url.")
        if self.is_server_down and self.status == 200 and not has_answered:
            return SetupError(f"{said} It lists no models either. Check --base-url.")
        if self.is_server_down:
            return SetupError(f"{said} It stayed down. Start it, then run the same command again to resume.")
        if self.is_retryable:
            return PolicyError(f"{said} Check the server, lower `workers` or raise `retry_timeout`.")
        if self.status == 402 or _NO_CREDIT.search(self.text):
            return SetupError(f"{said} Add credit to the account, then run the same command again.")
        if _OVER_RATE_LIMIT.search(self.message):
            return SetupError(f"{said} Raise the account's rate limit, or set `max_context` well below it.")
        if _FILTERED.search(self.text):
            return PolicyError(f"{said} The server's filter refused this episode.")
        if self.status == 401 or (self.status == 403 and not has_answered):
            return SetupError(f"{said} Set {address.key_variable} to a key that this server accepts.")
        if advice:
            return SetupError(f"{said} {advice}")
        if self.status in (404, 405, 501):
            return SetupError(f"{said} Check the model's name, and --base-url, which usually ends in /v1.")
        if has_answered:
            return RequestRefused(f"{said} The server refused this request, though it took others.")
        if _NO_TOOLS.search(self.text):
            return SetupError(f'{said} Enable tool calls on the server, or set `tool_calls = "text"`.')
        return SetupError(f"{said} Check the model's name, --base-url, `extra_body` and `max_new_tokens`.")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Read the seconds that a server asks us to wait, given as seconds, milliseconds or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit
            return seconds if math.isfinite(seconds) else None
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def _message_in(body: str) -> str:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else json.dumps(found)


class Connections:
    """Sends HTTP requests to one server, at a cost that does not grow with the number under way."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        # Connections belong to the event loop that opened them.
        self._sessions: dict[asyncio.AbstractEventLoop, _Session] = {}

    async def send(self, path: str, body: Mapping[str, Any] | None) -> str:
        """Send a POST, or a GET without a body, and return the answer's text or raise `Failure`."""
        address, session = self._address, await self._session()
        try:
            async with session.request(
                "GET" if body is None else "POST",
                f"{address.url}/{path}",
                params=address.query,
                data=None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="replace"),
                proxy=address.proxy,
            ) as answer:
                text = (await answer.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"{type(error).__name__} {error}"
            raise Failure(None, cause, is_unreachable=isinstance(error, _UNREACHABLE)) from None
        if answer.status >= 300:
            raise Failure(answer.status, text, retry_after(answer.headers))
        return text

    async def aclose(self) -> None:
        if opened := self._sessions.pop(asyncio.get_running_loop(), None):
            await opened[1].aclose()

    async def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            for ended in [each for each in list(self._sessions) if each.is_closed()]:
                self._sessions.pop(ended, None)
            holder = self._hold_session()
            self._sessions[loop] = await anext(holder), holder
        return self._sessions[loop][0]

    async def _hold_session(self) -> AsyncGenerator[aiohttp.ClientSession, None]:
        """Hold a session open in a generator, which an event loop closes when it ends."""
        uses_tls = self._address.url.startswith("https:")
        pooling: dict[str, Any] = {"limit": 0, "keepalive_timeout": _IDLE_SECONDS}
        async with aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(self._address.socket), **pooling)
            if self._address.socket
            else aiohttp.TCPConnector(**pooling, ssl=_trusted() if uses_tls else True),
            headers={
                "Content-Type": "application/json",
                "Accept": "application/json",
                **self._address.headers,
            },
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=_CONNECT_SECONDS),
        ) as session:
            yield session


@cache
def _trusted() -> ssl.SSLContext:
    """Trust the machine's certificates or `SSL_CERT_FILE`, or else certifi's, as macOS may have none."""
    context = ssl.create_default_context()
    paths = ssl.get_default_verify_paths()
    if not (paths.cafile or paths.capath):
        context.load_verify_locations(certifi.where())
    return context


class Client:
    """Sends requests with retries. It raises `Failure`, which a policy handles or passes to `explain`."""

    def __init__(self, name: str, address: Address, config: EpisodeConfig) -> None:
        self._name, self._address, self._config = name, address, config
        self.has_answered = self._has_warned = False
        self._connections = Connections(address, config.request_timeout)

    async def generate(
        self, path: str, body: Mapping[str, Any], read: Callable[[dict[str, Any]], _T]
    ) -> tuple[_T, float]:
        """Request a completion, and return what `read` makes of it and the seconds lost to failures."""

        async def attempt() -> _T:
            result = _read_json(await self._connections.send(path, body), read, "a completion")
            self.has_answered = True
            return result

        try:
            return await self._repeat(attempt)
        except Failure as failure:
            failure.is_server_down = failure.is_retryable and await self._is_down()
            raise

    async def list_models(self) -> dict[str, dict[str, Any]]:
        """Return the card of each model that the server lists, by name."""

        def read(answer: dict[str, Any]) -> dict[str, dict[str, Any]]:
            return {card["id"]: card for card in answer["data"]}

        async def attempt() -> dict[str, dict[str, Any]]:
            return _read_json(await self._connections.send("models", None), read, "a list of models")

        try:
            return (await self._repeat(attempt, only_to_connect=not self.has_answered))[0]
        except Failure as failure:
            if self.has_answered or failure.is_unreachable or not failure.is_retryable:
                raise
        return (await self._repeat(attempt))[0]

    async def command(self, path: str, body: Mapping[str, Any], is_final: Callable[[Failure], bool]) -> None:
        """Send a POST whose answer is a plain confirmation, and retry unless a failure `is_final`."""

        async def attempt() -> None:
            try:
                text = (await self._connections.send(path, body)).lstrip()
                if text.startswith(("{", "<")):
                    _read_json(text, dict, "a confirmation")
            except Failure as failure:
                failure.is_final = is_final(failure)
                raise

        await self._repeat(attempt)

    async def probe(self, path: str, body: Mapping[str, Any] | None = None) -> None:
        """Send a POST, or a GET without a body, and retry only to connect, without waiting for a server."""
        await self._repeat(lambda: self._connections.send(path, body), only_to_connect=True)

    def wait_for(self, work: Awaitable[_T]) -> _T:
        """Do `work`, which uses this client, and block until it ends."""
        with closing(LoopThread()) as loop:
            try:
                return loop.run(work)
            except Failure as failure:
                raise self.explain(failure) from None
            finally:
                loop.run(self.aclose())

    def explain(self, failure: Failure, advice: str = "") -> RepairGymError:
        return failure.explain(self._name, self._address, advice, has_answered=self.has_answered)

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def _is_down(self) -> bool:
        """Check whether the server is down, in which case every later episode would wait in vain."""
        try:
            listing = await self._connections.send("models", None)
        except Failure as failure:
            return failure.status in _NO_SERVER
        with suppress(Failure):
            return _read_json(listing, lambda _: False, "a list of models")
        return True

    async def _repeat(
        self, attempt: Callable[[], Awaitable[_T]], *, only_to_connect: bool = False
    ) -> tuple[_T, float]:
        began, deadline, tries = time.monotonic(), None, 0
        while True:
            lost, tries = time.monotonic() - began, tries + 1
            try:
                return await attempt(), lost
            except Failure as failure:
                deadline = deadline or time.monotonic() + self._config.retry_timeout
                left = deadline - time.monotonic()
                if only_to_connect and not (failure.is_unreachable and tries < _CONNECT_TRIES):
                    raise
                if left <= 0 or not failure.is_retryable:
                    raise
                # Spread out, so that episodes that failed together do not come back together.
                pause = min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1)
                asked = failure.retry_after or 0
                logger.debug("Try %d failed: %s", tries, self.explain(failure))
                if tries == _QUIET_TRIES and not (self.has_answered or self._has_warned):
                    # A wrong address may look like a failing gateway, and would hang in silence.
                    self._has_warned = True
                    logger.warning("%s Still trying; is --base-url right?", self.explain(failure))
                await asyncio.sleep(min(max(asked, 0) + pause, left))
                if asked > left:
                    raise


def first_choice(answer: dict[str, Any]) -> dict[str, Any]:
    """Return a completion's choice, or raise the failure that it reports under status 200."""
    choice: dict[str, Any] = answer["choices"][0]
    _raise_error_in(choice)
    _raise_error_in(choice.get("message") or {})
    # OpenRouter may say "stop" where the provider behind it named a failure.
    reason = " ".join(str(choice.get(x) or "") for x in ("finish_reason", "native_finish_reason"))
    reason = reason.strip().lower()
    if _FILTERED_ENDING.search(reason):
        raise Failure(200, f"a content filter ended the reply with {reason}", is_final=True)
    if _FAILED_ENDING.search(reason):
        raise Failure(200, f"the reply ended in {reason}")
    return choice


def _read_json(text: str, read: Callable[[dict[str, Any]], _T], expected: str) -> _T:
    """Apply `read` to the body of a 200, which may be an error, a gateway's page or half an answer."""
    try:
        answer = json.loads(text)
        _raise_error_in(answer)
        return read(answer)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Failure(200, f"not {expected}: {text}") from None


def _raise_error_in(part: dict[str, Any]) -> None:
    """Raise the `error` that a part of an answer holds, with the status that its code stands for."""
    if not (error := part.get("error")):
        return
    code = str(error.get("code")) if isinstance(error, dict) else ""
    text = json.dumps({"error": error})
    if re.fullmatch(r"[45]\d\d", code):
        raise Failure(int(code), text)
    if code == "context_length_exceeded":
        raise Failure(400, json.dumps({"code": code, "error": error}))
    raise Failure(500, text, is_final=bool(_FILTERED.search(text)))
