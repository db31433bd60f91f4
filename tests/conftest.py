"""Tests run on real sandboxes. They share one store, apart from the user's, and kept between runs."""

import os
import shutil
from collections import Counter
from contextlib import ExitStack, closing, suppress

import gymnasium as gym
import platformdirs
import pytest

from repairgym.harness.prepare import prepare
from repairgym.images.built import BuiltImage
from repairgym.images.steps import StepRecord
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Limits
from repairgym.store.home import Store
from repairgym.store.scratch import remove_tree

from cluster import two_nodes
from projects import make_toy_task
from stores import share_layers

os.environ["REPAIRGYM_HOME"] = os.environ.get("REPAIRGYM_TEST_HOME") or platformdirs.user_cache_dir(
    "repairgym-tests"
)
os.environ.pop("REPAIRGYM_SCRATCH", None)

FORKING = (
    "tests/envs/test_repair.py",
    "tests/envs/test_spaces.py",
    "tests/datasets/test_task_list.py",
    "tests/store/test_faults.py",
)
"""Before any worker has used Ray, whose native code can then crash a forked child."""
STARTED_FIRST = (
    *FORKING,
    "tests/languages/test_contract.py",
    "tests/test_install.py",
    "tests/docs/test_examples.py",
    "tests/images/test_inferred_builds.py",
    "tests/runs/test_cluster.py",
    "tests/rl/test_learning.py",
    "tests/images/test_housekeeping.py",
    "tests/agents/servers/test_transformers_serve.py",
    "tests/rl/engine/test_processes.py",
)
"""Then files of a few slow tests. Started last, one would keep a worker busy long after the others end."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist's workers take those files, and then the ones with the most tests."""
    if hasattr(config, "workerinput"):
        sizes = Counter(item.path for item in items)
        places = {config.rootpath / name: place for place, name in enumerate(STARTED_FIRST)}
        items.sort(key=lambda item: (places.get(item.path, len(places)), -sizes[item.path]))


@pytest.fixture(params=["native", "docker"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def toy_task(tmp_path_factory):
    return make_toy_task(tmp_path_factory.mktemp("calc"))


@pytest.fixture(scope="session")
def toy_image(toy_task):
    return prepare(toy_task).image


@pytest.fixture(scope="module")
def ray_cluster():
    """Two nodes on loopback, which `executor="ray"` then uses."""
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def start_sandbox(toy_image):
    with ExitStack() as stack:

        def start(backend, **limits):
            return stack.enter_context(closing(get_backend(backend).start(toy_image, Limits(**limits))))

        yield start


@pytest.fixture
def sandbox(start_sandbox, backend):
    return start_sandbox(backend)


@pytest.fixture
def native_sandbox(start_sandbox):
    return start_sandbox("native")


@pytest.fixture
def make_env(toy_task):
    """Makes a Repair-v0 on the toy task, already reset."""
    with ExitStack() as stack:

        def make(backend="native", **options):
            options = {"tasks": [toy_task], "cache": False, **options}
            env = stack.enter_context(gym.make("repairgym/Repair-v0", backend=backend, **options))
            env.reset(seed=0)
            return env

        yield make


@pytest.fixture
def own_store(toy_image, tmp_path, monkeypatch):
    """A store of this test's own, that holds the toy task's image and what is needed to build another."""
    shared, store = Store.current(), Store(tmp_path / "home" / Store.current().root.name)
    for program in ("programs/bubblewrap", "programs/ripgrep"):
        with suppress(FileNotFoundError):
            shutil.copytree(shared.root / program, store.root / program, symlinks=True)
    for key in shared.keys("images"):
        if (built := shared.get("images", key, BuiltImage)).image == toy_image:
            store.put("images", key, built)
    layers = set(toy_image.layers)
    for key in shared.keys("steps"):
        layer = (step := shared.get("steps", key, StepRecord)).layer
        if layer in toy_image.layers[:-1] or layer.role in ("tools", "relay"):
            store.put("steps", key, step)
            layers.add(layer)
    share_layers(shared, store, layers)
    # Unpacking and removing the same layers for each test would take longer than the test.
    monkeypatch.setenv("REPAIRGYM_SCRATCH", str(shared.root.parent / "scratch"))
    monkeypatch.setenv("REPAIRGYM_HOME", str(store.root.parent))
    yield store.root
    remove_tree(store.root.parent)
