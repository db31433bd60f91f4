"""Reads the report formats that many test runners write: JUnit's XML and TAP."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from xml.etree import ElementTree

from repairgym.languages.documents import read_xml
from repairgym.languages.runner import Recording, room_for_names, shortened
from repairgym.verdict import TestResult

Naming = Callable[[Mapping[str, str], tuple[str, ...]], str]
"""A test's id, from its element's attributes and the names of the suites around it, outermost first."""

_ELEMENTS = {"failure": "failed", "error": "error", "skipped": "skipped"}
_STATUSES = {"fail": "failed", "failed": "failed", "error": "error"}
_STATUSES |= dict.fromkeys(("notrun", "disabled", "skipped"), "skipped")
# XML forbids these, but runners copy them from what tests print.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(x0*1?[0-9a-fA-F]|0*[12]?\d|0*3[01]);")
_WHITESPACE = re.compile(r"&#(x0*[9aAdD]|0*(9|10|13));")

_POINT = re.compile(r"(not )?ok(?: +(\d{1,9}))?(?: +-)?(?: +(.*))?")
_PLAN = re.compile(r"1\.\.(\d{1,9})(?: *#.*)?")
_DIRECTIVE = re.compile(r"(?i)(?:^| )# *(skip|todo|time=)\S*(.*)")
_TIMING = re.compile(r"\s*duration_ms:")
_INDENT, _DEEPEST = 4, 100


def class_and_name(case: Mapping[str, str], suites: tuple[str, ...]) -> str:
    name = case.get("name", "")
    place = case.get("classname") or " > ".join(suites)
    return f"{place}::{name}" if place and place != name else name


def read_junit(data: bytes, naming: Naming = class_and_name) -> Recording | None:
    """Read a JUnit report, or give None unless `data` is a whole one.

    It knows the dialects of Ant, Surefire, Gradle, CTest, pytest and the JavaScript runners.
    """
    text = _FORBIDDEN.sub(lambda x: x[0] if _WHITESPACE.fullmatch(x[0]) else "", _decoded(data)).strip()
    root = read_xml(text)
    if root is None or root.tag not in ("testsuite", "testsuites"):
        return None
    recording, room = Recording(), room_for_names(data)
    waiting: list[tuple[ElementTree.Element, tuple[str, ...]]] = [(root, ())]
    while waiting:
        element, suites = waiting.pop()
        if element.tag == "testcase":
            recording.add(test := naming(element.attrib, suites), _result(element))
            if (room := room - len(test)) < 0:
                return None
        elif element.tag in ("testsuite", "testsuites"):
            name = element.get("name") if element.tag == "testsuite" else None
            waiting += [(child, (*suites, name) if name else suites) for child in reversed(element)]
    return recording


def _decoded(data: bytes) -> str:
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", "replace")
    is_latin = re.match(rb"(?i)\s*<\?xml[^>]*encoding=.(iso-8859-1|windows-1252)\b", data)
    return data.decode("cp1252" if is_latin else "utf-8-sig", "replace")


def _result(case: ElementTree.Element) -> TestResult:
    children = {child.tag: child for child in reversed(case)}
    for tag, status in _ELEMENTS.items():
        if (found := children.get(tag)) is not None:
            summary, detail = found.get("message", ""), (found.text or "").strip()
            if not detail and (printed := children.get("system-out")) is not None:
                detail = printed.text or ""
            return TestResult(status, shortened(detail if summary in detail else f"{summary}\n{detail}"))
    return TestResult(_STATUSES.get(case.get("status", "").lower(), "passed"))


@dataclass
class _Point:
    name: str
    status: str
    notes: list[str]


@dataclass
class _Level:
    """The tests of one parent."""

    points: list[_Point] = field(default_factory=list)
    """The tests, with their own subtests."""
    count: int = 0
    plans: list[int] = field(default_factory=list)
    numbers: set[int] = field(default_factory=set)

    @property
    def is_whole(self) -> bool:
        return self.plans == [self.count] and self.numbers == set(range(1, self.count + 1))


def read_tap(data: bytes) -> Recording:
    """Read the Test Anything Protocol, versions 12 to 14. A subtest's id is `parent > child`.

    Unless the tests are exactly those that the plan announces, `resume` is set and no pass is kept.
    """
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
