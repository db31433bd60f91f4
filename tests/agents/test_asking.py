import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents.scripted_server import ScriptedServer

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.agents.policy import ContextFull, PromptTooLong
from repairgym.errors import InputError, PolicyError


def question(text):
    return [{"role": "user", "content": text}]


def test_threads_ask_side_by_side_and_a_used_asker_can_be_pickled():
    barrier = asyncio.Barrier(4)

    async def echo(request):
        await asyncio.wait_for(barrier.wait(), 120)
        return request.messages[0]["content"]

    with (
        ScriptedServer(echo) as server,
        LLMClient("openai:scripted", EpisodeConfig(base_url=server.url)) as asker,
    ):
        for _ in range(2):
            with ThreadPoolExecutor(4) as threads, pickle.loads(pickle.dumps(asker)) as copy:
                askers = zip([asker, asker, asker, copy], "abcd", strict=True)
                answers = [threads.submit(each.ask, question(text), seed=ord(text)) for each, text in askers]
                assert [answer.result() for answer in answers] == list("abcd")
    assert len({request.body["seed"] for request in server.requests}) == 4


def test_failures_are_retried_or_explained():
    failures = [PolicyError("busy")]

    def flaky(episode):
        if failures:
            raise failures.pop()
        return "Yes."

    with LLMClient(flaky, EpisodeConfig(retries=1)) as asker:
        assert asker.ask(question("Well?"), seed=0) == "Yes."
        failures.append(ContextFull())
        with pytest.raises(InputError, match="too long"):
            asker.ask(question("Well?"), seed=0)
    for policy in ("reference", "demonstration"):
        with pytest.raises(InputError, match="only replays fixes"):
            LLMClient(policy)


def test_a_prompt_that_is_too_long_is_told_by_its_type():
    def imitate(episode):
        raise InputError("The first prompt does not fit my mood.")

    with LLMClient(imitate) as llm, pytest.raises(InputError) as raised:
        llm.ask(question("Well?"), seed=0)
    assert not isinstance(raised.value, PromptTooLong)
    cramped = LLMClient(lambda episode: episode.token_budget(10, max_context=8, prompt_tokens=9))
    with cramped, pytest.raises(PromptTooLong):
        cramped.ask(question("Well?"), seed=0)
