import json
import re
from types import SimpleNamespace

import pytest
from histories import START, TESTS, checking, edit, one_fix

import repairgym
from repairgym import BuildError, InputError, SetupError, load_tasks
from repairgym.harness.prepare import prepare
from repairgym.images.git import opened
from repairgym.mining.history import dependency_day
from repairgym.mining.source import read_recipe, read_source

from projects import cli, commit, git


def mine(source, out, **options):
    outcomes = {}
    funnel = repairgym.mine(
        source, out=out, backend="native", on_result=lambda x: outcomes.update({x.candidate: x}), **options
    )
    return funnel, outcomes


@pytest.fixture(scope="module")
def mined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mined") / "my calc"
    folder.mkdir()
    commit(folder, START)
    ids = {}
    files = {"tests/test_calc.py": TESTS + checking("add(2, 3) == 5"), "CHANGES.md": "add now adds\n"}
    ids["fix"] = edit(folder, "a - b", "a + b", files, "Mend add\n\nFixes #7", "2023-01-10")
    git(folder, "switch", "-qc", "branch")
    ids["test first"] = edit(folder, files={"tests/test_half.py": checking("half(4) == 2")}, day="2023-02-10")
    ids["part"] = edit(folder, "a / 3", "a / 2", {"tests/test_half.py": checking("half(6) == 3")})
    git(folder, "switch", "-q", "main")
    ids["docs"] = edit(folder, files={"CHANGES.md": "More\n"})
    git(folder, "switch", "-q", "branch")
    git(folder, "merge", "-q", "main", "-m", "Catch up")
    ids["catch up"] = git(folder, "rev-parse", "HEAD")
    git(folder, "switch", "-q", "main")
    git(folder, "merge", "-q", "--no-ff", "branch", "-m", "Merge pull request #8")
    ids["merge"] = git(folder, "rev-parse", "HEAD")
    ids["untested"] = edit(folder, "a * 3", "a * 4")
    ids["bot"] = edit(
        folder, "a * 4", "a * 5", {"tests/test_a.py": checking(1)}, author="x[bot] <x@localhost>"
    )
    ids["docstring"] = edit(
        folder, "twice(a):", 'twice(a):\n    "Doubles."', {"tests/test_a.py": checking(2)}
    )
    ids["large"] = edit(folder, files={"big.py": "x = 1\n" * 200, "tests/test_a.py": checking(3)})
    ids["tidy"] = edit(folder, "a * 5", "5 * a", {"tests/test_a.py": checking("twice(0) == 0")})
    files = {"tests/test_calc.py": TESTS + checking("add(0, 1) == 0")}
    ids["breaks"] = edit(folder, "a + b", "a * b", files)
    issues = folder.with_name("issues.json")
    issue = {"number": 7, "title": "Sums are wrong", "body": "Two and three should make five, but do not."}
    issues.write_text(json.dumps([issue]))
    out = folder.with_name("tasks.jsonl")
    funnel, outcomes = mine(folder, out, issues=issues)
    outcomes = {name: outcomes[commit_id] for name, commit_id in ids.items()}
    return SimpleNamespace(folder=folder, out=out, issues=issues, funnel=funnel, outcomes=outcomes)


def test_each_commit_falls_where_it_should(mined):
    assert {name: x.reason for name, x in mined.outcomes.items()} == {
        "fix": "",
        "merge": "",
        "test first": "no source file",
        "part": "part of a merge that is tried as a whole",
        "docs": "no source file",
        "catch up": "a merge of commits that are counted elsewhere",
        "untested": "no tests",
        "bot": "by a bot",
        "docstring": "only comments, docstrings or layout",
        "large": "200 lines or 10,000 characters, or more",
        "tidy": "the tests pass without the fix",
        "breaks": "the fix breaks a test",
    }
    assert (mined.funnel.candidates, mined.funnel.tasks, list(mined.funnel.fell)) == (
        12,
        2,
        ["filter", "tests"],
    )


def test_the_rows_hold_the_fix_alone_and_a_fresh_grading_agrees(mined):
    merge, fix = load_tasks(mined.out)
    assert re.findall(r"^diff --git a/(\S+)", fix.patch + fix.test_patch, re.M) == [
        "calc.py",
        "tests/test_calc.py",
    ]
    assert fix.fail_to_pass == ("tests/test_calc.py::test_claim",)
    assert fix.pass_to_pass == ("tests/test_calc.py::test_zero",)
    assert (fix.statement_origin, merge.statement_origin) == ("issue", "failing-tests")
    assert (fix.created_at, merge.created_at) == ("2023-01-10T12:00:00Z", "2023-02-10T12:00:00Z")
    for task in (merge, fix):
        assert repairgym.grade(task, task.patch, cache=False).resolved
    wrong = fix.patch.replace("a + b", "a - b - b")
    assert repairgym.grade(fix, wrong, cache=False).outcome == "unresolved"
    lower, upper = (prepare(task).image.layers for task in (fix, merge))
    assert (lower[:-1], lower[-2].role) == (upper[:-1], "dependencies")


