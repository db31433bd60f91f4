"""Images laid out like each published set's, with their leaks, played through rows in each set's format."""

import json
import os
import secrets
import shlex
import stat
from contextlib import closing

import pytest
from publishing import PATH, entry, layer_from, layer_of

import repairgym
from repairgym.datasets import formats
from repairgym.harness.prepare import prepare
from repairgym.images.built import BuiltImage
from repairgym.images.published import import_image
from repairgym.images.snapshot import as_entries, bytecode_source
from repairgym.images.steps import image_of
from repairgym.patches.changes import Blob
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.native import find_bubblewrap
from repairgym.sandbox.protocol import Limits
from repairgym.store.home import Store

from projects import DATE, HIDDEN_TESTS, SUBMIT, TOY_FILES, call, cli, diff, shell

SOURCE = "calc/__init__.py"
BUGGY = "def add(a, b):\n    return a - b\n\n\nclass Counter:\n    def bump(self):\n        return 1\n"
FIXED = BUGGY.replace("    return a - b", '    """The unspoilt answer."""\n    return a + b')
FILES = TOY_FILES | {SOURCE: BUGGY, ".gitignore": "*.log\n*.out\n"}
FIX, TEST_PATCH = diff({SOURCE: FIXED}, FILES), diff({"tests/test_sum.py": HIDDEN_TESTS})
FAILING, PASSING = "tests/test_sum.py::test_sum_of_two_and_three", "tests/test_calc.py::test_zero"
CONDA = "/opt/miniconda3/envs/testbed"
UPSTREAM = f"""
export GIT_AUTHOR_DATE={DATE} GIT_COMMITTER_DATE={DATE}
git config --global user.name test; git config --global user.email test@localhost
cd /srv/upstream; git init -q -b main; git add .; git commit -qm Base; git rev-parse HEAD; git tag v1.0
cp -r /srv/later/. .; git add .; git commit -qm Fix; git rev-parse HEAD; git tag v1.1
unset GIT_AUTHOR_DATE GIT_COMMITTER_DATE
rmdir /testbed; git clone -q --no-local /srv/upstream "$folder"; cd "$folder"; rm -r /srv/later"""
MINICONDA = f"""
python -m venv --without-pip --system-site-packages {CONDA}
mkdir -p /opt/miniconda3/bin
echo 'conda() {{ export PATH=/opt/miniconda3/envs/$2/bin:$PATH CONDA_DEFAULT_ENV=$2; }}' > /opt/miniconda3/bin/activate
printf '%s\\n' '[ -z "$PS1" ] && return' 'source /opt/miniconda3/bin/activate && conda activate testbed' > /root/.bashrc
site=$(echo {CONDA}/lib/*/site-packages)"""
COMPILE = "python -m compileall -q calc tests"
SEARCH = """
grep -rlsF --exclude-dir={proc,sys,dev,$skipped} -e unspoilt -e two_and_three /
find / \\( -path /proc -o -name "$skipped" \\) -prune -o \\( -name '*.pack' -o -name 'calc*.whl' -o -name '*.bundle' \\) -printf '%h\\n'
git cat-file --batch-all-objects --batch | grep -a -e unspoilt -e two_and_three
git rev-list --all --reflog --count; git status --short; git diff-files --name-only"""


