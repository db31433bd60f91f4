import datetime
import json
import random

import pytest

from repairgym.languages.python.pytest_runner import read_recording, without_addresses
from repairgym.languages.python.recipe import complete_recipe
from repairgym.patches.changes import Blob
from repairgym.task import Recipe


def infer(files, date="2024-06-01", **given):
    tree = {path: Blob(text.encode()) for path, text in files.items()}
    return complete_recipe(Recipe(**given), tree, datetime.date.fromisoformat(date))


@pytest.mark.parametrize(
    ("files", "date", "version"),
    [
        ({}, "2015-01-01", "3.9"),
        ({}, "2024-03-01", "3.11"),
        ({}, "2024-06-01", "3.12"),
        ({"setup.py": "setup(\n    python_requires='>=3.6, <3.11',\n)"}, "2024-06-01", "3.10"),
        ({"pyproject.toml": '[project]\nrequires-python = ">=3.13"'}, "2024-06-01", "3.13"),
        ({"PKG-INFO": "Requires-Python: >=3.9.2,!=3.12.*\n"}, "2024-06-01", "3.11"),
        ({"setup.cfg": "python_requires = >=nonsense", "pyproject.toml": "["}, "2024-06-01", "3.12"),
    ],
)
def test_the_interpreter_follows_the_date_and_the_metadata(files, date, version):
    assert infer(files, date).toolchain == (f"python={version}",)


def test_test_dependencies_are_gathered():
    pyproject = (
        '[project]\n[dependency-groups]\ntest = ["mock"]\ndocs = ["sphinx"]\n[tool.pytest]\naddopts = "--cov"'
    )
    recipe = infer({"pyproject.toml": pyproject, "tests/requirements.txt": "", "docs/requirements.txt": ""})
    assert recipe.dependencies == (
        "pytest",
        ".[test,tests,testing]",
        "-r tests/requirements.txt",
        "mock",
        "pytest-cov",
    )


@pytest.mark.parametrize("groups", ["[]", "{test = 3}", "{test = [{include-group = 'a'}]}"])
def test_odd_dependency_groups_are_passed_over(groups):
    assert infer({"pyproject.toml": f"dependency-groups = {groups}"}).dependencies == ("pytest",)


def test_a_project_without_packaging_is_not_installed():
    recipe = infer({"requirements.txt": "six"})
    assert (recipe.install, recipe.dependencies) == ((), ("pytest", "-r requirements.txt"))


def test_what_is_given_wins():
    recipe = infer({"setup.py": ""}, install=(), date="2021-06-01")
    assert (recipe.install, recipe.toolchain) == ((), ("python=3.9",))


def test_addresses_go_but_numbers_stay():
    text = "<a.B object at 0x7f01ab23cd40> <a.Long...b23cd40> <C at 0x7F0...D40> <Mock id='140223344556677'> 0xDEADBEEF"
    assert (
        without_addresses(text) == "<a.B object at 0x_> <a.Long...0x_> <C at 0x_> <Mock id='0x_'> 0xDEADBEEF"
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_recording_never_gains_a_pass(seed):
    rng = random.Random(seed)
    rows = [["finished", f"t.py::t{n}", rng.choice(["passed", "failed"]), "é\udc80"] for n in range(20)]
    whole = "".join(json.dumps(row) + "\n" for row in rows).encode()
    passed = {row[1] for row in rows if row[2] == "passed"}
    assert {name for name, result in read_recording(whole).tests.items() if result.passed} == passed
    for _ in range(200):
        at = rng.randrange(len(whole))
        junk = rng.choice([b"\xff", b"\n", b"\n[1,2,3,4]\n", b"\nnull\n", b"\n" + b"[" * 5000])
        tests = read_recording(whole[:at] + junk + rng.choice([b"", b"\n" + whole[at:]])).tests
        assert {name for name, result in tests.items() if result.passed} <= passed
