"""What the env is given for a reply, where the text alone does not say what was thought."""

import asyncio

import pytest

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import play_episode
from repairgym.agents.policy import Reply
from repairgym.agents.replay import play_again
from repairgym.agents.specs import load_policy

FIX = (
    "<solution>\n```python\n### calc/__init__.py\n<<<<<<< SEARCH\n    return a - b\n=======\n"
    "    return a + b\n>>>>>>> REPLACE\n```\n</solution>"
)
TOUCH = {"function": {"name": "bash", "arguments": {"command": "echo x=1 >a.py"}}}
FENCED = "```sh\necho x=1 >a.py\n```\n"


def play(task, reply, **settings):
    config = EpisodeConfig(backend="native", **settings)
    trajectory = asyncio.run(play_episode(task, 0, load_policy(lambda _: reply, [], config), config))
    return trajectory, config


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (Reply(f"Not <solution> yet.</think>{FIX}"), "resolved"),
        (Reply(FIX, reasoning="Not </think> or <solution> yet."), "resolved"),
        (Reply(f"<think>Again.</think>{FIX}", reasoning="First."), "resolved"),
        (Reply(FIX), "patch_failed"),
        (Reply(FIX, reasoning=FIX, cut_off=True), "patch_failed"),
    ],
)
def test_a_patch_needs_a_thought_from_anywhere(toy_task, reply, outcome):
    trajectory, config = play(toy_task, reply, env="repairgym/Patch-v0")
    assert trajectory.outcome == play_again(trajectory, toy_task, config).outcome == outcome
    assert trajectory.messages[2]["content"] == reply.text


@pytest.mark.parametrize(
    ("reply", "runs"),
    [
        (Reply("<think>I could", tool_calls=[TOUCH]), False),
        (Reply("<think>I will.</think>", tool_calls=[TOUCH]), True),
        (Reply("I will keep the <think> tag.", tool_calls=[TOUCH]), True),
        (Reply(FENCED, reasoning="I will.", cut_off=True), True),
        (Reply("</think><function=bash><parameter=command>echo x=1 >a.py</parameter>", cut_off=True), False),
    ],
)
def test_a_call_runs_only_if_it_is_whole_and_outside_the_thought(toy_task, reply, runs):
    assert bool(play(toy_task, reply, max_steps=1)[0].patch) == runs


def test_a_stored_call_that_ran_before_a_cut_is_replayed(toy_task):
    trajectory, config = play(toy_task, Reply(FENCED), max_steps=1)
    trajectory.turns[0] = trajectory.turns[0].model_copy(update={"cut_off": True})
    assert play_again(trajectory, toy_task, config).patch == trajectory.patch != ""


def test_a_replacement_that_ends_early_deletes_nothing(toy_task):
    values = {"command": "str_replace", "path": "calc/__init__.py", "old_str": "a - b"}
    text = "<function=file_editor>" + "".join(f"<parameter={k}>{v}</parameter>" for k, v in values.items())
    assert not play(toy_task, Reply(text), toolset="r2e-gym", max_steps=1)[0].patch
    assert play(toy_task, Reply(f"{text}</function>"), toolset="r2e-gym", max_steps=1)[0].patch
