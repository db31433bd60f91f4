"""Sends one-off prompts to any policy, with helpers that choose code for a prompt and read code from an
answer.
"""

import contextvars
import inspect
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import token_counts
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply, as_reply
from repairgym.agents.specs import PolicySource, load_policy
from repairgym.agents.threads import LoopThread
from repairgym.errors import InputError, PolicyError, RepairGymError
from repairgym.files import content_key
from repairgym.languages.python.parsing import parse_python
from repairgym.trajectory import Message

# Putting code into prompts, and reading it from answers.


_READS_SOURCE = re.compile(r"\bgetsource|\bco_code\b|\bco_consts\b|\bdis\.(dis|get_instructions)\b")


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def section(title: str, text: str, most: int, language: str = "") -> str:
    """`text` under a heading, without its middle if it has more than `most` characters."""
    if len(text) > most:
        text = f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
    return f"## {title}\n\n{fenced(text.strip(chr(10)), language)}"


def code_in(answer: str, holding: str = r"\bdef test") -> str:
    """The last block that matches `holding`: by default, the last that defines a test."""
    blocks = re.findall(r"^(`{3,})\w*[ \t]*\n(.*?)^\1[ \t]*$", answer.replace("\r\n", "\n"), re.S | re.M)
    return next((code for _, code in reversed(blocks) if re.search(holding, code)), "")


def flaw_in_test(answer: str) -> str | None:
    """What can be said against a test that a model wrote, before it has run."""
    code = code_in(answer)
    return flaw_in_code(code) if code else "there is no ```python block with a test function"


def flaw_in_code(code: str) -> str | None:
    if not parse_python(code.encode(errors="replace").decode()):
        return "it is not valid Python"
    if _READS_SOURCE.search(code):
        return "it inspects the source code, so it would fail other correct fixes"
    return None


# Which texts have most to do with an issue, by the rare words that they share with it.


_Key = TypeVar("_Key", bound=Hashable)
_WORD = re.compile(r"[^\W\d]\w{2,}")
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_PATH_REPEATS = 5
_NAME = re.compile(r"_|[a-z][A-Z]")
_NAME_WEIGHT = 4
"""A word such as `snake_case` or `CamelCase` says more than the prose around it."""


def by_relevance(statement: str, texts: Mapping[_Key, str]) -> list[_Key]:
    """All the keys, the best first, by BM25. Ties keep their order."""
    words = sorted(_WORD.findall(statement), reverse=True)  # Of two spellings, the capitalised one wins.
    wanted = {word.lower(): _NAME_WEIGHT if _NAME.search(word) else 1 for word in words}
    counts = {key: Counter(filter(wanted.__contains__, _WORD.findall(x.lower()))) for key, x in texts.items()}
    holders = Counter(word for found in counts.values() for word in found)
    rarity = {word: math.log(1 + (len(texts) - n + 0.5) / (n + 0.5)) for word, n in holders.items()}
    mean_length = (sum(map(len, texts.values())) or 1) / (len(texts) or 1)

    def score(key: _Key) -> float:
        half = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(texts[key]) / mean_length)
        return sum(wanted[word] * rarity[word] * n / (n + half) for word, n in counts[key].items())

    return sorted(texts, key=score, reverse=True)


def files_by_relevance(statement: str, files: Mapping[str, bytes]) -> list[str]:
    """The words of a file's path count more than those in it."""
    texts = {
        path: f"{path} {path.replace('_', ' ')} " * _PATH_REPEATS + files[path].decode(errors="replace")
        for path in sorted(files)
    }
    return by_relevance(statement, texts)


# One-off prompts for any policy, from plain threads.


_FIRST_RETRY_SECONDS = 0.5
_TRIES = 3
_AT_ONCE = 8
_CHARACTERS_A_TOKEN = 3
_LEAST_ROOM = 1000
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class TokenMeter:
    """Counts the tokens that models read and sample for one call of a verifier."""

    prompt: int = 0
    sampled: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


current_meter = contextvars.ContextVar[TokenMeter | None]("meter", default=None)


def count_tokens(reply: Reply) -> None:
    """Charge a model's reply to the current meter, if any. Another thread needs a copy of the context."""
    if meter := current_meter.get():
        read, sampled = token_counts(reply)
        with meter.lock:
            meter.prompt += read
            meter.sampled += sampled


