"""Well-formed inputs to start from. In each recording the test `good` passes, and `bad` fails."""

import json

from set_rows import CLASSIC, ROWS

from repairgym.actions import format_call
from repairgym.datasets.formats import END, START
from repairgym.languages.runner import REPORT_END
from repairgym.patches.changes import EXECUTABLE, SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import write_edits


def lines(*values):
    return "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in values)


ACTIONS = [
    "<think>Not `<function=bash>`.</think>" + format_call("bash", {"command": "ls", "timeout": 5}),
    '[{"name": "read", "arguments": {"path": "a.py", "start": "1", "end": null}}, {"name": "submit"}]',
    json.dumps({"type": "function", "function": {"name": "search", "arguments": '{"search_term": "x"}'}}),
    format_call("edit", {"path": "a.py", "old": "a", "new": "b", "replace_all": True}),
    "<function=file_editor>\n<parameter=command>view</parameter>\n<parameter=path>\na.py\n</parameter>\n"
    "<parameter=view_range>[1, 2]</parameter>\n</function>",
    "So.</think>\n  ```bash\n  cat <<'EOF'\n  ```\n  EOF\n  ```\n```sh\nsubmit\n```",
]

TREE = {
    "a.py": Blob(b"a\nb\nc\nd\na\nb\nc\ne\nf\ng\nh\ni\n"),
    "dir/crlf é.txt": Blob(b"a\r\nb\r\n"),
    "dir/latin": Blob(b"\xe9\nb"),
    "run": Blob(b"a\n", EXECUTABLE),
    "data": Blob(b"\0\1\2"),
    "empty": Blob(b""),
    "link": Blob(b"/outside", SYMLINK),
}
_TEXT_CHANGES = [
    FileChange("a.py", TREE["a.py"], Blob(b"A\nb\nc\nd\na\nb\nc\ne\nf\ng\nh\nI")),
    FileChange("dir/crlf é.txt", TREE["dir/crlf é.txt"], Blob(b"a\r\nB\r\n")),
    FileChange("dir/latin", TREE["dir/latin"], Blob(b"\xe9\nB")),
    FileChange("dir/new", None, Blob(b"x\n")),
]
PATCHES = [
    write_diff(_TEXT_CHANGES),
    write_diff([FileChange("data", TREE["data"], Blob(b"\0")), FileChange("run", TREE["run"], Blob(b"a\n"))]),
    write_diff([FileChange("link", TREE["link"], None), FileChange("link/a", None, Blob(b"..", SYMLINK))]),
    "diff --git a/run b/dir/run\nsimilarity index 100%\nrename from run\nrename to dir/run\n"
    "diff --git a/empty b/copy\ncopy from empty\ncopy to copy\n",
    "The fix:\n```diff\n--- a.py\t2020-01-01 00:00:00\n+++ a.py\n@@ -4,9 +4,1 @@\n d\n-a\n+z\n b\n@@\n g\n-h\n i\n```",
]
EDITS = [write_edits(_TEXT_CHANGES), write_edits(_TEXT_CHANGES[-1:])]
VERSIONS = [
    "a\nb\nc\nb\n|a\nB\nc\nb",
    "--- a\n+++ b\n@@ -1 +1 @@\n\n|-- a\n++ b\n\n\\ x\n",
    "a\r\nb\r\n|a\nb\r\n",
]

_OWN_ROW = CLASSIC | {
    "source": "../calc",
    "FAIL_TO_PASS": "['a.py::b', 'a.py::c']",
    "security_tests": '["a.py::b"]',
    "hidden_paths": ["tests"],
    "recipe": {"toolchain": ["python=3.11"], "date": "2024-01-01"},
    "resolve_rate": 0.5,
    "own": {"a": [1]},
}
_UNTESTED_ROW = {"instance_id": "x", "problem_statement": "p", "patch": "d"}
_UNTESTED_ROW |= {"context_files": [{"path": "a", "text": "b"}]}
_R2E_UNPACKED = {x: json.loads(y) if y.startswith("{") else y for x, y in ROWS["r2e-gym"].items()}
TASKS = [*map(lines, (*ROWS.values(), _OWN_ROW, _R2E_UNPACKED)), json.dumps([_UNTESTED_ROW], indent=1)]
PREDICTIONS = [
    lines(
        *({"instance_id": "a", "model_name_or_path": "m", "model_patch": "d", "sample": n} for n in (0, 1))
    ),
    json.dumps({"a": {"model_patch": None}, "b": {"instance_id": "b", "model_patch": "d"}}, indent=1),
    json.dumps([{"org": "o", "repo": "r", "number": 1, "fix_patch": "d"}]),
]
RECIPES = [
    'repairgym_format = 1\ntoolchain = ["python=3.11"]\ndate = 2024-01-01\n# Why.\ninstall = [\n  "make",\n]\n',
    'language = "go"\ntest_command = "make"\ntest_report = \'*.xml\'\n',
]
SOURCES = [
    "setup.cfg\n[metadata]\nname = a\n[tool:pytest]\naddopts =\n  -q\n",
    'pyproject.toml\n[tool.pytest.ini_options]\na.b = ["-q", {c = 1}]\n',
    'Cargo.toml\n[package]\nname = "a"\n[[test]]\nname = "b"\n[dev-dependencies]\nc.version = "1"\n',
    'src/lib.rs\n/// ```\n/// a\n/// ```\npub fn a() { r#"x"#; }\n#[cfg(test)]\nmod tests { #[test] fn b() {} }\n',
    'go.mod\nmodule a // b\nreplace (\n\tc => "../c"\n)\n',
    'package.json\n{"scripts": {"test": "A=1 npx mocha -r x && npm run b", "b": "jest"}, /* c */ "jest": {},}\n',
    "jest-a.config.js\n",
    'pom.xml\n<project xmlns="urn:x"><build><plugins><plugin><artifactId>a</artifactId></plugin></plugins></build>\n'
    "<dependencies>\n<dependency><groupId>a</groupId><scope>test</scope></dependency>\n</dependencies></project>",
    "src/main/java/A.java\n/* a */ package \\u0061.b;\n",
    'CMakeLists.txt\n#[[a]]\nadd_library(a "a.c" [=[b]=])\nlist(APPEND A b.c)\n',
    "Makefile.am\nA += a.c \\\n -lm\n",
    "a.c\n#define /* a */ NDEBUG\n",
]


