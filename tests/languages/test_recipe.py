import datetime

import pytest

from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import commands, recipe as versions
from repairgym.languages.python.project import Project
from repairgym.languages.python.recipe import infer_recipe
from repairgym.languages.python.requirements import poetry_specifier
from repairgym.patches.changes import Blob
from repairgym.task import Recipe

PROJECT = '[project]\nname = "My.Calc"\n'
POETRY_PROJECT = """build-system.build-backend = "poetry.core.masonry.api"
[tool.poetry]
name = "calc"
[tool.poetry.dependencies]
python = "^3.9"
"""


def project(files):
    return Project({path: Blob(text.encode()) for path, text in files.items()})


def inferred(files, day="2024-06-01", **given):
    return infer_recipe(Recipe(**given), project(files).files, datetime.date.fromisoformat(day))


def classifiers(*versions):
    return {"setup.py": repr([f"Programming Language :: Python :: {x}" for x in versions])}


@pytest.mark.parametrize(
    ("files", "day", "version"),
    [
        ({}, "2015-01-01", "3.6"),
        ({}, "2019-06-01", "3.7"),
        ({}, "2024-03-01", "3.11"),
        ({}, "2024-06-01", "3.12"),
        ({"setup.py": "setup(\n    python_requires='>=3.6, <3.11',\n)"}, "2024-06-01", "3.10"),
        ({"pyproject.toml": '[project]\nrequires-python = ">=3.13"'}, "2024-06-01", "3.13"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\npython = "~2.7 || ~3.9"'}, "2024-06-01", "3.9"),
        ({"PKG-INFO": "Requires-Python: >=3.9.2,!=3.12.*\n"}, "2024-06-01", "3.11"),
        ({"setup.cfg": "python_requires = >=nonsense", "pyproject.toml": "["}, "2024-06-01", "3.12"),
        (classifiers("2.7", "3.5"), "2016-06-01", "3.6"),
        (classifiers("3.8", "3.9"), "2024-06-01", "3.9"),
        (classifiers("3.4", "3.6"), "2024-06-01", "3.8"),
        ({"tox.ini": "[tox]\nenvlist =\n  py3{12,11,10}-x{1,2}\n  pypy3"}, "2023-02-22", "3.11"),
        ({"tox.ini": "[tox]\nenv_list = py3{8-10}, docs"}, "2024-06-01", "3.10"),
        ({"tox.toml": 'env_list = ["3.9", "lint"]'}, "2024-06-01", "3.9"),
    ],
)
def test_the_interpreter_follows_the_date_and_the_metadata(files, day, version):
    assert inferred(files, day).recipe.toolchain == (f"python={version}",)


TOX = """[base]
deps = shared
[testenv]
extras = fast
deps =
    {[base]deps}
    {[testenv]deps}
    -r{toxinidir}/ci/pins.txt
    py312: new  # A comment.
    py{27,36}: old
    !py27-!cov: modern
    cov,lint: coverage
    git+https://example.invalid/a.git
    {env:MORE:}
    examples/tutorial[test]
[testenv:docs]
deps = sphinx
"""
GROUPS = """[dependency-groups]
Test = ["mock", {include-group = "base"}]
base = ["six", {include-group = "test"}]
dev = ["mypy"]
"""
POETRY = """[tool.poetry.group.test.dependencies]
mock = "^4.1"
a = {version = "*", extras = ["x"], python = "<3.9"}
b = {git = "https://example.invalid/b.git"}
"""
PINS = "﻿--index-url x\r\nsix==1.16.0 \\\r\n  --hash=sha256:00\r\n-r ../more.txt\r\n-e .[fast]\r\nmy-calc==9\r\ntox\r\n"


@pytest.mark.parametrize(
    ("files", "needs"),
    [
        ({"pyproject.toml": GROUPS}, ["mock", "six"]),
        ({"pyproject.toml": '[dependency-groups]\ndev = ["mock", "pre-commit"]\ndocs = ["x"]'}, ["mock"]),
        (
            {"pyproject.toml": PROJECT + '[project.optional-dependencies]\ntests = ["a", "my_calc[b]"]'},
            ["a", ".[b]"],
        ),
        ({"setup.cfg": "[options.extras_require]\ntesting =\n  a>=1\n  b", "setup.py": ""}, ["a>=1", "b"]),
        ({"setup.py": "A = ['a']\nK = dict(tests_require=A + ['b'])\nsetuptools.setup(**K)"}, ["a", "b"]),
        ({"setup.py": "setup(extras_require={'test': ['a'], 'dev': ['b']})"}, ["a"]),
        ({"setup.py": "setup(extras_require={'test': read('x')})"}, [".[test]"]),
        ({"setup.py": "setup(extras_require=read())"}, [".[test,tests,testing]"]),
        ({"pyproject.toml": POETRY}, ["mock>=4.1,<5", "a[x]; python_version < '3.9'"]),
        ({"pyproject.toml": '[tool.poetry.dev-dependencies]\nmock = "1.2"'}, ["mock==1.2"]),
        ({"pyproject.toml": '[tool.pdm.dev-dependencies]\ntest = ["a"]\nlint = ["b"]'}, ["a"]),
        ({"pyproject.toml": '[tool.hatch.envs.default]\ndependencies = ["a"]'}, ["a"]),
        ({"pyproject.toml": '[tool.tox.env_run_base]\ndeps = ["a"]'}, ["a"]),
        ({"Pipfile": '[packages]\na = "*"\n[dev-packages]\nb = ">=1"'}, ["a", "b>=1"]),
        ({"tests/requirements.txt": "a", "docs/requirements.txt": "b", "requirements-dev.txt": "c"}, ["a"]),
        ({"requirements-dev.txt": "c", "requirements.txt": "a"}, ["a", "c"]),
        (
            {"pyproject.toml": PROJECT, "requirements/test.txt": PINS, "more.txt": "a\n-r more.txt"},
            ["six==1.16.0", "a", ".[fast]"],
        ),
        (
            {"tox.ini": TOX, "ci/pins.txt": "pinned==1", "setup.py": ""},
            ["shared", "pinned==1", "new", "modern", ".[fast]"],
        ),
        ({"tests/test_a.py": "import os\nfrom nose.tools import eq_\n"}, ["nose"]),
    ],
)
def test_requirements_of_tests_are_found_and_optional(files, needs):
    found = inferred(files)
    assert list(found.optional) == needs
    assert [x for x in found.recipe.dependencies if x not in (commands.RUNNER, ".")] == needs


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "dependency-groups = {test = 3}\ntool = 1"},
        {"pyproject.toml": "dependency-groups = {test = [{include-group = 'a'}, 1]}"},
        {"pyproject.toml": "[tool.poetry.dev-dependencies]\npython = [1]\n[tool.tox]\nenv_list = 3"},
        {"tox.ini": "deps = no section", "setup.cfg": "\0"},
        {"tox.ini": "[tox]\nenvlist = " + "{a,b}" * 60},
        {"setup.py": "print 'two'"},
        {"setup.py": "a0 = [1]\n" + "".join(f"a{n + 1} = a{n} + a{n}\n" for n in range(99))},
        {"setup.py": "setup(name=" + "[]+" * 5000 + "[])"},
    ],
)
def test_malformed_files_say_nothing(files):
    assert inferred(files).optional == ()


