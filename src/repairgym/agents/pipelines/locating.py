"""Which files to repair: the model names them, from the issue and a list of the repository's files."""

import posixpath
import re
from collections.abc import Sequence

from repairgym.agents.asking import Asker, NoUsableAnswer
from repairgym.agents.prompting import section, user
from repairgym.agents.relevance import files_by_relevance
from repairgym.envs.patch_prompt import text_of
from repairgym.harness.problem import Problem
from repairgym.languages.registry import language_named
from repairgym.patches.changes import SYMLINK, Tree
from repairgym.sandbox.protocol import REPO_ROOT

_MOST_FILES, _FILES_BY_WORDS = 5, 3
_PROMPT = f"""\
Below are an issue and the source files of its repository. Which files must be edited to fix it? Give at \
most {_MOST_FILES} full paths, the likeliest first, one a line, in one ``` block."""


def locate(problem: Problem, asker: Asker) -> list[str]:
    """Where the model names no file that exists, those that share most words with the issue."""
    files = problem.files
    is_source = language_named(problem.language).is_source
    sources = {path: files[path].data for path in files if is_source(path)}
    ranked = [
        path for path in files_by_relevance(problem.problem_statement, sources) if _is_editable(files, path)
    ]

    def complaint(answer: str) -> str | None:
        return None if paths_in(answer, files) else "it names no file of the repository by its full path"

    def converse(room: int) -> str:
        listing, count = _listing(ranked, room // 2)
        title = "The files" if count == len(ranked) else f"The {count} likeliest of {len(ranked)} files"
        parts = [
            _PROMPT,
            section("The issue", problem.problem_statement, room // 3),
            section(title, listing, room),
        ]
        return asker.converse([user("\n\n".join(parts))], complaint, seed=asker.seed_for("locate"))

    try:
        return paths_in(asker.fitting(converse), files)[:_MOST_FILES]
    except NoUsableAnswer:
        return ranked[:_FILES_BY_WORDS]


def paths_in(answer: str, files: Tree) -> list[str]:
    """From the last block that has any, or else from the prose. The end of a path will do if it is unique."""
    by_name: dict[str, list[str]] = {}
    for path in files:
        by_name.setdefault(posixpath.basename(path), []).append(path)

    def find(word: str) -> list[str]:
        word = word.strip().rstrip(".").removeprefix(f"{REPO_ROOT}/").removeprefix("./")
        ends = [
            x for x in by_name.get(posixpath.basename(word), ()) if "." in word and x.endswith(f"/{word}")
        ]
        return [word] if word in files else ends if len(ends) == 1 else []

    for text in [*reversed(answer.split("```")[1::2]), answer]:
        found = [
            path
            for line in text.splitlines()
            for word in ([line] if find(line) else re.findall(r"[\w./+@-]+", line))
            for path in find(word)
            if word is line or "." in posixpath.basename(path)  # In prose, `test` is a word.
        ]
        if editable := [path for path in dict.fromkeys(found) if _is_editable(files, path)]:
            return editable
    return []


def _is_editable(files: Tree, path: str) -> bool:
    return (blob := files[path]).mode != SYMLINK and text_of(blob) is not None


def _listing(ranked: Sequence[str], room: int) -> tuple[str, int]:
    """As many of the first paths as fit, sorted by name, and their number."""
    shown = []
    for path in ranked:
        if (room := room - len(path) - 1) < 0:
            break
        shown.append(path)
    return "\n".join(sorted(shown)), len(shown)
