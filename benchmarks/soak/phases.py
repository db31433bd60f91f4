"""The soak's phases. In each, two runners play at once on one store while they are struck."""

import math
import os
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

import psutil
from docker.errors import APIError

from benchmarks.soak import disk, subjects
from benchmarks.soak.chaos import CALM_EPISODES, FLIPS, Chaos
from benchmarks.soak.checking import Findings, check_run
from benchmarks.soak.leftovers import containers_of, leftovers, living_descendants, reap_orphans
from benchmarks.soak.runners import Runner
from benchmarks.soak.site import Site
from repairgym.sandbox.docker import connect
from repairgym.store.home import Store
from repairgym.store.layers import unpacked_size

_FEWEST_EPISODES = 2 * (CALM_EPISODES + 2)
_LIMITS = {"shell": "grading_timeout = 15", "pytest": "test_timeout = 15"}
_FULL = "full disk"
_SPARE_BYTES = (0, 8 << 10, 600 << 10)
"""What each filling of the disk leaves free."""
_ERRORS_WHILE_FULL = 4


@dataclass(frozen=True)
class Phase:
    share: int
    """Of 1,000 episodes."""
    every: dict[str, int]
    """For each kind of strike, the episodes between two of them. Each happens at least once."""
    subject: str = "shell"
    backend: str = "native"
    on_ray: bool = False
    """The first runner starts a cluster, and takes all the strikes. The second joins in once that plays."""


def _each(episodes, *kinds):
    return dict.fromkeys(kinds, episodes)


_STOPS = ("runner SIGKILL", "runner SIGTERM", "runner SIGINT")
_KILL, _PAUSE = _STOPS[0], "paused sandboxes"
PHASES = {
    "native": Phase(755, {"guest": 40, "bwrap": 80, _PAUSE: 150} | _each(1500, *_STOPS) | {_KILL: 500}),
    "damage": Phase(100, _each(100, *FLIPS) | {"guest": 80, _KILL: 100}),
    "pytest": Phase(20, {"guest": 15, "bwrap": 40, _PAUSE: 15, _KILL: 100}, subject="pytest"),
    "docker": Phase(20, {"container": 10, _PAUSE: 15} | _each(200, *_STOPS) | {_KILL: 50}, backend="docker"),
    "ray": Phase(45, {"guest": 40, "Ray worker": 100, _KILL: 500}, on_ray=True),
    "disk": Phase(60, {"guest": 40, _FULL: 200, _KILL: 300}),
}


@dataclass
class PhaseResult:
    findings: Findings
    strikes: Counter
    """Those that hit."""
    counts: dict[str, int] = field(default_factory=dict)


