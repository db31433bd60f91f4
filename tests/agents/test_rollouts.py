import asyncio
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import pytest

from repairgym.actions import format_call
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Policy, Reply
from repairgym.datasets.runs import load_run
from repairgym.datasets.tasks import load_tasks
from repairgym.errors import InputError, PolicyError, SetupError
from repairgym.rollouts import NodePlayer, arollout, rollout
from repairgym.runs.driver import run_jobs

from projects import FIX, SUBMIT

TOUCH = format_call("bash", {"command": "echo 'x = 1' > added.py"})


def submit(episode):
    return SUBMIT


class Scripted(Policy):
    """Submits at once, after doing what `before` says for that sample."""

    def __init__(self, before=lambda sample: None):
        self.before, self.played = before, []

    def act(self, episode):
        self.played.append(episode.sample)
        self.before(episode.sample)
        return SUBMIT


@pytest.fixture
def open_envs():
    """The envs of `test/Watched-v0` that have been made and not closed."""
    opened = set()

    class Watched(gym.Wrapper):
        def close(self):
            super().close()
            opened.discard(self)

    def make(**settings):
        opened.add(env := Watched(gym.make("repairgym/Repair-v0", **settings)))
        return env

    gym.register("test/Watched-v0", make, disable_env_checker=True)
    yield opened
    del gym.registry["test/Watched-v0"]


def test_a_function_is_a_policy(toy_task):
    seen = []

    def act(episode):
        seen.append(repr(episode))
        return [TOUCH, SUBMIT][episode.turn]

    (trajectory,) = rollout(toy_task, act)
    assert [message["role"] for message in trajectory.messages] == [
        "system",
        "user",
        *["assistant", "user"] * 2,
    ]
    assert (trajectory.outcome, trajectory.stop_reason, trajectory.truncated) == (
        "unresolved",
        "submit",
        False,
    )
    assert "added.py" in trajectory.patch
    assert trajectory.policy.endswith(".act")
    assert not trajectory.is_reference
    assert set(trajectory.timings) == {"reset", "policy", "env", "grading"}
    assert not any(test.split("::")[-1] in text for test in toy_task.fail_to_pass for text in seen)


def test_async_episodes_run_side_by_side_even_inside_a_running_loop(toy_task):
    async def main():
        barrier = asyncio.Barrier(3)

        async def act(episode):
            await asyncio.wait_for(barrier.wait(), 120)
            return SUBMIT

        return await arollout(toy_task, act, samples=3, workers=3), rollout(toy_task, submit)

    side_by_side, blocking = asyncio.run(main())
    assert [(each.sample, each.outcome) for each in side_by_side] == [(n, "empty_patch") for n in range(3)]
    assert blocking[0].outcome == "empty_patch"


def test_the_threads_of_a_node_share_one_event_loop(toy_task):
    barrier = asyncio.Barrier(2)

    async def act(episode):
        await asyncio.wait_for(barrier.wait(), 120)
        return SUBMIT

    player = NodePlayer(load_tasks(toy_task), act, EpisodeConfig())
    ended = run_jobs(player, [(toy_task.instance_id, sample) for sample in (0, 1)], workers=2)
    assert [played.trajectory.outcome for _, played in ended] == ["empty_patch"] * 2


def fill_context(episode):
    if episode.turn:
        raise ContextFull
    return TOUCH


@pytest.mark.parametrize(
    ("policy", "stop_reason", "truncated"),
    [
        (lambda episode: TOUCH, "max_steps", True),
        (fill_context, "context_full", True),
        (lambda episode: "Hmm." if episode.turn else TOUCH, "idle", False),
    ],
)
def test_an_episode_that_is_ended_for_the_policy_is_still_graded(toy_task, policy, stop_reason, truncated):
    (trajectory,) = rollout(toy_task, policy, max_steps=4, max_idle_replies=2)
    assert (trajectory.stop_reason, trajectory.truncated) == (stop_reason, truncated)
    assert (trajectory.outcome, "added.py" in trajectory.patch) == ("unresolved", True)


def test_failures_are_retried_or_recorded_and_never_rewarded(toy_task, open_envs, tmp_path):
    failures = {0: [PolicyError("busy")], 1: [PolicyError("down")] * 2, 2: [KeyError("bug")], 3: []}

    def fail(sample):
        if failures[sample]:
            raise failures[sample].pop()

    policy = Scripted(fail)
    settings = {"samples": 4, "retries": 1, "env": "test/Watched-v0", "out": tmp_path}
    run = rollout(toy_task, policy, **settings)
    assert [(each.reward, each.attempts) for each in run] == [(0, 2), (None, 2), (None, 1), (0, 1)]
    assert run[1].error == "PolicyError: down"
    assert "test_rollouts.py, line" in run[2].error
    assert not open_envs

    replayed = []
    run = rollout(toy_task, policy, **settings, on_result=replayed.append)
    assert sorted(each.sample for each in replayed) == [1, 2]
    assert [each.outcome for each in run] == ["empty_patch"] * 4


