"""Implements `judge:POLICY`, which asks a model whether a patch is right.

The score is P(yes) / (P(yes) + P(no)). Training and scoring both take the prompt from here.
"""

import asyncio
import bisect
import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import count_tokens
from repairgym.agents.policy import ContextFull, Reply
from repairgym.agents.specs import load_policy
from repairgym.conversation import calls_as_action
from repairgym.errors import InputError, PolicyError, require_extra
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Abstention, Candidate, Failure, Scores, Verifier
from repairgym.runs.threads import LoopThread
from repairgym.thoughts import PROMPT_END_TOKENS, closing_mark
from repairgym.trajectory import Message

if TYPE_CHECKING:
    from repairgym.agents.chat import ChatEncoder
    from repairgym.agents.openai import OpenAIPolicy
    from repairgym.agents.vllm import VLLMPolicy


INSTRUCTION = (
    "You review an attempt to fix an issue in a repository. Go by what the code and the output show, "
    "not by what the agent claims."
)
QUESTION = "Does the patch resolve the issue? Answer Yes or No."
ANSWERS = ("Yes", "No")

_CUT = "\n[...]\n"
_HASHES = re.compile(r"^index \w+\.\.\w+.*\n", re.MULTILINE)

_Judgement = tuple[float | Abstention, int]
"""A score, and how many tokens were read for it."""

_SHORTEST_PART = 200
_CHARS_PER_TOKEN = 3


def as_text(messages: Sequence[Message], *, finished: bool) -> list[Message]:
    """Write native calls out as text. A finished conversation ends at its last reply, as in exports."""
    plain: list[Message] = []
    for message in messages:
        parts = [message.get("content"), calls_as_action(message.get("tool_calls") or ())]
        role = "user" if message["role"] == "tool" else message["role"]
        text = "\n".join(str(part) for part in parts if part)
        if plain and role == plain[-1]["role"] == "user":  # Some chat templates want the roles to alternate.
            text = f"{plain.pop()['content']}\n\n{text}"
        plain.append({"role": role, "content": text})
    replies = [at for at, message in enumerate(plain) if message["role"] == "assistant"]
    return plain[: replies[-1] + 1] if finished and replies else plain


class JudgePrompt:
    """Shows a judge the issue, the steps and the patch. `statement` serves without a conversation."""

    def __init__(self, statement: str, candidate: Candidate) -> None:
        messages = [
            x for x in as_text(candidate.messages, finished=candidate.finished) if x["role"] != "system"
        ]
        if messages and messages[0]["role"] == "user":
            statement = messages.pop(0)["content"]
        steps = [f"{'Agent' if x['role'] == 'assistant' else 'Result'}:\n{x['content']}" for x in messages]
        self._parts = {
            "Issue": statement,
            "Steps": "\n".join(steps),
            "Patch": _HASHES.sub("", candidate.patch).rstrip("\n") or "(nothing changed)",
        }
        self.longest_part = max(map(len, self._parts.values()))

    def messages(self, most: int | None = None) -> list[Message]:
        """Build the chat messages, cutting the middle out of each part that has over `most` characters."""
        parts = [f"{title}:\n{_cut(text, most)}" for title, text in self._parts.items() if text]
        return [
            {"role": "system", "content": INSTRUCTION},
            {"role": "user", "content": "\n\n".join([*parts, QUESTION])},
        ]

    def ids(self, chat: "ChatEncoder", max_context: int) -> list[int]:
        """Encode the longest version of the prompt that leaves space for the answer."""
        if len(ids := _encode(chat, self.messages())) < max_context:
            return ids
        first_too_long = bisect.bisect_left(
            range(self.longest_part),
            True,
            key=lambda most: len(_encode(chat, self.messages(most))) >= max_context,
        )
        if not first_too_long:
            raise InputError(
                f"The judge's prompt does not fit a context of {max_context} tokens. Raise `max_context`."
            )
        return _encode(chat, self.messages(first_too_long - 1))


def _encode(chat: "ChatEncoder", messages: Sequence[Message]) -> list[int]:
    """Encode a prompt and close any thought that its template opens, so that the answer comes next."""
    ids = chat.encode(messages)
    closer = closing_mark(chat.decode(ids[-PROMPT_END_TOKENS:]))
    return ids + chat.template.tokenize(f"{closer}\n\n") if closer else ids


