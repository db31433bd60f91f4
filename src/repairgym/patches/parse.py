"""Reads a patch in git's format or `diff -u`'s, and mends the mistakes that models make in writing one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from repairgym.errors import PatchError
from repairgym.patches.changes import EXECUTABLE, QUOTED_NAME, REGULAR, SYMLINK, unquote_name

_HEADER = re.compile(r"@@ -([0-9]{1,12})(?:,([0-9]{1,12}))? \+[0-9]{1,12}(?:,([0-9]{1,12}))? @@")
_LIST_ITEM_OR_RULE = re.compile(r"- \S|-{3,}$|-- $")
_MAIL_SIGNATURE = "-- "
_FENCES = ("```", "~~~")

MAX_PATCH_CHARACTERS = 32 * 2**20
MAX_PATCH_LINES = 1_000_000
MAX_PATCH_FILES = 50_000
GITLINK = 0o160000

_GIT_FIELD = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|(?:rename|copy) (?:from|to)"
    r"|(?:dis)?similarity index|index) (.*)"
)
_INDEX = re.compile(r"([0-9a-f]{7,64})\.\.([0-9a-f]{7,64})(?: ([0-7]{6}))?")
_BINARY_BLOCK = re.compile(r"(literal|delta) ([0-9]{1,18})")
_BINARY_NOTICE = re.compile(r"Binary files (?=.* differ$)(.*?) and (.*) differ")
_TIMESTAMP = re.compile(r" [0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:.]{8,18}(?: [-+][0-9]{4})?$")
# `diff -N` dates a missing file to 1970, in local time.
_EPOCH = re.compile(r"\s(?:1970-01-01|1969-12-31) [0-9]{2}:[0-9]{2}:00(?:\.0+)? [-+][0-9]{4}$")
_MODES = {"100644": REGULAR, "100664": REGULAR, "100755": EXECUTABLE, "120000": SYMLINK, "160000": GITLINK}


# Reading one hunk, whose header may have the wrong counts.


@dataclass(frozen=True, slots=True)
class Hunk:
    """Lines before and after, context included, each with its line end."""

    start: int | None
    """Index of the first old line in the file; None if the header has no numbers."""
    old: list[str]
    new: list[str]
    leading_context: int
    trailing_context: int
    may_be_cut: bool
    """The patch ends amid this hunk's changes, short of the lines that its header promises."""


def _starts_file(lines: Sequence[str], at: int) -> bool:
    """Tell whether a file's header begins at `lines[at]`."""
    if lines[at].startswith("--- "):
        return at + 2 < len(lines) and lines[at + 1].startswith("+++ ") and lines[at + 2].startswith("@@")
    return lines[at].startswith("diff --git ")


def _read_hunk(lines: Sequence[str], at: int, mended: list[str]) -> tuple[Hunk, int]:
    """Read the hunk whose header is `lines[at]`, and return it with the index of the next line."""
    header = _HEADER.match(lines[at])
    if lines[at].startswith("@@@"):
        raise PatchError(
            f"Patch line {at + 1}: a merge's combined diff cannot apply. Diff against one parent."
        )
    counts = (int(header[2] or 1), int(header[3] or 1)) if header else None
    end = _end_by_counts(lines, at + 1, *counts) if counts else None
    if end is None or not _nothing_follows(lines, end):
        end = _end_by_signs(lines, at + 1)
        _refuse_stray_changes(lines, end)
        mended.append("corrected a hunk's line counts" if header else "placed a hunk without line numbers")
    elif end < len(lines) and lines[end] not in ("", _MAIL_SIGNATURE):
        _refuse_stray_changes(lines, end)
    # If the counts are too high, they may have taken in the empty lines before some prose.
    last = next(index for index in reversed(range(at, end)) if lines[index])
    if lines[last].startswith(" "):
        end = last + 1

    old: list[str] = []
    new: list[str] = []
    signs = []
    for index in range(at + 1, end):
        sign, text = lines[index][:1] or " ", lines[index][1:]
        if sign == "\\":
            continue
        if not (index + 1 < end and lines[index + 1].startswith("\\")):
            text += "\n"
        signs.append(sign)
        if sign != "+":
            old.append(text)
        if sign != "-":
            new.append(text)
    shape = "".join(signs)
    if not shape.strip():
        raise PatchError(f"Patch line {at + 1}: the hunk changes nothing. Begin changed lines with - or +.")
    # An empty range is numbered by the line before it.
    start = max(int(header[1]) - bool(old), 0) if header else None
    leading, trailing = len(shape) - len(shape.lstrip()), len(shape) - len(shape.rstrip())
    is_short = counts is not None and len(old) + len(new) < sum(counts)
    return Hunk(start, old, new, leading, trailing, is_short and not trailing and end == len(lines)), end


