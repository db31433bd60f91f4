"""The `synth` stage. Most tests script the policy, so that each task's resolve rate is known."""

import io
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from rl.players import logged, save_player, stranger, twin

import repairgym
from repairgym import InputError, PolicyError, RepairGymError, load_run, load_tasks
from repairgym.mining.synthesis.supply import BugSupply
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.rl.collection import LiveCollector
from repairgym.rl.config import SynthConfig, TrainConfig
from repairgym.rl.fitting import HeldOut, SynthStage, read_ratings
from repairgym.rl.plan import Stage, plan_stages
from repairgym.rl.verification import Round

import recorded
from projects import FIX, PYPROJECT, SUBMIT, call, commit, git

SIGNS = {"plus": ("+", "-"), "minus": ("-", "+"), "shift": ("<<", ">>"), "both": ("&", "|")}
"""Each function's operator, and the one that `synth` puts in its place."""
CASES = ((12, 5), (29, 3), (46, 7), (71, 2))
MODULE = "\n\n".join(
    f"def {name}({name}_a, b):\n    return {name}_a {x} b\n" for name, (x, _) in SIGNS.items()
)
TESTS = "import calc\n" + "".join(
    f"\n\ndef test_{name}():\n"
    + "".join(f"    assert calc.{name}({a}, {b}) == {eval(f'{a} {sign} {b}')}\n" for a, b in CASES)
    for name, (sign, _) in SIGNS.items()
)
FILLER = "import pytest\n\n\n@pytest.mark.parametrize('n', range(9))\ndef test_n(n):\n    assert n < 9\n"
RESTORE = call("bash", command=f"cat > calc/__init__.py <<'END'\n{MODULE}END")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting") / "signs"
    files = {"calc/__init__.py": MODULE, "tests/test_calc.py": TESTS, "tests/test_filler.py": FILLER}
    commit(folder, files | {"pyproject.toml": PYPROJECT})
    return folder


@pytest.fixture
def script(monkeypatch):
    """Have the policy resolve `wins(task)` of each task's episodes, or fail in all where that is None."""
    played = []

    def use(wins, fix=FIX):
        def play(collector, tasks, samples, on_start=None, **settings):
            def act(episode):
                if (count := wins(tasks.by_id(episode.instance_id))) is None:
                    raise PolicyError("The server is down.")
                return fix if episode.sample < count and not episode.turn else SUBMIT

            episodes = list(repairgym.rollout(tasks, act, samples=samples, backend="native", retries=0))
            played.extend(tasks.ids)
            return Round(episodes, tasks, None, episodes[0].policy, episodes[0].policy_version)

        monkeypatch.setattr(LiveCollector, "play", play)
        return played

    return use


@pytest.fixture
def fit(train, demonstration):
    """Run a `synth` stage, and after it a cheap stage that trains."""

    def run(rounds=1, on_result=None, **own):
        stages = [
            {"name": "fit", "method": "synth", "samples": 2, **own},
            {"name": "sft", "method": "sft", "data": demonstration, "held_out": None},
        ]
        return train(stages=[stage | {"rounds": rounds} for stage in stages], on_result=on_result)

    return run


def pool_of(task, *names):
    return [twin(task, name) for name in names]


def by_name(task):
    return {"easy": 2, "fit": 1, "hard": 0, "down": None}[task.instance_id.partition("-")[0]]


def kept(folder):
    return load_tasks(folder / "fitted-tasks.jsonl")


def totals(rows, stage):
    return +sum((Counter(row.tasks) for row in rows if row.stage == stage), Counter())


