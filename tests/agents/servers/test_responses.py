"""`openai:` against a model that takes tools only through the Responses API."""

import json

import pytest
from agents.scripted_server import Response, ScriptedServer, error, responded

from repairgym import load_run, rollout
from repairgym.agents import model_server
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.errors import SetupError

NO_TOOLS = error(
    400, "Function tools are not supported for scripted in /v1/chat/completions. Use /v1/responses."
)
NO_CHAT = error(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
EDIT = {"path": "calc/__init__.py", "old": "a - b", "new": "a + b"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(model_server, "_FIRST_PAUSE", 0.001)


def thought(name, summary="", **fields):
    summaries = [{"type": "summary_text", "text": summary}] if summary else []
    return {"type": "reasoning", "id": f"rs_{name}", "summary": summaries, "encrypted_content": name} | fields


def said(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "content": content,
    } | fields


def called(name, arguments, call_id="call_1"):
    spelled = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {
        "type": "function_call",
        "id": f"fc_{name}",
        "call_id": call_id,
        "name": name,
        "arguments": spelled,
    }


SUBMIT = responded(called("submit", {}, "call_last"))


def serve(answer, refusal=NO_TOOLS):
    """Answer as a server that stores nothing, and check that each request stands on its own."""

    def script(request):
        if request.path == "/v1/chat/completions":
            return refusal
        body, items = request.body, request.body["input"]
        assert (request.path, body["store"]) == ("/v1/responses", False)
        assert not {"seed", "messages", "max_tokens", "reasoning_effort"} & body.keys()
        assert body.get("max_output_tokens", 16) >= 16
        for item, following in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") == "reasoning":
                assert item["encrypted_content"]
                assert "id" in following
        calls, results = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        assert calls == results == list(dict.fromkeys(calls))
        return answer(request)

    return ScriptedServer(script)


def play(task, *answers, **settings):
    left = list(answers)
    with serve(lambda _: left.pop(0) if len(left) > 1 else left[0]) as server:
        (episode,) = rollout(task, "openai:scripted", base_url=server.url, backend="native", **settings)
    return episode, [each.body for each in server.requests[1:]]


def test_an_episode_moves_to_responses_and_is_stored_as_chat_messages(toy_task, tmp_path):
    output = [
        thought("first", "It subtracts."),
        said("Fixing it.", phase="commentary"),
        called("edit", EDIT),
        called("bash", {"command": "echo two"}, "call_2"),
    ]
    extra = {"reasoning_effort": "high", "reasoning": {"summary": "auto"}}
    _, (first, second) = play(toy_task, responded(*output), SUBMIT, extra_body=extra, out=tmp_path)
    (episode,) = load_run(tmp_path)

    assert (first["reasoning"], first["max_output_tokens"]) == ({"effort": "high", "summary": "auto"}, 2048)
    assert first["include"] == ["reasoning.encrypted_content"]
    assert first["tools"] == [{"type": "function", "strict": False, **x["function"]} for x in episode.tools]
    assert second["input"][:6] == [*first["input"], *output]
    assert second["input"][-1]["output"] == "two\n"

    assert episode.resolved
    assert [x["role"] for x in episode.messages[2:]] == ["assistant", "tool", "tool", "assistant", "tool"]
    reply = episode.messages[2]
    assert (reply["content"], reply["reasoning_content"]) == ("Fixing it.", "It subtracts.")
    assert reply["tool_calls"][0] == {
        "id": "call_1",
        "type": "function",
        "function": {"name": "edit", "arguments": json.dumps(EDIT)},
    }
    assert (episode.turns[0].prompt_tokens, episode.sampled_tokens) == (100, 20)


def test_cut_offs_refusals_and_malformed_calls_are_the_models_turns(toy_task):
    cut = {"status": "incomplete", "reason": "max_output_tokens"}
    episode, requests = play(
        toy_task,
        responded(thought("only"), **cut),
        responded(thought("half"), called("write", {"path": "half.py", "content": "def"}), **cut),
        responded(said("", content=[{"type": "refusal", "refusal": "I cannot."}])),
        responded(thought("lost", encrypted_content=None), called("bash", '{"command": "ls')),
        SUBMIT,
    )
    assert [turn.cut_off for turn in episode.turns] == [True, True, False, False, False]
    assert (episode.patch, episode.messages[6]["content"]) == ("", "I cannot.")
    assert [x["id"] for x in requests[-1]["input"] if "id" in x] == ["rs_half", "fc_write", "msg_1"]
    assert requests[-1]["input"][-2]["arguments"] == "{}"


def test_failures_under_status_200_are_no_turns(toy_task):
    faults = [
        responded(status="failed", error={"code": "server_error", "message": "It broke."}),
        responded(status="failed", error={"code": "rate_limit_exceeded", "message": "Slow down."}),
        responded(said("Ha"), status="cancelled"),
        responded(status="queued"),
        responded(thought("late"), status="incomplete", reason="reasoning_deadline_exceeded"),
        responded(tokens=(100, 0, 0)),
        responded(usage=None),
        Response("<html>Please wait"),
    ]
    episode, requests = play(toy_task, *faults, SUBMIT)
    assert (len(episode.turns), episode.attempts, requests) == (1, 1, [requests[0]] * 9)


@pytest.mark.parametrize(
    "filtered",
    [
        responded(said("Ha"), status="incomplete", reason="content_filter"),
        responded(status="failed", error={"code": "bio_policy", "message": "Blocked."}),
    ],
)
def test_a_filtered_reply_gives_no_reward(toy_task, filtered):
    episode, requests = play(toy_task, filtered, retries=0)
    assert (episode.reward, "filter refused" in episode.error, len(requests)) == (None, True, 1)


@pytest.mark.parametrize(
    ("then", "settings"),
    [
        (error(400, "Your input exceeds the context window of this model."), {}),
        (responded(status="failed", error={"code": "context_length_exceeded", "message": "Too long."}), {}),
        (responded(said("Hm."), tokens=(110, 1, 0)), {"max_context": 110}),
    ],
)
def test_a_full_context_ends_the_episode_as_it_is(toy_task, then, settings):
    episode, _ = play(toy_task, responded(called("edit", EDIT)), then, **settings)
    assert (episode.stop_reason, episode.resolved) == ("context_full", True)


def test_each_branch_of_a_search_sends_its_own_thoughts_back(toy_task):
    names, histories = ["b", "a"], []

    def answer(request):
        if len(items := request.body["input"]) == 2:
            return responded(thought(name := names.pop()), called("bash", {"command": f"echo {name}"}))
        histories.append((items[2]["encrypted_content"], items[4]["output"]))
        return SUBMIT

    settings = {"search": "best-of-n", "search_width": 2, "search_budget": 4, "verifier": "vote"}
    with serve(answer) as server:
        rollout(toy_task, "openai:scripted", base_url=server.url, backend="native", **settings)
    assert sorted(histories) == [("a", "a\n"), ("b", "b\n")]


def test_a_model_without_chat_answers_plain_questions():
    def answer(request):
        if "temperature" in request.body:
            return error(400, "Unsupported parameter: 'temperature' is not supported with this model.")
        return responded(thought("first"), said("Four."))

    with (
        serve(answer, NO_CHAT) as server,
        LLMClient("openai:scripted", EpisodeConfig(base_url=server.url, temperature=0.7)) as client,
    ):
        assert [client.ask([{"role": "user", "content": "2 + 2?"}], seed=x) for x in (0, 1)] == ["Four."] * 2
    assert (server.served, "tools" in server.requests[-1].body) == (4, False)


def test_a_gateway_without_responses_is_explained(toy_task):
    with pytest.raises(SetupError, match=r'asked for /responses.*tool_calls = "text"'):
        play(toy_task, error(404))
