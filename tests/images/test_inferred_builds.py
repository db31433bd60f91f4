"""Small projects of each kind, built for real with nothing but what their files say."""

import json
from contextlib import closing

import pytest

import repairgym
from repairgym import InputError, Limits, Recipe, get_backend
from repairgym.harness.prepare import prepare
from repairgym.images.git import read_commit

from projects import BUGGY, FIXED, HIDDEN_TESTS, PYPROJECT, TOY_FILES, call, commit, diff, git, shell
from stores import tar_of_layer

MODULE = """#include <Python.h>
static PyObject *add(PyObject *self, PyObject *args) {
    long a, b;
    return PyArg_ParseTuple(args, "ll", &a, &b) ? PyLong_FromLong(a - b) : NULL;
}
static PyMethodDef methods[] = {{"add", add, METH_VARARGS}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "calc", NULL, -1, methods};
PyMODINIT_FUNC PyInit_calc(void) { return PyModule_Create(&module); }
"""
# Optional, so that setup.py succeeds even where the compiler does not.
COMPILED = {
    "setup.py": "from setuptools import Extension, setup\n"
    "setup(name='calc', py_modules=[], ext_modules=[Extension('calc', ['calc.c'], optional=True)])\n",
    "calc.c": MODULE,
    "tests/test_calc.py": "from calc import add\n\n\ndef test_one():\n    assert add(1, 1) == 2\n",
}
TAGGED = """[build-system]
requires = ["setuptools", "setuptools-scm"]
[project]
name = "calc"
dynamic = ["version"]
optional-dependencies.test = ["iniconfig==1.0.0", "six==0.0.0.1", "toml"]
[tool.setuptools]
packages = ["calc"]
[tool.setuptools_scm]
"""
OLD = {
    "setup.py": "from setuptools import setup\nsetup(name='calc', packages=['calc'], install_requires=['idna'])\n",
    "calc/__init__.py": BUGGY,
    "tests.py": "import unittest\nfrom calc import add\n\n\nclass Sums(unittest.TestCase):\n"
    "    def test_sum(self):\n        self.assertEqual(add(2, 3), 5)\n",
}
CRATE = """[package]
name = "calc"
version = "1.0.0"
edition = "2021"
[lib]
crate-type = ["cdylib"]
[dependencies]
pyo3 = { version = "0.22", features = ["extension-module"] }
"""
IN_RUST = """use pyo3::prelude::*;
#[pyfunction]
fn add(a: i64, b: i64) -> i64 { a - b }
#[pymodule]
fn calc(m: &Bound<'_, PyModule>) -> PyResult<()> { m.add_function(wrap_pyfunction!(add, m)?) }
"""
MESON = "project('calc', 'c')\nimport('python').find_installation(pure: false).extension_module('calc', 'calc.c', install: true)\n"
CMAKE = """cmake_minimum_required(VERSION 3.18)
project(calc C)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
Python_add_library(calc MODULE calc.c WITH_SOABI)
install(TARGETS calc DESTINATION .)
"""


def built_by(package, backend, files):
    settings = f'[build-system]\nrequires = ["{package}"]\nbuild-backend = "{backend}"\n'
    settings += '[project]\nname = "calc"\nversion = "1.0"\n'
    return {"pyproject.toml": settings, "tests/test_calc.py": COMPILED["tests/test_calc.py"], **files}


OTHER_BACKENDS = {
    "meson": (built_by("meson-python", "mesonpy", {"meson.build": MESON, "calc.c": MODULE}), "calc.c"),
    "cmake": (
        built_by("scikit-build-core", "scikit_build_core.build", {"CMakeLists.txt": CMAKE, "calc.c": MODULE}),
        "calc.c",
    ),
    "rust": (built_by("maturin", "maturin", {"Cargo.toml": CRATE, "src/lib.rs": IN_RUST}), "src/lib.rs"),
}


def task_on(toy_task, folder, files, **update):
    place = {"source": str(folder), "base_commit": commit(folder, files), "pass_to_pass": ()}
    return toy_task.model_copy(update=place | update)


def in_image(task, command):
    with closing(get_backend("native").start(prepare(task).image, Limits())) as sandbox:
        return shell(sandbox, command)