@pytest.fixture(scope="module")
def publish(registry, toy_image):
    """Runs a script in a clone whose last commit is the fix, and pushes the result onto shared layers."""
    store, lower = Store.current(), toy_image.layers[:-1]
    shared = repairgym.layer_files(image_of(layer for layer in lower if layer.role != "guest"))
    run = secrets.token_hex(4)  # The store may remember an earlier registry on this port.

    def publish(name, script, folder="/testbed", env=(PATH,)):
        with closing(get_backend("native").start(image_of(lower), Limits())) as sandbox:
            files = {f"/srv/upstream/{path}": text for path, text in FILES.items()}
            files |= {f"/srv/later/{SOURCE}": FIXED, "/srv/later/tests/test_sum.py": HIDDEN_TESTS}
            sandbox.apply(as_entries((path, Blob(text.encode())) for path, text in files.items()))
            base, fix = shell(sandbox, f"set -e; folder={folder}{UPSTREAM}\n{script}").split()[:2]
            return registry.push(f"{run}/{name}", [*shared, layer_from(sandbox)], env), base, fix

    yield publish
    for key in store.keys("images"):
        if (built := store.get("images", key, BuiltImage)) and built.source.startswith(
            f"{registry.address}/"
        ):
            get_backend("docker").unload(built.image.tag)


def classic_row(base):
    texts = {"instance_id": "example__calc-1", "repo": "example/calc", "problem_statement": "It subtracts."}
    tests = {"FAIL_TO_PASS": [FAILING], "PASS_TO_PASS": [PASSING], "test_patch": TEST_PATCH}
    return texts | tests | {"base_commit": base, "patch": FIX}


