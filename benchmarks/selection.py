"""Model-free `select` on published patches, beside random choice and the oracle.

    python -m benchmarks.selection TASKS --repos CLONES --out DIR SET...

Each SET is a folder with `all_preds.jsonl` and `results.json`. A task whose candidates share one verdict
is not run, since no choice could change its result. The verdicts decide nothing else.
"""

import argparse
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import repairgym
from repairgym.agents.config import EpisodeConfig
from repairgym.harness.evaluation.report import mean_difference, mean_rate
from repairgym.inference.selection import describe_verifiers, measure, rank_tasks, read_offers
from repairgym.inference.verifiers.ranking import RankedCandidate, Ranking, Stage
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.runs.journal import Journal


def choose(tasks, offers, verifiers, out, workers):
    stages, rankings = [Stage(load_verifier(spec)) for spec in verifiers], {}
    with closing(Journal(out / "journal.jsonl")) as journal:
        for name, ended in rank_tasks(tasks, offers, stages, EpisodeConfig(workers=workers), journal):
            if isinstance(ended, Exception):
                raise ended
            rankings[name] = ended
            print(f"[{len(rankings)}/{len(tasks)}] {name}: {ended.tied}", flush=True)
    return rankings


def compare(rankings, labels, regression):
    def using(*names):
        return {
            name: replace(ranking, rounds=tuple(x for x in ranking.rounds if x.verifier in names))
            for name, ranking in rankings.items()
        }

    def chance(ranking, name):
        return sum(labels[name][index] for index in ranking.tied) / len(ranking.tied)

    arms = {"flaws": using(), "vote": using("vote"), "regression": using(regression), "both": rankings}
    results = {}
    for arm, ranked in arms.items():
        rates = measure(ranked, labels)
        over_flaws = (chance(ranked[name], name) - chance(arms["flaws"][name], name) for name in ranked)
        results[arm] = {key: rates[key] for key in ("expected", "gain")}
        results[arm]["gain_over_flaws"] = mean_difference(over_flaws)
    return results | {"select": measure(rankings, labels)}


def by_verdict(rankings, labels, regression):
    """How many patches the regression tests scored, and how many of them broke a test."""
    counts = {kind: {"scored": 0, "breaking": 0} for kind in ("resolved", "unresolved")}
    for name, ranking in rankings.items():
        for verifier, asked, opinion in ranking.opinions:
            for index, score in zip(asked, opinion.scores, strict=True):
                if verifier == regression and score is not None:
                    count = counts["resolved" if labels[name][index] else "unresolved"]
                    count["scored"] += 1
                    count["breaking"] += score < 1
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.selection")
    parser.add_argument("tasks")
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--repos", help="a folder of clones to build from")
    parser.add_argument("--out", type=Path, required=True, help="the same folder again resumes")
    parser.add_argument("--seconds", type=int, default=3, help="of processor time for a patch's tests")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    tasks = repairgym.load_tasks(arguments.tasks, rebuild=True, repos=arguments.repos)
    files = {str(folder / "all_preds.jsonl"): folder for folder in arguments.sets}
    offers, _ = read_offers(list(files))
    resolved = {
        x: json.loads((folder / "results.json").read_text())["resolved"] for x, folder in files.items()
    }
    ids = [task.instance_id for task in tasks]
    labels = {name: [name in resolved[offer.source] for offer in offers[name]] for name in ids}
    mixed = [name for name in ids if len(set(labels[name])) > 1]

    regression = f"regression:{arguments.seconds}"
    rankings = {name: Ranking((RankedCandidate("", "", False, 1),) * len(labels[name])) for name in ids}
    rankings |= choose(tasks.only(mixed), offers, [regression, "vote"], arguments.out, arguments.workers)
    results = {
        "format": 1,
        "candidates": sum(map(len, labels.values())),
        "tasks_with_mixed_verdicts": len(mixed),
        "sets": {
            x.name: mean_rate(float(name in resolved[file]) for name in rankings) for file, x in files.items()
        },
        "verifiers": describe_verifiers([regression, "vote"], rankings.values()),
        "regressions": by_verdict(rankings, labels, regression),
        **compare(rankings, labels, regression),
    }
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
