"""The long run: `make fuzz ARGS="[TARGET ...] [--seconds N]"`. It exits with 1 if it finds anything.

Each target first gets stretched inputs, which show work that grows faster than its input, and then
Atheris's coverage-guided search. A find's input is saved: `TARGETS[name].check(data)` repeats it.
"""

import argparse
import hashlib
import importlib
import io
import os
import random
import signal
import sys
import time
import traceback
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import atheris

from fuzzing.mutation import mutated, stretcher

_SIZES = (2000, 8000, 32_000, 128_000, 512_000)
_INPUT_TIMEOUT = 3
"""In CPU seconds. Only work that grows faster than its input gets a large one."""


class TooSlow(BaseException):
    """Not an `Exception`, so that no parser catches it."""


class Search:
    """One target's inputs, until its CPU time is spent. Then it ends the process, as libFuzzer never returns."""

    def __init__(self, name, stage, seconds, out):
        self.name, self.stage, self.out = name, stage, out
        self.check, self.seeds = sys.modules["fuzzing.targets"].TARGETS[name]
        self.check(self.seeds[0])  # It may import something, which is no part of the search.
        self.count, self.places, self.end = 0, set(), time.process_time() + seconds
        signal.signal(signal.SIGPROF, self.interrupt)

    def interrupt(self, *_):
        raise TooSlow

    def run(self, data):
        """Gives the CPU seconds that it took."""
        self.count, start = self.count + 1, time.process_time()
        try:
            signal.setitimer(signal.ITIMER_PROF, _INPUT_TIMEOUT)
            self.check(data)
        except (Exception, TooSlow) as error:  # noqa: BLE001 - any error is a find.
            self.keep(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if time.process_time() > self.end:
            print(f"{self.name}: {self.count:,} {self.stage} inputs, {len(self.places)} finds", flush=True)
            os._exit(bool(self.places))
        return time.process_time() - start

    def keep(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        last = [x for x in frames if "repairgym" in x.filename or x.filename.endswith("targets.py")][-1]
        if (place := f"{Path(last.filename).name}:{last.lineno}") not in self.places:
            self.places.add(place)
            file = self.out / f"{self.name}-{hashlib.sha256(data).hexdigest()[:10]}"
            file.write_bytes(data)
            print(f"  {file}: {error!a:.150} at {place}", flush=True)


def stretch(name, options):
    if (
        name == "log"
    ):  # A known limit: not all of swebench's parsers are linear, and its rules need them as they are.
        return
    search, rng = Search(name, "stretched", options.seconds / 3, options.out), random.Random(options.seed)
    while True:
        data = rng.choice(search.seeds)
        stretched, before = stretcher(rng, rng.choice((data, mutated(rng, data, search.seeds)))), 0
        for size in _SIZES:
            taken = search.run(stretched(size))
            # Four times the size in under six times the time is linear.
            if taken < 6 * before or taken >= _INPUT_TIMEOUT:
                break
            before = taken


def guide(name, options):
    search = Search(name, "guided", options.seconds * 2 / 3, options.out)
    corpus = options.out / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(search.seeds):
        (corpus / f"seed-{number}").write_bytes(data)

    def mutate(data, most, seed):
        return (
            mutated(random.Random(seed), data, search.seeds)[:most]
            if seed % 2
            else atheris.Mutate(data, most)
        )

    os.dup2(os.open(options.out / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
    flags = [f"-seed={options.seed}", "-max_len=10000", "-len_control=0", f"-artifact_prefix={options.out}/"]
    atheris.Setup(["fuzzing", str(corpus), *flags], search.run, custom_mutator=mutate)
    atheris.Fuzz()


def fails(function, *arguments):
    """Runs it in a process of its own."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    sys.exit(function(*arguments))


def run_stage(stage, options):
    instrumented = atheris.instrument_imports(include=["repairgym"]) if stage is guide else nullcontext()
    with instrumented, redirect_stderr(io.StringIO()):  # It names each module.
        known = importlib.import_module("fuzzing.targets").TARGETS
    if unknown := set(options.targets) - known.keys():
        return f"There is no target {min(unknown)}. Give any of {', '.join(known)}."
    return max(fails(stage, name, options) for name in options.targets or known)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="fuzzing", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time for each target")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 2**31))
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"), help="for finds and the corpus")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"Seed {options.seed}", flush=True)
    sys.exit(max(fails(run_stage, stage, options) for stage in (stretch, guide)))
