"""Finds what an agent changed in the repository. It reads only changed files, and ignores `.git`."""

import errno
import heapq
import posixpath
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from repairgym.errors import PatchError
from repairgym.harness.prepare import PreparedTask
from repairgym.images.snapshot import Baseline, blob_of
from repairgym.patches.changes import Blob, FileChange, checked_path
from repairgym.patches.parse import MAX_PATCH_CHARACTERS
from repairgym.sandbox.protocol import MAX_FILE_BYTES, REPO_ROOT, Entry, Sandbox, SavedEntry
from repairgym.store.scratch import check_layers

_NEW_BYTES, _NEW_LINES, _NEW_FILES = 8 << 20, 400_000, 10_000
"""What new files may hold in all, which leaves the rest of a patch's limits to the edits."""


class WorkspaceDiff(NamedTuple):
    changes: list[FileChange]
    left_out: tuple[str, ...]
    """New files for which a patch has no room."""


class _NewFiles:
    """Keeps as many new files as fit. Those in new top folders are dropped first, and then the largest."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._bytes, self._lines = baseline, 0, 0
        self.kept: list[tuple[bool, int, str, Blob]] = []
        self.left_out: list[str] = []

    def add(self, path: str, blob: Blob) -> None:
        is_among_old = "/" not in path or path.partition("/")[0] in self._baseline.children
        heapq.heappush(self.kept, (is_among_old, -len(blob.data), path, blob))
        self._count(blob, 1)
        while self._bytes > _NEW_BYTES or self._lines > _NEW_LINES or len(self.kept) > _NEW_FILES:
            *_, path, blob = heapq.heappop(self.kept)
            self._count(blob, -1)
            self.left_out.append(path)

    def _count(self, blob: Blob, sign: int) -> None:
        self._bytes += sign * len(blob.data)
        self._lines += sign * blob.data.count(b"\n")


def workspace_changes(sandbox: Sandbox, prepared: PreparedTask) -> WorkspaceDiff:
    """Read a sandbox's changes. Raises PatchError if the edits to tracked files are too large for a patch."""
    try:
        entries = sandbox.changes(REPO_ROOT, contents=False)
        return _changes(entries, lambda x: _read(sandbox, x.path), prepared.baseline, prepared.reference)
    finally:
        check_layers(sandbox)  # The agent may have worked on damaged files, or copied them into its patch.


def snapshot_changes(
    entries: Iterable[SavedEntry], baseline: Baseline, reference: Iterable[FileChange] = ()
) -> WorkspaceDiff:
    """Read the changes from a snapshot, which needs no sandbox."""
    inside = {entry.path: entry for entry in entries if f"{entry.path}/".startswith(f"{REPO_ROOT}/")}

    def read(entry: Entry) -> bytes:
        if len(data := inside[entry.path].data) > MAX_FILE_BYTES:
            raise _too_large()
        return bytes(data)

    listed = (x._replace(data=b"") if stat.S_ISREG(x.mode) else x for x in inside.values())
    return _changes((entry.loaded() for entry in listed), read, baseline, reference)


def _changes(
    entries: Iterable[Entry],
    read: Callable[[Entry], bytes | None],
    baseline: Baseline,
    reference: Iterable[FileChange],
) -> WorkspaceDiff:
    # A fix may add a file that the project's own rules ignore.
    wanted = {change.path for change in reference}
    after: dict[str, Blob | None] = {}
    room, new = MAX_PATCH_CHARACTERS, _NewFiles(baseline)

    def contents(entry: Entry) -> Blob | None:
        data = read(entry) if stat.S_ISREG(entry.mode) else entry.data
        return None if data is None else blob_of(entry.mode, data)

    for entry in entries:
        path = entry.path.removeprefix(REPO_ROOT).removeprefix("/")
        if stat.S_ISDIR(entry.mode):
            names = set(entry.data.decode(errors="surrogateescape").split("\0"))
            gone = [posixpath.join(path, name) for name in baseline.children.get(path, set()) - names]
            after |= dict.fromkeys(file for name in gone for file in baseline.files_at(name))
            if path in baseline:
                after[path] = None
            continue
        after |= dict.fromkeys(baseline.files_at(path))
        if path in baseline or path in wanted:
            after[path] = blob = contents(entry)
            if (room := room - len(blob.data if blob else b"") - len(path)) < 0:
                raise _too_large()
        elif _may_be_patched(path) and not baseline.ignores(path):
            try:
                if blob := contents(entry):
                    new.add(path, blob)
            except PatchError:
                new.left_out.append(path)
    after |= {path: blob for *_, path, blob in new.kept}
    changes = [
        FileChange(path, old, blob) for path, blob in after.items() if (old := baseline.get(path)) != blob
    ]
    return WorkspaceDiff(sorted(changes, key=lambda x: x.path), tuple(sorted(new.left_out)))


def _may_be_patched(path: str) -> bool:
    try:
        return checked_path(path) == path
    except PatchError:
        return False


def _read(sandbox: Sandbox, path: str) -> bytes | None:
    try:
        try:
            return sandbox.read(path)
        except PermissionError:
            sandbox.run(f"chmod -R u+rX {REPO_ROOT}", timeout=60)
            return sandbox.read(path)
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise _too_large() from error
        return None  # A background job has removed or replaced it.


def _too_large() -> PatchError:
    return PatchError(
        f"The changed files hold over {MAX_PATCH_CHARACTERS >> 20} MB. Keep large files in /tmp."
    )
