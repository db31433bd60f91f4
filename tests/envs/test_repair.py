import json
import os
import warnings
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

import repairgym
from repairgym import InputError

from projects import FIX, SUBMIT, call

TRANSCRIPT = Path(__file__).with_name("transcript.json")
EVERY_TOOL = [
    "I will look around first.",
    '```bash\ngit log --format=\'%h %s\'; ls; python -c \'print({"a", "b", "é"})\'; false\n```',
    call("search", pattern="def (add|bump)"),
    "<function=outline><parameter=path>calc/__init__.py</parameter></function>",
    f"<think>{SUBMIT}</think><tool_call>{call('read', path='calc/__init__.py', symbol='Counter.bump')}</tool_call>",
    call(
        "write",
        path="tests/test_mine.py",
        content="import calc\n\n\ndef test_it():\n    assert calc.add(1, 1) == calc.Counter()\n",
    ),
    call("run_tests"),
    call("edit", path="calc/__init__.py", old="a  - b", new="a + b"),
    FIX,
    {"name": "run_tests", "arguments": {"target": "tests/test_calc.py"}},
    call("bash", command="rm tests/test_mine.py"),
    SUBMIT,
]


def play(env):
    first, _ = env.reset(seed=0)
    steps = [list(env.step(action)) for action in EVERY_TOOL]
    unwrapped = env.unwrapped
    return {
        "system_prompt": unwrapped.system_prompt,
        "tool_schemas": unwrapped.tool_schemas,
        "first": first,
        "steps": steps,
    }


def test_an_episode_with_every_tool_repeats_exactly_and_is_pinned(make_env, backend):
    """Prompts and replies are part of `-v0`. To change them on purpose, set REPAIRGYM_REWRITE_TRANSCRIPT."""
    env = make_env(backend)
    played = play(env)
    assert play(env) == played
    assert played["steps"][-1][1:4] == [1.0, True, False]
    if os.environ.get("REPAIRGYM_REWRITE_TRANSCRIPT"):
        TRANSCRIPT.write_text(json.dumps(played, indent=1, ensure_ascii=False) + "\n", "utf-8")
    assert played == json.loads(TRANSCRIPT.read_text("utf-8"))


@pytest.mark.parametrize("name", ["repairgym/Repair-v0", "repairgym/Patch-v0"])
def test_gymnasiums_checker_passes_without_a_warning(toy_task, name):
    tasks = [toy_task, toy_task.model_copy(update={"instance_id": "calc-2", "problem_statement": "Another."})]
    with gym.make(name, tasks=tasks) as env, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert not env.spec.nondeterministic
        check_env(env.unwrapped)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_envs_carry_any_text(toy_task, toy_image, backend, mode):
    envs = gym.make_vec("repairgym/Repair-v0", 2, vectorization_mode=mode, tasks=[toy_task], backend=backend)
    try:
        observations, _ = envs.reset(seed=0)
        assert all(toy_task.problem_statement in observation for observation in observations)
        observations, *_ = envs.step((call("bash", command="echo 修理 🔧"), FIX))
        assert observations[0] == "修理 🔧\n"
        _, rewards, terminated, _, infos = envs.step((SUBMIT, SUBMIT))
        assert (list(rewards), list(terminated)) == ([0.0, 1.0], [True, True])
        assert list(infos["outcome"]) == ["empty_patch", "resolved"]
        assert "加法" in envs.step(("", ""))[0][1]
    finally:
        envs.close()


def test_at_the_step_limit_the_workspace_is_graded_and_the_episode_truncated(make_env):
    env = make_env(max_steps=2)
    assert env.step("no call")[1:4] == (0.0, False, False)
    _, reward, terminated, truncated, info = env.step(FIX)
    assert (reward, terminated, truncated, info["stop_reason"]) == (1.0, False, True, "max_steps")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(SUBMIT)