def test_grpo_trains_on_the_new_tasks_of_each_round(train, project, toy_task, tmp_path):
    actions = (f"{RESTORE}\n{SUBMIT}", f" {RESTORE}\n{SUBMIT}".replace("END", "EOF").strip(), SUBMIT)
    model, out = save_player(tmp_path / "model", actions), tmp_path / "out"
    first = toy_task.model_copy(
        update={"source": str(project), "base_commit": git(project, "rev-parse", "HEAD")}
    )
    stages = [
        {"name": "fit", "method": "synth", "keep": 1, "samples": 6, "kinds": "operator"},
        {"name": "rl"},
    ]
    settings = {"model": model, "steps": 1, "stages": [stage | {"rounds": 2} for stage in stages]}
    result = train([first], **settings)

    one, two = kept(out / "fit-1"), kept(out / "fit-2")
    assert not set(one.ids) & set(two.ids)
    assert all(0 < task.resolve_rate < 1 and task.rated_episodes == 6 for task in (*one, *two))
    assert (one[0].rated_policy, two[0].rated_policy) == (f"hf:{model}", f"hf:{out}/rl-1/model")
    assert load_run(out / "rl-2/rollouts/step-000001").tasks.ids == two.ids
    rating = [row for row in result.metrics if row.stage == "fit-2"]
    saved = [episode for folder in out.glob("fit-2/rollouts/*") for episode in load_run(folder)]
    assert sum(row.episodes for row in rating) == len(saved) == 6 * totals(rating, "fit-2")["rated"]
    assert sum(row.sampled_tokens for row in rating) == sum(episode.sampled_tokens for episode in saved)
    assert result.model.resolve() == out / "rl-2/model"
    assert train([first], on_result=pytest.fail, **settings) == result


def bugs_in(task):
    return len(re.findall(r"^\+    return", task.patch, re.MULTILINE))


@pytest.mark.thorough
def test_bugs_that_are_too_easy_are_combined_until_they_fit(fit, script, project, tmp_path):
    script(lambda task: 2 if bugs_in(task) < 3 else 1, RESTORE)
    result = fit(source=project, kinds=["operator", "combined"], keep=1)
    [task] = kept(tmp_path / "out/fit-1")
    assert (task.bug_kind, bugs_in(task), len(task.combined_from), len(task.fail_to_pass)) == (
        "combined",
        3,
        3,
        3,
    )
    assert totals(result.metrics, "fit-1") == {"rated": 5, "new": 5, "combined": 2, "too_easy": 4, "kept": 1}
    shown = [name for name in SIGNS if f"{name}(" in task.problem_statement]
    assert {f"tests/test_calc.py::test_{name}" for name in shown} == set(task.fail_to_pass)
    assert repairgym.grade(task, task.patch, cache=False).resolved


@pytest.mark.thorough
def test_a_held_out_bug_is_never_rated_and_a_project_without_bugs_stops_nothing(
    fit, script, project, toy_task, tmp_path, caplog
):
    # Another bug than any that `synth` makes, but on the same line.
    wrong = Blob(MODULE.replace("plus_a + b", "plus_a ** b").encode())
    patch = write_diff([FileChange("calc/__init__.py", wrong, Blob(MODULE.encode()))])
    held_out = stranger(toy_task).model_copy(update={"repo": "example/signs", "patch": patch})
    commit(tmp_path / "bare", {"pyproject.toml": PYPROJECT, "calc/__init__.py": '"""Nothing."""\n'})
    script(lambda _: 1, RESTORE)
    result = fit(source=[project, tmp_path / "bare"], kinds="operator", held_out=[held_out])
    assert totals(result.metrics, "fit-1") == {"rated": 3, "new": 3, "kept": 3, "held_out": 1}
    assert not any("+    return plus_a" in task.patch for task in kept(tmp_path / "out/fit-1"))
    assert "bare gives no further tasks" in caplog.text
    assert "going on with 3 of the 64 tasks wanted" in caplog.text


def test_only_an_injected_bug_overlaps_by_a_single_line(toy_task):
    def fixing(old, **columns):
        change = FileChange("calc/x.py", Blob(f"{old}\n".encode()), Blob(b"return a + b\n"))
        own = {"instance_id": old, "patch": write_diff([change]), "problem_statement": old}
        return toy_task.model_copy(update=own | {"base_commit": old.encode().hex().ljust(40, "0")} | columns)

    held_out = HeldOut([[fixing("a - b")]])
    assert held_out.overlap(fixing("b - a", bug_patch="any"))
    assert not held_out.overlap(fixing("b - a"))
    assert not held_out.overlap(fixing("b - a", bug_patch="any", repo="example/other"))


