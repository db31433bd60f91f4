import pytest
from agents.scripted_model import ScriptedModel, block, patch_for

from repairgym.agents.llm import LLMClient
from repairgym.harness.problem import problem_of
from repairgym.inference.verifiers.distinguishing import DistinguishingInputs
from repairgym.inference.verifiers.interface import Candidate, run_verifier

from projects import BUGGY, diff

RIGHT, ALSO_RIGHT, WRONG = patch_for("a + b"), patch_for("sum((a, b))"), patch_for("a | b")


@pytest.fixture
def ask(toy_task):
    def ask(model, *patches, times=1):
        verifier, problem = DistinguishingInputs(LLMClient(model)), problem_of(toy_task)
        return [run_verifier(verifier, problem, [Candidate(x) for x in patches]) for _ in range(times)][-1]

    return ask


def test_groups_meet_on_real_outputs_in_both_orders_and_only_once(ask):
    same, telling = (block(f"from calc import add\nprint(add({x}))") for x in ("0, 0", "3, 2"))
    model = ScriptedModel(telling=lambda prompt: telling if "prints the same" in prompt else same)
    assert ask(model, WRONG, RIGHT, WRONG, "junk", ALSO_RIGHT, times=2).scores == (0, 1, 0, 0, 1)
    assert {kind: len(x) for kind, x in model.prompts.items()} == {"input": 3, "telling": 2, "judge": 2}
    assert "a | b" in model.prompts["telling"][0]
    assert all("add(3, 2)" in x and "a | b" not in x for x in model.prompts["judge"])
    assert sorted(x.index("```\n5\n") < x.index("```\n3\n") for x in model.prompts["judge"]) == [False, True]


@pytest.mark.parametrize("verdict", ["Answer: A", "Answer: A? No. Answer: neither is better"])
def test_a_judge_that_favours_a_place_or_none_decides_nothing(ask, verdict):
    assert ask(ScriptedModel(judge=verdict), RIGHT, WRONG).scores == (0.5, 0.5)


def test_a_group_that_is_too_small_to_meet_does_not_tie_with_the_winner(ask, monkeypatch):
    monkeypatch.setattr("repairgym.inference.verifiers.distinguishing._MOST_GROUPS", 2)
    assert ask(ScriptedModel(), RIGHT, RIGHT, WRONG, WRONG, patch_for("a * b")).scores == (1, 1, 0, 0, 0)


def test_line_numbers_and_addresses_set_no_patch_apart(ask):
    raising = BUGGY.replace("return a - b", "__import__('warnings').warn('w'); raise ValueError(object())")
    patches = [diff({"calc/__init__.py": x}) for x in (raising, "\n\n" + raising.replace("; ", ";  "))]
    assert ask(ScriptedModel(), *patches).reasons[0] == "Every patch gives the same output."


@pytest.mark.parametrize(
    ("script", "patches", "reason"),
    [
        ({"input": "Sorry."}, (RIGHT, WRONG), "no usable input"),
        ({"input": block("import os\nprint(os.urandom(9))")}, (RIGHT, WRONG), "no usable input"),
        ({"judge": "The answer is a mystery."}, (RIGHT, WRONG), "no verdict"),
        ({}, (RIGHT, RIGHT), "no other patch"),
    ],
)
def test_with_nothing_to_go_on_it_abstains(ask, script, patches, reason):
    result = ask(ScriptedModel(**script), *patches)
    assert (result.scores, result.failed) == ((None, None), False)
    assert reason in result.reasons[0]