def answer_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that say yes, and those that say no. Training uses the first of each."""

    def tokens_for(answer: str) -> list[int]:
        spellings = [space + word for space in ("", " ") for word in (answer, answer.lower(), answer.upper())]
        first, *others = (tokenizer.encode(text, add_special_tokens=False) for text in spellings)
        whole = [
            x[0] for x in others if len(x) == 1 and tokenizer.decode(x).strip().lower() == answer.lower()
        ]
        return list(dict.fromkeys([*first[:1], *whole]))

    yes, no = map(tokens_for, ANSWERS)
    if not (yes and no) or set(yes) & set(no):
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} cannot tell Yes from No by the first token. "
            "Use another model as the judge."
        )
    return yes, no


def _cut(text: str, most: int | None) -> str:
    if most is None or len(text) <= most + len(_CUT):
        return text
    return text[: most // 2] + _CUT + text[len(text) - (most + 1) // 2 :]


class JudgeVerifier(Verifier):
    def __init__(self, policy: str, config: EpisodeConfig) -> None:
        kind, _, model = policy.partition(":")
        if kind not in ("hf", "vllm", "openai") or not model:
            raise InputError(
                f"judge:{policy} gives no log-probabilities. "
                "Give judge:hf:MODEL, judge:vllm:MODEL or judge:openai:MODEL."
            )
        if kind != "openai":
            require_extra("train", f"The verifier judge:{policy}")
        self._judge = _Local(model, config) if kind == "hf" else _Served(policy, config)

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        judged = self._judge([JudgePrompt(problem.problem_statement, candidate) for candidate in candidates])
        count_tokens(Reply("", prompt_tokens=sum(tokens for _, tokens in judged)))
        return [score for score, _ in judged]

    def close(self) -> None:
        if isinstance(self._judge, _Local):
            self._judge.reader.release()


class _Local:
    def __init__(self, model: str, config: EpisodeConfig) -> None:
        from repairgym.agents.hf import Reader
        from repairgym.agents.models import refuse_value_model

        refuse_value_model(model)
        self.reader = Reader(model, config)
        self._answers = answer_ids(self.reader.tokenizer)

    def __call__(self, prompts: Sequence[JudgePrompt]) -> list[_Judgement]:
        judged: list[_Judgement] = []
        for prompt in prompts:
            with self.reader.lock:
                ids = prompt.ids(self.reader.chat, self.reader.max_context)
                logits_V, _ = self.reader.read(ids)
            yes, no = (logits_V[tokens].logsumexp(0) for tokens in self._answers)
            judged.append((float((yes - no).double().sigmoid()), len(ids)))
        return judged


class _Served:
    def __init__(self, policy: str, config: EpisodeConfig) -> None:
        # At another temperature a server may report other probabilities than the model's own.
        self._config = config.model_copy(update={"temperature": 1.0})
        loaded: Any = load_policy(policy, (), self._config)
        self._policy = loaded
        self._answers = answer_ids(loaded.tokenizer) if policy.startswith("vllm:") else None
        self._tokenizing = threading.Lock()

    def __call__(self, prompts: Sequence[JudgePrompt]) -> list[_Judgement]:
        with closing(LoopThread()) as loop:
            try:
                return loop.run(self._judge_all(prompts))
            finally:
                loop.run(self._policy.aclose())

    async def _judge_all(self, prompts: Sequence[JudgePrompt]) -> list[_Judgement]:
        turn = asyncio.Semaphore(self._config.workers)

        async def judge(prompt: JudgePrompt) -> _Judgement:
            async with turn:
                try:
                    return await (self._by_ids if self._answers else self._by_text)(self._policy, prompt)
                except PolicyError as error:
                    failures.append(error)
                    return Failure(str(error)), 0

        failures: list[PolicyError] = []
        judged = await asyncio.gather(*map(judge, prompts))
        if failures and len(failures) == len(prompts):
            raise failures[0]
        return judged

    async def _by_ids(self, policy: "VLLMPolicy", prompt: JudgePrompt) -> _Judgement:
        assert self._answers
        with self._tokenizing:
            ids = prompt.ids(policy.chat, policy.max_context)
        yes, no = self._answers
        return _share_of_yes(await policy.likeliest_next(ids), yes.__contains__, no.__contains__), len(ids)

    async def _by_text(self, policy: "OpenAIPolicy", prompt: JudgePrompt) -> _Judgement:
        """Judge through a chat server. Only it counts tokens, so the prompt is halved until it fits."""
        most = min(prompt.longest_part, self._config.max_context * _CHARS_PER_TOKEN // 2)
        while True:
            try:
                listed, tokens = await policy.likeliest_next(prompt.messages(most))
                break
            except ContextFull:
                if (most := most // 2) < _SHORTEST_PART:
                    return Abstention("Even the shortest prompt does not fit the server's context."), 0
        yes, no = (answer.lower() for answer in ANSWERS)
        return _share_of_yes(
            listed, lambda x: x.strip().lower() == yes, lambda x: x.strip().lower() == no
        ), tokens


def _share_of_yes(
    listed: Mapping[Any, float], is_yes: Callable[[Any], bool], is_no: Callable[[Any], bool]
) -> float | Abstention:
    """Compute the score from the likeliest tokens. An unlisted answer gets the most that it can have."""
    if not listed:
        return Abstention("The server gives no log-probabilities. Use a model and a server that do.")
    chances = {token: math.exp(min(logprob, 0.0)) for token, logprob in listed.items()}
    yes, no = (sum(chance for token, chance in chances.items() if says(token)) for says in (is_yes, is_no))
    if not yes + no:
        return Abstention(
            "Neither Yes nor No is among the likeliest first tokens. "
            "Turn off the model's thinking, or train it with `--method judge`."
        )
    unlisted = max(0.0, min(*chances.values(), 1 - sum(chances.values())))
    yes, no = yes or unlisted, no or unlisted
    return yes / (yes + no)
