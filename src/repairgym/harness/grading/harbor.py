"""Grades the files that an agent left in a Harbor task, by the task's own script in a fresh sandbox.

A script can be wrong here, as when it needs a host that is out of reach. So a zero is believed only if the
task's solution earns more, and a pass only if doing nothing does not pass.
"""

import json
import math
import posixpath
import stat
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from repairgym.datasets.harbor import Artifact, has_own_verifier_image, variables_of
from repairgym.errors import BuildError, SandboxError
from repairgym.files import content_key
from repairgym.harness.grading.grader import TaskNotWorking
from repairgym.harness.harbor import ARTIFACTS, VERIFIER_LOGS, PreparedFolder, Unhealthy, files_of
from repairgym.images.filetree import MAX_DEPTH, File, FileTree, Folder, tree_of
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import (
    Sandbox,
    SandboxCrashed,
    SavedEntry,
    has_users,
    restore_changes,
    save_changes,
)
from repairgym.store.home import Store
from repairgym.store.scratch import check_layers
from repairgym.verdict import Verdict

_SOLUTION_SECONDS = 3600
_LOG_BYTES = 100_000
_LARGEST_SHOWN, _MOST_SHOWN = 200_000, 2_000_000
_SYSTEM_FOLDERS = ("/etc/", "/logs/", "/root/.", "/run/", "/solution/", "/tmp/", "/usr/", "/var/")
_FRESH_LOGS = (SavedEntry(VERIFIER_LOGS, 0, 0, b""), SavedEntry(VERIFIER_LOGS, stat.S_IFDIR | 0o777, 0, b""))
_FAILURE_SECONDS = 300
_failures: dict[tuple[Store, str], tuple["ScriptRun", float]] = {}
"""Runs of a solution that earned nothing, each with the time when it is tried again. The cause may pass."""


class ScriptRun(BaseModel):
    """What a task's script said of some files."""

    rewards: dict[str, float] = {}
    """The one that counts is `reward`. It is empty if the script wrote none."""
    problem: str = ""
    """Why there is no reward."""
    timed_out: bool = False
    lost_network: bool = False
    log: str = ""

    @property
    def reward(self) -> float:
        return self.rewards.get("reward", 0.0)

    @property
    def ending(self) -> str:
        lines = self.log[-2000:].strip().splitlines()[-20:]
        return "\n".join([self.problem or f"Its script gave {self.reward:g}.", *lines])


def grade_files(prepared: PreparedFolder, entries: Sequence[SavedEntry], *, cache: bool = True) -> Verdict:
    """Give the verdict, not yet rewarded, on a sandbox's changes."""
    prepared = _in_working_order(prepared, cache)
    run = run_script(prepared, entries)
    if run.lost_network and run.reward < 1:
        run = run_script(prepared, entries)
    name = prepared.task.instance_id
    if run.reward >= 1 and (idle := _baseline(prepared, cache, solved=False)).reward >= 1:
        raise TaskNotWorking(
            f"{name}: its script passes without any work, so a pass shows nothing. {idle.ending}"
        )
    if run.reward < 1:
        _check_failure_is_own(prepared, run, cache)
    return Verdict(
        name,
        "timeout" if run.timed_out else "resolved" if run.reward >= 1 else "unresolved",
        _diff(prepared, entries),
        "" if run.reward >= 1 else run.problem or f"The task's script gave {run.reward:g}.",
        log=run.log,
        script_only=True,
        script_rewards=run.rewards,
    )


def _check_failure_is_own(prepared: PreparedFolder, run: ScriptRun, cache: bool) -> None:
    """Raise if the task or the machine, and not the agent, may be why `run` did not pass."""
    name, solved = prepared.task.instance_id, prepared.has_solution
    is_doubtful = run.lost_network or run.timed_out
    if run.reward > 0 and not is_doubtful:
        return
    best = _baseline(prepared, cache, solved=solved)
    if not best.rewards or (solved and best.reward <= 0):
        tried = "its own solution" if solved else "the untouched files"
        raise TaskNotWorking(f"{name}: {tried} cannot be graded here, so a 0 shows nothing. {best.ending}")
    if run.timed_out or (run.lost_network and not best.lost_network):
        now = _run_solution(prepared) if solved else run_script(prepared, ())
        if now.timed_out or (now.reward < best.reward if solved else now.lost_network):
            raise SandboxError(
                f"{name}: its script no longer works as it did. Check the network and the load. {now.ending}"
            )


def fault_of(prepared: PreparedFolder, repeats: int) -> str:
    """Say why a task is not valid: its solution must pass each time, and doing nothing must not."""
    if not prepared.has_solution:
        return "It has no solution/solve.sh, so nothing shows that it can be solved."
    prepared = _in_working_order(prepared, cache=True)
    for _ in range(repeats):
        if (solved := _run_solution(prepared)).reward < 1:
            return f"Its own solution does not pass. {solved.ending}"
    if (idle := run_script(prepared, ())).reward >= 1:
        return f"Its script passes without any work. {idle.ending}"
    return ""