def swe_bench(publish):
    """Later commits are still in the clone, and the set-up's edit is committed on top."""
    script = f"""{MINICONDA}
echo /testbed > $site/calc.pth; echo 'x = 1' > $site/../tool.py; python -m compileall -q $site/../tool.py
git bundle create -q /root/all.bundle --all; git reset -q --hard HEAD^
echo set-up >> README.md; git commit -qam SWE-bench; echo product > build.log; {COMPILE}"""
    image, base, _ = publish("swebench/sweb.eval.x86_64.example_1776_calc-1", script)
    lines = [
        "#!/bin/bash\nset -uxo pipefail\nsource /opt/miniconda3/bin/activate\nconda activate testbed\ncd /testbed",
        f"git checkout {base} tests/test_calc.py\ngit apply -v - <<'EOF_1'\n{TEST_PATCH}\nEOF_1",
        ": '>>>>> Start Test Output'\npython -m pytest -rA tests\n: '>>>>> End Test Output'\n",
    ]
    script = {"eval_script": "\n".join(lines), "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    return classic_row(base) | script | {"image": image}


def swe_smith(publish):
    """The image has the right code, and copies of it: compiled, built, packed and installed."""
    script = f"""{MINICONDA}
{COMPILE}; mkdir -p build/lib dist; cp -r calc tests build/lib; cp -r calc $site; cp {SOURCE} {SOURCE}.orig
python -m zipfile -c dist/calc-1.0-py3-none-any.whl calc; git clone -q --bare . /opt/mirror.git
python -m compileall -qf $site/calc; PYTHONPYCACHEPREFIX=/var/bytecode python -m compileall -qf /testbed/calc"""
    image, _, _ = publish("swesmith.x86_64.example_1776_calc.0123abcd", script)
    row = classic_row("") | {"instance_id": "example__calc.0123abcd.func_basic__1", "image_name": image}
    del row["test_patch"]
    return row | {"patch": diff({SOURCE: BUGGY}, {SOURCE: FIXED})}


def r2e_gym(publish):
    """HEAD is the fix, and there is an edit that no commit holds."""
    script = f"""
python -m venv --without-pip --system-site-packages .venv; echo /testbed > $(echo .venv/lib/*/site-packages)/calc.pth
mkdir /r2e_tests; cp tests/test_sum.py /r2e_tests/test_1.py; cp {SOURCE} parsed_commit.json; {COMPILE}
echo '.venv/bin/python -m pytest -rA r2e_tests' > run_tests.sh; echo set-up >> README.md"""
    image, _, fix = publish("namanjain12/calc_final:1", script)
    change = {"header": {"file": {"path": SOURCE}}, "old_file_content": BUGGY, "new_file_content": FIXED}
    return {
        "repo_name": "calc",
        "docker_image": image,
        "commit_hash": fix,
        "problem_statement": "[ISSUE]\nIt subtracts.\n[/ISSUE]",
        "parsed_commit_content": json.dumps({"file_diffs": [change]}),
        "execution_result_content": json.dumps(
            {"test_file_names": ["test_1.py"], "test_file_codes": [HIDDEN_TESTS]}
        ),
        "expected_output_json": json.dumps({"test_sum_of_two_and_three": "PASSED"}),
    }


def swe_rebench(publish):
    """The repository is in a folder of its own name, has one inside it, and only ENV leads to `python3`."""
    script = """
git reset -q --hard HEAD^; git clone -q /srv/upstream /root/second; git init -q vendor; echo 1 > vendor/kept
mkdir -p /opt/tools; ln -s "$(type -p python)" /opt/tools/python3; ln -s ../opt/tools tools"""
    env = (f"{PATH}:/opt/tools", "PYTHONPATH=/calc")
    image, base, _ = publish("swerebenchv2/example-calc:1-abc", script, "/calc", env)
    config = {"test_cmd": ["python3 -m pytest -rA tests"], "log_parser": "parse_log_pytest"}
    return classic_row(base) | {"image_name": image, "language": "python", "install_config": config}


def multi_swe_bench(publish):
    """No Python project: its tests print what Go's do, and only a script runs them."""
    tests = "for name in $(grep -ho 'test_[a-z_]*' tests/*.py); do s=PASS; [ $name != test_sum_of_two_and_three ] || grep -q 'a + b' calc/*.py || s=FAIL; echo \"--- $s: $name (0.00s)\"; done"
    script = f"""
git checkout -q HEAD^; git rm -q pyproject.toml; printf %s {shlex.quote(FIX)} > /home/fix.patch
printf %s {shlex.quote(TEST_PATCH)} > /home/test.patch
printf '%s\\n' 'cd /home/calc' 'git apply /home/test.patch' {shlex.quote(tests)} > /home/test-run.sh
sed 's,test.patch,& /home/fix.patch,' /home/test-run.sh > /home/fix-run.sh"""
    image, base, _ = publish("mswebench/example_m_calc:pr-1", script, "/home/calc")
    pull_request = {"org": "example", "repo": "calc", "number": 1, "base": {"sha": base}}
    tests = {"f2p_tests": {"test_sum_of_two_and_three": {}}, "p2p_tests": {"test_zero": {}}}
    issues = {"resolved_issues": [{"title": "It subtracts.", "body": ""}], "image": image}
    return pull_request | tests | issues | {"fix_patch": FIX, "test_patch": TEST_PATCH}


SETS = {
    swe_bench: (
        "type -p python; tail -1 README.md; cat build.log; git tag",
        f"{CONDA}/bin/python\nset-up\nproduct\nv1.0\n",
    ),
    swe_smith: (
        "cd /; python -c 'import calc; print(calc.add(2, 3))'; ls /testbed/tests/*.py",
        "-1\n/testbed/tests/test_calc.py\n",
    ),
    r2e_gym: (
        "type -p python; tail -1 README.md; git ls-files .venv '*.sh'",
        "/testbed/.venv/bin/python\nset-up\n",
    ),
    swe_rebench: (
        "realpath /calc tools; git ls-files vendor; echo $PYTHONPATH",
        "/testbed\n/opt/tools\nvendor/kept\n/calc\n",
    ),
    multi_swe_bench: ("ls /home; realpath /home/calc", "calc\n/testbed\n"),
}


@pytest.fixture(scope="module")
def task_of(publish, tmp_path_factory):
    tasks = {}

    def task_of(layout):
        if layout not in tasks:
            row, file = layout(publish), tmp_path_factory.mktemp("rows") / "tasks.jsonl"
            file.write_text(json.dumps(row))
            [task] = repairgym.load_tasks(file)
            # Multi-SWE-bench's rows only imply a name, on Docker Hub.
            tasks[layout] = task.model_copy(update={"image": row.get("image", task.image)})
            assert tasks[layout].image.startswith("127.0.0.1:")
        return tasks[layout]

    return task_of


@pytest.mark.parametrize("layout", SETS, ids=lambda layout: layout.__name__)
def test_a_sets_image_is_played_and_graded_with_no_answer_in_it(layout, backend, task_of, make_env):
    task = task_of(layout)
    env = make_env(backend, tasks=[task], command_timeout=300)
    command, expected = SETS[layout]
    assert env.step(call("bash", command=command))[0] == expected
    # Docker has the same layers, and reads them slowly.
    search = f"skipped={'lib' if backend == 'docker' else 'nothing'}{SEARCH}"
    assert env.step(call("bash", command=search))[0] == "/testbed/.git/objects/pack\n1\n"
    if layout is not multi_swe_bench:
        assert env.step(call("run_tests"))[0] == "2 passed."
    env.step(call("bash", command="echo '# Not the fix.' >> calc/__init__.py"))
    _, reward, _, _, info = env.step(SUBMIT)
    assert (info["outcome"], round(reward)) == ("unresolved", 0)
    env.reset()
    env.step(call("bash", command=f"printf %s {shlex.quote(task.patch)} | git apply"))
    _, reward, _, _, info = env.step(SUBMIT)
    assert (info["outcome"], reward) == ("resolved", 1.0)
    assert repairgym.grade(task, "", backend=backend).reward == 0


@pytest.mark.thorough
def test_multi_swe_benchs_rules_give_its_script_the_patch_in_place_of_the_reference(task_of):
    task, wrong = task_of(multi_swe_bench), diff({SOURCE: BUGGY.replace("a - b", "a * b")}, FILES)
    outcomes = [repairgym.grade(task, x, rules="multi-swe-bench").outcome for x in (task.patch, wrong)]
    assert outcomes == ["resolved", "unresolved"]


def test_tasks_on_one_image_differ_only_in_a_top_layer_that_points_at_no_bug(task_of):
    task = task_of(swe_smith)
    first = import_image(task, "native")
    other = import_image(
        task.model_copy(update={"bug_patch": task.bug_patch.replace("a - b", "a * b")}), "native"
    )
    assert other.image.layers[:-1] == first.image.layers[:-1]
    assert other.image.layers[-1] != first.image.layers[-1]
    # Another key, another backend, and yet the same files.
    assert import_image(task.model_copy(update={"leak_paths": ("absent",)}), "docker").image == first.image
    with closing(get_backend("native").start(first.image, Limits())) as sandbox:
        times = "git ls-files | xargs stat -c %Y; git ls-files --debug | grep -e time: -e ino: | grep -o '[1-9][0-9]*'"
        assert shell(sandbox, f"({times}) | sort -u") == "946684800\n"
        same_length = "sed -i 's/a - b/a + b/' calc/__init__.py; touch -d @946684800 calc/__init__.py"
        assert shell(sandbox, f"{same_length}; cd /; python -c 'import calc; print(calc.add(2, 3))'") == "5\n"
    assert {first.withheld.digest, *(x.digest for x in first.image.layers)} == {
        x.digest for x in first.stored_layers
    }


def test_the_environments_own_bytecode_still_matches_its_source(task_of):
    with closing(get_backend("native").start(prepare(task_of(swe_bench)).image, Limits())) as sandbox:
        recorded = "od -An -tu4 -j8 -N4 __pycache__/tool.*.pyc"
        first, second = shell(sandbox, f"cd {CONDA}/lib/python*; stat -c %Y tool.py; {recorded}").split()
        assert first == second


def test_a_build_is_out_of_date_only_where_a_source_has_changed(publish):
    script = """
git reset -q --hard HEAD^; for name in a.c b.c c.h; do echo "int ${name%.*};" > $name; done
git add .; git commit -qm C; sleep 1; for name in a.o b.o all.out; do echo built > $name; done"""
    image, base, _ = publish("compiled", script + "; git rm -q pyproject.toml")
    task = repairgym.Task(instance_id="c", problem_statement="?", image=image, base_commit=base)
    bug = diff({"a.c": "long a;\n"}, {"a.c": "int a;\n"})
    for bug_patch, expected in (("", "a.o b.o"), (bug, "./a.c ./b.c b.o")):
        built = import_image(task.model_copy(update={"bug_patch": bug_patch}), "native")
        with closing(get_backend("native").start(built.image, Limits())) as sandbox:
            assert shell(sandbox, "echo $(find . -type f -newer all.out | sort) *.o").strip() == expected


def test_a_repository_without_history_gets_one_and_loses_its_other_clones(publish, make_env):
    script = "git reset -q --hard HEAD^; rm -r .git pyproject.toml"
    env = make_env(tasks=[repairgym.Task(**classic_row("0" * 40), image=publish("no-history", script)[0])])
    assert env.step(call("bash", command=f"skipped=lib{SEARCH}"))[0] == "/testbed/.git/objects/pack\n1\n"


def test_pytest_is_added_if_an_index_answers_and_nothing_is_upgraded(
    publish, make_env, monkeypatch, tmp_path
):
    script = f"""{MINICONDA.replace("--system-site-packages", "")}
git reset -q --hard HEAD^; cp -r /opt/toolchain/lib/*/site-packages/pluggy* $site"""
    task = repairgym.Task(**classic_row(""), image=publish("no-pytest", script)[0])
    env = make_env(tasks=[task])
    assert env.step(call("run_tests"))[0] == "2 passed."
    assert (
        env.step(call("bash", command=f"cd {CONDA}/lib/*/site-packages; echo pluggy-*"))[0]
        == "pluggy-1.0.0.dist-info\n"
    )
    monkeypatch.setenv("UV_DEFAULT_INDEX", "file:///no-index")
    offline = task.model_copy(update={"image": publish("no-index", f"{script}; touch /other")[0]})
    with closing(get_backend("native").start(import_image(offline, "native").image, Limits())) as sandbox:
        assert "No module named 'pytest'" in sandbox.run("python -c 'import pytest'", timeout=60).output


def test_what_cannot_be_imported_is_explained(registry, task_of):
    task = task_of(swe_smith)
    bare = registry.push("bare", [layer_of(entry("testbed/file"))])
    for change, error, cause in (
        ({"image": bare}, repairgym.BuildError, "lacks glibc and bash and git"),
        ({"workdir": "/absent"}, repairgym.BuildError, "no repository in /absent"),
        ({"bug_patch": FIX}, repairgym.InputError, "`bug_patch` does not apply"),
        ({"hidden_paths": (".",)}, repairgym.InputError, "the whole repository"),
    ):
        with pytest.raises(error, match=cause):
            import_image(task.model_copy(update=change), "native")


def test_pulled_with_no_docker_then_graded_read_only_and_offline(task_of, tmp_path):
    task = task_of(r2e_gym).model_copy(update={"leak_paths": ("parsed_commit.json",)})
    (tmp_path / "tasks.json").write_text(task.model_dump_json())
    env = {"DOCKER_HOST": f"unix://{tmp_path}/no-engine.sock"}
    assert (
        cli("images", "pull", tmp_path / "tasks.json", env=env).stdout.split()[-1] == prepare(task).image.tag
    )
    home = os.environ["REPAIRGYM_HOME"]
    offline = [find_bubblewrap(), "--dev-bind", "/", "/", "--unshare-net", "--ro-bind", home, home]
    arguments = ("rollout", tmp_path / "tasks.json", "--policy", "reference", "--out", tmp_path / "run")
    played = cli(*arguments, env=env | {"REPAIRGYM_SCRATCH": str(tmp_path / "scratch")}, prefix=offline)
    assert "resolved, reward 1.000" in played.stderr


def test_an_implied_image_is_used_and_one_that_is_not_published_is_built(
    publish, toy_task, monkeypatch, caplog
):
    script = f"{MINICONDA}\necho /testbed > $site/calc.pth; git reset -q --hard HEAD^"
    image, base, _ = publish("sweb.eval.x86_64.example_s_calc-1:latest", script)
    monkeypatch.setattr(formats, "SWE_GYM_IMAGES", image.rpartition("/")[0])
    [task] = repairgym.load_tasks([classic_row(base) | {"version": "1.0", "created_at": "2024"}])
    assert task.image == image
    assert repairgym.grade(task, FIX).resolved
    assert "building from source" not in caplog.text
    missing = toy_task.model_copy(update={"image": image.replace("calc-1", "calc-2"), "implied_image": True})
    assert import_image(missing, "native").image == prepare(toy_task).image
    assert "building from source, since its image cannot be had" in caplog.text


def test_bugs_on_an_image_without_copies_share_its_snapshot(publish, backend, make_env):
    image, _, _ = publish(f"editable-{backend}", f"{MINICONDA}\necho /testbed > $site/calc.pth; {COMPILE}")
    row = classic_row("") | {"instance_id": "example__calc.0123abcd.func_basic__1", "image_name": image}
    row |= {"patch": diff({SOURCE: BUGGY}, {SOURCE: FIXED}), "test_patch": ""}
    [task] = repairgym.load_tasks([row])
    env = make_env(backend, tasks=[task], command_timeout=300)
    search = f"skipped={'lib' if backend == 'docker' else 'nothing'}{SEARCH}; git fsck --unreachable"
    assert env.step(call("bash", command=search))[0] == "1\n"
    assert env.step(call("run_tests"))[0] == "2 passed."
    env.step(call("bash", command=f"printf %s {shlex.quote(task.patch)} | git apply"))
    assert env.step(SUBMIT)[1] == 1.0
    other = task.model_copy(update={"bug_patch": task.bug_patch.replace("a - b", "a * b")})
    own = set(import_image(other, backend).image.layers) - set(prepare(task).image.layers)
    assert {layer.role for layer in own} - {"cover"} == {"variant"}


def test_no_module_of_a_large_imported_package_stands_out(publish):
    modules = "for n in $(seq 12); do seq 9000 > /testbed/calc/part$n.py; done; git -C /testbed add calc"
    commit = "git -C /testbed -c user.name=a -c user.email=a@localhost commit -qm Parts"
    script = f"{MINICONDA}\necho /testbed > $site/calc.pth; {modules}; {commit}; {COMPILE}"
    image, _, _ = publish("large-package", script)
    row = classic_row("") | {"instance_id": "example__calc.0123abcd.func_basic__1", "image_name": image}
    [task] = repairgym.load_tasks([row | {"patch": diff({SOURCE: BUGGY}, {SOURCE: FIXED}), "test_patch": ""}])
    [variant] = (x for x in import_image(task, "native").image.layers if x.role == "variant")
    files = {x.path: x.read() for x in Store.current().members(variant) if stat.S_ISREG(x.mode)}
    sources = {path for path in files if path.endswith(".py")}
    bytecode = {bytecode_source(path): data for path, data in files.items() if path.endswith(".pyc")}
    assert len(sources) == 13
    assert bytecode.keys() == sources
    # The header of checked bytecode holds a hash of its source, so the bug's is not the original's.
    [original] = (
        x.read()
        for x in Store.current().members(prepare(task).image.repository_layers[0])
        if bytecode_source(x.path) == f"testbed/{SOURCE}"
    )
    assert bytecode[f"testbed/{SOURCE}"][:8] == original[:8]
    assert bytecode[f"testbed/{SOURCE}"][8:16] != original[8:16]
