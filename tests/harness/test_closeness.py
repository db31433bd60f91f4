"""The syntax-tree and embedding terms, against values that were worked out without them."""

import importlib.util
import shutil

import gymnasium as gym
import pytest

from repairgym import InputError, SetupError, Task, grade, load_run
from repairgym.harness.grading import rewards, similarity_metrics
from repairgym.harness.grading.similarity_metrics import (
    DEFAULT_MODEL,
    MAX_CHARACTERS,
    closeness,
    encoder_of,
    subtree_match,
)
from repairgym.languages.syntax import has_grammar
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.similarity import similarity

from projects import cli, diff

OLD = "def f(a, b):\n    return a - b\n"
GUARD = "if b < 0:\n    raise ValueError(b)"
NOISE = "print('hello')\n"


def change(new, old=OLD, path="f.py"):
    return [FileChange(path, Blob(old.encode()), Blob(new.encode()))]


def guarded(lines):
    return OLD.replace(":\n", ":\n" + "".join(f"    {line}\n" for line in lines.splitlines()))


def syntax(new, wanted, **where):
    return closeness(change(new, **where), change(wanted, **where), subtree_match)


def meaning(lines):
    return closeness(change(guarded(lines)), change(guarded(GUARD)), encoder_of(DEFAULT_MODEL).match)


# The guard has seven subtrees: two blocks, the if, the comparison, the raise, the call and its arguments.
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("if a < 1:  # Why not.\n    # Nor this.\n    raise KeyError(a)", 1),
        ("if b <= 0:\n    raise ValueError(b)", 2 * 4 / (7 + 7)),
        ("assert b < 0", 2 * 1 / (3 + 7)),
        (f"{GUARD}\n{GUARD}", 2 * 6 / (13 + 7)),
        ("pass", 0),
        ("# if b < 0: raise ValueError(b)", 0),
    ],
)
def test_subtrees_of_the_added_lines_are_matched(lines, expected):
    assert syntax(guarded(lines), guarded(GUARD)) == pytest.approx(expected)


BRACES = "{\n%s\n    return a;\n}\n"
CHECK = "    if (a < 0) { return 0; }"
FUNCTIONS = {
    "f.c": f"int f(int a) {BRACES}",
    "f.cpp": f"int f(int a) {BRACES}",
    "f.go": f"package p\nfunc f(a int) int {BRACES}",
    "F.java": f"class F {{ int f(int a) {BRACES}}}\n",
    "f.js": f"function f(a) {BRACES}",
    "f.rs": f"fn f(a: i32) -> i32 {BRACES}",
    "f.ts": f"function f(a: number) {BRACES}",
}


@pytest.mark.parametrize("path", [*filter(has_grammar, FUNCTIONS)])
def test_each_grammar_tells_a_guard_from_a_comment_and_from_other_code(path):
    code = FUNCTIONS[path]
    renamed, looser, other, comment = (
        syntax(code % lines, code % CHECK, old=code % "", path=path)
        for lines in (
            "if (b < 1) { /* No. */ return 2; } // Why.",
            CHECK.replace("<", "<="),
            "g();",
            f"//{CHECK}",
        )
    )
    assert 1 == renamed > looser > other == comment == 0


def test_an_operator_counts_and_a_name_does_not():
    values = [syntax(OLD.replace("a - b", x), OLD.replace("-", "+")) for x in ("b + a", "a * b", "(a + b)")]
    assert values == pytest.approx([1, 0, 2 * 1 / (4 + 3)])


def test_a_line_inside_an_expression_counts_through_its_parent():
    old = "f(\n    a,\n)\n"
    values = [
        syntax(old.replace("a,", f"a,\n    {x},"), old.replace("a,", "a,\n    b,"), old=old) for x in "c1"
    ]
    assert values == [1, 0]


def test_lines_that_are_only_indented_are_not_part_of_the_change():
    [wrapped] = change("def f(a, b):\n    if b:\n        return a - b\n")
    assert closeness(change(guarded(GUARD)), [wrapped], lambda _, wanted: wanted.code == "if b:") == 1


def test_deleting_earns_nothing_unless_the_fix_only_deletes():
    assert syntax("def f(a, b):\n", OLD.replace("-", "+")) == 0
    assert syntax(OLD + "\n", OLD, old=guarded(GUARD)) == 1
    assert syntax(guarded(f"{GUARD}\n{GUARD}"), OLD, old=guarded(GUARD)) == 0


def test_deleting_lines_that_the_fix_keeps_costs_in_proportion():
    value = syntax(guarded(GUARD).replace("    return a - b\n", ""), guarded(GUARD))
    assert value == pytest.approx(6 / 7 * 2 / (2 + 1))  # The function's block is another too.


def test_a_file_that_one_side_changes_scores_nothing():
    fix, other = change(guarded(GUARD)), change(guarded(GUARD), path="g.py")
    values = [closeness(x, fix, subtree_match) for x in (fix, fix + other, other, [])]
    assert values == [1, 0.5, 0, 0]


@pytest.mark.parametrize(("path", "wanted"), [("f.txt", guarded(GUARD)), ("f.py", f"# A pragma.\n{OLD}")])
def test_where_the_fix_has_no_subtrees_similarity_stands_in(path, wanted):
    ours, theirs = change(guarded("pass"), path=path), change(wanted, path=path)
    assert 0 < closeness(ours, theirs, subtree_match) == similarity(ours, theirs) < 1


