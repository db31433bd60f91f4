"""The official clients against the gateway, and the conversations that it makes of their calls."""

import asyncio
import itertools
import json
import random
import socket
import threading
from contextlib import AsyncExitStack, ExitStack, nullcontext, suppress
from types import SimpleNamespace

import anthropic
import openai
import pytest
import requests
from agents.test_chat import tokenizer_of
from agents.tiny_model import sampled_ids, tiny_policy

from repairgym import Episode, Policy, Reply
from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.harnesses import calls as calls_module, gateway as gateway_module
from repairgym.agents.harnesses.apis import ChatRequest
from repairgym.agents.harnesses.calls import Calls
from repairgym.agents.harnesses.gateway import Gateway
from repairgym.agents.policy import ContextFull, RequestRefused
from repairgym.runs.threads import EpisodeThread, LoopThread

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
READ = {"name": "read", "description": "Read a file.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": READ}]
ARGUMENTS = {"path": "é.py", "lines": 3}
HARNESS = {"command": "true"}


class Scripted(Policy):
    """Thinks and makes two calls, and then answers."""

    native_calls = True

    def __init__(self, delay=0):
        self.episodes, self.delay = [], delay

    async def act(self, episode):
        self.episodes.append(list(episode.messages))
        await asyncio.sleep(self.delay)
        if "too long" in episode.messages[-1]["content"]:
            raise ContextFull
        if episode.turn:
            return Reply("Done.", prompt_tokens=20, sampled_tokens=2)
        calls = [{"function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}}] * 2
        return Reply("Reading.", reasoning="Hm.", tool_calls=calls, prompt_tokens=10, sampled_tokens=5)


@pytest.fixture
def serve():
    """Serves a gateway on a loopback port of the test's own, in place of a sandbox's relay."""
    with ExitStack() as stack:

        def serve(policy, **settings):
            loop, entered = LoopThread(), AsyncExitStack()
            config = EpisodeConfig(harness=HARNESS, **settings)
            calls = Calls(Episode("task"), policy, config, 100, EpisodeThread(int))
            gateway = loop.run(entered.enter_async_context(Gateway(calls)))
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

            def accept():
                with suppress(OSError):
                    while True:
                        gateway.accept(listener.accept()[0])

            threading.Thread(target=accept, daemon=True).start()
            stack.callback(loop.close)
            stack.callback(lambda: loop.run(entered.aclose()))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            url, options = (
                f"http://127.0.0.1:{listener.getsockname()[1]}",
                {"api_key": gateway.key, "timeout": 30},
            )
            return SimpleNamespace(
                url=url,
                key=gateway.key,
                gateway=gateway,
                conversations=lambda: list(calls.conversations()),
                openai=stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", max_retries=0, **options)),
                anthropic=stack.enter_context(anthropic.Anthropic(base_url=url, max_retries=0, **options)),
            )

        yield serve


def by_chat(served, streams, prompt="Fix it."):
    def ask(messages):
        if not streams:
            return served.openai.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        options = {"model": "m", "messages": messages, "stream_options": {"include_usage": True}}
        with served.openai.chat.completions.stream(**options, extra_body={"tools": TOOLS}) as stream:
            return stream.get_final_completion()

    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": prompt}]
    first = ask(messages).choices[0].message
    answers = [{"role": "tool", "tool_call_id": x.id, "content": "text"} for x in first.tool_calls]
    last = ask([*messages, first.model_dump(exclude_none=True), *answers])
    calls = [json.loads(x.function.arguments) for x in first.tool_calls]
    return first.content, calls, last.choices[0].message.content, last.usage.total_tokens


def by_responses(served, streams, prompt="Fix it.", by_id=False):
    def ask(**given):
        given |= {"model": "m", "instructions": "Be brief.", "tools": [{"type": "function", **READ}]}
        if not streams:
            return served.openai.responses.create(**given)
        with served.openai.responses.stream(**given) as stream:
            if failed := [x for x in stream if x.type == "response.failed"]:
                raise RuntimeError(failed[0].response.error)
            return stream.get_final_response()

    first = ask(input=prompt)
    calls = [x for x in first.output if x.type == "function_call"]
    answers = [{"type": "function_call_output", "call_id": x.call_id, "output": "text"} for x in calls]
    history = [{"role": "user", "content": prompt}, *(x.model_dump(exclude_none=True) for x in first.output)]
    last = ask(input=answers, previous_response_id=first.id) if by_id else ask(input=history + answers)
    return (
        first.output_text,
        [json.loads(x.arguments) for x in calls],
        last.output_text,
        last.usage.total_tokens,
    )


def by_response_ids(served, streams, prompt="Fix it."):
    return by_responses(served, streams, prompt, by_id=True)


def by_messages(served, streams, prompt="Fix it."):
    def ask(messages):
        tools = [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}]
        given = {"model": "m", "max_tokens": 99, "system": "Be brief.", "tools": tools, "messages": messages}
        if not streams:
            return served.anthropic.messages.create(**given)
        with served.anthropic.messages.stream(**given) as stream:
            return stream.get_final_message()

    first = ask(messages := [{"role": "user", "content": prompt}])
    thought, text, *calls = first.content
    assert (thought.thinking, first.stop_reason) == ("Hm.", "tool_use")
    answers = [{"type": "tool_result", "tool_use_id": x.id, "content": "text"} for x in calls]
    last = ask(
        [*messages, {"role": "assistant", "content": first.content}, {"role": "user", "content": answers}]
    )
    return (
        text.text,
        [x.input for x in calls],
        last.content[0].text,
        last.usage.input_tokens + last.usage.output_tokens,
    )


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("converse", [by_chat, by_responses, by_response_ids, by_messages])
def test_each_api_gives_the_same_conversation(serve, converse, streams):
    served = serve(Scripted())
    assert converse(served, streams) == ("Reading.", [ARGUMENTS] * 2, "Done.", 22)
    [(conversation, _)] = served.conversations()
    assert [(x["role"], x["content"]) for x in conversation.messages] == [
        *[("system", "Be brief."), ("user", "Fix it."), ("assistant", "Reading.")],
        *[("tool", "text"), ("tool", "text"), ("assistant", "Done.")],
    ]
    reply, *answers = conversation.messages[2:5]
    assert [x["id"] for x in reply["tool_calls"]] == [x["tool_call_id"] for x in answers]
    assert (reply["reasoning_content"], conversation.tools) == ("Hm.", TOOLS)


@pytest.mark.parametrize("converse", [by_chat, by_responses, by_messages])
def test_a_slow_reply_is_kept_alive(serve, converse, monkeypatch):
    monkeypatch.setattr(gateway_module, "_KEEP_ALIVE_SECONDS", 0.01)
    assert converse(serve(Scripted(delay=0.05)), True)[2] == "Done."


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("converse", "words"),
    [
        (by_chat, "maximum context length"),
        (by_responses, "exceeds the context window"),
        (by_messages, "too long:"),
    ],
)
def test_a_full_context_is_worded_as_the_provider_words_it(serve, converse, words, streams):
    converse(served := serve(Scripted()), streams)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError, RuntimeError), match=words):
        converse(served, streams, "This is too long.")


