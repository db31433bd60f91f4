"""SFT, DPO, direct advantage, OREO and GRPO on equal data, and searches on one budget. It resumes."""

import argparse
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import repairgym
from benchmarks.learning import comparison_table, experiment
from benchmarks.learning.costs import once
from benchmarks.learning.family import EPISODE, make_family
from repairgym.inference.verifiers.interface import Candidate
from repairgym.inference.verifiers.specs import load_verifier

SAMPLES, UPDATES, BATCH = 16, 256, 48
"""Episodes for each training task; optimizer steps; and the most episodes, pairs or steps in one."""
RATES = {"learning_rate": 1e-3, "value_learning_rate": 1e-3}
TRIES = {
    "sft": [{}],
    "dpo": [{}, {"beta": 1.0}],
    "direct-advantage": [{}, {"value_learning_rate": 3e-3, "beta": 0.1}],
    "oreo": [{}],
    "grpo": [{}, {"learning_rate": 5e-4}],
    "judge": [{"learning_rate": 3e-3}],
    "ppm": [{}],
}
"""The second tries were chosen from what the first did on the training tasks."""
POLICIES = ("sft", "dpo", "direct-advantage", "oreo", "grpo")
SEARCHES = (("best-of-n", "judge"), ("beam", "ppm"), ("mcts", "direct-advantage"), ("mcts", "oreo"))
"""Each search, with the method whose result guides it."""
SEARCH = {"search_budget": 16, "search_width": 8, "workers": 8}


class Seed:
    """One cold start, the episodes that it plays, and all that is trained from them."""

    def __init__(self, family, out, seed):
        self.family, self.seed, self.out = family, seed, out / "comparison" / f"seed-{seed}"
        self.every_edit = family.every_edit(family.training, out / "demonstrations")

    @cached_property
    def start(self):
        def work():
            model = experiment.cold_start(self.every_edit, self.out / "start", self.seed, judges=True)
            return {"model": str(model)}

        return once(self.out / "start.json", work)["model"]

    @cached_property
    def data(self):
        return self.play("data", self.family.training, self.start, samples=SAMPLES)

    def play(self, name, tasks, model, **settings):
        def work():
            run = repairgym.rollout(
                tasks, f"hf:{model}", out=self.out / name, seed=self.seed, **EPISODE | settings
            )
            if failed := [episode for episode in run if episode.error]:
                raise repairgym.RepairGymError(f"{len(failed)} episodes failed. Run again. {failed[0].error}")
            trees = [episode.search for episode in run if episode.search]
            return {
                "resolved": [episode.resolved for episode in run],
                "sampled_tokens": sum((episode.search or episode).sampled_tokens for episode in run),
                "verifier_tokens": sum(tree.verifier_tokens for tree in trees),
                "abstained": sum(tree.abstained for tree in trees),
                "oracle": [tree.any_resolved for tree in trees],
            }

        settings["reward"] = {"resolved": 1.0}
        return once(self.out / f"{name}.json", work)

    def train(self, method, attempt):
        out, start = self.out / f"{method}-{attempt}", self.start
        settings = RATES | TRIES[method][attempt - 1]
        sampled = None if method == "grpo" else self.data["sampled_tokens"]

        def work():
            rows = (self._online if method == "grpo" else self._offline)(start, out, method, settings)
            passes = UPDATES // len(rows)
            return {
                "sampled_tokens": sampled or sum(row.sampled_tokens for row in rows),
                "trained_tokens": passes * sum(row.trained_tokens for row in rows),
                "updates": passes * sum(row.updated for row in rows),
                "errors": sum(row.errors for row in rows),
            }

        verifier = f"judge:hf:{out / 'model'}" if method == "judge" else f"value:{out}"
        return once(out.with_suffix(".json"), work) | {"model": out / "model", "verifier": verifier}

    def _offline(self, start, out, method, settings):
        sizes = {"steps": UPDATES, "critic_steps": UPDATES, "episodes_per_step": BATCH}
        settings |= sizes | {"warmup_steps": 24, "schedule": "linear", "seed": self.seed}
        return repairgym.train(self.out / "data", model=start, out=out, method=method, **settings).metrics

    def _online(self, start, out, _, settings):
        group, passes = experiment.GRPO["group_size"], experiment.GRPO["updates_per_step"]
        settings |= {"steps": UPDATES // passes, "tasks_per_step": BATCH // group, "held_out": None}
        assert settings["steps"] * BATCH == SAMPLES * len(self.family.training)
        return experiment.reinforce(self.family, start, out, self.seed, **settings)

    def on_training_tasks(self, method, attempt):
        """Measure the share that a policy resolves greedily, or where a verifier prefers the right edit."""
        trained, name = self.train(method, attempt), f"{method}-{attempt}-on-training"
        if method in POLICIES:
            resolved = self.play(name, self.family.training, trained["model"], temperature=0)
        else:
            resolved = once(
                self.out / f"{name}.json", lambda: first_choices(trained["verifier"], self.every_edit)
            )
        return sum(resolved["resolved"]) / len(resolved["resolved"])

    def tune(self, method):
        return {x: self.on_training_tasks(method, x) for x in range(1, len(TRIES[method]) + 1)}

    def results(self, attempts):
        """By the table's row."""
        held_out = self.family.held_out
        rows = {"cold start": self.play("start-greedy", held_out, self.start, temperature=0)}
        for method in POLICIES:
            trained, name = self.train(method, attempts[method]), f"{method}-{attempts[method]}-greedy"
            rows[method] = self.play(name, held_out, trained["model"], temperature=0) | {"trained": trained}
        rows["single sample"] = self.play("single", held_out, self.start)
        for search, method in SEARCHES:
            trained, name = self.train(method, attempts[method]), f"{search}-{method}-{attempts[method]}"
            played = self.play(
                name, held_out, self.start, search=search, verifier=trained["verifier"], **SEARCH
            )
            rows[f"{search}, {method}"] = played | {"trained": trained}
        return rows


def first_choices(spec, episodes):
    verifier, by_task = load_verifier(spec), defaultdict(list)
    for episode in episodes:
        [score] = verifier.score(
            SimpleNamespace(problem_statement=""), [Candidate(episode.patch, messages=episode.messages)]
        )
        by_task[episode.instance_id].append((score, not episode.resolved))
    return {"resolved": [not max(scored)[1] for scored in by_task.values()]}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.compare", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, choices=range(1, 101), metavar="N")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    family = make_family(out / "repository")
    seeds = [Seed(family, out, seed) for seed in range(arguments.seeds)]
    tuning = {method: seeds[0].tune(method) for method in TRIES}
    attempts = {method: max(tried, key=tried.get) for method, tried in tuning.items()}
    print(comparison_table.tuning(tuning), end="\n\n", flush=True)
    print(comparison_table.results([seed.results(attempts) for seed in seeds]))


if __name__ == "__main__":
    main()
