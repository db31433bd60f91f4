import random
from contextlib import closing

import pytest

import repairgym
from repairgym import Limits, Recipe, get_backend
from repairgym.harness.prepare import prepare
from repairgym.images.git_objects import History, Tracked, framed, loose
from repairgym.images.published import is_image_cached
from repairgym.images.snapshot import bytecode_source
from repairgym.images.variants import decoy_groups
from repairgym.languages.registry import PYTHON
from repairgym.patches.changes import EXECUTABLE, REGULAR, Blob

from projects import BUGGY, FIXED, HIDDEN_TESTS, TOY_FILES, VISIBLE_TESTS, commit, diff, git, shell
from stores import paths_in, tar_of_layer

ORIGINAL = FIXED.replace("a + b", "a + b + len('as it once was') * 0")
REVEALING = "\n\ndef test_sum_of_four_and_five():\n    assert add(4, 5) == 9\n"
FILES = TOY_FILES | {
    ".gitattributes": "*.txt text\n",
    "windows.txt": "a\r\n",
    "calc/__init__.py": ORIGINAL,
    "calc/other.py": "OTHER = 1\n",
    **{f"calc/part{number}.py": f"PART = {number}\n" for number in range(6)},
    "tests/test_calc.py": VISIBLE_TESTS + REVEALING,
    "tests/more/test_sum.py": HIDDEN_TESTS,
}
SECRETS = "-e 'as it once was' -e test_sum_of"
SEARCH = f"""
grep -rla {SECRETS} /testbed /opt/toolchain/lib/python*/site-packages | sort
git cat-file --batch-all-objects --batch | grep -ac {SECRETS} || true"""


