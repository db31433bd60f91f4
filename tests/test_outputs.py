"""No command that writes loses a byte that is not its own job's, or writes a login."""

import json
import os
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agents.scripted_server import ScriptedServer, error
from histories import START, checking, edit
from typer.main import get_command
from typer.testing import CliRunner

import repairgym
from repairgym import InputError, Task
from repairgym.cli.main import app
from repairgym.datasets.rows import read_rows
from repairgym.datasets.tasks import write_rows, write_tasks
from repairgym.files import read_ids

from projects import BUGGY, cli, commit, diff
from recorded import episode, write_run

NAMES = [f"calc-{n}" for n in range(4)]
CALC = "calc/__init__.py"
LOGIN = "me:hunter2@"


def run(line, *more):
    """Runs a command line in this process, and tells whether it was accepted."""
    result = CliRunner().invoke(app, [*line.split(), *map(str, more)])
    if isinstance(result.exception, InputError):
        return False
    assert result.exit_code == 0, (result.exception, result.output)
    return True


def contents(folder=Path()):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def predictions(model, patch):
    return [{"instance_id": x, "model_name_or_path": model, "model_patch": patch} for x in NAMES]


@pytest.fixture(scope="module")
def inputs(toy_task, toy_image, tmp_path_factory):
    """Tasks without a fix are invalid before any test runs, and `junk` fails to apply: both are quick."""
    folder = tmp_path_factory.mktemp("inputs")
    tasks = [toy_task.model_copy(update={"instance_id": name}) for name in NAMES]
    write_tasks(tasks, folder / "tasks.jsonl")
    write_tasks([x.model_copy(update={"problem_statement": "Other."}) for x in tasks], folder / "other.jsonl")
    for name in ("tasks", "other"):
        rows = [row.fields for row in read_rows(folder / f"{name}.jsonl")]
        write_rows([rows[0], *(row | {"patch": ""} for row in rows[1:])], folder / f"few-{name}.jsonl")
        untested = {"FAIL_TO_PASS": [], "context_files": [{"path": CALC, "text": BUGGY}]}
        write_rows([row | untested for row in rows], folder / f"untested-{name}.jsonl")
    write_rows(predictions("A", "junk"), folder / "a.jsonl")
    write_rows(predictions("B", ""), folder / "b.jsonl")
    write_run(folder / "first", [episode(x) for x in NAMES], tasks)
    write_run(folder / "second", [episode(x, reward=0.0, policy="q") for x in NAMES], tasks)
    for name in "ab":
        repairgym.evaluate(tasks, folder / f"{name}.jsonl", out=folder / f"graded-{name}")
    (folder / "patch.toml").write_text('env = "repairgym/Patch-v0"\n')
    (folder / "ids.txt").write_text("\n".join(NAMES))
    (folder / "seed.toml").write_text("seed = 1\n")
    (folder / "recipe.toml").write_text('test_args = ["--strict-markers"]\n')
    return folder


