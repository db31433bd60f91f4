"""The product on machines that lack things: Docker, a new bubblewrap, user namespaces, a network."""

import os
import tempfile
from pathlib import Path

import pytest

import repairgym
from repairgym.sandbox.native import find_bubblewrap
from repairgym.store.scratch import remove_tree

from projects import call, cli, path_without


@pytest.fixture
def folder():
    """A short path, as a socket needs."""
    path = Path(tempfile.mkdtemp())
    yield path
    remove_tree(path)


@pytest.fixture
def no_docker(folder):
    return {"DOCKER_HOST": f"unix://{folder}/no-engine.sock"}


def test_a_built_store_serves_episodes_read_only_and_offline(folder, no_docker):
    repairgym.build(repairgym.load_tasks("starter", limit=1))
    home = os.environ["REPAIRGYM_HOME"]
    offline = [find_bubblewrap(), "--dev-bind", "/", "/", "--unshare-net", "--ro-bind", home, home]
    (folder / "own.toml").write_text("limits = { memory_mb = 1234 }")  # So that no verdict is cached.
    arguments = (
        "rollout",
        "starter",
        "--limit",
        "1",
        "--policy",
        "reference",
        "--config",
        folder / "own.toml",
    )
    env = no_docker | {"REPAIRGYM_SCRATCH": str(folder / "scratch")}
    assert (
        "resolved, reward 1.000" in cli(*arguments, "--out", folder / "run", env=env, prefix=offline).stderr
    )
    without_scratch = cli("build", "starter", "--limit", "1", "--backend", "native", prefix=offline, status=1)
    assert "set REPAIRGYM_SCRATCH" in without_scratch.stderr


def test_doctor_explains_a_missing_engine(no_docker):
    said = cli("doctor", env=no_docker).stdout
    assert f"No Docker engine answers at {no_docker['DOCKER_HOST']}. Start one" in said


def test_a_trial_sandbox_that_is_killed_is_not_taken_for_a_machine_that_cannot(folder, monkeypatch):
    real, mark = find_bubblewrap(), folder / "killed"
    once = f'if [ "$1" != --version ] && mkdir {mark} 2>/dev/null; then kill -9 $$; fi'
    monkeypatch.setenv("PATH", path_without(folder, "bwrap"))
    (folder / "bin/bwrap").write_text(f'#!/bin/sh\n{once}\nexec {real} "$@"\n')
    (folder / "bin/bwrap").chmod(0o755)
    assert find_bubblewrap() == str(folder / "bin/bwrap")
    assert mark.exists()


def test_doctor_explains_an_old_bubblewrap(folder, no_docker):
    env = no_docker | {
        "PATH": path_without(folder, "bwrap"),
        "REPAIRGYM_HOME": str(folder / "home"),
        "REPAIRGYM_CONDA_CHANNEL": f"file://{folder}/no-channel",
    }
    (folder / "bin/bwrap").write_text("#!/bin/sh\necho bubblewrap 0.8.0\n")
    (folder / "bin/bwrap").chmod(0o755)
    said = cli("doctor", env=env, status=1).stdout
    assert "bubblewrap 0.8.0 is too old for overlays" in said
    assert "Install bubblewrap 0.11 or later" in said


def test_doctor_explains_blocked_user_namespaces_and_auto_falls_back_to_docker(toy_task, toy_image, folder):
    blocked = [find_bubblewrap(), "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    assert "User namespaces are blocked" in cli("doctor", prefix=blocked).stdout
    (folder / "tasks.json").write_text(toy_task.model_dump_json())
    played = cli(
        "rollout", folder / "tasks.json", "--policy", "reference", "--out", folder / "run", prefix=blocked
    )
    assert "resolved, reward 1.000" in played.stderr


def test_a_full_disk_is_an_error_and_never_a_reward(toy_task, toy_image, folder):
    small_disk = [
        find_bubblewrap(),
        "--dev-bind",
        "/",
        "/",
        "--size",
        str(600 << 20),
        "--tmpfs",
        folder / "disk",
    ]
    (folder / "tasks.json").write_text(toy_task.model_dump_json())
    (folder / "filler.py").write_text(
        f"act = lambda _: {call('bash', command='head -c 600M /dev/zero > /tmp/big')!r}"
    )
    arguments = ("rollout", folder / "tasks.json", "--policy", "python:filler:act", "--backend", "native")
    env = {"REPAIRGYM_SCRATCH": str(folder / "disk"), "PYTHONPATH": str(folder)}
    played = cli(*arguments, "--out", folder / "run", env=env, prefix=small_disk, status=1)
    assert "No space left" in played.stderr
    assert [episode.reward for episode in repairgym.load_run(folder / "run")] == [None]