def _in_working_order(prepared: PreparedFolder, cache: bool) -> PreparedFolder:
    """Let the solution decide whether the verifier's entry point runs before the agent's changes or after.

    Before is as it happened. But a server that it starts, such as a database, may read its files only once.
    """
    if not (prepared.verifier.container.config.entrypoint and prepared.has_solution):
        return prepared
    if (usual := _baseline(prepared, cache, solved=True).reward) >= 1:
        return prepared
    other = replace(prepared, verifier=replace(prepared.verifier, restarts=True))
    return other if _baseline(other, cache, solved=True).reward > usual else prepared


def _baseline(prepared: PreparedFolder, cache: bool, *, solved: bool) -> ScriptRun:
    """Grade the solution, or else the untouched files. That is done once for a task, if it works."""
    assert prepared.task.harbor
    store, kind = Store.current(), f"results/{prepared.image.id}/scripts"
    verifier = prepared.verifier
    machine = (vars(verifier.limits), has_users(get_backend(verifier.backend)), verifier.restarts)
    key = content_key(
        prepared.task.harbor.digest, verifier.image.id, machine, prepared.environment.hosts, solved
    )

    def attempt() -> ScriptRun:
        if (store, key) not in _failures or _failures[store, key][1] < time.monotonic():
            for _ in range(2):
                run = _run_solution(prepared) if solved else run_script(prepared, ())
                if run.rewards and (run.reward > 0 if solved else not run.lost_network):
                    return run
            _failures[store, key] = run, time.monotonic() + _FAILURE_SECONDS
        raise LookupError(key)

    try:
        return store.once(kind, key, ScriptRun, attempt) if cache else attempt()
    except LookupError:
        return _failures[store, key][0]


def _run_solution(prepared: PreparedFolder) -> ScriptRun:
    settings = prepared.settings
    env = {"DEBIAN_FRONTEND": "noninteractive", **variables_of(settings.solution.env)}
    with closing(prepared.environment.start(files_of(prepared.task, "solution"))) as sandbox:
        try:
            timeout = settings.agent.timeout_sec or _SOLUTION_SECONDS
            result = sandbox.run(_executing("/solution/solve.sh"), timeout=timeout, env=env)
            entries, notes = save_changes(sandbox), _network_notes(sandbox)
        except SandboxCrashed as error:
            return ScriptRun(problem=f"The solution brought its sandbox down. {error}")
    run = run_script(prepared, entries)
    if result.exit_code or result.stopped_by:
        ending = (
            f"met the {result.stopped_by} limit" if result.stopped_by else f"exited with {result.exit_code}"
        )
        run.log = "\n".join(
            [run.log[-1000:], f"The solution {ending}:", result.output[-700:], *notes[0], *notes[1]]
        )
    if notes[0] and prepared.environment.hosts is not None:
        run.log += '\nIf the task allows that host, set `network` to "public".'
    if not has_users(get_backend(prepared.verifier.backend)):
        run.log += "\nThese sandboxes have only root. If the task needs other users, use the docker backend."
    return run


def _executing(script: str) -> str:
    return f"chmod +x {script}; {script}"


def _network_notes(sandbox: Sandbox) -> tuple[list[str], list[str]]:
    from repairgym.sandbox.relay import relay_of

    return relay.take_notes() if (relay := relay_of(sandbox)) else ([], [])


def run_script(prepared: PreparedFolder, entries: Sequence[SavedEntry]) -> ScriptRun:
    """Run tests/test.sh on an agent's changes, in a fresh sandbox. No process of the agent's is there."""
    settings, sandbox = prepared.settings.verifier, None
    has_tests = has_own_verifier_image(prepared.folder, prepared.settings)
    tests = [] if has_tests else files_of(prepared.task, "tests", prepared.verifier.image)
    try:
        given = _artifacts(prepared, entries) if settings.is_separate else entries
        with closing(prepared.verifier.start(given)) as sandbox:
            restore_changes(sandbox, [*_FRESH_LOGS, *tests])
            env, timeout = variables_of(settings.env), settings.timeout_sec
            result = sandbox.run(
                _executing("/tests/test.sh"), timeout=timeout, max_output=_LOG_BYTES, env=env
            )
            refusals, failures = _network_notes(sandbox)
            run = ScriptRun(log="\n".join([result.output, *refusals, *failures]), lost_network=bool(failures))
            if result.stopped_by:
                run.problem = f"The task's script met the {result.stopped_by} limit."
                run.timed_out = result.stopped_by == "time"
                return run
            try:
                run.rewards = _with_main_reward(_read_rewards(sandbox))
            except (ValueError, OverflowError, RecursionError) as error:
                run.problem = f"The task's script wrote no reward that can be read: {error}."
            return run
    except (SandboxCrashed, Unhealthy, OSError) as error:  # The agent's files can cause any of these.
        return ScriptRun(problem=f"The task's script could not be run on these files. {error}")
    finally:
        check_layers(sandbox)


