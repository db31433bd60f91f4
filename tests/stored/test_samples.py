"""What earlier releases stored opens whole, and resumes without doing finished work again.

A failure here is a broken promise: mend the product or add a migration, and leave the samples alone.
Only a deliberate rise of a rule's own version, such as RULES_VERSION, may have work done again.
"""

import json
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import surface
from stored import write
from stored.reading import VERSIONS, assert_holds, assert_refused_untouched, page_index, rows

import repairgym
from repairgym import InputError
from repairgym.datasets.exports.files import read_export, read_siblings, read_step_pairs
from repairgym.datasets.trees import sibling_steps
from repairgym.harness.evaluation.plan import Settings
from repairgym.harness.prepare import prepare
from repairgym.images.published import import_key, is_image_cached
from repairgym.images.registry import pull_key
from repairgym.images.steps import Builder
from repairgym.mining.pipeline import TaskPipeline
from repairgym.mining.source import read_recipe
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.store.home import Store
from repairgym.versions import FORMAT_VERSION

from stores import tar_of_layer

OTHERS_FORMATS = r"base/.*|.*/(model|adapter|value)/[^/]*|eval/.*/report\.json|chosen\.jsonl|verl\.parquet"
"""Those of transformers, peft, SWE-bench and verl."""


class NoSandboxes:
    def start(self, *_, **__):
        raise AssertionError("Finished work was done again.")


@pytest.fixture
def under_its_rules(original, monkeypatch):
    """Sets RULES_VERSION to the sample's, so that any other change to a key still shows."""
    [plan] = rows(original / "eval/repairgym-state/plan.json")
    version = plan["settings"]["rules_version"]
    for module in ("harness.evaluation.validation", "mining.mine"):
        monkeypatch.setattr(import_module(f"repairgym.{module}"), "RULES_VERSION", version)
    monkeypatch.setattr(import_module("repairgym.mining.mine"), "_MINING_VERSION", 1)
    monkeypatch.setattr(Settings.__init__, "__defaults__", (version,))


@pytest.fixture
def stored_images(original, sample, monkeypatch):
    """Makes the sample's store the one in use. Its keys hold the processor that it was built for."""
    records = [row for file in original.glob("home/*/images/*") for row in rows(file)]
    monkeypatch.setenv("REPAIRGYM_HOME", str(sample / "home"))
    monkeypatch.delenv("REPAIRGYM_BASE_IMAGE", raising=False)
    for module in ("store.programs", "images.steps", "images.registry", "images.published"):
        monkeypatch.setattr(f"repairgym.{module}.architecture", lambda: records[0]["image"]["architecture"])
    return {record["source"]: record for record in records}


def test_every_version_has_samples_that_nobody_has_edited(original):
    assert {folder.name for folder in VERSIONS} == {f"v{number + 1}" for number in range(FORMAT_VERSION)}
    assert write.checksums(original) == (original / write.SUMS).read_text()


def test_every_file_of_our_own_format_carries_the_version(original):
    files = [x for x in Path().rglob("*") if x.suffix in (".json", ".jsonl", ".parquet")]
    ours = [x for x in files if not re.fullmatch(OTHERS_FORMATS, x.as_posix())]
    found = {(str(x), row.get("extra", row).get("repairgym_format")) for x in ours for row in rows(x)}
    assert len(ours) > 30
    assert found == {(str(file), int(original.name[1:])) for file in ours}
    for name in write.EXPORTS:
        assert f"(format version {original.name[1:]})" in Path(f"exports/{name}.card.md").read_text("utf-8")


@pytest.mark.parametrize("name", ["tasks", "valid", "mined", "synth", "run/run-tasks"])
def test_tasks_load_whole(name):
    stored = rows(f"{name}.jsonl")
    assert stored
    assert_holds(list(repairgym.load_tasks(f"{name}.jsonl")), stored)


def test_tasks_for_verl_load_whole():
    [row] = rows("verl.parquet")
    assert list(repairgym.load_tasks([json.loads(row["extra_info"]["task"])])) == [write.toy()]


@pytest.mark.usefixtures("under_its_rules")
def test_validation_resumes(original):
    found = write.validate(NoSandboxes())
    assert [x.outcome for x in found] == ["valid"]
    assert_holds(found, rows(original / "valid.report.jsonl"), ignoring=["key"])
    assert_holds(rows("valid.jsonl"), rows(original / "valid.jsonl"))


@pytest.mark.usefixtures("under_its_rules")
def test_mining_resumes_from_its_journal_alone(original):
    Path("mined.jsonl").unlink()
    funnel = write.mine(NoSandboxes())
    assert (funnel.tasks, funnel.errors) == (1, 0)
    assert_holds(rows("mined.jsonl"), rows(original / "mined.jsonl"))


