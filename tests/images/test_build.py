import http.server
import os
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest
from publishing import PATH

import repairgym
from repairgym import BuildError, InputError, Limits, Recipe, get_backend
from repairgym.harness.prepare import prepare
from repairgym.images import base, network, pypi
from repairgym.images.build import build_image
from repairgym.images.git import read_commit
from repairgym.images.lockfile import Lock
from repairgym.images.steps import image_of
from repairgym.sandbox.docker import leftover_steps
from repairgym.store.home import Store

import projects
from projects import BUGGY, HIDDEN_TESTS, TOY_FILES, commit, diff, git, shell
from stores import tar_of_layer

INSTALL = "uv pip install --no-deps --editable ."


def with_recipe(task, **recipe):
    return task.model_copy(update={"recipe": Recipe(**recipe)})


def test_the_recipe_is_inferred_and_locked_by_the_commits_quarter(toy_task):
    recipe = build_image(toy_task, "native").recipe
    assert recipe.toolchain[0].startswith("python=3.10.")
    assert "pytest==7.2.2" in recipe.dependencies
    assert all("==" in line and "calc" not in line for line in recipe.dependencies)


def test_docker_run_can_use_the_image(toy_task):
    [built] = repairgym.build(toy_task, backend="docker")
    command = ["docker", "run", "--rm", "--network=none", built.image, "python", "-m", "pytest", "-q"]
    assert "2 passed" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_build_in_docker_runs_natively_and_keeps_set_up_edits_but_no_settings(
    toy_task, own_store, monkeypatch
):
    monkeypatch.setenv("UV_INSECURE_HOST", "a-setting-of-the-user.invalid")
    bundle = own_store.parent / "ca.pem"
    bundle.write_bytes(Path(network.ca_bundle()).read_bytes() + b"\n# a-setting-of-the-user\n")
    monkeypatch.setattr(network, "ca_bundle", lambda: str(bundle))
    install = (
        INSTALL,
        "echo edited >> README.md; rm -r docs/guide /usr/bin/yes",
        'test -n "$UV_INSECURE_HOST"',
    )
    task = with_recipe(toy_task, dependencies=("pytest", "six"), install=install)
    before = set(leftover_steps(get_backend("docker").client))
    prepared = prepare(task, "docker")
    assert set(leftover_steps(get_backend("docker").client)) <= before
    with closing(get_backend("native").start(prepared.image, Limits())) as sandbox:
        seen = shell(
            sandbox, "cat README.md; ls docs; git status -s; type yes uv 2>/dev/null; python -c 'import six'"
        )
    assert seen == "# calc\nedited\nindex.txt\n"
    for layer in prepared.image.layers[-2:]:
        data = tar_of_layer(layer)
        assert b"a-setting-of-the-user" not in data
    assert repairgym.grade(task, task.patch, backend="native").reward == 1.0


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            {"install": ("echo the cause; exit 3",)},
            r"(?s)calc-1: Running .* exit status 3:\nthe cause\nSet `install`",
        ),
        (
            {"dependencies": ("pytest==0.0.0.1",)},
            r"(?s)calc-1: Locking dependencies failed.*pytest.*Set `dependencies`",
        ),
    ],
)
def test_a_failing_step_names_its_cause_and_leaves_nothing(toy_task, own_store, recipe, message):
    before = sorted(own_store.glob("images/*")), sorted(own_store.glob("layers/*"))
    with pytest.raises(BuildError, match=message):
        prepare(with_recipe(toy_task, **recipe))
    assert (sorted(own_store.glob("images/*")), sorted(own_store.glob("layers/*"))) == before


