"""Similarity-only tasks, from the choice of their files to their reward."""

import gymnasium as gym
import pytest

import repairgym
from repairgym import InputError, Task
from repairgym.datasets.tasks import write_tasks
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.history import MAX_CHARACTERS, choose_context
from repairgym.patches.changes import EXECUTABLE, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import write_edits

from projects import BUGGY

FILLER = "".join(f"VALUE_{n} = {n}\n" for n in range(20))
TEXTS = {
    "calc/sums.py": f"from calc import digits\n{BUGGY}".replace("\n", "\r\n"),
    "calc/digits.py": FILLER,
    "calc/user.py": f"from .sums import add\n{FILLER}",
    "calc/empty.py": "",
    "tests/test_sums.py": f"from calc.sums import add\n{BUGGY}{FILLER}",
    "docs/conf.py": BUGGY + FILLER,
    "README.md": BUGGY + FILLER,
    **{f"tools/far/tool{n}.py": FILLER for n in range(6)},
}
FILES = {path: Blob(text.encode(), EXECUTABLE) for path, text in TEXTS.items()}


def edit(new, files=FILES):
    old = files["calc/sums.py"]
    return [FileChange("calc/sums.py", old, Blob(old.data.replace(b"a - b", new.encode()), old.mode))]


FIX = edit("a + b")


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Nothing could be fetched, stored or started for it."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / "file/home"))
    monkeypatch.setenv("PATH", "")
    row = {"instance_id": "sums", "problem_statement": "Sums are wrong.", "patch": write_diff(FIX)}
    write_tasks([Task(**row, context_files=choose_context(FILES, FIX))], tmp_path / "tasks.jsonl")
    return repairgym.load_tasks(tmp_path / "tasks.jsonl")[0]


def play(task, action, **options):
    with gym.make("repairgym/Patch-v0", tasks=task, **options) as env:
        observation, _ = env.reset()
        _, reward, _, _, info = env.step(action)
    return observation, reward, info


def test_the_file_to_edit_stands_among_a_varying_number_of_its_neighbours():
    counts = set()
    for n in range(12):
        paths = [file.path for file in choose_context(FILES, edit(f"a + {n}"))]
        assert paths[:3] == ["calc/digits.py", "calc/sums.py", "calc/user.py"]
        assert all(path.startswith("tools/") for path in paths[3:])
        counts.add(len(paths))
    assert counts == {3, 4, 5}


@pytest.mark.parametrize(
    ("more", "reason"), [(b"#" * MAX_CHARACTERS, "too long"), (b"# \xe9", "not UTF-8")], ids=["long", "latin"]
)
def test_files_that_cannot_be_shown_are_rejected(more, reason):
    files = FILES | {"calc/sums.py": Blob(b"a - b\n" + more + b"\n")}
    with pytest.raises(CandidateRejected, match=reason):
        choose_context(files, edit("a + b", files))


def test_a_fix_that_no_answer_could_match_is_rejected():
    with pytest.raises(CandidateRejected, match="cannot make the fix"):
        choose_context(FILES, [FileChange("calc/user.py", FILES["calc/user.py"], None)])


def test_the_fix_earns_one_but_is_never_resolved(task):
    observation, reward, info = play(task, write_edits(FIX))
    assert [x[4:] for x in observation.split("\n") if x.startswith("### ")] == [
        x.path for x in task.context_files
    ]
    assert (reward, info["outcome"], info["resolved"]) == (1.0, "untested", False)


def test_other_answers_earn_their_similarity(task):
    _, reward, info = play(task, write_edits(edit("a * b")))
    assert 0.9 < reward == info["similarity"] < 1
    decoy = FileChange("calc/digits.py", FILES["calc/digits.py"], Blob(b"A = 1\n", EXECUTABLE))
    assert play(task, write_edits([*FIX, decoy]))[1] == 0.5
    assert play(task, write_edits(edit("a - b  # +")))[1] == 0
    assert play(task, "No idea.")[1] == -1
    assert play(task, write_edits(FIX), reward=lambda verdict: 2 * verdict.similarity)[1] == 2


def test_whatever_needs_tests_refuses_it(task):
    with pytest.raises(InputError, match="similarity-only"):
        play(task, "", reward={"resolved": 0.9, "similarity": 0.1})
    with pytest.raises(InputError, match="similarity-only"):
        repairgym.grade(task, task.patch)


def test_the_agents_env_and_eval_refuse_it(toy_task, tmp_path):
    row = {"instance_id": "sums", "problem_statement": "Sums are wrong.", "patch": write_diff(FIX)}
    task = Task(**row, context_files=choose_context(FILES, FIX))
    with pytest.raises(InputError, match="Patch-v0"), gym.make("repairgym/Repair-v0", tasks=task) as env:
        env.reset()
    with pytest.raises(InputError, match="Patch-v0"):
        repairgym.evaluate(task, "gold", out=tmp_path / "eval")


def test_a_rollout_records_it_as_untested(task):
    [episode] = repairgym.rollout(task, "reference", env="repairgym/Patch-v0")
    assert (episode.outcome, episode.reward, episode.resolved) == ("untested", 1.0, False)


@pytest.mark.parametrize(
    ("columns", "cause"), [({"patch": ""}, "`patch` is empty"), ({"FAIL_TO_PASS": ["a"]}, "without tests")]
)
def test_a_row_cannot_be_half_similarity_only(task, columns, cause):
    with pytest.raises(InputError, match=cause):
        repairgym.load_tasks([task.model_dump() | columns])
