"""Finds and reads a known place in a repository, with only the words and paths that an episode has shown.

Knowing the place decides which of those to follow up. It never supplies a search term or a path.
"""

import builtins
import keyword
import posixpath
import re
import shlex
from collections.abc import Collection, Generator, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TypeAlias, TypeVar

from repairgym.actions import ToolCall
from repairgym.agents.demonstrations.reproduction import CODE_BLOCK
from repairgym.agents.reference import shell_call, spell
from repairgym.languages import syntax
from repairgym.patches.changes import REPO_ROOT, Tree

_T = TypeVar("_T")
Steps: TypeAlias = Generator[str, str, _T]
"""It yields actions, and is sent the observation of each."""

_WORD = re.compile(r"[A-Za-z_]\w{2,63}", re.ASCII)
_LOOKS_LIKE_CODE = re.compile(r"_|.[A-Z]")
_COMMON = {*keyword.kwlist, *dir(builtins), "self", "const", "func", "function", "let", "var", "new"}
_DEFINING = "def|class|func|fn|function|struct|enum|trait|interface|type"
_MOST_MATCHES = 30
_MOST_SEARCHES = 2
_MOST_TERMS = 60
"""Each costs a pass over the folder's files."""
_NEAR_LINES = 10
_CONTEXT_LINES = 3
"""A patch quotes this many around each change."""
_WHOLE_LINES = 100
"""A file up to this length is read whole."""
_WINDOWS = ((10, 30), (10, 70), (50, 30), (50, 100))
"""The lines to read before and after a match."""
_PAGE_LINES = 50


class Place:
    """A file of the unfixed repository, with the ranges of its lines that matter."""

    def __init__(self, path: str, data: bytes, ranges: Sequence[range] = ()) -> None:
        self.path, self._data, self.ranges = path, data, ranges
        self.lines = data.decode(errors="replace").removesuffix("\n").split("\n")

    @cached_property
    def symbols(self) -> list[syntax.Symbol]:
        return syntax.outline(self.path, self._data)

    @cached_property
    def code(self) -> list[str]:
        """The lines without their comments, whose words would only match by chance."""
        return syntax.without_comments(self.path, self._data).decode(errors="replace").split("\n")

    def symbols_around(self, lines: range) -> list[syntax.Symbol]:
        """List the definitions that overlap the lines, shortest first."""
        found = (x for x in self.symbols if x.start < lines.stop and lines.start <= x.end)
        return sorted(found, key=lambda x: x.end - x.start)

    def words_near(self, lines: range) -> list[str]:
        return _WORD.findall(
            "\n".join(self.code[max(lines.start - 1 - _NEAR_LINES, 0) : lines.stop + _NEAR_LINES])
        )

    def definition(self, name: str) -> str:
        """Give a name with the keyword that defines it here, if one does, which narrows a search."""
        found = re.search(rf"\b(?:{_DEFINING}) {name}\b", "\n".join(self.code))
        return found[0] if found else name