class PromptTooLong(InputError):
    """The prompt does not fit the model's context."""


class NoUsableAnswer(RepairGymError):
    """Every try drew a complaint. The message is the last one."""


class LLMClient:
    """Loads its policy on first use. Threads may share it, and a pickled copy loads its own."""

    def __init__(
        self, policy_source: PolicySource, config: EpisodeConfig | None = None, *, in_turn: bool = False
    ) -> None:
        """With `in_turn`, `map` does one thing at a time."""
        if policy_source == "reference":
            raise InputError("The policy `reference` only replays fixes. Give a model, such as openai:MODEL.")
        self._source, self._config = policy_source, config or EpisodeConfig()
        self._at_once = 1 if in_turn else _AT_ONCE
        self._lock = threading.Lock()
        self._policy: Policy | None = None
        self._loop: LoopThread | None = None

    @property
    def policy(self) -> Policy:
        with self._lock:
            if self._policy is None:
                self._policy = load_policy(self._source, (), self._config)
            return self._policy

    def ask(self, messages: Sequence[Message], *, seed: int) -> str:
        """The text of the answer, without the thoughts that a model put before it."""
        _, has_thought, answer = (text := self.reply(messages, seed=seed).text).partition("</think>")
        return answer.lstrip() if has_thought else text

    def reply(self, messages: Sequence[Message], *, seed: int) -> Reply:
        """The whole answer. A prompt that does not fit the context raises `PromptTooLong`."""
        for attempt in range(self._config.retries):
            try:
                return self._reply_once(messages, seed)
            except PolicyError:
                time.sleep(_FIRST_RETRY_SECONDS * 2**attempt)
        return self._reply_once(messages, seed)

    def ask_with_validation(
        self, messages: Sequence[Message], complaint: Callable[[str], str | None], *, seed: int
    ) -> str:
        """The first answer that draws no complaint. What is wrong with one is put to the model."""
        problem: str | None = None
        for _ in range(_TRIES):
            try:
                answer = self.ask(messages, seed=seed + len(messages))
            except PromptTooLong:
                if problem:  # The model's own answers have filled the context.
                    break
                raise
            if not (problem := complaint(answer)):
                return answer
            again = user(f"That will not do: {problem}. Write it again.")
            messages = [*messages, {"role": "assistant", "content": answer}, again]
        raise NoUsableAnswer(problem)

    def fitting(self, ask: Callable[[int], _Result]) -> _Result:
        """Call `ask` with how many characters its prompt may have, and with fewer while that is too many.

        Only a server knows its own context and its tokens.
        """
        context = getattr(self.policy, "max_context", self._config.max_context)
        tokens = max(context - self._config.max_new_tokens, context // 2)
        room = max(tokens * _CHARACTERS_A_TOKEN, _LEAST_ROOM)
        while True:
            try:
                return ask(room)
            except PromptTooLong:
                if (room := room // 2) < _LEAST_ROOM:
                    raise

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Side by side, so that the model can sample in batches."""
        threads = ThreadPoolExecutor(self._at_once, "repairgym-asking")
        try:
            jobs = [threads.submit(contextvars.copy_context().run, function, item) for item in items]
            return [job.result() for job in jobs]
        finally:
            threads.shutdown(cancel_futures=True)

    def seed_for(self, *occasion: object) -> int:
        return int(content_key(self._config.seed, occasion)[:7], 16)

    def close(self) -> None:
        """Release connections and threads. The next question opens them again."""
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            try:
                loop.run(self.policy.aclose())
            finally:
                loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._config)

    def _reply_once(self, messages: Sequence[Message], seed: int) -> Reply:
        policy = self.policy
        with self._lock:
            loop = self._loop = self._loop or LoopThread()
        try:
            answer = policy.act(Episode("", seed=seed, messages=[dict(message) for message in messages]))
            reply = as_reply(loop.run(answer) if inspect.isawaitable(answer) else answer, policy)
        except ContextFull:
            raise PromptTooLong(f"The prompt is too long for {policy.name}. Use a longer context.") from None
        except InputError as error:
            if str(error).startswith("The first prompt does not fit"):
                raise PromptTooLong(str(error)) from None
            raise
        count_tokens(reply)
        return reply