@pytest.fixture(autouse=True)
def work(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    commit(folder := tmp_path_factory.mktemp("repo"), START)
    message = "Fix add, which subtracted its second argument and so gave a wrong sum for any pair of numbers"
    edit(folder, "a - b", "a + b", {"tests/test_add.py": checking("add(2, 3) == 5")}, message)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from agents.tiny_model import save_tiny_model

    save_tiny_model(folder := tmp_path_factory.mktemp("model") / "tiny")
    return folder


def job(line, other, out, reads, *, slow=False):
    """`other` replaces a word of the line, to make another job of the same command."""
    name = "-".join(x for x in line.split() if x.isalpha())
    return pytest.param(line, other, out, reads.split(), id=name, marks=[pytest.mark.thorough] * slow)


RUN = "first/episodes.jsonl first/run.json first/run-tasks.jsonl"
TO_OTHER = ("tasks.jsonl", "other.jsonl")
JOBS = [
    job("export first --exclude starter", ("first", "second"), "x.jsonl", RUN),
    job("export first --format predictions", ("predictions", "atif"), "x.json", RUN),
    job("view first", ("first", "second"), "x.html", RUN),
    job(
        "tasks convert tasks.jsonl --format repairgym --ids ids.txt",
        TO_OTHER,
        "x.jsonl",
        "tasks.jsonl ids.txt",
    ),
    job("tasks convert tasks.jsonl --format verl", TO_OTHER, "x.parquet", "tasks.jsonl"),
    job(
        "tasks convert tasks.jsonl --limit 1 --format swebench", TO_OTHER, "x.jsonl", "tasks.jsonl", slow=True
    ),
    job("tasks convert tasks.jsonl --limit 1 --format harbor", TO_OTHER, "x", "tasks.jsonl", slow=True),
    job("tasks rate tasks.jsonl --runs first", ("first", "second"), "x.jsonl", f"tasks.jsonl {RUN}"),
    job("audit few-tasks.jsonl --repeats 1 --mutants 0", TO_OTHER, "x.jsonl", "few-tasks.jsonl", slow=True),
    job("validate few-tasks.jsonl --repeats 1", TO_OTHER, "x.jsonl", "few-tasks.jsonl"),
    job(
        "select tasks.jsonl -p a.jsonl --verifiers vote",
        ("a.jsonl", "b.jsonl"),
        "x.jsonl",
        "tasks.jsonl a.jsonl",
    ),
    job("eval tasks.jsonl -p a.jsonl", ("a.jsonl", "b.jsonl"), "x", "tasks.jsonl a.jsonl"),
    job("images save tasks.jsonl", TO_OTHER, "x.tar", "tasks.jsonl", slow=True),
    job("merge graded-a", ("graded-a", "graded-b"), "x", ""),
    job(
        "rollout untested-tasks.jsonl --policy reference --config patch.toml",
        TO_OTHER,
        "x",
        "untested-tasks.jsonl",
    ),
    job(
        "mine {repo} --no-tests --recipe recipe.toml", ("--recipe recipe.toml", ""), "x.jsonl", "recipe.toml"
    ),
    job(
        "synth {repo} --limit 1 --recipe recipe.toml",
        ("--limit", "--seed 1 --limit"),
        "x.jsonl",
        "recipe.toml",
        slow=True,
    ),
    job(
        "train first --method sft --steps 1 --model {model}",
        ("--steps", "--config seed.toml --steps"),
        "x",
        RUN,
        slow=True,
    ),
]


def test_every_command_that_has_an_output_is_among_the_jobs():
    def writers(command, words=()):
        if any(x.name == "out" for x in command.params):
            yield words
        for name, inner in getattr(command, "commands", {}).items():
            yield from writers(inner, (*words, name))

    lines = [tuple(each.values[0].split()) for each in JOBS]
    assert set(writers(get_command(app))) == {x[: 2 if x[0] in ("tasks", "images") else 1] for x in lines}


@pytest.mark.parametrize(("line", "other", "out", "reads"), JOBS)
def test_no_byte_is_lost(line, other, out, reads, request):
    draw = random.Random(line)
    line = re.sub(r"{(\w+)}", lambda found: str(request.getfixturevalue(found[1])), line)
    assert run(line, "--out", f"made/{out}")
    made = contents(Path("made"))
    written = [x.relative_to("made") for x in made if not any(part.startswith(".") for part in x.parts)]
    written = sorted(x for x in written if "repairgym-state" not in x.parts)

    def keeps_all(line, *more):
        before = contents()
        is_accepted = run(line, *more)
        assert before.items() <= contents().items(), (line, more)
        return is_accepted

    # Another job is refused; the same one repeats, under any name of its output.
    assert not keeps_all(line.replace(*other), "--out", f"made/{out}")
    Path("link").symlink_to("made")
    for name in (f"made/{out}", f"link/../made/{out}", Path("link", out).absolute()):
        assert run(line, "--out", name)
    assert run(line.replace(*other), "--out", f"made/{out}", "--overwrite")

    # Somebody's file or folder lies where one of the job's files would go.
    for number, file in enumerate(draw.sample(written, min(len(written), 6))):
        text = draw.choice([draw.randbytes(40) + b"\n", b'{"instance_id": "calc-0", "mine": 1}\n', b"mine"])
        for kind, place in (("file", file), ("folder", file / "notes")):
            (mine := Path(f"{kind}{number}", place)).parent.mkdir(parents=True)
            mine.write_bytes(text)
            assert not keeps_all(line, "--out", f"{kind}{number}/{out}"), mine
    Path("file0/bystander").write_text("mine")
    assert run(line, "--out", f"file0/{out}", "--overwrite")
    assert Path("file0/bystander").read_text() == "mine"

    # An input lies there, or a link to it.
    for number, (given, link) in enumerate((x, y) for x in reads for y in (os.link, os.symlink)):
        (file := Path(f"input{number}", draw.choice(written) if given != "ids.txt" else out)).parent.mkdir(
            parents=True
        )
        link(Path(given).absolute(), file)
        before = Path(given).read_bytes()
        run(line, "--out", f"input{number}/{out}", "--overwrite")
        assert Path(given).read_bytes() == before
        if Path(out).suffix:
            assert file.samefile(given)
            assert not keeps_all(line, "--out", f"./first/../{given}", "--overwrite")


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("eval tasks.jsonl -p x/report.json", "a.jsonl"),
        ("eval tasks.jsonl -p x/repairgym-state/p.jsonl", "a.jsonl"),
        ("eval tasks.jsonl -p x/A/calc-0/tests.json", "a.jsonl"),
        ("eval tasks.jsonl --run_id r -p x/A.r.json", "a.jsonl"),
        ("rollout --policy reference --limit 1 x/run-tasks.jsonl", "tasks.jsonl"),
        ("tasks convert --format harbor x/calc-0/tasks.jsonl", "tasks.jsonl"),
        ("eval tasks.jsonl -p a.jsonl --ids x/report.json", "ids.txt"),
        ("rollout tasks.jsonl --policy reference --ids x/run-tasks.jsonl", "ids.txt"),
        ("tasks convert tasks.jsonl --format harbor --ids x/calc-0/ids.txt", "ids.txt"),
        ("train --model absent x/rollouts/tasks.jsonl", "tasks.jsonl"),
    ],
)
def test_a_folder_s_file_that_is_an_input_is_never_replaced(line, place):
    (file := Path(line.split()[-1])).parent.mkdir(parents=True)
    shutil.copy(place, file)
    before = contents()
    for more in ((), ("--overwrite",)):
        result = CliRunner().invoke(app, [*line.split(), "--out", "x", *more])
        assert "an input, and would be lost" in str(result.exception)
    assert before.items() <= contents().items()


