"""Inference beyond the root's requirements: layouts, pins, optional packages, extensions and mends."""

import datetime

import pytest

from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import mending
from repairgym.languages.python.mending import Mender
from repairgym.languages.python.recipe import Mends, Repository
from repairgym.patches.changes import Blob
from repairgym.task import Recipe

DAY = datetime.date(2024, 6, 1)


def package(name, folder="", more=""):
    return {
        f"{folder}pyproject.toml": f'[project]\nname = "{name}"\n{more}',
        f"{folder}src/{name}/__init__.py": "",
    }


def repository(files):
    return Repository({path: Blob(text.encode()) for path, text in files.items()})


def inferred(files, **given):
    return repository(files).infer(Recipe(**given), DAY)


WORKSPACE = '[tool.uv.workspace]\nmembers = ["libs/*"]\nexclude = ["libs/old"]\n'


@pytest.mark.parametrize(
    ("files", "modules"),
    [
        (package("a", "python/") | package("b", "examples/b/"), ["python/src/a"]),
        (package("a") | package("b", "plugin/") | package("c", "tests/c/"), ["src/a"]),
        (package("a", more='dependencies = ["b==1"]') | package("b", "core/"), ["src/a", "core/src/b"]),
        (
            package("a", more=WORKSPACE) | package("b", "libs/b/") | package("c", "libs/old/"),
            ["src/a", "libs/b/src/b"],
        ),
        (
            package("a") | package("b", "tools/b/") | {"requirements.txt": "-e ./tools/b\n"},
            ["src/a", "tools/b/src/b"],
        ),
        ({"setup.py": "", "a/__init__.py": "", "a/setup.py": "", "tests/__init__.py": "", "x.py": ""}, ["a"]),
        (
            {"setup.py": "setup(name='A', package_dir={'': 'lib'})", "lib/a.py": "", "lib/b/__init__.py": ""},
            ["lib/a.py"],
        ),
    ],
)
def test_the_repositorys_packages_are_found(files, modules):
    assert list(repository(files).modules.values()) == modules


def test_a_member_is_installed_from_its_folder_with_its_extras_and_never_from_the_index():
    member = package("b", "libs/b/", 'dependencies = ["six"]\noptional-dependencies.x = ["idna"]')
    root = package("a", more=f'dependencies = ["b>=1"]\noptional-dependencies.test = ["b[x]"]\n{WORKSPACE}')
    recipe = inferred(root | member).recipe
    assert recipe.dependencies[1:] == ("six", ".", "./libs/b", "./libs/b[x]")
    assert "cd ./libs/b\nuv pip install" in recipe.install[1]
    static = repository(root | member).infer(Recipe(), DAY, Mends(asks_backend=False))
    assert static.recipe.dependencies[1:] == ("six", "idna")


ENVIRONMENT = """\ufeffdependencies:\r
  - python=3.10  # A comment.\r
  - conda-forge::numpy=1.26\r
  - matplotlib-base >=3\r
  - six=1.15.0=py_0\r
  - pip:\r
      - idna==3.1\r
"""


@pytest.mark.parametrize(
    ("files", "pins"),
    [
        ({"uv.lock": '[[package]]\nname = "a"\nversion = "1.0"\n[[package]]\nname = "own"'}, ("a==1.0",)),
        ({"poetry.lock": '[[package]]\nname = "a"\nversion = "2.0rc1"'}, ("a==2.0rc1",)),
        ({"Pipfile.lock": '{"default": {"a": {"version": "==3"}, "b": {"git": "x"}}}'}, ("a==3",)),
        ({"environment.yml": ENVIRONMENT}, ("six==1.15.0", "idna==3.1")),
        ({"uv.lock": "package = 3", "Pipfile.lock": "[", "environment.yml": "a: [", "env.yml": "- 1"}, ()),
    ],
)
def test_lock_files_give_the_preferred_versions(files, pins):
    assert repository(files).preferred_versions == pins


def test_a_conda_environment_gives_the_interpreter_and_the_requirements():
    found = inferred({"environment.yml": ENVIRONMENT})
    assert found.recipe.toolchain == ("python=3.10",)
    assert found.optional == ("numpy==1.26.*", "matplotlib>=3", "six==1.15.0", "idna==3.1")


