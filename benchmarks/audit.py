"""What an audit of a sqlparse task with 30 wrong fixes costs, in gradings of one patch. The aim is 10.

No one starter fix has room for 30 wrong fixes, so the task joins sqlparse's, with all their tests.
"""

import itertools
import json
import statistics
import tempfile
from pathlib import Path

import repairgym
from benchmarks import workload
from benchmarks.timing import sample
from repairgym.harness.prepare import prepare
from repairgym.languages.runner import Edited
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff

MUTANTS, ROUNDS = 30, 3


def joined(tasks, column):
    """One patch with the changes of all the tasks' patches."""
    baseline, files = prepare(tasks[0]).baseline, {}
    for task in tasks:
        files |= {x.path: x.new for x in apply_patch(getattr(task, column), Edited(baseline, files)).changes}
    return write_diff(FileChange(path, baseline.get(path), blob) for path, blob in files.items())


def joined_task():
    starter = repairgym.load_tasks("starter")
    chosen = [x for x in starter if x.instance_id.startswith("sqlparse")]
    tasks = repairgym.build(chosen, backend="native")
    targets = tuple(name for task in tasks for name in task.fail_to_pass)
    others = dict.fromkeys(name for task in tasks for name in task.pass_to_pass if name not in targets)
    columns = {column: joined(tasks, column) for column in ("patch", "test_patch")}
    statement = "\n\n".join(task.problem_statement for task in tasks)
    lists = {"fail_to_pass": targets, "pass_to_pass": tuple(others)}
    return tasks[0].model_copy(
        update={**columns, **lists, "problem_statement": statement, "release_fix": None}
    )


def auditing(_=None):
    task, found = joined_task(), []

    def grade(patch, is_right):
        assert repairgym.grade(task, patch, backend="native", cache=False).resolved == is_right

    with tempfile.TemporaryDirectory() as folder:
        outs = (Path(folder, f"{number}.jsonl") for number in itertools.count())
        operations = {
            "audit": lambda: found.extend(
                repairgym.audit([task], out=next(outs), backend="native", workers=1)
            ),
            "grade_passing": lambda: grade(workload.passing_patch(task), True),
            "grade_failing": lambda: grade(workload.NOTE, False),
        }
        # They take turns, so that a slow spell of the machine falls on all of them.
        rounds = [
            {name: sample(operation, 1, warm_up=not turn)[0] for name, operation in operations.items()}
            for turn in range(ROUNDS)
        ]
    assert {(x.outcome, x.mutants) for x in found} == {("audited", MUTANTS)}, found[0]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in operations}
    return {
        "tests": len(task.fail_to_pass + task.pass_to_pass),
        "wrong_fixes": MUTANTS,
        "survivors": len(found[0].survivors),
        "seconds": seconds,
        "gradings": {x: seconds["audit"] / seconds[f"grade_{x}"] for x in ("passing", "failing")},
    }


MEASURES = (auditing,)

if __name__ == "__main__":
    print(json.dumps(auditing()))
