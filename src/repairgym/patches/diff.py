"""Writing changes as a patch that `git apply` reproduces byte for byte."""

from collections.abc import Iterable, Iterator

from repairgym.patches.binary import encode_block, object_id
from repairgym.patches.budget import Budget
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.lines import LINE_STEPS, TrimmedMatcher, split_lines
from repairgym.patches.paths import quote_name


def write_diff(changes: Iterable[FileChange]) -> str:
    """A git-format patch, sorted by path.

    It is valid UTF-8 without NULs, so that it survives JSON and Parquet: a file that is not
    is written as a binary patch.
    """
    budget = Budget(LINE_STEPS)
    parts: list[str] = []
    for change in sorted(changes, key=lambda change: change.path.encode(errors="surrogateescape")):
        path, old, new = change.path, change.old, change.new
        if old and new and (old.mode == SYMLINK) != (new.mode == SYMLINK):
            # Git has no form for a change of type but a deletion and a creation.
            parts += _section(path, old, None, budget)
            parts += _section(path, None, new, budget)
        elif old != new:
            parts += _section(path, old, new, budget)
    return "".join(parts)


def _section(path: str, old: Blob | None, new: Blob | None, budget: Budget) -> Iterator[str]:
    old_name, new_name = quote_name(f"a/{path}"), quote_name(f"b/{path}")
    yield f"diff --git {old_name} {new_name}\n"
    kept_mode = ""
    if old and new:
        if old.mode == new.mode:
            kept_mode = f" {old.mode:o}"
        else:
            yield f"old mode {old.mode:o}\nnew mode {new.mode:o}\n"
        if old.data == new.data:
            return
    elif new:
        yield f"new file mode {new.mode:o}\n"
    elif old:
        yield f"deleted file mode {old.mode:o}\n"

    old_id, new_id = (object_id(blob.data) if blob else "0" * 40 for blob in (old, new))
    old_text, new_text = _as_text(old), _as_text(new)
    if old_text is None or new_text is None:
        data = new.data if new else b""
        yield f"index {old_id}..{new_id}{kept_mode}\n"
        yield f"GIT binary patch\nliteral {len(data)}\n{encode_block(data)}\n"
        return

    yield f"index {old_id[:10]}..{new_id[:10]}{kept_mode}\n"
    if old_text != new_text:
        name_end = "\t" if " " in path else ""
        yield f"--- {old_name + name_end if old else '/dev/null'}\n"
        yield f"+++ {new_name + name_end if new else '/dev/null'}\n"
        for header, lines in TrimmedMatcher(split_lines(old_text), split_lines(new_text), budget).hunks():
            yield header + "\n"
            for line in lines:
                yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


def _as_text(blob: Blob | None) -> str | None:
    if blob is None:
        return ""
    try:
        return None if b"\0" in blob.data else blob.data.decode()
    except UnicodeDecodeError:
        return None
