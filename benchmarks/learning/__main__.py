"""GRPO on synthetic repair tasks, with its controls. The same command resumes."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from benchmarks.learning import experiment, report
from benchmarks.learning.costs import once
from benchmarks.learning.family import make_family
from repairgym.harness.grading.rewards import DEFAULT_WEIGHTS

REWARDS = {
    "tests": {"resolved": 1.0},
    "shuffled": {"resolved": 1.0},
    "mixed": DEFAULT_WEIGHTS,
    "similarity": {"similarity": 1.0},
}
RUNS = ("tests-0", "tests-1", "tests-2", "shuffled-0", "mixed-0", "similarity-0", "shuffled-1", "shuffled-2")
"""A reward and a seed."""


def grade_every_edit(family, out):
    """This gives the demonstrations and the baselines, and fills the cache of verdicts for the runs."""
    training = list(family.every_edit(family.training, out / "demonstrations"))
    held_out = list(family.every_edit(family.held_out, out / "every-held-out-edit"))
    return {
        "blind": experiment.blind_resolve_rates(family, held_out),
        "patches": len(experiment.distinct_patches(training + held_out)),
    }


def run(name, family, out):
    reward, _, seed = name.partition("-")
    demonstrations = family.every_edit(family.training, out / "demonstrations")
    start = once(
        out / f"cold-start-{seed}.json",
        lambda: {"model": str(experiment.cold_start(demonstrations, out / f"cold-start-{seed}", int(seed)))},
    )

    def work():
        with experiment.shuffled_rewards() if reward == "shuffled" else nullcontext():
            steps = experiment.reinforce(
                family, start["model"], out / name, int(seed), reward=REWARDS[reward]
            )
        episodes = experiment.episodes_of(out / name)
        return {
            "held_out": [(row.step, row.held_out["resolve_rate"]) for row in steps if row.held_out],
            "training": [(row.step, row.resolve_rate) for row in steps if row.resolve_rate is not None],
            "episodes": len(episodes),
            "errors": sum(episode.outcome == "error" for episode in episodes),
            "patches": len(experiment.distinct_patches(episodes)),
        }

    return {"reward": reward, "seed": int(seed), **once(out / f"{name}.json", work)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--only", nargs="+", default=RUNS, choices=RUNS, metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    family = make_family(out / "repository")
    blind = once(out / "every-edit.json", lambda: grade_every_edit(family, out))["blind"]
    runs = [run(name, family, out) for name in arguments.only]
    (out / "learning.svg").write_text(report.curves(runs, blind))
    print(report.table(runs, blind))
    if missed := report.misses(runs, blind):
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
