"""Applies a patch to a tree: all of it, forwards and once, or not at all.

A hunk's context must match the file exactly. Only its position may differ from the header's.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import merge

from repairgym.errors import PatchError
from repairgym.patches.changes import (
    MAX_PATH_BYTES,
    REGULAR,
    SYMLINK,
    Blob,
    FileChange,
    Tree,
    check_layout,
    checked_path,
    look_up,
    missing_file,
)
from repairgym.patches.diff import apply_delta, decode_block, delta_result_size, has_id
from repairgym.patches.lines import Budget, split_lines
from repairgym.patches.parse import GITLINK, BinaryBlock, FilePatch, Hunk, parse_patch

PLACEMENT_STEPS = 100_000_000
"""The most line comparisons that placing the hunks of one patch may take."""

# What trying one position costs, in line comparisons.
_TRY_STEPS = 50

MAX_CONTENT_BYTES = 128 * 2**20
"""The most that one patch may edit, copy or inflate, over all its files."""

# A delta is slower to run than to inflate, so its own bytes weigh more against that limit.
_DELTA_WEIGHT = 8
_ADVICE = "Diff from the original to the fix."


def _apply_hunks(
    text: str, hunks: Sequence[Hunk], *, is_original: bool, budget: Budget, mended: list[str]
) -> str:
    """Apply one file's hunks. `is_original` says that the patch was made from exactly this text."""
    if 0 < text.count("\n") == text.count("\r\n") and _lack_carriage_returns(hunks):
        hunks = [replace(hunk, old=_with_crlf(hunk.old), new=_with_crlf(hunk.new)) for hunk in hunks]
        mended.append("matched the file's CRLF line ends")
    if all(hunk.start is not None for hunk in hunks):
        hunks = sorted(hunks, key=lambda hunk: hunk.start or 0)

    file = _HunkLocator(split_lines(text), budget)
    result: list[str] = []
    done = 0
    for index, hunk in enumerate(hunks):
        if index and hunk == hunks[index - 1]:
            raise PatchError(f"{_describe(hunk)} is given twice. Remove one.")
        at = file.place(hunk, done, is_original)
        if hunk.may_be_cut and at + len(hunk.old) < len(file.lines):
            raise PatchError(f"{_describe(hunk)} is cut off before its end. Give the whole patch.")
        if hunk.start is not None and at != hunk.start:
            mended.append("moved a hunk to where its lines are")
        # Trailing context stays unconsumed, since the next hunk may share it.
        result += file.lines[done:at]
        result += hunk.new[: len(hunk.new) - hunk.trailing_context]
        done = at + len(hunk.old) - hunk.trailing_context
    result += file.lines[done:]
    if not all(line.endswith("\n") for line in result[:-1]):
        raise PatchError("a line without a newline would not be the last. Check the `\\ No newline` marks.")
    return "".join(result)


class _HunkLocator:
    def __init__(self, lines: list[str], budget: Budget) -> None:
        self.lines = lines
        self.budget = budget

    def place(self, hunk: Hunk, floor: int, is_original: bool) -> int:
        """Find the index, `floor` or later, at which the hunk's old lines begin."""
        last = len(self.lines) - len(hunk.old)
        stated = hunk.start
        anchored = is_original or hunk.trailing_context or (stated == last and hunk.leading_context)
        if anchored and stated is not None and floor <= stated <= last and self.matches_at(hunk.old, stated):
            return stated

        near = floor if stated is None else stated
        if not hunk.old:
            if not floor <= near <= last or (stated is None and self.lines):
                raise PatchError(f"{_describe(hunk)} has no place in the file. Give it context lines.")
            at = near
        elif stated is not None and self.ends_file(hunk) and last >= floor:
            at = last
        else:
            matches = self.find(hunk.old, near, floor)
            at = next(matches, -1)
            if at < 0:
                raise self.mismatch(hunk, near)
            if stated is None and next(matches, None) is not None:
                raise PatchError(
                    f"{_describe(hunk)} fits in several places. Give line numbers or more context."
                )
        if self.looks_applied(hunk, at, near):
            raise _already_applied(hunk)
        return at

    def ends_file(self, hunk: Hunk) -> bool:
        """Tell whether the hunk fits the file's end, which git assumes if it has only leading context."""
        last = len(self.lines) - len(hunk.old)
        return bool(hunk.leading_context) and not hunk.trailing_context and self.matches_at(hunk.old, last)

    def looks_applied(self, hunk: Hunk, at: int, near: int) -> bool:
        """Tell whether the new lines explain the file better than the old ones found at `at`."""
        if not hunk.old:
            return self.matches_at(hunk.new, at)
        # Additions at a hunk's edge leave its old lines in place, inside the new ones.
        growth = len(hunk.new) - len(hunk.old)
        if growth > 0 and (self.matches_at(hunk.new, at) or self.matches_at(hunk.new, at - growth)):
            return True
        if not hunk.new or hunk.start is None or at == near:
            return False
        for other in self.find(hunk.new, near, 0):
            if abs(other - near) >= abs(at - near):
                break
            if not at <= other <= at + len(hunk.old) - len(hunk.new):
                return True
        return False

    def matches_at(self, wanted: list[str], at: int) -> bool:
        if not self.budget.spend(_TRY_STEPS + len(wanted)):
            raise PatchError("the hunks take too long to place. Correct their line numbers.")
        return at >= 0 and self.lines[at : at + len(wanted)] == wanted

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for index, line in enumerate(self.lines):
            positions.setdefault(line, []).append(index)
        return positions

    def find(self, wanted: list[str], near: int, floor: int) -> Iterator[int]:
        """Yield each index where the lines occur, nearest first. As in git, the later one wins a tie."""
        rarest = min(range(len(wanted)), key=lambda index: len(self.positions.get(wanted[index], ())))
        places = self.positions.get(wanted[rarest], [])
        first = bisect_left(places, floor + rarest)
        middle = max(first, bisect_left(places, near + rarest))
        later = (places[index] - rarest for index in range(middle, len(places)))
        earlier = (places[index] - rarest for index in reversed(range(first, middle)))
        return (
            at for at in merge(later, earlier, key=lambda at: abs(at - near)) if self.matches_at(wanted, at)
        )

    def mismatch(self, hunk: Hunk, near: int) -> PatchError:
        if next(self.find(hunk.old, near, 0), None) is not None:
            return PatchError(
                f"{_describe(hunk)} overlaps or precedes the one before. Merge or reorder them."
            )
        if hunk.new and next(self.find(hunk.new, near, 0), None) is not None:
            return _already_applied(hunk)
        absent = next((line for line in hunk.old if line not in self.positions), None)
        cause = f"the file has no line {absent[:120]!r}" if absent else "its lines are not in that order"
        return PatchError(f"{_describe(hunk)} does not match: {cause}. Copy the lines from the file exactly.")