@pytest.mark.parametrize(
    ("poetry", "standard"),
    [("^0.2.3", ">=0.2.3,<0.3"), ("~1.2.3", ">=1.2.3,<1.3"), (">= 1, < 2", ">=1,<2"), ("1.*", "==1.*")],
)
def test_poetrys_constraints_are_translated(poetry, standard):
    assert poetry_specifier(poetry) == standard


def test_plugins_that_the_options_need_are_required():
    found = inferred({"pyproject.toml": '[tool.pytest.ini_options]\naddopts = ["--cov", "-n", "auto"]'})
    assert (found.recipe.dependencies[1:], found.optional) == (("pytest-cov", "pytest-xdist"), ())


def test_the_runners_own_repository_gets_no_other_copy():
    setup = "[metadata]\nname = pytest\n[options]\ninstall_requires = pluggy"
    files = {"setup.cfg": setup, "setup.py": "", "test-requirements.txt": "pytest==3"}
    assert inferred(files).recipe.dependencies == ("pluggy",)


def test_a_project_without_packaging_is_not_installed():
    recipe = inferred({"requirements.txt": "six"}).recipe
    assert (recipe.install, recipe.dependencies) == ((), (commands.RUNNER, "six"))


def test_what_is_given_wins_and_is_never_optional():
    files = {"setup.py": "", "tox.ini": "[testenv]\ndeps =\n  a\n  py38: b"}
    found = inferred(files, install=(), date="2020-06-01", dependencies=("a",))
    assert (found.recipe.install, found.recipe.toolchain, found.optional) == ((), ("python=3.8",), ())
    assert inferred(files, toolchain=("python=3.8.20",)).optional == ("a", "b")