def _end_by_counts(lines: Sequence[str], at: int, old_left: int, new_left: int) -> int | None:
    has_context = False
    while old_left or new_left:
        sign = (lines[at][:1] or " ") if at < len(lines) else None
        if sign not in (" ", "-", "+", "\\"):
            return None
        has_context |= sign == " "
        old_left -= sign in (" ", "-")
        new_left -= sign in (" ", "+")
        if old_left < 0 or new_left < 0:
            return None
        at += 1
    # Counts one too high swallow the next file's header. A true hunk would end in context before an `@@`.
    if has_context and lines[at - 2].startswith("--- ") and _starts_file(lines, at - 2):
        return None
    return at + 1 if at < len(lines) and lines[at].startswith("\\") else at


def _end_by_signs(lines: Sequence[str], at: int) -> int:
    """Find the end of the run of hunk-like lines, not counting empty lines at its end."""
    end = at
    while at < len(lines) and lines[at][:1] in " -+\\" and not _starts_file(lines, at):
        at += 1
        if lines[at - 1]:
            end = at
    return end


def _nothing_follows(lines: Sequence[str], at: int) -> bool:
    """Tell whether no hunk-like lines follow the counted end, other than plain prose."""
    rest = lines[at : _end_by_signs(lines, at)]
    if not rest or rest == [_MAIL_SIGNATURE]:
        return True
    is_list = _LIST_ITEM_OR_RULE.match(next(filter(None, rest)))
    return not rest[0] and bool(is_list) and not any(map(_is_change, rest))


def _is_change(line: str) -> bool:
    return line.startswith(("+", "-")) and not _LIST_ITEM_OR_RULE.match(line)


def _refuse_stray_changes(lines: Sequence[str], end: int) -> None:
    """Refuse a hunk that a line without a sign cuts short, since only part of it would be applied."""
    for at in range(end, len(lines)):
        if lines[at].startswith(("@@", *_FENCES)) or _starts_file(lines, at):
            return
        if _is_change(lines[at]):
            culprit = next(index for index in range(end, at + 1) if lines[index])
            raise PatchError(
                f"Patch line {culprit + 1}: {lines[culprit][:80]!r} interrupts a hunk. "
                "Begin each of a hunk's lines with a space, - or +."
            )


# Reading a whole patch.


@dataclass(frozen=True, slots=True)
class BinaryBlock:
    is_delta: bool
    size: int
    lines: list[str]


@dataclass(slots=True)
class FilePatch:
    """One file's part of a patch. Names are as written: unchecked, and prefixed unless renamed or copied."""

    old_name: str = ""
    new_name: str = ""
    creates: bool = False
    deletes: bool = False
    renames: bool = False
    copies: bool = False
    old_mode: int | None = None
    new_mode: int | None = None
    old_id: str = ""
    new_id: str = ""
    hunks: list[Hunk] = field(default_factory=list)
    binary: BinaryBlock | None = None
    omits_binary: bool = False


@dataclass(frozen=True, slots=True)
class Parsed:
    files: tuple[FilePatch, ...]
    mended: tuple[str, ...]


