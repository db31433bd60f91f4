"""What a stretch of work costs, sandboxes included."""

import json
import os
import sys
import time
from contextlib import contextmanager

from repairgym.files import write_atomically


def cpu_seconds():
    """Sum the processor time of this process and of the sandboxes that have ended."""
    return sum(os.times()[:4])


@contextmanager
def measured():
    """Yield a dict that is filled with the costs at the end."""
    cost, cpu, wall = {}, cpu_seconds(), time.perf_counter()
    yield cost
    cost["cpu_seconds"] = round(cpu_seconds() - cpu, 1)
    cost["wall_seconds"] = round(time.perf_counter() - wall, 1)
    cost["load"] = round(os.getloadavg()[1], 1)


def once(file, work):
    """Run `work` unless `file` exists, and keep its result and its costs there."""
    if not file.exists():
        with measured() as cost:
            result = work()
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps({"format": 1, **result, **cost}))
        print(file.with_suffix(""), json.dumps(cost), file=sys.stderr, flush=True)
    return json.loads(file.read_text())
