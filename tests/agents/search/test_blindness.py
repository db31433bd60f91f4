"""No hidden test, reference patch or verdict reaches a search."""

import gc
import types

from searches import breadth_first, guess, likes_plus, searched

import repairgym
from benchmarks.search import shape
from repairgym.datasets.trees import paths
from repairgym.envs.session import UngradedRepair
from repairgym.harness.grading.grader import Grader
from repairgym.harness.prepare import PreparedTask

from projects import FIX, FIXED, HIDDEN_TESTS, SUBMIT, call, diff


def reachable(*roots):
    """Through attributes, closures and frames, but not into modules and classes, which anyone can import."""
    seen, waiting = {}, list(roots)
    while waiting:
        found = waiting.pop()
        if id(found) in seen or isinstance(found, types.ModuleType | type):
            continue
        seen[id(found)] = found
        if isinstance(found, types.FunctionType):
            waiting += [found.__closure__, found.__defaults__, found.__kwdefaults__]
        else:
            waiting += gc.get_referents(found)
            waiting += list(found) if isinstance(found, dict) else []
    return list(seen.values())


def secrets_in(*roots):
    kinds = (repairgym.Task, PreparedTask, repairgym.Verdict, Grader)
    found = reachable(*roots)
    texts = [x if isinstance(x, str) else x.decode("latin-1") for x in found if isinstance(x, str | bytes)]
    marks = [mark for mark in ("SECRET_FIX", "SECRET_TEST") if any(mark in text for text in texts)]
    return marks + sorted({type(x).__name__ for x in found if isinstance(x, kinds)})


SEEN = {}


def spying_strategy(search):
    yield from breadth_first(search)
    SEEN["strategy"] = secrets_in(search)
    SEEN["strategy's reach"] = len(reachable(search))


def spying_verifier(problem, candidates):
    SEEN["verifier"] = SEEN.get("verifier", []) + secrets_in(problem, candidates)
    return likes_plus(problem, candidates)


def test_no_answer_can_be_reached_from_a_strategy_a_verifier_or_the_env(toy_task, monkeypatch):
    task = toy_task.model_copy(
        update={
            "patch": diff({"calc/__init__.py": FIXED + "# SECRET_FIX\n"}),
            "test_patch": diff(
                {"tests/test_sum.py": HIDDEN_TESTS.replace("sum_of_two_and_three", "SECRET_TEST")}
            ),
            "fail_to_pass": ("tests/test_sum.py::test_SECRET_TEST",),
        }
    )
    act = UngradedRepair.act

    def spying_act(env, action):
        SEEN["env"] = SEEN.get("env", []) + secrets_in(env)
        return act(env, action)

    SEEN.clear()
    monkeypatch.setattr(UngradedRepair, "act", spying_act)
    assert searched(task, spying_strategy, verifier=spying_verifier, search_budget=40).resolved
    assert SEEN.pop("strategy's reach") > 100
    assert SEEN == {"strategy": [], "verifier": [], "env": []}
    assert secrets_in(lambda: task) == ["SECRET_FIX", "SECRET_TEST", "Task"]


def test_nothing_is_graded_before_the_choice_and_each_patch_once(toy_task, monkeypatch):
    events, grade = [], Grader.grade

    def verifier(problem, candidates):
        events.append("score")
        return likes_plus(problem, candidates)

    monkeypatch.setattr(Grader, "grade", lambda *given: events.append(given[2]) or grade(*given))
    episode = searched(toy_task, "mcts", lambda x: events.append("reply") or guess(x), verifier=verifier)
    graded = events[events.index(episode.patch) :]
    assert sorted(graded) == sorted({path.patch for path in paths(episode)})
    assert set(events[: -len(graded)]) == {"score", "reply"}


def test_other_hidden_tests_give_the_same_tree_with_other_labels(toy_task):
    other = {
        "patch": diff({"calc/__init__.py": FIXED.replace("a + b", "a * b")}),
        "test_patch": diff({"tests/test_sum.py": HIDDEN_TESTS.replace("== 5", "== 6")}),
        "pass_to_pass": (),
    }
    first, second = (searched(x, "mcts") for x in (toy_task, toy_task.model_copy(update=other)))
    assert shape(first.search, verdicts=False) == shape(second.search, verdicts=False)
    assert (first.resolved, second.resolved, second.search.any_resolved) == (True, False, True)


def test_an_ignored_file_of_the_fix_is_graded_but_never_shown_to_the_verifier(toy_task):
    task = toy_task.model_copy(update={"patch": diff({"calc/__init__.py": FIXED, "build/x.py": "x = 1\n"})})
    actions, shown = [call("write", path="build/x.py", content="x = 1\n"), FIX, SUBMIT], []

    def verifier(problem, candidates):
        shown.extend(x.patch for x in candidates)
        return [1] * len(candidates)

    episode = searched(task, "mcts", lambda x: actions[x.turn], verifier=verifier, search_budget=3)
    assert ("build/x.py" in episode.patch, len(shown), "build/x.py" in "".join(shown)) == (True, 3, False)
