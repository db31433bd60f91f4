"""Describes what a user would have seen of a failure: the error and its message, without the test's name."""

import ast
import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from repairgym.languages.python import conventions
from repairgym.languages.runner import TIMED_OUT
from repairgym.mining.statements.sources import parse

WRONG_RESULT, PANIC, CRASH, UNCOMPILED = "a wrong result", "a panic", "a crash", "a compile error"
"""What stands for the exception where a runner names none."""
_MAX_LINES = 14
_MAX_LINE_CHARACTERS = 300
_CAPTURED = re.compile(r"^--- Captured .* ---$", re.M)
_CHAINED = re.compile(r"^(?:During handling of the above|The above exception was).*$", re.M)
_FRAME = re.compile(r"^(\w\S*\.py):\d+: in (\S+)$", re.M)
_ERROR = re.compile(r"(?:[\w<>]+\.)*([A-Z]\w*|\w*error|timeout)(?::\s*|$)")
_NOISE = re.compile(
    r"""\s*(File ".*", line \d|\^+\s*$|Traceback \(most|(\.\.\.)?Full output truncated"""
    r"|Use -v+ to|Full diff:|\? [ ^+\-\t]*$|Omitting \d+ identical|Diff is \d+ characters"
    r"|\+\s+(where|and) (<(function|bound method|built-in|class|module)|.*<\w+ (testMethod|object)))"
)
_REWRITES = [
    (re.compile(r"(?: object)? at 0x[0-9a-fA-F_.]+"), ""),
    (re.compile(r"/\S*?pytest-of-[^/]+/pytest-\d+/[^/\s'\"]+"), "/tmp/example"),
    (re.compile(r" \(/\S+\.py\)"), ""),
    (re.compile(r"/testbed/"), ""),
    (re.compile(r"(?:\w+\.)+<locals>\."), ""),
    (re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f]"), ""),
    (re.compile(r", use -v+ to show"), ""),
]

_PLACE = r"(?:file://)?[\w@+./-]+\.[a-z]{1,4}(?::\[?\d+(?:[:,]\d+)?\]?|\(\d+(?:,\d+)?\))"
_STACK = re.compile(r"^(goroutine \S+ \[|stack backtrace:|\[signal ).*", re.M | re.S)
_LOG_NOISE = re.compile(
    r"\s*(at \S|note: run with|thread '.*' .*panicked at \S+:$|Error Trace:|Test:\s|\.\.\. \d+ more|\^+\s*$"
    r"|Node\.js v|node:|The test (program|ended)|exit status|(ok|PASS(ED)?)\b|.*[: ](PASS(ED)?|ok|OK)\.?$"
    rf"|\[ *(RUN|OK|PASSED|FAILED|-+|=+) *\]|---- .* ----$|{_PLACE}(: Failure)?:?$|[-=.~]{{5,}}$)"
    r"|\d+ Tests \d+ Failures|(FAIL|Failed)\s*$|.*:IGNORE"
)
_LOCATED = re.compile(
    rf"^(?:\S+: )?{_PLACE}: [^`\n]*: (?=Assertion `)|thread '[^']*'(?: \(\d+\))? panicked at |"
    rf"^{_PLACE}:\w+:FAIL:? ?|(?:,? (?:at|in) |, )?\(?{_PLACE}\)?:? ?"
    r"| \[recovered.*\]|\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f]"
)
_COMPILE_ERROR = re.compile(
    rf"^(?:\[ERROR\] +)?(?:{_PLACE}:? +(?!note|warning)(?:(?:fatal )?error\b[ \w]*: )?|error\[\w+\]: )(.+)"
    r"|(undefined reference to .+)|^(?:\[ERROR\])? +(symbol: .+)",
    re.M,
)
_MISSING = re.compile(
    r"(?:undefined: |has no field or method |unknown field |cannot find [\w ,]+ `|named [`'‘]|symbol: +\w+ "
    r"|undefined reference to `|implicit declaration of function [‘']|unresolved import `|export named ')"
    r"(?:\w+(?:\.|::))*(\w+)|(\w+)(?:['’] (?:undeclared|was not declared)| is not a (?:function|constructor))"
)
_LOGGED_ERROR = re.compile(r"^\s*(?:\w+\.)*((?:[A-Z]\w*)?(?:Error|Exception))\b(?: \[\w+\])?(?::|$)", re.M)
_CRASHED = re.compile(
    r"SIG(SEGV|BUS|FPE|ILL)|Segmentation fault|SEGFAULT|Sanitizer|status 13[569]|stack overflow"
)
_MOST_COMPILE_ERRORS = 5


@dataclass(frozen=True)
class Symptom:
    error: str
    """The exception's class. Empty where the output names none, as after a hang or a crash."""
    text: str
    missing: str = ""
    """A name that a compiler or runtime other than Python could not find."""

    @property
    def is_wrong_result(self) -> bool:
        return self.error in ("AssertionError", "Failed", WRONG_RESULT)

    def compared(self) -> tuple[str, str] | None:
        """Give the two values that should have been equal, if both are shown whole."""
        first = self.text.partition("\n")[0].removeprefix("AssertionError: ").partition(" : ")[0]
        signs = (" == ", " is ") if first.startswith("assert ") else (" != ",)
        for sign in signs if self.error == "AssertionError" else ():
            sides = first.removeprefix("assert ").split(sign)
            if len(sides) == 2 and all(map(_is_whole_value, sides)):
                return sides[0], sides[1]
        return None