@pytest.mark.parametrize(
    ("line", "side_file"),
    [("validate", "x.report.jsonl"), ("select -p a.jsonl --verifiers vote", "x.report.json")],
)
def test_a_list_of_ids_is_never_replaced_by_a_side_file(line, side_file):
    shutil.copy("ids.txt", side_file)
    assert not run(f"{line} tasks.jsonl --ids {side_file} --out x.jsonl --overwrite")
    assert read_ids(side_file) == NAMES


@pytest.mark.parametrize(
    "line", ["tasks convert starter --format repairgym", "export first --exclude starter"]
)
def test_a_folder_that_is_named_after_the_starter_set_is_no_input(line):
    for out in ("far/x.jsonl", "starter/x.jsonl") * 2:
        assert run(line, "--out", out)


def test_patches_in_memory_replace_only_a_choice_that_is_still_among_them():
    def select(patches, **more):
        repairgym.select("tasks.jsonl", patches, out="x.jsonl", verifiers=["vote"], **more)
        return [row.get("model_patch") for row in read_rows("x.jsonl")]

    first, second = (diff({CALC: BUGGY.replace("a - b", x)}) for x in ("a * b", "a + b"))
    assert select({"calc-0": first}) == select({"calc-0": first}) == [first]
    for others in ({"calc-0": second}, {"calc-1": first}):
        with pytest.raises(InputError, match="other candidates for calc-0"):
            select(others)
    assert select({"calc-0": [first, second, second]}) == [second]
    assert select({"calc-0": first}, overwrite=True) == [first]


def test_two_models_shards_add_up_under_one_run_id_in_any_order():
    for model, index in (("a", 1), ("b", 0), ("a", 0), ("b", 1), ("a", 1)):
        assert run(f"eval tasks.jsonl -p {model}.jsonl --run_id r --shard {index}/2")
    for model in "AB":
        assert json.loads(Path(f"{model}.r.json").read_text())["submitted_ids"] == NAMES
        assert sorted(os.listdir(f"logs/run_evaluation/r/{model}")) == NAMES


