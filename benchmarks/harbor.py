"""A trial under the real `harbor run`, with our environment and with its own Docker environment."""

import os
import re
import tempfile
import time
from datetime import datetime
from pathlib import Path
from unittest import mock

import repairgym
from benchmarks.timing import speedup, summary
from tests.support import harbor_run

TRIALS = 5
ENVIRONMENTS = {
    "ours": {"import_path": harbor_run.OURS, "kwargs": {"backend": "native"}},
    "docker": {"type": "docker"},
}
PHASES = ("environment_setup", "agent_execution", "verifier")


def _seconds(span):
    started, finished = (datetime.fromisoformat(span[name]) for name in ("started_at", "finished_at"))
    return (finished - started).total_seconds()


def _job(harbor, folder, task, environment, trials):
    started, settings = time.perf_counter(), {"n_attempts": trials, "n_concurrent_trials": 1}
    results = harbor_run.run(harbor, folder, [task], [{"name": "oracle"}], environment, **settings)
    seconds = time.perf_counter() - started
    assert list(map(harbor_run.outcome, results)) == [1] * trials, list(map(harbor_run.outcome, results))
    phases = {f"{x}_ms": summary([_seconds(each[x]) for each in results])["median_ms"] for x in PHASES}
    return summary(list(map(_seconds, results))) | phases | {"job_seconds": seconds}


def harbor_trial(task, trials=TRIALS):
    """The oracle on our export, one trial at a time, after one that builds. The times are Harbor's own.

    Both get the folder with its network left open. That spares Docker a side-car, and so some seconds.
    """
    harbor = harbor_run.install()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        repairgym.convert_tasks(task, format="harbor", out=folder, backend="native")
        settings = folder / task.instance_id / "task.toml"
        settings.write_text(re.sub(r"(?m)^network_mode = .*\n", "", settings.read_text()))
        found = {}
        with mock.patch.dict(os.environ, harbor_run.with_compose(folder / "docker-config")):
            for name, environment in ENVIRONMENTS.items():
                _job(harbor, folder / f"{name}-first", settings.parent, environment, 1)
                found[name] = _job(harbor, folder / name, settings.parent, environment, trials)
    jobs = found["docker"]["job_seconds"] / found["ours"]["job_seconds"]
    return found | {"speedup": speedup(found["docker"], found["ours"]), "speedup_of_whole_job": jobs}


MEASURES = (harbor_trial,)
