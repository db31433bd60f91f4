import json
import os
import subprocess
import sys
import tracemalloc

import pyarrow.parquet
import pytest

from repairgym.datasets.exports import export
from repairgym.datasets.exports.files import read_export
from repairgym.datasets.predictions import load_predictions
from repairgym.datasets.rows import read_rows
from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.errors import InputError
from repairgym.trajectory import GIVEN, Turn

from projects import BUGGY, FIXED, cli, diff
from recorded import (
    ARGUMENTS,
    PROMPT,
    TOOLS,
    branched_episode,
    episode,
    native_episode,
    task,
    tokens,
    write_run,
)

both_files = pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])


def rows(path):
    return [row.fields for row in read_rows(path)]


@pytest.fixture
def exported(tmp_path):
    def exported(episodes, name="out.jsonl", **options):
        report = export(episodes, out=tmp_path / name, overwrite=True, **options)
        return rows(report.files["train"]), report

    return exported


def test_each_graded_episode_is_a_row_with_its_reward(tmp_path):
    resolved = episode(policy="reference", is_reference=True, replies=["look \udc80", "submit"])
    run = write_run(tmp_path / "run", [resolved, episode("b", reward=0.0), episode("c", reward=None)])
    report = export(run, out=tmp_path / "new" / "messages.jsonl")
    first, second = map(json.loads, report.files["train"].read_text("utf-8").splitlines())
    assert [(row["instance_id"], row["reward"], row["is_reference"]) for row in (first, second)] == [
        ("a", 1.0, True),
        ("b", 0.0, False),
    ]
    assert first["messages"][:2] == PROMPT
    assert [message["content"] for message in first["messages"][2:]] == ["look ?", "ok", "submit"]
    assert (first["tools"], first["chat_template_kwargs"]) == (TOOLS, {"tools": None})
    assert (report.rows, report.episodes, report.dropped) == ({"train": 2}, 2, {"error": 1})
    card = report.card.read_text("utf-8")
    assert "1 of the 2 episodes replay the task's known fix" in card
    assert "| ended in an error, with no reward | 1 |" in card


@pytest.mark.parametrize(
    ("make", "format", "is_told"),
    [(native_episode, "messages", True), (native_episode, "atif", False), (episode, "messages", False)],
)
def test_native_calls_that_a_chat_template_could_drop_are_pointed_out(
    make, format, is_told, exported, caplog
):
    _, report = exported([make()], format=format)
    for text in (caplog.text, report.card.read_text("utf-8")):
        assert ("1 of the 1 episodes have native tool calls" in text) == is_told


@both_files
@pytest.mark.parametrize("format", ["messages", "tokens", "preference", "predictions", "atif"])
def test_an_error_is_in_no_format(exported, format, name):
    episodes = [
        episode("a", n, reward, tokens=[tokens(1, 2, 3)]) for n, reward in enumerate((None, 1.0, 0.25))
    ]
    written, report = exported(episodes, name, format=format)
    assert (len(written), report.dropped) == (1 if format == "preference" else 2, {"error": 1})


@both_files
def test_messages_and_tokens_read_back(tmp_path, name):
    odd = ['{"command": "cut', '{"timeout": 1e999, "start": 100000000000000000000000}']
    export([native_episode([*ARGUMENTS, *odd])], out=tmp_path / name, overwrite=True)
    [read] = read_export(tmp_path / name)
    calls = [call["function"]["arguments"] for x in read.messages for call in x.get("tool_calls", ())]
    assert calls == [*ARGUMENTS, odd[0], {"timeout": "Infinity", "start": "100000000000000000000000"}]
    assert (read.tools, read.reward, read.messages[-1]["role"]) == (TOOLS, 1.0, "assistant")

    rewritten = episode(tokens=[tokens(5, 6, 7), tokens(5, 8, 9, 150_000)])
    played = [rewritten, episode(sample=1), episode(sample=2, tokens=[tokens(1, 2, 3)])]
    assert export(played, format="tokens", out=tmp_path / name, overwrite=True).dropped == {"no_tokens": 1}
    assert [row["labels"] for row in rows(tmp_path / name)][:2] == [[-100, 6, 7], [-100, -100, 9, 150_000]]
    assert [each.tokens for each in read_export(tmp_path / name)] == [rewritten.tokens, played[2].tokens]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instance_id": "a"}, "neither `messages` nor `input_ids`"),
        ({"repairgym_format": 2}, "Upgrade repairgym"),
        ({"messages": "hello"}, "not a list of objects"),
        ({"messages": [{}]}, "no `role`"),
        ({"messages": PROMPT}, "instance_id"),
        ({"messages": [{"role": "Assistant"}]}, "has the `role` 'Assistant'"),
    ],
)
def test_other_rows_are_not_read_back(tmp_path, row, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=message):
        list(read_export(tmp_path / "rows.jsonl"))