def test_the_command_resumes_and_splits_by_date(mined):
    whole, (merge, fix) = mined.out.read_bytes(), load_tasks(mined.out)
    narrower = ("mine", mined.folder, "--out", mined.out, "--issues", mined.issues, "--until", "2023-01-10")
    assert "would be lost" in cli(*narrower, status=2).stderr
    done = cli(*narrower, "--overwrite")
    assert (list(load_tasks(mined.out)), "Resuming" in done.stderr) == ([fix], True)
    assert re.search(r"candidates +tried +1\s+tasks +1", done.stdout)
    mine(mined.folder, mined.out, issues=mined.issues, since="2023-01-11", overwrite=True)
    assert list(load_tasks(mined.out)) == [merge]
    assert mine(mined.folder, mined.out, issues=mined.issues)[0] == mined.funnel
    assert mined.out.read_bytes() == whole


def test_a_task_shows_other_inputs_than_its_tests_and_carries_its_audit(mined):
    merge, _ = load_tasks(mined.out)
    assert ("half(" in merge.problem_statement, "half(6)" in merge.problem_statement) == (True, False)
    assert (merge.hardcodable, merge.change_kind, merge.mutants_caught) == (False, "bug", 1)
    assert not mined.out.with_name("tasks.held.jsonl").exists()


def test_a_fix_without_a_fair_statement_is_held_until_an_issue_gives_it_one(tmp_path):
    commit(folder := tmp_path / "calc", START)
    files = {"tests/test_add.py": checking("add(len(open('tests/long.txt').read()), 1) == 3001")}
    edit(folder, "a - b", "a + b", files | {"tests/long.txt": "x" * 3000}, "Mend add\n\nFixes #7")
    edit(folder, "a * 3", "a * 2", {"tests/test_twice.py": checking("twice(True) == True + True")})
    files = {
        "tests/test_half.py": checking("half(6) == 3"),
        "CHANGES.md": "# Changes\n- Halves were too small.\n",
    }
    edit(folder, "a / 3", "a / 2", files)
    out, held = tmp_path / "tasks.jsonl", tmp_path / "tasks.held.jsonl"
    funnel, _ = mine(folder, out)
    assert sum(funnel.fell["statement"].values()) == 2
    [task], (shown, empty) = load_tasks(out), load_tasks(held)
    assert task.problem_statement.startswith("Halves were too small\n")
    assert (empty.problem_statement, empty.fail_to_pass) == ("", ("tests/test_add.py::test_claim",))

    issues = tmp_path / "issues.json"
    issues.write_text(json.dumps([{"number": 7, "title": "Sums are wrong", "body": "They subtract."}]))
    mine(held, tmp_path / "more.jsonl", issues=issues)
    [task], [still] = (load_tasks(tmp_path / f"more{x}.jsonl") for x in ("", ".held"))
    assert (task.statement_origin, task.patch, task.hardcodable) == ("issue", empty.patch, False)
    assert (shown.hardcodable, still, hasattr(task, "commit_message")) == (True, shown, False)
    with pytest.raises(InputError, match="Leave out --since"):
        mine(held, tmp_path / "other.jsonl", since="2023-01-01")


def test_without_tests_nothing_is_built_and_a_url_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / "home"))
    commit(folder := tmp_path / "calc", START)
    message = "Stop add from giving the difference\n\nAdding two and three gave minus one, which is wrong."
    edit(folder, "a - b", "a + b", message=message)
    edit(folder, "a + b", "a - b", message=message.replace("Stop", "Never stop"))
    edit(folder, "a - b", "a + b", message=message)
    funnel, _ = mine(folder.as_uri(), tmp_path / "tasks.jsonl", tests=False)
    task = load_tasks(tmp_path / "tasks.jsonl")[0]
    assert (task.similarity_only, task.source, task.repo) == (True, folder.as_uri(), "calc")
    assert (funnel.tasks, list(funnel.fell)) == (2, ["duplicate"])
    assert not list(tmp_path.glob("home/store*"))