def _describe(hunk: Hunk) -> str:
    return "a hunk" if hunk.start is None else f"the hunk at line {hunk.start + 1}"


def _already_applied(hunk: Hunk) -> PatchError:
    return PatchError(
        f"{_describe(hunk)} is already applied, or reversed. Diff from the original to the fix."
    )


def _lack_carriage_returns(hunks: Sequence[Hunk]) -> bool:
    """Tell whether the hunks cannot match a CRLF file as they are, and hold no CRLF of their own."""
    return any(line.endswith("\n") for hunk in hunks for line in hunk.old) and not any(
        line.endswith("\r\n") for hunk in hunks for line in hunk.old + hunk.new
    )


def _with_crlf(lines: list[str]) -> list[str]:
    return [line.replace("\n", "\r\n") for line in lines]


@dataclass(frozen=True, slots=True)
class Applied:
    changes: tuple[FileChange, ...]
    """The files that really changed, sorted by path."""
    mended: tuple[str, ...]
    """The mistakes in the patch that were corrected."""
    left_out: tuple[str, ...] = ()
    """The paths that were skipped: submodules, and binary files whose content the patch lacks."""


def apply_patch(patch: str, tree: Tree) -> Applied:
    """Compute the changes that the patch makes to `tree`, which is left as it is. Raises PatchError."""
    parsed = parse_patch(patch)
    draft = _Draft(tree, parsed.files)
    for file in parsed.files:
        draft.apply(file)
    changes = draft.changes()
    check_layout(changes, tree)
    return Applied(changes, tuple(dict.fromkeys((*parsed.mended, *draft.mended))), tuple(draft.left_out))


