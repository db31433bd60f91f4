import asyncio
import base64
import email.utils
import json
import logging
import socket
import time
import traceback

import pytest
from agents.scripted_server import DROP, Response, ScriptedServer, call, chat, error

from repairgym.agents import loop as playing, model_server
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import play_episode
from repairgym.agents.model_server import retry_after
from repairgym.agents.policy import ContextFull, Episode
from repairgym.agents.specs import load_policy
from repairgym.errors import InputError, PolicyError, SetupError
from repairgym.rollouts import rollout

KEY = "sk-made-up-for-this-test"
SUBMIT = call("submit")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(model_server, "_FIRST_PAUSE", 0.001)


def in_order(*answers):
    """The last answer is repeated."""
    left = list(answers)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


def with_policy(url, work, **settings):
    config = EpisodeConfig.load(base_url=url, backend="native", **settings)
    policy = load_policy("openai:scripted", [], config)

    async def main():
        try:
            return await work(policy, config)
        finally:
            await policy.aclose()

    return asyncio.run(main())


def converse(url, turns=1, **settings):
    async def work(policy, _):
        episode = Episode("task")
        for _ in range(turns):
            episode.messages.append({"role": "user", "content": "Go on."})
            episode.add_reply(reply := await policy.act(episode))
        return reply

    return with_policy(url, work, **settings)


def play(task, *answers, **settings):
    with ScriptedServer(in_order(*answers)) as server:
        trajectory = with_policy(server.url, lambda *both: play_episode(task, 0, *both), **settings)
    return trajectory, server.requests


def test_native_calls_run_and_each_gets_its_own_answer(toy_task):
    both = chat(
        "Run ```bash\ntouch prose.py\n```",
        calls=[
            ("bash", {"command": "echo one"}),
            ("write", {"path": "new.py", "content": "x = '</tool_call>'\n"}),
        ],
        reasoning="Let me look.",
    )
    last = chat(calls=[("submit", ""), ("bash", {"command": "touch late.py"})])
    trajectory, (first, second) = play(toy_task, both, last, extra_body={"top_p": 0.9})

    assert (first.body["tools"], first.body["top_p"]) == (trajectory.tools, 0.9)
    assert "<tool_call>" not in first.messages[0]["content"]
    reply, one, two = second.messages[2:]
    assert [each["id"] for each in reply["tool_calls"]] == [one["tool_call_id"], two["tool_call_id"]]
    assert ("one" in one["content"], "new.py" in one["content"], "new.py" in two["content"]) == (
        True,
        False,
        True,
    )
    assert (reply["reasoning"], "reasoning_content" in reply) == ("Let me look.", False)

    assert trajectory.messages[2]["reasoning_content"] == "Let me look."
    assert [[each["name"] for each in turn.calls] for turn in trajectory.turns] == [
        ["bash", "write"],
        ["submit", "bash"],
    ]
    assert trajectory.messages[-1]["content"] == "This call was not run."
    assert len({message["tool_call_id"] for message in trajectory.messages if message["role"] == "tool"}) == 4
    assert [line for line in trajectory.patch.splitlines() if line.startswith("+")] == [
        "+++ b/new.py",
        "+x = '</tool_call>'",
    ]
    assert (trajectory.sampled_tokens, trajectory.tokens) == (20, [])


@pytest.mark.parametrize("settings", [{"tool_calls": "text"}, {"toolset": "bash"}, {"toolset": "r2e-gym"}])
def test_text_syntaxes_send_no_schemas(toy_task, settings):
    trajectory, requests = play(toy_task, "```bash\necho hi\n```", max_steps=2, **settings)
    assert "tools" not in requests[0].body
    assert [message["role"] for message in requests[1].messages] == ["system", "user", "assistant", "user"]
    assert trajectory.turns[0].calls == [{"name": "bash", "arguments": {"command": "echo hi"}}]


