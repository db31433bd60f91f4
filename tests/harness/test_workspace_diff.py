import random
import shlex

import pytest

from repairgym.harness.grading.workspace_diff import workspace_changes
from repairgym.harness.prepare import prepare
from repairgym.images.snapshot import as_entries
from repairgym.patches.apply import apply_patch
from repairgym.patches.diff import write_diff

from projects import FIX, SUBMIT, TOY_FILES, call, commit, shell

FINGERPRINT = """find . \\( -name .git -o -name __pycache__ \\) -prune -o \\( -type l -printf '%p -> %l\\n' \\
    -o -type f -perm -u+x -printf 'x ' -false -o -type f -exec md5sum {} \\; \\) | sort"""


def changed(sandbox, task):
    return {
        change.path: change.new and change.new.data
        for change in workspace_changes(sandbox, prepare(task)).changes
    }


@pytest.mark.parametrize(
    "command", ["git add -A", "git add -A; git commit -qm x", "rm -rf .git", "echo '*' >> .git/info/exclude"]
)
def test_the_agents_use_of_git_hides_nothing(native_sandbox, toy_task, command):
    shell(native_sandbox, f"echo new > new.py; echo more >> README.md; rm docs/index.txt; {command}")
    assert changed(native_sandbox, toy_task) == {
        "new.py": b"new\n",
        "README.md": b"# calc\nmore\n",
        "docs/index.txt": None,
    }


def test_caches_build_products_and_untouched_bytes_are_left_out(sandbox, toy_task):
    shell(
        sandbox,
        """env -u PYTHONDONTWRITEBYTECODE python -m pytest -q; mkdir -p build/lib x.egg-info docs/.git
        touch build/lib/a.py x.egg-info/PKG-INFO docs/run.log docs/.git/HEAD README.md; mkfifo pipe; mkdir empty""",
    )
    assert changed(sandbox, toy_task) == {}


def test_new_source_counts_where_the_project_tracks_its_like_against_its_own_rules(
    make_env, toy_task, tmp_path
):
    rules = "build/\n_version.py\nparsetab.py\n"
    tracked = dict.fromkeys(("calc/build/__init__.py", "calc/build/run", "calc/_version.py"), "")
    base_commit = commit(tmp_path, TOY_FILES | tracked | {".gitignore": rules})
    env = make_env(tasks=[toy_task.model_copy(update={"source": str(tmp_path), "base_commit": base_commit})])
    work = """mkdir -p build/lib calc/build/more; cd calc; echo 'from .build.more.sums import add' >> __init__.py
    echo 'from ..plus import add' > build/more/sums.py; echo 'from operator import add' > build/plus.py
    touch parsetab.py build/program build/notes.txt ../build/lib/copy.py; python -m compileall -q ."""
    env.step(call("bash", command=work))
    info = env.step(SUBMIT)[4]
    assert info["outcome"] == "resolved"
    assert [x.split(" b/")[1] for x in info["patch"].splitlines() if x.startswith("diff --git")] == [
        *("calc/__init__.py", "calc/build/more/sums.py", "calc/build/plus.py")
    ]


def test_files_that_the_agent_closed_are_still_read(sandbox, toy_task):
    shell(sandbox, "echo new > docs/guide/start.txt; chmod 0 docs/guide/start.txt docs/guide docs")
    assert changed(sandbox, toy_task) == {"docs/guide/start.txt": b"new\n"}


@pytest.mark.parametrize("command", ["rm -rf /testbed", "cd /; rm -rf testbed; ln -s /opt testbed"])
def test_removing_the_repository_deletes_every_file(sandbox, toy_task, command):
    shell(sandbox, command)
    assert changed(sandbox, toy_task) == dict.fromkeys(prepare(toy_task).baseline)


def test_a_tracked_file_too_large_for_a_patch_is_a_verdict(make_env):
    env = make_env()
    env.step(FIX)
    env.step(call("bash", command="truncate -s 100M README.md"))
    _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["outcome"]) == (0.0, "patch_failed")


@pytest.mark.parametrize(
    ("backend", "seed"), [("docker" if seed % 10 == 9 else "native", seed) for seed in range(20)]
)
def test_random_changes_reach_a_fresh_sandbox_byte_for_byte(start_sandbox, toy_task, backend, seed):
    rng = random.Random(seed)
    paths = ["README.md", "docs", "docs/guide", "docs/index.txt", "docs/guide/start.txt", "a b", "é", 'é/"q"']
    contents = ["", "one\\r\\ntwo\\r\\n", "no end", "caf\\351\\n", "\\0\\1", "# calc\\n"]
    pieces = [
        "\\n",
        "\\r",
        "\\f",
        "\\\\",
        " ",
        "+",
        "@@ ",
        "\\055\\055\\055 a/x",
        "é",
        "\\377",
        "\\342\\200\\250",
    ]
    contents += ["".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(6)]
    forms = [
        "rm -rf {a}", "rm -rf {a}; mkdir -p {a}", "rm -rf {a}; printf {text} > {a}", "printf {text} >> {a}",
        "mv -T {a} {b}", "chmod +x {a}", "rm -rf {a}; ln -s /nowhere/{b} {a}", "cp -a {a} {b}",
    ]  # fmt: skip
    first, second, prepared = start_sandbox(backend), start_sandbox("native"), prepare(toy_task)
    for _ in range(12):
        a, b, text = map(shlex.quote, (*rng.sample(paths, 2), rng.choice(contents)))
        first.run(rng.choice(forms).format(a=a, b=b, text=text), timeout=10)
    patch = write_diff(workspace_changes(first, prepared).changes)
    applied = apply_patch(patch.encode().decode(), prepared.baseline)  # It must survive being saved as text.
    assert (bool(applied.changes), applied.mended) == (True, ())
    second.apply(as_entries((x.path, x.new) for x in applied.changes))
    assert shell(second, FINGERPRINT) == shell(first, FINGERPRINT)
