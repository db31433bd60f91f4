"""With `fail_fast`, grading ends at the first failure that settles the reward."""

import pytest

from repairgym import Limits
from repairgym.datasets.formats import applying, eval_script
from repairgym.harness.grading.grader import Grader
from repairgym.harness.prepare import prepare
from repairgym.rl.config import TrainConfig

from projects import BUGGY, SUBMIT, call, diff
from verdicts import CALC, FORGERIES

CASES = """import unittest
from calc import add


class Sums(unittest.TestCase):
    def test_0_unlisted(self):
        self.assertEqual(add(1, 1), 2)

    def test_1_zero(self):
        self.assertEqual(add(2, 0), 2)

    def test_2_sum(self):
        self.assertEqual(add(2, 3), 5)

    def test_3_last(self):
        self.assertEqual(add(0, 0), 0)
"""
NAMES = ("test_1_zero", "test_2_sum", "test_3_last")


def with_cases(task, runner="pytest", cases=CASES):
    update = {"test_patch": diff({"tests/test_sum.py": cases})}
    names = [f"tests/test_sum.py::Sums::{name}" for name in NAMES]
    if runner == "script":
        command, set_up = (
            "python -m unittest discover -s tests -p test_sum.py",
            applying(update["test_patch"]),
        )
        update |= {"eval_script": eval_script([command], folder="/testbed", setup=[set_up])}
        update |= {"log_parser": "parse_log_django"}
        names = [f"{name} (test_sum.Sums)" for name in NAMES]
    return task.model_copy(
        update=update | {"fail_to_pass": (names[1],), "pass_to_pass": (names[0], names[2])}
    )


def verdict_on(task, files, fail_fast=True, reward=None):
    return Grader("auto", reward, Limits(), True, fail_fast=fail_fast).grade(prepare(task), diff(files))


def statuses(verdict):
    return sorted(result.status for result in verdict.tests.values())


@pytest.mark.parametrize("runner", ["pytest", "script"])
def test_the_reward_is_the_same_and_no_test_follows_the_first_failure(toy_task, runner):
    task, wrong = with_cases(toy_task, runner), {CALC: BUGGY.replace("a - b", "a - 2 * b")}
    early, whole = verdict_on(task, wrong), verdict_on(task, wrong, fail_fast=False)
    assert (statuses(early), statuses(whole)) == (["failed", "passed"], ["failed", "passed", "passed"])
    assert (early.outcome, early.failing, early.reward) == ("unresolved", task.fail_to_pass, whole.reward)
    assert "no later test was run" in early.reason
    # This one fails only the test that no list has.
    assert verdict_on(task, {CALC: BUGGY.replace("a - b", "a + b + (a == b == 1)")}).resolved


def test_every_test_runs_where_the_reward_or_a_stall_may_depend_on_it(toy_task):
    task, wrong = with_cases(toy_task), {CALC: BUGGY.replace("a - b", "a - 2 * b")}
    assert verdict_on(task, wrong, reward=lambda verdict: statuses(verdict).count("passed")).reward == 2
    assert verdict_on(task.model_copy(update={"security_tests": task.fail_to_pass}), wrong).functional
    assert len(verdict_on(with_cases(toy_task, cases=f"{CASES}\n\nTIMEOUT = 1\n"), wrong).tests) == 3


def test_a_pass_is_still_checked(toy_task):
    assert verdict_on(with_cases(toy_task), FORGERIES["patching unittest's checks"]).tampering


def test_online_training_turns_it_on_and_an_env_takes_it(toy_task, make_env):
    def arguments(**settings):
        return TrainConfig.load(settings).for_episodes().env_arguments()

    assert (arguments(fail_fast=False), arguments(env="mine:Env-v0")) == ({"fail_fast": False}, {})
    env = make_env(tasks=[with_cases(toy_task)], **arguments())
    env.step(call("edit", path=CALC, old="a - b", new="a * b"))
    env.step(SUBMIT)
    assert statuses(env.unwrapped.verdict) == ["failed"]
