import io
import re
import tarfile

import pytest

import repairgym
from repairgym import InputError, load_tasks
from repairgym.images import pypi
from repairgym.mining.candidates import changed_lines

SPACER = "\n\n\ndef spacer():\n    pass\n\n\n"
OLD = {
    "calc.py": SPACER.join(
        ["UNIT = 1", "def metre():\n    return UNIT", "def kilo():\n    return 1000 * UNIT\n"]
    ),
    "tests/test_metre.py": "from calc import metre\n\n\ndef test_metre():\n    assert metre() == 1\n",
    "tests/test_unit.py": "from calc import UNIT\n",
}
NEW = OLD | {
    "calc.py": OLD["calc.py"].replace("UNIT = 1", "UNIT = 100").replace("return UNIT", "return UNIT // 100")
    .replace("1000 * UNIT", "UNIT * 10") + "\n\ndef half(a):\n    return a / 2\n\n\ndef unused():\n    pass\n",
    "CHANGES.md": "Units are centimetres.",
    "tests/test_unit.py": """from calc import UNIT, half
from number_four import FOUR


def test_unit():
    assert UNIT == 100


def test_half():
    assert half(FOUR) == 2


def test_half_again():
    assert half(0) == 0
""",
    "tests/number_four.py": "FOUR = 4\n",
}  # fmt: skip


@pytest.fixture
def published(monkeypatch):
    """Stands in for the index's page and files of `calc` alone: pytest still comes from the real one."""
    trees = {
        "0.8": {"calc.py": ""},
        "0.9": {"calc.py": "x = 1"},
        "1.0": OLD,
        "1.1": NEW | {"calc.py": NEW["calc.py"].replace("\n", "\r\n")},
    }

    def download(source):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, text in trees[source.partition("==")[2]].items():
                info = tarfile.TarInfo(f"calc/{path}")
                info.size, info.mtime = len(text), 1681819200
                info.mode = 0o755 if source.endswith("1.1") else 0o644
                tar.addfile(info, io.BytesIO(text.encode()))
        return pypi.Release("calc.tar", archive.getvalue(), None)

    monkeypatch.setattr(pypi, "download", download)
    monkeypatch.setattr(
        pypi, "releases", lambda _, a, b: {x: f"pypi:calc=={x}" for x in trees if a <= x <= b}
    )


def test_each_group_gets_the_least_that_fixes_it_and_breaks_nothing(published, tmp_path):
    funnel = repairgym.mine("pypi:calc==1.0..1.1", out=tmp_path / "tasks.jsonl", backend="native", workers=1)
    assert funnel.fell == {
        "statement": {"held: it can be hard-coded from its statement": 1},
        "duplicate": {"the same as an earlier task": 1},
    }
    [unit], [half] = (load_tasks(tmp_path / name) for name in ("tasks.held.jsonl", "tasks.jsonl"))
    assert changed_lines(unit.patch) == [
        "-UNIT = 1",
        "+UNIT = 100",
        "-    return UNIT",
        "+    return UNIT // 100",
    ]
    assert unit.fail_to_pass == ("tests/test_unit.py::test_unit",)
    assert not re.search("half|FOUR", unit.test_patch)
    assert re.findall(r"^\+def (\w+)", half.patch, re.M) == ["half"]
    assert (len(half.fail_to_pass), "FOUR = 4" in half.test_patch, "UNIT ==" in half.test_patch) == (
        2,
        True,
        False,
    )
    assert (half.source, half.fix_release) == ("pypi:calc==1.0", "1.1")


def test_releases_without_tests_get_a_plain_message(published, tmp_path):
    with pytest.raises(InputError, match=r"ship no tests\. Mine its git repository"):
        repairgym.mine("pypi:calc==0.8..0.9", out=tmp_path / "tasks.jsonl")
    with pytest.raises(InputError, match=r"only one. Write pypi:calc==OLD\.\.NEW"):
        repairgym.mine("pypi:calc==1.0", out=tmp_path / "tasks.jsonl")


@pytest.mark.thorough
def test_a_real_pair_gives_the_starter_tasks_fix(tmp_path):
    repairgym.mine("pypi:cachetools==7.0.2..7.0.3", out=tmp_path / "tasks.jsonl", backend="native")
    [task] = load_tasks(tmp_path / "tasks.held.jsonl")  # Its one test has no input that could be kept back.
    pointers = [x for x in load_tasks("starter") if "cachetools" in x.repo]
    [starter] = repairgym.build(pointers, backend="native")
    assert set(task.fail_to_pass) == set(starter.fail_to_pass)
    assert set(changed_lines(task.patch)) <= set(changed_lines(starter.patch))
    assert repairgym.grade(task, task.patch, cache=False).resolved
    with pytest.raises(InputError, match=r"no source release 7\.0\.99\. Its latest are"):
        repairgym.mine("pypi:cachetools==7.0.2..7.0.99", out=tmp_path / "tasks.jsonl")
