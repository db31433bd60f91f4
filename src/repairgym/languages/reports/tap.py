"""The Test Anything Protocol, versions 12 to 14. A subtest's id is `parent > child`."""

import re
from dataclasses import dataclass, field

from repairgym.languages.runner import Recording, room_for_names, shortened
from repairgym.verdict import TestResult

_POINT = re.compile(r"(not )?ok(?: +(\d{1,9}))?(?: +-)?(?: +(.*))?")
_PLAN = re.compile(r"1\.\.(\d{1,9})(?: *#.*)?")
_DIRECTIVE = re.compile(r"(?i)(?:^| )# *(skip|todo|time=)\S*(.*)")
_TIMING = re.compile(r"\s*duration_ms:")
_INDENT, _DEEPEST = 4, 100


@dataclass
class _Point:
    name: str
    status: str
    notes: list[str]


@dataclass
class _Level:
    """The tests of one parent."""

    points: list[_Point] = field(default_factory=list)
    """With their own subtests."""
    count: int = 0
    plans: list[int] = field(default_factory=list)
    numbers: set[int] = field(default_factory=set)

    @property
    def is_whole(self) -> bool:
        return self.plans == [self.count] and self.numbers == set(range(1, self.count + 1))


def read_tap(data: bytes) -> Recording:
    """`resume` is set, and no pass is kept, unless the tests are exactly those that the plan announces."""
    levels, last, margin, bailed_out = {0: _Level()}, None, "", False
    room = room_for_names(data)
    for line in data.decode("utf-8-sig", "replace").split("\n"):
        line = line.rstrip()
        text = line.lstrip(" ")
        indent = len(line) - len(text)
        depth = indent // _INDENT if indent % _INDENT == 0 and indent < _DEEPEST * _INDENT else None
        if margin:  # In a block of YAML.
            if text == "..." and indent == len(margin):
                margin = ""
            elif last and not _TIMING.match(line):
                last.notes.append(line.removeprefix(margin))
        elif text == "---" and indent and last:
            margin = line[:indent]
        elif text.lower().startswith("bail out!"):
            bailed_out = True
            break
        elif depth is not None and (plan := _PLAN.fullmatch(text)):
            levels.setdefault(depth, _Level()).plans.append(int(plan[1]))
            last = None
        elif depth is not None and (point := _POINT.fullmatch(text)):
            if (room := room - len(text) * len(levels.get(depth + 1, _Level()).points)) < 0:
                return Recording(resume=True)
            last = _add_point(levels, depth, point)
        elif text.startswith("# Subtest"):
            last = None
        elif last and (indent or text.startswith("#")):
            last.notes.append(text.removeprefix("#").strip())
    found, recording = Recording(), Recording()
    for each in levels[0].points:
        message = "" if each.status == "passed" else shortened("\n".join(each.notes))
        found.add(each.name, TestResult(each.status, message))
    if levels[0].is_whole and not bailed_out:
        return found
    recording.add_broken_off(found.tests)
    return recording


def _add_point(levels: dict[int, _Level], depth: int, match: re.Match[str]) -> _Point:
    level = levels.setdefault(depth, _Level())
    level.count += 1
    level.numbers.add(number := int(match[2] or level.count))
    name, status, notes = match[3] or "", "failed" if match[1] else "passed", []
    if directive := _DIRECTIVE.search(name):
        name, kind, notes = name[: directive.start()], directive[1].lower(), [directive[2].strip()]
        if kind == "todo":
            status = "xfailed" if match[1] else "xpassed"
        elif kind == "skip" and not match[1]:
            status = "skipped"
    point = _Point(re.sub(r"\\([\\#])", r"\1", name).strip() or str(number), status, notes)
    children = levels.pop(depth + 1, _Level())
    for deeper in [x for x in levels if x > depth]:
        del levels[deeper]
    is_whole = children.is_whole
    for child in children.points:
        if is_whole or child.status not in ("passed", "xpassed"):
            child.name = f"{point.name} > {child.name}"
            level.points.append(child)
    level.points.append(point)
    return point