class _Draft:
    """Holds the state of the tree while a patch is being applied."""

    def __init__(self, tree: Tree, files: Sequence[FilePatch]) -> None:
        self.tree = tree
        self.originals: dict[str, Blob | None] = {}
        self.written: dict[str, Blob | None] = {}
        # Git's renames are simultaneous: a file may take a name that is only given up further on.
        self.renamed_away = {checked_path(file.old_name) for file in files if file.renames}
        self.content_budget = Budget(MAX_CONTENT_BYTES)
        self.placement_budget = Budget(PLACEMENT_STEPS)
        self.mended: list[str] = []
        self.left_out: list[str] = []

    def original(self, path: str) -> Blob | None:
        if path not in self.originals:
            self.originals[path] = look_up(path, self.tree)
        return self.originals[path]

    def current(self, path: str) -> Blob | None:
        return self.written[path] if path in self.written else self.original(path)

    def changes(self) -> tuple[FileChange, ...]:
        touched = (FileChange(path, self.original(path), self.written[path]) for path in sorted(self.written))
        return tuple(change for change in touched if change.old != change.new)

    def apply(self, file: FilePatch) -> None:
        moves = file.renames or file.copies
        if GITLINK in (file.old_mode, file.new_mode) or (file.omits_binary and not file.deletes):
            self.left_out.append(checked_path(file.new_name) if moves else self.choose_path(file))
            return
        if moves:
            source, target = checked_path(file.old_name), checked_path(file.new_name)
            old = self.original(source) or self.current(source)
        else:
            source = target = self.choose_path(file)
            old = None if file.creates else self.current(source)
        # Some tools mark a new file only by a hunk that starts from nothing.
        from_nothing = not moves and [(hunk.start, hunk.old) for hunk in file.hunks] == [(0, [])]
        if old is None and not file.creates and (file.deletes or not from_nothing):
            raise missing_file(source, self.tree)
        vacated = target in self.renamed_away and target not in self.written
        if (file.creates or moves) and not vacated and self.current(target):
            raise PatchError(f"{target!r} already exists, so the patch may be already applied. {_ADVICE}")

        try:
            new = self.patched(file, old)
        except PatchError as error:
            raise PatchError(f"{source!r}: {error}") from None
        if file.renames and (source not in self.written or not self.original(source)):
            self.written[source] = None
        self.written[target] = new

    def choose_path(self, file: FilePatch) -> str:
        """Choose the path that the header's two names stand for, whichever prefixes they carry."""
        old, new = checked_path(file.old_name), checked_path(file.new_name)
        (old_prefix, _, old_rest), (new_prefix, _, new_rest) = old.partition("/"), new.partition("/")
        if file.old_name.startswith("a/") and file.new_name.startswith("b/"):
            old, new = checked_path(file.old_name[2:]), checked_path(file.new_name[2:])
            candidates = [new, old]
        else:
            self.mended.append("read paths without the a/ and b/ prefixes")
            if old_rest and old_rest == new_rest and old_prefix != new_prefix:
                candidates = [new_rest, new, old]
            else:
                candidates = [new, old]
                candidates += [name[2:] for name in (new, old) if name.startswith(("a/", "b/"))]
        if file.creates:
            return candidates[0]
        return next((path for path in candidates if self.current(path)), candidates[0])

    def patched(self, file: FilePatch, old: Blob | None) -> Blob | None:
        mode = _new_mode(file, old)
        data = self.new_content(file, old)
        if file.deletes:
            if data:
                raise PatchError(f"the patch deletes it, but does not account for all its content. {_ADVICE}")
            return None
        if mode == SYMLINK and (not 0 < len(data) <= MAX_PATH_BYTES or b"\0" in data):
            raise PatchError("the symlink's target is empty, too long or holds a NUL. Give it a path.")
        return Blob(data, mode)

    def new_content(self, file: FilePatch, old: Blob | None) -> bytes:
        data = old.data if old else b""
        self.spend_content(len(data))
        is_original = old is None or has_id(data, file.old_id)
        if not is_original and has_id(data, file.new_id):
            raise PatchError(f"the change is already applied, or reversed. {_ADVICE}")
        if file.hunks:
            text = _apply_hunks(
                data.decode(errors="surrogateescape"),
                file.hunks,
                is_original=is_original,
                budget=self.placement_budget,
                mended=self.mended,
            )
            return text.encode(errors="surrogateescape")
        if file.binary:
            # With no context to match, only the id shows that this is the right file.
            if not is_original:
                raise PatchError(f"the binary patch is for other content than this file's. {_ADVICE}")
            data = self.inflated(file.binary, data)
            if file.new_id.strip("0") and not has_id(data, file.new_id):
                raise PatchError("the binary patch does not give the content that it names. Write it again.")
            return data
        if file.deletes and is_original:
            return b""
        if file.omits_binary:
            raise PatchError(f"the patch deletes other content than this file's. {_ADVICE}")
        if file.creates and file.new_id and not has_id(b"", file.new_id):
            raise PatchError("the new file's content is missing. Add its hunk.")
        return data

    def inflated(self, block: BinaryBlock, base: bytes) -> bytes:
        self.spend_content(block.size * (_DELTA_WEIGHT if block.is_delta else 1))
        try:
            data = decode_block(block.lines, block.size)
            if not block.is_delta:
                return data
            self.spend_content(delta_result_size(data))
            return apply_delta(data, base)
        except ValueError as error:
            raise PatchError(f"the binary patch is damaged ({error}). Write it again.") from None

    def spend_content(self, size: int) -> None:
        if not self.content_budget.spend(size):
            raise PatchError(
                f"the patch's files are over the limit of {MAX_CONTENT_BYTES >> 20} MiB in all. "
                "Leave generated files out of it."
            )


def _new_mode(file: FilePatch, old: Blob | None) -> int:
    if old is None:
        return file.new_mode or REGULAR
    if any((mode == SYMLINK) != (old.mode == SYMLINK) for mode in (file.old_mode, file.new_mode) if mode):
        raise PatchError("the patch mistakes a symlink for a file, or the reverse. Delete it and create it.")
    only_mode = not (file.hunks or file.binary or file.renames or file.copies)
    if only_mode and file.old_mode != file.new_mode == old.mode:
        raise PatchError(f"the change of mode is already applied, or reversed. {_ADVICE}")
    return file.new_mode or old.mode