def test_setup_py_runs_only_in_a_sandbox(toy_task, own_store, tmp_path):
    witness = tmp_path / "witness"
    setup = f"import os, setuptools\nos.system('touch {witness}')\nsetuptools.setup(name='calc', packages=['calc'])\n"
    files = {path: text for path, text in TOY_FILES.items() if path != "pyproject.toml"} | {"setup.py": setup}
    update = {"base_commit": commit(tmp_path / "repo", files), "source": f"file://{tmp_path}/repo"}
    task = toy_task.model_copy(update=update)
    assert repairgym.grade(task, task.patch).reward == 1.0
    assert not witness.exists()


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        ({"base_commit": "f" * 40}, BuildError, "has no commit f+\\. Correct `base_commit`"),
        ({"base_commit": "e" * 40, "source": "/no/such/folder"}, BuildError, "is not a git repository"),
        ({"base_commit": "--all"}, BuildError, "is no repository and commit"),
        ({"source": "pypi:sqlparse"}, InputError, "Write it as pypi:NAME==VERSION"),
        ({"source": "pypi:sqlparse==0.0.99"}, BuildError, "has no source release 0.0.99"),
        ({"source": f"pypi:sqlparse==0.4.4#sha256={'0' * 64}"}, BuildError, "has SHA-256 d446183e"),
        ({"patch": "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n"}, InputError, "`patch` does not apply"),
    ],
)
def test_a_bad_source_names_its_cause(toy_task, update, error, message):
    with pytest.raises(error, match=f"calc-1: .*{message}"):
        prepare(toy_task.model_copy(update=update))


def test_a_commit_is_read_exactly_whatever_its_attributes(tmp_path):
    files = {
        ".gitattributes": "tests export-ignore\n*.txt export-subst\n",
        "tests/é t.txt": "$Format:%H$\r\n",
    }
    files["setup.py"] = "setup(use_scm_version=True)"
    (tmp_path / "link").symlink_to("tests")
    commit(tmp_path, files)
    git(tmp_path, "tag", "v2.5.1")
    snapshot = read_commit(f"file://{tmp_path}", "main")
    assert {path: blob.data.decode() for path, blob in snapshot.files.items()} == files | {"link": "tests"}
    assert (snapshot.version, str(snapshot.date)) == ("2.5.1", "2023-04-18")
    # A git folder on its own, with no settings to say that it is bare.
    (tmp_path / ".git/config").unlink()
    assert read_commit(str((tmp_path / ".git").rename(tmp_path / "alone")), "main") == snapshot


@pytest.fixture
def server():
    """Answers each path in `pages` on loopback, and 404 otherwise."""
    pages = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in pages else 404)
            self.end_headers()
            self.wfile.write(pages.get(self.path, b""))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{running.server_port}", pages
        running.shutdown()


def test_pips_index_is_used_and_its_password_is_not_shown(server, monkeypatch):
    address, pages = server
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://user:hunter2@{address}/simple/")
    pages |= {
        "/simple/my-calc/": b'<a href="../../my_calc-1.0.tar.gz">x</a>',
        "/my_calc-1.0.tar.gz": b"archive",
    }
    assert pypi.download("pypi:My.Calc==1.0").archive == b"archive"
    with pytest.raises(BuildError, match="HTTP 404") as caught:
        pypi.download("pypi:other==1.0")
    assert "hunter2" not in str(caught.value)


@pytest.mark.thorough
def test_a_configured_base_image_is_used(toy_task, own_store, monkeypatch):
    [built] = repairgym.build(toy_task, backend="docker")
    monkeypatch.setenv("REPAIRGYM_BASE_IMAGE", built.image)
    system = Store.current().add_layer("system", base.system_members())
    image = image_of([system, prepare(toy_task).image.layers[1]])
    with closing(get_backend("native").start(image, Limits())) as sandbox:
        assert shell(sandbox, "cat /testbed/README.md") == "# calc\n"


def test_debian_is_bootstrapped_where_the_registry_does_not_have_the_base(server, monkeypatch, caplog):
    monkeypatch.setenv("REPAIRGYM_BASE_IMAGE", f"{server[0]}/base:1")
    assert {"bin/bash", "usr/bin/git"} <= {member.path for member in base.system_members()}
    assert "Bootstrapping Debian instead" in caplog.text