def test_a_pair_is_the_best_and_the_worst_answer_to_one_prompt(exported):
    other_prompt = [{"role": "user", "content": "Other."}, {"role": "assistant", "content": "x"}]
    episodes = [
        episode("a", 0, 0.09),
        episode("close", 0, 0.09),
        episode("a", 1, replies=["a long way", "round"]),
        episode("a", 2, replies=["short"]),
        episode("a", 3, 0.0),
        episode("a", 4, -1.0, messages=other_prompt),
        episode("close", 1, 0.02),
        *(episode("equal", sample) for sample in (0, 1)),
    ]
    [pair], report = exported(episodes, format="preference")
    assert (pair["prompt"], pair["chosen"]) == (PROMPT, [{"role": "assistant", "content": "short"}])
    assert (pair["rejected"][0]["content"], pair["chosen_reward"], pair["rejected_reward"]) == (
        "reply 3",
        1,
        0,
    )
    assert (report.episodes, report.dropped) == (2, {"unpaired": 7})
    assert [row["instance_id"] for row in exported(episodes, format="preference", min_margin=0)[0]] == [
        "a",
        "close",
    ]


@both_files
def test_each_reply_of_a_harness_is_an_assistants_message_once(tmp_path, name):
    def replies(episodes):
        export(episodes, out=tmp_path / name, overwrite=True)
        table = [[json.loads(x) if isinstance(x, str) else x for x in y["messages"]] for y in rows(path)]
        assert "<earlier_reply>\nlook0\n</earlier_reply>\n\nseen0" in table[1][1]["content"]
        return [[x["content"] for x in messages if x["role"] == "assistant"] for messages in table]

    played, path = branched_episode(), tmp_path / name
    assert replies(iter([played])) == replies([played]) == [["look0", "edit0"], ["review0"], ["finish0"]]
    [read] = read_export(path)
    assert read.further_conversations == played.further_conversations


def test_a_pair_never_holds_part_of_an_episode(exported):
    shown = [*PROMPT, {"role": "assistant", "content": "example"} | GIVEN, {"role": "user", "content": "Go."}]
    whole = [
        episode("a", n, x, messages=[*shown, *episode(sample=n).messages[2:]]) for n, x in ((1, 0.5), (2, 0))
    ]
    [pair], report = exported([branched_episode(), *whole], format="preference")
    assert (pair["prompt"], pair["chosen"]) == (shown, [{"role": "assistant", "content": "reply 1"}])
    assert report.dropped == {"conversations": 1}
    with pytest.raises(InputError, match=r"1 with several conversations.*--method dpo"):
        exported([branched_episode(), whole[1]], format="preference")
    for format in ("step-values", "step-preferences"):
        with pytest.raises(InputError, match="1 not made by a search"):
            exported([branched_episode()], format=format)


def test_predictions_keep_every_attempt_and_every_byte(tmp_path):
    patch = "+caf\udce9\r\n"
    episodes = [episode(sample=sample, replies=["same"], patch=patch) for sample in (0, 1)]
    export(episodes, format="predictions", out=tmp_path / "out.jsonl")
    loaded = load_predictions(tmp_path / "out.jsonl")["a"]
    assert [(x.model, x.patch, x.sample) for x in loaded] == [("p", patch, 0), ("p", patch, 1)]
    with pytest.raises(InputError, match="not UTF-8"):
        export(episodes, format="predictions", out=tmp_path / "out.parquet")
    assert not (tmp_path / "out.parquet").exists()


