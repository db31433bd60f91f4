"""Text that an agent or its code can write, and that the host reads with no limit of a sandbox around it.

A reader whose work grew faster than these inputs would take minutes over each, or fill the memory.
"""

import json

import pytest

from repairgym.languages.cfamily.runner import read_records
from repairgym.languages.documents import read_ini, read_toml, read_xml
from repairgym.languages.go.runner import read_events
from repairgym.languages.java import runner as java
from repairgym.languages.javascript.project import script_of
from repairgym.languages.python import conventions
from repairgym.languages.registry import language_named
from repairgym.languages.reports import read_junit, read_tap
from repairgym.languages.rust import runner as rust
from repairgym.patches import changes
from repairgym.patches.changes import Blob
from repairgym.sandbox.guest import wire


def rust_log(*events):
    return "".join(f"\n@m {event}\n" for event in events).encode()


def records(*each):
    return "".join("\0" + "\0".join(record) for record in each).encode()


def test_a_file_name_of_many_dashes():
    is_hook = language_named("javascript").is_hook
    assert not is_hook(f"jest{'-' * 200}.js")
    assert all(map(is_hook, ["jest.config.js", "a/jest-e2e.a-b.setup.ts", "vitest.workspace.json"]))


@pytest.mark.parametrize("script", ["run-s *", "npm run a; " * 200])
def test_scripts_that_only_call_each_other(script):
    scripts = {
        name: script.replace("run a", f"run {other}") for name, other in zip("abcde", "bcdea", strict=True)
    }
    scripts |= {f"test{n or ''}": script for n in range(60)}
    assert script_of({"scripts": scripts, "devDependencies": {"jest": "29"}}).runner == "jest"


@pytest.mark.parametrize(
    ("language", "path", "text"),
    [
        ("python", "setup.cfg", f"[a]\nb{' ' * 200_000}c"),
        ("python", "setup.cfg", "[a]\n" + "b\n" * 400_000),
        ("python", "tox.ini", "[a]\n=\n b"),
        ("python", "pyproject.toml", "a." * 30_000 + "a = 1"),
        ("python", "pyproject.toml", "a = {" + "'a' . " * 100_000 + "a = 1}"),
        ("rust", "Cargo.toml", "[" + "a." * 100_000 + "a]"),
        ("java", "pom.xml", "<dependency><scope>test</scope>" * 5000 + "</dependency>" * 5000),
    ],
    ids=[
        "gap",
        "bad lines",
        "continued bad line",
        "deep key",
        "deep inline key",
        "deep table",
        "deep elements",
    ],
)
def test_settings_that_cannot_be_read_in_time_equal_only_themselves(language, path, text):
    assert language_named(language).runner_settings(path, text.encode()) == text.encode()


def test_ordinary_documents_are_within_the_limits():
    assert read_toml(f'a.b."c.d" = "{"1." * 500}"') == {"a": {"b": {"c.d": "1." * 500}}}
    assert read_ini("[DEFAULT]\na = 1\n[b]\nc =\n    d", strict=True) == {"b": {"a": "1", "c": "\nd"}}
    assert read_xml(b'<p:a xmlns:p="urn:x"><p:b>c</p:b></p:a>').findtext("b") == "c"


def test_defaults_that_many_sections_inherit():
    text = "".join([*(f"a{n}=\n" for n in range(4000)), *(f"[s{n}]\n" for n in range(4000))])
    assert read_ini(f"[DEFAULT]\n{text}", strict=False) is None


def test_a_long_namespace_above_many_elements():
    cases = '<testcase name="a"/>' + "<b/>" * 30_000
    assert read_junit(f'<testsuite xmlns="{"n" * 1_000_000}">{cases}</testsuite>'.encode()).tests["a"].passed


def test_tap_with_many_subtests():
    count = 20_000
    assert len(read_tap(b"    ok\n" * count + b"    1..%d\nok 1 a\n1..1" % count).tests) == count + 1


def test_tap_with_a_far_indented_block():
    margin = b" " * 5_000_000
    data = b"1..1\nnot ok 1 a\n" + margin + b"---\n" + b"\n" * 50_000 + margin + b"why\n" + margin + b"..."
    assert read_tap(data).tests["a"].message == "why"


def test_go_with_many_unfinished_tests_and_much_output():
    events = [{"Action": "run", "Test": f"T{n}"} for n in range(3000)]
    events.append({"Action": "output", "Output": "said\n" * 20_000})
    data = "\n".join(json.dumps(event | {"Package": "m"}) for event in events).encode()
    assert {x.status for x in read_events(data, 1, {".": "m"}, {".::c"}).tests.values()} == {"failed"}


def test_maven_with_one_line_of_many_errors():
    console = b"[ERROR] Failed to execute goal " * 40_000
    assert java.read_results(console, 1, (), lambda _: None).compile_error.startswith("[ERROR] Failed")


def test_rust_with_one_long_message_for_many_entries():
    data = rust_log(f"tests 1 a\n---- t stdout ----\n{'x' * 200_000}", *["log 1 failed t"] * 3000)
    assert rust.read_results(data, "@m", ()).tests["a::t"].message.startswith("xxx")


def test_a_long_place_above_many_tests():
    data = rust_log(f"tests 1 {'p' * 100_000}", *(f"log 1 ok t{n}" for n in range(1000)))
    assert sum(map(len, rust.read_results(data, "@m", ()).tests)) < 2_000_000
    report = "".join(f'<testcase name="{n}"/>' for n in range(1000))
    assert not read_records(
        records(("cases", "p" * 100_000, f"<testsuite>{report}</testsuite>")), {}, ()
    ).tests


def test_a_python_id_with_many_folders():
    names = conventions.aliases("a/" * 2000 + "b.py::C::t")
    assert "t (a.b.C)" in names
    assert sum(map(len, names)) < 100_000


def test_many_programs_that_left_one_large_main():
    tree = {"tests/a.c": Blob(b"int x;\n" * 100_000)}
    data = records(
        ("trs", "t0", ":test-result: PASS"), *(("left", f"t{n}", "/testbed/tests/a.c:1") for n in range(3000))
    )
    assert read_records(data, tree, ()).tests["t0"].status == "failed"


@pytest.mark.parametrize("number", [1, 2])
def test_a_second_rust_record_erases_no_failure(number):
    def program(number, word):
        ending = ["log {} failed c", "ended {} 101"]
        return rust_log(
            *(x.format(number) for x in ["tests {} a\n\ntest result: ", f"log {{}} {word} t", *ending])
        )

    assert rust.read_results(program(1, "ok"), "@m", {"a::c"}).tests["a::t"].passed
    data = program(1, "failed") + program(number, "ok")
    assert rust.read_results(data, "@m", {"a::c"}).tests["a::t"].status == "failed"


@pytest.mark.parametrize(
    "second",
    [("trs", "t", ":test-result: PASS"), ("ctest", "", '<testsuite><testcase name="t"/></testsuite>')],
)
def test_a_second_c_record_erases_no_failure(second):
    assert read_records(records(second), {}, ()).tests["t"].passed
    assert (
        read_records(records(("trs", "t", ":test-result: FAIL"), second), {}, ()).tests["t"].status
        == "failed"
    )


def test_the_guest_has_the_repository_where_the_runners_expect_it():
    assert changes.from_root(f"{wire.REPO_ROOT}/a") == "./a"
    assert changes.from_root(f"{wire.REPO_ROOT}2/a") == f"{wire.REPO_ROOT}2/a"
