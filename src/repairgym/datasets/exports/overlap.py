"""Telling whether a task is one of a benchmark's, whatever it is called."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.files import content_key
from repairgym.task import Task

_FILE_HEADER = re.compile(r"^--- (.*)\n\+\+\+ (.*)\n", re.MULTILINE)
_SHORTEST_HASH = 7


def repository_name(project: str) -> str:
    """Without owner or host: some sets leave them out, and a fork or a release has the same code."""
    name = re.split(r"[/:]", project.lower().rstrip("/").removesuffix(".git").rstrip("/"))[-1]
    # SWE-smith's mirrors are called OWNER__NAME.COMMIT.
    name = re.sub(r"^.+__(.+?)(\.[0-9a-f]{8})?$", r"\1", name)
    return re.sub(r"[-_.]+", "-", name)


class Benchmarks:
    def __init__(self, sources: Iterable[TaskSource]) -> None:
        self._ids: set[str] = set()
        self._marks: set[str] = set()
        for source in sources:
            for task in load_tasks(source):
                self._ids.add(task.instance_id.lower())
                self._marks.update(_marks(task))

    def has_id(self, instance_id: str) -> bool:
        return instance_id.lower() in self._ids

    def overlap(self, task: Task) -> bool:
        return not self._marks.isdisjoint(_marks(task))


def _marks(task: Task) -> Iterator[str]:
    """Two tasks that share any of these are taken for one bug."""
    repository = repository_name(task.project)
    # File by file, since sets differ in whether a fix includes its change log and documentation.
    for change in _changes(task.patch or ""):
        yield content_key(repository, "fix", change)
    if task.release_fix:
        splices = [splice.model_dump() for splice in task.release_fix.fix]
        yield content_key(repository, "release", task.location.partition("#")[0], splices)
    if task.base_commit:
        # Many injected bugs share a commit, and each is a task of its own.
        commit = re.sub(rf"^([0-9a-f]{{{_SHORTEST_HASH}}})[0-9a-f]*", r"\1", task.base_commit.lower())
        bug = sorted(_changes(task.bug_patch))
        yield content_key(repository, "commit", commit, bug)
        # A whole hash names its repository, whatever a clone of it is called.
        if re.fullmatch("[0-9a-f]{40,64}", task.base_commit):
            yield content_key("commit", task.base_commit, bug)
    if not task.bug_patch and (words := task.problem_statement.split()):
        yield content_key(repository, "statement", words)


def _changes(patch: str) -> Iterator[tuple[str, list[str]]]:
    """Each file's name with its added and removed lines, whatever their place, context or spacing."""
    parts = _FILE_HEADER.split(patch)[1:]
    for old, new, hunks in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        path = (old if new.startswith("/dev/null") else new).partition("\t")[0].strip()
        changed = ("".join(line.split()) for line in hunks.split("\n") if line.startswith(("+", "-")))
        if lines := sorted(line for line in changed if len(line) > 1):
            yield posixpath.basename(path), lines
