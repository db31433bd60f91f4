import argparse
import importlib
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import repairgym
from benchmarks import endurance, large, loading, scale, speed, workload
from benchmarks.timing import busy_cores

# By name, since their modules need torch, a browser or more that `make bench` does not install.
OTHERS = {
    "rollout_rate": "rollouts",
    "harness_rate": "rollouts",
    "harbor_trial": "harbor",
    "auditing": "audit",
    "sampling": "sampling",
    "busy_workers": "collecting",
    "long_episodes": "collecting",
    "search_by_forking": "search",
    "exporting": "exporting",
    "view_large_run": "viewing",
    "synthesis": "synthesis",
    "reproducers": "statements",
    "training_update": "training",
}


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))


def run(only):
    started = time.perf_counter()
    [task] = repairgym.build(repairgym.load_tasks("starter", ids=[workload.TASK]), backend="native")
    results = {"format": 1, "build_seconds": time.perf_counter() - started}
    repairgym.build(task, backend="docker")
    engine = repairgym.get_backend("docker").client.info()
    os.sync()
    results["machine"] = {
        "cores": os.cpu_count(),
        "busy_cores_at_start": busy_cores(),
        "kernel": platform.release(),
        "docker": f"{engine['ServerVersion']} on {engine['Driver']}",
    }
    print(json.dumps(rounded(results)))
    if results["machine"]["busy_cores_at_start"] > 0.25:
        print("Other work is using this machine, so these figures are not to be trusted.", file=sys.stderr)
    results["speed"] = speed.run(task, only)
    modules = {importlib.import_module(f"benchmarks.{OTHERS[name]}") for name in only if name in OTHERS}
    for measure in (
        each for module in (scale, large, endurance, loading, *modules) for each in module.MEASURES
    ):
        if measure.__name__ in only or (not only and measure in (*scale.MEASURES, *large.MEASURES)):
            results[measure.__name__] = measure(task)
            print(measure.__name__, json.dumps(rounded(results[measure.__name__])), flush=True)
    return rounded(results)


def main():
    names = [
        measure.__name__
        for measure in (
            *speed.MEASURES,
            *scale.MEASURES,
            *large.MEASURES,
            *endurance.MEASURES,
            *loading.MEASURES,
        )
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "--only", nargs="+", default=[], choices=[*names, *OTHERS], help="default: all but long runs"
    )
    parser.add_argument("--out", type=Path, default=Path("bench.json"))
    parser.add_argument("--home", help="a store to reuse; by default an empty one, removed afterwards")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="repairgym-bench-") as empty:
        os.environ["REPAIRGYM_HOME"] = arguments.home or empty
        try:
            arguments.out.write_text(json.dumps(run(arguments.only), indent=2) + "\n")
        finally:
            if not arguments.home:
                repairgym.prune_images(image.tag for image in repairgym.list_images().images)


main()
