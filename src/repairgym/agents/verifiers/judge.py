"""`judge:POLICY`: a model is asked whether the patch is right. The score is P(yes) / (P(yes) + P(no))."""

import asyncio
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Reply
from repairgym.agents.specs import load_policy
from repairgym.agents.threads import LoopThread
from repairgym.agents.verifiers.consulting import Failure, count_tokens
from repairgym.agents.verifiers.interface import Abstention, Candidate, Scores, Verifier
from repairgym.agents.verifiers.judge_prompt import ANSWERS, JudgePrompt, answer_ids
from repairgym.errors import InputError, PolicyError
from repairgym.extras import require_extra
from repairgym.harness.problem import Problem

if TYPE_CHECKING:
    from repairgym.agents.servers.openai import OpenAIPolicy
    from repairgym.agents.servers.vllm import VLLMPolicy

Judged = tuple[float | Abstention, int]
"""A score, and how many tokens were read for it."""

_SHORTEST_PART = 200
_CHARACTERS_A_TOKEN = 3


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
        from repairgym.agents.models import refuse_value_model
        from repairgym.agents.sampling.reader import Reader

        refuse_value_model(model)
        self.reader = Reader(model, config)
        self._answers = answer_ids(self.reader.tokenizer)

    def __call__(self, prompts: Sequence[JudgePrompt]) -> list[Judged]:
        judged: list[Judged] = []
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

    def __call__(self, prompts: Sequence[JudgePrompt]) -> list[Judged]:
        with closing(LoopThread()) as loop:
            try:
                return loop.run(self._judge_all(prompts))
            finally:
                loop.run(self._policy.aclose())

    async def _judge_all(self, prompts: Sequence[JudgePrompt]) -> list[Judged]:
        turn = asyncio.Semaphore(self._config.workers)

        async def judge(prompt: JudgePrompt) -> Judged:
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

    async def _by_ids(self, policy: "VLLMPolicy", prompt: JudgePrompt) -> Judged:
        assert self._answers
        with self._tokenizing:
            ids = prompt.ids(policy.chat, policy.max_context)
        yes, no = self._answers
        return _share_of_yes(await policy.likeliest_next(ids), yes.__contains__, no.__contains__), len(ids)

    async def _by_text(self, policy: "OpenAIPolicy", prompt: JudgePrompt) -> Judged:
        """Only the server can count tokens, so the prompt is halved until it is taken."""
        most = min(prompt.longest_part, self._config.max_context * _CHARACTERS_A_TOKEN // 2)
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
    """From the likeliest tokens' log-probabilities. An answer not among them gets the most it can have."""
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