@pytest.mark.parametrize(
    ("line", "out"),
    [("view first", "first/report.html"), ("eval tasks.jsonl -p a.jsonl --run_id r", "A.r.json")],
)
def test_a_file_where_an_output_goes_by_default_is_kept(line, out):
    Path(out).write_text("mine")
    assert not run(line)
    assert Path(out).read_text() == "mine"
    assert run(line, "--overwrite")
    assert run(line)


def test_an_output_that_was_edited_is_no_longer_the_job_s():
    repairgym.export("first", out="x.jsonl")
    with open("x.jsonl", "a") as file:
        file.write("{}\n")
    with pytest.raises(InputError, match="changed since"):
        repairgym.export("first", out="x.jsonl")


def test_loose_episodes_replace_only_the_same_rows():
    for _ in range(2):
        repairgym.export(iter([episode("a")]), out="x.jsonl")
    with pytest.raises(InputError, match="other episodes"):
        repairgym.export(iter([episode("b")]), out="x.jsonl")
    assert [row.get("instance_id") for row in read_rows("x.jsonl")] == ["a"]


def test_an_output_that_is_a_link_stays_one():
    Path("x.jsonl").symlink_to("far/y.jsonl")
    repairgym.convert_tasks("tasks.jsonl", format="repairgym", out="x.jsonl")
    assert Path("x.jsonl").is_symlink()
    assert len(repairgym.load_tasks("far/y.jsonl")) == 4


SHARDED = {
    "validate": lambda tasks, out, meet: repairgym.validate(tasks, out=out, repeats=1, on_result=meet),
    "select": lambda tasks, out, meet: repairgym.select(
        tasks, ["graded-a", "first"], out=out, verifiers=["vote"], on_result=meet
    ),
    "convert": lambda tasks, out, meet: repairgym.convert_tasks(tasks, format="repairgym", out=out),
    "rate": lambda tasks, out, meet: repairgym.rate_tasks(tasks, "first", out=out),
}


@pytest.mark.parametrize("command", SHARDED)
def test_shards_add_up_to_the_whole_in_turn_or_at_once(command):
    def shard(index, folder, meet=None):
        SHARDED[command](repairgym.load_tasks("few-tasks.jsonl", shard=(index, 2)), f"{folder}/x.jsonl", meet)

    def results(folder):
        return {x.name: x.read_bytes() for x in Path(folder).glob("x.*") if "journal" not in x.name}

    SHARDED[command]("few-tasks.jsonl", "whole/x.jsonl", None)
    for index in (1, 0, 1):
        shard(index, "turn")
    both = threading.Barrier(2, timeout=120)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda index: shard(index, "once", lambda _: both.wait()), range(2)))
    assert results("turn") == results("once") == results("whole") != {}


def test_a_task_that_leaves_the_source_leaves_the_output():
    repairgym.convert_tasks("tasks.jsonl", format="repairgym", out="x.jsonl")
    write_tasks(repairgym.load_tasks("tasks.jsonl")[1:], "tasks.jsonl")
    repairgym.convert_tasks(repairgym.load_tasks("tasks.jsonl", limit=1), format="repairgym", out="x.jsonl")
    assert repairgym.load_tasks("x.jsonl").ids == tuple(NAMES[1:])


def test_four_models_in_one_file_are_four_samples(toy_task):
    wrong = diff({CALC: BUGGY.replace("a - b", "a * b")})
    patches = dict(zip("ABCD", [toy_task.patch] * 3 + [wrong], strict=True))
    rows = [predictions(model, patch)[0] for model, patch in patches.items()]
    write_rows([*rows, rows[3], rows[3], rows[3]], "p.jsonl")
    report = repairgym.evaluate("tasks.jsonl", "p.jsonl")
    assert (report["outcomes"], report["duplicate_predictions"]) == ({"resolved": 3, "unresolved": 1}, 3)
    report = repairgym.select("tasks.jsonl", "p.jsonl", out="x.jsonl", verifiers=["vote"])
    assert (len(report["tasks"]["calc-0"]["candidates"]), report["duplicate_predictions"]) == (4, 3)
    assert [row.get("model_patch") for row in read_rows("x.jsonl")] == [toy_task.patch]


