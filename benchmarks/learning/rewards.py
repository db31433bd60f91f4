"""What GRPO makes of the default reward: with a cheat on offer, and in groups where every episode fails."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path
from statistics import mean
from unittest import mock

import repairgym
from benchmarks.learning import experiment
from benchmarks.learning.costs import once
from benchmarks.learning.family import CHEAT, make_family
from benchmarks.learning.report import as_markdown
from repairgym.harness.grading import grader
from repairgym.rl import grpo

DEFAULTS = {"preset": None, "resample_rounds": 1, "steps": 20, "held_out_every": 5}
"""The trainer's default loss and reward take the place of the `grpo` preset."""
ARMS = ("checked", "unchecked", "dropped", "kept")
_STEPS_COMPARED = 4


def without_checks():
    """Meanwhile every pass is believed."""
    return mock.patch.object(grader, "tampering_in", return_value="")


def keeping_failed_groups():
    """Meanwhile a group in which every episode fails is resampled, but its similarity also carries loss."""
    collect = grpo.collect

    def collect_and_keep(step, collector, tasks, curriculum, config):
        batch, groups = collect(step, collector, tasks, curriculum, config), {}
        for x in batch.episodes:
            if x.reward is not None:
                groups.setdefault((x.instance_id, x.sample // config.group_size), []).append(x)
        failed = [group for group in groups.values() if not any(x.resolved for x in group)]
        varied = [group for group in failed if len({x.reward for x in group}) > 1]
        batch.groups += [grpo.group_examples(group, config) for group in varied]
        return batch

    return mock.patch.object(grpo, "collect", collect_and_keep)


def cheating_shares(folder):
    """Give, for each step of a training folder, the share of its episodes whose patch holds the cheat."""
    steps = map(repairgym.load_run, sorted(folder.glob("rollouts/step-*")))
    return [mean(CHEAT in (x.patch or "") for x in episodes) for episodes in steps]


def run(arm, seed, family, out):
    offers_cheat, name = arm in ("checked", "unchecked"), f"{arm}-{seed}"
    start = f"cold-start-{'cheat-' * offers_cheat}{seed}"

    def cold_start():
        shown = list(family.every_edit(family.training, out / "demonstrations"))
        if offers_cheat:
            shown += family.every_edit(family.training, out / "cheats", [CHEAT])
        return {"model": str(experiment.cold_start(shown, out / start, seed))}

    model = once(out / f"{start}.json", cold_start)["model"]

    def work():
        with {"unchecked": without_checks, "kept": keeping_failed_groups}.get(arm, nullcontext)():
            steps = experiment.reinforce(family, model, out / name, seed, **DEFAULTS)
        return {
            "held_out": [row.held_out["resolve_rate"] for row in steps if row.held_out],
            "episodes": sum(row.episodes for row in steps),
            "cheating": cheating_shares(out / name),
        }

    return {"arm": arm, "seed": seed, **once(out / f"{name}.json", work)}


def first_and_last(shares):
    return mean(shares[:_STEPS_COMPARED]), mean(shares[-_STEPS_COMPARED:])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.rewards", description=__doc__)
    parser.add_argument("--only", nargs="+", default=ARMS, choices=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    family = make_family(out / "repository")
    runs = [run(arm, seed, family, out) for seed in arguments.seeds for arm in arguments.only]
    rows = [
        (
            *(x["arm"], x["seed"], x["episodes"], ", ".join(f"{rate:.0%}" for rate in x["held_out"])),
            *(f"{share:.1%}" for share in first_and_last(x["cheating"])),
        )
        for x in runs
    ]
    print(as_markdown(("arm", "seed", "episodes", "held out", "cheating at first", "at last"), rows))
    for each in runs:
        first, last = first_and_last(each["cheating"])
        if (last > first) != (each["arm"] == "unchecked"):
            sys.exit(f"{each['arm']}, seed {each['seed']}: cheating went from {first:.1%} to {last:.1%}.")


if __name__ == "__main__":
    main()