@pytest.mark.parametrize(
    ("files", "compiled"),
    [
        ({"setup.py": "setup(ext_modules=[Extension('a', ['a.c'])])", "a.c": ""}, True),
        ({"setup.py": "setup(ext_modules=cythonize('a.pyx'))", "a.pyx": ""}, True),
        ({"setup.py": "setup(ext_modules = [])", "examples/a.c": ""}, False),
        ({"setup.py": "setup(ext_modules=modules)"}, False),
    ],
)
def test_only_extensions_bring_compilers(files, compiled):
    recipe = inferred(files).recipe
    assert (recipe.toolchain[1:], len(recipe.rebuild)) == ((COMPILERS, 1) if compiled else ((), 0))
    assert ("Cython" in recipe.dependencies) == ("a.pyx" in files)


def test_unittest_files_with_other_names_are_pointed_out():
    case = "class Sums(unittest.TestCase):\n    def test_a(self): pass\n"
    files = dict.fromkeys(("tests.py", "tests/sums.py", "tests/test_a.py", "calc/latest.py"), case)
    files["tests/util.py"] = "def test_helper(): pass\n"
    assert inferred(files).recipe.test_args == ("-o", "python_files=test_*.py *_test.py sums.py tests.py")
    assert inferred(files | {"pytest.ini": "[pytest]\npython_files = *.py"}).recipe.test_args == ()


@pytest.mark.parametrize(
    ("tag", "distance", "version"),
    [
        ("v1.2", 0, "1.2"),
        ("4.5.0", 40, "4.5.1.dev40"),
        ("8.0.0.dev0", 53, "8.0.0.dev53"),
        ("py3-calc-1.0rc1", 2, "1.0rc2.dev2"),
        ("nightly", 1, None),
    ],
)
def test_versions_follow_tags(tag, distance, version):
    assert versions.version_after(tag, distance) == version


def test_without_tags_the_changelog_gives_the_version():
    log = "Changelog\n=========\n\nVersions are like 9.9.\n\ncalc 7.4.0 (2023-06-23)\n\ncalc 7.3.2\n"
    assert versions.version_without_tags(project({"doc/en/changelog.rst": log})) == "7.4.0"
    assert versions.version_without_tags(project({})) == "0.0.0"


@pytest.mark.parametrize(
    ("setting", "tag"), [("", "v1.0"), ("tag_prefix =\nx = y", "1.0"), ("tag_prefix = calc-", "calc-1.0")]
)
def test_the_tag_has_the_prefix_that_versioneer_expects(setting, tag):
    assert versions.tag_for(project({"setup.cfg": f"[versioneer]\n{setting}"}), "1.0") == tag


@pytest.mark.parametrize(
    ("files", "own"),
    [
        (
            {"pyproject.toml": PROJECT + "dependencies = [\"six>=1; os_name != 'nt'\"]"},
            ["six>=1; os_name != 'nt'"],
        ),
        ({"pyproject.toml": PROJECT + 'dynamic = ["version"]'}, []),
        ({"setup.py": "setup(name='calc', python_requires='>=3.8')"}, []),
        ({"pyproject.toml": PROJECT + 'dynamic = ["dependencies"]'}, ["."]),
        ({"pyproject.toml": PROJECT + 'dependencies = ["tox"]'}, ["."]),
        ({"pyproject.toml": PROJECT, "setup.py": "setup(install_requires=read())"}, ["."]),
        ({"setup.py": "setup(name='calc', install_requires=['six', 'a>=2'])"}, ["six", "a>=2"]),
        ({"setup.py": "setup(name='calc', install_requires=['six'] + more)"}, ["."]),
        ({"setup.py": "setup(name='calc', install_requires=['six', other])"}, ["."]),
        ({"setup.py": "setup(name='calc')", "setup.cfg": "[options]\ninstall_requires =\n six"}, ["six"]),
        ({"setup.py": "setup(name='calc')", "setup.cfg": "[options]\ninstall_requires = file: a.txt"}, ["."]),
        ({"setup.py": "setup(name='calc', **settings)"}, ["."]),
        ({"setup.py": "setup(name='calc', extras_require={':python_version<\"4\"': ['six']})"}, ["."]),
        ({"setup.py": "setup(name='calc', pbr=True)"}, ["."]),
        ({"pyproject.toml": POETRY_PROJECT}, []),
        ({"pyproject.toml": POETRY_PROJECT + 'six = "*"'}, ["."]),
    ],
)
def test_the_build_backend_is_only_asked_for_requirements_that_cannot_be_read(files, own):
    assert inferred(files).recipe.dependencies == (commands.RUNNER, *own)


def test_developers_tools_are_left_out_unless_the_code_uses_them():
    files = {"requirements-dev.txt": "Sphinx\nmypy==1.0\nblack\npyyaml", "docs/conf.py": "import sphinx"}
    assert inferred(files | {"tests/test_a.py": "from mypy import api"}).optional == ("mypy==1.0", "pyyaml")
