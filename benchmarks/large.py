"""What a task costs on a repository of Django's size: to build, to store, to unpack and to search."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import repairgym
from benchmarks.contenders import Ours
from benchmarks.timing import cpu_seconds, sample, summary
from repairgym.envs.tools.default import _RIPGREP
from repairgym.harness import prepare as preparing
from repairgym.images import snapshot
from repairgym.store import home
from repairgym.store.home import Store
from repairgym.store.programs import find_ripgrep
from repairgym.store.scratch import Scratch

RELEASES = ("4.2", "4.2.1", "4.2.2")
"""All are from one quarter, and so share a lock."""
PATTERNS = ("def get_queryset", r"class \w+Field\(", "no_such_name_anywhere", "import")
ROUNDS = 7


def _task(version):
    return repairgym.Task(
        instance_id=f"django-{version}",
        source=f"pypi:django=={version}",
        problem_statement="Look around.",
        fail_to_pass=["tests/basic/tests.py::ModelTest::test_all_lookup"],
    )


def stored_bytes():
    return int(subprocess.check_output(["du", "-sB1", Store.current().root]).split()[0])


def _build(task):
    size, cpu = stored_bytes(), cpu_seconds()
    repairgym.build(task, backend="native")
    return {"cpu_seconds": cpu_seconds() - cpu, "added_mb": (stored_bytes() - size) / 1e6}


def _commit(task, folder):
    for path, blob in preparing.prepare(task).baseline.items():
        (file := folder / "tree" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(blob.data)
    commit = (
        "git init -q && git add -Af && git -c user.name=b -c user.email=b@localhost -c gc.auto=0 commit -qm a"
    )
    subprocess.run(f"{commit} && git repack -adq", shell=True, cwd=folder / "tree", check=True)


def _first_reset(task, folder):
    """The task's own layer is neither unpacked nor read yet. Its dependencies are unpacked."""

    def ours():
        Scratch.current()._evict(preparing.prepare(task).image.layers[-1].digest)
        preparing._prepared.clear()
        snapshot._open.cache_clear()
        home._recent_manifest.cache_clear()
        with closing(Ours(task, "native")) as contender:
            return timed(contender.reset)

    def checkout():
        shutil.rmtree(folder / "checkout", ignore_errors=True)
        (folder / "checkout").mkdir()
        (folder / "index").unlink(missing_ok=True)
        command = [
            "git",
            f"--git-dir={folder}/tree/.git",
            "--work-tree=.",
            "checkout",
            "-qf",
            "HEAD",
            "--",
            ".",
        ]
        env = os.environ | {"GIT_INDEX_FILE": str(folder / "index")}
        return timed(lambda: subprocess.run(command, cwd=folder / "checkout", env=env, check=True))

    def timed(work):
        os.sync()
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1e3

    our_ms, git_ms = map(median, zip(*((ours(), checkout()) for _ in range(ROUNDS)), strict=True))
    return {"ours_ms": our_ms, "git_checkout_ms": git_ms, "ratio": our_ms / git_ms}


def _search(task, folder):
    """`rg` runs with its defaults: in the same sandbox, and on the host in a plain checkout."""
    results = {}
    with closing(Ours(task, "native")) as contender:
        contender.reset()
        for pattern in PATTERNS:
            command = [find_ripgrep() / "bin/rg", "-n", pattern, "."]
            sides = {
                "ours_ms": lambda pattern=pattern: contender.step("search", {"pattern": pattern}),
                "rg_in_sandbox_ms": lambda pattern=pattern: contender.step(
                    "bash", {"command": f"{_RIPGREP}/bin/rg -n {shlex.quote(pattern)} . | wc -l"}
                ),
                "rg_on_host_ms": lambda command=command: subprocess.run(
                    command, cwd=folder / "tree", capture_output=True
                ),
            }
            rounds = [
                {name: sample(side, 3, warm_up=1) for name, side in sides.items()} for _ in range(ROUNDS)
            ]
            row = {name: summary([x for each in rounds for x in each[name]])["median_ms"] for name in sides}
            results[pattern] = row | {"ratios": [row["ours_ms"] / row[name] for name in list(sides)[1:]]}
    return results


def django(_):
    tasks = list(map(_task, RELEASES))
    results = {"builds": {version: _build(task) for version, task in zip(RELEASES, tasks, strict=True)}}
    with tempfile.TemporaryDirectory(dir=Scratch.current().owned) as name:
        _commit(tasks[-1], folder := Path(name))
        results["files"] = len(preparing.prepare(tasks[-1]).baseline)
        return results | {
            "first_reset": _first_reset(tasks[-1], folder),
            "search": _search(tasks[-1], folder),
        }


MEASURES = (django,)
