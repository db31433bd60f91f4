"""The report that a user would file, made from the failing tests with no model."""

import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from repairgym.agents.prompting import fenced
from repairgym.mining.statements.additions import report_of_additions
from repairgym.mining.statements.cases import Cases
from repairgym.mining.statements.evidence import Evidence, Rejected, words
from repairgym.mining.statements.leaks import objection
from repairgym.mining.statements.names import signatures
from repairgym.mining.statements.reproducer import Reproducer, cut_reproducer
from repairgym.mining.statements.scenario import find_test
from repairgym.mining.statements.sources import Sources
from repairgym.mining.statements.symptoms import Symptom, read_symptom
from repairgym.mining.statements.wording import Example, section_of, title_of

LEAKS = "the statement leaks the fix"
_MAX_TESTS_TRIED = 24
_INJECTED_CHOICE = 4
"""Any of an injected bug's tests shows it, and thousands of these reports are written an hour."""
_MAX_EXAMPLES = 3
_MAX_CODE_CHARACTERS = 6000
_SHORT_REPORT = 2500
_DOCTEST = re.compile(r"^(?:Expected(?::| nothing)|UNEXPECTED EXCEPTION: )", re.M)


def write_report(evidence: Evidence, new_names: Collection[str] = ()) -> str:
    """Examples are chosen so as to show `new_names`, which the tests need."""
    candidates, problem = [], None
    most = _INJECTED_CHOICE if evidence.injected and not evidence.faults else None
    examples = _examples(evidence)
    if not evidence.by_pytest:
        examples = (x for x in Cases(evidence).examples() if len(x.reproducer.code) <= _MAX_CODE_CHARACTERS)
    for example in sorted(islice(examples, most), key=lambda example: example.rank):
        if found := objection(section_of(example, evidence), evidence):
            problem = problem or found
        else:
            candidates.append(example)
    if (
        not (candidates or evidence.injected)
        and evidence.by_pytest
        and (text := report_of_additions(evidence))
    ):
        return text
    if not candidates and problem:
        raise Rejected(LEAKS, problem)
    if not candidates:
        raise Rejected("no reproducer can be cut from the tests", next(iter(evidence.failures), ""))

    def unshown(examples: Sequence[Example]) -> int:
        return sum(not any(x.test_id in fault for x in examples) for fault in evidence.faults)

    first, *others = candidates
    report, chosen = f"{title_of(first, evidence)}\n\n{section_of(first, evidence)}", [first]
    for example in others:
        section = section_of(example, evidence, chosen)
        # A compiler lists every name that is missing, and says nothing of its use.
        told = report if evidence.by_pytest else " ".join(x.reproducer.code for x in chosen)
        adds_name = (set(new_names) - words(told)) & words(example.reproducer.code)
        fits = len(chosen) < _MAX_EXAMPLES - evidence.injected and len(report + section) < _SHORT_REPORT
        is_telling = example.rank[:4] <= first.rank[:4] and _differs(example, chosen, evidence.injected)
        is_wanted = unshown([*chosen, example]) < unshown(chosen) if evidence.faults else fits and is_telling
        if (adds_name or is_wanted) and not objection(report + section, evidence):
            report += f"\n\n{section}"
            chosen.append(example)
    if unshown(chosen):
        raise Rejected("the statement would show only one of the bugs")
    if wanted := signatures(evidence, new_names):
        report += "\n\nIt calls for:\n\n" + fenced("\n".join(wanted), first.reproducer.fence)
    return report + "\n"


def _differs(example: Example, chosen: Sequence[Example], injected: bool) -> bool:
    """A real fix may serve each of its tests in another way. An injected bug is one fault."""
    if any(example.reproducer.code == other.reproducer.code for other in chosen):
        return False
    if injected:
        return all(_title_words(example) != _title_words(other) for other in chosen)
    return sum(example.test == other.test for other in chosen) < 2


def _examples(evidence: Evidence) -> Iterator[Example]:
    sources, before = Sources(evidence.files_with_tests), Sources(evidence.files)
    cases: dict[str, list[str]] = {}
    for test_id in sorted(evidence.failures):
        cases.setdefault(test_id.partition("[")[0], []).append(test_id)
    is_new = {test: evidence.injected or _code(sources, test) != _code(before, test) for test in cases}
    # One case of each test comes before a second of any.
    order = sorted(
        (not is_new[test], turn, len(evidence.failures[test_id]), test, test_id)
        for test, ids in cases.items()
        for turn, test_id in enumerate(ids[:_MAX_EXAMPLES])
    )
    for *_, test, test_id in order[:_MAX_TESTS_TRIED]:
        output = evidence.failures[test_id]
        try:
            reproducer = cut_reproducer(evidence, sources, test_id)
        except RecursionError:
            continue
        # A real fix is too rare to give up for a name that its reader will have to look up.
        is_usable = reproducer and not (reproducer.undefined and evidence.injected)
        if reproducer and is_usable and len(reproducer.code) <= _MAX_CODE_CHARACTERS:
            yield Example(test_id, reproducer, read_symptom(output, evidence.test_names), is_new[test])
        elif not reproducer and (doctest := _from_doctest(output)):
            yield Example(test_id, *doctest, is_new=False)


def _code(sources: Sources, test: str) -> str:
    found = find_test(sources, test)
    if not found:
        return ""
    start = min(x.lineno for x in (found.function, *found.function.decorator_list))
    return "\n".join(found.home.text.split("\n")[start - 1 : found.function.end_lineno])


def _from_doctest(output: str) -> tuple[Reproducer, Symptom] | None:
    if not (found := _DOCTEST.search(output)):
        return None
    session = textwrap.dedent(
        "\n".join(re.findall(r"^(?:\d{3,}|\?\?\?) (.*)", output[: found.start()], re.M))
    )
    if ">>> " not in session:
        return None
    code = textwrap.dedent(session[session.rfind("\n", 0, session.index(">>> ")) + 1 :])
    called = re.findall(r"([\w.]+)\(", code.rpartition(">>> ")[2])
    subject = next((name for name in called if name not in ("print", "list", "sorted", "str")), "")
    result = re.split(r"\nTraceback \(most|\n\n?\S+:\d+: \w+", output[found.start() :])[0].strip()
    if raised := re.match(r"UNEXPECTED EXCEPTION: ((\w+).*)", result):
        return Reproducer(code, subject), Symptom(raised[2], raised[1])
    return Reproducer(code, subject), Symptom("AssertionError", result)


def _title_words(example: Example) -> tuple[str, str]:
    return example.reproducer.subject, example.symptom.error
