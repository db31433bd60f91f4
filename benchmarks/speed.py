"""repairgym's two backends beside the usual way, on one image."""

import itertools
from contextlib import closing

from benchmarks import workload
from benchmarks.contenders import Ours, Usual
from benchmarks.timing import sample, speedup, summary


def first_command(contender):
    contender.reset()
    assert contender.step("bash", {"command": workload.COMMAND}) == "hello\n"


def reset(contender, count):
    return sample(lambda: first_command(contender), count, warm_up=4)


def reset_after_idle(contender, count):
    return sample(lambda: first_command(contender), count, idle=1.0)


def _steps(contender, count, *calls):
    contender.reset()
    turns = itertools.cycle(calls)
    return sample(lambda: contender.step(*next(turns)), count, warm_up=max(2, count // 10))


def bash(contender, count):
    return _steps(contender, count, ("bash", {"command": workload.COMMAND}))


def read(contender, count):
    return _steps(contender, count, ("read", {"path": workload.SOURCE_FILE}))


def edit(contender, count):
    pairs = (workload.COMMENT, workload.COMMENT[::-1])
    calls = [("edit", {"path": workload.SOURCE_FILE, "old": old, "new": new}) for old, new in pairs]
    return _steps(contender, count, *calls)


def run_tests(contender, count):
    seconds = _steps(contender, count, ("run_tests", {"target": workload.TEST_FILE}))
    assert " passed" in contender.step("run_tests", {"target": workload.TEST_FILE})
    return seconds


def make_edits(contender):
    contender.reset()
    for step in workload.EDITS:
        contender.step(*step)


def fork(contender, count):
    def fork_once():
        assert contender.fork("cat notes/plan.txt") == "A plan.\n"

    make_edits(contender)
    return sample(fork_once, count, warm_up=1 if isinstance(contender, Usual) else 4)


def episode(contender, count):
    def play():
        contender.reset()
        for step in workload.episode(contender.task):
            contender.step(*step)

    return sample(play, count, warm_up=1)


def grade(contender, count):
    return sample(lambda: contender.grade(workload.passing_patch(contender.task)), count, warm_up=1)


def grade_failing(contender, count):
    return sample(lambda: contender.grade(workload.NOTE, passes=False), count, warm_up=1)


def group(contender, count):
    def grade_all():
        for patch, passes in workload.group(contender.task):
            contender.reward(patch, passes)

    return sample(grade_all, count, warm_up=0 if isinstance(contender, Usual) else 1)


ROUNDS = 3
"""The contenders take turns, so that a slow spell of the machine falls on all of them."""

# Samples a round for the usual way, native and docker; then the speed-ups that the two aim for.
MEASURES = {
    reset: ((7, 150, 15), (50, 1)),
    reset_after_idle: ((4, 4, 4), (20, 10)),
    bash: ((20, 400, 400), (40, 10)),
    read: ((20, 1000, 1000), (100, 30)),
    edit: ((20, 1000, 1000), (100, 30)),
    fork: ((2, 70, 12), (20, 1)),
    run_tests: ((7, 10, 10), (2, 2)),
    episode: ((2, 4, 4), (6, 1.5)),
    grade: ((4, 6, 6), (1, 1)),
    grade_failing: ((4, 6, 6), (2, 1)),
    group: ((1, 2, 1), (6, 1)),
}


def run(task, only):
    results = {}
    for measure, (counts, targets) in MEASURES.items():
        if only and measure.__name__ not in only:
            continue
        seconds = {"usual": [], "native": [], "docker": []}
        for _, (name, count) in itertools.product(range(ROUNDS), zip(seconds, counts, strict=True)):
            with closing(Usual(task) if name == "usual" else Ours(task, name)) as contender:
                seconds[name] += measure(contender, count)
        row = results[measure.__name__] = {name: summary(each) for name, each in seconds.items()}
        for name, target in zip(("native", "docker"), targets, strict=True):
            row[name] |= {"speedup": speedup(row["usual"], row[name]), "target": target}
        _show(measure.__name__, row)
    if "grade" in results:
        waiting = summary(sample(lambda: Usual(task, stop_wait=True).grade(task.patch), 2, warm_up=0))
        row = results["grade_with_stop_wait"] = {"usual": waiting}
        for name in ("native", "docker"):
            row[name] = results["grade"][name] | {"speedup": speedup(waiting, results["grade"][name])}
        _show("grade_with_stop_wait", row)
    return results


def _show(measure, row):
    print(measure)
    for name, figures in row.items():
        line = "  {name:7}median {median_ms:9.2f} ms   p95 {p95_ms:9.2f} ms   mean {mean_ms:9.2f} ms"
        if "speedup" in figures:
            line += "   {speedup:6.1f}x, target {target}x"
            line += " MISSED" if figures["speedup"] < figures["target"] else ""
        print(line.format(name=name, **figures), flush=True)
