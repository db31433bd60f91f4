"""What a failed request means: wait and repeat it, end the episode, or stop the run."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from repairgym.agents.secrets import hide_secrets
from repairgym.agents.servers.address import Address
from repairgym.errors import PolicyError, RepairGymError, SetupError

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
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|moderation|flagged", re.IGNORECASE)
_NO_TOOLS = re.compile(r"tool[_ -]choice|tool[_ -]call[_ -]parser|support tool|tools param", re.IGNORECASE)
_QUOTED_CHARS = 500


@dataclass
class Failure(Exception):
    """One request that gave no usable answer."""

    status: int | None
    """None where no answer came."""
    text: str
    retry_after: float | None = None
    is_unreachable: bool = False
    is_server_down: bool = False
    """The wait is over, and the server does not answer a request that has nothing of the episode in it."""

    @property
    def is_context_full(self) -> bool:
        """This leads to a verdict, so a rate limit or a crash that speaks of the context must not pass."""
        if self.status == 500:
            return "exceeds the available context size" in self.text  # Older llama.cpp.
        # Further on, a server may quote the conversation.
        return self.status in (400, 413, 422) and bool(_CONTEXT_FULL.search(self.text[:_QUOTED_CHARS]))

    @property
    def may_pass(self) -> bool:
        """The same request may succeed later."""
        if self.status is None:
            return True
        is_busy = self.status in (408, 409, 425, 429) or (self.status >= 500 and self.status != 501)
        return is_busy and not (self.is_context_full or _NO_CREDIT.search(self.text))

    def explain(self, name: str, address: Address, advice: str = "", *, has_answered: bool) -> RepairGymError:
        """A `SetupError` where every episode would meet the same, so that the run stops at the first."""
        message = hide_secrets(_message_in(self.text), address.secrets)
        cause = " ".join(message.split())[:_QUOTED_CHARS].rstrip(".")
        what = "gave no answer" if self.status is None else f"answered {self.status}"
        said = f"{name}: {address.url} {what} ({cause})."
        if self.is_unreachable and not has_answered:
            return SetupError(f"{said} Start the server, or correct --base-url.")
        if self.is_server_down:
            return SetupError(f"{said} It stayed down. Start it, then run the same command again to resume.")
        if self.may_pass:
            return PolicyError(f"{said} Check the server, lower `workers` or raise `retry_timeout`.")
        if self.status == 402 or _NO_CREDIT.search(self.text):
            return SetupError(f"{said} Add credit to the account, then run the same command again.")
        if _FILTERED.search(self.text):
            return PolicyError(f"{said} The server's filter refused this episode.")
        if self.status == 401 or (self.status == 403 and not has_answered):
            return SetupError(f"{said} Set {address.key_variable} to a key that this server accepts.")
        if advice:
            return SetupError(f"{said} {advice}")
        if self.status in (404, 405, 501):
            return SetupError(f"{said} Check the model's name, and --base-url, which usually ends in /v1.")
        if has_answered:
            return PolicyError(f"{said} The server refused this request, though it took others.")
        if _NO_TOOLS.search(self.text):
            return SetupError(f'{said} Enable tool calls on the server, or set `tool_calls = "text"`.')
        return SetupError(f"{said} Check the model's name, --base-url, `extra_body` and `max_new_tokens`.")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for: as a number, in milliseconds, or as a date."""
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
    except ValueError:
        return body
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else json.dumps(found)
