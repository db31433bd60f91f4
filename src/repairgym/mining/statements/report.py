"""Writes the report that a user would file, with no model. Each of its examples has been run."""

import ast
import builtins
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from repairgym.harness.evaluation.audit.fairness import text_of, words
from repairgym.mining.statements.cases import Cases
from repairgym.mining.statements.drafts import Draft
from repairgym.mining.statements.evidence import Evidence, find_leak
from repairgym.mining.statements.examples import ExampleFinder
from repairgym.mining.statements.intent import interface_of, title_and_intent
from repairgym.mining.statements.reproducer import PREAMBLE
from repairgym.mining.statements.rewriting import is_assertion
from repairgym.mining.statements.running import SCRIPT, ExampleRunner, Program
from repairgym.mining.statements.wording import Example, remark_on, section_of, title_of

_MOST_EXAMPLES, _MOST_FOR_INJECTED = 3, 2
_LONGEST_EXAMPLE, _LONG_REPORT = 6000, 4500
_MOST_RETREATS = 3


def reports(evidence: Evidence, runner: ExampleRunner, opening: str = "") -> Iterator[str]:
    """Yield the fullest report, and then others that keep more of the hidden tests back.

    An `opening` takes the place of the title and the commit's words.
    """
    choices = _python_examples if evidence.has_pytest_ids else _excerpts
    for examples in choices(evidence, runner):
        if (
            not _unshown_faults(examples, evidence)
            and examples
            and (text := _report(examples, evidence, opening))
        ):
            yield text


def _report(examples: Sequence[Example], evidence: Evidence, opening: str) -> str | None:
    sections = [section_of(example, examples[:at]) for at, example in enumerate(examples)]
    body = evidence.anonymous("\n\n".join(filter(None, [*sections, interface_of(evidence)])))
    title, intent = (opening.strip(), "") if opening else title_and_intent(evidence, body)
    plain = evidence.anonymous(title_of(examples[0], evidence.project))
    texts = ("\n\n".join(filter(None, x)) + "\n" for x in ([title or plain, intent, body], [plain, body]))
    return next((text for text in texts if not find_leak(text, evidence)), None)


def _needed_words(evidence: Evidence) -> set[str]:
    """Give the words that the tests may need from the statement: new names, and those of new messages."""
    if evidence.injected:
        return set(evidence.new_names)

    def added(changes: str) -> set[str]:
        pairs = ((text_of(x.old), text_of(x.new)) for x in getattr(evidence, changes))
        return set[str]().union(*(words(new) - words(old) for old, new in pairs))

    return {*evidence.new_names, *(added("fix") & added("tests"))}


def _unshown_faults(examples: Sequence[Example], evidence: Evidence) -> int:
    shown = {name for example in examples for name in example.test_ids}
    return sum(shown.isdisjoint(fault) for fault in evidence.faults)


def _function_of(example: Example) -> str:
    name = example.test_ids[0]
    return name.partition("[")[0].rpartition("::")[2] if ".py::" in name else example.code


def _choose(examples: Sequence[Example], evidence: Evidence, needed: Collection[str]) -> list[int]:
    """Choose the examples to show, by position. One that is deciding, or shows a needed word, always fits."""
    chosen: list[int] = []
    for at, example in enumerate(examples):
        shown = [examples[x] for x in chosen]
        told = "\n".join(x.code for x in shown)
        if len(example.code) > _LONGEST_EXAMPLE or any(example.code == x.code for x in shown):
            continue
        if evidence.faults:
            is_wanted = _unshown_faults([*shown, example], evidence) < _unshown_faults(shown, evidence)
        elif evidence.injected:  # It is one fault, so a second example must show another side of it.
            is_news = all(title_of(example, "") != title_of(x, "") for x in shown)
            is_wanted = is_news and len(shown) < _MOST_FOR_INJECTED
        else:
            has_room = len(shown) < _MOST_EXAMPLES and len(told + example.code) < _LONG_REPORT
            # Several classes may inherit one test.
            is_repeat = any(_function_of(x) == _function_of(example) for x in shown)
            is_wanted = not shown or (has_room and not is_repeat) or example.is_deciding
        adds_word = not (words(example.code) - words(told)).isdisjoint(needed)
        text = evidence.anonymous("\n".join(section_of(x) for x in (*shown, example)))
        if (is_wanted or adds_word) and not find_leak(text, evidence):
            chosen.append(at)
    return chosen


# Python.


