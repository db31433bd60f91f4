import itertools
import random

import pytest

from repairgym.harness.evaluation.report import pass_at_k


@pytest.mark.parametrize(("samples", "k"), [(1, 1), (5, 1), (5, 2), (6, 3), (7, 7)])
def test_pass_at_k_is_the_share_of_draws_that_hold_a_resolved_sample(samples, k):
    for resolved in range(samples + 1):
        draws = [min(draw) < resolved for draw in itertools.combinations(range(samples), k)]
        assert pass_at_k([(samples, resolved)], k)["value"] == pytest.approx(
            sum(draws) / len(draws), abs=1e-6
        )


@pytest.mark.parametrize(("resolved", "tasks"), [(0, 10), (10, 10), (1, 3), (79, 300)])
def test_one_sample_a_task_gets_agresti_and_coulls_interval(resolved, tasks):
    centre = (resolved + 1.959964**2 / 2) / (tasks + 1.959964**2)
    margin = 1.959964 * (centre * (1 - centre) / (tasks + 1.959964**2)) ** 0.5
    expected = {"value": resolved / tasks, "low": max(centre - margin, 0), "high": min(centre + margin, 1)}
    rate = pass_at_k([(1, int(number < resolved)) for number in range(tasks)], 1)
    assert rate == pytest.approx(expected | {"tasks": tasks}, abs=1e-6)


def test_several_samples_against_a_worked_example():
    # The estimates are 0, 1/2, 5/6 and 1, and the last task has too few samples. With 1.92073 tasks added
    # at 0 and at 1, the mean is 4.25406/7.84146 = 0.54251 and the variance 3.86517/7.84146 - 0.29432 = 0.19860.
    tallies = [(4, 0), (4, 1), (4, 2), (3, 3), (1, 1)]
    expected = {"value": 7 / 12, "low": 0.54251 - 0.31192, "high": 0.54251 + 0.31192, "tasks": 4}
    assert pass_at_k(tallies, 2) == pytest.approx(expected, abs=1e-4)
    assert {str(pass_at_k(order, 2)) for order in itertools.permutations(tallies)} == {
        str(pass_at_k(tallies, 2))
    }
    assert pass_at_k(tallies, 5) is None


def test_thousands_of_samples_do_not_overflow():
    assert pass_at_k([(5000, 1)], 2500)["value"] == 0.5


@pytest.mark.parametrize(("tasks", "k"), [(10, 1), (10, 4), (100, 1), (100, 4)])
def test_the_interval_covers_the_true_rate(tasks, k):
    rng, chances = random.Random(0), [0, 0, 0, 0.1, 0.5, 0.9]
    truth = sum(1 - (1 - chance) ** k for chance in chances) / len(chances)
    covered = 0
    for _ in range(500):
        tallies = [(8, sum(rng.random() < x for _ in range(8))) for x in rng.choices(chances, k=tasks)]
        rate = pass_at_k(tallies, k)
        covered += rate["low"] <= truth <= rate["high"]
    assert covered >= 0.93 * 500
