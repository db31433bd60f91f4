"""Tells the listed tests that an environment has lost from those that would not run anywhere."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from repairgym.verdict import TestResult

_NO_INTERNET = re.compile(
    r"Network is unreachable|Temporary failure in name resolution|Name or service not known|gaierror"
)
_SKIPPED_OFFLINE = re.compile(r"(?i)\b(internet|network|online|offline|remote[-_ ]data)\b")
_OTHER_PLATFORM = re.compile(
    r"(?i)\b(windows|win32|mac ?os|os ?x|darwin|cygwin|\w*bsd|solaris|aix|linux|posix|unix|pypy|jython"
    r"|cpython|32.?bit|python ?2|py2\w*)\b"
)
_SKIPPED_FOR_WANT = re.compile(
    r"(?i)\b(requir|need(?!s? (--|to |an? |\w+ing\b|rew|refactor|fix|work|more))"
    r"|install|import|missing|unavailable|dependenc|cannot (find|load|connect)"
    r"|could ?n.t (find|load|connect)|not (be )?(available|found|present|running|built|compiled)"
    r"|too old|no (?!longer|need|way|point|reason)\w)"
)
_SKIPPED_FOR_SERVICE = re.compile(r"(?i)\b(server|service|daemon|connect|running)")
_SKIPPED_FOR_INTERPRETER = re.compile(r"(?i)\bpy(thon)? ?[<>=]* ?3")

_PACKAGE = (
    "Add the package, or the version that the tests expect, to the recipe's `dependencies`. "
    "A program belongs in its `toolchain`."
)
_LIBRARY = "Add the conda-forge package that has it to the recipe's `toolchain`."
_SERVICE = "Start the server that they use with the recipe's `services`."
_INTERPRETER = "Name the Python that they need in the recipe's `toolchain`."
_UNKNOWN = (
    "They passed where the lists were made, so check the recipe's `date`, `dependencies` and `toolchain`."
)
_FAILS_FOR_WANT = (
    (r"cannot open shared object file|: command not found|unsupported locale setting", _LIBRARY),
    (r"FileNotFoundError: .*No such file or directory: '[\w+-]+'", _LIBRARY),
    (r"No module named|ImportError: |DistributionNotFound|PackageNotFoundError|VersionConflict", _PACKAGE),
    (r"fixture '\w+' not found|Missing optional dependency", _PACKAGE),
    (r"Connection refused|ConnectionRefusedError|could not connect to server", _SERVICE),
)


@dataclass(frozen=True)
class Loss:
    cause: str
    next_step: str


def needs_internet(result: TestResult) -> bool:
    """No recipe can mend this, since sandboxes are offline."""
    if result.status == "skipped":
        return bool(_SKIPPED_OFFLINE.search(result.message))
    return not result.passed and any(map(_NO_INTERNET.search, _said(result)))


def _said(result: TestResult) -> list[str]:
    """List the lines of a failure's message, without the source code that its traceback quotes."""
    return [line for line in result.message.splitlines() if not line.startswith((" ", "\t", ">"))]


def loss_of(result: TestResult, passed_elsewhere: bool) -> Loss | None:
    """Says what the environment lacks, for a listed test with this result under the reference fix.

    If the test is known to have passed elsewhere, any failure or skip is a loss. Otherwise its message must
    name something that is wanting, and not a platform.
    """
    if result.passed or result.status == "xfailed" or needs_internet(result):
        return None
    if result.status == "skipped":
        reason = " ".join(result.message.split())[:300]
        return _loss_by_skip(reason) or (Loss(f"skipped: {reason}", _UNKNOWN) if passed_elsewhere else None)
    for pattern, next_step in _FAILS_FOR_WANT:
        if lines := [line for line in _said(result) if re.search(pattern, line)]:
            return Loss(f"{result.status}: {lines[-1].removeprefix('E ').strip()[:300]}", next_step)
    if not passed_elsewhere:
        return None
    detail = "no test of this name runs" if result.status == "missing" else last_words(result)
    return Loss(f"{result.status}: {detail}", _UNKNOWN)


def _loss_by_skip(reason: str) -> Loss | None:
    if _OTHER_PLATFORM.search(reason):
        return None
    if _SKIPPED_FOR_INTERPRETER.search(reason):
        return Loss(f"skipped: {reason}", _INTERPRETER)
    if not _SKIPPED_FOR_WANT.search(reason):
        return None
    return Loss(f"skipped: {reason}", _SERVICE if _SKIPPED_FOR_SERVICE.search(reason) else _PACKAGE)


def last_words(result: TestResult) -> str:
    """The line of a failure's message that says most: pytest marks it, and a traceback ends with it."""
    said = [line[1:].strip() for line in result.message.splitlines() if line.startswith("E ")]
    return (said or result.message.strip().splitlines()[-1:] or [""])[0][:300]


def explain(losses: Mapping[str, Loss], listed: int) -> str:
    """Names the commonest causes, each with one of its tests, and what to do about them."""
    common = Counter(losses.values()).most_common(3)
    causes = (
        f"\n{count} {loss.cause} ({next(name for name, x in losses.items() if x == loss)})"
        for loss, count in common
    )
    steps = " ".join(dict.fromkeys(loss.next_step for loss, _ in common))
    opening = f"The environment loses {len(losses)} of {listed} listed tests, even with the reference fix:"
    return f"{opening}{''.join(causes)}\n{steps}"
