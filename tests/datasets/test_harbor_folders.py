"""Reading task folders in Harbor's format."""

import shutil

import pytest

import repairgym
from repairgym import InputError
from repairgym.datasets.harbor import Settings, Unsupported, variables_of
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.prepare import task_key

from harbor_tasks import write_files, write_task


def test_a_folder_gives_one_task_and_a_folder_of_them_all(tmp_path):
    marked = "<!-- a canary GUID -->\n# Canary, again\n\n# Title\nNo canary here.\n"
    settings = '[agent]\ntimeout_sec = 90\n[metadata]\ncategory = "games"\n'
    write_task(tmp_path / "b", settings=settings, instruction_md=marked)
    write_task(tmp_path / "a" / "deep")
    write_task(tmp_path / ".hidden")
    [task] = repairgym.load_tasks(tmp_path / "b")
    assert (task.instance_id, task.problem_statement) == ("b", "# Title\nNo canary here.\n")
    assert (task.harbor.agent_timeout, task.category, task.project) == (90, "games", "b")
    tasks = repairgym.load_tasks(tmp_path)
    assert tasks.ids == ("a/deep", "b")
    write_tasks(tasks, tmp_path / "tasks.jsonl")
    assert repairgym.load_tasks(tmp_path / "tasks.jsonl") == tasks


def test_a_task_is_known_by_its_files_and_not_by_its_place(tmp_path):
    def key(folder):
        return task_key(repairgym.load_tasks(folder)[0])

    first = write_task(tmp_path / "one" / "task")
    second = shutil.copytree(first, tmp_path / "two" / "task")
    (second / "README.md").write_text("Notes.")
    assert key(first) == key(second)
    (second / "tests" / "data").write_text("More.")
    assert key(first) != key(second)


def test_files_from_windows_read_as_clean_ones(tmp_path):
    write_task(tmp_path, instruction_md=b"\xef\xbb\xbf# canary\r\nDo it.\r\n")
    (tmp_path / "task.toml").write_bytes(b"\xef\xbb\xbf[agent]\r\ntimeout_sec = 5\r\n")
    [task] = repairgym.load_tasks(tmp_path)
    assert (task.problem_statement, task.harbor.agent_timeout) == ("Do it.\n", 5)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"environment/docker-compose.yaml": "services: {}"}, "Docker Compose"),
        ({"task.toml": 'artifacts = [{source = "/a", service = "db"}]'}, "Docker Compose"),
        ({"task.toml": '[[steps]]\nname = "one"'}, "several steps"),
        ({"task.toml": '[environment]\nos = "Windows"'}, "Windows"),
        ({"task.toml": "[verifier.environment]\ngpus = 1"}, "a GPU"),
        ({"task.toml": '[[environment.mcp_servers]]\nname = "x"'}, "MCP servers"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, files, name, caplog):
    odd = write_files(write_task(tmp_path / "odd"), files)
    write_task(tmp_path / "plain")
    for source, ids in ((odd, None), (tmp_path, ["odd", "plain"])):
        with pytest.raises(InputError, match=f"odd: It needs {name}"):
            repairgym.load_tasks(source, ids=ids)
    assert repairgym.load_tasks(tmp_path).ids == ("plain",)
    assert f"Leaving out 1 of 2 Harbor tasks:\n  odd: It needs {name}" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": "[agent"}, "task.toml: this is not valid TOML"),
        ({"settings": '[verifier]\ntimeout_sec = "long"'}, "`verifier.timeout_sec` is wrong"),
        ({"settings": "[verifier]\ntimeout_sec = 1e12"}, "`verifier.timeout_sec` is wrong"),
        ({"settings": '[agent]\nnetwork_mode = "some"'}, "`agent.network_mode` is wrong"),
        ({"instruction_md": None}, "instruction.md: No such file"),
        ({"instruction_md": "é".encode("utf-16")}, "instruction.md: this is not UTF-8"),
        ({"tests__test_sh": None}, "no tests/test.sh"),
        ({"environment__Dockerfile": None}, "no environment/Dockerfile"),
    ],
)
def test_a_broken_task_is_named_with_its_fault(tmp_path, changes, message):
    write_task(tmp_path / "broken", **changes)
    write_task(tmp_path / "sound")
    with pytest.raises(InputError, match=message):
        repairgym.load_tasks(tmp_path)
    assert repairgym.load_tasks(tmp_path, ids=["sound"]).ids == ("sound",)


@pytest.mark.parametrize("part", ["instruction.md", "tests", "environment/Dockerfile"])
def test_no_part_of_a_task_may_be_a_symlink(tmp_path, part):
    folder = write_task(tmp_path / "task")
    (folder / part).rename(tmp_path / "private")
    (folder / part).symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="this is a symlink"):
        repairgym.load_tasks(folder)


def test_a_huge_folder_is_refused_before_it_is_read(tmp_path):
    with (write_task(tmp_path) / "environment" / "data").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(InputError, match="over the limit of 2 GB"):
        repairgym.load_tasks(tmp_path)


def test_older_settings_mean_what_they_do_to_harbor(tmp_path):
    write_task(tmp_path, settings='version = "1.0"\n[environment]\nmemory = "2G"\nallow_internet = false')
    environment = Settings.read(tmp_path).environment
    assert (environment.memory, environment.baseline) == (2048, ())


def test_a_variable_of_the_host_is_passed_only_when_named(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    assert variables_of({"A": "${JUDGE_KEY:-none}", "B": "$JUDGE_KEY"}) == {"A": "none", "B": "$JUDGE_KEY"}
    with pytest.raises(Unsupported, match=r"JUDGE_KEY.*REPAIRGYM_PASS_ENV"):
        variables_of({"A": "${JUDGE_KEY}"})
    monkeypatch.setenv("REPAIRGYM_PASS_ENV", "OTHER, JUDGE_KEY")
    assert variables_of({"A": "${JUDGE_KEY}", "B": "${OTHER:-x}"}) == {"A": "secret", "B": "x"}