def test_malformed_calls_are_answered_and_do_not_poison_the_history(toy_task):
    malformed = [
        ("bash", '{"command": "ls'),
        ("bash", '"yes"'),
        ("bash", "[1]"),
        ("bash", '{"timeout": NaN}'),
    ]
    answers = [chat(calls=[each]) for each in [*malformed, ("bash<|channel|>", '{"a": "\\ud800"}')]]
    trajectory, requests = play(toy_task, *answers, chat(""), SUBMIT, max_idle_replies=9)
    sent = requests[-1].messages
    for function in (each["function"] for message in sent for each in message.get("tool_calls", ())):
        assert isinstance(json.loads(function["arguments"], parse_constant=pytest.fail), dict)
        assert function["name"].isidentifier()
    assert all(message["content"] or message["tool_calls"] for message in sent)
    observations = [exchange.observations[0]["content"] for exchange in trajectory.exchanges()]
    assert all("one JSON object" in observations[at] for at in (0, 1, 2, 5))
    assert "command" in observations[4]
    assert not any("<tool_call>" in text for text in observations)
    assert '\\"ls' in trajectory.turns[0].action
    assert trajectory.stop_reason == "submit"


def test_deeply_nested_arguments_are_the_models_mistake_and_are_not_stored(toy_task):
    nested = [f'{{"command": {"[" * depth}{"]" * depth}}}' for depth in (100, *range(900, 1001, 5))]
    native = [chat(calls=[("bash", each)]) for each in nested]
    as_text = [f'<tool_call>{{"name": "bash", "arguments": {each}}}</tool_call>' for each in nested]
    trajectory, _ = play(toy_task, *native, *as_text, SUBMIT, max_idle_replies=99)
    assert trajectory.stop_reason == "submit"
    stored = [(each.turn.calls, each.reply.get("tool_calls")) for each in trajectory.exchanges()]
    assert "[" * 10 not in json.dumps(stored)


def test_a_call_that_was_cut_off_does_not_run(toy_task):
    half = chat(calls=[("write", {"path": "half.py", "content": "def f("})], finish_reason="length")
    trajectory, _ = play(toy_task, half, SUBMIT)
    assert "cut off" in trajectory.messages[3]["content"]
    assert (trajectory.patch, trajectory.turns[0].cut_off, trajectory.truncated) == ("", True, False)


def choice(**fields):
    return Response({"choices": [{"message": {"content": ""}, **fields}]})


