"""`select` as users call it."""

import gc
import json
import types

import pytest

import repairgym
from repairgym.datasets.runs import EPISODES
from repairgym.datasets.tasks import write_rows, write_tasks

from projects import BUGGY, FIX, FIXED, SUBMIT, TOY_FILES, call, cli, diff
from recorded import episode, write_run

CALC = "calc/__init__.py"
RIGHT, BREAKING = diff({CALC: FIXED}), diff({CALC: FIXED.replace("+= 1", "+= 2")})


def chosen(path):
    return [row["model_patch"] for row in map(json.loads, path.read_text().splitlines())]


def predictions(path, *patches, name="calc-1"):
    write_rows(({"instance_id": name, "sample": n, "model_patch": x} for n, x in enumerate(patches)), path)
    return path


def test_the_command_chooses_by_regressions_before_the_vote_and_eval_takes_it(toy_task, tmp_path):
    tasks, out = tmp_path / "tasks.jsonl", tmp_path / "chosen.jsonl"
    write_tasks([toy_task, toy_task.model_copy(update={"instance_id": "calc-2"})], tasks)
    first = predictions(tmp_path / "a.jsonl", BREAKING, BREAKING, None)
    second = predictions(tmp_path / "b.jsonl", "no patch", RIGHT)
    done = cli("select", tasks, "-p", first, "--predictions", second, "--out", out)
    assert f"calc-1: sample 1 of {second}" in done.stderr
    report = json.loads((tmp_path / "chosen.report.json").read_text())
    rows = report["tasks"]["calc-1"]["candidates"]
    assert [row["scores"].get("regression:30") for row in rows] == [0.5, 0.5, None, None, 1]
    assert [bool(row["flaw"]) for row in rows] == [False, False, True, True, False]
    assert (report["missing_ids"], report["rates"], report["repairgym_format"]) == (["calc-2"], None, 1)
    assert repairgym.evaluate([toy_task], out)["resolved_ids"] == ["calc-1"]


def test_a_run_folder_gives_conversations_and_rates(toy_task, tmp_path):
    def act(episode):
        wrong = call("edit", path=CALC, old="a - b", new="a * b")
        return SUBMIT if episode.turn else wrong if episode.sample else FIX

    def likes_sums(_, candidates):
        return [float("a + b" in x.messages[2]["content"]) for x in candidates]

    repairgym.rollout([toy_task], act, samples=3, out=tmp_path / "run")
    report = repairgym.select([toy_task], tmp_path / "run", out=tmp_path / "out", verifiers=[likes_sums])
    assert chosen(tmp_path / "out")[0].endswith(RIGHT.partition("@@")[2])
    for name in ("best_at_k", "pass_at_k"):
        assert [x["value"] for x in report["rates"][name].values()] == pytest.approx([1 / 3, 2 / 3, 1], 1e-5)


def test_an_eval_folders_verdicts_reach_only_the_report(toy_task, tmp_path):
    patches = {"calc-1": [BREAKING, RIGHT, BREAKING, ""]}
    repairgym.evaluate([toy_task], patches, out=tmp_path / "graded")
    report = repairgym.select([toy_task], tmp_path / "graded", out=tmp_path / "out", verifiers=["vote"])
    assert chosen(tmp_path / "out") == [BREAKING]
    assert [report["rates"][x]["value"] for x in ("chosen", "random", "oracle")] == [0, 0.25, 1]
    assert [x["resolved"] for x in report["tasks"]["calc-1"]["candidates"]] == [False, True, False, False]


def test_resuming_asks_only_where_a_verifier_failed_or_a_patch_changed(toy_task, tmp_path):
    tasks = [toy_task.model_copy(update={"instance_id": name}) for name in "abc"]
    patches, asked, down = {name: [RIGHT, BREAKING] for name in "abc"}, [], {"b"}

    def score(problem, candidates):
        asked.append(problem.instance_id)
        if problem.instance_id in down:
            raise repairgym.PolicyError("The server is down \udc80.")
        return [1, repairgym.Abstention("Unsure \udc80.")]

    def select():
        asked.clear()
        return repairgym.select(tasks, patches, out=tmp_path / "out.jsonl", verifiers=[score, "vote"])

    report = select()
    name = report["verifier_order"][0]
    assert report["tasks"]["b"]["candidates"][0]["abstentions"] == {name: "The server is down \udc80."}
    assert [report["verifiers"][name][x] for x in ("scores", "abstentions", "failed_tasks")] == [2, 4, 1]
    assert len(chosen(tmp_path / "out.jsonl")) == 3
    down.clear()
    patches["c"].reverse()
    with (tmp_path / "out.journal.jsonl").open("a") as journal:
        journal.write('{"repairgym_format": 1, "key": "cut sh')
    report = select()
    assert sorted(asked) == ["b", "c"]
    assert (select(), asked) == (report, [])


