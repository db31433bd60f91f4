import datetime
import json
import random
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.errors import InputError
from repairgym.patches.parse import MAX_PATCH_CHARACTERS

from projects import git


def row(number=1, **changes):
    return {
        "instance_id": f"calc-{number}",
        "repo": "acme/calc",
        "base_commit": "abc123",
        "problem_statement": "Adding subtracts.",
        **changes,
    }


def ids_of(tasks):
    return [task.instance_id for task in tasks]


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        path = tmp_path / "tasks.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def test_test_lists_may_be_arrays_or_json_strings_and_unknown_columns_stay(write):
    [task] = load_tasks(write(row(FAIL_TO_PASS='["t.py::a"]', PASS_TO_PASS=["t.py::b"], version="1.0")))
    assert (task.fail_to_pass, task.pass_to_pass, task.version) == (("t.py::a",), ("t.py::b",), "1.0")


def test_a_column_is_read_in_any_case_and_with_stray_spaces(write):
    clean = row(FAIL_TO_PASS=["t.py::a"], PASS_TO_PASS=["t.py::b"], test_patch="x", hidden_paths=["t.py"])
    rng = random.Random(0)
    for _ in range(50):
        spelt = {}
        for name, value in clean.items():
            letters = "".join(rng.choice([x.lower(), x.upper()]) for x in name)
            pad = rng.choice(["", " ", "\t", "\xa0", "\ufeff"])
            spelt[pad + letters.replace("_", rng.choice("_- ")) + rng.choice(["", " "])] = value
        assert load_tasks(write(spelt)) == load_tasks([clean])


def test_two_spellings_of_a_column_must_agree(write):
    for other in (None, '["t.py::b"]'):
        for columns in ({"PASS_TO_PASS": ["t.py::b"], "Pass_To_Pass": other}, {"Pass_To_Pass": other}):
            assert load_tasks([row(**columns | {"PASS_TO_PASS": ["t.py::b"]})])[0].pass_to_pass == (
                "t.py::b",
            )
    differing = row(PASS_TO_PASS=["t.py::b"], Pass_To_Pass=["t.py::c"])
    with pytest.raises(InputError, match="'PASS_TO_PASS' and 'Pass_To_Pass' are one column"):
        load_tasks(write(differing))
    [stored] = load_tasks(write(differing | {"repairgym_format": 1}))
    assert (stored.pass_to_pass, stored.Pass_To_Pass) == (("t.py::b",), ["t.py::c"])