def _python_examples(
    evidence: Evidence, runner: ExampleRunner, allows_scripts: bool = True
) -> Iterator[list[Example]]:
    needed = _needed_words(evidence)
    finder = ExampleFinder(evidence, runner, needed, allows_scripts)
    drafts = sorted(
        finder.drafts(),
        key=lambda x: (not x.deciding, len(_program(x, evidence).code) + 300 * bool(x.reproducer.holders)),
    )
    order = _choose([_example(draft, evidence) for draft in drafts], evidence, needed)
    drafts = [drafts[at] for at in order]
    drafts = [new or old for old, new in zip(drafts, finder.varied(drafts), strict=True)]
    for retreats in range(1 + _MOST_RETREATS):
        are_true = runner.shows_the_bug([_program(draft, evidence) for draft in drafts])
        untrue = (draft for draft, is_true in zip(drafts, are_true, strict=True) if not is_true)
        # A project may rely on a module that pytest, or the process that forks the drafts, has imported.
        if not retreats and any(
            x.reproducer.path == SCRIPT and (x.deciding or not any(are_true)) for x in untrue
        ):
            yield from _python_examples(evidence, runner, allows_scripts=False)
            return
        if not (drafts := [draft for draft, is_true in zip(drafts, are_true, strict=True) if is_true]):
            return
        yield [_example(draft, evidence) for draft in drafts]
        drafts = _with_less(drafts, evidence)


def _with_less(drafts: Sequence[Draft], evidence: Evidence) -> list[Draft]:
    """Keep one more case back: an assertion that has others like it, or else a whole example."""

    def names_in(some: Sequence[Draft]) -> set[str]:
        return set(evidence.new_names) & words(" ".join(_program(x, evidence).code for x in some))

    places = range(len(drafts) - 1, -1, -1)
    shorter = [
        [*drafts[:at], x, *drafts[at + 1 :]] for at in places if (x := drafts[at].with_one_check_less())
    ]
    fewer = [[*drafts[:at], *drafts[at + 1 :]] for at in places]
    return next((x for x in (*shorter, *fewer) if names_in(x) == names_in(drafts)), [])


def _program(draft: Draft, evidence: Evidence) -> Program:
    """Give the code as it is shown. Where there is a doubt, comments say which lines fail."""
    failures, steps = draft.failures, draft.reproducer.steps
    remarks = {at: remark_on(symptom) for at, symptom in failures.items() if at != PREAMBLE}
    if PREAMBLE in failures:
        remarks = {}
    elif not is_assertion(steps[first := min(failures)]):  # What fails after it may only follow from it.
        remarks = {first: remarks[first]} if len(failures) > 1 else {}
    elif sum(map(is_assertion, steps)) == 1:
        remarks = {}
    if remarks:  # The text below the code tells of it.
        remarks[min(remarks)] = "fails here"
    program = draft.reproducer.shown(remarks)
    return replace(program, code=evidence.anonymous(program.code))


def _example(draft: Draft, evidence: Evidence) -> Example:
    program, symptom = _program(draft, evidence), draft.first
    calls = [x for x in reversed(symptom.calls) if x in words(program.code) and x[0] != "_"]
    called = re.findall(r"(\w+)\(", "".join(symptom.compared[:1]))
    checked = [x for x in called if x in calls or not any(hasattr(kind, x) for kind in (builtins, str, dict))]
    subject = next(chain((x for x in calls if x in checked), calls, checked), "")
    step = draft.reproducer.steps[at] if (at := next(iter(draft.failures))) != PREAMBLE else None
    awaited = re.match(
        r"with [\w.]*[rR]aises\w*\(([\w.]+|\([\w., ]+\))[,)]", ast.unparse(step) if step else ""
    )
    return Example(
        draft.test_ids,
        program.code,
        symptom,
        subject,
        how="" if program.path == SCRIPT else f"with pytest, as `{program.path}`",
        data=program.data,
        awaited=awaited[1] if awaited else "",
        is_deciding=bool(draft.deciding),
    )


# Other languages. Each run may take a build, so inputs are changed only if the report is asked for again.


def _excerpts(evidence: Evidence, runner: ExampleRunner) -> Iterator[list[Example]]:
    source = Cases(evidence, runner)
    cases = sorted(source.excerpts(), key=lambda x: (not x.is_new, len(x.example.code)))
    names = set(evidence.new_names)
    cases = [x for x in cases if x.is_new == cases[0].is_new or names & words(x.example.code)]
    order = _choose([x.example for x in cases], evidence, names)
    shown = [(cases[at], x) for at in order if (x := source.confirmed(cases[at]))]
    others = (x for at, x in enumerate(cases) if at not in order and _choose([x.example], evidence, ()))
    shown = (
        shown or [(case, x) for case in islice(others, _MOST_RETREATS) if (x := source.confirmed(case))][:1]
    )
    examples = [example for _, example in shown]
    yield examples
    for at, (case, _) in enumerate(shown):
        if varied := source.varied(case):
            examples = [*examples[:at], varied, *examples[at + 1 :]]
            yield examples
    while examples[1:] and names & words(examples[-1].code) <= words(" ".join(x.code for x in examples[:-1])):
        yield (examples := examples[:-1])
