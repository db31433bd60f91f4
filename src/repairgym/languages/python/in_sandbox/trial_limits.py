"""A pytest plugin that keeps the run of a bad mutant short. PYTEST_DONT_REWRITE"""

import signal
from typing import Any, Iterator

import pytest


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--repairgym-cpu-seconds", type=float, default=0)
    parser.addoption("--repairgym-tracebacks", type=int, default=0)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: Any) -> Iterator[None]:
    """Processor time does not depend on the machine's load, so its limit can be tight."""
    option = item.config.option
    if item.session.testsfailed >= option.repairgym_tracebacks:
        option.tbstyle = "no"  # A traceback takes longer than most tests.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, option.repairgym_cpu_seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