def test_an_interrupt_keeps_finished_tasks(toy_task, tmp_path):
    tasks, asked = [toy_task.model_copy(update={"instance_id": name}) for name in "ab"], []

    def score(problem, _):
        asked.append(problem.instance_id)
        return [1, 0]

    def stop(*_):
        raise KeyboardInterrupt

    arguments = {"out": tmp_path / "out", "verifiers": [score], "workers": 1}
    patches = dict.fromkeys("ab", (RIGHT, BREAKING))
    with pytest.raises(KeyboardInterrupt):
        repairgym.select(tasks, patches, on_result=stop, **arguments)
    assert not (tmp_path / "out").exists()
    choices = []
    repairgym.select(tasks, patches, on_result=choices.append, **arguments)
    assert asked.count("a") == 1
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [(x.instance_id, x.patch) for x in choices] == [(x["instance_id"], x["model_patch"]) for x in rows]
    assert chosen(tmp_path / "out") == [RIGHT, RIGHT]


def test_a_task_that_does_not_build_stops_no_other(toy_task, tmp_path):
    lost = toy_task.model_copy(update={"instance_id": "lost", "base_commit": "0" * 40})
    patches = {"lost": RIGHT, "calc-1": RIGHT, "other": RIGHT}
    report = repairgym.select([lost, toy_task], patches, out=tmp_path / "out")
    assert (report["error_ids"], report["unmatched_ids"]) == (["lost"], ["other"])
    assert chosen(tmp_path / "out") == [RIGHT]
    assert "0" * 40 in report["tasks"]["lost"]["error"]


def test_the_choice_never_replaces_the_run_that_it_is_made_from(toy_task, tmp_path):
    folder = write_run(tmp_path / "run", [episode("calc-1", patch=RIGHT)])
    for source in (folder, repairgym.load_run(folder)):
        with pytest.raises(repairgym.InputError, match="this is an input"):
            repairgym.select([toy_task], source, out=folder / EPISODES)


def test_bad_input_is_refused_and_nothing_is_lost(toy_task, tmp_path):
    file = predictions(tmp_path / "a.jsonl", RIGHT)
    faults = {
        "this is an input": {"out": file},
        "this is a folder": {"out": tmp_path},
        "writes JSON Lines": {"out": tmp_path / "chosen.parquet"},
        "given twice": {"predictions": [file, file]},
        "holds no candidates": {"predictions": tmp_path},
        "No candidate is for": {"predictions": {"other": RIGHT}},
        "no method 'best'": {"method": "best"},
        "takes the place of": {"method": "hybrid", "verifiers": ["vote"]},
        "Two verifiers": {"verifiers": ["vote", "vote"]},
        "has no judge": {"method": "s-star", "judge": "vote"},
        "only replays fixes": {"policy": "reference"},
        "cannot be hybrid's judge": {"policy": lambda _: ""},
        "no executor": {"executor": "slurm"},
        "not a setting": {"sead": 1},
    }
    for message, fault in faults.items():
        with pytest.raises(repairgym.InputError, match=message):
            repairgym.select([toy_task], **{"predictions": file, "out": tmp_path / "out", **fault})
    assert list(tmp_path.iterdir()) == [file]
    assert chosen(file) == [RIGHT]


@pytest.mark.parametrize(("method", "kind"), [("agentless", "reproduction"), ("s-star", "distinguish")])
def test_a_method_asks_its_model_and_counts_the_tokens(toy_task, tmp_path, method, kind):
    def model(_):
        return repairgym.Reply("I do not know.", prompt_tokens=7, sampled_tokens=1)

    patches = {"calc-1": [RIGHT, diff({CALC: FIXED.replace("a + b", "b + a")})]}
    report = repairgym.select([toy_task], patches, out=tmp_path / "out", method=method, policy=model)
    assert [name.partition(":")[0] for name in report["verifier_order"]] == ["regression", kind, "vote"]
    total = report["verifiers"][report["verifier_order"][1]]
    assert (total["abstentions"], total["failed_tasks"]) == (2, 0)
    assert total["prompt_tokens"] == 7 * total["sampled_tokens"] > 0