def test_packages_that_tests_skip_without_are_added_if_the_project_vouches_for_them():
    extras = 'optional-dependencies.all = ["scipy>=1", "PyYAML", "unused", "torch", "dask[array]"]'
    tests = """import json, made_up
from helper import x
pytest.importorskip("pandas.io")
def test_a(mocker):
    import yaml, torch
    import torch
@pytest.mark.skipif(not HAS_SCIPY)
@skip_without("dask")
def test_b(): pytest.importorskip("helper")
"""
    found = inferred(package("a", more=extras) | {"tests/test_a.py": tests, "tests/helper.py": ""})
    assert set(found.against_skips) == {"pytest-mock", "dask[array]", "pandas", "scipy>=1", "PyYAML"}
    assert set(found.guessed) == {"pytest-mock", "pandas"}


def test_a_toolchain_that_names_no_python_is_added_to_the_inferred_one():
    assert inferred({}, toolchain=("redis-server",)).recipe.toolchain == ("python=3.12", "redis-server")
    assert inferred({}, toolchain=("python=3.9",)).recipe.toolchain == ("python=3.9",)


def test_extensions_below_the_top_script_bring_what_their_sources_import():
    files = {
        "setup.py": "setup(name='a', install_requires=['joblib>={}'.format(V)] + more())",
        "a/__init__.py": "",
        "a/setup.py": "import numpy\nconfig.add_extension('fast', ['fast.pyx'])",
        "a/fast.pyx": "from scipy.linalg cimport cython_blas",
    }
    recipe = inferred(files).recipe
    assert recipe.toolchain[1:] == COMPILERS
    assert recipe.dependencies[1:] == ("setuptools", "wheel", "Cython", "numpy", "scipy", "joblib")


@pytest.mark.parametrize(
    ("backend", "source", "tool", "rebuild"),
    [
        ("mesonpy", "a.c", "pkg-config", "ninja -C"),
        ("scikit_build_core.build", "a.cpp", "make", "pip install"),
        ("maturin", "src/lib.rs", "rust=1.95", "pip install"),
    ],
)
def test_other_backends_compile_in_the_image(backend, source, tool, rebuild):
    system = f'[build-system]\nrequires = ["oldest-supported-numpy"]\nbuild-backend = "{backend}"'
    recipe = inferred(package("a", more=system) | {source: "", "Cargo.toml": '[package]\nname = "a"'}).recipe
    assert tool in recipe.toolchain
    assert "numpy" in recipe.dependencies
    assert "--no-build-isolation" in recipe.install[0]
    assert rebuild in recipe.rebuild[0]


def test_cython_translates_what_setup_py_only_knows_as_c():
    files = {"setup.py": "Extension('a', ['a/fast.c'])", "a/fast.pyx": "", "pyproject.toml": "[build-system]"}
    recipe = inferred(files).recipe
    assert "Cython" in recipe.dependencies
    assert all("cython ./a/fast.pyx" in command for command in (*recipe.install, *recipe.rebuild))
    assert "cython" not in inferred(files | {"a/fast.c": ""}).recipe.install[0]


def test_a_program_that_tests_look_for_is_in_the_toolchain():
    assert inferred({"tests/test_a.py": "shutil.which('gs')"}).recipe.toolchain[-1] == "ghostscript"


def test_a_library_that_the_build_would_download_comes_from_conda_forge():
    files = {
        "setup.py": "LOCAL_ZOO_VERSION = '2.1'\nExtension()",
        "a.c": "",
        "setup.cfg.template": "#system_zoo = False",
    }
    assert inferred(files).recipe.toolchain[-1] == "zoo=2.1"


FILES = package("a", more='optional-dependencies.x = ["PyYAML>=5"]') | {
    "setup.py": "",
    "tests/test_a.py": "import yaml",
}


def mended(propose):
    """Gives the first proposal that changes anything."""
    found = repository(FILES)
    return next(
        (x for x in propose(Mender(found, found.infer(Recipe(), DAY), Mends())) if x != Mends()), None
    )


@pytest.mark.parametrize(
    ("stage", "output", "mends"),
    [
        ("dependencies", "error: command 'gcc' failed: No such file", Mends(toolchain=COMPILERS)),
        ("dependencies", "error: Failed to parse metadata from built wheel", Mends(asks_backend=False)),
        (
            "dependencies",
            "fatal error: ffi.h: No such file",
            Mends(toolchain=(*COMPILERS, "pkg-config", "libffi")),
        ),
        ("dependencies", "the current Python version does not satisfy Python>=3.13", Mends(python="3.13")),
        ("dependencies", "Something else.", None),
        ("install", "No module named 'yaml'", Mends(required=("PyYAML>=5",), install="develop")),
        ("install", "No module named 'imp'", Mends(python="3.11")),
        (
            "install",
            "module 'setuptools.build_meta' has no attribute 'build_editable'",
            Mends(install="develop"),
        ),
    ],
)
def test_a_failed_step_is_mended_by_its_cause(stage, output, mends):
    assert mended(lambda mender: mender.after_failure(stage, output)) == mends


