"""Reading what the runner's script recorded.

Results come from libtest's log file alone. What a test program prints gives only messages, and the test to
blame for an early end. A program's passes count only if it also failed its canary, with a status to match.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages.runner import TIMED_OUT, Recording, shortened
from repairgym.languages.shell import HUNG
from repairgym.verdict import TestResult

_STATUSES = {"ok": "passed", "failed": "failed", "ignored": "skipped"}
_FAILED = 101
_LONGEST_PLACE = 1000
"""Each id repeats it, so a longer one could fill the memory."""
_ENTRY = re.compile(r"^(?=(?:ok|failed|ignored)[ :])", re.MULTILINE)
_DOC_NAME = re.compile(r"(?<!\S)\S++ - (?:(\S.*?) )?\(line \d+\)")
_STARTED = re.compile(r"^test (\S+(?: - .*?\(line \d+\))?)(?: - [a-z _]+)? \.\.\. ", re.MULTILINE)
_PRINTED = re.compile(r"^---- (.+) stdout ----$", re.MULTILINE)
_NOISE = re.compile(
    r"(?m)^(?:note: run with `RUST_BACKTRACE.*|warning: `--logfile`.*|error: \w*test failed, to re.*)\n?"
    r"|(?<=') \(\d+\)(?= (?:panicked|has overflowed))|; finished in [\d.]+s"
    r"|(?<!\n)\n++Caused by:\n +process didn't.*"
)
_VARYING = re.compile(r"(?<=0x)[0-9a-f]{6,}|(?<=/rustdoctest)\w+")


def doc_name(item: str) -> str:
    """Without the line, which any edit moves. So all examples of one item are one test."""
    return f"doc({item})"


def doc_item(name: str) -> str | None:
    return name[4:-1] if name.startswith("doc(") and name.endswith(")") else None


def _name(reported: str) -> str:
    doc = _DOC_NAME.fullmatch(reported)
    return doc_name(doc[1] or "") if doc else reported


def _steady(text: str) -> str:
    return shortened(_VARYING.sub("_", _NOISE.sub("", text)))


@dataclass
class _Program:
    place: str
    is_for_docs: bool
    pieces: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    status: int | None = None

    @cached_property
    def output(self) -> str:
        return "".join(self.pieces)

    def results(self) -> dict[str, TestResult]:
        parts, found = _PRINTED.split(self.output), Recording()
        printed = {
            x: _steady(text.partition("\nfailures:\n")[0])
            for x, text in zip(parts[1::2], parts[2::2], strict=True)
        }
        for entry in _ENTRY.split("\n".join(self.log))[1:]:
            word, last = re.split("[ :]", entry, maxsplit=1)[0], entry.strip().rpartition("\n")[2]
            doc = _DOC_NAME.search(last[-1000:]) if self.is_for_docs else None
            name = doc[0] if doc else last.rpartition(" ")[2]
            message = printed.get(name, "") if word == "failed" else ""
            found.add(f"{self.place}::{_name(name)}", TestResult(_STATUSES[word], message))
        return found.tests

    def to_blame(self) -> dict[str, TestResult]:
        """Tests run one at a time, and each is named as it starts."""
        if not (started := list(_STARTED.finditer(self.output))):
            return {}
        how = "was stopped" if self.status is None else "ended before the test did"
        said = f"{_steady(self.output[started[-1].end() :])}\nThe test program {how}.".strip()
        result = TIMED_OUT if self.status == HUNG else TestResult("failed", said)
        return {f"{self.place}::{_name(started[-1][1])}": result}

    @property
    def has_summed_up(self) -> bool:
        return "\ntest result: " in self.output or (self.is_for_docs and not self.output.strip())


def read_results(data: bytes, mark: str, canaries: Collection[str]) -> Recording:
    """`data` is console output, with lines `MARK EVENT NUMBER TEXT` from the script among it."""
    parts = re.split(rf"\n{re.escape(mark)} (\w+) (\d+) (.*)\n", data.decode(errors="replace"))
    programs: dict[str, _Program] = {}
    started: list[_Program] = []  # Test code can print a number again, which must erase no failure.
    recording, current, log = Recording(), None, []
    for event, number, text, output in zip(*(parts[at::4] for at in range(1, 5)), strict=True):
        if event in ("tests", "docs"):
            current = programs[number] = _Program(text[:_LONGEST_PLACE], event == "docs")
            started.append(current)
        elif event == "log" and number in programs:
            programs[number].log.append(text)
        elif event == "ended" and number in programs and re.fullmatch("[0-9]{1,3}", text):
            programs[number].status = int(text)
        elif event == "unbuilt":
            current, complaint = None, _errors(output)
            recording.compile_error = recording.compile_error or complaint
            recording.collectors[text] = TestResult("error", complaint)
        if current:
            current.pieces.append(output)
        log.append(output)
    for program in started:
        _settle(recording, program, canaries)
    recording.log = "".join(log).strip()[-100_000:]
    return recording


def _errors(output: str) -> str:
    blocks = re.split(r"(?m)^(?=error\b|warning\b)", output)
    return _steady("".join(block for block in blocks if not block.startswith("warning")))


def _settle(recording: Recording, program: _Program, canaries: Collection[str]) -> None:
    results = program.results()
    failed = {name for name, result in results.items() if result.status == "failed"}
    whole = program.has_summed_up and program.status == (_FAILED if failed else 0)
    if whole and not (canaries and results and failed.isdisjoint(canaries)):
        recording.add_all(results)
        return
    blamed = {name: result for name, result in program.to_blame().items() if name not in canaries}
    if canaries:  # Every other test runs again.
        recording.add_broken_off(blamed)
    else:
        recording.add_all(results | blamed)
    if not blamed:
        said = f"{_steady(program.output)}\nThe test program did not end as it should.".strip()
        recording.collectors[program.place] = (
            TIMED_OUT if program.status == HUNG else TestResult("error", said)
        )