FAULTS = {
    "busy": error(429),
    "crash": error(500),
    "dropped": DROP,
    "gateway": Response("<html>Bad gateway", 502),
    "gateway's page": Response("<html>Please wait"),
    "no body": Response(""),
    "cut body": Response(json.dumps(chat("It raises on an insufficient balance.").body)[:-40]),
    "no object": Response([None]),
    "too deep": Response("[" * 100_000),
    "no choices": Response({"choices": []}),
    "no message": choice(message=None, finish_reason="stop"),
    "error": Response({"error": {"code": 502}}),
    "error as text": Response(chat("Ha").body | {"error": "Overloaded."}),
    "error in the choice": choice(message={"content": "Ha"}, finish_reason="stop", error={"code": "x"}),
    "error in the message": chat("Ha", error={"message": "Upstream failed."}),
    "null content": chat(None, tokens=(100, 0)),
    "blank content": chat("\n", tokens=(0, 0)),
    "empty thought": chat("", reasoning_content="", tokens=(100, 0)),
    "blank thought": chat("", reasoning="\n", tokens=(100, 0)),
    "too deep an error": Response("[" * 100_000, 500),
    "provider's error": choice(message={"content": "Ha"}, finish_reason="stop", native_finish_reason="error"),
    "half a call": choice(message={"tool_calls": [{"function": {"name": "bash", "arguments": '{"comm'}}]}),
    "call without a name": choice(message={"tool_calls": [{"function": {"name": "", "arguments": ""}}]}),
    "no usage": choice(finish_reason="stop"),
    "no finish reason": Response(choice(finish_reason=None).body | {"usage": {"completion_tokens": 5}}),
    "half a thought": choice(message={"content": None, "reasoning": "Let me"}),
    "cut off before a token": chat("", finish_reason="length", tokens=(100, 0)),
    "calls that are missing": chat(None, finish_reason="tool_calls"),
    **{
        reason: chat("Ha", calls=[("submit", {})], finish_reason=reason)
        for reason in ("abort", "error", "ERROR", "network_error", "insufficient_system_resource")
    },
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_waited_out_at_the_first_request_and_at_a_later_one(fault):
    with ScriptedServer(in_order(fault, "First.", fault, "Second.")) as server:
        assert converse(server.url, turns=2).text == "Second."
    bodies = [each.body for each in server.requests]
    assert bodies == [bodies[0]] * 2 + [bodies[2]] * 2
    assert bodies[2]["messages"][1]["content"] == "First."


@pytest.mark.parametrize(
    ("answer", "cut_off"),
    [
        (chat("", tokens=(100, 1)), False),
        (chat(None, reasoning="Nothing to do.", tokens=(0, 0)), False),
        (chat(None, refusal="No."), False),
        (chat(None, finish_reason="length", tokens=(100, 2048)), True),
        (choice(finish_reason="MAX_TOKENS"), True),
        (Response(choice(finish_reason="length").body | {"usage": {"total_tokens": 2148}}), True),
    ],
)
def test_a_model_that_ends_its_turn_at_once_or_only_thinks_has_had_its_turn(answer, cut_off):
    with ScriptedServer(in_order(answer, error(400))) as server:
        assert converse(server.url).cut_off == cut_off


def test_a_text_may_lack_a_finish_reason_only_on_a_server_that_gives_none():
    half = choice(message={"content": "Ha"})
    with ScriptedServer(in_order(half, "Whole.", half, "Whole again.")) as server:
        assert converse(server.url, turns=3).text == "Whole again."
    assert [each.turn for each in server.requests] == [0, 1, 2, 2]


def test_a_whole_call_needs_no_finish_reason():
    whole = choice(message={"tool_calls": [{"function": {"name": "submit", "arguments": "{}"}}]})
    with ScriptedServer(in_order("First.", whole, error(400))) as server:
        assert converse(server.url, turns=2).tool_calls


@pytest.mark.parametrize("thought", ["Hm.", [{"type": "text", "text": "Hm."}]])
def test_a_thought_may_be_a_part_of_the_content(thought):
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Yes."}]
    with ScriptedServer(in_order(chat(parts))) as server:
        reply = converse(server.url)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


def test_an_address_that_only_serves_pages_stops_the_run(caplog):
    left = [Response("<html>Welcome</html>")] * 6
    with ScriptedServer(lambda _: left.pop() if left else "Hello.") as server:
        converse(server.url)
    assert "is --base-url right?" in caplog.text
    with (
        ScriptedServer(in_order(Response("<html>Welcome</html>")), models=None) as server,
        pytest.raises(SetupError, match=r"not a completion.*--base-url"),
    ):
        converse(server.url, retry_timeout=0)


def test_a_judge_does_not_take_an_empty_answer_for_a_server_without_log_probabilities():
    listed = {"content": [{"top_logprobs": [{"token": "Yes", "logprob": -0.5}]}]}
    with ScriptedServer(in_order(FAULTS["null content"], choice(logprobs=listed))) as server:
        found = with_policy(server.url, lambda x, _: x.likeliest_next([{"role": "user", "content": "Well?"}]))
    assert found == ({"Yes": -0.5}, 0)


def test_retry_after_is_honoured_and_costs_the_episode_no_time(toy_task, monkeypatch):
    """The clock is moved instead of waited for."""
    clocks, sleep, skipped = (
        {name: getattr(time, name) for name in ("monotonic", "perf_counter")},
        asyncio.sleep,
        [],
    )

    async def skip(seconds):
        skipped.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", skip)
    for module, name in ((model_server, "monotonic"), (playing, "perf_counter")):
        moved = type("Clock", (), {name: staticmethod(lambda name=name: clocks[name]() + sum(skipped))})
        monkeypatch.setattr(module, "time", moved)
    answers = error(429, retry_after=250), call("bash", command="true"), SUBMIT
    trajectory, _ = play(toy_task, *answers, episode_timeout=200)
    assert 250 <= max(skipped) < 251
    assert (trajectory.stop_reason, trajectory.timings["policy"] > 250) == ("submit", True)


def test_each_form_of_retry_after_is_read():
    assert retry_after({"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    assert 900 < retry_after({"retry-after": email.utils.formatdate(time.time() + 1000, usegmt=True)}) <= 1000
    assert [retry_after({"retry-after": text}) for text in ("soon", "nan", "")] == [None] * 3


@pytest.mark.parametrize(
    "fault", [error(503), DROP, chat("", finish_reason="content_filter"), error(400), FAULTS["null content"]]
)
def test_a_server_that_keeps_failing_gives_no_reward(toy_task, fault):
    with ScriptedServer(in_order(call("bash", command="true"), fault)) as server:
        (trajectory,) = rollout(
            toy_task, "openai:scripted", base_url=server.url, retry_timeout=0.02, retries=0
        )
    assert (trajectory.outcome, trajectory.reward) == ("error", None)
    assert trajectory.error.startswith(("PolicyError: openai:scripted", "RequestRefused: openai:scripted"))


def test_a_request_that_hangs_is_given_up():
    async def hang(request):
        await asyncio.Event().wait()

    with ScriptedServer(hang) as server, pytest.raises(PolicyError, match="Timeout"):
        converse(server.url, request_timeout=0.05, retry_timeout=0)


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (error(401, "Incorrect API key"), "Set OPENAI_API_KEY"),
        (error(404, "The model `x` does not exist."), "does not exist.*Check the model's name"),
        (error(429, "You exceeded your quota", code="insufficient_quota"), "Add credit"),
        (error(400, '"auto" tool choice requires --enable-auto-tool-choice'), 'tool_calls = "text"'),
        (Response({"detail": "Unexpected fields: {'top_k'}"}, 422), "top_k.*`extra_body`"),
        (error(429, "Request too large for x in organization y on tokens per min (TPM)"), "rate limit"),
    ],
)
def test_what_every_episode_would_meet_is_a_setup_error(answer, advice):
    with ScriptedServer(in_order(answer)) as server, pytest.raises(SetupError, match=advice):
        converse(server.url)
    assert server.served == 1


def test_a_wrong_address_or_key_is_found_on_loading():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="Start the server"):
            converse(f"http://127.0.0.1:{ours.getsockname()[1]}", turns=0)
    with ScriptedServer(in_order(error(401)), models=None) as server, pytest.raises(SetupError, match="401"):
        converse(server.url, turns=0)
    with pytest.raises(SetupError, match="Give --base-url, or set OPENAI_API_KEY"):
        converse(None)
    with ScriptedServer(in_order(error(401, "Invalid bearer token"), "Hello."), models=None) as server:
        assert converse(server.url).text == "Hello."
    assert server.requests[1].body["max_tokens"] == 1
    with ScriptedServer(in_order(error(404), "Hello."), models=None) as server:
        assert converse(server.url.removesuffix("/v1")).text == "Hello."
    assert [each.path for each in server.requests] == ["/v1/models", "/v1/chat/completions"]


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Too much.", code="context_length_exceeded"),
        error(200, "Too much.", code="context_length_exceeded"),
        error(400, "This model's maximum context length is 1024 tokens."),
        error(400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
        error(500, "the request exceeds the available context size, try increasing it"),
        error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        error(400, "The input token count (2000000) exceeds the maximum number of tokens allowed"),
        Response(
            {"error": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096"}, 422
        ),
    ],
)
def test_a_full_context_is_known_in_any_wording(refusal):
    with ScriptedServer(in_order("First.", refusal)) as server:
        with pytest.raises(ContextFull):
            converse(server.url, turns=2)
        with pytest.raises(InputError, match="first prompt does not fit"):
            converse(server.url)


