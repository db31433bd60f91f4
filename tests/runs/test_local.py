import signal
import threading
import time

import pytest

from repairgym import BuildError, SetupError
from repairgym.runs.driver import run_jobs


def test_items_are_read_only_as_workers_reach_them_and_none_after_the_caller_stops():
    read, proceed = [], threading.Event()

    class Numbers:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(threading.current_thread())
            return index

    results = run_jobs(lambda number: number and proceed.wait(), Numbers(), 1)
    assert next(results) == (0, 0)
    results.close()
    proceed.set()
    read[0].join()
    assert len(read) <= 2


def fail(error):
    raise error


def test_one_items_failure_is_its_result_but_the_machines_is_raised():
    errors = [BuildError("a"), BuildError("b")]
    assert list(run_jobs(fail, errors, 1)) == [(error, error) for error in errors]
    for error in (SetupError("no sandbox"), KeyError("a bug")):
        with pytest.raises(type(error)):
            list(run_jobs(fail, [error], 1))


def test_ctrl_c_reaches_the_caller_even_if_a_workers_thread_receives_it():
    release, finished = threading.Event(), []

    def job(_):
        time.sleep(0.1)  # Until the caller waits.
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        finished.append(release.wait(60))

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(run_jobs(job, [0], 1))
        assert finished == []
    finally:
        release.set()
        signal.signal(signal.SIGUSR1, before)
