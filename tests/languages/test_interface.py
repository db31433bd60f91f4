"""Parts of the interface that not every language uses."""

from dataclasses import replace

import pytest

from repairgym import BuildError, Recipe
from repairgym.harness.prepare import prepare
from repairgym.harness.protection import files_to_grade
from repairgym.languages import runner as scripts
from repairgym.languages.registry import Other
from repairgym.patches.changes import Blob, FileChange
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Limits

from languages.toys.shell import TOY
from projects import shell


class TestsAtTheEnd(Other):
    __test__ = False

    def with_tests_of(self, path, edited, tested):
        return b"#tests".join([edited.partition(b"#tests")[0], tested.partition(b"#tests")[2]])


def test_tests_inside_a_source_file_are_restored_around_the_fix(tmp_path):
    prepared = prepare(TOY.task(tmp_path))
    old, edited = Blob(b"bug #tests old"), Blob(b"fix #tests none")
    prepared = replace(prepared, hidden_tests=(FileChange("a.x", old, Blob(b"bug #tests hidden")),))
    vars(prepared)["language"] = TestsAtTheEnd()
    files = files_to_grade(prepared, [FileChange(path, old, edited) for path in ("a.x", "b.x")]).with_tests
    assert files == {"a.x": Blob(b"fix #tests hidden"), "b.x": Blob(b"fix #tests old")}


def test_a_source_that_comes_back_with_its_old_time_is_newer_than_the_build(native_sandbox):
    renew = scripts.renew_restored([".md"])
    shell(
        native_sandbox,
        f"cp -p README.md /tmp; echo > README.md; {renew}\nsleep 0.02; touch built; sleep 0.02",
    )
    assert shell(native_sandbox, f"cp -p /tmp/README.md .; {renew}\nfind * -newer built") == "README.md\n"


def test_a_hung_test_ends_with_the_tool_that_started_it(native_sandbox):
    hang = "watched 1 never flock /tmp/held sleep 600; echo $?; flock -w 60 /tmp/held echo free"
    assert shell(native_sandbox, f"{scripts.WATCHED}{hang}") == f"{scripts.HUNG}\nfree\n"


def with_toolchain(folder, *specs):
    recipe = Recipe(**TOY.recipe.model_dump() | {"toolchain": specs})
    return TOY.task(folder).model_copy(update={"recipe": recipe})


@pytest.mark.thorough
def test_a_missing_toolchain_is_a_build_error(tmp_path):
    with pytest.raises(BuildError, match=r"Could not get go-nocgo=0\.1 from conda-forge"):
        prepare(with_toolchain(tmp_path, "go-nocgo=0.1"))


@pytest.mark.thorough
def test_a_toolchain_from_debian(tmp_path):
    sandbox = get_backend("native").start(prepare(with_toolchain(tmp_path, "debian:jq")).image, Limits())
    try:
        assert shell(sandbox, "jq -n 2+3") == "5\n"
    finally:
        sandbox.close()
