import asyncio
import json
import threading

import pytest
from agents.scripted_model import ScriptedModel, edit_to
from agents.scripted_server import ScriptedServer, chat, error

import repairgym
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.agents.specs import load_policy
from repairgym.errors import InputError
from repairgym.inference.pipelines import PipelinePolicy, Repairer, locate, paths_in
from repairgym.patches.changes import Blob

from projects import eventually

RIGHT, WRONG, BREAKING = edit_to("a + b"), edit_to("a | b"), edit_to("a * b")


@pytest.fixture
def play(toy_task, tmp_path):
    def play(method, model, **settings):
        config = EpisodeConfig(**settings)
        policy = PipelinePolicy(method, load_policy(model, (), config), config)
        [episode] = repairgym.rollout([toy_task], policy, config=config, out=tmp_path)
        assert episode.error is None
        return episode

    return play


def test_agentless_outvotes_a_majority_and_its_run_is_counted_replayed_and_exported(toy_task, tmp_path):
    model = ScriptedModel(repair=[BREAKING, BREAKING, BREAKING, WRONG, WRONG, RIGHT, "Garbage."])
    with ScriptedServer(lambda request: model.answer(request.messages)) as server:
        run = repairgym.rollout(
            [toy_task], "agentless:openai:scripted", base_url=server.url, candidates=7, out=tmp_path / "run"
        )
    [episode] = repairgym.load_run(tmp_path / "run")
    assert (episode.policy, episode.outcome) == ("agentless:openai:scripted", "resolved")
    assert len({request.body["seed"] for request in server.requests}) == server.served == 11
    [turn] = episode.turns
    assert (turn.prompt_tokens, episode.sampled_tokens) == (1100, 110)
    assert [len(question.answers) for question in turn.questions] == [1, 7, 3]
    assert [call["name"] for call in turn.calls] == ["edit", "submit"]
    sent = json.dumps([request.body for request in server.requests])
    assert not any(secret in sent for secret in ("test_sum_of_two", "test_sum.py", "a + b", '"tools"'))

    [replayed] = repairgym.replay(run)
    assert replayed.matches
    assert (replayed.error, replayed.first_difference) == (None, None)
    repairgym.export(run, format="predictions", out=tmp_path / "patches.jsonl")
    assert json.loads((tmp_path / "patches.jsonl").read_text())["model_patch"] == toy_task.patch
    repairgym.export(run, format="messages", out=tmp_path / "messages.jsonl")
    assert "a + b" in json.loads((tmp_path / "messages.jsonl").read_text())["messages"][-1]["content"]


def test_s_star_debugs_on_visible_tests_and_chooses_by_outputs(play):
    def debug(prompt):
        return RIGHT if "break 1 of" in prompt and "assert 0 == 3" in prompt else BREAKING

    model = ScriptedModel(repair=[WRONG, WRONG, edit_to("a + b", "calc/nothing.py")], debug=debug)
    assert play("s-star", model, candidates=3, toolset="bash").resolved
    first, second = model.prompts["debug"]
    assert "do not apply" in first
    assert "do not apply" not in second
    assert len(model.prompts["judge"]) == 2


def test_debugging_ends_after_its_rounds_and_keeps_a_repair_that_applied(play):
    model = ScriptedModel(repair=BREAKING, debug="Garbage.")
    assert "a * b" in play("s-star", model, candidates=1, debug_rounds=2).patch
    assert len(model.prompts["debug"]) == 2


def test_a_model_that_writes_garbage_earns_nothing(play):
    episode = play("agentless", ScriptedModel(locate="\0 ```", repair="<solution>\ud800"), candidates=2)
    assert (episode.outcome, episode.reward, episode.stop_reason) == ("empty_patch", 0, "submit")


def test_where_no_named_file_exists_the_issue_finds_one_and_tags_are_optional(play):
    bare = RIGHT.partition("<solution>")[2].removesuffix("</solution>")
    model = ScriptedModel(locate="```\ncalc/sums.py\n../../etc/passwd\n```", repair=bare)
    assert play("agentless", model, candidates=1, toolset="r2e-gym").resolved
    assert len(model.prompts["locate"]) == 3


def test_a_budget_ends_the_asking_and_what_there_is_gets_handed_in(play):
    model = ScriptedModel(repair=RIGHT)
    episode = play("agentless", model, max_episode_tokens=30, max_steps=1)
    assert (model.calls, episode.sampled_tokens, episode.resolved, episode.truncated) == (3, 30, True, True)


@pytest.mark.parametrize("dies_at", ["Not every file below", "Write one pytest file"])
def test_a_server_that_dies_is_an_error_and_no_reward(toy_task, dies_at):
    model = ScriptedModel(repair=[RIGHT, WRONG])

    def script(request):
        return error(503) if dies_at in str(request.messages) else model.answer(request.messages)

    with ScriptedServer(script) as server:
        settings = {"candidates": 2, "retry_timeout": 0, "retries": 0}
        [episode] = repairgym.rollout([toy_task], "agentless:openai:m", base_url=server.url, **settings)
    assert (episode.outcome, episode.reward) == ("error", None)
    assert episode.error.startswith("PolicyError")