def test_a_project_that_does_not_build_gets_its_log_and_a_recipe_to_edit(tmp_path):
    commit(folder := tmp_path / "calc", START | {"tests/conftest.py": "import only_on_my_machine"})
    edit(folder, "a - b", "a + b", {"tests/test_add.py": checking("add(2, 3) == 5")})
    out, recipe = tmp_path / "tasks.jsonl", tmp_path / "tasks.recipe.toml"
    with pytest.raises(BuildError, match=rf"(?s)No module named 'only_on_my_machine'.*--recipe {recipe}"):
        mine(folder, out)
    assert "only_on_my_machine" in (tmp_path / "tasks.build.log").read_text()
    assert read_recipe(recipe) is None
    written = recipe.read_text()
    recipe.write_text(re.sub(r"# (\w+ = )", r"\1", written))
    assert read_recipe(recipe).toolchain == ("python=3.10",)
    recipe.write_text(written.replace("# install = []", 'install = ["touch only_on_my_machine.py"]'))
    assert mine(folder, out, recipe=recipe)[0].tasks == 1
    assert load_tasks(out)[0].recipe == repairgym.Recipe(
        date="2023-01-01", install=["touch only_on_my_machine.py"]
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("instal = []", "`instal`"),
        ('install = "make"', "list of strings"),
        ("= 1", "not valid TOML"),
        pytest.param("install = " + "[" * 5000, "not valid TOML", id="nested"),
    ],
)
def test_a_bad_recipe_file(tmp_path, text, said):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(InputError, match=f"recipe.toml: .*{said}"):
        read_recipe(tmp_path / "recipe.toml")


def test_a_run_ends_when_only_errors_come(tmp_path):
    class Broken:
        def start(self, *_, **__):
            raise repairgym.SandboxError("It died.")

    one_fix(folder := tmp_path / "calc")
    for number in range(12):
        edit(folder, files={"more.py": f"unbuilt = {number}", "tests/test_a.py": checking(number)})
    with pytest.raises(SetupError, match=r"10 candidates in a row.*It died"):
        repairgym.mine(folder, out=tmp_path / "tasks.jsonl", backend=Broken(), workers=1)


def test_plain_messages_for_repositories_with_nothing_to_mine(tmp_path):
    def refused(source, said, **options):
        with pytest.raises(InputError, match=said):
            mine(source, tmp_path / "tasks.jsonl", **options)

    refused(tmp_path / "absent", "no such folder")
    refused(tmp_path, "not the top folder of a git repository")
    for url in ("FILE://secret@/a.git", "file://me:secret@/a.git", "file:///a.git?token=secret"):
        refused(url, "^(?!.*secret).*holds a login")
    refused("pypi:calc>=1", "malformed")
    git(tmp_path, "init", "-q", "empty")
    refused(tmp_path / "empty", "no commits")
    refused((tmp_path / "empty").as_uri(), "no commits")
    commit(tmp_path / "prose", {"README.md": "Words"})
    refused(tmp_path / "prose", "no project in a known language")
    commit(tmp_path / "untested", {"calc.py": "x = 1"})
    refused(tmp_path / "untested", "only one commit")
    edit(tmp_path / "untested", "1", "2")
    refused(tmp_path / "untested", "has no tests.*--no-tests")
    one_fix(calc := tmp_path / "calc")
    git(tmp_path, "clone", "-q", "--depth=1", calc.as_uri(), "shallow")
    refused(tmp_path / "shallow", "shallow clone.*--unshallow")
    refused(calc, "no commit in that period.*2023-04-18", since="2024-01-01")
    refused(calc, "YYYY-MM-DD", until="01/02/2024")
    assert not list(tmp_path.glob("tasks*"))


@pytest.mark.parametrize("origin", ["git@example.com:acme/calc.git", "https://example.com/group/acme/calc/"])
def test_a_clone_is_named_after_its_origin(tmp_path, origin):
    commit(tmp_path, START)
    git(tmp_path, "remote", "add", "origin", origin)
    assert read_source(tmp_path).repo == "acme/calc"


def test_a_model_writes_the_missing_test_and_is_told_when_it_shows_nothing(tmp_path):
    commit(folder := tmp_path / "calc", START)
    edit(folder, "a - b", "a + b")

    def model(episode):
        if "<issue>" in episode.messages[0]["content"]:
            return "<issue>Adding two and three with `add` gives minus one, where five is expected.</issue>"
        was_told = "It passes without the fix." in episode.messages[-1]["content"]
        return f"```python\n{checking('add(2, 3) == 5' if was_told else 'add(2, 0) == 2')}```"

    mine(folder, tmp_path / "tasks.jsonl", policy=model)
    [task] = load_tasks(tmp_path / "tasks.jsonl")
    assert ("add(2, 3) == 5" in task.test_patch, len(task.fail_to_pass)) == (True, 1)
    assert (task.statement_origin, task.test_author) == ("back-translation", task.statement_source)


def test_dependencies_date_from_the_start_of_the_year_until_a_bound_changes(tmp_path):
    texts = ['version = "1.0"', 'version = "1.1"', 'dependencies = ["six>=1.16"]']
    commits = [commit(tmp_path, {"pyproject.toml": text}) for text in texts] + [commit(tmp_path, START)]
    with opened(str(tmp_path)) as run:
        assert [str(dependency_day(run, x)) for x in commits] == ["2023-01-01"] * 2 + ["2023-04-18"] * 2
