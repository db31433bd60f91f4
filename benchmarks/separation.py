"""Tells how well an audit's score separates the tasks that others have found weak from the rest.

The area under the ROC curve is the chance that a weak task scores below another, with ties as a half.

python -m benchmarks.separation WEAK_IDS AUDITED...
"""

import json
import random
import statistics
import sys

import repairgym
from repairgym.files import read_ids

DRAWS = 2000


def area(weak, others):
    return statistics.fmean((a < b) + (a == b) / 2 for a in weak for b in others)


def described(tasks):
    scores = [task.mutants_caught for task in tasks if task.mutants_caught is not None]
    flags = sorted({flag for task in tasks for flag in task.audit_flags})
    counts = {flag: sum(flag in task.audit_flags for task in tasks) for flag in flags}
    return scores, {"tasks": len(tasks), "scored": len(scores), "mean": statistics.fmean(scores), **counts}


def separation(tasks, weak_ids):
    """Give the area with its 95% bootstrap interval, and each group's mean score and flags."""
    weak, of_weak = described([task for task in tasks if task.instance_id in weak_ids])
    others, of_others = described([task for task in tasks if task.instance_id not in weak_ids])
    rng = random.Random(0)
    areas = [area(*(rng.choices(x, k=len(x)) for x in (weak, others))) for _ in range(DRAWS)]
    low, *_, high = statistics.quantiles(areas, n=40)
    return {"weak": of_weak, "others": of_others, "area": area(weak, others), "interval": [low, high]}


if __name__ == "__main__":
    audited = [task for path in sys.argv[2:] for task in repairgym.load_tasks(path)]
    print(json.dumps(separation(audited, set(read_ids(sys.argv[1])))))
