import asyncio
import threading
import types
from contextlib import nullcontext

import gymnasium as gym
import pytest

from repairgym.actions import format_call
from repairgym.agents import loop
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import Policy, Reply
from repairgym.agents.specs import load_policy
from repairgym.envs import base
from repairgym.errors import InputError, SandboxError
from repairgym.harness.grading.grader import Grader
from repairgym.sandbox.backends import get_backend

TOUCH = format_call("bash", {"command": "echo 'x = 1' > added.py"})


def play(task, source, **settings):
    config = EpisodeConfig(backend="native", **settings)
    return asyncio.run(loop.play_episode(task, 0, load_policy(source, [task], config), config))


@pytest.fixture
def clock(monkeypatch):
    """Stands still unless the test moves it, and while a patch is graded."""
    clock, grade = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now), Grader.grade

    def grade_slowly(*arguments):
        clock.now += 1000
        return grade(*arguments)

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(base, "time", clock)
    monkeypatch.setattr(Grader, "grade", grade_slowly)
    return clock


def test_the_hidden_tests_results_are_recorded(toy_task):
    failed, fixed = play(toy_task, lambda episode: TOUCH, max_steps=1), play(toy_task, "reference")
    for trajectory, status in ((failed, "failed"), (fixed, "passed")):
        assert {(test.name, test.status, test.is_target) for test in trajectory.tests} == {
            (name, status, True) for name in toy_task.fail_to_pass
        }
        assert sum(trajectory.test_counts.values()) == len(toy_task.fail_to_pass + toy_task.pass_to_pass)
        assert trajectory.repo == toy_task.project
    assert (bool(failed.reason), bool(failed.tests[0].message), fixed.reason) == (True, True, "")


def test_the_time_budget_leaves_out_waiting(toy_task, clock):
    def think(episode):
        clock.now += 110
        return Reply(TOUCH, waited_seconds=100)

    trajectory = play(toy_task, think, episode_timeout=25)
    assert (trajectory.stop_reason, trajectory.truncated) == ("episode_timeout", True)
    assert trajectory.timings == {"reset": 0, "policy": 330, "env": 0, "grading": 1000}
    assert trajectory.outcome == "unresolved"


@pytest.mark.parametrize("env", ["repairgym/Repair-v0", "repairgym/Patch-v0"])
def test_grading_is_timed_apart_from_the_tools(toy_task, clock, env):
    trajectory = play(toy_task, "reference", env=env)
    assert trajectory.timings == {"reset": 0, "policy": 0, "env": 0, "grading": 1000}
    assert trajectory.turns[-1].env_seconds == 0


@pytest.mark.parametrize("fails", [False, True])
def test_the_sandbox_starts_while_the_policy_thinks(toy_task, clock, fails):
    asked = threading.Event()

    class Slow:
        def start(self, *arguments, **options):
            assert asked.wait(60)
            if fails:
                raise SandboxError("It did not start.")
            clock.now = 50
            return get_backend("native").start(*arguments, **options)

    class Quick(Policy):
        async def act(self, episode):
            asyncio.get_running_loop().call_soon(asked.set)
            return "No call."

    config = EpisodeConfig(backend=Slow(), max_steps=2, episode_timeout=10)
    with pytest.raises(SandboxError, match="did not start") if fails else nullcontext():
        trajectory = asyncio.run(loop.play_episode(toy_task, 0, Quick(), config))
        assert (trajectory.stop_reason, trajectory.timings["env"]) == ("max_steps", 0)


def test_a_wrapper_changes_what_the_policy_sees(toy_task, monkeypatch):
    def make(**settings):
        return gym.wrappers.TransformObservation(gym.make("repairgym/Repair-v0", **settings), str.upper, None)

    monkeypatch.setitem(gym.registry, "test/Loud-v0", gym.envs.registration.EnvSpec("test/Loud-v0", make))
    echo = format_call("bash", {"command": "echo quiet"})
    trajectory = play(toy_task, lambda episode: echo, env="test/Loud-v0", max_steps=1)
    assert trajectory.messages[-1]["content"] == "QUIET\n"


def test_an_env_of_another_kind_is_refused():
    with pytest.raises(InputError, match="not a repair env"):
        loop.unwrap(gym.Env())
