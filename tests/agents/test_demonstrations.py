"""The `demonstration` policy resolves a task in steps that each follow from what its episode has shown."""

import copy
import random
import re
import shlex
from types import SimpleNamespace

import gymnasium as gym
import pytest
from agents.test_reference import AWKWARD

import repairgym
from repairgym import Episode
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.demonstrations.navigation import Navigator, Place
from repairgym.agents.demonstrations.policy import fix_without_tests
from repairgym.agents.demonstrations.reproduction import examples_in
from repairgym.agents.specs import load_policy
from repairgym.conversation import in_native_form
from repairgym.envs.toolset import make_toolset
from repairgym.harness.prepare import prepare
from repairgym.languages.registry import language_named
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff

from languages.test_contract import TOYS
from projects import TOY_FILES, commit, diff

TOOLSETS = ["default", "bash", "r2e-gym"]
EXAMPLE = "```python\nfrom calc import add\nprint(add(2, 3))\n```"
STATEMENT = f"The sum is wrong:\n\n{EXAMPLE}\n\nIt should print 5."
KINDS = {
    "reproduce": r"^(python |bash |node < )/tmp/reproduce",
    "prepare": r"/tmp/reproduce",
    "list": r"^ls ",
    "search": r"^(search|outline|grep) ",
    "read": r"^(read|view|cat) ",
    "edit": r"^(edit|write|str_replace|create|git apply|rm|printf) ",
    "submit": r"^(submit|finish)",
    "test": r"^run_tests|\| tail",
}


def spelled(call):
    """A call as a line, whichever toolset it is of."""
    name = [] if call["name"] in ("bash", "execute_bash", "file_editor") else [call["name"]]
    values = [str(x) for x in call["arguments"].values()]
    return " ".join([*name, *values])


def kind_of(turn):
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, spelled(turn.calls[0])))


def steps_of(episode):
    return " ".join(map(kind_of, episode.turns))


def assert_that_each_step_follows(episode, task):
    """Each word of a search, each part of a path and each line that an edit quotes has been shown before."""
    seen, prepared = episode.messages[1]["content"], prepare(task)
    for turn, answer in zip(episode.turns, episode.messages[3::2], strict=True):
        kind, needed = kind_of(turn), []
        for call in turn.calls:
            given, line = call["arguments"], spelled(call)
            if kind in ("list", "search", "read", "test"):
                words = shlex.split(line) if call["name"].endswith("bash") else map(str, given.values())
                paths = [x for x in words if any(f"{y}/".startswith(f"{x}/") for y in prepared.baseline)]
                needed += [part for path in paths for part in path.split("/")]
            if kind == "search" and call["name"] != "outline":
                term = given.get("pattern") or given.get("search_term") or shlex.split(line)[2]
                needed += term.split(" ")[-1:]
            if old := given.get("old", given.get("old_str")):
                needed += [given["path"].rpartition("/")[2], *old.split("\n")]
            if line.startswith("git apply"):
                assert "\nindex " not in line
                needed += re.findall(r"^[ -](?!-- )(.*)", line, re.M)
        assert [x for x in needed if x.strip() not in seen] == [], turn.calls
        assert not answer["content"].startswith("Error:"), turn.calls
        seen += "\n" + answer["content"]
    written = "\n".join(x["content"] for x in episode.messages[2::2])
    visible = b"\n".join(x.data for x in prepared.baseline.values()).decode(errors="replace")
    hidden = [x for x in prepared.hidden_files if x not in prepared.baseline]
    hidden += [re.split(r"::|[ />]", x.partition("[")[0])[-1] for x in prepared.task.fail_to_pass]
    assert [x for x in hidden if x in written and x not in visible + task.problem_statement] == []


def demonstrate(task, **settings):
    [episode] = repairgym.rollout(task, "demonstration", backend="native", **settings)
    assert (episode.outcome, episode.stop_reason, episode.truncated) == ("resolved", "submit", False)
    return episode


@pytest.fixture
def task(toy_task):
    return toy_task.model_copy(update={"problem_statement": STATEMENT})


@pytest.mark.parametrize("toolset", [*TOOLSETS, "persistent", ["bash", "edit"]], ids=str)
def test_it_reproduces_searches_reads_edits_and_tests(task, toolset):
    episode = demonstrate(task, toolset=toolset)
    assert steps_of(episode) == "prepare reproduce list search read edit reproduce search test submit"
    answers = [x["content"] for x in episode.messages[3::2]]
    assert (answers[1], answers[6]) == ("-1\n", "5\n")
    assert "2 passed" in answers[8]
    assert (episode.patch, episode.policy, episode.is_reference) == (task.patch, "demonstration", True)
    assert_that_each_step_follows(episode, task)
    native = in_native_form(episode.messages, episode.tools)
    assert [x["role"] for x in native[2:]] == ["assistant", "tool"] * len(episode.turns)


