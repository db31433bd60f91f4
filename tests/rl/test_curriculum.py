import json
import random
from collections import Counter

from rl.players import twin

from repairgym import load_run
from repairgym.rl.grpo import RETRY_EPOCHS, Curriculum

NAMES = [f"task-{number:02}" for number in range(12)]


def test_an_epoch_visits_each_task_once_in_a_new_order():
    curriculum = Curriculum(dict.fromkeys(NAMES), seed=0)
    seen = [name for _ in range(6) for name in curriculum.draw(4)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == NAMES
    assert seen[:12] != seen[12:]
    assert sorted(curriculum.draw(99)) == NAMES


def test_tasks_solved_always_or_never_are_played_only_now_and_then():
    results = {"easy": [True] * 4, "hard": [False] * 4, "right": [True, False], "also": [True, False]}
    curriculum, played = Curriculum(dict.fromkeys(results), 0, (0.1, 0.9)), Counter()
    for _ in range(200):
        [name] = curriculum.draw(1)
        curriculum.record(name, results[name])
        played[name] += 1
    assert curriculum.set_aside == 2
    assert abs(played["right"] - RETRY_EPOCHS * played["hard"]) <= RETRY_EPOCHS
    assert abs(played["easy"] - played["hard"]) <= 1
    curriculum.record("hard", [True, False])
    assert curriculum.set_aside == 1


def test_a_restored_curriculum_goes_on_alike_and_always_finds_tasks():
    chance = random.Random(0)
    for seed in range(30):
        rates = {name: chance.choice([None, 0.0, 0.5, 1.0]) for name in NAMES[: chance.randint(1, 12)]}
        first = Curriculum(rates, seed, (0.1, 0.9))
        for _ in range(20):
            second, count = Curriculum(rates, seed, (0.1, 0.9)), chance.randint(0, 6)
            second.restore(json.loads(json.dumps(first.state())))
            names = first.draw(count)
            assert names == second.draw(count)
            assert len(set(names)) == min(count, len(rates))
            for name in names:
                first.record(name, [chance.random() < 0.1])


def test_training_starts_from_the_resolve_rates_in_the_task_file(train, toy_task, tmp_path):
    rates = {"never": 0.0, "sometimes": 0.5, "always": 1.0}
    tasks = [twin(toy_task, name).model_copy(update={"resolve_rate": rate}) for name, rate in rates.items()]
    rows = train(tasks, steps=2, resolve_rates=(0.1, 0.9), resample_rounds=0, group_size=2).metrics
    assert [row.tasks_set_aside for row in rows] == [2, 2]
    for folder in (tmp_path / "out/rollouts").iterdir():
        assert load_run(folder).tasks.ids == ("sometimes",)
