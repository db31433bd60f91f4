"""Maven's console output, with a result for each test class: Multi-SWE-bench names Java's tests so."""

import re

from repairgym.languages.runner import without_colours
from repairgym.verdict import TestResult, severity

_LINE = re.compile(
    r"^(?:\[[A-Z]++\] )?Running (?P<started>\S++)[ \r]*+$"
    r"|Tests run: (?P<run>\d++), Failures: (?P<failures>\d++), Errors: (?P<errors>\d++), "
    r"Skipped: (?P<skipped>\d++), Time elapsed: (?P<rest>.*)",
    re.MULTILINE,
)


def class_results(log: str) -> dict[str, TestResult]:
    """A class passes if none of its tests fails and not all are skipped."""
    results: dict[str, TestResult] = {}
    running = ""
    for line in _LINE.finditer(without_colours(log)):
        if line["started"]:
            running = line["started"]
            continue
        # Later versions name the class here too, which holds when classes run side by side.
        name, running = line["rest"].partition("- in ")[2].strip() or running, ""
        if line["failures"].strip("0") or line["errors"].strip("0"):
            result = TestResult("failed", line[0].strip())
        else:
            result = TestResult("skipped" if line["skipped"] == line["run"] else "passed")
        if name:
            results[name] = max(results.get(name, result), result, key=severity)
    return results
