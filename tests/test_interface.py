"""The public interface stays as tests/interface.txt records it, and loads little."""

import ast
import inspect
import subprocess
import sys
import tarfile
from pathlib import Path

import gymnasium as gym
import pytest
import surface
import typer

import repairgym
from repairgym.agents.config import EpisodeConfig, RolloutConfig
from repairgym.cli.main import app
from repairgym.datasets.exports.selection import Filters
from repairgym.rl.config import TrainConfig

from projects import BUGGY

HEAVY = {"aiohttp", "docker", "git", "huggingface_hub", "pyarrow", "rattler", "ray", "torch", "transformers"}
SLOW_TO_START = {*HEAVY, "pydantic", "rich", "tree_sitter"}
CALLS = {
    **{
        name: name
        for name in (
            "build",
            "validate",
            "audit",
            "mine",
            "synth",
            "rollout",
            "replay",
            "export",
            "select",
            "train",
            "view",
            "compare",
        )
    },
    "eval": "evaluate",
    "merge": "merge_reports",
    "tasks rate": "rate_tasks",
    "tasks convert": "convert_tasks",
    "images pull": "pull_images",
    "images save": "save_images",
    "images push": "push_images",
    "images load": "load_images",
    "images prune": "prune_images",
}
FURTHER_KEYWORDS = {
    "export": inspect.signature(Filters).parameters,
    "replay": EpisodeConfig.model_fields,
    "rollout": RolloutConfig.model_fields,
    "select": EpisodeConfig.model_fields,
    "train": TrainConfig.model_fields,
}


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(app)


def python(script):
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_nothing_promised_is_removed_or_changed():
    if reason := surface.broken_promises(surface.recorded()):
        pytest.fail(reason, pytrace=False)


def test_what_the_docs_show_is_recorded():
    recorded = set(surface.recorded())
    if new := [line for line in surface.live() if line not in recorded and surface.is_documented(line)]:
        pytest.fail(
            "The docs seem to show these, so they would be promised. If users need them, record them with "
            "`python tests/support/surface.py`; if not, give them an underscore or list them in its INTERNAL:\n"
            + "\n".join(new),
            pytrace=False,
        )


def test_repair_v0_has_the_recorded_info(make_env):
    assert surface.info_lines(make_env()) == [x for x in surface.recorded() if " info[" in x]


@pytest.mark.parametrize(("words", "function"), CALLS.items())
def test_each_flag_has_the_name_of_its_keyword(words, function, program):
    known = {
        x for each in (function, "load_tasks") for x in inspect.signature(getattr(repairgym, each)).parameters
    }
    known |= set(FURTHER_KEYWORDS.get(function, ()))
    command = program
    for word in words.split():
        command = command.commands[word]
    flags = {x.opts[0].removeprefix("--").removeprefix("no-").replace("-", "_") for x in command.params}
    assert flags - known - {"json", "dataset_name"} == set()


def test_a_backend_can_unpack_an_image_with_public_names_alone(toy_task):
    class Unpacking:
        def start(self, image, limits, *, network=False):
            with tarfile.open(repairgym.layer_files(image)[-1]) as top:
                raise repairgym.SetupError(top.extractfile("testbed/calc/__init__.py").read().decode())

    repairgym.build(toy_task)
    with pytest.raises(repairgym.SetupError) as caught:
        gym.make("repairgym/Repair-v0", tasks=[toy_task], backend=Unpacking()).reset()
    assert str(caught.value) == BUGGY


def test_every_public_name_has_a_docstring_of_its_own():
    def is_documented(name):
        found = getattr(repairgym, name)
        # A dataclass or a named tuple without one gets its signature.
        return found.__doc__ and not (inspect.isclass(found) and found.__doc__.startswith(f"{name}("))

    assert [name for name in repairgym.__all__ if not is_documented(name)] == []


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(repairgym.__file__).read_bytes())
    [block] = [node.body for node in tree.body if isinstance(node, ast.If)]
    seen = {name.asname: node.module for node in block for name in node.names}
    assert seen == {name: getattr(repairgym, name).__module__ for name in repairgym.__all__}


@pytest.mark.parametrize(
    ("script", "forbidden"),
    [
        ("import repairgym", {*SLOW_TO_START, "typer"}),
        ("from repairgym.cli.main import app; app(['--help'], standalone_mode=False)", SLOW_TO_START),
        ("from repairgym import *", HEAVY),
    ],
    ids=["import", "help", "every name"],
)
def test_it_loads_no_module_that_it_does_not_need(script, forbidden):
    loaded = python(f"{script}\nimport sys; print(*sys.modules)").splitlines()[-1].split()
    assert "repairgym" in loaded
    assert forbidden & set(loaded) == set()


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, repairgym",
        "import importlib.util, repairgym; importlib.util.find_spec('gymnasium'); import gymnasium.spaces",
    ],
)
def test_the_environments_are_registered_whichever_is_imported_first(imports):
    names = "(x for x in gymnasium.registry if 'repairgym' in x)"
    said = python(f"{imports}; print(*{names}, type(gymnasium.__spec__.loader).__name__)")
    assert said == "repairgym/Repair-v0 repairgym/Patch-v0 SourceFileLoader\n"
