"""Kills, paced by a run's progress. Only a runner's own descendants and containers are ever a target."""

import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from docker.errors import APIError

from benchmarks.soak.leftovers import containers_of

CALM_EPISODES = 14
"""At the end of each run. A strike that fell due among them might find the run over."""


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
        self.hits, self.workers = Counter(), set()
        self._site, self._chance, self._engine = site, chance, engine
        self._due = {runner: [] for runner in runners}
        for turn, kind in enumerate(Counter(strikes).elements()):
            runner = runners[turn % len(runners)]
            self._due[runner].append((chance.uniform(0, runner.samples - CALM_EPISODES), kind))
        for due in self._due.values():
            due.sort()

    def advance(self):
        """A strike that finds no target is tried again."""
        for runner, due in self._due.items():
            for strike in [each for each in due[:3] if each[0] <= len(runner.reported)]:
                if runner.is_playing and self._strike(runner, strike[1]):
                    due.remove(strike)

    def _strike(self, runner, kind):
        if kind.startswith("runner "):  # The runner counts the hit, from its exit status.
            runner.stop(signal.Signals[kind.removeprefix("runner ")])
            return True
        hit = self._kill_container() if kind == "container" else self._kill_process(runner, kind)
        self.hits[kind] += hit
        return hit

    def _kill_container(self):
        with suppress(APIError, IndexError):  # The engine refuses unless the container is running.
            running = containers_of(self._engine, self._site, status="running")
            self._engine.kill(self._chance.choice(running))
            return True
        return False

    def _kill_process(self, runner, kind):
        targets = []
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(runner.pid).children(recursive=True):
                with suppress(psutil.Error, OSError):
                    if (found := _kind_of(process)) == "Ray worker":
                        self.workers.add(process.pid)
                    targets += [process] if found == kind else []
        with suppress(psutil.NoSuchProcess, IndexError):
            if (target := self._chance.choice(targets)).status() != psutil.STATUS_ZOMBIE:
                target.kill()
                return True
        return False
