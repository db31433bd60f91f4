"""What an agent changed in the repository. Only changed files are read, and its `.git` plays no part."""

import errno
import posixpath
import stat
from collections.abc import Callable, Iterable

from repairgym.errors import PatchError
from repairgym.harness.prepare import PreparedTask
from repairgym.images.baseline import Baseline
from repairgym.images.snapshot import blob_of
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.parse import MAX_PATCH_CHARACTERS
from repairgym.patches.paths import checked_path
from repairgym.sandbox.protocol import REPO_ROOT, Entry, Sandbox


def workspace_changes(sandbox: Sandbox, prepared: PreparedTask) -> list[FileChange]:
    """Raises PatchError if there is more than a patch may hold."""
    entries = sandbox.changes(REPO_ROOT, contents=False)
    return _changes(entries, lambda entry: _read(sandbox, entry.path), prepared.baseline, prepared.reference)


def snapshot_changes(
    entries: Iterable[Entry], baseline: Baseline, reference: Iterable[FileChange] = ()
) -> list[FileChange]:
    """The same from a snapshot, which needs no sandbox."""
    inside = (entry for entry in entries if f"{entry.path}/".startswith(f"{REPO_ROOT}/"))
    return _changes(inside, lambda entry: entry.data, baseline, reference)


def _changes(
    entries: Iterable[Entry],
    read: Callable[[Entry], bytes | None],
    baseline: Baseline,
    reference: Iterable[FileChange],
) -> list[FileChange]:
    # A fix may add a file that the project's own rules ignore.
    wanted = {change.path for change in reference}
    after: dict[str, Blob | None] = {}
    room = MAX_PATCH_CHARACTERS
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
        if path in baseline or path in wanted or (_may_be_patched(path) and not baseline.ignores(path)):
            data = read(entry) if stat.S_ISREG(entry.mode) else entry.data
            after[path] = None if data is None else blob_of(entry.mode, data)
            if (room := room - len(data or b"") - len(path)) < 0:
                raise _too_large()
    return [FileChange(path, old, new) for path, new in after.items() if (old := baseline.get(path)) != new]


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