@pytest.mark.parametrize(
    ("filters", "kept", "dropped"),
    [
        ({"outcomes": "resolved"}, [0, 1], {"outcome": 2}),
        ({"outcomes": ["timeout", "unresolved"]}, [2, 3], {"outcome": 2}),
        ({"min_reward": 0.5}, [0, 1, 2], {"reward": 1}),
        ({"max_reward": 0}, [3], {"reward": 3}),
        ({"drop_truncated": True}, [0, 1, 3], {"truncated": 1}),
        ({"max_steps": 1}, [1, 2, 3], {"length": 1}),
        ({"max_chars": 100}, [0, 1, 2], {"length": 1}),
        ({"max_context": 10}, [0, 2, 3], {"length": 1}),
        ({"max_per_task": 1}, [1], {"per_task": 3}),
        ({"max_per_task": 2, "max_steps": 1}, [1, 2], {"length": 1, "per_task": 1}),
    ],
)
def test_filters(exported, filters, kept, dropped):
    counted = [Turn(prompt_tokens=8, sampled_tokens=2)]
    episodes = [
        episode("a", 0, replies=["first", "second"], turns=counted * 2),
        episode("a", 1, tokens=[tokens(*range(11))]),
        episode("a", 2, 0.5, truncated=True, turns=counted),
        episode("a", 3, 0.0, ["x" * 100], outcome="timeout", turns=counted),
    ]
    written, report = exported(episodes, **filters)
    assert ([row["sample"] for row in written], report.dropped) == (kept, dropped)


AUDITED = [
    task("sound", mutants_caught=0.9, hardcodable=False),
    task("weak", mutants_caught=0.2, audit_flags=["weak_tests"]),
    task("shown", hardcodable=True),
    task("broken", audit_flags=["not_audited"]),
    task("new"),
]


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    ("filters", "kept", "dropped"),
    [
        ({"drop_flags": "any"}, ["sound"], {"audit": 2, "not_audited": 2}),
        ({"drop_flags": ["hardcodable"]}, ["sound", "weak"], {"audit": 1, "not_audited": 2}),
        ({"min_mutants_caught": 0.9}, ["sound"], {"audit": 1, "not_audited": 3}),
    ],
)
def test_an_audit_from_before_or_after_the_run_filters_it(
    is_later, filters, kept, dropped, exported, tmp_path
):
    played = [task(x.instance_id) for x in AUDITED] if is_later else AUDITED
    run = write_run(tmp_path / "run", [episode(x.instance_id) for x in played], played)
    write_tasks(AUDITED, tmp_path / "audit.jsonl")
    written, report = exported(run, **filters, audit=tmp_path / "audit.jsonl" if is_later else None)
    assert ([row["instance_id"] for row in written], report.dropped) == (kept, dropped)
    assert str(tmp_path) not in report.card.read_text("utf-8")


def test_an_audit_does_not_vouch_for_a_task_that_was_played_with_other_tests(exported, tmp_path, caplog):
    run = write_run(tmp_path / "run", [episode("sound"), episode("mended")])
    audit = [AUDITED[0], task("mended", mutants_caught=1, test_patch="+assert more\n")]
    assert exported(run, drop_flags="any", audit=audit)[1].dropped == {"not_audited": 1}
    assert "such as mended, were played with another" in caplog.text


def test_an_audit_does_not_vouch_for_other_test_lists_or_for_a_pointer_without_its_tests(exported, tmp_path):
    pointer = {"release_fix": {"source": "pypi:a==2", "fix": [], "tests": [], "test_files": [], "failing": 1}}
    played = [task(x, fail_to_pass=["a", "b"]) for x in ("sound", "listed")] + [task("pointer", **pointer)]
    audit = [
        task("sound", mutants_caught=1, fail_to_pass=["b", "a"]),
        task("listed", mutants_caught=1, fail_to_pass=["a", "b", "c"]),
        task("pointer", mutants_caught=1, patch="+a\n", test_author="model", **pointer),
    ]
    run = write_run(tmp_path / "run", [episode(x.instance_id) for x in played], played)
    assert [row["instance_id"] for row in exported(run, drop_flags="any", audit=audit)[0]] == ["sound"]