@pytest.mark.parametrize(
    ("seen", "mends"),
    [
        ({}, None),
        (
            {"collection": "SKIPPED could not import 'bs4': No module named 'bs4'"},
            Mends(optional=("beautifulsoup4",)),
        ),
        ({"collection": "E No module named 'a.gone'\nE No module named 'tests'"}, None),
        (
            {"collection": "error: unrecognized arguments: --reruns"},
            Mends(required=("pytest-rerunfailures",)),
        ),
        (
            {"import_errors": {"a": "libGL.so.1: cannot open shared object file"}},
            Mends(toolchain=("debian:libgl1",)),
        ),
        ({"import_errors": {"a": "No module named 'a'"}}, Mends(install="path")),
        ({"broken_optionals": {"yaml": "RuntimeError"}}, Mends(left_out=("pyyaml",))),
        (
            {
                "import_errors": {
                    "a": 'File "/testbed/a.py"\nFile "/lib/site-packages/six/c.py"\nRuntimeError'
                },
                "broken_optionals": {"yaml": "RuntimeError", "six": "RuntimeError"},
            },
            Mends(left_out=("six",)),
        ),
        ({"unmet": ["six>=1"]}, Mends(required=("six>=1",))),
    ],
)
def test_what_the_check_finds_is_mended(seen, mends):
    sound = {"import_errors": {}, "broken_optionals": {}, "collection": "", "collects": True, "unmet": ()}
    findings = mending.Findings(**sound | seen, unmet_for_tests=(), uninstallable={})
    assert mended(lambda mender: mender.after_check(findings)) == mends


def test_installed_metadata_is_compared_with_the_lock():
    wheel = "Requires-Dist: a>=2\nRequires-Dist: B_c\nRequires-Dist: d; extra == 'test'\nRequires-Dist: ?\n"
    egg = 'e\n\n[:python_version < "3.8"]\nold\n\n[docs]\nsphinx\n\n[testing]\nf\n'
    found = mending.unmet_requirements(
        f"\0METADATA\n{wheel}\0requires.txt\n{egg}", ["a==1", "b-c==1"], "3.10"
    )
    assert found == (["a>=2", "e"], ["d", "f"])


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("setup.py", 'setup(install_requires=[\n    "core"\n])'),
        ("setup.py", "setup(install_requires=['core<2'])"),
        ("setup.py", """setup(install_requires=["core; python_version>'3'"])"""),
        ("setup.cfg", "[options]\ninstall_requires =\n    core\n"),
        ("pyproject.toml", '[project]\nname = "a"\n[tool.poetry.dependencies]\ncore = "^1"\n'),
        ("requirements-test.txt", "core==1.0\n"),
    ],
)
def test_a_sibling_is_the_repositorys_however_it_is_required(path, text):
    assert repository(package("a") | package("core", "core/") | {path: text}).own_names == {"a", "core"}


def test_a_script_of_a_siblings_name_does_not_require_it():
    scripts = {"setup.cfg": "[options.entry_points]\nconsole_scripts =\n    core=a:main\n"}
    files = package("a", more='[project.scripts]\ncore = "a:main"\n') | package("core", "core/") | scripts
    assert repository(files).own_names == {"a"}


def test_a_sibling_that_only_the_lock_shows_is_installed_from_the_repository():
    files = package("a") | package("core", "core/") | package("six", "vendor/six/")
    first = repository(files)
    assert first.locked_from_index(["core==2.0", "six==1.0", "pytest==8.0"]) == {"core"}
    again = Repository(first.root.files, {"core"})
    assert (again.modules["core"], again.locked_from_index(["core==2.0"])) == ("core/src/core", set())


def test_a_computed_name_is_kept_from_the_index_by_its_module():
    assert repository({"setup.py": "setup(name=about['title'])", "my_lib/__init__.py": ""}).own_names == {
        "my-lib"
    }


def test_an_exported_environment_gives_only_versions_that_python_knows():
    text = "dependencies:\n  - openssl=1.1.1w=h7f8727e_0\n  - _openmp_mutex=5.1=1_gnu\n  - six=1.16.0=pyh_1\n"
    assert repository(package("a") | {"environment.yml": text}).preferred_versions == ("six==1.16.0",)
