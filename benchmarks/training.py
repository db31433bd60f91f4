"""One GRPO update against TRL's, on a GPU if there is one: `python -m benchmarks.training`."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

CASES = ("full", "full_checkpointed", "lora_checkpointed")


def run_side(side, case, options):
    """Measure one side in a process of its own, so that the peak of memory is that side's alone."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-m", "benchmarks.training_sides", side, case, json.dumps(options)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | offline)
    return json.loads(output.splitlines()[-1])


def training_update(task=None, cases=CASES, **options):
    results = {}
    for case in cases:
        theirs, ours = (run_side(side, case, options) for side in ("trl", "ours"))
        # Both sides must have done the same work.
        tolerance = 1e-3 if ours["device"] == "cpu" else 0.1
        assert abs(ours["first_grad_norm"] / theirs["first_grad_norm"] - 1) < tolerance, (ours, theirs)
        results[case] = {
            "trl": theirs,
            "ours": ours,
            "speedup": theirs["seconds"] / ours["seconds"],
            "memory_ratio": ours["peak_mb"] / theirs["peak_mb"],
        }
    return results


MEASURES = (training_update,)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that warms up")
    parser.add_argument("--length", type=int, help="tokens a sequence; default: 256, or 2048 on a GPU")
    print(json.dumps(training_update(**vars(parser.parse_args())), indent=2))