@pytest.fixture(scope="module")
def plain(toy_task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    update = {"source": str(folder), "base_commit": commit(folder, FILES), "patch": "", "test_patch": ""}
    return toy_task.model_copy(update=update)


def with_bug(plain, buggy=BUGGY, **update):
    seen = {"calc/__init__.py": buggy, "tests/test_calc.py": VISIBLE_TESTS}
    columns = {
        "bug_patch": diff(seen, FILES),
        "patch": diff({"calc/__init__.py": ORIGINAL}, seen),
        "test_patch": diff({"tests/test_calc.py": FILES["tests/test_calc.py"]}, seen),
        "hidden_paths": ("tests/more",),
        "fail_to_pass": (
            "tests/test_calc.py::test_sum_of_four_and_five",
            "tests/more/test_sum.py::test_sum_of_two_and_three",
        ),
    }
    return plain.model_copy(update=columns | update)


def run(task, command, backend="native"):
    with closing(get_backend(backend).start(prepare(task).image, Limits())) as sandbox:
        return shell(sandbox, command)


def test_neither_the_original_nor_a_revealing_test_is_in_the_sandbox(plain, backend):
    task = with_bug(plain)
    assert prepare(task).image.repository_layers[-1].role == "variant"
    history = "git fsck --strict --unreachable; git status -s; git rev-list --all --count; ls tests"
    assert run(task, f"{SEARCH}; {history}", backend) == "0\n1\n__pycache__\ntest_calc.py\n"
    assert repairgym.grade(task, task.patch, backend=backend, cache=False).outcome == "resolved"


def test_the_search_finds_both_in_the_shared_build(plain):
    found = run(plain, SEARCH).splitlines()
    assert (len(found), sum(x.endswith(".pyc") for x in found), found[-1]) == (9, 5, "3")


def test_no_id_of_the_original_history_is_left_to_check_a_guess_against(plain):
    ids = run(plain, "git rev-parse HEAD HEAD: HEAD:calc HEAD:calc/__init__.py").split()
    everything = (
        "find .git; find .git -type f -exec cat {} + | tee /tmp/all; od -An -tx1 -v /tmp/all | tr -d ' \\n'"
    )
    seen = run(with_bug(plain), f"{everything}; git cat-file --batch-all-objects --batch-check")
    assert not [x for x in ids if x[2:] in seen]
    assert run(plain, "git rev-parse HEAD:calc/other.py").strip()[2:] in seen


def test_no_folder_of_objects_shows_that_it_lost_one(plain):
    task = with_bug(plain)
    assert run(task, "find .git/objects -type d -empty") == ""
    folders = run(task, "find /testbed/.git/objects -mindepth 1 -type d").split()
    top = paths_in(prepare(task).image.layers[-1])
    assert {x[1:] for x in folders} == {x for x in top if x.count("/") == 3} != set()


def test_no_module_of_a_small_package_stands_out(plain):
    assert run(with_bug(plain), "ls calc/__pycache__") == ""
    variant = prepare(with_bug(plain)).image.repository_layers[-1]
    assert {f"testbed/{path}" for path in FILES if path.startswith("calc/")} <= paths_in(variant)


@pytest.mark.parametrize(("size", "groups"), [(4 << 10, [32, 38]), (200 << 10, [4] * 16 + [6])])
def test_the_modules_of_a_large_package_stand_out_in_groups(size, groups):
    paths = [f"big/module{number}.py" for number in range(70)]
    decoys = decoy_groups(dict.fromkeys(paths, Tracked.of(Blob(b"#" * size))), PYTHON)
    assert all(path in decoys[path] for path in paths)
    assert sorted(map(len, set(map(tuple, decoys.values())))) == groups


def test_an_agents_diff_starts_from_the_bug(plain, make_env):
    env = make_env(tasks=[with_bug(plain)])
    script = "sed -i 's/a - b/a + b/' calc/__init__.py; git diff --stat | head -1; git commit -qam Fix"
    assert "calc/__init__.py | 2 +-" in env.step({"name": "bash", "arguments": {"command": script}})[0]
    info = env.step({"name": "submit", "arguments": {}})[4]
    assert (info["outcome"], info["patch"].count("diff --git")) == ("resolved", 1)


def test_a_further_bug_takes_kilobytes_and_no_sandbox(plain):
    class NoSandboxes:
        def start(self, *arguments, **options):
            raise AssertionError("A sandbox was started.")

    first = prepare(with_bug(plain)).image
    task = with_bug(plain, f"{BUGGY}# {random.random()}\n")
    assert is_image_cached(task)
    image = prepare(task, NoSandboxes()).image
    [own] = (x for x in set(image.layers) - set(first.layers) if x.role != "cover")
    assert len(tar_of_layer(own)) <= 80 << 10


def test_a_build_that_copies_the_file_is_made_anew_for_the_bug(plain):
    copying = "mkdir build; cp -r calc build; cp -r calc /opt/toolchain/lib/python3.10/site-packages"
    task = with_bug(plain, recipe=Recipe(install=(copying,)))
    assert prepare(task).image.layers[-1].role == "snapshot"
    assert run(task, SEARCH) == "0\n"


def test_holding_is_known_without_the_source(toy_task, toy_image):
    def holds(**update):
        return is_image_cached(toy_task.model_copy(update={"source": "/no/such/folder", **update}))

    assert holds()
    assert holds(bug_patch=toy_task.patch)
    assert not holds(base_commit="f" * 40)
    assert not holds(base_commit="main")
    assert not holds(recipe=Recipe(toolchain=("python=3.1",)))
    assert not holds(image="localhost:1/never/pulled")


@pytest.mark.parametrize("seed", range(3))
def test_git_agrees_with_the_history_that_the_host_writes(seed, tmp_path):
    rng, names = random.Random(seed), ["a", "a.b", "a-b", "a0", "é t", "B"]
    paths = {"/".join(rng.choices(names, k=rng.randint(1, 3))) for _ in range(25)}
    files = {
        path: Blob(rng.randbytes(rng.randrange(9)), rng.choice((REGULAR, EXECUTABLE)))
        for path in sorted(paths)
        if not any(other.startswith(f"{path}/") for other in paths)
    }
    history = History({path: Tracked.of(blob) for path, blob in files.items()}, ("v1.0",))
    objects = [*history.trees.values(), *(framed(b"blob", blob.data) for blob in files.values())]
    git(tmp_path, "init", "-q", "-b", "main")
    for path, data in (dict(map(loose, objects)) | history.head()).items():
        (tmp_path / ".git" / path).parent.mkdir(exist_ok=True)
        (tmp_path / ".git" / path).write_bytes(data)
    assert git(tmp_path, "fsck", "--strict", "--unreachable") == ""
    assert git(tmp_path, "write-tree") == git(tmp_path, "rev-parse", "HEAD:")
    assert git(tmp_path, "describe") == "v1.0"
    git(tmp_path, "checkout-index", "--all")
    assert {path: (tmp_path / path).read_bytes() for path in files} == {p: x.data for p, x in files.items()}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("__pycache__/a.cpython-39.pyc", "a.py"),
        ("p/q/__pycache__/a.b.cpython-310-pytest-7.3.1.pyc", "p/q/a.b.py"),
        ("p/__pycache__/a.cpython-39.opt-1.pyc", "p/a.py"),
        ("p/a.pyc", "p/a.py"),
        ("p/a.py", None),
    ],
)
def test_bytecode_is_traced_to_its_source(path, source):
    assert bytecode_source(path) == source
