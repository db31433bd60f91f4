"""Kills, pauses and damage, paced by a run's progress.

Only a runner's own descendants and containers, and the soak's own copy of the store, are ever a target.
"""

import hashlib
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from docker.errors import APIError

from benchmarks.soak.leftovers import containers_of
from repairgym.store.contents import LARGEST_CHUNK, compressed, decompressed

CALM_EPISODES = 14
"""At the end of each run. A strike that fell due among them might find the run over."""
_PAUSES = (1.5, 17, 0.3)
"""Seconds, in turn. The longest outlasts the tests' time limit."""
_SHELL_SNAPSHOTS = "scratch/*/layers/*/testbed/calc.sh"
_BLINDING = {b"not ok": b"ok    ", b"($1 - $2)": b"($1 + $2)"}
FLIPS = {
    "flipped chunk": ("home/*/contents/{chunk}", _BLINDING),
    "flipped manifest": ("home/*/layers/{snapshot}.json.zst", {b"testbed/c": b"testbed/k"}),
    "flipped unpacked source": ("scratch/*/layers/{snapshot}/testbed/*.sh", _BLINDING),
    "flipped unpacked program": ("scratch/*/layers/*/bin/mv", {b"\x7fELF": b"\x7fELG"}),
    "flipped results": ("home/*/results/*/runs/*.json", {b'"failed"': b'"passed"'}),
    "flipped image record": ("home/*/images/*.json", {b"check.sh": b"check.sj"}),
}
"""Where to change which bytes. Each change would turn verdicts of the shell task if it went unnoticed."""


def flip(path, changes):
    """Change bytes in place, keeping the file's time and, unless compressed, its size. Tell if any."""
    with suppress(OSError), path.open("r+b") as file:  # A runner may have removed it, or be running it.
        before, old = os.fstat(file.fileno()), file.read()
        new = plain = decompressed(old, LARGEST_CHUNK) or old
        for right, wrong in changes.items():
            new = new.replace(right, wrong)
        if new != plain:
            if plain != old:  # It keeps its old checksum, as after any accident.
                new = compressed(new)[:-4] + old[-4:]
                file.truncate(len(new))
            os.pwrite(file.fileno(), new, 0)
            os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
            return True
    return False


def _kind_of(process):
    if process.name() == "bwrap":
        return "bwrap"
    if process.name().startswith("ray::_Worker"):
        return "Ray worker"
    ids = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].partition("\n")[0].split()
    return "guest" if ids[1:][-1:] == ["1"] else None


class Chaos:
    def __init__(self, site, runners, strikes, chance, engine):
        """`strikes` says how often to strike in each way. The runners take turns."""
        self.hits, self.workers, self.killed = Counter(), set(), set()
        self._site, self._chance, self._engine = site, chance, engine
        self._paused = []
        self._due = {runner: [] for runner in runners}
        for turn, kind in enumerate(Counter(strikes).elements()):
            runner = runners[turn % len(runners)]
            self._due[runner].append((chance.uniform(0, runner.samples - CALM_EPISODES), kind))
        for due in self._due.values():
            due.sort()

    def advance(self):
        """A strike that finds no target is tried again."""
        self.resume(until=time.monotonic())
        for runner, due in self._due.items():
            for strike in [each for each in due[:3] if each[0] <= len(runner.reported)]:
                if runner.is_playing and self._strike(runner, strike[1]):
                    due.remove(strike)

    def _strike(self, runner, kind):
        if kind.startswith("runner "):  # The runner counts the hit, from its exit status.
            if kind == "runner SIGKILL":
                self.killed |= {runner.pid, *(x.pid for x in self._processes(runner, "Ray worker"))}
            runner.stop(signal.Signals[kind.removeprefix("runner ")])
            return True
        if kind in FLIPS:
            hit = self._flip(*FLIPS[kind])
        elif kind == "paused sandboxes":
            hit = self._pause(runner, _PAUSES[self.hits[kind] % len(_PAUSES)])
        else:
            hit = self._kill_container() if kind == "container" else self._kill_process(runner, kind)
        self.hits[kind] += hit
        return hit

    def _flip(self, pattern, changes):
        snapshots = {path.parent.parent.name for path in self._site.outside.glob(_SHELL_SNAPSHOTS)}
        chunks = set()
        for script in self._site.outside.glob(_SHELL_SNAPSHOTS.replace("calc.sh", "*.sh")):
            with suppress(OSError):
                chunks.add(hashlib.sha256(script.read_bytes()).hexdigest())
        patterns = {pattern.format(snapshot=x, chunk=f"{y[:2]}/{y[2:]}") for x in snapshots for y in chunks}
        return sum(flip(path, changes) for x in patterns for path in self._site.outside.glob(x)) > 0

    def _pause(self, runner, seconds):
        """Pause all containers, or all of a runner's sandboxes, or only the commands that run in those."""
        steps = []
        if self._engine:
            for container in containers_of(self._engine, self._site, status="running"):
                steps.append(
                    (partial(self._engine.pause, container), partial(self._engine.unpause, container))
                )
        else:
            with_guests = self._chance.random() < 0.5
            for guest in self._processes(runner, "guest"):
                with suppress(psutil.Error):
                    steps += [(x.suspend, x.resume) for x in [guest] * with_guests + guest.children(True)]
        before = len(self._paused)
        for pause, resume in steps:
            with suppress(psutil.Error, APIError):
                pause()
                self._paused.append((time.monotonic() + seconds, resume))
        return len(self._paused) > before

    def resume(self, until=float("inf")):
        for paused in [each for each in self._paused if each[0] <= until]:
            self._paused.remove(paused)
            with suppress(psutil.Error, APIError):
                paused[1]()

    def _kill_container(self):
        with suppress(APIError, IndexError):  # The engine refuses unless the container is running.
            running = containers_of(self._engine, self._site, status="running")
            self._engine.kill(self._chance.choice(running))
            return True
        return False

    def _processes(self, runner, kind):
        targets = []
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(runner.pid).children(recursive=True):
                with suppress(psutil.Error, OSError):
                    if (found := _kind_of(process)) == "Ray worker":
                        self.workers.add(process.pid)
                    targets += [process] if found == kind else []
        return targets

    def _kill_process(self, runner, kind):
        targets = self._processes(runner, kind)
        with suppress(psutil.NoSuchProcess, IndexError):
            if (target := self._chance.choice(targets)).status() != psutil.STATUS_ZOMBIE:
                target.kill()
                self.killed.add(target.pid)
                return True
        return False