@pytest.mark.thorough
def test_an_interrupted_stage_rates_the_same_tasks_and_none_twice(fit, script, toy_task, tmp_path):
    def interrupt(row):
        if row.step == 2:
            raise KeyboardInterrupt

    pool = pool_of(toy_task, "easy-1", "easy-2", "hard-1", "hard-2", "fit-1", "fit-2", "fit-3")
    played, out = script(by_name), tmp_path / "out"
    whole = fit(data=pool, keep=3)
    order, tasks = list(played), (out / "fit-1/fitted-tasks.jsonl").read_bytes()
    assert sorted(kept(out / "fit-1").ids) == ["fit-1", "fit-2", "fit-3"]

    out.rename(tmp_path / "whole")
    played.clear()
    with pytest.raises(KeyboardInterrupt):
        fit(data=pool, keep=3, on_result=interrupt)
    (out / "fit-1/rollouts/step-000003").mkdir()  # A kill may come between the episodes and the journal.
    with pytest.raises(InputError, match="`samples` was 2 and is now 3"):
        fit(data=pool, keep=3, samples=3)
    resumed = fit(data=pool, keep=3)
    assert (played, (out / "fit-1/fitted-tasks.jsonl").read_bytes()) == (order, tasks)
    assert [row.tasks for row in resumed.metrics] == [row.tasks for row in whole.metrics]
    assert [row["step"] for row in logged(out / "fit-1")] == list(range(1, len(order) + 1))


def test_a_later_round_takes_new_tasks_first_and_then_the_oldest_ratings(fit, script, toy_task, tmp_path):
    played = script(by_name)
    result = fit(data=pool_of(toy_task, "fit-1", "fit-2", "fit-3"), keep=2, rounds=2)
    assert len(set(played[:3])) == 3
    assert played[3:] == played[:1]
    assert totals(result.metrics, "fit-2") == {"rated": 2, "new": 1, "kept": 2}


def test_a_task_that_can_be_hard_coded_is_not_rated(fit, script, toy_task):
    played = script(by_name)
    fit(data=[twin(toy_task, "fit-1").model_copy(update={"hardcodable": True}), twin(toy_task, "fit-2")])
    assert played == ["fit-2"]


@pytest.mark.thorough
def test_where_nothing_fits_the_run_says_why_and_goes_on_with_a_higher_budget(
    fit, script, toy_task, tmp_path
):
    pool, played = pool_of(toy_task, "a", "b", "c"), script(lambda _: 0)
    with pytest.raises(
        RepairGymError, match=r"0 are too easy and 2 too hard.* 4 episodes.*Raise `max_rated`"
    ):
        fit(data=pool, max_rated=2)
    assert not (tmp_path / "out/sft-1").exists()
    script(lambda _: 1)
    fit(data=pool, max_rated=3)
    assert sorted(played) == ["a", "b", "c"]
    assert kept(tmp_path / "out/fit-1").ids == (played[2],)


def test_a_task_that_fails_is_not_called_too_hard_and_is_tried_again(fit, script, toy_task, tmp_path):
    pool = [
        x.model_copy(update={"resolve_rate": 0.5})
        for x in pool_of(toy_task, *(f"down-{n}" for n in range(5)))
    ]
    played = script(by_name)
    with pytest.raises(RepairGymError, match=r"cannot rate its tasks.*server is down"):
        fit(data=pool)
    assert (len(played), [step.rated for step in read_ratings(tmp_path / "out/fit-1")]) == (3, [[]] * 3)
    script(lambda task: None if task.instance_id == "down-0" else 1)
    fit(data=pool)
    assert sorted(kept(tmp_path / "out/fit-1").ids) == [f"down-{n}" for n in range(1, 5)]