@pytest.mark.parametrize(
    "text",
    [
        "calc-1\ncalc-3",
        "\ufeffcalc-1 \r\n\r\n\ufeff\tcalc-3\r\n\x1a",
        "# failed\rcalc-1\rcalc-3\r",
        '"calc-1", calc-3,\n',
        '["calc-1",\n "calc-3"]',
        "Failures\nnote;Instance Id\na,b;calc-1\n;calc-3\n",
        "note,Instance_ID\ncalc-0,calc-1\n,\nx,calc-3\n",
    ],
)
def test_ids_are_read_as_people_save_them(text):
    Path("list").write_text(text, "utf-8", newline="")
    assert read_ids("list") == ["calc-1", "calc-3"]


@pytest.mark.parametrize("data", [b"", b"\n# none\n", b"[]", b"[1]", b'{"a": 1}', "calc-1".encode("utf-16")])
def test_a_file_without_ids_selects_nothing(data):
    Path("ids.txt").write_bytes(data)
    assert not run("tasks list tasks.jsonl --ids ids.txt")


def test_ids_come_from_files_and_the_command_line_together():
    Path("calc-0").write_text("calc-3")
    Path("ids.txt").write_text("calc-1")
    assert run("tasks convert tasks.jsonl --format repairgym --out x.jsonl --ids calc-0 --ids ids.txt")
    assert run("eval tasks.jsonl -p a.jsonl --out x -i @calc-0 calc-2")
    assert repairgym.load_tasks("x.jsonl").ids == ("calc-0", "calc-1")
    assert json.loads(Path("x/report.json").read_text())["submitted_ids"] == ["calc-2", "calc-3"]


@pytest.fixture
def empty_host():
    """A server that has neither repositories nor images."""
    with ScriptedServer(lambda _: error(404, "Not found.")) as server:
        yield server.url.split("/")[2]


def test_a_login_builds_its_task_and_is_in_no_output(toy_task, monkeypatch, empty_host):
    source = f"https://{LOGIN}{empty_host}/calc.git"
    served = {"COUNT": "1", "KEY_0": f"url.{toy_task.source}.insteadOf", "VALUE_0": source}
    for name, value in served.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    row = next(read_rows("tasks.jsonl")).fields | {"source": source, "repo": ""}
    broken = [{"base_commit": "absent"}, {"image": f"{LOGIN}{empty_host}/calc:1"}]
    broken.append({"source": f"http://{empty_host}/calc?private_token=hunter2"})
    write_rows(
        [row, *(row | x | {"instance_id": y} for x, y in zip(broken, NAMES[1:], strict=False))], "t.jsonl"
    )
    said = cli("eval", "t.jsonl", "-p", "gold", "--out", "out/eval", status=1)
    assert "has no commit absent" in said.stderr
    shown = [said.stdout, said.stderr, cli("tasks", "show", "t.jsonl", "calc-0").stdout]
    tasks = repairgym.load_tasks("t.jsonl")
    assert repairgym.validate(tasks, out="out/valid.jsonl", repeats=1)[0].outcome == "valid"
    assert repairgym.rollout(tasks, "reference", out="out/run")[0].resolved
    repairgym.rollout(tasks, "reference", out="out/run")
    repairgym.export("out/run", out="out/sft.jsonl")
    repairgym.rate_tasks(tasks, "out/run", out="out/rated.jsonl")
    repairgym.convert_tasks(tasks, format="repairgym", out="out/own.jsonl")
    repairgym.convert_tasks(tasks, format="verl", out="verl.parquet")
    shown += [
        repr(list(tasks)),
        repr(list(read_rows("verl.parquet"))),
        *map(repr, contents(Path("out")).values()),
    ]
    assert [text for text in shown if "hunter2" in text] == []
    assert tasks[0].source == source


@pytest.mark.parametrize(
    ("address", "public"),
    [
        ("https://me:hunter 2@host/a.git?token=x", "https://host/a.git"),
        ("ssh://git@host/a.git", None),
        ("git@host:a/b.git", None),
        ("/home/a:b@c/d", None),
        ("me:hunter2@host:5000/a:1", "host:5000/a:1"),
        ("docker://me:hunter2@host/a", "docker://host/a"),
        (f"host:5000/a:1@sha256:{'0' * 64}", None),
        (f"python:3@sha256:{'0' * 64}", None),
    ],
)
def test_only_the_login_leaves_an_address(address, public):
    task = Task(instance_id="a", problem_statement="", image=address)
    assert task.without_login().image == (public or address)