class Navigator:
    """Takes steps that an episode could do without, while it has any to spare, and notes what they show."""

    def __init__(self, statement: str, files: Tree, tools: Collection[str], spare_steps: int) -> None:
        self._files, self._tools, self.spare_steps = files, tools, spare_steps
        self._seen, self._listed = statement, dict[str, list[str]]()
        code = [x[2] for x in CODE_BLOCK.findall(statement)] + re.findall(r"`([^`\n]+)`", statement)
        self._quoted = set(_WORD.findall(" ".join([*code, *re.findall(r"\w+(?=\()", statement)])))
        self._texts: dict[tuple[str, str], bytes] = {}

    def do(self, call: ToolCall | None) -> Steps[str]:
        """Make a call and return its answer, which is empty if there is no such tool or no step to spare."""
        if call is None or self.spare_steps <= 0:
            return ""
        self.spare_steps -= 1
        answer = yield spell(call, self._tools)
        self._seen += f"\n{answer}"
        return answer

    def has_seen(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        start = rf"(?:(?<![\w./-])(?:\./)?|{REPO_ROOT}/|site-packages/)"
        end = r"(?![\w-]|\.\w)" if path in self._files else "/"
        return name in self._listed.get(folder, ()) or bool(
            re.search(start + re.escape(path) + end, self._seen)
        )

    def locate(self, place: Place, names: Sequence[str] | None = None) -> Steps[None]:
        """Search until the file's path has been seen, or else list the folders that lead to it.

        With `names`, only those are searched for.
        """
        top = place.path.partition("/")[0]
        if not (self.has_seen(place.path) or self.has_seen(top)):
            yield from self._list("")
        if top != place.path and not self.has_seen(place.path) and self.has_seen(top):
            for term in islice(self._rare_terms(place, top, names), _MOST_SEARCHES):
                yield from self._search(term, top)
                if self.has_seen(place.path):
                    break
        parts = place.path.split("/")
        paths = ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]
        known = max(at for at, path in enumerate(paths) if not at or self.has_seen(path))
        for folder in paths[known:-1]:
            if not folder or self.has_seen(folder):
                yield from self._list(folder)

    def read(self, place: Place) -> Steps[None]:
        """Read each of the place's ranges."""
        shown, total, has_outline = set[int](), len(place.lines), False
        for core in place.ranges if self.has_seen(place.path) else ():
            lines = range(max(core.start - _CONTEXT_LINES, 1), min(core.stop + _CONTEXT_LINES, total + 1))
            if shown.issuperset(lines):
                continue
            if not self._window(place, lines):
                terms = self._terms([*names_around(place, [core])[:1], *place.words_near(core)], place)
                matches = {x: [at for at, line in enumerate(place.lines, 1) if x in line] for x in terms}
                useful = [x for x in terms if len(matches[x]) <= _MOST_MATCHES and _around(matches[x], lines)]
                if useful:
                    yield from self._search(min(useful, key=lambda x: len(matches[x])), place.path)
            if not (self._window(place, lines) or has_outline) and place.symbols_around(core):
                has_outline = True
                yield from self._outline(place, core)
            # With nothing to go by, an agent pages through the file.
            page = range(
                lines.start - (lines.start - 1) % _PAGE_LINES, lines[-1] + -lines[-1] % _PAGE_LINES + 1
            )
            window = self._window(place, lines) or page
            yield from self.do(self._reading(place.path, window.start, window[-1], total))
            shown.update(window)

    def _window(self, place: Place, lines: range) -> range | None:
        """Choose lines to read that hold `lines`, by the line numbers that have been seen."""
        if len(place.lines) <= _WHOLE_LINES:
            return range(1, _WHOLE_LINES + 1)
        mention = rf'{re.escape(place.path)}(?::|", line )(\d{{1,9}})'
        return _around([*map(int, re.findall(mention, self._seen)), 0], lines)

    def _terms(self, names: Sequence[str], place: Place) -> list[str]:
        """Make search terms of the names that have been seen, if they are code or the file defines them."""
        seen, defined = set(_WORD.findall(self._seen)), {x.name.rpartition(".")[2] for x in place.symbols}
        return [
            place.definition(x) if x in defined else x
            for x in dict.fromkeys(names)
            if x in seen
            and x not in _COMMON
            and (x in defined or x in self._quoted or _LOOKS_LIKE_CODE.search(x))
        ][:_MOST_TERMS]

    def _rare_terms(self, place: Place, folder: str, only: Sequence[str] | None) -> Iterator[str]:
        """Yield terms that find the file among few others, from those closest to its ranges."""
        near = [x for lines in place.ranges for x in place.words_near(lines)]
        everywhere = _WORD.findall("\n".join(place.code))
        groups = [*([x] for x in names_around(place, place.ranges)), near, everywhere]
        tried = set[str]()
        for names in groups if only is None else [[x] for x in only if x in everywhere]:
            terms = [x for x in self._terms(names, place) if x not in tried]
            tried.update(terms)
            terms = terms if only is None else [x.split()[-1] for x in terms]
            counts = {x: self._text_of(folder, place.path).count(x.encode()) for x in terms}
            # A word of the statement's code is the likelier thing to look for.
            terms.sort(key=lambda x: (x.split()[-1] not in self._quoted, counts[x]))
            yield from (x for x in terms if counts[x] <= _MOST_MATCHES)

    def _text_of(self, folder: str, like: str) -> bytes:
        """Join the folder's files of one kind, in which to estimate the matches of a search."""
        if (key := (f"{folder}/", posixpath.splitext(like)[1])) not in self._texts:
            paths = (x for x in self._files if x.startswith(key[0]) and x.endswith(key[1]))
            self._texts[key] = b"\n".join(self._files[x].data for x in paths)
        return self._texts[key]

    # Each of these takes the episode's own tool for the job, and otherwise its shell.

    def _list(self, folder: str) -> Steps[None]:
        if folder in self._listed:
            return
        command = f"ls -Ap {_argument(folder)}" if folder else "ls -Ap"
        answer = yield from self.do(shell_call(command, self._tools) or self._reading(folder or ".", 1, 0, 0))
        self._listed[folder] = [x.removesuffix("/") for x in answer.split("\n")]

    def _search(self, term: str, path: str) -> Steps[None]:
        command = f"grep -rnHI {shlex.quote(term)} {_argument(path)} | head -n 100"
        key = "search_term" if "file_editor" in self._tools else "pattern"
        own = ToolCall("search", {key: term, "path": path}) if "search" in self._tools else None
        yield from self.do(own or shell_call(command, self._tools))

    def _outline(self, place: Place, lines: range) -> Steps[None]:
        if "outline" in self._tools:
            answer = yield from self.do(ToolCall("outline", {"path": place.path}))
            self._seen += "".join(f"\n{place.path}:{x}" for x in re.findall(r"^ *(\d+)-\d+ ", answer, re.M))
        elif found := re.search(rf"\b(?:{_DEFINING}) ", place.symbols_around(lines)[0].signature):
            yield from self._search(found[0], place.path)

    def _reading(self, path: str, start: int, end: int, total: int) -> ToolCall | None:
        is_whole = start == 1 and end >= total and total <= _WHOLE_LINES
        if "read" in self._tools:
            return ToolCall("read", {"path": path, **({} if is_whole else {"start": start, "end": end})})
        if "file_editor" in self._tools:
            lines = {} if is_whole else {"view_range": [start, end]}
            return ToolCall("file_editor", {"command": "view", "path": path, **lines})
        command = f"cat -n {_argument(path)}" + ("" if is_whole else f" | sed -n {start},{end}p")
        return shell_call(command, self._tools)


def names_around(place: Place, ranges: Sequence[range]) -> list[str]:
    """List the names of the definitions that overlap the ranges, inner ones first."""
    return [x.name.rpartition(".")[2] for lines in ranges for x in place.symbols_around(lines)]


def _around(marks: Sequence[int], lines: range) -> range | None:
    """Choose the smallest usual window around one of these line numbers that holds `lines`."""
    windows = (range(max(x - above, 1), x + below + 1) for above, below in _WINDOWS for x in marks)
    return next((x for x in windows if lines.start in x and lines[-1] in x), None)


def _argument(path: str) -> str:
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
