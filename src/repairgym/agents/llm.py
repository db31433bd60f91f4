"""Sends one-off prompts to any policy, chooses code for a prompt, and reads code from an answer."""

import contextvars
import inspect
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import may_start_in_thought
from repairgym.agents.policy import (
    ContextFull,
    Episode,
    Policy,
    PromptTooLong,
    Reply,
    as_reply,
    token_counts,
)
from repairgym.agents.specs import PolicySource, load_policy
from repairgym.errors import InputError, PolicyError, RepairGymError
from repairgym.files import content_key
from repairgym.languages.python.parsing import parse_python
from repairgym.runs.driver import retrying
from repairgym.runs.threads import LoopThread
from repairgym.thoughts import split_thoughts
from repairgym.trajectory import Message

_READS_SOURCE = re.compile(r"\bgetsource|\bco_code\b|\bco_consts\b|\bdis\.(dis|get_instructions)\b")

_Key = TypeVar("_Key", bound=Hashable)
_WORD = re.compile(r"[^\W\d]\w{2,}")
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_PATH_REPEATS = 5
_NAME = re.compile(r"_|[a-z][A-Z]")
_NAME_WEIGHT = 4
"""A word such as `snake_case` or `CamelCase` says more than the prose around it."""

_FIRST_RETRY_SECONDS = 0.5
_TRIES = 3
_MAX_THREADS = 8
_CHARS_PER_TOKEN = 3
_MIN_PROMPT_CHARS = 1000
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def section(title: str, text: str, most: int, language: str = "") -> str:
    """Format `text` under a heading, and cut out its middle if it has more than `most` characters."""
    if len(text) > most:
        text = f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
    return f"## {title}\n\n{fenced(text.strip(chr(10)), language)}"


def code_in(answer: str, holding: str = r"\bdef test") -> str:
    """Return the last code block that matches `holding`, by default the last that defines a test."""
    blocks = re.findall(r"^(`{3,})\w*[ \t]*\n(.*?)^\1[ \t]*$", answer.replace("\r\n", "\n"), re.S | re.M)
    return next((code for _, code in reversed(blocks) if re.search(holding, code)), "")


def flaw_in_test(answer: str) -> str | None:
    """Say what is wrong with a model-written test, as far as can be told without running it."""
    code = code_in(answer)
    return flaw_in_code(code) if code else "there is no ```python block with a test function"


def flaw_in_code(code: str) -> str | None:
    if not parse_python(code.encode(errors="replace").decode()):
        return "it is not valid Python"
    if _READS_SOURCE.search(code):
        return "it inspects the source code, so it would fail other correct fixes"
    return None


def by_relevance(statement: str, texts: Mapping[_Key, str]) -> list[_Key]:
    """Sort the keys by the BM25 score of their texts for `statement`. Ties keep their order."""
    words = sorted(_WORD.findall(statement), reverse=True)  # Of two spellings, the capitalised one wins.
    wanted = {word.lower(): _NAME_WEIGHT if _NAME.search(word) else 1 for word in words}
    counts = {key: Counter(filter(wanted.__contains__, _WORD.findall(x.lower()))) for key, x in texts.items()}
    document_counts = Counter(word for found in counts.values() for word in found)
    rarity = {word: math.log(1 + (len(texts) - n + 0.5) / (n + 0.5)) for word, n in document_counts.items()}
    mean_length = (sum(map(len, texts.values())) or 1) / (len(texts) or 1)

    def score(key: _Key) -> float:
        half = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(texts[key]) / mean_length)
        return sum(wanted[word] * rarity[word] * n / (n + half) for word, n in counts[key].items())

    return sorted(texts, key=score, reverse=True)


def files_by_relevance(statement: str, files: Mapping[str, bytes]) -> list[str]:
    """Sort paths by relevance to `statement`. Words in a path count more than those in its file."""
    texts = {
        path: f"{path} {path.replace('_', ' ')} " * _PATH_REPEATS + files[path].decode(errors="replace")
        for path in sorted(files)
    }
    return by_relevance(statement, texts)


