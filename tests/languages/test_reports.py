import random
from xml.sax.saxutils import escape, quoteattr

import pytest
from pydantic import ValidationError

from repairgym import Recipe
from repairgym.languages.registry import read_reports
from repairgym.languages.reports import read_junit, read_tap
from repairgym.languages.runner import REPORT_END

PIECES = ["a", "b c", "é", "加", "<", "&", '"', "#", "\\", "ok", "1..2", "SKIP", "]]>"]
JUNIT = {
    "passed": "",
    "failed": "<failure>{}</failure>",
    "error": "<error>{}</error>",
    "skipped": "<skipped/>",
}
TAP = {"passed": "ok {}", "failed": "not ok {}", "skipped": "ok {} # SKIP why", "xfailed": "not ok {} # todo"}


def statuses(recording):
    return {name: result.status for name, result in recording.tests.items()}


def some_tests(rng, kinds):
    names = (f"t{n}{''.join(rng.choices(PIECES, k=3))}" for n in range(rng.randint(1, 6)))
    return {name: rng.choice(list(kinds)) for name in names}


def as_junit(tests):
    cases = (
        f"<testcase name={quoteattr(x)}>{JUNIT[y].format(escape(x))}</testcase>" for x, y in tests.items()
    )
    return f"<?xml version='1.0'?>\n<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>".encode()


def as_tap(tests):
    lines = []
    for number, (name, status) in enumerate(tests.items(), 1):
        lines.append(TAP[status].format(f"{number} - {name}".replace("\\", "\\\\").replace("#", "\\#")))
        lines += ["  ---", "  got: |", "    ok 1 - quoted", "  ..."] * (status == "failed")
    return "\n".join(["TAP version 14", *lines, f"1..{len(tests)}"]).encode()


@pytest.mark.parametrize(("kinds", "write"), [(JUNIT, as_junit), (TAP, as_tap)], ids=["junit", "tap"])
def test_whole_reports_are_read_and_damaged_ones_pass_nothing_that_failed(kinds, write):
    for seed in range(300):
        rng = random.Random(seed)
        tests = some_tests(rng, kinds)
        data = write(tests)
        for form in (data, b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")):
            assert statuses(read_reports(form + REPORT_END, 0)) == tests
        at = rng.randrange(len(data))
        assert "passed" not in statuses(read_reports(data[:at] + REPORT_END, 0)).values()
        junk = rng.randbytes(3)
        found = statuses(read_reports(data[:at] + junk + data[at:] + REPORT_END, 0))
        assert not [
            x for x, status in found.items() if status == "passed" and tests.get(x) in ("failed", "error")
        ]


def test_junit_dialects():
    report = """<testsuite name="all" xmlns="urn:x">
      <testcase classname="a.B" name="twice"/><testcase classname="a.B" name="twice"><error message="m"/></testcase>
      <testcase classname="a.B" name="flaky"><flakyFailure/></testcase>
      <testcase classname="off" name="off" status="disabled"/>
      <testsuite name="inner"><testcase name="é"><failure/><system-out>\x1b[1msaid&#27;</system-out></testcase></testsuite>
    </testsuite>"""
    latin = f"<?xml version='1.0' encoding='ISO-8859-1'?>{report}".encode("latin-1")
    for data in (report.encode(), report.encode("utf-16"), latin):
        found = read_junit(data)
        assert statuses(found) == {
            "a.B::twice": "error",
            "a.B::flaky": "passed",
            "off": "skipped",
            "all > inner::é": "failed",
        }
        assert found.tests["all > inner::é"].message == "[1msaid"


@pytest.mark.parametrize("before", ["", "<?xml version='1.0'?><!-- x -->\n", "\x00"])
def test_xml_may_define_no_entities(before):
    report = '<!DOCTYPE t [<!ENTITY e "name">]><testsuite><testcase name="&e;"/></testsuite>'
    assert read_junit((before + report).encode()) is None


def test_tap_subtests_and_plans():
    nested = b"# Subtest: a\n    ok 1 - x\n    not ok 2 - y\n    # why\n    1..2\nnot ok 1 - a\nok\n1..2\n"
    found = read_tap(nested)
    assert statuses(found) == {"a > x": "passed", "a > y": "failed", "a": "failed", "2": "passed"}
    assert found.tests["a > y"].message == "why"
    for data in (b"1..2\nok 1 a", b"1..2\nok 1 a\nok 1 b", b"1..1\nok 1 a\n1..1", b"1..1\nok 1 a\nBail out!"):
        assert read_tap(data).tests == {}


def test_a_status_that_no_test_explains_voids_the_passes():
    assert read_reports(b"1..1\nok 1 a" + REPORT_END, 1).tests == {}
    assert len(read_reports(b"1..2\nok 1 a\nnot ok 2 b" + REPORT_END, 1).tests) == 2


def test_a_command_needs_its_report():
    with pytest.raises(ValidationError, match="test_report"):
        Recipe(test_command="make test")


def test_a_long_name_above_many_tests_cannot_fill_the_memory():
    name, count = "n" * 20_000, 2000
    cases = "".join(f'<testcase name="{n}"/>' for n in range(count))
    assert read_junit(f'<testsuite name="{name}">{cases}</testsuite>'.encode()) is None
    subtests = "    ok\n" * count
    assert read_tap(f"{subtests}    1..{count}\nok 1 {name}\n1..1".encode()).tests == {}
