"""Applying a patch to a tree: all of it, forwards and once, or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.errors import PatchError
from repairgym.patches.binary import apply_delta, decode_block, delta_result_size, has_id
from repairgym.patches.budget import Budget
from repairgym.patches.changes import REGULAR, SYMLINK, Blob, FileChange, Tree
from repairgym.patches.parse import GITLINK, BinaryBlock, FilePatch, parse_patch
from repairgym.patches.paths import MAX_PATH_BYTES, check_layout, checked_path, look_up, missing_file
from repairgym.patches.placement import PLACEMENT_STEPS, apply_hunks

MAX_CONTENT_BYTES = 128 * 2**20
"""All the files that one patch edits, copies or inflates."""

# A delta is slower to run than to inflate, so its own bytes weigh more against that limit.
_DELTA_WEIGHT = 8
_ADVICE = "Diff from the original to the fix."


@dataclass(frozen=True, slots=True)
class Applied:
    changes: tuple[FileChange, ...]
    """Sorted by path. Each one changes something."""
    mended: tuple[str, ...]
    """What had to be put right in the patch."""
    left_out: tuple[str, ...] = ()
    """The submodules that it names, and the binary files whose content it lacks."""


def apply_patch(patch: str, tree: Tree) -> Applied:
    """What the patch does to `tree`, which stays as it is. Raises PatchError with the reason."""
    parsed = parse_patch(patch)
    draft = _Draft(tree, parsed.files)
    for file in parsed.files:
        draft.apply(file)
    changes = draft.changes()
    check_layout(changes, tree)
    return Applied(changes, tuple(dict.fromkeys((*parsed.mended, *draft.mended))), tuple(draft.left_out))


class _Draft:
    """The tree part-way through a patch."""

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
        """The path that the header's two names stand for, whichever prefixes they carry."""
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
            text = apply_hunks(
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
