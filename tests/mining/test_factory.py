import json
import random
import threading
from dataclasses import dataclass

import pytest

from repairgym import InputError, Limits, SandboxError, Task, load_tasks
from repairgym.harness.prepare import prepare
from repairgym.mining.pipeline import Outcome, TaskPipeline
from repairgym.runs.journal import journal_file


@dataclass(frozen=True)
class Number:
    value: int

    @property
    def key(self):
        return str(self.value)


NUMBERS = [Number(value) for value in range(12)]


def task(name):
    return Task(instance_id=name, source="pypi:calc==1", problem_statement="naïve \udcff", created_at="2024")


def evens(number):
    if number.value % 2:
        return [Outcome.rejected(number.key, "parity", "odd", "bytes \udcff")]
    return [Outcome.kept(task(f"n{number.value}"))]


def run(out, job=evens, items=NUMBERS, settings=1, **options):
    called = []

    def counted(item):
        called.append(item.value)
        return job(item)

    with TaskPipeline(
        out, settings=settings, stages=("size", "parity"), **{"workers": 1, **options}
    ) as factory:
        factory.run(counted, items)
    return factory.funnel, called


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new folder" / "tasks.jsonl"


def test_the_limit_takes_the_first_items_whichever_job_ends_first(out):
    last_is_done = threading.Event()

    def first_is_slowest(number):
        if number.value == 0:
            assert last_is_done.wait(60)
        if number == NUMBERS[-1]:
            last_is_done.set()
        return evens(number)

    funnel, _ = run(out, first_is_slowest, limit=2, workers=3)
    assert list(load_tasks(out)) == [task("n0"), task("n2")]
    assert (funnel.candidates, funnel.fell, funnel.tasks) == (3, {"parity": {"odd": 1}}, 2)


def test_no_job_and_no_sandbox_outlives_the_limit(out, toy_task):
    image, has_started, ended = prepare(toy_task).image, threading.Event(), []

    def second_never_ends(number):
        if number.value == 0:
            assert has_started.wait(60)
        elif number.value == 1:
            sandbox = factory.backend.start(image, Limits())
            has_started.set()
            try:
                sandbox.run("sleep 60", timeout=60)
            except SandboxError:
                ended.append(number)
        return evens(number)

    before = set(threading.enumerate())
    with TaskPipeline(out, settings=1, stages=(), limit=1, workers=2) as factory:
        factory.run(second_never_ends, NUMBERS[:2])
    assert (ended, load_tasks(out).ids) == ([NUMBERS[1]], ("n0",))
    assert set(threading.enumerate()) <= before


def test_a_journal_cut_anywhere_resumes_to_the_same_result(out):
    funnel, _ = run(out)
    whole, tasks = journal_file(out).read_bytes(), out.read_bytes()
    for size in random.Random(0).sample(range(len(whole)), 20):
        journal_file(out).write_bytes(whole[:size])
        again, called = run(out)
        assert (again, out.read_bytes()) == (funnel, tasks)
        assert called == list(range(whole[: size + 1].count(b"\n"), 12))
        assert run(out) == (funnel, [])


def test_only_errors_are_tried_again(out):
    def fragile(number):
        if number.value == 4:
            raise SandboxError("It died.")
        return evens(number)

    funnel, _ = run(out, fragile)
    assert (funnel.errors, funnel.tasks) == (1, 5)
    funnel, called = run(out)
    assert (funnel.errors, called, load_tasks(out).ids[2]) == (0, [4], "n4")


def test_other_settings_need_overwrite_and_the_journal_loses_nothing(out):
    first, _ = run(out)
    with pytest.raises(InputError, match="other inputs or settings"):
        run(out, settings=2)
    assert len(run(out, lambda _: [Outcome.kept(task("same"))], settings=2, overwrite=True)[1]) == 12
    assert load_tasks(out).ids == ("same",)
    assert run(out, overwrite=True) == (first, [])


def test_a_task_file_that_was_edited_or_would_shrink_is_refused(out):
    run(out)
    for narrower in ({"limit": 1}, {"wants": lambda task: task.instance_id != "n2"}):
        with pytest.raises(InputError, match="higher --limit or another period"):
            run(out, **narrower)
    out.write_text("edited")
    with pytest.raises(InputError, match="changed since"):
        run(out)
    assert out.read_text() == "edited"


def test_a_batch_is_cut_at_the_limit_and_duplicates_do_not_count(out):
    def batch(number):
        return [Outcome.kept(task(name)) for name in ("a", "a", "b", "c")]

    funnel, _ = run(out, batch, NUMBERS[:1], limit=2)
    assert (load_tasks(out).ids, funnel.candidates, list(funnel.fell)) == (("a", "b"), 3, ["duplicate"])
    assert run(out, batch, NUMBERS[:1], limit=3)[1] == []
    assert load_tasks(out).ids == ("a", "b", "c")


def test_a_stopped_run_writes_what_it_has(out):
    def stop(outcome):
        if outcome.candidate == "3":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out, on_result=stop)
    assert load_tasks(out).ids == ("n0", "n2")
    assert run(out)[1] == list(range(4, 12))


def test_files_that_are_not_this_runs_are_left_alone(out):
    with TaskPipeline(out, settings=1, stages=()), pytest.raises(InputError, match="another run is writing"):
        run(out)
    journal_file(out).write_text(json.dumps({"repairgym_format": 2}))
    with pytest.raises(InputError, match="Upgrade repairgym"):
        run(out)
    (mine := out.with_name("mine.jsonl")).write_text("precious")
    with pytest.raises(InputError, match="would be lost"):
        run(mine)
    assert mine.read_text() == "precious"
    for bad in (out.parent, mine / "below.jsonl", out.with_name("tasks.parquet")):
        with pytest.raises(InputError, match="--out"):
            run(bad)