def test_the_survey_and_the_recipe_file_load_whole():
    [survey] = rows("synth.survey.json")
    assert_holds(SuiteCoverage.model_validate(survey), survey)
    given = tomllib.loads(Path("failed.recipe.toml").read_text())
    assert_holds(read_recipe("failed.recipe.toml"), json.loads(json.dumps(given, default=str)))
    assert given["test_args"] == ["-x"]


@pytest.mark.usefixtures("under_its_rules")
def test_an_evaluation_resumes_merges_and_shows(original, moved_task):
    # The report also holds the default limits. Keys leave those out, so they must not change either.
    [report] = rows(original / "eval/report.json")
    assert report["outcomes"] == {"resolved": 1, "unresolved": 1}
    assert_holds(repairgym.merge_reports(["eval"], out="merged"), report)
    assert_holds(write.evaluate(NoSandboxes(), moved_task), report)
    for folder in ("eval", "merged"):
        assert_holds(rows(f"{folder}/verdicts.jsonl"), rows(original / "eval/verdicts.jsonl"))
        for file in original.glob("eval/scripted/**/*.*"):
            assert Path(folder, file.relative_to(original / "eval")).read_bytes() == file.read_bytes()
    assert [row["outcome"] for row in page_index("eval")["rows"]] == ["resolved", "unresolved"]


def test_an_evaluation_under_earlier_rules_opens_whole_and_is_graded_again_only_if_run(original, moved_task):
    [report] = rows(original / "eval/report.json")
    assert_holds(repairgym.merge_reports(["eval"], out="merged"), report)
    assert [row["outcome"] for row in page_index("eval")["rows"]] == ["resolved", "unresolved"]
    assert write.evaluate(NoSandboxes(), moved_task)["outcomes"] == {"error": 2}
    for file in original.glob("eval/repairgym-state/results/**/*.*"):
        assert file.relative_to(original).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(("name", "play"), [("run", write.roll_out), ("search", write.search)])
def test_a_run_loads_whole_resumes_and_shows(original, moved_task, name, play):
    stored = rows(original / name / "episodes.jsonl")
    assert_holds(list(repairgym.load_run(name)), stored)
    assert stored[0]["outcome"] == "resolved"
    assert stored[0]["tokens"]
    assert bool(stored[0]["search"]) == (name == "search")
    assert_holds(list(play(moved_task, on_result=pytest.fail)), stored)
    assert_holds(rows(f"{name}/run.json"), rows(original / name / "run.json"))
    assert [row["reward"] for row in page_index(name)["rows"]] == [row["reward"] for row in stored]


@pytest.mark.parametrize(("name", "resolved"), [("eval", 0.5), ("search", 1)])
def test_stored_folders_are_compared_as_the_same_tasks(name, resolved):
    report = repairgym.compare("run", name)
    assert [report[side]["resolve_rate"]["value"] for side in "ab"] == [0.5, resolved]
    assert report["notes"] == []
    assert repairgym.view(name, against="run").name == "against-run.html"


def test_a_selection_resumes(original, moved_task):
    assert_holds(write.select(NoSandboxes(), moved_task), *rows(original / "chosen.report.json"), ["source"])
    for name in ("chosen.jsonl", "chosen.journal.jsonl"):
        assert_holds(rows(name), rows(original / name))


@pytest.mark.parametrize(("label", "job"), [("eval report", write.evaluate), ("select report", write.select)])
@pytest.mark.usefixtures("under_its_rules")
def test_a_report_has_every_recorded_key_even_where_it_is_empty(moved_task, label, job):
    promised = {line for line in surface.recorded() if line.startswith(label)}
    assert promised
    assert promised - surface.report_lines(label, job(NoSandboxes(), moved_task)) == set()


@pytest.mark.parametrize("name", write.EXPORTS)
def test_a_stored_run_gives_the_same_export(name):
    write.export(name, "again")
    assert_holds(rows(f"again/{name}"), rows(f"exports/{name}"), ignoring=["version"])


@pytest.mark.parametrize("name", write.EXPORTS)
def test_a_stored_export_is_renewed_by_its_own_job_alone(original, name):
    with pytest.raises(InputError, match="would be lost"):
        repairgym.export(
            write.EXPORTS[name], format=name.partition(".")[0], out=f"exports/{name}", max_steps=99
        )
    write.export(name)
    assert_holds(rows(f"exports/{name}"), rows(original / "exports" / name), ignoring=["version"])


def test_a_stored_conversion_is_renewed_by_its_own_job():
    assert repairgym.convert_tasks([write.toy()], format="verl", out="verl.parquet") == 1