def _read_rewards(sandbox: Sandbox) -> dict[str, float]:
    found: Any = None
    with suppress(OSError):
        found = json.loads(sandbox.read(f"{VERIFIER_LOGS}/reward.json")[:_LOG_BYTES])
    if found is None:
        try:
            found = float(sandbox.read(f"{VERIFIER_LOGS}/reward.txt")[:100])
        except OSError:
            raise ValueError(f"{VERIFIER_LOGS} has neither reward.json nor reward.txt") from None
    rewards = found if isinstance(found, dict) else {"reward": found}
    if not rewards or not all(isinstance(x, int | float) and abs(x) < math.inf for x in rewards.values()):
        raise ValueError("each must be a finite number")
    return {name: float(value) for name, value in rewards.items()}


def _with_main_reward(rewards: Mapping[str, float]) -> dict[str, float]:
    """Name the reward that counts. If the script does not, it is the mean of several shares."""
    if "reward" not in rewards and len(rewards) > 1 and not all(0 <= x <= 1 for x in rewards.values()):
        raise ValueError(f"none of {', '.join(rewards)} is named `reward`, and not all are from 0 to 1")
    return {"reward": fmean(rewards.values()), **rewards}


def _trees(prepared: PreparedFolder, entries: Sequence[SavedEntry]) -> tuple[FileTree, FileTree]:
    """Give the agent's files before and after its changes."""
    before = tree_of(Store.current(), prepared.image.layers)
    (after := before.copy()).apply_exactly(x for x in entries if x.path.count("/") <= MAX_DEPTH)
    return before, after


def _artifacts(prepared: PreparedFolder, entries: Sequence[SavedEntry]) -> list[SavedEntry]:
    """Give a separate verifier what the task names of the agent's files, and nothing else."""
    if hooks := prepared.settings.verifier.collect:
        with closing(replace(prepared.environment, hosts=()).start(entries)) as sandbox:
            for hook in hooks:
                sandbox.run(hook.command, timeout=hook.timeout_sec)
            entries = save_changes(sandbox)
    _, agent = _trees(prepared, entries)
    lower = tree_of(Store.current(), prepared.verifier.image.layers)
    tree = lower.copy()
    for artifact in (Artifact(source=ARTIFACTS), *prepared.settings.artifacts):
        path = posixpath.join(prepared.environment.workdir, artifact.source).rstrip("/")
        with suppress(BuildError):  # The agent made a loop of symlinks.
            if node := agent.get(top := agent.real_path(path)):
                tree.put(place := tree.real_path(path), node)
                for each, found in agent.walk(top):
                    if _is_left_out(posixpath.relpath(each, top), found, artifact.exclude):
                        tree.remove(posixpath.join(place, posixpath.relpath(each, top)))
    return list(tree.entries_above(lower))


def _is_left_out(path: str, node: File | Folder, patterns: Sequence[str]) -> bool:
    """Tell whether a part of an artifact is excluded, or is a symlink that could lead to the tests."""
    if isinstance(node, File) and node.is_symlink:
        target = node.read().decode(errors="replace")
        if target.startswith("/") or ".." in target.split("/"):
            return True
    names = (f"./{path}", *(path.split("/", at)[-1] for at in range(path.count("/") + 1)))
    return path != "." and any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _diff(prepared: PreparedFolder, entries: Sequence[SavedEntry]) -> str:
    """Show the changes to small text files in the working folder. It is for reading, and is not graded."""
    before, after = _trees(prepared, entries)
    top, changes, room = before.real_path(prepared.environment.workdir), [], _MOST_SHOWN
    for member in after.members_above(before):
        path = f"/{member.path}"
        name = posixpath.relpath(path, top)
        is_noise = {"..", ".git", "__pycache__"} & set(name.split("/"))
        if is_noise or (top == "/" and path.startswith(_SYSTEM_FOLDERS)) or stat.S_ISDIR(member.mode):
            continue
        for each in {**before.files(path), **after.files(path)}:
            sides = [tree.file(each) for tree in (before, after)]
            if (size := sum(x.size for x in sides if x)) <= min(_LARGEST_SHOWN, room):
                old, new = (x.blob() if x else None for x in sides)
                if not any(b"\0" in x.data for x in (old, new) if x):
                    changes.append(FileChange(posixpath.relpath(each, top), old, new))
                    room -= size + len(each) + 100
    return write_diff(changes)