def test_hybrid_is_the_default_and_regressions_outrank_its_judge(toy_task, tmp_path):
    def judge(_, candidates):
        return [float(x.patch == BREAKING) for x in candidates]

    patches = {"calc-1": [BREAKING, RIGHT]}
    report = repairgym.select([toy_task], patches, out=tmp_path / "out", policy=lambda _: "", judge=judge)
    kinds = [name.partition(":")[0] for name in report["verifier_order"]]
    assert kinds == ["python", "regression", "reproduction", "python", "vote"]
    assert report["verifiers"][report["verifier_order"][0]]["scores"] == 2
    assert chosen(tmp_path / "out") == [RIGHT]


def reachable(*roots):
    """Every object that the roots hold, closures included. Modules and classes belong to the program."""
    seen, pending = {}, list(roots)
    while pending:
        if id(item := pending.pop()) not in seen and not isinstance(item, type | types.ModuleType):
            seen[id(item)] = item
            if isinstance(item, types.FunctionType):
                pending += [item.__closure__, item.__defaults__]
            else:
                pending += [*gc.get_referents(item), *(item if isinstance(item, dict) else ())]
    return list(seen.values())


def test_nothing_that_a_verifier_gets_leads_to_an_answer(toy_task, tmp_path):
    """The bug is injected and a test file is withheld, so the image's lower layers hold both answers."""
    injected = BUGGY.replace("self.count += 1", "self.count -= 1")
    seen = {**TOY_FILES, CALC: injected, "tests/test_calc.py": None}
    task = toy_task.model_copy(
        update={
            "bug_patch": diff({CALC: injected}),
            "hidden_paths": ("tests/test_calc.py",),
            "patch": diff({CALC: BUGGY + "# MARKER\n"}, seen),
            "test_patch": diff({"tests/test_sum.py": "def test_MARKER(): pass\n"}),
            "fail_to_pass": ("tests/test_calc.py::test_counter",),
            "pass_to_pass": ("tests/test_sum.py::test_MARKER",),
            "hints_text": "MARKER",
        }
    )
    markers, found = ("MARKER", "self.count += 1\n        return self.count", "def test_counter"), {}

    def spy(problem, candidates):
        problem.related_tests(candidates[0].patch)
        with problem.sandbox() as sandbox:
            search = (
                "grep -rlE 'def test_counter|test_MARKER|self.count \\+= 1|count -= 1' /testbed /tmp /run"
            )
            history = "git cat-file --batch-all-objects --batch | grep -acE 'test_counter|count \\+= 1'"
            found["sandbox"] = sandbox.run(f"{search} 2>/dev/null; {history}", timeout=120).output.split()
        found["objects"] = reachable(problem, candidates, [blob.data for blob in problem.files.values()])
        return [1, 0]

    patches = [diff({CALC: f"{injected}x = {n}\n"}, seen) for n in range(2)]
    report = repairgym.select([task], {"calc-1": patches}, out=tmp_path / "out", verifiers=[spy])
    assert not report["tasks"]["calc-1"]["failed_verifiers"]
    assert found["sandbox"] == ["/testbed/calc/__init__.py", "0"]
    texts = [x.decode("latin-1") if isinstance(x, bytes) else x for x in found["objects"]]
    texts = [x for x in texts if isinstance(x, str)]
    assert task.problem_statement in texts
    assert any("self.count -= 1" in x for x in texts)
    assert [x for x in texts if any(marker in x for marker in markers)] == []
    assert not any(
        isinstance(x, repairgym.Task | repairgym.Trajectory | repairgym.Run) for x in found["objects"]
    )


def test_the_choice_is_the_same_whatever_the_answers(toy_task, tmp_path):
    other = {
        "patch": BREAKING,
        "test_patch": "not even a patch",
        "fail_to_pass": ("tests/test_calc.py::test_counter",),
        "pass_to_pass": (),
    }
    reports = [
        repairgym.select([task], {"calc-1": [BREAKING, RIGHT, BREAKING]}, out=tmp_path / str(n))
        for n, task in enumerate([toy_task, toy_task.model_copy(update=other)])
    ]
    assert reports[0] == reports[1]
    assert reports[0]["tasks"]["calc-1"]["chosen"] == 1
