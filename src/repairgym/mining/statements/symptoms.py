"""Describes what a user would have seen of a failure: the error and its message, without the test's name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from repairgym.languages.runner import TIMED_OUT

WRONG_RESULT, UNCOMPILED = "a wrong result", "a compile error"
PANIC, CRASH, HANG = "a panic", "a crash", "a hang"
"""What stands for the exception where a runner names none."""
_MAX_LINES = 14
_MAX_LINE_CHARACTERS = 300
_REWRITES = [
    (re.compile(r"(?: object)? at 0x[0-9a-fA-F_.]+"), ""),
    (re.compile(r"/\S*?pytest-of-[^/]+/pytest-\d+/[^/\s'\"]+"), "/tmp/example"),
    (re.compile(r" \(/\S+\.py\)"), ""),
    (re.compile(r"/testbed/"), ""),
    (re.compile(r"(?:\w+\.)+<locals>\."), ""),
    (re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f]"), ""),
    (re.compile(r"/tmp/tmp\w{8}"), "/tmp/example"),
    (re.compile(r"\b(?:__main__|test_reproduce)\."), ""),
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
_MISSING_IN_PYTHON = re.compile(
    r"(?:cannot import name|No module named|has no attribute) '(?:[\w.]+\.)?(\w+)'"
)
_LOGGED_ERROR = re.compile(r"^\s*(?:\w+\.)*((?:[A-Z]\w*)?(?:Error|Exception))\b(?: \[\w+\])?(?::|$)", re.M)
_CRASHED = re.compile(
    r"SIG(SEGV|BUS|FPE|ILL)|Segmentation fault|SEGFAULT|Sanitizer|status 13[569]|stack overflow"
)
_MOST_COMPILE_ERRORS = 5


@dataclass(frozen=True)
class Symptom:
    error: str
    """The exception's class, or what stands for it."""
    text: str = ""
    missing: str = ""
    """A name that a compiler or a runtime could not find."""
    compared: Sequence[str] = ()
    """For a comparison in Python: the expression that was checked, its value, and the value expected."""
    calls: Sequence[str] = ()
    """The project's functions that a Python example had called by then."""


def read_exception(error: str, text: str, compared: Sequence[str], calls: Sequence[str]) -> Symptom:
    """Make a symptom of what a Python example raised, without the addresses and paths that vary."""
    for pattern, replacement in _REWRITES:
        text, compared = pattern.sub(replacement, text), [pattern.sub(replacement, x) for x in compared]
    missing = None if "'NoneType'" in text else _MISSING_IN_PYTHON.search(text)
    text = clipped(text.strip().split("\n"))
    return Symptom(error, text, missing[1] if missing else "", compared, calls)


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
        return Symptom(HANG)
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