def test_broken_deep_binary_and_huge_files_are_scored_low():
    deep, huge = "(" * 3000 + "1" + ")" * 3000, "\n" * similarity_metrics.MAX_FILE_BYTES
    long = "x\n" * (similarity_metrics.MAX_EXCESS_BYTES + 1)
    assert 0 < syntax(guarded(f"{GUARD}\n)(def"), guarded(GUARD)) < 1
    assert 0 < syntax(guarded(f"{GUARD}\n{deep}"), guarded(GUARD)) < 0.01
    assert [syntax(guarded(GUARD) + x, guarded(GUARD)) for x in ("\0", huge, long)] == [0, 0, 0]


# From torch and the original weights, sentence-transformers/all-MiniLM-L6-v2, with a loop over token pairs.
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (f"{GUARD}  # A comment is no code.", 1),
        ("if b <= 0:\n    raise ValueError(b)", 0.98248),
        ("assert b >= 0", 0.61786),
        (NOISE, 0.2097),
        (NOISE * 60 + GUARD, 0.39929),
        ("# if b < 0: raise ValueError(b)", 0),
    ],
    ids=range(6),
)
def test_tokens_of_the_added_lines_are_matched_by_meaning(lines, expected):
    assert meaning(lines) == pytest.approx(expected, abs=1e-4)


def test_padding_past_the_bound_is_not_read_and_not_free(monkeypatch):
    encoder, lengths = encoder_of(DEFAULT_MODEL), []
    embed = encoder._embed
    monkeypatch.setattr(encoder, "_embed", lambda text: lengths.append(len(text)) or embed(text))
    assert meaning(f"{GUARD}\n" + ("x" * 200 + "\n") * 200) < 0.15
    assert lengths == [MAX_CHARACTERS]


@pytest.fixture
def task():
    return Task(
        instance_id="f-1",
        problem_statement="?",
        patch=diff({"f.py": guarded(GUARD)}, {"f.py": OLD}),
        context_files=[{"path": "f.py", "text": OLD}],
    )


def play(task, reward, action=None):
    edit = "### f.py\n<<<<<<< SEARCH\n    return a - b\n=======\n    assert b >= 0\n    return a - b\n>>>>>>> REPLACE"
    with gym.make("repairgym/Patch-v0", tasks=task, reward=reward) as env:
        env.reset()
        _, value, _, _, info = env.step(
            action or f"<think>x</think><solution>\n```\n{edit}\n```\n</solution>"
        )
    return value, info["reward_terms"]


def test_a_term_is_computed_when_weighted_and_then_for_every_outcome(task, monkeypatch):
    value, terms = play(task, {"embedding": 0.5, "syntax": 0.5})
    assert (value, terms["syntax"]) == (pytest.approx(0.61786 / 2, abs=1e-4), 0)
    assert play(task, {"embedding": 0.5, "syntax": 0.5}, "No edit.")[1] == dict.fromkeys(terms, 0)
    monkeypatch.delattr(rewards, "encoder_of")
    assert play(task, {"similarity": 1, "embedding": 0})[1].keys() == {
        "resolved",
        "similarity",
        "source_similarity",
    }


def test_a_folder_gives_another_model_and_a_broken_one_is_refused_at_once(task, tmp_path):
    with pytest.raises(InputError, match=r"cannot be loaded: it has no tokenizer\.json"):
        gym.make("repairgym/Patch-v0", tasks=task, reward={f"embedding:{tmp_path}": 1})
    shutil.copy(similarity_metrics._file(DEFAULT_MODEL, "tokenizer.json"), tmp_path)
    (tmp_path / "model.onnx").write_text("Cut short")
    with pytest.raises(InputError, match="cannot be loaded"):
        gym.make("repairgym/Patch-v0", tasks=task, reward={f"embedding:{tmp_path}": 1})
    (tmp_path / "model.onnx").unlink()
    (tmp_path / "model.onnx").symlink_to(similarity_metrics._file(DEFAULT_MODEL, "onnx/model.onnx"))
    terms = play(task, {f"embedding:{tmp_path}": 1})[1]
    assert terms[f"embedding:{tmp_path}"] == pytest.approx(0.61786, abs=1e-4)


def test_a_model_that_fails_gives_no_reward(task, monkeypatch):
    session = encoder_of(DEFAULT_MODEL)._session
    run = session.run
    monkeypatch.setattr(session, "run", lambda *given: [run(*given)[0] * float("nan")])
    with pytest.raises(SetupError, match="failed: its first output is not a finite vector"):
        play(task, {"embedding": 1})


def test_a_missing_extra_names_its_command(toy_task, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnxruntime" and find(name))
    with pytest.raises(
        SetupError, match=r"needs onnxruntime. Run `.* -m pip install 'repairgym\[embedding\]'`"
    ):
        grade(toy_task, "", reward={"embedding:not/loaded": 1})


@pytest.mark.parametrize("name", ["embedding:", "syntax:python", "embeding", 1])
def test_an_unknown_term_is_refused(name, toy_task):
    with pytest.raises(InputError, match="The terms are resolved, functional"):
        grade(toy_task, "", reward={name: 1})


@pytest.mark.thorough
def test_the_terms_are_weighed_from_a_toml_file(toy_task, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(toy_task.model_dump_json())
    (tmp_path / "run.toml").write_text("reward = { resolved = 1, syntax = 2, embedding = 4 }")
    options = ("--policy", "reference", "--config", tmp_path / "run.toml", "--out", tmp_path / "run")
    cli("rollout", tmp_path / "tasks.jsonl", *options)
    assert [episode.reward for episode in load_run(tmp_path / "run")] == [7]
