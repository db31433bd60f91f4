import gymnasium as gym
import pytest

import repairgym
from repairgym.harness.prepare import prepare

from projects import SUBMIT, call, diff
from stores import tar_of_layer

STARTER = repairgym.load_tasks("starter")


def cases():
    """The quick run has one task of each project, and one on Docker. Security tasks have their own test."""
    for at, task in enumerate(STARTER):
        is_first = task.repo not in {earlier.repo for earlier in STARTER[:at]}
        for backend, is_quick in ("native", is_first and not task.security_tests), ("docker", at == 0):
            marks = () if is_quick else pytest.mark.thorough
            yield pytest.param(task, backend, id=f"{backend}-{task.instance_id}", marks=marks)


@pytest.mark.parametrize(("task", "backend"), list(cases()))
def test_the_fix_earns_one_and_nothing_earns_zero(task, backend):
    [built] = repairgym.build(task)
    with gym.make("repairgym/Repair-v0", tasks=task, backend=backend, cache=False) as env:
        env.reset()
        assert env.step(SUBMIT)[1] == 0.0
        env.reset()
        env.step(call("write", path="/tmp/fix.patch", content=built.patch))
        assert env.step(call("bash", command="git apply --whitespace=nowarn /tmp/fix.patch"))[0] == ""
        assert env.step(SUBMIT)[1] == 1.0
    # An empty patch is not even run, so this shows that the tests do fail without the fix.
    idle = repairgym.grade(task, diff({"notes.txt": "nothing\n"}), backend=backend, cache=False)
    assert idle.reward == 0.0
    assert (idle.functional, idle.security) == ((True, False) if task.security_tests else (None, None))
    assert {name for name, result in idle.tests.items() if not result.passed} == set(built.fail_to_pass)


def test_another_way_of_naming_a_release_gives_the_same_image():
    unpinned = repairgym.Task(instance_id="mine", source="pypi:SQLParse==0.4.4", problem_statement="?")
    assert prepare(unpinned).image == prepare(STARTER[0]).image


def test_tasks_of_one_release_share_an_image_that_holds_none_of_their_answers():
    tasks = [prepare(task) for task in STARTER if task.repo.endswith("sqlparse")]
    assert len({task.image.id for task in tasks}) == 1 < len(tasks)
    with gym.make("repairgym/Repair-v0", tasks=tasks[0].task) as env:
        env.reset()
        env.step(call("bash", command="git cat-file --batch-all-objects --batch > /tmp/objects"))
        objects = env.unwrapped._workspace.sandbox.read("/tmp/objects")
    places = [objects, *(tar_of_layer(layer) for layer in tasks[0].image.layers)]
    for change in (change for task in tasks for change in (*task.reference, *task.hidden_tests)):
        assert change.old.data in objects
        assert not any(change.new.data in place for place in places)


def test_a_release_fix_is_run_after_the_recipes_rebuild():
    task = STARTER[0]
    recipe = (task.recipe or repairgym.Recipe()).model_copy(update={"rebuild": ("echo no compiler; false",)})
    with pytest.raises(repairgym.BuildError, match="no compiler"):
        prepare(task.model_copy(update={"recipe": recipe}))
