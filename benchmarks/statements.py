"""Checks that the reproducer in each model-free report fails without the fix and passes with it.

python -m benchmarks.statements TASKS
"""

import json
import re
import sys
from collections import Counter

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing.running import Suite
from repairgym.harness.testing.session import TestSession
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.statements import Evidence, Writer
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import Limits


def evidence_of(prepared):
    task = prepared.task
    run = TestSession(prepared, "auto", Limits(), cache=True).run("structured", files_to_grade(prepared, ()))
    failures = {name: run.result_of(name).message for name in task.fail_to_pass}
    fix, tests = prepared.reference, prepared.hidden_tests
    return Evidence(task.project, prepared.baseline, fix, tests, failures, injected=bool(task.bug_patch))


def passes(prepared, report, changes):
    """Run the report's first example in the repository as the agent has it: with no hidden tests."""
    code = re.search(r"^(`{3,})python\n(.*?)\n\1$", report, re.S | re.M)[2]
    if "def test_reproduce(" not in code:
        script = "import doctest\nassert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest"
        code = f"{script}({code!r}, {{}}, '', '', 0)).failed" if code.startswith(">>>") else code
        code = f"def test_reproduce():\n    exec({code!r}, {{'__name__': '__main__'}})\n"
    files = {change.path: change.new for change in changes} | {"test_report.py": Blob(code.encode())}
    for path, text in re.findall(r"^`(.+)` holds:\n\n```\n((?s:.*?))```", report, re.M):
        files[path] = Blob(text.encode())
    session = TestSession(prepared, "auto", Limits(), cache=False)
    run = session.run("structured", GradedFiles(files, {}, ()), Suite(("test_report.py",)))
    return run.result_of("test_report.py::test_reproduce").passed


def check(tasks):
    counts = Counter(tasks=len(tasks))
    for task in tasks:
        prepared = prepare(task)
        try:
            report = Writer().write(evidence_of(prepared))["problem_statement"]
        except CandidateRejected:
            counts["rejected"] += 1
            continue
        is_faithful = not passes(prepared, report, ()) and passes(prepared, report, prepared.reference)
        counts["faithful" if is_faithful else "unfaithful"] += 1
    return dict(counts)


def reproducers(task):
    return check(repairgym.load_tasks("starter"))


MEASURES = (reproducers,)

if __name__ == "__main__":
    print(json.dumps(check(repairgym.load_tasks(sys.argv[1]))))
