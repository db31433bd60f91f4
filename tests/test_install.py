"""What a user gets from a built wheel or a git URL: a new environment, an empty store, and no root."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from agents.scripted_agents import fixing
from agents.scripted_server import ScriptedServer
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import repairgym
from repairgym.agents.harness import BUILT_IN
from repairgym.harness.prepare import prepare
from repairgym.store import programs
from repairgym.store.scratch import remove_tree
from scripts.install import uv_environment

from projects import path_without

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/repairgym"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV = Path(sys.executable).with_name("uv")
USER = 54321
"""Stands in for root. It has no name and no subordinate uids."""


def run(*command, **options):
    __tracebackhide__ = True  # A failure would show the environment, and any login in it.
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def uv(*arguments):
    return run(UV, *arguments, env=uv_environment(sys.executable))


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self):
        return self.folder / "env/bin/python"

    @property
    def program(self):
        return self.folder / "env/bin/repairgym"

    def as_plain_user(self, *command, **env):
        """With a home of its own, and none of the settings that lead into the checkout."""
        kept = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "XDG_"))}
        home = {
            "HOME": str(self.folder),
            "REPAIRGYM_HOME": str(self.folder / "store with spaces, commas: and colons"),
            "DOCKER_HOST": f"unix://{self.folder}/no-engine.sock",
        }
        user = {} if os.geteuid() else {"user": USER, "group": USER, "extra_groups": []}
        return run(*command, cwd=self.folder, env=kept | home | env, **user).stdout


@contextmanager
def with_python(version):
    """In a folder that every user can reach, unlike pytest's own or, perhaps, this interpreter's."""
    folder = Path(tempfile.mkdtemp()).resolve()
    folder.chmod(0o777)
    try:
        with programs.installed([f"python={version}"], str(folder / "python")) as (unpacked, _):
            shutil.move(unpacked, folder / "python")
        yield Environment(folder), folder / "python/bin/python"
    finally:
        remove_tree(folder)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", ROOT, "--out-dir", folder, "--python", sys.executable)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


@pytest.fixture(scope="module")
def core(dist):
    """The wheel with no extra, on Python 3.13."""
    with with_python("3.13") as (environment, python):
        uv("venv", environment.folder / "env", "--python", python)
        uv("pip", "install", dist[1], "-c", ROOT / "constraints.txt", "--python", environment.python)
        yield environment


SURVEY = """
import importlib, importlib.metadata, json, pkgutil, sys
import repairgym

for name in repairgym.__all__:
    getattr(repairgym, name)
missing = {}
for module in pkgutil.walk_packages(repairgym.__path__, "repairgym."):
    if not {"in_sandbox", "guest"} & set(module.name.split(".")):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            missing[module.name] = error.name
providers = importlib.metadata.packages_distributions()
print(json.dumps({"version": sys.version, "file": repairgym.__file__, "missing": missing, "providers": providers}))
"""


@pytest.fixture(scope="module")
def survey(core):
    """Run by the environment's owner, so it also leaves the bytecode that a plain user could not write."""
    return json.loads(run(core.python, "-I", "-c", SURVEY).stdout)


