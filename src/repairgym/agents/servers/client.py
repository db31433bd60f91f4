"""Requests to an OpenAI-style server, repeated while it is busy or failing."""

import asyncio
import json
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from typing import Any, TypeVar

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.servers.address import Address
from repairgym.agents.servers.connections import Connections
from repairgym.agents.servers.failures import Failure
from repairgym.agents.threads import LoopThread
from repairgym.errors import RepairGymError

_T = TypeVar("_T")
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_CONNECT_TRIES = 3
_NO_SERVER = (None, 502, 503, 504)
"""No answer, or that of a gateway with nothing behind it."""

logger = logging.getLogger(__name__)


class Client:
    """Raises `Failure`, which the policy either acts on or hands to `explain`."""

    def __init__(self, name: str, address: Address, config: EpisodeConfig) -> None:
        self._name, self._address, self._config = name, address, config
        self._has_answered = False
        self._connections = Connections(address, config.request_timeout)

    async def generate(
        self, path: str, body: Mapping[str, Any], read: Callable[[dict[str, Any]], _T]
    ) -> tuple[_T, float]:
        """What `read` makes of the answer, and the seconds lost to failed tries."""

        async def attempt() -> _T:
            text = await self._connections.send(path, body)
            try:
                result = read(_completion_in(text))
            except (ValueError, LookupError, TypeError, AttributeError):
                # From a server that has worked, this is a passing fault. Otherwise it is another service.
                raise Failure(None if self._has_answered else 200, f"not a completion: {text}") from None
            self._has_answered = True
            return result

        try:
            return await self._repeat(attempt)
        except Failure as failure:
            failure.is_server_down = failure.may_pass and await self._is_down()
            raise

    async def request(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        """The text of the answer. Without a body this is a GET."""
        return (await self._repeat(lambda: self._connections.send(path, body)))[0]

    async def probe(self, path: str) -> str:
        """A GET that does not wait for a busy server."""
        return (await self._repeat(lambda: self._connections.send(path, None), only_to_connect=True))[0]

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
        return failure.explain(self._name, self._address, advice, has_answered=self._has_answered)

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def _is_down(self) -> bool:
        """If so, every later episode would wait as long in vain."""
        try:
            await self._connections.send("models", None)
        except Failure as failure:
            return failure.status in _NO_SERVER
        return False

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
                if left <= 0 or not failure.may_pass:
                    raise
                # Spread out, so that episodes that failed together do not come back together.
                pause = min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1)
                asked = failure.retry_after or 0
                logger.debug("Try %d failed: %s", tries, self.explain(failure))
                await asyncio.sleep(min(max(asked, 0) + pause, left))
                if asked > left:
                    raise


def _completion_in(text: str) -> dict[str, Any]:
    """Gateways report a failure behind them, and engines one of their own, under status 200."""
    answer: dict[str, Any] = json.loads(text)
    if error := answer.get("error"):
        code = error.get("code") if isinstance(error, dict) else None
        raise Failure(code if isinstance(code, int) and 400 <= code < 600 else 500, text)
    reason = answer["choices"][0].get("finish_reason")
    if reason in ("abort", "error", "insufficient_system_resource"):
        raise Failure(None, f"the reply ended in {reason}")
    if reason == "content_filter":
        raise Failure(200, "the reply ended in content_filter")
    return answer
