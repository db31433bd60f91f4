"""What one commit's build has resolved or compiled is not resolved or compiled for the next."""

from contextlib import closing

import pytest

from repairgym import Limits, get_backend
from repairgym.harness.prepare import prepare
from repairgym.images.build import build_image
from repairgym.images.steps import Step
from repairgym.images.variants import variant_of
from repairgym.store.home import Store

import projects
from projects import BUGGY, FIXED, TOY_FILES, commit, diff, shell
from stores import paths_in

COMPUTED = {
    "setup.py": "from setuptools import setup\nfrom calc.needs import NEEDS\n"
    "setup(name='calc', packages=['calc'], install_requires=NEEDS)\n",
    "calc/__init__.py": BUGGY,
    "calc/needs.py": "NEEDS = ['idna']\n",
    "tests/test_calc.py": TOY_FILES["tests/test_calc.py"],
}


@pytest.fixture
def steps(monkeypatch):
    """The names of the steps that the latest build ran."""
    names, run = [], Step.run
    monkeypatch.setattr(
        Step, "run", lambda step, doing, *rest: names.append(doing) or run(step, doing, *rest)
    )
    return names


@pytest.fixture
def build(toy_task, own_store, tmp_path, monkeypatch, steps):
    def build(day, files, folder="repo"):
        monkeypatch.setattr(projects, "DATE", f"{day}T12:00:00Z")
        base_commit = commit(tmp_path / folder, files | {"README.md": day})
        steps.clear()
        place = {"source": str(tmp_path / folder), "base_commit": base_commit}
        return build_image(toy_task.model_copy(update=place), "native")

    return build


def bytecode_in(built):
    members = Store.current().members(built.image.layers[-1])
    return {x.path: x.read() for x in members if x.path.endswith(".cpython-310.pyc")}


def test_commits_of_a_quarter_share_one_lock_and_repeat_no_failure(toy_task, build, steps):
    # This release of psycopg2 cannot be built without PostgreSQL's tools.
    files = TOY_FILES | {"requirements-test.txt": "psycopg2==2.7\n"}
    first = build("2023-04-20", files).image
    assert steps.count("Locking dependencies") == 1
    second = build("2023-04-02", files).image
    assert [x for x in steps if "dependencies" in x or "wheels" in x or "psycopg2" in x] == []
    assert first.layers[:-1] == second.layers[:-1] == prepare(toy_task).image.layers[:-1]


def test_a_package_without_a_wheel_is_compiled_once_for_all_locks(build, steps):
    files = TOY_FILES | {"requirements-test.txt": "docopt==0.6.2\n"}
    first = build("2023-04-20", files)
    assert "Compiling docopt==0.6.2" in steps
    second = build("2023-04-21", files | {"requirements-test.txt": "docopt==0.6.2\nsix\n"}, "other")
    assert first.recipe.dependencies != second.recipe.dependencies
    assert "Compiling docopt==0.6.2" not in steps
    with closing(get_backend("native").start(second.image, Limits())) as sandbox:
        assert shell(sandbox, "python -c 'import docopt' && pip freeze | grep docopt") == "docopt==0.6.2\n"


def test_computed_requirements_are_resolved_once_and_a_commit_that_needs_more_gets_it(build, steps):
    first = build("2023-04-20", COMPUTED)
    assert build("2023-04-21", COMPUTED).recipe.dependencies == first.recipe.dependencies
    assert "Locking dependencies" not in steps
    third = build("2023-04-22", COMPUTED | {"calc/needs.py": "NEEDS = ['idna<3']\n"})
    assert {"idna==3.4"} <= set(first.recipe.dependencies)
    assert {"idna==2.10"} <= set(third.recipe.dependencies)
    build("2023-04-23", COMPUTED, "fork")
    assert "Locking dependencies" in steps, "another repository's code has no say in this one's lock"


def test_unchanged_modules_keep_their_bytecode_and_nothing_shows_which(build, monkeypatch, tmp_path):
    files = TOY_FILES | {f"calc/m{n}.py": f"x = 'q'\nname{n} = {{'a', 'b', 'é'}}\nq = x\n" for n in range(20)}
    fixed = files | {"calc/__init__.py": FIXED, "calc/m3.py": "é = 1\n", "calc/new.py": "answer = 42\n"}
    first = bytecode_in(build("2023-04-20", fixed))
    reused, run = [], Step.run

    def listing(step, doing, *rest):
        if doing == "Compiling the snapshot":
            reused[:] = shell(step.sandbox, "find . -name '*.pyc'").split()
        return run(step, doing, *rest)

    monkeypatch.setattr(Step, "run", listing)
    (tmp_path / "repo/calc/new.py").unlink()
    second = bytecode_in(build("2023-04-21", files))
    assert len(reused) == 20
    assert not any("new" in x or "__init__" in x or "m3." in x for x in reused)
    assert second == bytecode_in(build("2023-04-22", files, "alone")) != first
    assert reused == []


def test_bytecode_that_another_commit_ships_stays_in_its_own_image(build, tmp_path):
    shipped = "calc/__pycache__/__init__.cpython-35.pyc"
    build("2023-04-20", TOY_FILES | {shipped: "another commit's"})
    (tmp_path / "repo" / shipped).unlink()
    assert f"testbed/{shipped}" not in paths_in(build("2023-04-21", TOY_FILES).image.layers[-1])


def test_git_trusts_the_images_index_and_still_sees_an_edit(toy_task, build):
    plain = build("2023-04-20", TOY_FILES)
    bug = diff({"calc/__init__.py": BUGGY.replace("a - b", "a * b")})
    variant = variant_of(plain, toy_task.model_copy(update={"bug_patch": bug}))
    for built in (plain, variant):
        with closing(get_backend("native").start(built.image, Limits())) as sandbox:
            assert shell(sandbox, "[ .git/index -nt calc/__init__.py ] && git status -s") == ""
        with closing(get_backend("native").start(built.image, Limits())) as sandbox:
            edit = "sed -i 's/a . b/a + b/' calc/__init__.py"
            assert shell(sandbox, f"{edit} && git status -s") == " M calc/__init__.py\n"