def test_cancelling_does_not_wait_for_the_model(toy_task):
    async def script(request):
        if "Which files" not in str(request.messages):
            await asyncio.Event().wait()
        return chat("calc/__init__.py")

    async def cancel(server):
        task = asyncio.create_task(repairgym.arollout([toy_task], "agentless:openai:m", base_url=server.url))
        await asyncio.to_thread(eventually, lambda: server.served == 9)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with ScriptedServer(script) as server:
        asyncio.run(cancel(server))
    assert not [thread for thread in threading.enumerate() if "asking" in thread.name]


def test_cancelling_does_not_wait_for_the_tests(toy_task, monkeypatch):
    running, finished = threading.Event(), []

    def slow(method, problem, *_):
        with problem.sandbox() as sandbox:
            running.set()
            finished.append(sandbox.run("sleep 30", timeout=60).exit_code == 0)

    async def cancel():
        task = asyncio.create_task(repairgym.arollout([toy_task], "agentless:python:json:dumps"))
        assert await asyncio.to_thread(running.wait, 120)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    monkeypatch.setattr("repairgym.inference.pipelines.solve", slow)
    asyncio.run(cancel())
    assert not any(finished)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("agentless:reference", {}, "Give a model"),
        ("agentless:s-star:python:json:dumps", {}, "Give a model"),
        ("agentless", {}, "put agentless: or s-star: before a model"),
        ("s-star:python:json:dumps", {"env": "repairgym/Patch-v0"}, "finds the files itself"),
        ("s-star:python:json:dumps", {"candidates": 0}, "`candidates` is 0"),
    ],
)
def test_bad_input_is_refused_before_any_work(toy_task, spec, settings, message):
    with pytest.raises(InputError, match=message):
        repairgym.rollout([toy_task], spec, **settings)


def test_paths_are_read_however_a_model_writes_them():
    files = dict.fromkeys(["a/x.py", "b/x.py", "a/y.py", "my file.py", "test", "Makefile"], Blob(b"text"))
    files["logo.png"] = Blob(b"\0")
    assert paths_in(
        "Not a/y.py.\n```\n1. /testbed/b/x.py\n./a/x.py\nMakefile\nmy file.py\nb/x.py\n```", files
    ) == [*("b/x.py", "a/x.py", "Makefile", "my file.py")]
    assert paths_in("I would test `y.py`, or x.py, or logo.png.", files) == ["a/y.py"]


@pytest.mark.thorough
def test_a_large_repository_is_cut_to_a_context_that_only_the_server_knows():
    class Large:
        language = "python"
        problem_statement = "frobnicate() loses the wombat. " + "It is bad. " * 3000
        files = {f"pkg/part_{n}/module_{n}.py": Blob(b"def other():\n    pass\n") for n in range(5000)}  # noqa: RUF012
        functions = [f"def function_{n}(x):\n    return x + {n}\n\n" for n in range(3000)]  # noqa: RUF012
        functions[1700] = "def frobnicate(wombat):\n    return a - b\n\n"
        files["pkg/zoo.py"] = Blob("".join(functions).encode())

        def changes(self, patch):
            return ()

    model = ScriptedModel(
        locate=lambda prompt: "pkg/zoo.py" if "\npkg/zoo.py\n" in prompt else "pkg/part_0/module_0.py",
        repair=lambda prompt: edit_to("a + b", "pkg/zoo.py") if "def frobnicate(wombat):" in prompt else "",
    )

    def script(request):
        is_too_long = sum(len(message["content"]) for message in request.messages) > 8000
        full = error(
            400, "This model's maximum context length is 2048 tokens.", code="context_length_exceeded"
        )
        return full if is_too_long else model.answer(request.messages)

    with ScriptedServer(script) as server, LLMClient("openai:m", EpisodeConfig(base_url=server.url)) as asker:
        assert (paths := locate(Large(), asker)) == ["pkg/zoo.py"]
        assert "+    return a + b" in Repairer(Large(), asker, paths).repair(0, debug_rounds=0)
    assert "likeliest of 5001 files" in model.prompts["locate"][0]
    assert "[... lines left out ...]" in model.prompts["repair"][0]


@pytest.mark.thorough
def test_a_cluster_searches_over_a_pipeline_with_a_verifier_that_asks_a_model(toy_task, ray_cluster):
    model = ScriptedModel(repair=[WRONG, RIGHT])
    settings = {
        "search": "best-of-n",
        "search_budget": 2,
        "verifier": "reproduction:openai:m",
        "candidates": 1,
    }
    with ScriptedServer(lambda request: model.answer(request.messages)) as server:
        [episode] = repairgym.rollout(
            [toy_task], "agentless:openai:m", base_url=server.url, executor="ray", **settings
        )
    assert (episode.outcome, len(model.prompts["repair"])) == ("resolved", 2)
    assert (episode.search.verifier_failures, episode.search.verifier_tokens) == ([], 330)