def test_nulls_in_a_table_mean_absent(tmp_path):
    rows = [row(1, test_patch="x", recipe={"date": "2024-01-02"}), row(2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "tasks.parquet")
    assert load_tasks(tmp_path / "tasks.parquet") == load_tasks(rows)


def test_rows_as_a_data_frame_leaves_them(write):
    names = ["t.py::a['x']", 't.py::b["y", 1]']
    [task] = load_tasks(write(row(FAIL_TO_PASS=str(names), PASS_TO_PASS="", test_patch=float("nan"))))
    assert (task.fail_to_pass, task.pass_to_pass, task.test_patch) == (tuple(names), (), "")
    [task] = load_tasks(write(row(hidden_paths='["t.py"]', expected_results='[["a", "FAILED"]]')))
    assert (task.hidden_paths, task.expected_results) == (("t.py",), (("a", "FAILED"),))


def test_written_tasks_keep_their_values_and_their_gaps(tmp_path):
    when = datetime.datetime(2024, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
    table = pyarrow.Table.from_pylist([row(created_at=when, meta={"seen": [when.date()], "raw": b"\xff"})])
    pyarrow.parquet.write_table(table, tmp_path / "tasks.parquet")
    tasks = [*load_tasks(tmp_path / "tasks.parquet"), *load_tasks([row(2, patch="+caf\udce9 é")])]
    assert write_tasks([*tasks, *load_tasks("starter")], tmp_path / "out/tasks.jsonl") == 22
    first, *rest = load_tasks(tmp_path / "out/tasks.jsonl")
    assert (first.created_at, first.meta) == (when.isoformat(), {"seen": ["2024-01-02"], "raw": "\udcff"})
    assert "pass_to_pass" not in first.model_fields_set
    assert rest == [tasks[1], *load_tasks("starter")]


def test_a_failed_write_leaves_the_old_file(write):
    path = write(row())
    with pytest.raises(InputError, match="got a str"):
        write_tasks((load_tasks([item])[0] for item in (row(2), "broken")), path)
    with pytest.raises(InputError, match="could not be written"):
        write_tasks(load_tasks(path), path / "below-a-file.jsonl")
    assert ids_of(load_tasks(path)) == ["calc-1"]
    assert list(path.parent.iterdir()) == [path]


def test_an_oversized_patch():
    with pytest.raises(InputError, match=r"\(calc-1\): `test_patch` has 33,554,433 characters, over the"):
        load_tasks([row(test_patch="x" * (MAX_PATCH_CHARACTERS + 1))])


def test_rebuild_drops_what_only_the_image_has():
    layout = {"workdir": "/calc", "leak_paths": ["/fix"], "hidden_paths": ["/tests", "t.py"]}
    rebuilt = load_tasks([row(image="acme/calc:1", **layout)], rebuild=True)
    assert rebuilt == load_tasks([row(hidden_paths=["t.py"])])
    with pytest.raises(InputError, match="calc-1: it cannot be rebuilt"):
        load_tasks([row(image="acme/calc:1", base_commit="")], rebuild=True)
    with pytest.raises(InputError, match=r"does not say who owns calc.*--repos"):
        load_tasks([row(image="acme/calc:1", repo="calc")], rebuild=True)


@pytest.mark.parametrize("repo", ["acme/calc", "calc"])
@pytest.mark.parametrize("name", ["acme/calc", "acme/calc.git", "acme__calc", "Calc", "calc.git"])
def test_repos_finds_a_clone(tmp_path, name, repo):
    git(tmp_path, "init", "-q", *(["--bare"] if name.endswith(".git") else []), name)
    [task] = load_tasks([row(image="acme/calc:1", repo=repo)], rebuild=True, repos=tmp_path)
    assert task.source == str(tmp_path / name)


def test_repos_is_asked_only_for_the_clones_that_are_needed(tmp_path):
    (tmp_path / "calc").mkdir()
    rows = [row(1, source="pypi:calc==1"), row(2, source="/elsewhere"), row(3, image="a/b:1"), row(4)]
    assert load_tasks(rows, limit=3, repos=tmp_path) == load_tasks(rows[:3])
    with pytest.raises(InputError, match=r"calc-4: .* no git clone named acme/calc or acme__calc or calc"):
        load_tasks(rows, repos=tmp_path)
    with pytest.raises(InputError, match="absent: no such folder"):
        load_tasks(rows, repos=tmp_path / "absent")


def test_sources_in_memory():
    [task] = load_tasks([row()])
    assert load_tasks(task) == load_tasks(row()) == (task,)
    assert ids_of(load_tasks(iter([task, row(2)]))) == ["calc-1", "calc-2"]


def test_dumped_tasks_read_back_the_same(write):
    tasks = load_tasks([*load_tasks("starter"), row(FAIL_TO_PASS=["a"], recipe={"date": "2024-01-02"})])
    assert load_tasks(write(*(task.model_dump(mode="json") for task in tasks))) == tasks


def test_a_relative_source_is_relative_to_the_file(write, tmp_path, monkeypatch):
    write(row(source="repos/calc"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load_tasks("../tasks.jsonl")[0].source == str(tmp_path / "repos/calc")


@pytest.mark.parametrize(
    "source", ["/repos/calc", "https://example.com/a.git", "git@example.com:a/b.git", "pypi:calc==1.0"]
)
def test_other_sources_are_left_alone(write, source):
    assert load_tasks(write(row(source=source)))[0].source == source


def test_ids_then_limit_then_shard():
    rows = [row(number) for number in range(6)]
    wanted = ["calc-5", "calc-1", "calc-2", "calc-4", "calc-1"]
    shards = [ids_of(load_tasks(rows, ids=wanted, limit=3, shard=(index, 2))) for index in range(2)]
    assert shards == [["calc-1", "calc-4"], ["calc-2"]]
    assert ids_of(load_tasks(rows, ids="calc-3")) == ["calc-3"]
    assert load_tasks(rows, shard=(7, 8)) == ()


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"ids": ["clac-1"]}, r"no task 'clac-1'\. Did you mean calc-1\?"),
        ({"ids": ["x", "y"]}, r"no task 'x' \(nor 1 more.*such as calc-1"),
        ({"ids": []}, "list of ids is empty"),
        ({"limit": 0}, "limit is 0"),
        ({"shard": (2, 2)}, "no shard 2/2"),
        ({"shard": (0, 0)}, "no shard 0/0"),
        ({"split": "test"}, "only an hf:NAME source has splits"),
    ],
)
def test_a_bad_selection(write, selection, message):
    with pytest.raises(InputError, match=message):
        load_tasks(write(row()), **selection)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem_statement": None}, "`problem_statement` is missing"),
        ({"base_commit": ""}, "`base_commit` is missing"),
        ({"repo": None}, "give `repo`, or `source`"),
        ({"patch": 3}, "`patch` is 3: should be a valid string"),
        ({"FAIL_TO_PASS": "t.py::a"}, "`FAIL_TO_PASS` is 't.py::a': expected a list of test ids"),
        ({"FAIL_TO_PASS": "['a' 'b']"}, "`FAIL_TO_PASS` is \"['a' 'b']\": expected a list"),
        ({"hidden_paths": ["a/../.."]}, "`hidden_paths.0` is 'a/../..': expected the path of a file"),
        ({"leak_paths": ["/"]}, "`leak_paths.0` is '/': expected the path of a file"),
        ({"workdir": "calc"}, "`workdir` is 'calc': expected an absolute path"),
        ({"PASS_TO_PASS": 7}, "`PASS_TO_PASS` is 7: should be a list"),
        ({"recipe": {"date": "3/4/2024"}}, "`recipe.date` is '3/4/2024': write the date as YYYY-MM-DD"),
        ({"recipe": {"instal": []}}, "`recipe.instal` is not a known field"),
        ({"problem_statement": None, "patch": 3}, "`problem_statement` is missing; `patch` is 3"),
    ],
)
def test_a_broken_row_is_named_by_file_line_instance_and_field(write, changes, message):
    path = write(row(1), row(2, **changes))
    with pytest.raises(InputError) as raised:
        load_tasks(path)
    assert str(raised.value).startswith(f"{path}, line 2 (calc-2): {message}")


def test_a_duplicate_id_names_both_places(write):
    with pytest.raises(InputError, match=r"line 3 \(calc-1\).*already used at .*line 1"):
        load_tasks(write(row(1), row(2), row(1)))


def test_things_that_are_not_tasks(write):
    with pytest.raises(InputError, match=r"tasks\.jsonl: there are no tasks"):
        load_tasks(write())
    with pytest.raises(InputError, match="a prediction, not a task"):
        load_tasks(write({"instance_id": "calc-1", "model_patch": ""}))
    with pytest.raises(InputError, match=r"tasks\[1\]: got a str"):
        load_tasks([row(), "calc-2"])
    with pytest.raises(InputError, match="Cannot read tasks from None"):
        load_tasks(None)


def test_heavy_libraries_load_only_when_needed():
    code = (
        "import sys; from repairgym.datasets.tasks import load_tasks; load_tasks('starter');"
        "assert not {'pyarrow', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