def _is_whole_value(text: str) -> bool:
    """Tell whether this `repr` is all of a value. pytest and unittest shorten long ones."""
    tree = None if re.search(r"\.\.\.|\[\d+ chars\]", text) else parse(text)
    if not (tree and len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr)):
        return False
    return not isinstance(tree.body[0].value, ast.Name | ast.UnaryOp) or text.startswith("-")


def read_symptom(output: str, test_names: Collection[str]) -> Symptom:
    report = _CHAINED.split(_CAPTURED.split(output)[0])[-1]
    lines = [line[1:] for line in report.split("\n") if line.startswith("E ") or line == "E"]
    lines = textwrap.dedent("\n".join(lines)).split("\n") if lines else _after_native_traceback(report)
    # A SyntaxError comes after the line that it is about.
    start = next((at for at, line in enumerate(lines) if line[:1].strip()), 0)
    # The message of an assertion is the test's own word, and often explains the fix.
    start = next((at for at, line in enumerate(lines) if line.startswith("assert ")), start)
    if lines == ["AssertionError"]:  # From a helper, which may have printed the values.
        lines += _printed(output)
    lines = [line.rstrip() for line in lines[start:] if line.strip() and not _NOISE.match(line)]
    text = "\n".join(lines)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = clipped([x for x in text.split("\n") if not _explains_with(x, test_names)])
    if text.startswith("assert "):
        return Symptom("AssertionError", text)
    if found := _ERROR.match(text.partition("\n")[0]):
        return Symptom(found[1], text)
    closing = re.search(r"^\S+:\d+: (\w+)\s*\Z", report, re.M)
    return Symptom(closing[1], text or closing[1]) if closing else Symptom("", text)


def failing_line(output: str, path: str, lines: range) -> int | None:
    """Find which of a test function's `lines` was running when it failed."""
    places = re.finditer(rf"""(?:^|/|File "){re.escape(path)}(?::|", line )(\d+)""", output, re.M)
    return next((int(place[1]) for place in places if int(place[1]) in lines), None)


def entered_function(output: str) -> str:
    """Name the first function outside the tests in a traceback. pytest's long style names none."""
    frames = _FRAME.findall(_CHAINED.split(_CAPTURED.split(output)[0])[-1])
    own = (name for path, name in frames if not (conventions.is_test(path) or conventions.is_hook(path)))
    return next(own, "")


def _printed(output: str) -> list[str]:
    found = re.search(r"^--- Captured stdout call ---\n(.*?)(?=^--- Captured |\Z)", output, re.M | re.S)
    return found[1].split("\n") if found else []


def _after_native_traceback(report: str) -> list[str]:
    _, found, rest = report.rpartition('\n  File "')
    return rest.split("\n")[1:] if found else []


def _explains_with(line: str, test_names: Collection[str]) -> bool:
    return bool(re.match(r"\s*\+\s+(where|and) ", line)) and any(name in line for name in test_names)


def clipped(lines: Sequence[str]) -> str:
    short = [x if len(x) <= _MAX_LINE_CHARACTERS else f"{x[:_MAX_LINE_CHARACTERS]}..." for x in lines]
    return "\n".join(short if len(short) <= _MAX_LINES else [*short[:_MAX_LINES], "..."])


def read_compile_errors(output: str, shown: Collection[str] = ()) -> Symptom:
    """Take a compiler's headlines, without the lines that it quotes. Those about `shown` names come first."""
    found = dict.fromkeys(" ".join("".join(x).split()) for x in _COMPILE_ERROR.findall(output))
    lines = [x for x in found if x != "too many errors"]
    lines = sorted(lines, key=lambda line: _missing(line) not in shown)[:_MOST_COMPILE_ERRORS]
    text = clipped(lines) or _cleaned(output, ())
    return Symptom(UNCOMPILED, text, _missing(text))


def read_output(output: str, names: Collection[str], is_in_test: bool) -> Symptom:
    """Read the symptom from a runner's output, without the test's own `names`, its places or its stack.

    `is_in_test` says that the first place in `output` is a line of a test.
    """
    if output == TIMED_OUT.message:
        return Symptom("", "")
    text, raised = _cleaned(output, names), _LOGGED_ERROR.search(output)
    if re.search(r"^panic: ", output, re.M) or (" panicked at " in output and not is_in_test):
        error = PANIC
    elif _CRASHED.search(output):
        error = CRASH
    elif raised and not re.search(r"Assert|Comparison|^Error$", raised[1]):
        error = raised[1]
    else:
        error = WRONG_RESULT
    return Symptom(error, text, _missing(text) if error != WRONG_RESULT else "")


def _missing(text: str) -> str:
    found = _MISSING.search(text)
    return found[1] or found[2] if found else ""


def _cleaned(output: str, names: Collection[str]) -> str:
    output = re.sub(r"\n.*\n\[\.\.\.\]\n.*", "\n...", output)  # A runner's cut leaves halves of places.
    lines = [x for x in _STACK.sub("", output).replace("\r\n", "\n").split("\n") if not _LOG_NOISE.match(x)]
    text = "\n".join(_LOCATED.sub("", line).rstrip().expandtabs(4) for line in lines)
    for name in names:
        if re.search(r"[\s_]|test", name, re.I):  # A plain word may well be a value.
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "example", text)
    first, _, rest = text.strip().partition("\n")
    indent = "" if re.match(r"\s*(left|right):", rest) else rest[: len(rest) - len(rest.lstrip(" "))]
    rest = re.sub(f"(?m)^{indent}", "", rest)
    kept = [x for x in (first, *rest.split("\n")) if x.strip()]
    return clipped([x for at, x in enumerate(kept) if not at or x.strip() != kept[at - 1].strip()])
