"""What a stretch of work costs, sandboxes included."""

import os
import time
from contextlib import contextmanager


def cpu_seconds():
    """Of this process, and of the sandboxes that have ended."""
    return sum(os.times()[:4])


@contextmanager
def measured():
    """Gives a dict that is filled in at the end."""
    cost, cpu, wall = {}, cpu_seconds(), time.perf_counter()
    yield cost
    cost["cpu_seconds"] = round(cpu_seconds() - cpu, 1)
    cost["wall_seconds"] = round(time.perf_counter() - wall, 1)
    cost["load"] = round(os.getloadavg()[1], 1)
