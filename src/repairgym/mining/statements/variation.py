"""Proposes other inputs for a Python example. Only running one tells whether it still shows the bug."""

import ast
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from repairgym.harness.evaluation.audit.fairness import words
from repairgym.languages.python.parsing import bound
from repairgym.mining.layout import is_product
from repairgym.mining.statements.drafts import Draft
from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.nearby import Swaps, atoms_in, swapped, swaps_for
from repairgym.mining.statements.reproducer import PREAMBLE, Replacing, Reproducer, sides_of
from repairgym.mining.statements.running import Result
from repairgym.mining.statements.sources import statements_in, used

_MOST_FILES_READ = 60


def _text_of(value: object) -> str:
    """Give a literal's text, or nothing if it is not one to change."""
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, str):
        return value
    return repr(value) if type(value) in (int, float) and re.fullmatch(r"[\d.]+", repr(value)) else ""


def _literals(form: Reproducer) -> list[str]:
    """List the texts of the inputs, and then those of the values that are expected."""
    sides = [both for step in form.steps for node in ast.walk(step) if (both := sides_of(node))]
    expected = {node for _, value in sides for node in ast.walk(value)}
    constants = sorted(form.constants(), key=lambda node: node in expected)
    return list(dict.fromkeys(filter(None, [*form.data.values(), *(_text_of(x.value) for x in constants)])))


def spelled_names(form: Reproducer) -> set[str]:
    """Give an example's attributes and keywords, which a string of the same spelling may stand for."""
    nodes = (node for part in (*form.steps, *form.helpers) for node in ast.walk(part))
    return {
        name.lower() for node in nodes if (name := getattr(node, "attr", None) or getattr(node, "arg", None))
    }


def vocabulary_of(evidence: Evidence) -> set[str]:
    """Give the words that probably mean something to the project: those of its sources' short strings."""
    fixed = {change.path: change.new for change in evidence.fix}
    paths = (x for x in evidence.files if x.endswith(".py") and is_product(x, evidence.language))
    near = sorted(paths, key=lambda x: -len(posixpath.commonprefix([x, *fixed])))[:_MOST_FILES_READ]
    blobs = filter(None, [*fixed.values(), *(evidence.files[path] for path in near)])
    return set[str]().union(*(_words_in_strings(blob.data) for blob in blobs))


@lru_cache(maxsize=2 * _MOST_FILES_READ)
def _words_in_strings(source: bytes) -> list[str]:
    code = re.sub(r'(?sm)""".*?"""|(^|\s)#\s.*?$', "", source.decode(errors="replace"))
    return atoms_in(" ".join(found[2] for found in re.finditer(r"""(['"])([^\s'"]+)\1""", code)))


def _is_special(atom: str, vocabulary: Collection[str]) -> bool:
    return int(atom) < 2 if atom.isdigit() else atom in vocabulary or not atom.isalpha()


def single_swaps(draft: Draft, vocabulary: Collection[str]) -> list[Swaps]:
    """List single replacements: the best of each literal before the second best of any."""
    texts = _literals(draft.reproducer)
    swaps = swaps_for(texts, words(draft.reproducer.shown().code))
    ranked = [
        (_is_special(atom, vocabulary), rank, at, atom)
        for at, text in enumerate(texts)
        for rank, atom in enumerate(x for x in atoms_in(text) if x in swaps)
    ]
    return [{atom: swaps[atom]} for atom in dict.fromkeys(x[-1] for x in sorted(ranked))]


def joint_swaps(form: Reproducer, possible: Iterable[Swaps], vocabulary: Collection[str]) -> list[Swaps]:
    """List ever larger sets of replacements, up to one that changes each literal that can be changed."""
    unchanged, chosen = [set(atoms_in(text)) for text in _literals(form)], list[Swaps]()
    for swaps in possible:
        [atom] = swaps
        if any(atom in x for x in unchanged) and not (chosen and _is_special(atom, vocabulary)):
            unchanged = [x for x in unchanged if atom not in x]
            chosen.append({**chosen[-1], **swaps} if chosen else swaps)
    return chosen


def with_swaps(form: Reproducer, swaps: Swaps) -> Reproducer:
    """Copy an example, with the replacements made in its literals and its data files."""
    form = form.copy()
    for node in set(form.constants()):
        if text := _text_of(node.value):
            new = swapped(text, swaps)
            kind: Any = type(node.value)
            node.value = new.encode("latin-1") if kind is bytes else kind(new)
    return replace(form, data={path: swapped(text, swaps) for path, text in form.data.items()})


def with_results(form: Reproducer, result: Result) -> Reproducer | None:
    """Expect what the reference fix gives, where that is a plain value of the kind that was expected."""
    steps = list(form.steps)
    for at, failure in result.failures.items():
        if at == PREAMBLE or not (failure.compared and (sides := sides_of(steps[at]))):
            return None
        earlier = (
            x.value for x in reversed(steps[:at]) if isinstance(x, ast.Assign) and bound(x) & used(sides[1])
        )
        expected = next(earlier, sides[1]) if isinstance(sides[1], ast.Name) else sides[1]
        try:
            [value] = (x.value for x in statements_in(failure.compared[1]) if isinstance(x, ast.Expr))
            old, new = ast.literal_eval(expected), ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            return None
        is_alike = type(old) is type(new) or {type(old), type(new)} == {int, float}
        # A right fix may round otherwise, and a result that is empty or false may be another behaviour.
        if not (is_alike and old and new) or old is True or re.search(r"\.\d{7}", failure.compared[1]):
            return None
        steps = [Replacing(expected, value).visit(step) for step in steps]
    return replace(form, steps=tuple(steps)) if result.failures else None