@pytest.mark.parametrize("status", [429, 500])
def test_a_fault_that_speaks_of_the_context_is_no_full_context(status):
    with ScriptedServer(in_order(error(status, "Out of memory. Lower the context length."), "Hi.")) as server:
        converse(server.url)
    assert server.requests[0].body == server.requests[1].body


def test_the_last_of_the_context_is_used():
    def script(request):
        return error(400, "maximum context length is 4096") if "max_tokens" in request.body else "It fits."

    with ScriptedServer(script) as server:
        assert converse(server.url).text == "It fits."


def test_fields_that_a_server_does_not_know_are_given_up():
    def script(request):
        if "max_tokens" in request.body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return error(400, 'Unknown name "seed"') if "seed" in request.body else "Hello."

    with ScriptedServer(script) as server:
        converse(server.url, turns=2, max_new_tokens=7)
    assert (server.served, server.requests[-1].body["max_completion_tokens"]) == (4, 7)


def test_a_temperature_is_given_up_only_if_the_model_takes_none(caplog):
    def script(request):
        if request.body.get("temperature", 1) > 2:
            return error(400, "Invalid 'temperature': decimal above maximum value.")
        if request.body.get("temperature", 1) != 1:
            return error(400, "Unsupported value: 'temperature' does not support 0.7 with this model.")
        return "Hello."

    with ScriptedServer(script) as server:
        converse(server.url, turns=2, temperature=0.7)
        assert (server.served, caplog.text.count("takes no temperature of 0.7")) == (3, 1)
        with pytest.raises(SetupError, match="above maximum"):
            converse(server.url, temperature=3)


