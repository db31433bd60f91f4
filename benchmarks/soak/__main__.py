"""Play episodes under kills, pauses, damage and a full disk. Exits with 1 on a fault or a missed strike."""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.soak.leftovers import adopt_orphans
from benchmarks.soak.phases import PHASES, run_phase, split
from repairgym.errors import RepairGymError
from repairgym.store.scratch import remove_tree

_SHOWN = 10


def report_on(results, seed):
    def counts(result):
        found = result.findings
        return {
            "episodes": found.outcomes.total(),
            "steps": found.steps,
            "distinct patches": len(found.patches),
            **result.counts,
            "retries": found.retries,
            "errors played again": found.errors,
        }

    def total(part):
        summed = Counter()
        for result in results.values():
            summed.update(part(result))
        return summed

    faults, backends, missed = {}, Counter(), []
    for name, result in results.items():
        backends[PHASES[name].backend] += result.findings.outcomes.total()
        missed += [f"{name}: {kind}" for kind in PHASES[name].every if not result.strikes[kind]]
        if not result.counts["reported while both runners ran"]:
            missed.append(f"{name}: two runners at once")
        for kind, found in result.findings.faults.items():
            faults[kind] = list(dict.fromkeys([*faults.get(kind, ()), *found]))
    return {
        "passed": not (missed or any(faults.values())),
        "seed": seed,
        **total(counts),
        "backends": backends,
        "outcomes": total(lambda result: result.findings.outcomes),
        "endings": total(lambda result: result.findings.endings),
        "strikes that hit": total(lambda result: result.strikes),
        "never happened": missed,
        "faults": {kind: len(found) for kind, found in faults.items()},
        "first faults": {kind: found[:_SHOWN] for kind, found in faults.items() if found},
        "phases": {
            name: counts(result) | {"outcomes": result.findings.outcomes, "strikes that hit": result.strikes}
            for name, result in results.items()
        },
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="decides every action and when strikes are due")
    parser.add_argument("--only", nargs="+", choices=PHASES, default=list(PHASES), help="these phases")
    parser.add_argument("--home", help="the store to build the images in and copy them from (REPAIRGYM_HOME)")
    parser.add_argument("--out", type=Path, default=Path("soak.json"))
    arguments = parser.parse_args()
    if arguments.home:
        os.environ["REPAIRGYM_HOME"] = arguments.home
    # Runners would inherit an ignored SIGINT, as a shell gives to its background jobs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    adopt_orphans()

    folder, is_kept = Path(tempfile.mkdtemp(prefix="soak-")).resolve(), False
    try:
        sizes = split(arguments.episodes, arguments.only)
        results = {name: run_phase(name, size, arguments.seed, folder) for name, size in sizes.items()}
        report = report_on(results, arguments.seed)
        is_kept = not report["passed"]
    except RepairGymError as error:
        sys.exit(f"The soak cannot run: {error}")
    finally:
        if not is_kept:
            remove_tree(folder)
    print(text := json.dumps(report, indent=2))
    arguments.out.write_text(f"{text}\n")
    if is_kept:
        sys.exit(f"The soak failed. Its runs and logs are kept in {folder}.")


if __name__ == "__main__":
    main()
