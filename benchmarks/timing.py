"""Timing loops and their summaries."""

import statistics
import time
from pathlib import Path


def sample(operation, count, *, warm_up=2, idle=0.0):
    """Seconds for each of `count` calls, back to back unless `idle` is given."""
    for _ in range(warm_up):
        operation()
    seconds = []
    for _ in range(count):
        if idle:
            time.sleep(idle)
        started = time.perf_counter()
        operation()
        seconds.append(time.perf_counter() - started)
    return seconds


def summary(seconds):
    ordered = sorted(seconds)
    return {
        "median_ms": statistics.median(ordered) * 1e3,
        "p95_ms": ordered[min(len(ordered) - 1, int(0.95 * len(ordered)))] * 1e3,
        "mean_ms": statistics.fmean(ordered) * 1e3,
        "count": len(ordered),
    }


def speedup(usual, ours):
    """The lower of the ratios of medians and of means. Only the mean shows all background work."""
    return min(usual[key] / ours[key] for key in ("median_ms", "mean_ms"))


def cpu_seconds():
    """Of the whole machine, since a sandbox's processes are not this one's children."""
    user, nice, system, *_ = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system) / 100


def busy_cores(seconds=1.0):
    """How many cores' worth of other work the machine is doing."""
    before = cpu_seconds()
    time.sleep(seconds)
    return (cpu_seconds() - before) / seconds
