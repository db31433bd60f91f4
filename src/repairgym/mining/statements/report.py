"""Writes the report that a user would file, from the failing tests and with no model."""

import ast
import builtins
import posixpath
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from repairgym.agents.llm import fenced
from repairgym.languages.braces.test_code import OPTION, Names, names_in
from repairgym.mining.candidates import STATEMENT, CandidateRejected
from repairgym.mining.statements.evidence import Evidence, find_leak, text_of, words
from repairgym.mining.statements.reproducer import Reproducer, cut_reproducer
from repairgym.mining.statements.scenario import find_test
from repairgym.mining.statements.sources import Function, Sources, bound, parse
from repairgym.mining.statements.symptoms import Symptom, read_symptom
from repairgym.mining.statements.wording import Cases, Example, report_of_additions, section_of, title_of
from repairgym.patches.changes import Blob

LEAKS = "the statement leaks the fix"
_MAX_TESTS_TRIED = 24
_INJECTED_CHOICE = 4
"""How many examples to compare for an injected bug. Any shows it, and thousands are written an hour."""
_MAX_EXAMPLES = 3
_MAX_CODE_CHARACTERS = 6000
_SHORT_REPORT = 2500
_DOCTEST = re.compile(r"^(?:Expected(?::| nothing)|UNEXPECTED EXCEPTION: )", re.M)


def new_names(evidence: Evidence) -> list[str]:
    """List the names that the fix brings in and its tests use, which an agent cannot guess.

    They are the modules, functions, classes, attributes, keywords and option strings that no source file has
    yet.
    """
    # Undoing a mutation seldom brings in even a word, and reading whole files is most of a report's cost.
    if evidence.injected and all(words(text_of(x.new)) <= words(text_of(x.old)) for x in evidence.fix):
        return []
    if not evidence.language.has_ast:
        return _new_beyond_python(evidence)
    offered, needed = set[str](), set[str]()
    for change in evidence.fix:
        if change.path.endswith(".py"):
            offered |= set(_defined_names(text_of(change.new))) - set(_defined_names(text_of(change.old)))
            if change.old is None:
                offered.add(change.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
    for change in evidence.tests if offered else ():
        if change.path.endswith(".py"):
            needed |= set(_used_names(text_of(change.new)))
    # Python itself gives special methods their names.
    names = {x for x in offered & needed if not re.fullmatch(r"__\w+__", x) and not hasattr(builtins, x)}
    for path in evidence.files:
        if names and path.endswith((".py", ".pyi", ".pyx")):
            text = text_of(evidence.files[path])
            names -= {name for name in names if name in text and _is_in_code(name, text)}
    return sorted(names)


def signatures(evidence: Evidence, names: Collection[str]) -> list[str]:
    """List the new or changed signatures that the tests need. A call does not show a compiler's types."""
    found, called = set[str](), set[str]()
    for test in evidence.tests if evidence.compile_error else ():
        called |= _names(test.path, test.new).used
    for change in () if evidence.language.has_ast or evidence.injected else evidence.fix:
        old, new = (_names(change.path, blob).signatures for blob in (change.old, change.new))
        changed = called & old.keys()
        found |= {
            text for name, text in new.items() if name in names or (name in changed and text != old[name])
        }
    return sorted(found)


def _names(path: str, blob: Blob | None) -> Names:
    return names_in(path, blob.data if blob else b"")


def _new_beyond_python(evidence: Evidence) -> list[str]:
    """Find `new_names` in other languages, with any new file that the tests or their build file refer to."""
    names, files = set[str](), set[str]()
    for change in evidence.fix:
        old, new = _names(change.path, change.old), _names(change.path, change.new)
        for test in evidence.tests:
            needs = _names(test.path, test.new)
            names |= (new.declared - old.used) & needs.used
            names |= (new.used - old.used) & needs.keys | (new.options - old.options) & needs.options
            file = posixpath.basename(change.path)
            path = rf"(?<![\w.-]){re.escape(file)}|/{re.escape(file.partition('.')[0])}['\"]"
            files |= {file} if not change.old and re.search(path, text_of(test.new)) else set()
    for path in evidence.files:
        if names and path.endswith(evidence.language.suffixes):
            blob = evidence.files[path]
            if any(name.encode() in blob.data for name in names):
                names -= _names(path, blob).used | _names(path, blob).options
    return sorted(names | files)


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _is_in_code(name: str, text: str) -> bool:
    """Tell whether a file uses `name` outside its comments and docstrings."""
    if not mentions(text, name):
        return False
    return not parse(text) or name in _defined_names(text) or name in _used_names(text)


def _defined_names(text: str) -> Iterator[str]:
    tree = parse(text)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Module | ast.ClassDef):
            yield from bound(ast.Module(node.body, []))
        elif isinstance(node, Function):
            yield from (x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        else:
            yield from _option(node)


def _used_names(text: str) -> Iterator[str]:
    tree = parse(text)
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield from name.split(".")
            case _:
                yield from _option(node)


def _option(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and OPTION.fullmatch(node.value):
        yield node.value


def write_report(evidence: Evidence, new_names: Collection[str] = ()) -> str:
    """Write a report from the failing tests. Its examples are chosen so as to show `new_names`."""
    candidates, problem = [], None
    most = _INJECTED_CHOICE if evidence.injected and not evidence.faults else None
    examples = _examples(evidence)
    if not evidence.has_pytest_ids:
        examples = (x for x in Cases(evidence).examples() if len(x.reproducer.code) <= _MAX_CODE_CHARACTERS)
    for example in sorted(islice(examples, most), key=lambda example: example.rank):
        if found := find_leak(section_of(example, evidence), evidence):
            problem = problem or found
        else:
            candidates.append(example)
    if (
        not (candidates or evidence.injected)
        and evidence.has_pytest_ids
        and (text := report_of_additions(evidence))
    ):
        return text
    if not candidates and problem:
        raise CandidateRejected(STATEMENT, LEAKS, problem)
    if not candidates:
        test_id = next(iter(evidence.failures), "")
        raise CandidateRejected(STATEMENT, "no reproducer can be cut from the tests", test_id)

    def unshown(examples: Sequence[Example]) -> int:
        return sum(not any(x.test_id in fault for x in examples) for fault in evidence.faults)

    first, *others = candidates
    report, chosen = f"{title_of(first, evidence)}\n\n{section_of(first, evidence)}", [first]
    for example in others:
        section = section_of(example, evidence, chosen)
        # A compiler lists every name that is missing, and says nothing of its use.
        told = report if evidence.has_pytest_ids else " ".join(x.reproducer.code for x in chosen)
        adds_name = (set(new_names) - words(told)) & words(example.reproducer.code)
        fits = len(chosen) < _MAX_EXAMPLES - evidence.injected and len(report + section) < _SHORT_REPORT
        is_useful = example.rank[:4] <= first.rank[:4] and _differs(example, chosen, evidence.injected)
        is_wanted = unshown([*chosen, example]) < unshown(chosen) if evidence.faults else fits and is_useful
        if (adds_name or is_wanted) and not find_leak(report + section, evidence):
            report += f"\n\n{section}"
            chosen.append(example)
    if unshown(chosen):
        raise CandidateRejected(STATEMENT, "the statement would show only one of the bugs")
    if wanted := signatures(evidence, new_names):
        report += "\n\nIt calls for:\n\n" + fenced("\n".join(wanted), first.reproducer.fence)
    return report + "\n"


def _differs(example: Example, chosen: Sequence[Example], injected: bool) -> bool:
    """Tell whether an example adds something to those chosen.

    A real fix may serve each of its tests in another way, but an injected bug is one fault.
    """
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
