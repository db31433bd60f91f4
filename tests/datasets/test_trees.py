import json
import random

import pytest
from pydantic import ValidationError

from repairgym.agents.policy import Episode, Reply
from repairgym.datasets.exports import export
from repairgym.datasets.exports.files import read_export, read_siblings, read_step_pairs
from repairgym.datasets.predictions import load_predictions
from repairgym.datasets.trees import paths, sibling_steps, step_values, tokens_along
from repairgym.errors import InputError
from repairgym.trajectory import SearchTree, Trajectory, TreeNode

from recorded import PROMPT, episode, searched_episode, write_run

both_files = pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])


def reply(step):
    return step.completion[0]["content"]


def test_a_value_weighs_each_step_by_how_often_it_was_sampled():
    # Pooling the leaves would give 2 in 5. The step that failed and the ungraded leaf have no value.
    start = (1 * 1 + 3 * 0.25) / 4, 5
    expected = {0: start, 1: start, 2: (1, 1), 3: (0.25, 4), 5: (1, 1), 6: (0, 3), 7: (1, 1)}
    assert step_values(searched_episode().search.nodes) == expected


def test_a_step_has_its_context_and_tokens():
    groups = list(sibling_steps(searched_episode()))
    assert [list(map(reply, x)) for x in groups] == [
        ["look"],
        ["fix", "guess"],
        ["submit"],
        ["submit", "retry"],
    ]
    step = groups[3][0]
    assert [x["content"] for x in step.messages[2:]] == [
        x for name in ("look", "guess", "submit") for x in (name, f"did {name}")
    ]
    assert (step.prompt_ids, step.completion_ids) == ([1, 101, 2, 103, 3], [106])
    assert (step.prompt[:2], step.patch, step.finished, step.count) == (PROMPT, "+guessed\n", True, 3)


def test_each_path_is_an_episode_with_its_own_verdict():
    found = list(paths(searched_episode()))
    assert [(x.reward, x.patch, x.search) for x in found] == [
        (1, "+fixed\n", None),
        (0, "+guessed\n", None),
        (1, "+retried\n", None),
        (None, "+guessed\n", None),
    ]
    assert (found[2].tokens[0].ids, found[2].tokens[0].loss_mask) == ([1, 101, 2, 103, 3, 107], [0, 1] * 3)
    assert list(paths(episode())) == [episode()]


@pytest.mark.parametrize("seed", range(30))
def test_a_path_has_the_tokens_of_a_plain_episode_whatever_was_rewritten(seed):
    draw, plain, path = random.Random(seed), Episode("a"), []
    for _ in range(6):
        history = plain.tokens[-1].ids if plain.tokens else []
        kept = draw.choice([len(history), draw.randint(0, len(history))])
        new, ids = [draw.randrange(10, 10**6)], [1, 2][: draw.randint(0, 2)]
        plain.add_reply(Reply("", history[:kept] + new, ids, [-1.0] * len(ids)))
        path.append(TreeNode(kept_tokens=kept, prompt_ids=new, token_ids=ids, logprobs=[-1.0] * len(ids)))
    assert tokens_along(path) == plain.tokens


@both_files
def test_steps_read_the_same_from_a_run_and_from_its_exports(tmp_path, name):
    run = write_run(tmp_path / "run", [searched_episode("a"), searched_episode("b"), episode("c")])
    pairs, out = list(read_step_pairs(run)), tmp_path / name
    assert [(reply(x), reply(y)) for x, y in pairs] == [("fix", "guess"), ("retry", "submit")] * 2

    report = export(run, format="step-values", out=out, overwrite=True)
    assert (report.rows, report.dropped) == ({"train": 12}, {"no_tree": 1})
    assert "| value | float64 |" in report.card.read_text("utf-8")
    assert (list(read_siblings(out)), list(read_step_pairs(out))) == (list(read_siblings(run)), pairs)

    export(run, format="step-preferences", out=out, overwrite=True)
    assert (list(read_step_pairs(out)), list(read_step_pairs(out, 0.8))) == (pairs, pairs[1::2])
    assert export(run, format="step-preferences", out=out, min_margin=0.8, overwrite=True).rows == {
        "train": 2
    }
    with pytest.raises(InputError, match="Give the run, or export it as step-values"):
        list(read_siblings(out))


@both_files
def test_steps_say_when_a_log_vouches_for_a_path_that_was_not_chosen(tmp_path, name):
    row = searched_episode("logged").model_dump()
    row["search"]["nodes"][7]["ending"]["log_only"] = True
    run, out = [searched_episode("sound"), Trajectory(**row)], tmp_path / name
    for form in ("step-values", "step-preferences"):
        export(run, format=form, out=out, overwrite=True)
        marks = {(step.instance_id, step.log_only) for pair in read_step_pairs(out) for step in pair}
        assert marks == {("sound", False), ("logged", True)}


@both_files
def test_all_paths_are_episodes_in_the_other_formats(tmp_path, name):
    run, out = [searched_episode()], tmp_path / name
    assert export(run, format="predictions", out=out, all_paths=True).dropped == {"error": 1}
    assert [x.sample for x in load_predictions(out)["a"]] == [0, 1, 2]
    export(run, out=out, all_paths=True, overwrite=True)
    assert [x.patch for x in read_export(out)] == ["+fixed\n", "+guessed\n", "+retried\n"]
    export(run, format="preference", out=out, all_paths=True, overwrite=True)
    assert [(x.reward, x.messages[4]["content"]) for x in read_export(out)] == [(1, "fix"), (0, "guess")]


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ([episode()], {}, "1 not made by a search. Steps come from"),
        ([searched_episode()], {"min_margin": 2}, "1 with no such step in their tree. A pair is"),
        ([searched_episode()], {"all_paths": True}, "Leave out --all-paths"),
    ],
)
def test_an_export_without_steps_says_why(tmp_path, run, options, message):
    with pytest.raises(InputError, match=message):
        export(run, format="step-preferences", out=tmp_path / "out.jsonl", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_shuffled_export_draws_a_warning(tmp_path, caplog):
    out = export([searched_episode()], format="step-values", out=tmp_path / "out.jsonl").files["train"]
    assert (len(list(read_siblings(out))), caplog.text) == (4, "")
    rows = out.read_text("utf-8").splitlines(keepends=True)
    out.write_text("".join(rows[::2] + rows[1::2]), "utf-8")
    list(read_siblings(out))
    assert "at 2 points the siblings' rows stand apart" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        *({"value": 2}, {"logprobs": []}, {"completion": []}, {"count": None}),
        *({"completion": [{"role": "assistant"}]}, {"completion": [{"role": "user", "content": "look"}]}),
    ],
)
def test_a_damaged_step_is_refused_with_its_line(tmp_path, change):
    out = export([searched_episode()], format="step-values", out=tmp_path / "out.jsonl").files["train"]
    out.write_text(json.dumps(json.loads(out.read_text("utf-8").splitlines()[0]) | change))
    with pytest.raises(InputError, match="line 1"):
        list(read_siblings(out))


@pytest.mark.parametrize(
    "change",
    [
        {"parent": 3},
        {"parent": None},
        {"logprobs": []},
        {"messages": []},
        {"ending": {"outcome": "resolved"}},
    ],
)
def test_a_damaged_tree_is_refused(change):
    tree = searched_episode().search.model_dump()
    tree["nodes"][3] |= change
    with pytest.raises(ValidationError):
        SearchTree.model_validate(tree)