@pytest.mark.parametrize("thought", ["Hm.", "", None])
@pytest.mark.parametrize("tool_calls", ["native", "text"])
def test_thoughts_go_back_on_every_reply_to_a_server_that_demands_them(toy_task, thought, tool_calls):
    def script(request):
        replies = [each for each in request.messages if each["role"] == "assistant"]
        if any(not isinstance(each.get("reasoning_content"), str) for each in replies):
            return error(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")
        if not replies:
            return chat("", finish_reason="length", reasoning_content=thought)
        return chat(calls=[("submit", {})])

    with ScriptedServer(script) as server:
        played = with_policy(server.url, lambda *x: play_episode(toy_task, 0, *x), tool_calls=tool_calls)
    assert played.stop_reason == "submit"
    assert server.requests[-1].messages[2]["reasoning_content"] == (thought or "")
    assert server.served == (2 if tool_calls == "native" and thought is not None else 3)


def count(messages):
    return sum(len(each["content"]) for each in messages) // 4


def dropping_old_messages(messages):
    kept = list(messages)
    while count(kept) > 2048 and len(kept) > 1:
        del kept[0]
    return count(kept)


def grow(counter, turns, tokens=700, **settings):
    """Add observations of `tokens` each, on a server that reports `counter(messages)` as the prompt's."""

    async def work(policy, _):
        episode = Episode("task")
        for _ in range(turns):
            episode.messages.append({"role": "user", "content": "word" * tokens})
            episode.add_reply(await policy.act(episode))

    with ScriptedServer(lambda request: chat("Yes.", tokens=(counter(request.messages), 1))) as server:
        with_policy(server.url, work, **settings)
    return server.served


@pytest.mark.parametrize("counter", [dropping_old_messages, lambda x: min(count(x), 1500)])
def test_a_server_that_truncates_in_silence_stops_the_run(counter):
    assert grow(counter, turns=2) == 2
    with pytest.raises(SetupError, match=r"cut a prompt down.*OLLAMA_CONTEXT_LENGTH"):
        grow(counter, turns=3)
    with pytest.raises(ContextFull):
        grow(counter, turns=3, max_context=1500)


def test_a_first_prompt_that_was_truncated_is_noticed():
    with pytest.raises(SetupError, match="down to 1026 tokens"):
        grow(lambda x: min(count(x), 1026), turns=1, tokens=5000)


def test_a_count_that_falls_or_is_made_up_is_no_truncation():
    def dropping_thoughts(messages):
        return count(messages) + (3000 if len(messages) == 3 else 0)

    assert grow(dropping_thoughts, turns=5) == 5 + 1
    assert grow(lambda _: 1000, turns=5) == 5 + 2


@pytest.mark.parametrize("tokens_of_tools", [0, 500])
def test_a_model_is_idle_only_if_it_was_shown_the_tools(toy_task, tokens_of_tools):
    def script(request):
        return chat(
            "Well.", tokens=(count(request.messages) + 1 + tokens_of_tools * ("tools" in request.body), 1)
        )

    with ScriptedServer(script) as server:
        if tokens_of_tools:
            assert rollout(toy_task, "openai:scripted", base_url=server.url)[0].stop_reason == "idle"
        else:
            with pytest.raises(SetupError, match=r'drops the tools.*tool_calls = "text"'):
                rollout(toy_task, "openai:scripted", base_url=server.url)


def test_secrets_reach_the_server_and_nothing_else(toy_task, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    caplog.set_level(logging.DEBUG, "repairgym")

    def script(request):
        quoted = f"Refused {request.headers['authorization']} at {request.path}, or {KEY[:9]}****test"
        return error(500, quoted) if request.turn else call("bash", command="env")

    with ScriptedServer(script) as server:
        for name, url in (
            ("key", server.url),
            ("login", server.url.replace("//", "//me:hunter22@") + "?code=sesame42"),
        ):
            run = rollout(
                toy_task, "openai:scripted", base_url=url, out=tmp_path / name, retry_timeout=0.02, retries=0
            )
            assert "Refused" in run[0].error
    login = base64.b64encode(b"me:hunter22").decode()
    first, last = server.requests[0], server.requests[-1]
    assert (first.headers["authorization"], last.headers["authorization"]) == (
        f"Bearer {KEY}",
        f"Basic {login}",
    )
    assert last.path == "/v1/chat/completions?code=sesame42"
    written = caplog.text + "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert server.url in written
    assert not [secret for secret in (KEY[:9], "hunter22", login, "sesame42") if secret in written]


def test_a_key_in_the_request_body_is_hidden_too():
    with (
        ScriptedServer(lambda request: error(422, f"Unexpected {request.body['api_key']}")) as server,
        pytest.raises(SetupError, match=r"Unexpected \[hidden\]"),
    ):
        converse(server.url, extra_body={"api_key": KEY})
    assert server.requests[0].body["api_key"] == KEY


def test_an_unusable_key_or_address_is_not_quoted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with ScriptedServer(in_order("Hello.")) as server:
        for url in (server.url, f"me:{KEY}@nowhere"):
            with pytest.raises((SetupError, InputError)) as raised:
                converse(url)
            assert KEY not in "".join(traceback.format_exception(raised.value))


def test_sixty_four_requests_are_in_flight_at_once():
    barrier = asyncio.Barrier(64)

    async def script(request):
        await asyncio.wait_for(barrier.wait(), 120)
        return request.messages[0]["content"]

    async def work(policy, _):
        episodes = [Episode("task", messages=[{"role": "user", "content": str(n)}]) for n in range(64)]
        return [reply.text for reply in await asyncio.gather(*map(policy.act, episodes))]

    with ScriptedServer(script) as server:
        assert with_policy(server.url, work) == [str(n) for n in range(64)]