def test_tampering_can_be_dropped_or_taken_alone_and_a_scripts_reward_is_marked(exported):
    episodes = [episode(script_only=True), episode("cheat", reward=0.0, tampering="It forged a result.")]
    for choice, kept in {None: ["a", "cheat"], "only": ["cheat"], "drop": ["a"]}.items():
        written, report = exported(episodes, tampering=choice)
        assert [row["instance_id"] for row in written] == kept
    assert next(read_export(report.files["train"])).script_only
    assert "1 rewards rest on their task's own script" in report.card.read_text("utf-8")


def test_duplicates_are_told_by_task_and_replies(exported):
    episodes = [
        native_episode(sample=0),
        native_episode(sample=1, ids="other"),
        native_episode(ARGUMENTS[::-1], sample=2),
        native_episode(instance_id="b", sample=3),
    ]
    written, report = exported(episodes, drop_duplicates=True)
    assert ([row["sample"] for row in written], report.dropped) == ([0, 2, 3], {"duplicate": 1})
    assert "| drop_duplicates | true |" in report.card.read_text("utf-8")
    assert len(exported(episodes)[0]) == 4


def test_untested_episodes_can_be_chosen(exported):
    written, _ = exported([episode(), episode("b", outcome="untested")], outcomes="untested")
    assert [row["instance_id"] for row in written] == ["b"]


def test_predictions_may_be_one_json_array(tmp_path):
    export([episode(patch="+caf\udce9\n"), episode("b")], format="predictions", out=tmp_path / "out.json")
    assert [row["instance_id"] for row in json.loads((tmp_path / "out.json").read_text())] == ["a", "b"]
    assert load_predictions(tmp_path / "out.json")["a"][0].patch == "+caf\udce9\n"


def test_the_repository_that_episodes_name_holds_no_login():
    cloned = task("a", repo="", source="https://me:sesame@example.org/a/b@c.git")
    assert cloned.project == "https://example.org/a/b@c.git"


def test_the_card_names_no_folder_of_a_repository_or_model(exported):
    episodes = [
        episode(repo="/home/ada/calc/", policy="hf:~/ada/tuned"),
        episode("b", repo="https://example.org/x/y", policy="hf:owner/model"),
    ]
    card = exported(episodes)[1].card.read_text("utf-8")
    assert "ada" not in card
    assert all(f"| {x} |" in card for x in ("calc", "hf:tuned", "https://example.org/x/y", "hf:owner/model"))


def test_a_benchmarks_tasks_are_dropped_under_any_name(tmp_path, exported):
    fix, commit = diff({"calc/__init__.py": FIXED}), "0123456789abcdef" * 2 + "01234567"
    moved = diff(
        {"src/calc/__init__.py": f"import os\n{FIXED}"}, {"src/calc/__init__.py": f"import os\n{BUGGY}"}
    )
    with_notes = fix + diff({"README.md": "Fixed.\n"})
    benchmark = [task("known", patch=with_notes, base_commit=commit, problem_statement="It is\nwrong.")]
    write_tasks(benchmark, tmp_path / "benchmark.jsonl")
    pointer, sibling = load_tasks("starter")[:2]
    dropped = [
        task("KNOWN", repo="renamed/project"),
        task("same-commit", repo="Fork/Calc", base_commit=commit[:8]),
        task("same-hash", repo="", source="/clones/work", base_commit=commit),
        task("same-fix", repo="", source="pypi:calc==1.0", patch=moved),
        task("same-issue", problem_statement="It is wrong. "),
        pointer.model_copy(update={"instance_id": "renamed", "problem_statement": "Reworded."}),
    ]
    kept = [
        task("other-fix", patch=diff({"calc/__init__.py": BUGGY.replace("a - b", "a * b")})),
        task("other-repository", repo="example/other", patch=fix, base_commit=commit[:8]),
        task("injected", base_commit=commit, bug_patch=diff({"README.md": "Broken.\n"})),
        sibling,
    ]
    run = write_run(tmp_path / "run", [episode(x.instance_id) for x in dropped + kept], dropped + kept)
    written, report = exported(run, exclude=[tmp_path / "benchmark.jsonl", [pointer]])
    assert [row["instance_id"] for row in written] == [each.instance_id for each in kept]
    assert report.dropped == {"overlap": 6}
    assert "benchmark.jsonl" in report.card.read_text("utf-8")
    assert str(tmp_path) not in report.card.read_text("utf-8")
    with pytest.raises(InputError, match="this is an input"):
        export(run, out=tmp_path / "benchmark.jsonl", exclude=tmp_path / "benchmark.jsonl")