def test_exceptions_that_asyncio_treats_specially_are_errors_too(toy_task, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "open-sesame")
    failures = [StopIteration(), asyncio.CancelledError(), ValueError("open-sesame is wrong")]

    def fail(sample):
        if sample < len(failures):
            raise failures[sample]

    playing = arollout(toy_task, Scripted(fail), samples=4, workers=1)
    run = asyncio.run(asyncio.wait_for(playing, 300))
    assert [each.outcome for each in run] == ["error"] * 3 + ["empty_patch"]
    causes = ("StopIteration", "CancelledError", "[hidden] is wrong")
    for episode, cause in zip(run, causes, strict=False):
        assert cause in episode.error
        assert "test_rollouts.py, line" in episode.error


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_an_interrupt_closes_the_envs_and_the_run_resumes(toy_task, open_envs, interruptible, tmp_path):
    interrupted = threading.Event()

    async def act(episode):
        if episode.sample == 2 and not interrupted.is_set():
            interrupted.set()
            # To this thread, not the main one: the kernel may pick any.
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            await asyncio.Event().wait()
        return SUBMIT

    settings = {"samples": 4, "env": "test/Watched-v0", "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        rollout(toy_task, act, workers=1, **settings)
    assert not open_envs
    assert [each.sample for each in load_run(tmp_path)] == [0, 1]
    assert [each.sample for each in rollout(toy_task, act, workers=2, **settings)] == [0, 1, 2, 3]
    assert len((tmp_path / "episodes.jsonl").read_text().splitlines()) == 4


def test_a_failing_callback_is_raised_as_it_is(toy_task, open_envs):
    with pytest.raises(ZeroDivisionError):
        rollout(toy_task, submit, samples=4, env="test/Watched-v0", on_result=lambda _: 1 / 0)
    assert not open_envs


def test_a_rollout_loads_no_torch(toy_task, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(toy_task.model_dump_json())
    script = (
        "import sys, repairgym; repairgym.train; "
        f"[episode] = repairgym.rollout('tasks.jsonl', lambda _: {SUBMIT!r}); "
        "print(episode.outcome, 'torch' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert said == "empty_patch False\n"


def test_a_folder_refuses_another_policy_task_or_setting(toy_task, tmp_path):
    rollout(toy_task, submit, out=tmp_path)
    with pytest.raises(InputError, match="`policy` was"):
        rollout(toy_task, "reference", out=tmp_path)
    with pytest.raises(InputError, match="`max_steps` was None and is now 3"):
        rollout(toy_task, submit, out=tmp_path, max_steps=3)
    with pytest.raises(InputError, match="the tasks differ"):
        rollout(toy_task.model_copy(update={"problem_statement": "Another."}), submit, out=tmp_path)


def test_a_folder_takes_more_samples_but_not_fewer(toy_task, tmp_path):
    policy = Scripted()
    rollout(toy_task, policy, samples=2, workers=1, out=tmp_path)
    run = rollout(toy_task, policy, samples=3, out=tmp_path)
    assert policy.played == [each.sample for each in run] == [0, 1, 2]
    with pytest.raises(InputError, match="`samples` was 3 and is now 2"):
        rollout(toy_task, policy, samples=2, out=tmp_path)


def test_what_every_episode_would_meet_stops_the_run_but_not_those_under_way(toy_task, tmp_path, monkeypatch):
    refused = asyncio.Event()
    # The failure is logged as it reaches the rollout, after its env has closed.
    monkeypatch.setattr("repairgym.rollouts.logger.debug", lambda *_, **__: refused.set())

    async def act(episode):
        if episode.sample == 1:
            raise SetupError("The key is wrong.")
        await refused.wait()
        return SUBMIT

    with pytest.raises(SetupError, match="key is wrong"):
        rollout(toy_task, act, samples=50, workers=2, out=tmp_path)
    assert [(each.sample, each.outcome) for each in load_run(tmp_path)] == [(0, "empty_patch")]


def test_progress_counts_earlier_runs_errors_and_tokens(toy_task, tmp_path):
    broken = {2}

    def act(episode):
        if episode.sample in broken:
            raise KeyError
        return Reply(f"{FIX}\n{SUBMIT}" if episode.sample else SUBMIT, sampled_tokens=7)

    def counts():
        seen = []
        rollout(toy_task, act, samples=3, out=tmp_path, on_progress=seen.append)
        assert seen[0].tokens_per_second == 0 < seen[-1].tokens_per_second
        return [(each.total, each.done, each.resolved, each.errors) for each in (seen[0], seen[-1])]

    assert counts() == [(3, 0, 0, 0), (3, 3, 1, 1)]
    broken.clear()
    assert counts() == [(3, 2, 1, 0), (3, 3, 2, 0)]


def test_a_run_keeps_the_reference_fix_of_a_task_that_only_pointed_to_it(tmp_path):
    tasks = load_tasks("starter", ids=["sqlparse-0.4.4-deepcopy"])
    assert tasks[0].patch is None
    for run in (
        rollout(tasks, submit),
        rollout(tasks, submit, out=tmp_path),
        rollout(tasks, submit, out=tmp_path),
    ):
        assert "sqlparse/tokens.py" in run.tasks[0].patch


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("gold", {}, "Give reference, demonstration, hf:MODEL"),
        ("hf:", {}, "There is no policy"),
        ("python:json", {}, "is incomplete"),
        ("python:no_such_module:act", {}, "No module named"),
        ("python:json:act", {}, "has no attribute"),
        ("python:math:pi", {}, "is not a policy"),
        (Policy, {}, "defines `act`"),
        (submit, {"sample": 2}, "Did you mean `samples`"),
        (submit, {"env": "Repair"}, "Give repairgym/Repair-v0"),
        (submit, {"executor": "slurm"}, "Give local, ray or ray:ADDRESS"),
        (submit, {"toolset": "nope"}, "There is no toolset"),
        (submit, {"backend": "nope"}, "nope"),
        (submit, {"env": "repairgym/Patch-v0", "max_steps": 3}, "max_steps"),
    ],
)
def test_bad_input_is_refused_before_any_work(toy_task, tmp_path, policy, settings, message):
    with pytest.raises(InputError, match=message):
        rollout(toy_task, policy, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_missing_extra_names_the_install_command(toy_task, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r"pip install 'repairgym\[train\]'"):
        rollout(toy_task, "hf:any")
