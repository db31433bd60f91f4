"""Tasks that measure the model, and that it never trains on."""

from collections.abc import Iterable, Sequence

from repairgym.datasets.exports.overlap import Benchmarks
from repairgym.datasets.task_list import TaskList
from repairgym.errors import InputError
from repairgym.rl.metrics import summarize
from repairgym.task import Task
from repairgym.trajectory import Trajectory


def refuse_overlap(held_out: TaskList, tasks: Iterable[Task], ids: Iterable[str]) -> None:
    """`ids` are those of the training data, and `tasks` as many of its tasks as are known."""
    if not held_out:
        return
    benchmarks = Benchmarks([held_out])
    trained = set(ids)
    shared = {name for name in trained if benchmarks.has_id(name)}
    shared |= {task.instance_id for task in tasks if task.instance_id in trained and benchmarks.overlap(task)}
    if shared:
        raise InputError(
            f"{len(shared)} of the training tasks, such as {min(shared)}, are also in `held_out`, by their "
            "id, fix, commit or statement. Remove them from one of the two."
        )


def scores(episodes: Sequence[Trajectory]) -> dict[str, float]:
    summary = summarize(episodes)
    del summary["episode_seconds"]
    terms = {name: value for name, value in summary.pop("reward_terms").items() if name != "resolved"}
    return {name: value for name, value in (terms | summary).items() if value is not None}
