"""JUnit's XML, in the dialects of Ant, Surefire, Gradle, CTest, pytest and the JavaScript runners."""

import re
from collections.abc import Callable, Mapping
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


def class_and_name(case: Mapping[str, str], suites: tuple[str, ...]) -> str:
    name = case.get("name", "")
    place = case.get("classname") or " > ".join(suites)
    return f"{place}::{name}" if place and place != name else name


def read_junit(data: bytes, naming: Naming = class_and_name) -> Recording | None:
    """None unless `data` is one whole report."""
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
