"""Which runner a Python project's files ask for, and in which order its test files run."""

import pytest

from repairgym.languages.python import conventions
from repairgym.languages.python.project import Project
from repairgym.languages.python.test_command import find_test_command
from repairgym.languages.python.unittest_runner import Unittest, python_runner
from repairgym.languages.runner import Request
from repairgym.patches.changes import Blob
from repairgym.task import Recipe

DJANGO_SCRIPT = "import argparse\nimport django\n"
SETTINGS = "INSTALLED_APPS = ['shop']\n"


def tree(files):
    return {path: Blob(text.encode()) for path, text in files.items()}


def runner(files, **recipe):
    return python_runner(Recipe(**recipe), tree({"tests/shop/test_a.py": "", **files}))


def tox(*lines):
    return {"tox.ini": "\n".join(["[testenv]", *lines])}


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"tests/runtests.py": DJANGO_SCRIPT}, "tests/runtests.py shop.test_a"),
        (
            tox("changedir = tests", "commands = {envpython} runtests.py {posargs}")
            | {"tests/runtests.py": DJANGO_SCRIPT},
            "runtests.py shop.test_a",
        ),
        ({"manage.py": "import sys, django\nsys.argv"}, "manage.py test --noinput tests.shop.test_a"),
        (
            {"tests/settings.py": SETTINGS},
            "-m django test --noinput --settings=tests.settings tests.shop.test_a",
        ),
        (
            tox(
                "commands = coverage run --source shop {envbindir}/django-admin test --settings t.s {posargs:x}"
            ),
            "-m django test --noinput --settings=t.s tests.shop.test_a",
        ),
        (tox("commands = python -Wd -m unittest discover -s tests"), "-m unittest shop.test_a"),
        ({"Makefile": "test:\n\t@$(PYTHON) -m unittest -v\n"}, "-m unittest tests.shop.test_a"),
        ({"run_tests.py": "import unittest\nunittest.TextTestRunner()"}, "run_tests.py"),
    ],
)
def test_a_project_gets_the_runner_that_its_files_name(files, command):
    invocation = runner(files).invocation(Request("/run", targets=["./tests/shop/test_a.py", "-q"]))
    assert invocation.command.splitlines()[-1] == f"exec python {command}"


@pytest.mark.parametrize(
    ("files", "recipe"),
    [
        ({}, {}),
        ({"bin/test": "import shop", ".travis.yml": "script:\n  - bin/test"}, {}),
        ({"runtests.py": "import django\nimport pytest"}, {}),
        ({"manage.py": "import django", "conftest.py": ""}, {}),
        ({"manage.py": "import django"}, {"dependencies": ["pytest-django==4.5.2"]}),
        ({"example/manage.py": "import django"}, {}),
        (tox("commands =", " python -m unittest", " pytest"), {}),
        (tox("commands = python -m unittest"), {"test_args": ["--doctest-modules"]}),
    ],
)
def test_pytest_serves_every_other_project(files, recipe):
    assert not isinstance(runner(files, **recipe), Unittest)


def test_only_options_for_plugins_and_settings_are_taken_from_tox():
    line = "pytest -v --cov shop -p pytester -n 2 -m slow --ds t.s \\\n  -c ci.ini --runslow {posargs:tests}"
    found = runner(
        tox("setenv =", " MODE = x", " PYTHONWARNINGS = all", f"commands = {line}") | {"ci.ini": ""}
    )
    assert found.options == ("-ppytester", "--ds=t.s", "-cci.ini", "--runslow")
    assert (found.command.env, found.protected_files([], {})) == ({"MODE": "x"}, ["ci.ini"])


def test_a_patch_can_neither_choose_the_command_nor_edit_its_script():
    found = runner({"runtests.py": DJANGO_SCRIPT})
    assert found.with_files(tree(tox("commands = pytest"))).command == found.command
    assert found.protected_files([], {}) == ["runtests.py"]


def test_a_script_that_runs_everything_is_narrowed_to_the_listed_modules():
    found, whole = (
        runner({"tests/runtests.py": DJANGO_SCRIPT}),
        "./tests/runtests.py --verbosity 2 --settings=s",
    )
    files = found.files_of(["test_b (shop.test_a.T)"], {})
    assert found.narrowed(whole, lambda: files) == f"{whole} shop.test_a"
    assert found.narrowed(f"{whole} other", lambda: files) == f"{whole} other"


@pytest.mark.parametrize(
    ("files", "version", "order"),
    [
        ({}, "8.1", ["t/a/x.py", "t/b.py", "u/c.py"]),
        ({}, "7.4", ["t/b.py", "t/a/x.py", "u/c.py"]),
        ({"pytest.ini": "[pytest]\ntestpaths = u t"}, "8.1", ["u/c.py", "t/a/x.py", "t/b.py"]),
    ],
)
def test_files_are_in_the_order_of_a_whole_run(files, version, order):
    assert (
        runner(files, dependencies=[f"pytest=={version}"]).in_order(["u/c.py", "t/b.py", "t/a/x.py"]) == order
    )


def test_a_docstring_leads_to_its_file_and_other_text_is_stray():
    files = tree({"tests/test_a.py": 'def test_a(self):\n    """\n    It adds.\n    More.\n    """\n'})
    assert conventions.files_of(["It adds."], {}, files) == ["tests/test_a.py"]
    assert conventions.stray_text(["It adds.", "[100%]", "Not here."], {}, files) == ["[100%]", "Not here."]


@pytest.mark.parametrize("path", ["vendor/x/conftest.py", "libs/x/conftest.py"])
def test_another_projects_conftest_does_not_choose_the_runner(path):
    files = {"tests/runtests.py": "import django\n", ".gitmodules": "\tpath = libs/x\n", path: ""}
    project = Project({name: Blob(text.encode()) for name, text in files.items()})
    assert find_test_command(project, "3.11").kind == "django"
