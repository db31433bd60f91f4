import datetime
import json
import random
import socket

import pytest

import repairgym
from repairgym import BuildError, InputError, Recipe, Task
from repairgym.harness.prepare import prepare
from repairgym.languages.go.runner import read_events
from repairgym.languages.registry import language_named, language_of
from repairgym.patches.changes import Blob

from languages.toys.go import FILES, GO_MOD, HIDDEN, TOY
from projects import commit, diff

GO = language_named("go")


def tree(files):
    return {path: Blob(text.encode()) for path, text in files.items()}


@pytest.mark.parametrize(
    ("files", "recipe", "expected"),
    [
        (FILES | {"tools/test_release.py": ""}, {}, "go"),
        (FILES | {"setup.py": "", "tests/test_a.py": ""}, {}, "python"),
        (FILES, {"language": "python"}, "python"),
        ({"a.rb": ""}, {}, "python"),
        ({"a.rb": ""}, {"test_command": "rake", "test_report": "*.xml"}, "other"),
    ],
)
def test_the_language_is_found(files, recipe, expected):
    assert language_of(Recipe(**recipe), tree(files)).name == expected


def test_an_unknown_language_is_refused():
    with pytest.raises(InputError, match=r"'golang'\. Give one of python, .*go"):
        language_of(Recipe(language="golang"), {})


@pytest.mark.parametrize(
    ("asked", "year", "chosen"),
    [("1.13", 2020, 20), ("1.13", 2025, 24), ("1.21.0", 2022, 24), ("1.25.1", 2025, 25)],
)
def test_few_toolchains_serve(asked, year, chosen):
    files = tree({"go.mod": f"module m // go 1.99\n\nrequire (\n\tgo v1.98\n)\ngo {asked}\n"})
    assert GO.infer_recipe(Recipe(), files, datetime.date(year, 1, 1)).toolchain == (f"go-nocgo=1.{chosen}",)


@pytest.mark.parametrize(
    ("importer", "package", "expected"),
    [
        ("a_test.go", "calc_test", "x.test/go-calc"),
        ("sub/b.go", "sub", "x.test/go-calc"),
        ("b.go", "calc", "project"),
    ],
)
def test_a_project_from_before_modules_is_named_as_it_imports_itself(importer, package, expected):
    files = tree({"a.go": "package calc\n", importer: f'package {package}\nimport "x.test/go-calc"\n'})
    assert GO.infer_recipe(Recipe(), files, datetime.date(2017, 1, 1)).install[0] == f"go mod init {expected}"


def events(*steps, status=1):
    lines = [json.dumps({"Action": action, "Package": "m/p", "Test": test}) for action, test in steps]
    summary = json.dumps({"Action": "output", "Package": "m/p", "Output": "FAIL\n"})
    return "\n".join([*lines, summary, f"ended {status} p"]).encode()


def passes(data):
    return {x for x, result in read_events(data, 1, {".": "m"}, {"p::Test_c"}).tests.items() if result.passed}


def test_passes_count_only_with_the_canary_and_the_status():
    test, canary = [("run", "TestA"), ("pass", "TestA")], [("run", "Test_c"), ("fail", "Test_c")]
    whole = events(*test, *canary)
    assert passes(whole) == {"p::TestA"}
    assert passes(events(*test, status=0)) == passes(events(*test, *canary, status=0)) == set()
    assert passes(events(*test, ("fail", "TestA"), ("pass", "TestA"), *canary)) == set()
    for seed in range(300):
        rng = random.Random(seed)
        assert (
            passes(whole[: rng.randrange(len(whole))] + rng.choice([b"", b"\n[]", b'\n{"Test": 1}'])) == set()
        )


def task_on(folder, files, **columns):
    return Task(
        instance_id="go",
        source=str(folder),
        base_commit=commit(folder, files),
        problem_statement="",
        **columns,
    )


@pytest.mark.thorough
def test_an_unreachable_registry_is_a_build_error(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("GOPROXY", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name, value in {"GOSUMDB": "off", "GOPRIVATE": "", "GONOPROXY": "", "GOENV": "off"}.items():
            monkeypatch.setenv(name, value)
        task = task_on(tmp_path, FILES | {"go.mod": f"{GO_MOD}\nrequire example.test/dep v1.0.0\n"})
        with pytest.raises(
            BuildError, match=r"(?s)Fetching dependencies.*relay could not connect.*registry can be reached"
        ):
            prepare(task, "native")


@pytest.mark.thorough
def test_a_test_that_did_not_compile_counts_as_fixed_beside_vendored_code(tmp_path):
    files = FILES | {
        "go.mod": f"{GO_MOD}\nrequire example.test/dep v1.0.0\n",
        "vendor/modules.txt": "# example.test/dep v1.0.0\n## explicit\nexample.test/dep\n",
        "vendor/example.test/dep/dep.go": "package dep\n\nconst None = 0\n",
    }
    fix = {
        "plus.go": 'package calc\n\nimport "example.test/dep"\n\nfunc Plus(a, b int) int { return a + b + dep.None }\n'
    }
    tests = {"sum_test.go": HIDDEN.replace("Add", "Plus")}
    task = task_on(tmp_path, files, patch=diff(fix, files), test_patch=diff(tests, files))
    [found] = repairgym.validate([task], out=tmp_path / "valid.jsonl", repeats=1, backend="native")
    assert set(found.fail_to_pass) == {*TOY.fail_to_pass, *TOY.pass_to_pass}, found.reason


@pytest.mark.thorough
def test_swebenchs_rules(tmp_path):
    task = TOY.task(tmp_path)
    patches = (task.patch, TOY.patch({"NOTES": "None.\n"}))
    assert [repairgym.grade(task, x, rules="swebench", cache=False).resolved for x in patches] == [
        True,
        False,
    ]