def test_an_edit_to_c_takes_effect_and_a_compile_error_is_shown(toy_task, tmp_path, make_env):
    fix = diff({"calc.c": MODULE.replace("a - b", "a + b")}, COMPILED)
    task = task_on(toy_task, tmp_path, COMPILED, patch=fix)
    env = make_env(tasks=[task], command_timeout=300)

    def reply(name, **arguments):
        return env.step(call(name, **arguments))[0]

    def built_at():
        return reply("bash", command="date -ur calc.*.so +%Y-%s.%N")

    assert "1 failed" in reply("run_tests")
    assert "2000-" in built_at()
    reply("edit", path="calc.c", old="a - b", new="a + undeclared")
    for _ in range(2):
        report = reply("run_tests")
        assert "calc.c:4" in report
        assert report.endswith("No tests ran: compiling failed.")
    reply("edit", path="calc.c", old="a + undeclared", new="a + b")
    assert "1 passed" in reply("run_tests")
    first = built_at()
    assert "1 passed" in reply("run_tests")
    assert built_at() == first
    info = env.step(call("submit"))[4]
    assert (info["outcome"], info["patch"]) == ("resolved", fix)
    assert repairgym.grade(task, fix.replace("a + b", "a + c"), cache=False).outcome == "unresolved"


@pytest.mark.thorough
def test_an_extension_compiles_for_the_oldest_interpreter(toy_task, tmp_path):
    task = task_on(toy_task, tmp_path, COMPILED, patch="", recipe=Recipe(date="2015-06-01"))
    assert in_image(task, "python -c 'import calc; print(calc.add(3, 1))'; ar --version").startswith(
        "2\nGNU ar"
    )


def test_a_remotes_tags_give_the_version_and_a_bad_test_requirement_is_left_out(toy_task, tmp_path):
    commit(tmp_path, TOY_FILES)
    git(tmp_path, "tag", "v2.5.1")
    task = task_on(toy_task, tmp_path, {"pyproject.toml": TAGGED}, source=f"file://{tmp_path}")
    commit(tmp_path, {"calc/__init__.py": FIXED})
    git(tmp_path, "tag", "v3.0")
    assert read_commit(task.source, task.base_commit).version == "2.5.2.dev1"
    locked = prepare(task).locked_recipe.dependencies
    assert {line.partition("==")[0] for line in locked} & {"toml", "six"} == {"toml"}
    assert "iniconfig==1.0.0" in locked  # Only a source release, whose version setuptools-scm gives too.
    version = "python -c 'import importlib.metadata as m; print(m.version(\"calc\"))'"
    seen = in_image(task, f"{version}; git describe; git rev-list --all --count")
    assert seen.split() == ["2.5.2.dev1", "v2.5.2.dev1", "1"]


def test_a_unittest_project_of_2015_gets_its_own_days_dependencies(toy_task, tmp_path, make_env):
    columns = {"fail_to_pass": ("tests.py::Sums::test_sum",), "test_patch": ""}
    task = task_on(toy_task, tmp_path, OLD, recipe=Recipe(date="2015-06-01"), **columns)
    recipe = prepare(task).locked_recipe
    assert recipe.toolchain[0].startswith("python=3.6.")
    assert {"idna==2.0", "pytest==3.10.1"} <= set(recipe.dependencies)
    env = make_env(tasks=[task])
    assert env.step(call("run_tests"))[0].endswith("1 failed.")
    env.step(call("edit", path="calc/__init__.py", old="a - b", new="a + b"))
    assert env.step(call("run_tests"))[0] == "1 passed."
    assert env.step(call("submit"))[4]["outcome"] == "resolved"


def test_neither_an_injected_bugs_original_nor_a_hidden_file_is_in_the_image(toy_task, tmp_path):
    original = FIXED.replace("a + b", "a + b + len('as it once was') * 0")
    files = {"pyproject.toml": PYPROJECT, "calc/__init__.py": original, "tests/test_sum.py": HIDDEN_TESTS}
    files["tests_are_hidden.txt"] = ""
    bug = diff({"calc/__init__.py": BUGGY}, files)
    task = task_on(toy_task, tmp_path, files, bug_patch=bug, hidden_paths=("tests/",), test_patch="")
    layer = tar_of_layer(prepare(task).image.layers[-1])
    seen = layer + in_image(task, "git cat-file --batch-all-objects --batch").encode()
    assert b"tests_are_hidden.txt" in seen
    assert b"as it once was" not in seen
    assert b"test_sum" not in seen
    assert b"_pytest/" not in layer
    assert repairgym.grade(task, task.patch, cache=False).outcome == "resolved"
    with pytest.raises(InputError, match="calc-1: `bug_patch` does not apply"):
        prepare(task.model_copy(update={"bug_patch": task.patch}))


