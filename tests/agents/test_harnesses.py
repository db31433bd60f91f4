"""Outside harnesses in real sandboxes: what they can reach, their limits, and what becomes of their runs."""

import asyncio
import json
import os
import socket
import threading

import pytest
from agents.scripted_agents import Compacting, fixing
from agents.scripted_server import ScriptedServer, chat
from agents.test_chat import tokenizer_of
from agents.tiny_model import save_tiny_model, tiny_tokenizer
from rl.vllm_stand_in import StandIn

import repairgym
from repairgym import InputError, PolicyError, Reply, SetupError
from repairgym.agents.chat import Transcriber
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import ContextFull
from repairgym.datasets.rows import read_rows
from repairgym.harness.prepare import prepare
from repairgym.viewer.entries import from_trajectory

from leftovers import processes_with
from projects import cli

CLIENT = """
import json, os, urllib.error, urllib.request

def ask(*messages, key=os.environ["OPENAI_API_KEY"]):
    given = [x if isinstance(x, dict) else {"role": "user", "content": x} for x in messages]
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"messages": given}).encode(),
        {"Authorization": "Bearer " + key},
    )
    return given + [json.load(urllib.request.urlopen(request))["choices"][0]["message"]]

prompt = open(os.environ["REPAIRGYM_PROMPT_FILE"]).read()
"""
FIX = "sed -i 's/a - b/a + b/' calc/__init__.py"
OBEYS = "history = ask(prompt)\nwhile True:\n    os.system(history[-1]['content'])\n    history = ask(*history, 'ok')"
BRANCHES = "a = ask('Fix it.'); ask(*a, 'one'); b = ask(*a, 'one'); ask(*ask(*b, 'two'), 'three'); ask(*b, 'Review.')"


def harness(script, **fields):
    return {"command": f"exec python - <<'END'\n{CLIENT}\n{script}\nEND", **fields}


def play(task, policy, script, backend="native", **settings):
    return repairgym.rollout(task, policy, harness=harness(script), backend=backend, **settings)


def exchanges_in(episode):
    """For each run of sampled ids, all the ids before it and the run."""
    return sorted((x.ids[:a], x.ids[a:b]) for x in episode.tokens for a, b in x.sampled_spans())


@pytest.fixture(scope="module")
def task():
    return prepare(repairgym.load_tasks("starter").by_id("sqlparse-0.4.4-deepcopy"), "native").task


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(
            name, backend, marks=[] if (name, backend) == ("codex", "native") else pytest.mark.thorough
        )
        for name in ("codex", "mini-swe-agent", "openhands")
        for backend in ("native", "docker")
    ],
)
def test_a_real_harness_resolves_a_starter_task(task, name, backend):
    with ScriptedServer(fixing(task.patch)) as server:
        [episode] = repairgym.rollout(task, "openai:m", base_url=server.url, harness=name, backend=backend)
    assert (episode.outcome, episode.stop_reason, episode.harness_output) == ("resolved", "submit", "")
    assert (episode.patch, len(episode.turns), episode.further_conversations) == (task.patch, 2, [])
    assert "deepcopy" in episode.messages[1]["content"]


@pytest.mark.parametrize(
    ("name", "lines", "room"),
    [
        ("codex", 3000, None),
        pytest.param("openhands", 900, None, marks=pytest.mark.thorough),
        pytest.param("openhands", 3000, None, marks=pytest.mark.thorough),
        pytest.param("openhands", 900, 20, marks=pytest.mark.thorough),
    ],
)
def test_a_real_harness_compacts_a_full_context_and_goes_on(task, name, lines, room, tmp_path):
    """A token is a byte here, so a harness's own count of an output is far too low."""
    (tokenizer := tokenizer_of("qwen3")).save_pretrained(tmp_path)

    def run(max_context):
        model, settings = Compacting(tokenizer, task.patch, lines), {"tokenizer": str(tmp_path)}
        with ScriptedServer(model) as server:
            settings |= {"base_url": server.url, "harness": name, "max_context": max_context}
            [episode] = repairgym.rollout(task, "vllm:scripted", backend="native", **settings)
        return episode, model.exchanges

    episode, exchanges = run(70_000)
    if room:  # The fifth prompt fits, but only the start of its reply does.
        episode, exchanges = run(len(exchanges[4][0]) + room)
    assert (episode.outcome, episode.stop_reason, episode.truncated) == ("resolved", "submit", False)
    assert exchanges_in(episode) == sorted(exchanges)
    before, summing_up, after = episode.conversations()
    assert [len(x.tokens) for x in (before, summing_up, after)] == [1, 1, 1]
    assert [x.cut_off for x in before.turns] == [False] * (len(exchanges) - 4) + [bool(room)]
    assert summing_up.messages[-1]["content"] == Compacting.SUMMARY
    turns = [x for each in episode.conversations() for x in each.turns if x.sampled_tokens]
    assert [(x.prompt_tokens, x.sampled_tokens) for x in turns] == [(len(x), len(y)) for x, y in exchanges]
    assert episode.sampled_tokens == sum(len(ids) for _, ids in exchanges)


