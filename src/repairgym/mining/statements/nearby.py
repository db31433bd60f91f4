"""Makes inputs that are near a test's own, so that a statement need not show what the hidden tests check.

Each is a guess. Only running it tells whether it still shows the bug.
"""

import re
from collections.abc import Collection, Iterable, Mapping

_ATOM = re.compile(r"(?<![\\%])(?<![^\W\d_])[A-Za-z]+(?![^\W\d_])|(?<![\\\d])\d+|\A[^\w\s]\Z")
_KEPT = {"http", "https", "www", "com", "org", "net", "example", "utf", "py", "txt", "true", "false", "null"}
_PLACEHOLDERS = {"foo": "baz", "bar": "qux", "baz": "qux", "abc": "xyz", "hello": "howdy", "world": "earth"}
_WORDS = """
x y z p q r k m ox ax ok cat dog sun fox lamp tree bird moon apple river stone cloud garden window silver
forest morning harvest lantern picture mountain elephant umbrella notebook pineapple telescope
lighthouse strawberry grasshopper marshmallow thunderstorm
""".split()  # noqa: SIM905 - a list would take a line for each word.
_NAMES = """
Al Jo Ann Max Mary Paul Alice Brown Martin Olivia Charles Rebecca Margaret Anderson Alexander Catherine
""".split()  # noqa: SIM905

Swaps = Mapping[str, str]
"""What replaces each word, in lower case, each run of digits, and each text of one sign."""


def atoms_in(text: str) -> list[str]:
    """List the words and runs of digits that might be replaced, placeholders and then the longest first."""
    found = dict.fromkeys(atom.lower() for atom in _ATOM.findall(text))
    return sorted(
        (atom for atom in found if atom not in _KEPT), key=lambda x: (x not in _PLACEHOLDERS, -len(x))
    )


def swaps_for(texts: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Choose a neighbour for each atom: of the same length, to keep any layout, and new to the texts."""
    spelled = {atom.lower(): atom for text in texts for atom in _ATOM.findall(text)}
    used, swaps = {*spelled, *map(str.lower, taken)}, {}
    for atom, written in spelled.items():
        if atom.isdigit():
            steps = (1, -1, 2, -2, 3) if len(atom) < 30 else ()
            options = [str(int(atom) + step).zfill(len(atom)) for step in steps if int(atom) + step > 0]
        elif not atom.isalpha():
            options = ["*", ";", "~"]
        else:
            names = map(str.lower, _NAMES if written.istitle() else ())
            options = [_PLACEHOLDERS.get(atom, ""), *names, *_WORDS]
        fitting = [x for x in options if len(x) == len(atom) and x not in used]
        if fitting and atom not in _KEPT:
            swaps[atom] = fitting[0]
            used.add(fitting[0])
    return swaps


def swapped(text: str, swaps: Swaps) -> str:
    """Replace the atoms throughout, with each letter in the case of the one that it replaces."""

    def replacement(found: re.Match[str]) -> str:
        new = swaps.get(found[0].lower())
        if new is None or new.isdigit():
            return new or found[0]
        return "".join(x.upper() if old.isupper() else x for old, x in zip(found[0], new, strict=True))

    return _ATOM.sub(replacement, text)