def package_files():
    return [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def names_of(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def test_the_wheel_holds_every_file_of_the_package_and_no_other(dist):
    held = {name for name in zipfile.ZipFile(dist[1]).namelist() if ".dist-info/" not in name}
    assert held == {str(path.relative_to(PACKAGE.parent)) for path in package_files()}


def test_the_sdist_holds_only_the_project(dist):
    with tarfile.open(dist[0]) as tar:
        held = [Path(name).parts[1:] for name in tar.getnames()]
    folders = {"benchmarks", "docs", "examples", "scripts", "src", "tests"}
    files = {
        ".gitignore",
        "CHANGELOG.md",
        "LICENSE",
        "Makefile",
        "PKG-INFO",
        "README.md",
        "constraints.txt",
        "pyproject.toml",
    }
    assert {parts[0] for parts in held} == folders | files
    assert not [parts for parts in held if "__pycache__" in parts]


def test_the_metadata_is_valid_and_complete(dist):
    [info] = (x for x in zipfile.Path(dist[1]).iterdir() if x.name.endswith(".dist-info"))
    metadata = Metadata.from_email((info / "METADATA").read_bytes())
    assert (metadata.license_expression, metadata.license_files) == ("MIT", ["LICENSE"])
    assert (info / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert metadata.description.strip() == (ROOT / "README.md").read_text().strip()
    assert {f"Programming Language :: Python :: {x}" for x in ("3.11", "3.13")} < set(metadata.classifiers)
    assert metadata.keywords


def test_the_core_has_no_torch_and_a_module_that_does_not_import_lacks_an_extra(core, survey):
    assert survey["version"].startswith("3.13.")
    assert Path(survey["file"]).is_relative_to(core.folder)
    assert "torch" not in survey["providers"]
    optional = names_of(text for extra in PROJECT["optional-dependencies"].values() for text in extra)
    assert {module: name for module, name in survey["missing"].items() if name not in optional} == {}
    # Harbor's adapter loads this module at first use, since its class has a base of Harbor's.
    unloaded = [x for x in survey["missing"] if x.startswith(("repairgym.cli", "repairgym.integrations"))]
    assert unloaded == ["repairgym.integrations.harbor.environment"]


def test_the_core_dependencies_are_those_that_the_code_names(survey):
    named = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names):
                    named |= {alias.name.partition(".")[0] for alias in names}
                case ast.ImportFrom(str(module), level=0):
                    named.add(module.partition(".")[0])
                case ast.Constant(str(text)):
                    named |= set(re.findall(r"^tree_sitter_[a-z]+", text))
    named -= {"repairgym", "pydantic_core"}  # pydantic pins its core.
    used = names_of(name for module in named for name in survey["providers"].get(module, ()))
    assert used == names_of(PROJECT["dependencies"])


FEATURES = {
    "repairgym.train(tasks, model='model', out='train')": "train",
    "repairgym.rollout(tasks, 'hf:model')": "train",
    "repairgym.rollout(tasks, 'vllm:model', base_url='http://127.0.0.1:1')": "train",
    "load('inference.verifiers.specs').load_verifier('judge:hf:model')": "train",
    "load('inference.verifiers.specs').load_verifier('value:folder')": "train",
    "repairgym.rollout(tasks, 'reference', executor='ray')": "ray",
    "repairgym.grade(tasks[0], '', rules='swebench')": "swebench",
    "load('harness.testing.logs').parser_names(tasks[0])": "swebench",
    "repairgym.grade(tasks[0], '', reward={'embedding': 1})": "embedding",
    "load('integrations.trl').EnvironmentFactory(tasks)": "trl",
    "load('integrations.mini_swe_agent').RepairGymEnvironment(tasks)": "mini-swe-agent",
}
TRY_EACH = """
import importlib, sys
import repairgym

tasks = repairgym.load_tasks("tasks.json")
load = lambda name: importlib.import_module(f"repairgym.{name}")
for feature in sys.argv[1:]:
    try:
        eval(feature)
    except repairgym.SetupError as error:
        print(error)
"""


def complaints(environment, task, *features):
    (environment.folder / "tasks.json").write_text(task.model_dump_json())
    return environment.as_plain_user(environment.python, "-c", TRY_EACH, *features).splitlines()


def command_in(complaint):
    return shlex.split(re.fullmatch(r".* needs .*\. Run `(.*)`\.", complaint)[1])


@pytest.mark.usefixtures("survey")
def test_each_feature_of_a_missing_extra_names_a_command_that_installs_it(core, toy_task):
    commands = [command_in(said) for said in complaints(core, toy_task, *FEATURES)]
    assert commands == [
        ["uv", "pip", "install", f"repairgym[{extra}]", "--python", str(core.python)]
        for extra in FEATURES.values()
    ]
    assert set(FEATURES.values()) <= PROJECT["optional-dependencies"].keys()
    ray = next(command for command in commands if "repairgym[ray]" in command)
    planned = uv(*ray[1:], "--dry-run").stderr
    assert "+ ray==" in planned
    assert "repairgym" not in planned.partition("Would install")[2]


def assert_that_the_demo_works(environment):
    path = path_without(environment.folder, "bwrap", "mmdebstrap", "docker", "git", "newuidmap", "newgidmap")
    said = environment.as_plain_user(environment.program, "doctor", PATH=path)
    assert "bubblewrap 0.1" in said
    assert "'repairgym[train]'" in said
    said = environment.as_plain_user(environment.program, "demo", PATH=path)
    rows = [line.split() for line in said.splitlines()]
    assert [row[-2:] for row in rows if row[1:2] == ["reference"]] == [["resolved", "1.00"]] * 3
    assert [row[-2:] for row in rows if row[1:2] == ["does"]] == [["empty_patch", "0.00"]] * 3
    assert "repairgym eval starter --predictions gold" in said
    [store] = environment.folder.glob("store *")
    assert store.stat().st_uid != 0


@pytest.mark.usefixtures("survey")
def test_a_plain_user_runs_the_demo_from_the_wheel_with_nothing_else_installed(core):
    assert_that_the_demo_works(core)


@pytest.mark.thorough
@pytest.mark.usefixtures("survey")
@pytest.mark.parametrize("harness", BUILT_IN)
def test_a_plain_user_has_a_real_harness_resolve_a_starter_task(core, harness):
    task = prepare(repairgym.load_tasks("starter").by_id("sqlparse-0.4.4-deepcopy"), "native").task
    with ScriptedServer(fixing(task.patch)) as server:
        core.as_plain_user(
            *(core.program, "rollout", "starter", "--ids", task.instance_id, "--backend", "native"),
            *("--harness", harness, "--policy", "openai:m", "--base-url", server.url, "--out", harness),
        )
    [episode] = repairgym.load_run(core.folder / harness)
    assert (episode.outcome, episode.stop_reason, episode.patch) == ("resolved", "submit", task.patch)
    assert (core.folder / harness).stat().st_uid != 0


@pytest.mark.thorough
def test_a_plain_user_installs_from_a_git_url_with_pip_runs_the_demo_and_adds_an_extra(toy_task):
    with with_python("3.11") as (environment, python):
        # The working tree as it is now, committed or not.
        repository = environment.folder / "repairgym.git"
        git = (
            "git",
            "--git-dir",
            repository,
            "--work-tree",
            ROOT,
            "-c",
            "user.name=a",
            "-c",
            "user.email=a@b",
        )
        run("git", "init", "--bare", repository)
        run(*git, "add", "--all", cwd=ROOT)
        run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
        run("chown", "-R", str(os.geteuid() or USER), repository)

        environment.as_plain_user(python, "-m", "venv", "env")
        environment.as_plain_user(environment.python, "-m", "pip", "install", f"git+{repository.as_uri()}")
        assert not list(environment.folder.glob("env/lib/python3.11/site-packages/torch*"))
        assert_that_the_demo_works(environment)

        remove_tree(repository)
        feature = "load('runs.driver').check_executor('ray')"
        [complaint] = complaints(environment, toy_task, feature)
        environment.as_plain_user(*command_in(complaint))
        assert complaints(environment, toy_task, feature) == []


@pytest.fixture
def checkout(tmp_path):
    """As much of one as is needed to make .venv."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "Makefile", tmp_path)
    return tmp_path


def test_make_refuses_to_test_another_python_than_the_one_named(checkout):
    venv.create(checkout / ".venv", symlinks=True)
    settings = checkout / ".venv/pyvenv.cfg"
    settings.write_text(re.sub(r"version = .*", "version = 3.10.4", settings.read_text()))
    command = ["make", "--no-print-directory", "test", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=checkout, capture_output=True)
    assert done.returncode
    assert f".venv has Python 3.10, not 3.{sys.version_info.minor}. Remove .venv".encode() in done.stderr
    assert b"pytest" not in done.stdout


@pytest.mark.thorough
def test_the_environment_is_made_with_a_distributions_python_that_lacks_ensurepip(checkout):
    script = "import sys, install; sys.modules['ensurepip'] = None; install.create_environment()"
    run("/usr/bin/python3", "-c", script, cwd=checkout / "scripts")
    assert run(checkout / ".venv/bin/uv", "--version").stdout.startswith("uv ")
