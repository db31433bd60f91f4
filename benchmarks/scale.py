"""How cost grows: with the repository, with open sandboxes, with tasks, and with patches."""

import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from difflib import SequenceMatcher
from pathlib import Path
from statistics import median

import repairgym
from benchmarks import speed, workload
from benchmarks.contenders import Ours
from benchmarks.timing import sample, summary
from repairgym.harness.grading.workspace_diff import workspace_changes
from repairgym.harness.prepare import prepare
from repairgym.patches.diff import write_diff
from repairgym.patches.similarity import ratio
from repairgym.store.scratch import Scratch


def another_task(task):
    """Runs first, while the store holds one task."""
    before = repairgym.list_images().total_bytes
    repairgym.build(repairgym.load_tasks("starter", ids=[workload.SIBLING_TASK]))
    return {"added_mb": (repairgym.list_images().total_bytes - before) / 1e6}


def similarity(task):
    """On the maintainers' fixes and tests of every starter task of this release, each against each."""
    tasks = repairgym.build([x for x in repairgym.load_tasks("starter") if x.source == task.source])
    pairs = list(itertools.combinations([patch for x in tasks for patch in (x.patch, x.test_patch)], 2))

    def timed(function, passes):
        started = time.process_time()
        values = [[function(*pair) for pair in pairs] for _ in range(passes)]
        return values[0], (time.process_time() - started) * 1e3 / passes / len(pairs)

    theirs, ours = [], []
    for _ in range(15):  # In turns of about equal length, so that a slow spell falls on both.
        expected, their_ms = timed(lambda a, b: SequenceMatcher(None, a, b, autojunk=False).ratio(), 1)
        values, our_ms = timed(ratio, 10)
        assert values == expected
        theirs.append(their_ms)
        ours.append(our_ms)
    figures = {"difflib_ms": median(theirs), "ours_ms": median(ours)}
    return {"pairs": len(pairs), **figures, "speedup": figures["difflib_ms"] / figures["ours_ms"]}


def kilobytes(file, label):
    return int(Path(file).read_text().partition(f"{label}:")[2].split()[0])


def sandbox_processes():
    """This process's bubblewraps and their guests."""
    rows = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True).splitlines()
    table = [row.split(None, 2) for row in rows]
    monitors = {pid for pid, _, command in table if str(Scratch.current().owned) in command}
    return [pid for pid, parent, _ in table if {pid, parent} & monitors]


def idle_sandboxes(task, count=256):
    def kernel():
        return sum(kilobytes("/proc/meminfo", x) for x in ("Slab", "PageTables", "KernelStack", "Percpu"))

    kernel_before, host_before = kernel(), kilobytes("/proc/self/status", "VmRSS")
    with ExitStack() as stack:
        contenders = [stack.enter_context(closing(Ours(task, "native"))) for _ in range(count)]
        for contender in contenders:
            speed.first_command(contender)
        assert all(x.step("bash", {"command": workload.COMMAND}) == "hello\n" for x in contenders)
        parts = {
            "processes": sum(kilobytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in sandbox_processes()),
            "kernel": kernel() - kernel_before,
            "host": kilobytes("/proc/self/status", "VmRSS") - host_before,
        }
    parts["total"] = sum(parts.values())
    return {"open": count} | {f"{name}_mb_each": size * 1024 / 1e6 / count for name, size in parts.items()}


def _repeated(task, times, folder):
    """The task on a git repository that holds its snapshot `times` times."""
    for copy in range(times):
        for path, blob in prepare(task).baseline.items():
            file = folder / (f"copy{copy}/{path}" if copy else path)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(blob.data)
    env = os.environ | dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2023-04-18T12:00:00Z")
    commit = "git init -q && git add -Af && git -c user.name=b -c user.email=b@localhost commit -qm copies"
    subprocess.run(commit, shell=True, cwd=folder, env=env, check=True)
    return task.model_copy(update={"source": str(folder), "base_commit": "HEAD", "release_fix": None})


def _diff(contender, count):
    """Taken apart from `submit`, whose tests would hide it."""
    speed.make_edits(contender)
    env = contender.env.unwrapped
    return sample(
        lambda: write_diff(workspace_changes(env._workspace.sandbox, env._prepared).changes), count * 5
    )


def larger_repository(task):
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        sizes = [_repeated(task, times, Path(folder, str(times))) for times in (1, 10)]
        results["files"] = [len(prepare(each).baseline) for each in sizes]
        for backend, count in (("native", 200), ("docker", 20)):
            for name, measure in (("reset", speed.reset), ("fork", speed.fork), ("diff", _diff)):
                means = []
                for each in sizes:
                    with closing(Ours(each, backend)) as contender:
                        means.append(summary(measure(contender, count))["mean_ms"])
                results[f"{backend}_{name}"] = {"mean_ms": means, "ratio": means[1] / means[0]}
    return results


def startup(task):
    """CPU time of a new process, as the best of ten, with bytecode written by the first."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def cpu_ms(*command):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3

    commands = {
        "python_ms": (sys.executable, "-c", "pass"),
        "import_ms": (sys.executable, "-c", "import repairgym"),
        "import_with_gymnasium_ms": (sys.executable, "-c", "import gymnasium, repairgym"),
        "help_ms": (Path(sys.executable).with_name("repairgym"), "--help"),
    }
    return {name: min(cpu_ms(*command) for _ in range(10)) for name, command in commands.items()}


MEASURES = (another_task, startup, similarity, idle_sandboxes, larger_repository)