def _junit(place, *more):
    cases = [f'<testcase classname="{place}" name="good"/>']
    cases += [
        f'<testcase classname="{place}" name="{x}"><failure message="m">at a</failure></testcase>'
        for x in more
    ]
    return lines('<?xml version="1.0"?>', '<testsuite name="s" xmlns="urn:x">', *cases, "</testsuite>")


def _go(action, test="", output=""):
    return {"Action": action, "Package": "m/p", "Test": test, "Output": output}


def _node(event, name="", status=""):
    return {"event": event, "file": "a", "name": name, "status": status, "message": "E\n    at node:x"}


_END = REPORT_END.decode()
_RESULTS = {"good": "passed", "bad": "failed", "canary": "failed"}
_MAVEN = lines(
    "[INFO] Running good",
    "[INFO] Tests run: 1, Failures: 0, Errors: 0, Skipped: 0, Time elapsed: 1 s - in good",
    "[INFO] Running bad",
    "[ERROR] Tests run: 1, Failures: 1, Errors: 0, Skipped: 0, Time elapsed: 1 s",
    "[ERROR] Failed to execute goal a: Compilation failure -> [Help 1]",
)
LOGS = [
    lines(parser, START, *results, END)
    for parser, *results in (
        ("parse_log_pytest", "PASSED a.py::good[a b]", "FAILED a.py::bad - AssertionError"),
        ("parse_log_django", "test_good (a.B) ... ok", "test_bad (a.B) ... FAIL", "FAIL: test_bad (a.B)"),
        ("parse_log_sympy", "test_good ok", "test_bad F", "____ a.py:test_bad ____"),
        ("parse_log_gotest", "--- PASS: TestGood (0.00s)", "--- FAIL: TestBad (0.00s)"),
    )
]
RECORDINGS = {
    "pytest": lines(
        ["collected", "b.py", "error", "at 0x7f0123456789"],
        *(
            [event, f"t/a.py::C::{x}", y, ""]
            for x, y in _RESULTS.items()
            for event in ("started", "finished")
        ),
    ),
    "go": lines(
        *(_go(action, x, "a\n") for x, y in _RESULTS.items() for action in ("run", "output", y[:4])),
        *(_go("output", output="FAIL\n"), "ended 1 p", "FAIL m/q [build failed]"),
    ),
    "rust": "".join(
        f"\n@m {event}\n"
        for event in (
            "tests 1 a.rs\ntest bad ... FAILED\n---- bad stdout ----\nat 0x1234567\ntest result: FAILED",
            *("log 1 ok good", "log 1 failed bad", "log 1 failed canary", "ended 1 101"),
            *("docs 2 a.rs", "log 2 ignored a.rs - f (line 1)", "ended 2 0", "unbuilt 3 b.rs\nerror: e"),
        )
    ),
    "javascript": lines(
        _node("process"),
        *(_node(event, x, y) for x, y in _RESULTS.items() for event in ("start", "result")),
        _node("error") | {"file": "b"},
    ),
    "java": _junit("A", "bad", "canary") + _END + _MAVEN,
    "surefire": _MAVEN,
    "junit": _junit("A", "bad") + _END,
    "tap": "TAP version 14\n# Subtest: a\n    ok\n    1..1\nok 1 - good\nnot ok 2 - bad\n  ---\n  a: b\n  ...\n"
    f"ok 3 # SKIP\n1..3\n{_END}",
    "cfamily": "".join(
        "\0" + "\0".join(record)
        for record in (
            ("compiler", "", "[1/2] cc\nerror: e\n"),
            *(("trs", "good", ":test-result: PASS\n"), ("trs", "bad", ":test-result: FAIL\n")),
            *(("printed", "bad", "a\n"), ("left", "c", "/testbed/a.py:1")),
            ("ctest", "", _junit("", "bad")),
            ("guarded-cases", "p", _junit("A", "canary")),
        )
    ),
}
