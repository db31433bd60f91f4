"""A short form of `make bench-learning`, and the claims about its tasks that the result rests on."""

import ast
import random
from collections import Counter
from itertools import permutations

import pytest

from benchmarks.learning import experiment, fitting, programs, report
from benchmarks.learning.family import as_family
from repairgym import Trajectory
from repairgym.rl.metrics import StepMetrics

SIGNS = ("+", "-", "*")


def plain_programs(*shapes):
    """Every fault and fix in each shape. With so few tasks, further distractors would be learned by heart."""
    return [
        programs.Program(right, wrong, x.wordings[0], shape, programs.BODIES[0], x.functions[0], ("a", "b"))
        for right, wrong in permutations(SIGNS, 2)
        for x in [programs.OPERATORS[right]]
        for shape in shapes
    ]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    training = plain_programs(("{}", "abs({})"), ("abs({})", "len({})"), ("len({})", "{}"))
    return as_family(tmp_path_factory.mktemp("calc"), "short", training, plain_programs(("abs({})", "{}")))


@pytest.fixture(scope="module")
def demonstrations(family):
    return list(family.every_edit(family.training))


def test_grpo_on_hidden_tests_beats_its_start_and_every_blind_policy(family, demonstrations, tmp_path):
    blind = experiment.blind_resolve_rates(family, family.every_edit(family.held_out))
    assert blind == {"fixed": 1 / 3, "by_fault": 1 / 2}
    model = experiment.cold_start(demonstrations, tmp_path, seed=0, steps=100, episodes_per_step=9)
    sizes = {"warmup_steps": 1, "tasks_per_step": 6, "group_size": 4, "held_out_every": 100, "batch_size": 1}

    def gain_after(steps):
        start, *_, end = experiment.reinforce(family, model, tmp_path / "grpo", seed=0, steps=steps, **sizes)
        return end.held_out["resolve_rate"] - max(start.held_out["resolve_rate"], *blind.values())

    # Rounding differs between processors, so a run that is slow to learn goes on from its checkpoint.
    assert any(gain_after(steps) >= report.MARGIN for steps in (24, 48, 80))


def test_only_reading_tells_the_tasks_apart_and_no_demonstration_tells_the_fix(family, demonstrations):
    assert len({str(episode.messages[:3]) for episode in demonstrations}) == 1
    for task in family.training:
        own = [episode for episode in demonstrations if episode.instance_id == task.instance_id]
        edits = {x.turns[1].calls[0]["arguments"]["new"].strip(): x.resolved for x in own}
        assert len(own) == len(SIGNS)
        assert edits == {sign: sign == family.programs[task.instance_id].right for sign in SIGNS}


def expression_without_names(program):
    """The faulty expression's two operands."""
    tree = ast.parse(program.source("+"))
    [expression] = [node for node in ast.walk(tree) if isinstance(node, ast.BinOp)]
    for node in ast.walk(expression):
        if isinstance(node, ast.Name) and node.id in program.parameters:
            node.id = "_"
    return ast.unparse(expression)


@pytest.mark.parametrize("seed", range(3))
def test_held_out_programs_differ_by_more_than_names_and_are_balanced(seed):
    training, held_out = programs.split_programs(seed)
    assert not {*map(expression_without_names, training)} & {*map(expression_without_names, held_out)}
    assert list(Counter((x.wrong, x.right) for x in held_out).values()) == [2] * 24


def test_the_hidden_test_tells_all_operators_apart():
    results = {tuple(x.apply(*values) for values in programs.VALUES) for x in programs.OPERATORS.values()}
    assert len(results) == len(programs.OPERATORS)


def test_shuffling_keeps_each_groups_rewards_and_gives_none_to_an_error():
    def episode(name, reward):
        outcome = "error" if reward is None else "unresolved"
        return Trajectory(instance_id=name, policy="any", outcome=outcome, reward=reward)

    episodes = [episode("a", None), *(episode("ab"[reward // 8], reward) for reward in range(16))]
    rewards = [x.reward for x in experiment.shuffle_within_groups(episodes, random.Random(0))]
    assert (rewards[0], sorted(rewards[1:9]), sorted(rewards[9:])) == (None, [*range(8)], [*range(8, 16)])
    assert rewards[1:] != [*range(16)]


@pytest.mark.parametrize(
    ("reward", "start", "end", "is_missed"),
    [
        ("tests", 0.1, 0.7, False),
        ("tests", 0.1, 0.6, True),
        ("tests", 0.5, 0.7, True),
        ("shuffled", 0.1, 0.7, True),
        ("shuffled", 0.1, 0.6, False),
        ("similarity", 0.1, 0.1, False),
    ],
)
def test_the_benchmark_fails_without_the_margin_or_if_the_control_has_it(reward, start, end, is_missed):
    run = {"reward": reward, "seed": 0, "held_out": [(0, start), (8, 1.0), (16, end)]}
    assert bool(report.misses([run], {"fixed": 1 / 8, "by_fault": 1 / 3})) == is_missed


def test_episodes_count_up_to_the_first_evaluation_that_reaches_the_target():
    rows = [
        StepMetrics(step=1, stage="fit-1", episodes=24),
        StepMetrics(step=1, stage="grpo-1", episodes=10, held_out={"resolve_rate": 0.75}),
        StepMetrics(step=1, stage="fit-2", episodes=12),
        StepMetrics(step=1, stage="grpo-2", episodes=10, held_out={"resolve_rate": 0.85}),
        StepMetrics(step=2, stage="grpo-2", episodes=10, held_out={"resolve_rate": 1.0}),
    ]
    counts = fitting.episodes_to_target(rows)
    assert (counts["training"], counts["rating"], counts["best"]) == (20, 36, 0.85)
