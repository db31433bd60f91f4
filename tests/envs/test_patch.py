import gymnasium as gym
import pytest

from projects import BUGGY


def answer(search, replace):
    edit = f"### calc/__init__.py\n<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE"
    return f"<think>Hm.</think>\n<solution>\n```python\n{edit}\n```\n</solution>"


@pytest.fixture
def env(toy_task):
    with gym.make("repairgym/Patch-v0", tasks=toy_task) as env:
        yield env


def test_the_issue_and_its_files_go_in_and_the_fix_earns_one(env, toy_task):
    observation, _ = env.reset()
    assert (
        observation
        == f"<issue>\n{toy_task.problem_statement}\n</issue>\n\n### calc/__init__.py\n<file>\n{BUGGY}</file>"
    )
    _, reward, terminated, truncated, info = env.step(answer("    return a - b", "    return a + b"))
    assert (reward, terminated, truncated, info["patch"]) == (1.0, True, False, toy_task.patch)


def test_a_wrong_edit_earns_only_its_similarity(env):
    env.reset()
    _, reward, _, _, info = env.step(answer("    return a - b", "    return a * b"))
    assert (info["outcome"], reward) == ("unresolved", pytest.approx(0.1 * info["similarity"]))


@pytest.mark.parametrize(
    "action",
    ["Sorry.", answer("not there", "x"), answer("    return a - b", "    return a - b"), "\udc80", None],
)
def test_a_malformed_answer_scores_minus_one(env, action):
    env.reset()
    observation, reward, terminated, _, info = env.step(action)
    assert (reward, terminated, info["outcome"]) == (-1.0, True, "patch_failed")
    assert observation in env.observation_space
