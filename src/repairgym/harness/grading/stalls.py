"""Telling a failure that a busy machine may have caused, and that is therefore confirmed."""

import re

from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.results import TestRun

_READS_A_CLOCK = re.compile(
    rb"(?i)\btime\.(time|monotonic|perf_counter|since)|timeout|sleep|elapsed|deadline|\.now\("
)


def may_have_stalled(prepared: PreparedTask, run: TestRun, reference: TestRun) -> bool:
    """Whether `run` took much longer than the reference fix's, or a little where tests read a clock."""
    if run.compile_error or run.crashed:
        return False
    if run.seconds > 2 * reference.seconds + 2:
        return True
    is_slower = run.seconds > 1.25 * reference.seconds + 0.25
    return is_slower and any(_READS_A_CLOCK.search(x.data) for x in prepared.test_inputs.tests.values())