@pytest.mark.parametrize(("prompt_tokens", "is_full"), [(989, False), (990, True)])
def test_a_reply_that_the_context_cuts_off_is_recorded_and_refused(serve, prompt_tokens, is_full):
    class Wordy(Policy):
        async def act(self, episode):
            return Reply("Well,", cut_off=True, prompt_tokens=prompt_tokens, sampled_tokens=10)

    served, messages = serve(Wordy(), max_context=1000), [{"role": "user", "content": "Hi."}]
    served.openai.chat.completions.create(model="m", messages=messages)
    messages += [{"role": "assistant", "content": "Well,"}, {"role": "user", "content": "Go on."}]
    with pytest.raises(openai.BadRequestError, match="maximum context") if is_full else nullcontext():
        served.openai.chat.completions.create(model="m", messages=messages)
    [(conversation, _)] = served.conversations()
    assert [x.sampled_tokens for x in conversation.turns] == [10, 10]


def test_listing_and_counting_are_no_calls_and_another_key_gets_nothing(serve):
    served, other = serve(policy := Scripted()), serve(Scripted())
    assert [x.id for x in served.openai.models.list()] == ["repairgym"]
    messages = [{"role": "user", "content": "word " * 100}]
    assert served.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens > 100
    with pytest.raises(openai.AuthenticationError):
        served.openai.with_options(api_key=other.key).chat.completions.create(model="m", messages=messages)
    assert (policy.episodes, served.conversations()) == ([], [])