def split(episodes, names):
    """Each phase's episodes. The largest takes what rounding leaves."""
    whole = sum(PHASES[name].share for name in names)
    sizes = {name: max(_FEWEST_EPISODES, episodes * PHASES[name].share // whole) for name in names}
    largest = max(sizes, key=sizes.get)
    return sizes | {largest: max(_FEWEST_EPISODES, sizes[largest] + episodes - sum(sizes.values()))}


def run_phase(name, episodes, seed, folder):
    phase, chance = PHASES[name], random.Random(f"{seed} {name}")
    task, image, before = subjects.build(phase.subject, folder / name)
    started = os.times()
    strikes = {kind: math.ceil(episodes / every) for kind, every in phase.every.items()}
    with ExitStack() as stack:
        place = folder / ("damaged" if strikes.keys() & FLIPS.keys() else "site")
        site, holder = Site(place, place), None
        if fillings := strikes.pop(_FULL, 0):
            # With much room to spare, the runners could finish in the time that it takes to fill it.
            size = _room_for(image) + (48 << 20) + episodes * (64 << 10)
            site, holder = stack.enter_context(disk.small_disk(folder / "tmpfs", size))
        site.stock(image)
        engine = stack.enter_context(connect()) if phase.backend == "docker" else None
        if engine and not engine.images(image.tag):
            stack.callback(_unload, engine, image.tag)
        stack.callback(_clear, site, engine, holder)

        runners = []
        for side, samples in (("a", episodes // 2), ("b", episodes - episodes // 2)):
            own = task.model_copy(update={"instance_id": f"{phase.subject}.{seed}.{name}-{side}"})
            executor = "ray" if phase.on_ray and not runners else "local"
            options = ("--backend", phase.backend, "--executor", executor, "--workers", "3")
            runner = Runner(site, folder, own, samples, options, _LIMITS[phase.subject])
            runners.append(stack.enter_context(closing(runner)))
        chaos = Chaos(site, runners[:1] if phase.on_ray else runners, strikes, chance, engine)
        filler, cached = _Filler(site, runners, fillings), site.cached_results()
        stack.callback(chaos.resume)
        together = _play(name, runners, chaos, filler, holder)
        chaos.resume()

        pids = [*chaos.workers, *(pid for runner in runners for pid in runner.pids)]
        findings = Findings()
        findings.faults["runner failures"] = [fault for runner in runners for fault in runner.faults]
        left = leftovers(site, pids, engine, holder, killed=chaos.killed)
        findings.faults |= {f"leftover {kind}": found for kind, found in left.items()}
        for runner in runners:
            check_run(runner, before, findings)
        counts = {
            "reported": sum(len(runner.reported) for runner in runners),
            "reported while both runners ran": together,
            "commands": sum(len(runner.pids) for runner in runners),
            "CPU seconds, the Docker engine aside": round(sum(os.times()[:4]) - sum(started[:4])),
            "test runs": site.cached_results() - cached + findings.outcomes["timeout"],
        }
    hits = sum((runner.stops for runner in runners), chaos.hits + Counter({_FULL: filler.hits}))
    return PhaseResult(findings, hits, counts)


def _room_for(image):
    """Gives the bytes that an image takes, stored and unpacked."""
    store = Store.current()
    chunks = {digest for layer in image.layers for digest in store.chunks(layer)}
    files = [*map(store.layer_file, image.layers), *map(store.contents.file, chunks)]
    return sum(os.stat(file).st_blocks * 512 for file in files) + sum(
        unpacked_size(store.members(layer)) for layer in image.layers
    )


def _play(name, runners, chaos, filler, holder):
    """Gives how many episodes were reported while both runners ran."""
    done = together = 0
    first, total = runners[0], sum(runner.samples for runner in runners)
    while not all(runner.is_over for runner in runners):
        time.sleep(0.05)
        were_together = all(runner.pid for runner in runners)
        for runner in runners:
            waits = PHASES[name].on_ray and runner is not first and not (first.reported or first.is_over)
            runner.advance(may_start=filler.may_start(runner) and not waits)
        reap_orphans(but=[holder, *(pid for runner in runners for pid in runner.pids[-1:])])
        chaos.advance()
        filler.advance()
        earlier, done = done, sum(len(runner.reported) for runner in runners)
        together += (done - earlier) * were_together
        if 10 * done // total > 10 * earlier // total:
            print(f"{name}: {done} of {total}", file=sys.stderr)
    return together


class _Filler:
    """Fills the disk at even steps. It stays full until each runner has met errors, or has twice given up."""

    def __init__(self, site, runners, fillings):
        self.hits = 0
        self._site, self._runners = site, runners
        total = sum(runner.samples for runner in runners)
        self._due = [0.7 * total * (number + 1) / (fillings + 1) for number in range(fillings)]
        self._when_filled = None

    def may_start(self, runner):
        return not self._when_filled or len(runner.pids) == self._when_filled[runner][0]

    def advance(self):
        runners = self._runners
        is_due = self._due and sum(len(runner.reported) for runner in runners) >= self._due[0]
        if self._when_filled:
            disk.fill(self._site, _SPARE_BYTES[len(self._due) % len(_SPARE_BYTES)])
            if all(self._has_suffered(runner) or runner.is_over for runner in runners):
                self.hits += any(map(self._has_suffered, runners))
                self._when_filled = None
                disk.free(self._site)
        elif is_due and all(runner.is_playing or runner.is_over for runner in runners):
            self._when_filled = {runner: (len(runner.pids), runner.errors_reported) for runner in runners}
            self._due.pop(0)

    def _has_suffered(self, runner):
        starts, errors = self._when_filled[runner]
        gave_up = len(runner.pids) > starts and not (runner.pid or runner.is_over)
        return gave_up or runner.errors_reported >= errors + _ERRORS_WHILE_FULL


def _clear(site, engine, holder):
    """A phase that has found leftovers, or was interrupted, does not pass them on."""
    for process in living_descendants(but=[holder]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for container in containers_of(engine, site) if engine else ():
        with suppress(APIError):
            engine.remove_container(container, force=True)


def _unload(engine, tag):
    with suppress(APIError):
        engine.remove_image(tag)
