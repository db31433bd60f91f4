import gymnasium as gym
import pytest

from repairgym.agents.reference import replay_actions
from repairgym.patches.changes import EXECUTABLE, SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.rollouts import rollout

TOOLSETS = ["default", "bash", "r2e-gym"]
MARKUP = b"```\n_PATCH_\n</parameter>\n</function>\n</tool_call>\n'$HOME' \\n\n"
AWKWARD = {
    "repeats.py": (Blob(b"x = 1\n" * 9), Blob(b"x = 1\n" * 4 + b"x = 2\n" + b"x = 1\n" * 4)),
    "crlf.py": (Blob(b"a = 1\r\nb = 2\r\n"), Blob(b"a = 1\r\nb = 3\r\n")),
    "latin.py": (Blob(b"# caf\xe9\n"), Blob(b"# th\xe9\n")),
    "new folder/naïve.txt": (None, Blob(MARKUP)),
    "markup.txt": (Blob(b"\n\tone\n"), Blob(b"\n" + MARKUP + b"\tno newline")),
    "empty.txt": (Blob(b""), Blob(b"filled\n")),
    "emptied.txt": (Blob(b"full\n"), Blob(b"")),
    "gone.py": (Blob(b"x = 1\n"), None),
    "run.sh": (Blob(b"true\n"), Blob(b"true\n", EXECUTABLE)),
    "link": (None, Blob(b"run.sh", SYMLINK)),
    "large.txt": (None, Blob("'é' long line\r\n".encode() * 12_000)),
}


@pytest.mark.parametrize(
    "settings", [*({"toolset": name} for name in TOOLSETS), {"env": "repairgym/Patch-v0"}]
)
def test_the_reference_earns_full_reward_and_says_what_it_is(toy_task, settings):
    (trajectory,) = rollout(toy_task, "reference", **settings)
    assert (trajectory.outcome, trajectory.reward, trajectory.truncated) == ("resolved", 1.0, False)
    assert (trajectory.policy, trajectory.is_reference) == ("reference", True)


@pytest.mark.parametrize("toolset", TOOLSETS)
def test_awkward_changes_are_replayed_byte_for_byte(toy_task, toolset):
    before = [FileChange(path, None, old) for path, (old, _) in AWKWARD.items() if old]
    changes = [FileChange(path, old, new) for path, (old, new) in AWKWARD.items()]
    with gym.make("repairgym/Repair-v0", tasks=[toy_task], toolset=toolset) as env:
        env.reset()
        tools = {schema["function"]["name"] for schema in env.unwrapped.tool_schemas}
        for action in replay_actions(before, tools)[:-1] + replay_actions(changes, tools):
            *_, info = env.step(action)
    assert info["patch"] == write_diff(
        FileChange(path, None, new) for path, (_, new) in AWKWARD.items() if new
    )