@dataclass
class TokenMeter:
    """Counts the tokens that models read and sample for one call of a verifier."""

    prompt: int = 0
    sampled: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


current_meter = contextvars.ContextVar[TokenMeter | None]("meter", default=None)


def count_tokens(reply: Reply) -> None:
    """Add a reply's tokens to the current meter, if any. Another thread needs a copy of the context."""
    if meter := current_meter.get():
        read, sampled = token_counts(reply)
        with meter.lock:
            meter.prompt += read
            meter.sampled += sampled


class NoUsableAnswer(RepairGymError):
    """The validator rejected every answer. The message is its last reason."""


class LLMClient:
    """Asks a policy one-off questions from plain threads, which may share it.

    It loads the policy on first use, and a pickled copy loads its own. With `sequential`, `map` runs one call
    at a time.
    """

    def __init__(
        self, policy_source: PolicySource, config: EpisodeConfig | None = None, *, sequential: bool = False
    ) -> None:
        if policy_source in ("reference", "demonstration"):
            raise InputError(
                f"The policy `{policy_source}` only replays fixes. Give a model, such as openai:MODEL."
            )
        self._source, self._config = policy_source, config or EpisodeConfig()
        self._threads = 1 if sequential else _MAX_THREADS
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
        """Return the answer without the model's thoughts. It is empty if all of it may be thought."""
        reply = self.reply(messages, seed=seed)
        thoughts, answer, _ = split_thoughts(reply.text)
        return "" if reply.cut_off and not thoughts and may_start_in_thought(reply, self.policy) else answer

    def reply(self, messages: Sequence[Message], *, seed: int) -> Reply:
        """Return the whole reply, retrying on `PolicyError`. Raises `PromptTooLong`."""
        retry = retrying(lambda x: isinstance(x, PolicyError), self._config.retries + 1, _FIRST_RETRY_SECONDS)
        return retry(self._reply_once)(messages, seed)

    def ask_with_validation(
        self, messages: Sequence[Message], validator: Callable[[str], str | None], *, seed: int
    ) -> str:
        """Return the first answer that `validator` accepts, or raise `NoUsableAnswer`.

        `validator` returns what is wrong with an answer, or None. The model is told that, and asked again.
        """
        problem: str | None = None
        for _ in range(_TRIES):
            try:
                answer = self.ask(messages, seed=seed + len(messages))
            except PromptTooLong:
                if problem:  # The model's own answers have filled the context.
                    break
                raise
            if not (problem := validator(answer)):
                return answer
            again = user(f"That will not do: {problem}. Write it again.")
            messages = [*messages, {"role": "assistant", "content": answer}, again]
        raise NoUsableAnswer(problem)

    def shrink_to_context(self, ask: Callable[[int], _Result]) -> _Result:
        """Call `ask` with a prompt size in characters, and halve it while the prompt is too long.

        The size cannot be worked out beforehand, since only a server knows its own context and tokenizer.
        """
        context = getattr(self.policy, "max_context", self._config.max_context)
        tokens = max(context - self._config.max_new_tokens, context // 2)
        max_chars = max(tokens * _CHARS_PER_TOKEN, _MIN_PROMPT_CHARS)
        while True:
            try:
                return ask(max_chars)
            except PromptTooLong:
                if (max_chars := max_chars // 2) < _MIN_PROMPT_CHARS:
                    raise

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Apply `function` to the items on several threads, so that the model can sample in batches."""
        threads = ThreadPoolExecutor(self._threads, "repairgym-asking")
        try:
            jobs = [threads.submit(contextvars.copy_context().run, function, item) for item in items]
            return [job.result() for job in jobs]
        finally:
            threads.shutdown(cancel_futures=True)

    def seed_for(self, *context: object) -> int:
        return int(content_key(self._config.seed, context)[:7], 16)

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
        count_tokens(reply)
        return reply