def test_an_image_has_what_a_developer_expects(toy_task):
    script = """pip list --format=freeze 2>/dev/null | grep ^calc
python -m venv /tmp/own && /tmp/own/bin/pip list --format=freeze 2>/dev/null | cut -d= -f1
ldconfig -p | grep -c -e libstdc++.so.6 -e libgomp.so.1
TZ=Asia/Tokyo date +%Z"""
    assert in_image(toy_task, script).split() == ["calc==1.0", "pip", "2", "JST"]


UNDECLARED = {
    "lib/setup.py": "import toml, setuptools\nsetuptools.setup(name='idna', packages=['idna'])\n",
    "lib/idna/__init__.py": f"import six\n{BUGGY}",
    "lib/uv.lock": '[[package]]\nname = "six"\nversion = "1.15.0"\n',
    "lib/tests/test_a.py": "import pytest\nname = 'mock'\npytest.importorskip(name)\n\n\ndef test_a():\n    pass\n",
}


def test_the_check_mends_a_package_in_a_subfolder_that_declares_nothing(toy_task, tmp_path):
    """It also bears the name of a package that the index has, and that pip holds a copy of."""
    task = task_on(toy_task, tmp_path, UNDECLARED, patch="", test_patch="")
    locked = dict(line.split("==") for line in prepare(task).locked_recipe.dependencies)
    assert ({"toml", "mock", "idna"} & locked.keys(), locked["six"]) == ({"toml", "mock"}, "1.15.0")
    seen = in_image(task, "pytest -q | tail -1; find / -xdev -name idna -type d")
    assert seen.startswith("1 passed")
    assert seen.splitlines()[1:] == ["/testbed/lib/idna"]


def test_no_packaging_tool_keeps_a_copy_of_the_project(toy_task, tmp_path):
    files = {
        "setup.py": "import setuptools\nsetuptools.setup(name='more-itertools', packages=['more_itertools'])"
    }
    files |= {"more_itertools/__init__.py": "", "tests/test_a.py": "def test_a():\n    pass\n"}
    recipe = Recipe(dependencies=("pytest", "setuptools>=71"), date="2024-10-01")
    task = task_on(toy_task, tmp_path, files, patch="", test_patch="", recipe=recipe)
    seen = in_image(task, "find / -xdev -name more_itertools -printf '%y %P\\n' | sort").splitlines()
    assert seen[0] == "d testbed/more_itertools"
    assert {line[0] for line in seen[1:]} == {"l"}


def test_a_policy_mends_what_no_rule_can_and_the_check_judges_it(toy_task, tmp_path, own_store):
    files = TOY_FILES | {"calc/__init__.py": f"open('/etc/calc.conf')\n{BUGGY}"}
    task = task_on(toy_task, tmp_path / "repo", files, patch="")
    install = "uv pip install --no-deps --editable ."
    proposals = [
        {"date": "2030-01-01"},
        {"install": [install]},
        {"install": [install, "touch /etc/calc.conf"]},
    ]
    answers, prompts = map(json.dumps, proposals), []

    def model(episode):
        prompts.append(episode.messages[-1]["content"])
        return f"```json\n{next(answers)}\n```"

    [built] = repairgym.build(task, policy=model)
    assert "`import calc` fails" in prompts[0]
    assert "some of the keys" in prompts[1]
    assert built.recipe == Recipe(**proposals[-1])
    assert in_image(task, "python -c 'import calc; print(calc.add(3, 1))'") == "2\n"


@pytest.mark.thorough
@pytest.mark.parametrize("backend_name", ["meson", "cmake", "rust"])
def test_an_edit_takes_effect_under_other_build_backends(toy_task, tmp_path, backend_name):
    files, source = OTHER_BACKENDS[backend_name]
    fix = diff({source: files[source].replace("a - b", "a + b")}, files)
    task = task_on(toy_task, tmp_path, files, patch=fix, recipe=Recipe(date="2024-12-01"))
    assert repairgym.grade(task, fix, cache=False).outcome == "resolved"
    assert repairgym.grade(task, fix.replace("a + b", "a * b"), cache=False).outcome == "unresolved"