def test_finish_grades_early_and_reset_restores_everything(make_env, toy_task):
    env = make_env()
    env.step(FIX)
    _, reward, _, truncated, info = env.unwrapped.finish("budget")
    assert (reward, truncated, info["stop_reason"], info["patch"]) == (1.0, True, "budget", toy_task.patch)
    env.reset()
    assert env.step(SUBMIT)[4]["outcome"] == "empty_patch"


def test_only_the_diff_reaches_the_grader(make_env):
    env = make_env()
    hook = "import calc; calc.add = lambda a, b: a + b"
    env.step(
        call("bash", command=f"echo '{hook}' > /opt/toolchain/lib/python3.10/site-packages/z.pth; touch new")
    )
    assert env.step(call("bash", command="python -c 'import calc; print(calc.add(2, 3))'"))[0] == "5\n"
    assert env.step(SUBMIT)[4]["outcome"] == "unresolved"


def test_render_shows_the_transcript_with_control_characters_tamed(make_env):
    env = make_env(render_mode="ansi")
    env.step(call("bash", command="printf '\\033[2Jhello'"))
    env.step(SUBMIT)
    shown = env.render()
    assert shown.index("加法") < shown.index("printf") < shown.index("␛[2Jhello") < shown.index("empty_patch")


def test_the_users_own_tools_prompt_reward_and_backend(make_env):
    def count_lines(workspace: repairgym.Workspace, path: str) -> str:
        """Count a file's lines."""
        return str(workspace.sandbox.read(path).count(b"\n"))

    class Marking:
        def start(self, image, limits, *, network=False):
            sandbox = repairgym.get_backend("native").start(image, limits, network=network)
            sandbox.write("/tmp/mark", b"\n" * 7)
            return sandbox

    env = make_env(
        Marking(), toolset=[count_lines, "edit"], system_prompt="Mine.", reward=lambda v: 5 * v.resolved
    )
    assert [schema["function"]["name"] for schema in env.unwrapped.tool_schemas] == [
        "count_lines",
        "edit",
        "submit",
    ]
    assert env.unwrapped.system_prompt == "Mine."
    assert env.step(call("count_lines", path="/tmp/mark"))[0] == "7"
    assert env.step(FIX + SUBMIT)[1] == 5.0


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "podman"},
        {"max_steps": 0},
        {"command_timeout": -1},
        {"toolset": "all"},
        {"limits": {"disk_mb": 1}},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_any_work(option):
    with pytest.raises(InputError, match=next(iter(option))):
        gym.make("repairgym/Repair-v0", tasks="starter", **option)


def test_a_bad_reset_option_names_the_right_one(make_env):
    env = make_env()
    with pytest.raises(InputError, match="calc-1"):
        env.reset(options={"instance_id": "calc-l"})
    with pytest.raises(InputError, match="only option is 'instance_id'"):
        env.reset(options={"task": "calc-1"})


def test_call_replies_hold_only_the_last_action(make_env):
    env = make_env()
    env.step(call("bash", command="echo a") + call("bash", command="echo b"))
    assert env.unwrapped.call_replies == ["a\n", "b\n"]
    env.reset()
    assert env.unwrapped.call_replies == []


def test_the_persistent_shell_keeps_its_folder_and_variables_also_in_a_fork(make_env, backend):
    env = make_env(toolset="persistent", backend=backend, command_timeout=20)
    env.reset()

    def run(command, env=env):
        return env.step(call("bash", command=command))[0]

    run(
        "cd calc; plain='a \"b'; export sent=$'x\\ny'; list=(1 2); f() { echo F; }; PATH=/new:$PATH; unset HOME"
    )
    assert "Exit code 3" in run("set -eu; IFS=,; plain+=c; exit 3")
    assert "syntax error" in run("if then")
    run("cd /; kill -9 $$")
    show = 'echo "$PWD $plain ${list[1]} $(f) ${PATH%%:*} ${HOME-none}"; printenv sent plain; true'
    expected = '/testbed/calc a "bc 2 F /new none\nx\ny\n'
    with closing(env.unwrapped.fork()) as fork:
        assert run(show, fork) == run(show) == expected
    env.reset()
    assert run('echo "$PWD$plain"') == "/testbed\n"