def mutated(value, rng):
    """Replaces or drops one part of a JSON value."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice([None, 7, "", "\ud800", [], {}, [7], {"type": 7}, True])
    key, value = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


def test_a_malformed_request_is_refused_and_never_taken_for_a_fault_of_the_policy(serve):
    faults = []

    class Rendering(Policy):
        chat = ChatEncoder(tokenizer_of("qwen3"), EpisodeConfig())
        native_calls = True

        async def act(self, episode):
            try:
                self.chat.encode(episode.messages, episode.tools)
            except Exception as error:  # noqa: BLE001
                faults.append((error, episode.messages, episode.tools))
            return "Done."

    function, user = (
        {"name": "read", "arguments": "{}"},
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
    )
    use, result = {"type": "tool_use", "id": "c", "name": "read", "input": {}}, {"type": "tool_result"}
    bodies = {
        "chat/completions": {
            "tools": TOOLS,
            "max_tokens": 5,
            "messages": [
                user,
                {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
                {"role": "tool", "tool_call_id": "c", "content": "b"},
            ],
        },
        "responses": {
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **READ}]}],
            "instructions": "a",
            "input": [
                user,
                {"type": "function_call", "call_id": "c", **function},
                {"type": "function_call_output", "call_id": "c", "output": "b"},
            ],
        },
        "messages": {
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "system": "a",
            "messages": [
                user,
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result | {"tool_use_id": "c", "content": "b"}]},
            ],
        },
    }
    rng = random.Random(0)
    for route, body in [*bodies.items()] * 2:
        served, statuses = serve(Rendering()), set()
        for each in (mutated(body, rng) for _ in range(100)):
            with requests.Session() as session:
                session.trust_env = False
                answer = session.post(
                    f"{served.url}/v1/{route}", json=each, headers={"x-api-key": served.key}, timeout=30
                )
            statuses.add(answer.status_code)
            assert answer.status_code in (200, 400), each
        assert (statuses, faults) == ({200, 400}, [])


def test_retries_sub_agents_and_compactions_train_each_sampled_token_once(serve):
    policy, sampled = tiny_policy(harness=HARNESS), []

    async def act(episode, act=policy.act):
        sampled.append(reply := await act(episode))
        return reply

    policy.act = act
    served = serve(policy)

    def ask(*messages):
        given = [x if isinstance(x, dict) else {"role": "user", "content": x} for x in messages]
        reply = served.openai.chat.completions.create(model="m", messages=given).choices[0].message
        return [*given, {"role": "assistant", "content": reply.content}]

    first = ask("Fix it.")  # 0
    ask(*first, "one")  # 1, whose reply is lost.
    second = ask(*first, "one")  # 2
    ask(*ask("Look around."), "found")  # 3 and 4: a sub-agent of its own.
    ask(*second, "Review this.")  # 5: one that is forked.
    summary = ask(*ask(*second, "two"), "Sum up.")  # 6 and 7
    ask("So far: ...", summary[-1], "Go on.")  # 8
    recorded = served.conversations()
    own = [(0, 2, 6, 7), (3, 4), (5,), (8,)]
    assert sampled[1].token_ids != sampled[2].token_ids
    assert len(recorded) == len(own)
    for (conversation, [sequence]), numbers in zip(recorded, own, strict=True):
        replies = [sampled[number] for number in numbers]
        assert sequence.ids == [*replies[-1].prompt_ids, *replies[-1].token_ids]
        assert sampled_ids(sequence) == [token for x in replies for token in x.token_ids]
        assert [x for x in sequence.logprobs if x] == [value for x in replies for value in x.logprobs]
        assert [x.sampled_tokens for x in conversation.turns if x.sampled_tokens] == [
            len(x.token_ids) for x in replies
        ]
    start = [*sampled[2].prompt_ids, *sampled[2].token_ids]
    assert sampled[5].prompt_ids[: len(start)] == start
    assert [[x.get("weight") for x in each.messages if x["role"] == "assistant"] for each, _ in recorded] == [
        *[[None] * 4, [None] * 2],
        *[[0, 0, None], [0, None]],
    ]


def test_two_equal_replies_that_are_both_continued_keep_their_own_ids(serve):
    class Twins(Policy):
        ids = itertools.count(10)

        async def act(self, episode):
            return Reply(
                "Same.", [*(episode.tokens[-1].ids if episode.tokens else ()), 1], [next(self.ids)], [-1.0]
            )

    served, start = serve(Twins()), [{"role": "user", "content": "Hi."}]
    going_on = [
        [*start, {"role": "assistant", "content": "Same."}, {"role": "user", "content": x}] for x in "ab"
    ]
    for messages in [start, start, *going_on]:
        served.openai.chat.completions.create(model="m", messages=messages)
    assert sorted(sampled_ids(x) for _, [x] in served.conversations()) == [[10, 13], [11, 12]]


@pytest.mark.parametrize("seed", range(20))
def test_one_conversation_has_the_sequences_that_our_own_loop_would_record(seed):
    rng, own = random.Random(seed), Episode("task")

    class Rewriting(Policy):
        async def act(self, episode):
            assert episode.tokens == own.tokens
            kept = episode.tokens[-1].ids if episode.tokens else []
            ids = rng.choices(range(3), k=rng.randrange(3))
            prompt = [*kept[: rng.choice([None, None, -1, 0])], rng.randrange(3)]
            own.add_reply(reply := Reply(f"Reply {episode.turn}.", prompt, ids, [-rng.random() for _ in ids]))
            return reply

    async def main():
        calls, messages = Calls(Episode("task"), Rewriting(), EpisodeConfig(harness=HARNESS), 100, None), []
        for _ in range(8):
            messages.append({"role": "user", "content": "Go on."})
            messages.append((await calls.answer(ChatRequest({"messages": messages}, {}))).message)
        return list(calls.conversations())

    [(_, tokens)] = asyncio.run(main())
    assert tokens == own.tokens


@pytest.mark.parametrize(("rounds", "at_once"), [(1, 1), (1, 4), (3, 1), (3, 4)])
def test_time_in_a_queue_is_left_out_once_however_many_calls_wait_in_it(rounds, at_once, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(calls_module, "time", clock)

    class Queueing(Policy):
        async def act(self, episode):
            if await self.queue.wait() == 0:
                clock.now += 100
            await self.queue.wait()
            return Reply("Done.", waited_seconds=100)

    async def main():
        (policy := Queueing()).queue = asyncio.Barrier(at_once)
        calls = Calls(Episode("task"), policy, EpisodeConfig(harness=HARNESS, episode_timeout=10), 100, None)
        request = ChatRequest({"messages": [{"role": "user", "content": "Hi."}]}, {})
        for _ in range(rounds):
            await asyncio.gather(*(calls.answer(request) for _ in range(at_once)))
        return calls

    calls = asyncio.run(main())
    clock.now += 9
    assert not calls.must_stop()
    clock.now += 1
    assert (calls.must_stop(), calls.spent_budget) == (True, "episode_timeout")


def test_a_later_request_that_the_model_does_not_take_is_the_harnesss_fault(serve):
    class Strict(Policy):
        async def act(self, episode):
            if episode.messages[-1]["content"] == "odd":
                raise RequestRefused("400")
            return "Fine."

    served = serve(Strict())
    tools = [
        {
            "type": "function",
            "function": {"name": "t", "parameters": {"properties": {"p": {"description": None}}}},
        }
    ]
    served.openai.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "Hi."}], tools=tools
    )
    with pytest.raises(openai.BadRequestError, match="does not take"):
        served.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "odd"}])
    assert served.gateway.failure is None


@pytest.mark.parametrize("keeps_ids", [False, True])
def test_a_reply_that_is_written_out_anew_is_still_the_sampled_one(serve, keeps_ids):
    served = serve(policy := Scripted())
    messages = [{"role": "user", "content": "Fix it."}]
    first = (
        served.openai.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
    )
    arguments = json.dumps(ARGUMENTS | {"added": 1} if keeps_ids else ARGUMENTS, sort_keys=True, indent=2)
    ids = [x.id if keeps_ids else f"own-{at}" for at, x in enumerate(first.tool_calls)]
    calls = [{"id": x, "type": "function", "function": {"name": "read", "arguments": arguments}} for x in ids]
    messages += [{"role": "assistant", "content": "Reading.\n", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": x, "content": "text"} for x in ids]
    served.openai.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert len(served.conversations()) == 1
    assert [x["tool_call_id"] for x in policy.episodes[1][2:]] == [x.id for x in first.tool_calls]


def test_a_model_without_native_calls_is_taught_the_tools_and_shell_code_in_its_answer_is_prose(serve):
    class Texts(Scripted):
        native_calls = False

        async def act(self, episode):
            self.episodes.append(list(episode.messages))
            call = f"<tool_call>{json.dumps({'name': 'read', 'arguments': ARGUMENTS})}</tool_call>"
            return "Run:\n```bash\nls\n```" if episode.turn else f"<think>Hm.</think>Reading.{call}"

    policy = Texts()
    assert by_chat(serve(policy), False)[:3] == ("Reading.", [ARGUMENTS], "Run:\n```bash\nls\n```")
    system, _, _, answer = policy.episodes[1]
    assert "read(path?, lines?)" in system["content"]
    assert answer == {"role": "user", "content": "text"}