def test_a_task_file_that_was_mined_under_earlier_rules_is_the_same_job(monkeypatch):
    monkeypatch.setattr(TaskPipeline, "run", lambda *_: None)
    with pytest.raises(InputError, match="would be lost"):
        repairgym.mine(write.SOURCE, out="mined.jsonl", tests=False)
    assert write.mine(NoSandboxes()).errors == 0


def test_exports_are_read_back_for_training():
    def facts(episodes):
        return [(x.instance_id, x.sample, x.outcome, x.reward) for x in episodes]

    def replies(episodes):
        return [[each.action for each in x.exchanges()] for x in episodes]

    run = list(repairgym.load_run("run"))
    for name in ("messages.jsonl", "messages.parquet", "preference.json"):
        read = list(read_export(f"exports/{name}"))
        assert (facts(read), replies(read)) == (facts(run), replies(run))
    assert [x.tokens for x in read_export("exports/tokens.jsonl")] == [x.tokens for x in run]
    assert list(read_siblings("exports/step-values.jsonl")) == [
        *sibling_steps(repairgym.load_run("search")[0])
    ]
    assert list(read_step_pairs("exports/step-preferences.jsonl")) == list(read_step_pairs("search"))


def test_the_store_lists_its_images_and_builds_none_again(stored_images):
    listed = {image.source: image for image in repairgym.list_images().images}
    assert listed.keys() == stored_images.keys() == {"built", "pulled", "imported"}
    for source, image in listed.items():
        assert_holds(image.recipe, stored_images[source]["recipe"])
    assert {source: image.tag for source, image in listed.items()} == dict(
        line.split() for line in Path("tags.txt").read_text().splitlines()
    )
    tasks = repairgym.load_tasks("tasks.jsonl")
    assert is_image_cached(task := tasks.by_id("built"))
    assert [x.image for x in repairgym.build([task], backend=NoSandboxes())] == [listed["built"].tag]
    assert prepare(task, NoSandboxes()).baseline["calc.py"].data == b"one = 1\n"
    published = tasks.by_id("published")
    assert {pull_key(published.image), import_key(published)} < set(Store.current().keys("images"))


def test_pruning_converts_the_store_and_keeps_every_image(stored_images):
    def contents():
        images = [(image.tag, image.recipe) for image in repairgym.list_images().images]
        return images, [tar_of_layer(layer) for layer in Store.current().layers()]

    [archive], before = Store.current().root.glob("layers/*"), contents()
    assert before[1] == [archive.read_bytes()]
    repairgym.prune_images()
    assert (archive.exists(), contents()) == (False, before)


def test_the_same_step_and_the_same_files_give_the_stored_layer(stored_images):
    store = Store.current()
    layer = Builder(store, NoSandboxes()).once(write.STEP, NoSandboxes().start).layer
    assert_holds([layer], stored_images["built"]["image"]["layers"])
    assert store.add_layer("snapshot", write.FILES) == layer


@pytest.mark.parametrize(
    ("pattern", "job"),
    [
        ("tasks.jsonl", write.toy),
        ("valid.report.jsonl", write.validate),
        ("mined.journal.jsonl", write.mine),
        (
            "failed.recipe.toml",
            lambda: repairgym.mine(write.SOURCE, out="x.jsonl", recipe="failed.recipe.toml"),
        ),
        ("exports/predictions.jsonl", write.evaluate),
        ("eval/*/plan.json", write.evaluate),
        ("eval/*/plan.json", lambda: repairgym.view("eval")),
        ("eval/*/results/*/*/verdict.json", write.evaluate),
        ("run/run.json", write.roll_out),
        ("run/episodes.jsonl", write.roll_out),
        ("search/episodes.jsonl", lambda: write.export("step-values.jsonl")),
        ("run/run-tasks.jsonl", lambda: repairgym.view("run")),
        ("chosen.journal.jsonl", write.select),
        ("exports/messages.jsonl", lambda: list(read_export("exports/messages.jsonl"))),
        ("grpo/metrics.jsonl", lambda: repairgym.view("grpo")),
    ],
)
@pytest.mark.usefixtures("under_its_rules")
def test_a_later_release_s_file_is_refused_and_left_alone(pattern, job):
    assert_refused_untouched(pattern, job)


@pytest.mark.parametrize("job", [repairgym.list_images, repairgym.prune_images])
def test_a_later_release_s_image_is_refused_and_left_alone(stored_images, job):
    assert_refused_untouched("home/*/images/*", job)


def test_a_later_release_s_row_in_memory_is_refused_before_its_columns_are_judged():
    with pytest.raises(InputError, match=r"tasks\[0\]: a later release"):
        repairgym.load_tasks([{"repairgym_format": FORMAT_VERSION + 1, "recipe": {"new": 1}}])