def parse_patch(patch: str) -> Parsed:
    """Parse a patch into its files. Raises PatchError unless the text is blank or holds a whole diff."""
    if len(patch) > MAX_PATCH_CHARACTERS or patch.count("\n") > MAX_PATCH_LINES:
        raise PatchError(
            f"The patch is over the limit of {MAX_PATCH_CHARACTERS:,} characters or {MAX_PATCH_LINES:,} "
            "lines. Leave generated files out of it."
        )
    if not patch.strip():
        return Parsed((), ())
    return _Reader(patch).read()


def normalised_text(text: str) -> str:
    """Encode the text and decode it again, so that each file name has only one spelling."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise PatchError(f"Character {error.start + 1} is half a surrogate pair. Remove it.") from error


class _Reader:
    def __init__(self, patch: str) -> None:
        self.mended: list[str] = []
        patch = normalised_text(patch).removeprefix("\ufeff")
        if 0 < patch.count("\n") == patch.count("\r\n"):
            patch = patch.replace("\r\n", "\n")
            self.mended.append("converted the patch's CRLF line ends")
        if not patch.endswith("\n"):
            self.mended.append("added the final newline")
        self.lines = patch.removesuffix("\n").split("\n")
        self.at = 0

    @property
    def line(self) -> str:
        return self.lines[self.at] if self.at < len(self.lines) else ""

    def error(self, message: str) -> PatchError:
        return PatchError(f"Patch line {min(self.at + 1, len(self.lines))}: {message}")

    def read(self) -> Parsed:
        files: list[FilePatch] = []
        while self.at < len(self.lines):
            if _starts_file(self.lines, self.at):
                if len(files) == MAX_PATCH_FILES:
                    raise self.error(
                        f"over the limit of {MAX_PATCH_FILES:,} files. Leave generated ones out."
                    )
                files.append(self.read_file())
            elif len(files) < MAX_PATCH_FILES and (notice := _BINARY_NOTICE.fullmatch(self.line)):
                # `diff -r` writes it with no header.
                files.append(FilePatch(omits_binary=True))
                _read_labels(files[-1], notice[1], notice[2])
                self.at += 1
            else:
                self.skip_prose()
        if not files:
            raise PatchError("The text holds no diff. Give `--- a/PATH`, `+++ b/PATH` and `@@` hunks.")
        return Parsed(tuple(files), tuple(dict.fromkeys(self.mended)))

    def skip_prose(self) -> None:
        line = self.line
        if line.startswith("@@"):
            raise self.error("this hunk belongs to no file. Put `--- a/PATH` and `+++ b/PATH` before it.")
        if line.startswith("+++ ") and self.lines[self.at - 1].startswith("--- "):
            raise self.error("no hunk follows this header. Begin each hunk with an `@@` line.")
        if line.startswith(_FENCES):
            self.mended.append("removed a Markdown fence")
        elif line.strip() and not line.startswith("diff "):
            self.mended.append("removed text around the diff")
        self.at += 1

    def read_file(self) -> FilePatch:
        file = FilePatch()
        if self.line.startswith("diff --git "):
            self.read_git_header(file)
        if self.line == "GIT binary patch":
            self.at += 1
            file.binary = self.read_binary_block()
            if _BINARY_BLOCK.fullmatch(self.line):
                self.read_binary_block()  # The reverse patch, which is not needed.
        elif _BINARY_NOTICE.fullmatch(self.line):
            file.omits_binary = True
            self.at += 1
        else:
            self.read_text_changes(file)
        if file.creates + file.deletes + file.renames + file.copies > 1:
            raise self.error("a header asks for more than one of create, delete, rename and copy. Keep one.")
        if not file.old_name or not file.new_name:
            raise self.error("a header does not name its file. Write `diff --git a/PATH b/PATH`.")
        return file

    def read_git_header(self, file: FilePatch) -> None:
        file.old_name, file.new_name = _split_names(self.line.removeprefix("diff --git "))
        self.at += 1
        while match := _GIT_FIELD.fullmatch(self.line):
            key, value = match.groups()
            if key in ("old mode", "deleted file mode"):
                file.old_mode = self.read_mode(value)
            elif key in ("new mode", "new file mode"):
                file.new_mode = self.read_mode(value)
            elif key.endswith(" from"):
                file.old_name = unquote_name(value)
            elif key.endswith(" to"):
                file.new_name = unquote_name(value)
            elif key == "index" and (index := _INDEX.fullmatch(value)):
                file.old_id, file.new_id = index[1], index[2]
                if index[3]:
                    file.old_mode = self.read_mode(index[3])
            file.creates |= key == "new file mode"
            file.deletes |= key == "deleted file mode"
            file.renames |= key.startswith("rename")
            file.copies |= key.startswith("copy")
            self.at += 1

    def read_mode(self, text: str) -> int:
        if mode := _MODES.get(text.strip()):
            return mode
        raise self.error(f"mode {text[:20]!r} cannot be patched. Change only files and symlinks.")

    def read_text_changes(self, file: FilePatch) -> None:
        labels = self.lines[self.at : self.at + 2]
        if [label[:4] for label in labels] == ["--- ", "+++ "]:
            self.at += 2
        else:
            labels = []
        while self.skip_blanks_before_hunk():
            hunk, self.at = _read_hunk(self.lines, self.at, self.mended)
            file.hunks.append(hunk)
        if labels:
            _read_labels(file, labels[0][4:], labels[1][4:])
        header_acts = file.creates or file.deletes or file.renames or file.copies or file.new_mode
        if not file.hunks and (not header_acts or (labels and self.line.startswith(("+", "-")))):
            raise self.error("a hunk is missing here. Begin each hunk with an `@@` line.")

    def skip_blanks_before_hunk(self) -> bool:
        at = self.at
        while at < len(self.lines) and not self.lines[at]:
            at += 1
        if at < len(self.lines) and self.lines[at].startswith("@@"):
            self.at = at
            return True
        return False

    def read_binary_block(self) -> BinaryBlock:
        header = _BINARY_BLOCK.fullmatch(self.line)
        if not header:
            raise self.error("expected `literal SIZE` or `delta SIZE`. Write it with `git diff --binary`.")
        start = self.at = self.at + 1
        while self.line and not self.line.startswith(("diff ", *_FENCES)):
            self.at += 1
        block = BinaryBlock(header[1] == "delta", int(header[2]), self.lines[start : self.at])
        self.at += not self.line
        return block


def _split_names(text: str) -> tuple[str, str]:
    """Split the two names on a `diff --git` line. Both are empty if spaces make them ambiguous."""
    if quoted := re.fullmatch(f"({QUOTED_NAME}) ({QUOTED_NAME})", text):
        return unquote_name(quoted[1]), unquote_name(quoted[2])
    middle = len(text) // 2
    old, new = text[:middle], text[middle + 1 :]
    if text[middle : middle + 1] == " " and (old == new or old[1:] == new[1:]):
        return old, new
    old, _, new = text.partition(" ")
    return ("", "") if " " in new else (old, new)


def _read_labels(file: FilePatch, old_label: str, new_label: str) -> None:
    """Take names, creation and deletion from the `---` and `+++` lines."""
    old, new = _label_name(old_label), _label_name(new_label)
    file.creates |= old is None or bool(_EPOCH.search(old_label) and not any(h.old for h in file.hunks))
    file.deletes |= new is None or bool(_EPOCH.search(new_label) and not any(h.new for h in file.hunks))
    if not (file.renames or file.copies):
        file.old_name = old or file.old_name or _counterpart(new or "", "b/", "a/")
        file.new_name = new or file.new_name or _counterpart(old or "", "a/", "b/")


def _label_name(label: str) -> str | None:
    name = label.partition("\t")[0] if "\t" in label else _TIMESTAMP.sub("", label).rstrip()
    return None if name == "/dev/null" else unquote_name(name)


def _counterpart(name: str, prefix: str, other_prefix: str) -> str:
    return other_prefix + name.removeprefix(prefix) if name.startswith(prefix) else name