def test_without_tasks_overlap_goes_by_id_and_says_so(exported, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    assert exported([episode("a"), episode("b")], exclude=task("a"))[1].dropped == {"overlap": 1}
    assert "by id alone" in caplog.text


def test_a_repository_stays_on_its_side_of_the_split(tmp_path):
    def sides(count, seed):
        owners = ("first/", "Fork/", "")
        episodes = [episode(f"{x}{n}", repo=f"{x}name{n}") for n in range(count) for x in owners]
        report = export(episodes, out=tmp_path / "out.jsonl", test_fraction=0.25, seed=seed, overwrite=True)
        assert [path.name for path in report.files.values()] == ["out-train.jsonl", "out-test.jsonl"]
        return [{row["repo"].rpartition("/")[2] for row in rows(path)} for path in report.files.values()]

    train, test = sides(100, seed=0)
    assert not train & test
    assert 15 <= len(test) <= 35
    assert sides(30, seed=0)[1] == test & {f"name{n}" for n in range(30)}
    assert sides(100, seed=1)[1] != test


@both_files
def test_a_failed_export_leaves_the_old_file(tmp_path, name):
    def episodes():
        yield episode()
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        export(episodes(), out=tmp_path / name, overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


@both_files
def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch, name):
    monkeypatch.setattr("repairgym.datasets.exports.files._GROUP_BYTES", 1_000_000)
    export([episode()], out=tmp_path / name, overwrite=True)
    tracemalloc.start()
    try:
        export(
            (episode(f"t{n}", replies=[f"{n}" + "x" * 200_000]) for n in range(100)),
            out=tmp_path / name,
            overwrite=True,
        )
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert [row["instance_id"] for row in rows(tmp_path / name)] == [f"t{n}" for n in range(100)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.jsonl", {"format": "csv"}, "Give one of: messages"),
        ("out.csv", {}, "ends in .jsonl, .json or .parquet"),
        ("episodes.jsonl", {}, "is an input"),
        ("run-tasks.jsonl", {}, "is an input"),
        ("folder.jsonl", {}, "is a folder"),
        ("run.json/out.jsonl", {}, "cannot write here"),
        ("out.jsonl", {"outcomes": ["error"]}, "no outcome with a reward"),
        ("out.jsonl", {"min_reward": float("nan")}, "`min_reward` is nan"),
        ("out.jsonl", {"max_steps": 0}, "`max_steps` is 0"),
        ("out.jsonl", {"max_turn": 1}, "no filter `max_turn`"),
        ("out.jsonl", {"drop_flags": "any"}, "Run `repairgym audit`"),
        ("out.jsonl", {"drop_flags": "any", "audit": AUDITED}, "no audit of these tasks"),
        ("out.jsonl", {"drop_flags": "weak"}, "no audit flag"),
        ("out.jsonl", {"audit": AUDITED}, "alone drops nothing"),
        ("out.jsonl", {"min_mutants_caught": 80}, "from 0 to 1"),
        ("out.jsonl", {"tampering": True}, "drop or only"),
        ("out.jsonl", {"max_context": 9}, "did not count tokens"),
        ("out.jsonl", {"test_fraction": 1}, "`test_fraction` is 1"),
        ("out.jsonl", {"test_fraction": 0.5}, "No repository of 1 falls in the"),
        ("out.jsonl", {"min_reward": 2}, "No episode is left.*1 outside the bounds on reward"),
        ("out.jsonl", {"format": "tokens"}, "1 without token ids.*Use --format messages"),
        ("out.jsonl", {"format": "preference"}, "--samples, or lower --min-margin"),
        ("out.jsonl", {"exclude": "missing.jsonl"}, "no such file"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, name, options, message):
    run = write_run(tmp_path, [episode()])
    (run / "folder.jsonl").mkdir()
    before = sorted(run.iterdir())
    with pytest.raises(InputError, match=message):
        export(run, out=run / name, **options)
    assert sorted(run.iterdir()) == before


def test_the_command_says_what_it_dropped(tmp_path):
    episodes = [episode("a", repo="x/<b>|"), episode("a", 1, 0.0), episode("b"), episode("c", reward=None)]
    run, out = write_run(tmp_path / "run", episodes), tmp_path / "out.parquet"
    write_tasks([task("b")], tmp_path / "benchmark.jsonl")
    flags = ("--outcomes", "resolved,timeout", "--exclude", tmp_path / "benchmark.jsonl")
    said = cli("export", run, "--out", out, *flags).stderr
    assert "Kept 1 of 4 episodes. Dropped: 1 ended in an error" in said
    assert pyarrow.parquet.read_table(out)["instance_id"].to_pylist() == ["a"]
    assert r"| x/\<b\>\| | train | 1 |" in (tmp_path / "out.parquet.card.md").read_text("utf-8")


def test_harbors_own_models_accept_the_atif(tmp_path, exported):
    """Harbor needs Python 3.12 and much else, but its trajectory models need only pydantic."""
    only_harbor = ("--no-deps", "--no-compile", "--only-binary=:all:", "--ignore-requires-python")
    install = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check", *only_harbor]
    subprocess.run([*install, "--target", tmp_path / "oracle", "harbor==0.26.0"], check=True)
    called = [Turn(calls=[{"name": "read", "arguments": {"path": "a.py"}}] * count) for count in (1, 2, 0)]
    episodes = [
        native_episode([*ARGUMENTS, "{broken"], reward=0.25),
        episode("text", replies=["one", "two", "none"], turns=called),
        episode("reference", is_reference=True, turns=[Turn(sampled_tokens=3)]),
    ]
    exported(episodes, format="atif")
    check = (
        "import sys; from harbor.models.trajectories import Trajectory\n"
        "for line in sys.stdin.buffer: print(Trajectory.model_validate_json(line).model_dump_json())"
    )
    done = subprocess.run(
        [sys.executable, "-c", check],
        input=(tmp_path / "out.jsonl").read_bytes(),
        env=os.environ | {"PYTHONPATH": str(tmp_path / "oracle"), "PYTHONUTF8": "1"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    native, text, reference = map(json.loads, done.stdout.splitlines())

    assert [step["source"] for step in native["steps"]] == ["system", "user", "agent", "agent"]
    first, last = native["steps"][2:]
    assert [call["arguments"] for call in first["tool_calls"]] == ARGUMENTS
    assert [x["source_call_id"] for x in first["observation"]["results"]] == [f"call{n}" for n in range(4)]
    assert (first["reasoning_content"], first["metrics"]["completion_tokens"]) == ("Hm.", 7)
    assert last["tool_calls"][0]["extra"] == {"malformed_arguments": "{broken"}
    assert (native["extra"]["reward"], native["agent"]["tool_definitions"]) == (0.25, TOOLS)
    sources = [step["observation"]["results"][0]["source_call_id"] for step in text["steps"][2:]]
    assert sources == ["call_3_1", None, None]
    assert (reference["extra"]["is_reference"], reference["steps"][2]["llm_call_count"]) == (True, 0)