def test_it_uses_what_tools_there_are(task):
    assert steps_of(demonstrate(task, toolset=["read", "edit"])) == "read read read edit submit"
    assert steps_of(demonstrate(task, toolset=["edit"])) == "edit submit"
    [episode] = repairgym.rollout(task, "demonstration", env="repairgym/Patch-v0")
    assert (episode.outcome, len(episode.turns)) == ("resolved", 1)


@pytest.mark.parametrize("max_steps", [2, 3, 5, 8])
def test_it_leaves_out_what_its_steps_do_not_allow(task, max_steps):
    episode = demonstrate(task, max_steps=max_steps)
    assert len(episode.turns) <= max_steps
    assert [x for x in episode.messages if x["content"].startswith("Error:")] == []


@pytest.mark.parametrize(
    "code",
    [
        "import calc\nprint(undefined)",
        "import calc\nprint(object(), calc.add(2, 0))",
        "import calc\nopen('sum.txt', 'w').write('x')\nprint(calc.add(2, 3))",
        "import calc, os\nprint(calc.add(2, 3))\nos.remove('README.md')",
    ],
)
def test_an_example_that_shows_nothing_or_changes_the_repository_is_passed_over(task, code):
    statement = f"```python\n{code}\n```\n\n{STATEMENT}"
    episode = demonstrate(task.model_copy(update={"problem_statement": statement}))
    assert episode.turns[0].calls[0]["arguments"]["content"] == "from calc import add\nprint(add(2, 3))\n"
    assert episode.patch == task.patch


def test_it_does_not_run_a_test_file_that_the_fix_outdates(task, tmp_path):
    outdated = "from calc import add\n\n\ndef test_add():\n    assert add(add(1, 0), 1) == {}\n"
    files = TOY_FILES | {"tests/test_add.py": outdated.format(0)}
    hidden = task.test_patch + diff({"tests/test_add.py": outdated.format(2)}, files)
    fields = {"source": str(tmp_path), "base_commit": commit(tmp_path, files), "test_patch": hidden}
    fields["fail_to_pass"] = (*task.fail_to_pass, "tests/test_add.py::test_add")
    assert demonstrate(task.model_copy(update=fields)).messages[-3]["content"] == "2 passed."


def test_a_long_output_is_cut_to_its_end(task):
    statement = "```sh\n$ seq 5000; python -c 'import calc; print(calc.add(2, 3))'\n...\n-1\n```"
    episode = demonstrate(task.model_copy(update={"problem_statement": statement}))
    assert episode.messages[5]["content"].split() == [*map(str, range(4972, 5001)), "-1"]


@pytest.mark.parametrize(
    ("statement", "scripts"),
    [
        ("```\r\n>>> import a\r\n>>> a.f(1)  # why?\r\n2\r\n```", ["import a\nprint(repr(a.f(1)))\n"]),
        ("1. Run:\n   ```py\n   import a\n   if a:\n       a.f()\n   ```", ["import a\nif a:\n    a.f()\n"]),
        ("````python\nimport a\na.f('''\n```\n''')\n````", ["import a\na.f('''\n```\n''')\n"]),
        ("```\nTraceback (most recent call last):\n```\nimport a\n```\n[1]\n```", []),
        ("```python\n>>>import a\n```\n```go\nimport a\n```\n```python\nimport \0\n```", []),
    ],
)
def test_examples_are_read_as_people_write_them(statement, scripts):
    assert [x.script for x in examples_in(statement)] == scripts


@pytest.mark.parametrize(
    ("lead", "last_line", "command"),
    [
        ("", "", r"python -m pytest .* /tmp/reproduce\.py"),
        (
            "To reproduce, with pytest, as `t/x.py`:",
            "",
            r"\(cp \S+ t/x\.py && .*pytest .* t/x\.py; rm t/x\.py\)",
        ),
        ("", "test_a()\n", r"python /tmp/reproduce\.py"),
    ],
)
def test_an_example_that_only_defines_tests_is_run_by_pytest(lead, last_line, command):
    [example] = examples_in(f"{lead}\n```python\nimport a\ndef test_a():\n    assert a.b\n{last_line}```")
    assert re.fullmatch(command, example.command)


def test_a_copy_of_its_state_goes_on_alike(task):
    recorded, policy = (
        demonstrate(task),
        load_policy("demonstration", [task], EpisodeConfig(backend="native")),
    )
    episode = Episode(task.instance_id, tools=recorded.tools)
    for at in range(2, len(recorded.messages), 2):
        episode.messages, episode.state = recorded.messages[:at], copy.deepcopy(episode.state)
        assert policy.act(episode) == recorded.messages[at]["content"]


