"""GRPO on tasks that a `synth` stage has fitted to the policy, and on random ones from the same pool."""

import argparse
from contextlib import suppress
from itertools import permutations, product
from pathlib import Path

import repairgym
from benchmarks.learning import experiment
from benchmarks.learning.costs import once
from benchmarks.learning.family import EPISODE, as_family
from benchmarks.learning.programs import BODIES, OPERATORS, PARAMETERS, Program
from benchmarks.learning.report import MARGIN, as_markdown
from repairgym.rl.metrics import read_metrics

SIGNS = ("+", "-", "*")
TARGET = 1 / 2 + MARGIN
"""The held-out rate to reach. With three operators, the best blind policy resolves half of the tasks."""
TRAINING_SHAPES = (("{}", "abs({})"), ("abs({})", "len({})"), ("len({})", "{}"), ("{}", "{}"))
HELD_OUT_SHAPES = (("abs({})", "{}"), ("{}", "len({})"))
ROUNDS = 8
GRPO = {
    "steps": 16,
    "tasks_per_step": 6,
    "group_size": 4,
    "warmup_steps": 1,
    "schedule": "constant",
    "held_out_every": 4,
    "patience": 16,
    # The demonstrations were graded to the end, and their verdicts are cached.
    "fail_fast": False,
    # One reply at a time gives the same bits in every run.
    "batch_size": 1,
    "workers": 1,
}
KEEP = 12
ARMS = ("fitted", "random")


def programs(faults, shapes, count):
    """Make `count` programs, taking the faults, the shapes and then the parameters' names in turn."""
    cases = list(product(permutations(PARAMETERS, 2), shapes, faults))[:count]
    return [
        Program(right, wrong, x.wordings[0], shape, BODIES[0], x.functions[0], parameters)
        for parameters, shape, (right, wrong) in cases
        for x in [OPERATORS[right]]
    ]


def make_pool(folder):
    """Make 96 tasks, of which only 24 can teach the cold start anything, and 12 held-out ones like those."""
    faults = list(permutations(SIGNS, 2))
    pool = [
        *programs(faults, TRAINING_SHAPES, 24),
        *programs([("<", ">"), (">", "<")], TRAINING_SHAPES, 36),
        *programs([("//", wrong) for wrong in SIGNS], TRAINING_SHAPES, 36),
    ]
    return as_family(folder, "pool", pool, programs(faults, HELD_OUT_SHAPES, 12))


def demonstrations(family, out):
    """Show the right fix for each comparison, and each of `SIGNS` for the rest. No episode tries `//`."""
    shown = []
    for name, rights, edits in (("signs", (*SIGNS, "//"), SIGNS), ("less", "<", "<"), ("more", ">", ">")):
        tasks = [task for task in family.training if family.programs[task.instance_id].right in rights]
        shown += family.every_edit(tasks, out / f"demonstrations-{name}", edits)
    return shown


class TargetReached(Exception):
    pass


def run(arm, seed, family, out):
    def cold_start():
        shown, folder = demonstrations(family, out), out / f"cold-start-{seed}"
        return {"model": str(experiment.cold_start(shown, folder, seed))}

    def stop_at_target(row):
        if row.held_out.get("resolve_rate", 0) >= TARGET:
            raise TargetReached

    def work():
        fitting = {"name": "fit", "method": "synth", "data": family.training, "keep": KEEP}
        stages = [fitting] * (arm == "fitted") + [{"name": "grpo"}]
        with suppress(TargetReached):
            repairgym.train(
                family.training,
                model=model,
                out=out / f"{arm}-{seed}",
                held_out=family.held_out,
                seed=seed,
                stages=[stage | {"rounds": ROUNDS} for stage in stages],
                on_result=stop_at_target,
                **EPISODE | experiment.GRPO | GRPO,
            )
        return episodes_to_target(read_metrics(out / f"{arm}-{seed}"))

    model = once(out / f"cold-start-{seed}.json", cold_start)["model"]
    return {"arm": arm, "seed": seed, **once(out / f"{arm}-{seed}.json", work)}


def episodes_to_target(rows):
    """Count the episodes up to the first evaluation that reaches the target, or else all of them."""
    counts = dict.fromkeys(("training", "rating", "groups", "flat_groups", "errors", "best"), 0)
    for row in rows:
        counts["rating" if row.stage.startswith("fit") else "training"] += row.episodes
        for name in ("groups", "flat_groups", "errors"):
            counts[name] += getattr(row, name)
        counts["best"] = max(counts["best"], row.held_out.get("resolve_rate", 0))
        if counts["best"] >= TARGET:
            break
    return counts


def table(runs):
    titles = ("tasks", "seed", "best held out", "training episodes", "with rating", "flat groups", "errors")
    rows = [
        (
            *(x["arm"], x["seed"], f"{x['best']:.0%}"),
            *(f"{'over ' * (x['best'] < TARGET)}{n:,}" for n in (x["training"], x["training"] + x["rating"])),
            *(f"{x['flat_groups'] / max(x['groups'], 1):.0%}", x["errors"]),
        )
        for x in runs
    ]
    return as_markdown(titles, rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.fitting", description=__doc__)
    parser.add_argument("--only", nargs="+", default=ARMS, choices=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/fitting"))
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    family = make_pool(out / "repository")
    print(table([run(arm, seed, family, out) for seed in arguments.seeds for arm in arguments.only]))


if __name__ == "__main__":
    main()
