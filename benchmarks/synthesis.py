"""Measures `synth`'s validated tasks an hour, against running the suite in a new container for each bug."""

import datetime
import math
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker

import repairgym
from benchmarks.large import stored_bytes
from repairgym.harness.prepare import prepare
from repairgym.languages.mutation import KINDS
from repairgym.mining.source import read_source
from repairgym.mining.synthesis.batches import most_failures
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.mining.synthesis.synth import plan

SOURCE = "pypi:sqlparse==0.4.4"
WORKERS = 2
SUITE = "python -m pytest -q --tb=no -p no:cacheprovider"


def synthesis(task, limit=220, usual_seconds=40):
    """Time both ways. Ours includes the download, the build and the survey; the usual way has no set-up."""
    # A recipe that the store has not seen, so that the project is installed and compiled again.
    install = ("uv pip install --no-deps --editable .", f": {datetime.datetime.now(datetime.UTC)}")
    recipe, first, singles = repairgym.Recipe(install=install), [], []

    def note(outcome):
        first.append(time.perf_counter())
        is_combined = outcome.task.bug_kind == "combined" if outcome.task else " + " in outcome.candidate
        singles.extend([bool(outcome.task)] * (not is_combined))

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        options = {"limit": limit, "recipe": recipe, "workers": WORKERS, "backend": "native"}
        funnel = repairgym.synth(SOURCE, out=f"{folder}/tasks.jsonl", on_result=note, **options)
        seconds = time.perf_counter() - started
        survey = SuiteCoverage.model_validate_json(Path(folder, "tasks.survey.json").read_bytes())
        tasks = list(repairgym.load_tasks(f"{folder}/tasks.jsonl"))
        row_kb = Path(folder, "tasks.jsonl").stat().st_size / len(tasks) / 1e3
    ours = funnel.tasks / seconds * 3600
    snapshot = read_source(SOURCE).snapshot_task(recipe)
    usual = _usual(snapshot, survey, len(singles), usual_seconds)
    # The better of the two yields, since the usual way's sample is small.
    usual["tasks_an_hour"] = usual["candidates_an_hour"] * max(
        usual["yield"], funnel.tasks / funnel.candidates
    )
    return {
        "tasks": funnel.tasks,
        "candidates": funnel.candidates,
        "seconds": seconds,
        "seconds_to_first_task": first[0] - started,
        "tasks_an_hour": ours,
        "usual": usual,
        "times_the_usual": ours / usual["tasks_an_hour"],
        "fell": funnel.fell,
        "mean_row_kb": row_kb,
        "preparing": _preparing(tasks[:50]),
    }


def _usual(snapshot, survey, count, seconds):
    """Time the usual way on an even sample of our mutations. Each runs once, with no hiding or statement."""
    [built] = repairgym.build(snapshot, backend="docker")
    files, client = prepare(snapshot).baseline, docker.from_env(timeout=600)
    tried = [x for batch in plan(files, survey, KINDS, 0) for x in batch.mutations][:count]
    waiting, taking = iter(sorted(range(count), key=lambda at: at * 0.618 % 1)), threading.Lock()

    def run(path, data, limit):
        """Run the suite in one container, which ends by itself. The file goes in through its environment."""
        script = f'printf %s "$CODE" > {path}; timeout -s KILL {limit} {SUITE}'
        options = {"environment": {"CODE": data.decode()}, "network_mode": "none", "mem_limit": "4g"}
        container = client.containers.run(built.image, ["bash", "-c", script], detach=True, **options)
        try:
            status = container.wait()["StatusCode"]
            return status, container.logs().decode(errors="replace").count("\nFAILED ")
        finally:
            container.remove(force=True)

    started = time.perf_counter()
    assert run(tried[0].path, files[tried[0].path].data, 600) == (0, 0)
    limit = math.ceil(2 * (time.perf_counter() - started))

    def work(_):
        kept = []
        while time.perf_counter() < deadline:
            with taking:
                if (at := next(waiting, None)) is None:
                    break
            status, failed = run(tried[at].path, tried[at].applied_to(files[tried[at].path].data), limit)
            kept.append(status == 1 and 0 < failed <= most_failures(len(survey.tests)))
        return kept, len(kept) / (time.perf_counter() - started)

    started = time.perf_counter()
    deadline = started + seconds
    with ThreadPoolExecutor(WORKERS) as threads:
        kept, rates = zip(*threads.map(work, range(WORKERS)), strict=True)
    repairgym.get_backend("docker").unload(built.image)
    candidates = sum(map(len, kept))
    return {
        "candidates": candidates,
        "candidates_an_hour": sum(rates) * 3600,
        "yield": sum(map(sum, kept)) / candidates,
    }


def _preparing(tasks):
    """Measure what each further task costs before its first episode."""
    prepare(tasks[0])
    size, started = stored_bytes(), time.perf_counter()
    count = len([prepare(task) for task in tasks[1:]])
    milliseconds = (time.perf_counter() - started) * 1e3 / count
    return {"mean_ms": milliseconds, "mean_kb": (stored_bytes() - size) / 1e3 / count}


MEASURES = (synthesis,)