@pytest.mark.parametrize("seed", range(12))
def test_any_lines_are_found_and_read_with_few_steps(make_env, seed):
    rng, toolset = random.Random(seed), TOOLSETS[seed % 3]
    names = [f"name_{x}" for x in range(60)]

    def source():
        body = ["    return 1\n", *(f"    {x}()\n" for x in names[:9])]
        return "".join(
            f"def {x}():\n" + "".join(rng.choices(body, k=rng.choice([1, 9, 200])))
            for x in rng.sample(names, rng.randint(1, 12))
        )

    files = {x: Blob(source().encode()) for x in ("top.py", "lib/a.py", "lib/b c/é.py", "lib/-d/e.py")}
    env, path = make_env(toolset=toolset), rng.choice(sorted(files))
    for name, blob in files.items():
        env.unwrapped._workspace.sandbox.write(name, blob.data)
    lines = files[path].data.decode().splitlines()
    wanted = sorted(rng.sample(range(1, len(lines) + 1), 2))
    tools = {x["function"]["name"] for x in make_toolset(toolset).schemas}
    navigator = Navigator(f"`{'`, `'.join(rng.sample(names, 9))}` fail.", files, tools, 50)
    place, answers = Place(path, files[path].data, [range(x, x + 1) for x in wanted]), []
    for steps in (navigator.locate(place), navigator.read(place)):
        action = next(steps, None)
        while action:
            answers.append(env.step(action)[0])
            try:
                action = steps.send(answers[-1])
            except StopIteration:
                break
    assert len(answers) <= 9
    for number in wanted:
        assert re.search(rf"^ *{number}\t{re.escape(lines[number - 1])}$", "\n".join(answers), re.M)


@pytest.mark.thorough
@pytest.mark.parametrize("toolset", TOOLSETS)
def test_awkward_changes_are_made_byte_for_byte(task, toolset, tmp_path):
    old = {path: blob.data for path, (blob, _) in AWKWARD.items() if blob}
    changes = [FileChange(path, before, after) for path, (before, after) in AWKWARD.items()]
    fix = task.patch + write_diff(changes)
    fields = {"source": str(tmp_path), "base_commit": commit(tmp_path, TOY_FILES | old), "patch": fix}
    task = task.model_copy(update=fields)
    assert demonstrate(task, toolset=toolset).patch == write_diff(prepare(task).reference)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * (x != "shell")) for x in TOYS]
)
def test_it_runs_the_tests_of_each_language_with_the_tool_and_from_a_shell(name, tmp_path):
    task = (toy := TOYS[name]).task(tmp_path)
    by_tool, by_shell = (demonstrate(task, toolset=x) for x in ("default", "bash"))
    for episode in (by_tool, by_shell):
        assert re.fullmatch(r"(list |search )+read edit (list |search )*test submit", steps_of(episode))
        assert episode.patch == task.patch
        assert_that_each_step_follows(episode, task)
    assert re.fullmatch(r"\d+ passed\.", by_tool.messages[-3]["content"])
    typed = by_shell.turns[-2].calls[0]["arguments"]["command"]
    with gym.make("repairgym/Repair-v0", tasks=[task], backend="native") as env:
        env.reset()
        sandbox, command = env.unwrapped._workspace.sandbox, f"set -o pipefail; {typed}"
        assert (done := sandbox.run(command, timeout=600)).exit_code == 0, done.output
        sandbox.write(toy.source, toy.with_bug_as(toy.broken)[toy.source].encode())
        assert sandbox.run(command, timeout=600).exit_code


@pytest.mark.thorough
def test_tests_inside_a_source_of_the_fix_are_not_written(tmp_path):
    toy = TOYS["rust"]
    inline = (
        "\n#[cfg(test)]\nmod more {\n    #[test]\n    fn secret() { assert_eq!(super::add(4, 4), 8); }\n}\n"
    )
    fixed = toy.with_bug_as(toy.fix)[toy.source]
    task = toy.task(tmp_path).model_copy(update={"patch": diff({toy.source: fixed + inline}, toy.files)})
    assert "secret" not in str(demonstrate(task).messages)


@pytest.mark.parametrize("with_own_edit", [False, True])
def test_a_build_file_does_not_name_a_hidden_test(with_own_edit):
    old = "project(calc C)\n" + "\n" * 9 + "add_executable(zero tests/zero.c)\n"
    own = old.replace("calc C", "calc C CXX") if with_own_edit else old
    new = own + "add_executable(secret tests/secret.c)\n"
    prepared = SimpleNamespace(
        language=language_named("c"),
        reference=[FileChange("CMakeLists.txt", Blob(old.encode()), Blob(new.encode()))],
        hidden_tests=[FileChange("tests/secret.c", None, Blob(b""))],
    )
    assert [x.new.data.decode() for x in fix_without_tests(prepared)] == [own] * with_own_edit


@pytest.mark.thorough
@pytest.mark.parametrize("toolset", TOOLSETS)
@pytest.mark.parametrize("task", repairgym.load_tasks("starter"), ids=lambda x: x.instance_id)
def test_each_starter_task_is_demonstrated(task, toolset):
    episode = demonstrate(task, toolset=toolset)
    assert re.search("read .*edit .*test submit", steps_of(episode))
    if "deep-nesting" not in task.instance_id:  # Its example takes too long on a slow machine.
        assert re.search("reproduce .*edit reproduce", steps_of(episode))
    assert_that_each_step_follows(episode, task)