def test_a_row_keeps_the_name_of_its_published_image(toy_task, toy_image, registry, own_store):
    layers = [
        file
        for x, file in zip(toy_image.layers, repairgym.layer_files(toy_image), strict=True)
        if x.role != "guest"
    ]
    name = registry.push("kept/calc", layers, (PATH,))
    reported = []
    [built] = repairgym.build(
        toy_task.model_copy(update={"image": name, "base_commit": ""}),
        backend="native",
        on_result=lambda result: reported.append(result.image),
    )
    assert (built.image, reported) == (name, [prepare(built).image.tag])


def commit_on(folder, day, requirements, monkeypatch):
    monkeypatch.setattr(projects, "DATE", f"{day}T12:00:00Z")
    return commit(folder, TOY_FILES | {"requirements-test.txt": requirements, "README.md": day})


@pytest.mark.parametrize(
    ("requirements", "recipe"), [("pytest>=7.3\n", None), ("", Recipe(date="2023-04-18"))]
)
def test_a_lock_is_of_the_day_itself_where_that_is_needed_or_given(
    toy_task, tmp_path, monkeypatch, requirements, recipe
):
    base_commit = commit_on(tmp_path, "2023-04-18", requirements, monkeypatch)
    task = toy_task.model_copy(update={"source": str(tmp_path), "base_commit": base_commit, "recipe": recipe})
    assert "pytest==7.3.1" in build_image(task, "native").recipe.dependencies


@pytest.mark.parametrize("needs_new_release", ["the bug", "the tests"])
def test_a_task_that_needs_a_release_of_its_quarter_is_judged_with_it(
    toy_task, tmp_path, monkeypatch, needs_new_release
):
    # The quarter's lock has pytest 7.2.2, and the commit's day 7.3.1.
    on_new = "import pytest; assert pytest.__version__ "
    test = HIDDEN_TESTS + (
        f"    {on_new}>= '7.3'\n"
        if needs_new_release == "the tests"
        else "\n\nimport pytest\nif pytest.__version__ < '7.3':\n    add = lambda a, b: a + b\n"
    )
    base_commit = commit_on(tmp_path / "repo", "2023-04-18", "", monkeypatch)
    task = toy_task.model_copy(
        update={
            "source": str(tmp_path / "repo"),
            "base_commit": base_commit,
            "test_patch": diff({"tests/test_sum.py": test}),
        }
    )
    harmless = diff({"calc/__init__.py": BUGGY + "unused = 1\n"})
    assert [repairgym.grade(task, x).outcome for x in (harmless, task.patch)] == ["unresolved", "resolved"]
    [found] = repairgym.validate([task], out=tmp_path / "valid.jsonl", repeats=1)
    [row] = repairgym.load_tasks(tmp_path / "valid.jsonl")
    assert (found.outcome, str(row.recipe.date)) == ("valid", "2023-04-18")


def test_no_patch_is_paid_where_the_tests_pass_without_a_fix(toy_task):
    lists = {"fail_to_pass": ("tests/test_calc.py::test_zero",), "pass_to_pass": ()}
    with pytest.raises(InputError, match="pass without any fix"):
        repairgym.grade(toy_task.model_copy(update=lists), diff({"calc/__init__.py": BUGGY + "unused = 1\n"}))


def test_a_lock_without_a_requirement_keeps_what_the_others_need():
    needed_by = {
        "a==1": (),
        "b==1": ("a", "c"),
        "c==1": (),
        "d==1": ("c",),
        "e==1": ("d", "e"),
        "f==1": ("calc",),
    }
    lock = Lock(needed_by=needed_by, late={}, without_wheels=())
    assert lock.narrowed_to({"a", "calc"}).pins == ("a==1", "b==1", "f==1")