@pytest.fixture
def rate(monkeypatch, tmp_path):
    """Run a stage alone, with recorded episodes in place of a model's."""

    def run(pool, wins=by_name, **settings):
        def play(_, collector, tasks, number):
            counts = {x.instance_id: wins(x) for x in tasks}
            return [
                recorded.episode(name, n, None if count is None else float(n < count))
                for name, count in counts.items()
                for n in range(2)
            ]

        monkeypatch.setattr(SynthStage, "_play", play)
        config = SynthConfig.load({"samples": 2, "save_episodes": False, **settings})
        stage = Stage("fit", config, load_tasks(pool), "model")
        alone = SimpleNamespace(is_main=True, broadcast=lambda x: x)
        SynthStage(stage, config, [stage], tmp_path, alone).run(lambda _: io.StringIO(), lambda _: None)
        return sorted(kept(tmp_path / "fit").ids)

    return run


def test_a_task_that_is_held_out_after_its_rating_is_not_handed_on(rate):
    pool = [recorded.task("fit-1"), recorded.task("fit-2")]
    assert rate(pool) == ["fit-1", "fit-2"]
    assert rate(pool, held_out=pool[:1]) == ["fit-2"]


def test_a_combination_whose_episodes_failed_is_tried_again(rate, monkeypatch):
    pool = [recorded.task(f"easy-{n}", bug_kind="operator") for n in (1, 2)]
    both = recorded.task("fit-both", bug_kind="combined", combined_from=["easy-1", "easy-2"])
    joined = {("easy-1", "easy-2"): both}
    monkeypatch.setattr(BugSupply, "combine", lambda _, groups, most: joined if len(groups) == 2 else {})
    with pytest.raises(RepairGymError, match="No task of the stage"):
        rate(pool, lambda task: None if task == both else 2)
    assert rate(pool) == ["fit-both"]


def test_overwrite_removes_the_ratings_and_a_strangers_file_is_refused(
    train, script, toy_task, demonstration, tmp_path
):
    stages = [{"name": "fit", "method": "synth", "data": [twin(toy_task, "fit-1")]}]
    stages.append({"method": "sft", "data": demonstration})
    played, file = script(by_name), tmp_path / "out/fit/fitted-tasks.jsonl"
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(InputError, match="there are results here"):
        train(stages=stages)
    assert file.read_text() == "mine"
    for _ in range(2):
        train(stages=stages, overwrite=True)
    assert played == ["fit-1"] * 2


def test_later_stages_take_the_latest_fitted_tasks_and_each_round_its_own_seed(toy_task, tmp_path):
    block = [{"name": "fit", "method": "synth"}, {"name": "rl"}]
    rest = [{"method": "rollout"}, {"method": "sft"}, {"data": [toy_task]}]
    config = TrainConfig(lora_rank=2, stages=[*(stage | {"rounds": 2} for stage in block), *rest])
    stages = plan_stages(toy_task, "first", config, tmp_path)
    fitted = [tmp_path / f"fit-{number}/fitted-tasks.jsonl" for number in (1, 2, 2)]
    assert [stages[at].data for at in (1, 3, 4, 6)] == [*fitted, [toy_task]]
    assert [stage.model for stage in stages[:4]] == ["first"] * 2 + [f"{tmp_path}/rl-1/adapter"] * 2
    assert [stages[at].config.seed for at in (1, 3)] == [0, 1]
    [snapshot] = stages[0].data
    assert (snapshot.location, snapshot.base_commit, snapshot.patch) == (
        toy_task.location,
        toy_task.base_commit,
        None,
    )


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"kep": 3}, "Did you mean `keep`"),
        ({"keep": 0}, "`keep` is 0"),
        ({"samples": 1}, "`samples` is 1"),
        ({"samples": 3, "resolve_rates": (0.4, 0.6)}, "No share of 3 episodes"),
        ({"source": "./no/such/folder"}, "no such folder"),
        ({"source": 7}, "`source` is 7"),
        ({"source": ".", "data": "starter"}, "Remove one or the other"),
        ({"kinds": ["typo"]}, "no kind of bug 'typo'"),
        ({"kinds": ["model"]}, "no model to write bugs"),
        ({"recipe": "recipe.toml"}, "exactly one `source`"),
    ],
)
def test_a_mistake_in_a_synth_stage_is_found_before_any_work(train, tmp_path, own, message):
    with pytest.raises(InputError, match=rf"Stage 2 .*{message}"):
        train(stages=[{}, {"method": "synth", **own}, {}])
    assert not (tmp_path / "out").exists()
