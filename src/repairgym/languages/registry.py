"""The languages, and which of them a repository is in."""

from repairgym.errors import InputError
from repairgym.languages.cfamily.language import C, Cpp
from repairgym.languages.command_runner import CommandRunner
from repairgym.languages.go.language import Go
from repairgym.languages.interface import Language
from repairgym.languages.java.language import Java
from repairgym.languages.javascript.language import JavaScript, TypeScript
from repairgym.languages.other import Other
from repairgym.languages.python.language import Python
from repairgym.languages.runner import TestRunner
from repairgym.languages.rust.language import Rust
from repairgym.patches.changes import Tree
from repairgym.task import Recipe

PYTHON, OTHER = Python(), Other()
LANGUAGES: tuple[Language, ...] = (
    PYTHON,
    Go(),
    Rust(),
    C(),
    Cpp(),
    JavaScript(),
    TypeScript(),
    Java(),
    OTHER,
)
"""The earlier wins a tie."""


def language_named(name: str) -> Language:
    for language in LANGUAGES:
        if language.name == name:
            return language
    names = ", ".join(language.name for language in LANGUAGES)
    raise InputError(f"The recipe's `language` is {name!r}. Give one of {names}.")


def language_of(recipe: Recipe, files: Tree) -> Language:
    """The recipe's; or else, of those whose project files are there, the one with most files."""
    if recipe.language:
        return language_named(recipe.language)
    if PYTHON.is_certain(files):
        return PYTHON
    found = [language for language in LANGUAGES if language.recognises(files)]
    default = OTHER if recipe.test_command else PYTHON
    return max(found, key=lambda x: sum(path.endswith(x.suffixes) for path in files), default=default)


def runner_for(recipe: Recipe, files: Tree) -> TestRunner:
    if recipe.test_command:
        return CommandRunner(recipe, files)
    return language_of(recipe, files).runner(recipe, files)
