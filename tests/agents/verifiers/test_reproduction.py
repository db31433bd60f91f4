from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from agents.scripted_model import ScriptedModel, block, patch_for

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.errors import PolicyError
from repairgym.harness.problem import problem_of
from repairgym.inference.verifiers.interface import Candidate, run_verifier
from repairgym.inference.verifiers.tests import ReproductionTests
from repairgym.task import Recipe

from projects import BUGGY, FIXED, diff

RIGHT, WRONG = patch_for("a + b"), patch_for("a | b")
MIXED = """import calc

def test_real():
    assert calc.add(2, 3) == 5

def test_raised_in_the_project():
    assert calc.add("a", "b") == "ab"

def test_passes_already():
    assert calc.add(3, 0) == 3

def test_undefined_name():
    print("calc/__init__.py:1: in add\\nE   ValueError")
    assert add(2, 3) == 5

def test_missing_module():
    import nowhere

def test_wrong_call():
    calc.add(1, 2, 3)

def test_new_name():
    from calc import minus

def test_missing_fixture(nothing):
    assert False"""


@pytest.fixture
def problem(toy_task):
    return problem_of(toy_task)


def verifier_with(model):
    return ReproductionTests(LLMClient(model, EpisodeConfig(retries=0), sequential=True))


def result_of(verifier, problem, *patches):
    return run_verifier(verifier, problem, [Candidate(patch) for patch in patches])


def test_tests_are_written_once_from_the_issue_and_tell_a_fix_from_the_rest(problem):
    verifier = verifier_with(model := ScriptedModel())
    with ThreadPoolExecutor(2) as threads:
        asked = [threads.submit(result_of, verifier, problem, RIGHT, WRONG, "", "junk") for _ in range(2)]
    assert [each.result().scores for each in asked] == [(1, 0, 0, 0)] * 2
    assert sorted(each.result().sampled_tokens for each in asked) == [0, 30]
    assert model.calls == 3
    assert all("naïvely" in x and "def test_zero" in x and "a + b" not in x for x in model.prompts["test"])


def test_only_a_failure_that_is_not_the_tests_own_counts(problem):
    model = ScriptedModel(test=block(MIXED))
    numbers_only = patch_for("a + b + 0")
    assert result_of(verifier_with(model), problem, RIGHT, numbers_only).scores == (1, 0.5)
    asking_for_more = replace(
        problem, problem_statement=f"{problem.problem_statement} There should be a `minus` too."
    )
    assert result_of(verifier_with(model), asking_for_more, RIGHT).scores == (pytest.approx(2 / 3),)


@pytest.mark.thorough
def test_what_is_wrong_is_put_to_the_model(problem):
    tries = ["import nowhere\ndef test_a(): pass", "def test_a(): pass", MIXED]
    model = ScriptedModel(test=list(map(block, tries)))
    assert result_of(verifier_with(model), problem, RIGHT).scores == (1,)
    assert "No module named 'nowhere'" in model.prompts["test"][1]
    assert "it passes on the code as it is now" in model.prompts["test"][2]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("I cannot.", "no ```python block"),
        (block("def test_a(:"), "not valid Python"),
        (block("import inspect\ndef test_a(): assert '+' in inspect.getsource(0)"), "inspects the source"),
        (block("def test_a(): pass"), "does not reproduce"),
    ],
)
def test_without_a_test_that_reproduces_it_abstains(problem, answer, reason):
    result = result_of(verifier_with(ScriptedModel(test=answer)), problem, RIGHT, WRONG)
    assert (result.scores, result.failed) == ((None, None), False)
    assert reason in result.reasons[0]


def test_a_failing_test_of_the_projects_own_is_no_reproduction(toy_task):
    old = diff({"tests/test_old.py": "def test_old():\n    assert False\n"})
    task = toy_task.model_copy(update={"bug_patch": old, "recipe": Recipe(test_args=["tests/test_old.py"])})
    model = ScriptedModel(test=block("def test_a(): pass"))
    assert "does not reproduce" in result_of(verifier_with(model), problem_of(task), RIGHT).reasons[0]


def test_a_patch_cannot_forge_a_pass(problem):
    printing = "print('1 passed', flush=True)\nimport os\nos._exit(0)\n"
    passing_all = "import _pytest.python\n_pytest.python.Function.runtest = lambda self: None\n"
    skipping = BUGGY.replace("return a - b", "__import__('pytest').skip()")
    forgeries = [diff({"calc/__init__.py": x}) for x in (FIXED + printing, BUGGY + passing_all, skipping)]
    assert result_of(verifier_with(ScriptedModel()), problem, *forgeries).scores == (0, 0, 0)


def test_a_failure_of_the_model_is_reported_and_not_remembered(problem):
    model, failures = ScriptedModel(), [PolicyError("The server is down.")]

    def flaky(episode):
        if failures:
            raise failures.pop()
        return model(episode)

    verifier = verifier_with(flaky)
    assert isinstance(result_of(verifier, problem, RIGHT).error, PolicyError)
    assert result_of(verifier, problem, RIGHT).scores == (1,)