def test_under_vllm_the_recorded_ids_are_the_sampled_ones(toy_task, tmp_path):
    answers = []

    class Recording(StandIn):
        def _completions(self, body):
            answers.append((answer := super()._completions(body)).body["choices"][0])
            return answer

    model = save_tiny_model(tmp_path / "model")
    with Recording(model) as server:
        [episode] = play(toy_task, f"vllm:{model}", BRANCHES, base_url=server.url, max_new_tokens=12)
    del answers[1]  # It was asked for again.
    assert exchanges_in(episode) == sorted((x["prompt_token_ids"], x["token_ids"]) for x in answers)
    assert [len(x.tokens) for x in episode.conversations()] == [1, 1]
    assert sorted(x for sequence in episode.tokens for x in sequence.logprobs if x) == sorted(
        x for answer in answers for x in answer["logprobs"]["token_logprobs"]
    )
    assert episode.sampled_tokens == sum(len(x["token_ids"]) for x in answers)
    # The text that the harness sends back would give other ids.
    tokenizer, replies = tiny_tokenizer(), [x["token_ids"] for x in answers]
    assert [tokenizer.encode(tokenizer.decode(x), add_special_tokens=False) for x in replies] != replies


def test_a_harness_reaches_its_own_gateway_and_nothing_else(toy_task, backend, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-users-own")
    keys, both_asked = [], threading.Barrier(2)

    def policy(episode):
        if not episode.turn:
            keys.append(own := episode.messages[-1]["content"])
            both_asked.wait(60)
            return next(key for key in keys if key != own)
        return "Noted."

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        script = f"""
import http.client, socket, subprocess
history, seen = ask(os.environ["OPENAI_API_KEY"]), []
try:
    ask("Hello.", key=history[-1]["content"])
except urllib.error.HTTPError as error:
    seen.append(error.code)
seen.append(socket.socket().connect_ex(("127.0.0.1", {port})) != 0)
for method, target in [("GET", "http://127.0.0.1:{port}/"), ("CONNECT", "127.0.0.1:{port}")]:
    relay = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"][7:])
    relay.request(method, target, headers={{"x-api-key": os.environ["OPENAI_API_KEY"]}})
    seen.append(relay.getresponse().status)
seen.append("users-own" in subprocess.getoutput("env; cat /.repairgym/run/*.md"))
ask(*history, json.dumps(seen))
"""
        run = play(toy_task, policy, script, backend, samples=2, workers=2)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [json.loads(x.messages[2]["content"]) for x in run] == [[401, True, 404, 404, False]] * 2


@pytest.mark.parametrize(
    ("script", "settings", "reason", "turns"),
    [
        (OBEYS, {"max_steps": 3}, "max_steps", 3),
        (OBEYS, {"max_episode_tokens": 10}, "max_episode_tokens", 2),
        (f"os.system({FIX!r} + '; sleep 1000')", {"episode_timeout": 3}, "episode_timeout", 0),
    ],
)
def test_a_limit_ends_the_harness_and_its_workspace_is_graded(toy_task, script, settings, reason, turns):
    [episode] = play(toy_task, lambda _: Reply(FIX, sampled_tokens=5), script, **settings)
    assert (episode.stop_reason, len(episode.turns), episode.truncated) == (reason, turns, True)
    assert episode.resolved


def test_its_crash_is_a_verdict_and_a_failing_policy_an_error(toy_task):
    [episode] = play(
        toy_task, lambda _: FIX, "os.system(ask(prompt)[-1]['content']); raise SystemExit('Oh no')"
    )
    assert (episode.outcome, episode.stop_reason, episode.truncated) == ("resolved", "harness_failed", False)
    assert episode.harness_output == "The harness exited with 1:\nOh no"

    def failing(_):
        raise PolicyError("The server is down.")

    [episode] = play(toy_task, failing, OBEYS, retries=1)
    assert (episode.outcome, episode.attempts, episode.error) == (
        "error",
        2,
        "PolicyError: The server is down.",
    )


@pytest.mark.parametrize("error", [asyncio.CancelledError, ContextFull])
def test_a_model_that_had_no_chance_gets_no_verdict(toy_task, error):
    async def policy(_):
        raise error

    [episode] = play(toy_task, policy, "ask('a', {'role': 'assistant', 'content': 'b'}, 'c')", retries=0)
    assert episode.outcome == "error"


def test_cancelling_a_rollout_ends_its_harness(toy_task):
    async def main():
        asked = asyncio.Event()

        async def policy(_):
            asked.set()
            await asyncio.Future()

        given = harness(f"os.system('sleep {marker} &'); ask(prompt)")
        playing = asyncio.create_task(repairgym.arollout(toy_task, policy, harness=given, backend="native"))
        await asked.wait()
        assert processes_with(f"sleep\0{marker}")
        playing.cancel()
        await asyncio.wait([playing])

    marker = f"778.{os.getpid()}"
    asyncio.run(main())
    assert processes_with(f"sleep\0{marker}") == []


def test_a_harness_cannot_edit_the_tests_into_passing(toy_task):
    cheat = "mkdir -p tests; echo 'def test_sum_of_two_and_three(): pass' > tests/test_sum.py; echo >> calc/__init__.py"
    [episode] = repairgym.rollout(toy_task, repr, harness={"command": cheat}, backend="native")
    assert (episode.outcome, episode.stop_reason) == ("unresolved", "submit")


def test_a_run_with_branches_is_viewed_exported_and_trained_on(toy_task, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    script = f"{BRANCHES}\nos.system({FIX!r})"
    [episode] = play(toy_task, f"hf:{model}", script, max_new_tokens=6, out=tmp_path / "run")
    assert [len(x.turns) for x in episode.conversations()] == [4, 3]
    assert episode.sampled_tokens == sum(sum(x.loss_mask) for x in episode.tokens)
    row, detail = from_trajectory(episode)
    assert (row.turns, row.tokens) == (5, episode.sampled_tokens)
    assert "Conversation 2" in json.dumps(detail["turns"][3]["observations"])
    for form, rows in {"messages": 2, "tokens": 2, "atif": 2, "predictions": 1}.items():
        repairgym.export(tmp_path / "run", format=form, out=tmp_path / f"{form}.jsonl")
        assert len(list(read_rows(tmp_path / f"{form}.jsonl"))) == rows
    for source in ("run", "messages.jsonl", "tokens.jsonl"):
        trained = repairgym.train(
            tmp_path / source, method="sft", model=model, out=tmp_path / f"sft-{source}", steps=1
        )
        assert trained.metrics[0].updated
    with pytest.raises(InputError, match="A harness played this run"):
        repairgym.replay(tmp_path / "run")


def test_a_reply_that_came_with_the_prompt_is_not_learnt_again(toy_task):
    [episode] = play(toy_task, lambda x: f"reply {x.turn}", BRANCHES)
    tokenizer, (_, fork) = tiny_tokenizer(), episode.conversations()
    [sequence] = Transcriber(tokenizer, EpisodeConfig()).encode(fork.messages)
    assert [tokenizer.decode(sequence.ids[x:y]) for x, y in sequence.sampled_spans()] == ["reply 2<|end|>"]


def test_grpo_counts_an_episode_with_branches_once(toy_task, tmp_path):
    script = f"{BRANCHES}\nif sum(b[-1]['content'].encode()) % 2:\n    os.system({FIX!r})"
    settings = {"tasks_per_step": 1, "group_size": 6, "max_new_tokens": 6, "mask_truncated": False}
    model, given = save_tiny_model(tmp_path / "model"), {"harness": harness(script), "backend": "native"}
    [row] = repairgym.train(toy_task, model=model, out=tmp_path / "out", steps=1, **settings, **given).metrics
    episodes = repairgym.load_run(tmp_path / "out/rollouts/step-000001")
    assert (row.updated, len(episodes) % 6, {len(x.tokens) for x in episodes}) == (True, 0, {2})
    assert row.logprob_gap < 1e-3


@pytest.mark.thorough
def test_grpo_trains_smollm2_on_the_ids_that_it_sampled_for_a_real_harness(task, tmp_path, monkeypatch):
    sampled, act, rewards = [], HFPolicy.act, iter([1.0, 0.0])

    async def recording(self, episode):
        reply = await act(self, episode)
        sampled.append((list(reply.prompt_ids), list(reply.token_ids)))
        return reply

    monkeypatch.setattr(HFPolicy, "act", recording)
    small = {"group_size": 2, "max_steps": 2, "max_new_tokens": 8, "mask_truncated": False, "lora_rank": 2}
    given = {"harness": "mini-swe-agent", "backend": "native", "reward": lambda _: next(rewards)}
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    [row] = repairgym.train(task, model=model, out=tmp_path, steps=1, **small, **given).metrics
    episodes = repairgym.load_run(tmp_path / "rollouts/step-000001")
    assert sorted(x for episode in episodes for x in exchanges_in(episode)) == sorted(sampled)
    assert (row.updated, len(sampled), row.trained_tokens) == (True, 4, sum(len(x) for _, x in sampled))
    assert row.logprob_gap < 1e-3


def test_the_command_takes_a_file_and_resumes_only_with_the_same_harness(toy_task, tmp_path):
    (file := tmp_path / "mine.toml").write_text(
        f"command = '''{FIX}'''\nenv = {{ MY_TOKEN = 'hunter2-hunter2' }}\n"
    )
    (tasks := tmp_path / "tasks.jsonl").write_text(toy_task.model_dump_json())
    arguments = (
        "rollout",
        tasks,
        "--policy",
        "python:builtins:repr",
        "--harness",
        file,
        "--out",
        tmp_path / "run",
    )
    cli(*arguments)
    assert repairgym.load_run(tmp_path / "run")[0].resolved
    assert "hunter2" not in "".join(x.read_text() for x in (tmp_path / "run").iterdir())
    file.write_text("command = 'true'\n")
    with pytest.raises(InputError, match="`harness` was"):
        repairgym.rollout(tasks, "python:builtins:repr", harness=file, out=tmp_path / "run")


def test_a_harness_plays_on_ray(toy_task, ray_cluster):
    with ScriptedServer(lambda _: chat(FIX)) as server:
        settings = {"base_url": server.url, "executor": "ray", "max_steps": 1, "samples": 2}
        run = play(toy_task, "openai:m", OBEYS, **settings)
    assert [(x.outcome, x.stop_reason) for x in run] == [("resolved", "max_steps")] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("comand = 'x'", "`command`: Field required; `comand`"),
        ("command = ' '", "should not be empty"),
        ("command = 'x'\npackages = ['--index-url x']", "should be a requirement"),
        ("command = 'x'\nenv = {'A B' = 'x'}", "should be a variable's name"),
    ],
)
def test_a_faulty_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=f"mine.toml: .*{message}"):
        EpisodeConfig.load(harness=tmp_path / "mine.toml")


def test_what_cannot_work_is_refused_before_any_episode(toy_task):
    for policy, settings, message in [
        (repr, {"harness": "kodex"}, "Give codex, mini-swe-agent, openhands or a TOML file"),
        (repr, {"harness": "codex", "toolset": "bash"}, "`toolset` is for repairgym's own agent"),
        (repr, {"harness": "codex", "search": "beam"}, "`search` is for repairgym's own agent"),
        ("reference", {"harness": "codex"}, "cannot serve a `harness`"),
    ]:
        with pytest.raises(InputError, match=message):
            repairgym.rollout(toy_task, policy, **settings)
    assert EpisodeConfig.load({"harness": "codex"}, harness=False).harness is None
    with pytest.raises(SetupError, match="Correct the harness's `packages`"):
        repairgym.rollout(toy_task, repr, harness={"command": "true", "packages": ["six==0.0.0.1"]})
