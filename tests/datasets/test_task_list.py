import copy
import pickle
import random
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest

from repairgym.datasets import rows, tasks as task_list
from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.errors import InputError, SetupError

from projects import FIX, SUBMIT


@pytest.fixture(autouse=True)
def early_spill(monkeypatch):
    monkeypatch.setattr(task_list, "_KEPT_IN_MEMORY", 50_000)


def copies(task, count, size=20_000):
    for number in range(count):
        filling = random.Random(number).randbytes(size // 2).hex()
        yield task.model_copy(update={"instance_id": f"calc-{number}", "hints_text": filling})


def test_it_behaves_as_a_tuple_of_tasks(toy_task):
    plain = tuple(copies(toy_task, 23))
    tasks = load_tasks(plain)
    assert tasks == plain != tasks[1:]
    assert (tasks[-1], tasks[20:3:-4], tasks.index(plain[5])) == (plain[-1], plain[20:3:-4], 5)
    assert load_tasks(tasks, limit=9, shard=(1, 3)) == plain[1:9:3]
    assert copy.deepcopy(tasks) == plain
    assert pickle.loads(pickle.dumps(tasks[2:])) == plain[2:]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tasks.by_id, tasks.ids * 5)) == list(plain * 5)
    with pytest.raises(IndexError):
        tasks[23]


def test_an_episode_on_a_large_set_holds_few_of_its_rows(toy_task, make_env, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK", 50_000)
    path = tmp_path / "tasks.jsonl"
    write_tasks(copies(toy_task, 1000), path)
    make_env()  # So that imports are not counted.
    tracemalloc.start()
    try:
        env = make_env(tasks=load_tasks(path))
        assert env.reset(options={"instance_id": "calc-999"})[1] == {"instance_id": "calc-999"}
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 5
    path.unlink()
    env.step(FIX)
    assert env.step(SUBMIT)[4]["resolved"]


def test_worker_processes_read_the_same_tasks(toy_task, toy_image):
    tasks = load_tasks(copies(toy_task, 20))
    envs = gym.make_vec("repairgym/Patch-v0", 2, vectorization_mode="async", tasks=tasks)
    try:
        assert list(envs.reset(options={"instance_id": "calc-1"})[1]["instance_id"]) == ["calc-1"] * 2
    finally:
        envs.close()


def test_what_cannot_be_stored_is_named(toy_task, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="calc-1: a column cannot be stored"):
        load_tasks(toy_task.model_copy(update={"callback": lambda: None}))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(SetupError, match="Set TMPDIR"):
        load_tasks(copies(toy_task, 20))
