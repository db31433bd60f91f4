import select
import socket

import pytest

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.images.git import read_submodules

from projects import HIDDEN_TESTS, TOY_FILES, commit, diff, git


@pytest.fixture
def project(tmp_path):
    """Its submodule lies beside it."""

    def make(url="../inner", name="dep"):
        linked = commit(tmp_path / "inner", {"a.c": "int a;\n"})
        outer = tmp_path / "outer"
        commit(outer, {".gitmodules": f'[submodule "{name}"]\npath = deps/a b\nurl = {url}\n'})
        git(outer, "update-index", "--add", "--cacheinfo", f"160000,{linked},deps/a b")
        git(outer, "commit", "-m", "Link")
        return outer

    return make


def texts(location):
    files, absent = read_submodules(str(location), "HEAD")
    return "\n".join(absent) or {path: blob.data for path, blob in files.items()}


def test_a_clone_gives_the_linked_commit_once_it_has_the_submodule(project, tmp_path):
    outer = project()
    assert texts(outer).startswith(f"The submodule deps/a b cannot be read. {outer} lacks it. Run `git sub")
    commit(tmp_path / "inner", {"a.c": "int later;\n"})
    git(outer, "clone", "--bare", "../inner", ".git/modules/dep")
    assert texts(outer) == {"deps/a b/a.c": b"int a;\n"}


def test_a_remote_gives_it_by_its_relative_url(project):
    assert texts(project().as_uri()) == {"deps/a b/a.c": b"int a;\n"}


def test_a_repository_cannot_name_a_folder_of_this_machine(project, tmp_path):
    outer = project(url=tmp_path / "inner", name="../../../inner")
    (outer / ".git/modules").mkdir()
    assert "no https address" in texts(outer.as_uri())
    assert "lacks it" in texts(outer)


def test_a_repository_cannot_name_a_service_of_this_machine(project):
    with socket.create_server(("127.0.0.1", 0)) as service:
        outer = project(url=f"https://127.0.0.1:{service.getsockname()[1]}/x.git")
        assert "REPAIRGYM_BUILD_HOSTS" in texts(outer.as_uri())
        assert not select.select([service], [], [], 0)[0]


def test_a_local_remote_gives_only_its_siblings(project):
    assert "not beside its parent" in texts(project(url="../../elsewhere/private").as_uri())


def test_a_python_project_gets_a_submodule_once_its_clone_has_it(toy_task, tmp_path, own_store, caplog):
    linked, outer = commit(tmp_path / "inner", {"five.txt": "5"}), tmp_path / "outer"
    commit(outer, TOY_FILES | {".gitmodules": '[submodule "data"]\npath = data\nurl = ../inner\n'})
    git(outer, "update-index", "--add", "--cacheinfo", f"160000,{linked},data")
    git(outer, "commit", "-m", "Link")
    tests = diff({"tests/test_sum.py": HIDDEN_TESTS.replace("5", "int(open('data/five.txt').read())")})
    place = {"source": str(outer), "base_commit": git(outer, "rev-parse", "HEAD"), "test_patch": tests}
    task = toy_task.model_copy(update=place)
    assert "data/five.txt" not in prepare(task).baseline
    assert "The submodule data cannot be read" in caplog.text
    git(outer, "clone", "--bare", "../inner", ".git/modules/data")
    assert repairgym.grade(task.model_copy(update={"instance_id": "again"}), task.patch).resolved
