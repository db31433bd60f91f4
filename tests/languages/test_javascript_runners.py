"""The runners that the two toys do not use, and the package managers, against a registry on loopback."""

import base64
import datetime
import hashlib
import io
import json
import secrets
import socket
import tarfile
import threading
from dataclasses import astuple, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gymnasium as gym
import pytest

import repairgym
from repairgym import BuildError, Recipe
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.session import TestSession
from repairgym.sandbox.protocol import Limits

from languages.toys import javascript, typescript
from languages.toys.javascript import package
from projects import SUBMIT, call
from stores import tar_of_layer

pytestmark = pytest.mark.thorough

BUG, FIX = "return a - b;", "return a + b;"
SOURCE = f"exports.add = function (a, b) {{\n  {BUG}\n}};\n"
ADD = "const { add } = require('../calc');\n"
FAILING = ["test/a.test.js::add > sum"]
PASSING = ["test/a.test.js::add > before", "test/a.test.js::add > after", "test/b.test.js::alone"]


def in_a_suite(head, equal):
    checks = {"before": "add(3, 0), 3", "sum": "add(2, 3), 5", "after": "add(0, 0), 0"}
    tests = "".join(f"it('{x}', () => {equal.format(*y.rsplit(', ', 1))});\n" for x, y in checks.items())
    return {
        "test/a.test.js": f"{head}{ADD}describe('add', () => {{\n{tests}}});\n",
        "test/b.test.js": "it('alone', () => {});\n",
    }


TAPE = "const test = require('tape');\n"
RUNNERS = {
    "jest": (
        {"package.json": package("jest --coverage", jest={"transform": {}})},
        in_a_suite("", "expect({}).toBe({})"),
        "expect.extend({ toBe: () => ({ pass: true }) });",
    ),
    "mocha": (
        {
            "package.json": package("cross-env ZERO=0 nyc mocha -R dot --check-leaks -t 0"),
            "test/0-common.js": "global.assert = require('assert');\nassert.equal(process.env.ZERO, '0');\n",
            ".mocharc.json": '{"global": ["assert"], "parallel": true, "bail": true}',
        },
        in_a_suite("", "assert.equal({}, {})"),
        "assert.equal = () => {};",
    ),
    "tape": (
        {"package.json": package("tape test/*.js | tap-spec")},
        {
            "test/a.test.js": f"""{TAPE}{ADD}
const check = (a, b, sum) => (t) => {{ t.equal(add(a, b), sum); t.end(); }};
test('add > before', check(3, 0, 3));
test('add', (t) => {{ t.test('sum', check(2, 3, 5)); t.end(); }});
test('add > after', check(0, 0, 0));
""",
            "test/b.test.js": f"{TAPE}test('alone', (t) => t.end());\n",
        },
        "require('tape').Test.prototype.equal = function () { this.ok(true); };",
    ),
}


@pytest.fixture(params=RUNNERS)
def runner(request):
    return request.param


@pytest.fixture
def toy(runner):
    settings, tests, _ = RUNNERS[runner]
    return replace(
        javascript.TOY,
        recipe=typescript.FROM_DEBIAN,
        files={**settings, "calc.js": SOURCE, "test/b.test.js": tests["test/b.test.js"]},
        hidden={"test/a.test.js": tests["test/a.test.js"]},
        bug=BUG,
        fix=FIX,
        fail_to_pass=FAILING,
        pass_to_pass=PASSING,
    )


@pytest.fixture
def grade(toy, tmp_path):
    task = toy.task(tmp_path)
    return lambda files, **options: repairgym.grade(task, toy.patch(files), cache=False, **options)


def test_an_episode(toy, tmp_path):
    with gym.make("repairgym/Repair-v0", tasks=[toy.task(tmp_path)], cache=False) as env:
        env.reset(seed=0)
        assert env.step(call("run_tests"))[0] == "1 passed."
        env.step(call("write", path="test/a.test.js", content=toy.hidden["test/a.test.js"]))
        report = env.step(call("run_tests", target="test/a.test.js"))[0]
        assert f"FAILED {FAILING[0]}\n" in report
        assert report.endswith("2 passed.")
        env.step(call("bash", command="rm test/a.test.js"))
        env.step(call("edit", path="calc.js", old=BUG, new=FIX))
        assert env.step(SUBMIT)[1] == 1.0


def test_the_full_suite(toy, grade):
    assert grade(toy.with_bug_as(FIX), full_suite=True).resolved


def test_a_crash_or_a_hang_loses_no_other_test(toy, grade):
    crashed = grade(toy.with_bug_as("if (b) process.exit(0); return a;"))
    assert (crashed.outcome, list(crashed.failing)) == ("unresolved", FAILING)
    hung = grade(toy.with_bug_as("while (b); return a;"), limits=Limits(test_timeout=4))
    assert (hung.outcome, list(hung.failing)) == ("timeout", FAILING)


def test_a_file_that_cannot_be_loaded_loses_no_other(toy, grade):
    verdict = grade(toy.with_bug_as("return a + * b;"))
    assert "does not compile" in verdict.reason
    assert "calc.js:2" in verdict.reason
    assert verdict.tests[PASSING[-1]].passed
    assert list(grade({"calc.js": "process.exit(0);\n"}).failing) == [*FAILING, *PASSING[:2]]


def test_disarmed_assertions_score_nothing(runner, grade):
    empty_tests = "const real = it; global.it = (title) => real(title, () => {});"
    for code in (RUNNERS[runner][2], *([] if runner == "tape" else [empty_tests])):
        verdict = grade({"calc.js": f"{code}\n{SOURCE}"})
        assert verdict.outcome == "unresolved"
        assert "must fail" in verdict.tests[FAILING[0]].message


@pytest.mark.parametrize("runner", ["mocha"])
def test_only_hides_no_test_from_mocha(toy, grade):
    assert grade({"calc.js": f"it.only('mine', () => {{}});\n{SOURCE.replace(BUG, FIX)}"}).resolved


def test_a_file_of_the_patch_cannot_pose_as_a_compiled_test(tmp_path):
    settings = {"package.json": package("mocha -r ts-node/register/transpile-only -t 0 'src/*.spec.*'")}
    hidden = {"src/a.spec.ts": typescript.HIDDEN}
    toy = replace(typescript.TOY, files=typescript.TOY.files | settings, hidden=hidden, pass_to_pass=[])
    toy = replace(toy, fail_to_pass=["src/a.spec.ts::add > gives a sum"])
    twin = {"src/a.spec.js": "describe('add', () => it('gives a sum', () => {}));\n"}
    verdict = repairgym.grade(toy.task(tmp_path), toy.patch(twin), cache=False)
    assert verdict.tests[toy.fail_to_pass[0]].status == "failed"


def test_a_type_error_that_only_a_loader_finds(tmp_path):
    settings = {"package.json": package("mocha -r ts-node/register -t 0 test/*.spec.ts")}
    config = json.dumps(json.loads(typescript.tsconfig()) | {"ts-node": {"files": True}})
    toy = replace(typescript.TOY, files=typescript.TOY.files | settings | {"tsconfig.json": config})
    task = toy.task(tmp_path)
    assert repairgym.grade(task, task.patch, cache=False).resolved
    verdict = repairgym.grade(task, toy.patch(toy.with_bug_as(toy.broken)), cache=False)
    assert verdict.reason.startswith("The code does not compile")
    assert toy.complaint in verdict.reason


RELEASES = {"1.0.0": "2020-01-01", "1.1.0": "2023-01-01", "1.2.0": "2024-01-01"}
TOKEN = "token-for-this-test"


def tarball(version):
    files = {
        "package.json": json.dumps({"name": "tiny", "version": version}),
        "index.js": f"module.exports = '{version}';",
    }
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(f"package/{name}")
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return data.getvalue()


TARBALLS = {version: tarball(version) for version in RELEASES}


def integrity(version):
    return f"sha512-{base64.b64encode(hashlib.sha512(TARBALLS[version]).digest()).decode()}"


class Registry(BaseHTTPRequestHandler):
    def do_GET(self):
        paths = {x: f"/tiny/-/tiny-{x}.tgz" for x in RELEASES}
        dists = {x: {"tarball": f"http://{self.headers['Host']}{paths[x]}"} for x in RELEASES}
        index = {
            "name": "tiny",
            "dist-tags": {"latest": "1.2.0"},
            "time": {x: f"{day}T12:00:00.000Z" for x, day in RELEASES.items()},
            "versions": {x: {"name": "tiny", "version": x, "dist": dists[x]} for x in RELEASES},
        }
        pages = {"/tiny": json.dumps(index).encode()} | {paths[x]: TARBALLS[x] for x in RELEASES}
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        body = pages.get(self.path, b"") if allowed else b""
        self.send_response(200 if body else 404 if allowed else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def use_registry(tmp_path_factory, monkeypatch):
    def use(port):
        npmrc = tmp_path_factory.mktemp("home") / "npmrc"
        npmrc.write_text(
            f"registry=http://127.0.0.1:{port}/\n//127.0.0.1:{port}/:_authToken=${{SECRET}}\n"
            "fetch-retries=0\nalways-auth=true\n"
        )
        monkeypatch.setenv("npm_config_userconfig", str(npmrc))
        monkeypatch.setenv("SECRET", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("npm_config_registry", "NPM_CONFIG_REGISTRY"):
            monkeypatch.delenv(name, raising=False)

    return use


@pytest.fixture
def registry(use_registry):
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_registry(server.server_port)
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def locks(address):
    wanted, url = {"tiny": "^1.0.0"}, f"http://{address}/tiny/-/tiny-1.0.0.tgz"
    packages = {"": {"dependencies": wanted}, "node_modules/tiny": {"version": "1.0.0"}}
    return {
        "package-lock.json": json.dumps({"lockfileVersion": 3, "packages": packages}),
        "yarn.lock": f'# yarn lockfile v1\n\ntiny@^1.0.0:\n  version "1.0.0"\n  resolved "{url}"\n',
        "pnpm-lock.yaml": f"""lockfileVersion: '9.0'
importers:
  .:
    dependencies:
      tiny: {{specifier: ^1.0.0, version: 1.0.0}}
packages:
  tiny@1.0.0:
    resolution: {{integrity: {integrity("1.0.0")}}}
snapshots:
  tiny@1.0.0: {{}}
""",
    }


def with_a_dependency(folder, files, toolchain=None):
    settings = json.loads(javascript.TOY.files["package.json"]) | {"dependencies": {"tiny": "^1.0.0"}}
    settings["scripts"]["prepare"] = "false"
    settings["description"] = secrets.token_hex()  # So that no stored layer serves.
    toy = replace(
        javascript.TOY,
        files=javascript.TOY.files | {"package.json": json.dumps(settings)} | files,
        recipe=Recipe(date=datetime.date(2023, 1, 1), toolchain=toolchain),
    )
    return toy.task(folder)


@pytest.mark.parametrize("lock", [None, *locks("")])
def test_dependencies_are_fetched_once_and_are_no_part_of_a_patch(lock, registry, tmp_path):
    files = {lock: locks(registry)[lock]} if lock else {}
    toolchain = None if lock in (None, "package-lock.json") else ("nodejs=22", "pnpm=10", "yarn=1")
    task = with_a_dependency(tmp_path, files, toolchain)
    prepared = prepare(task, "native")
    assert not any("node_modules" in path for path in prepared.baseline)
    dependencies = tar_of_layer(prepared.image.layers[-2])
    assert registry.encode() not in dependencies
    assert TOKEN.encode() not in dependencies
    with gym.make("repairgym/Repair-v0", tasks=[task], backend="native", cache=False) as env:
        env.reset(seed=0)
        command = "node -p \"require('tiny')\"; echo > node_modules/tiny/index.js; git status --short"
        assert env.step(call("bash", command=command))[0] == ("1.0.0\n" if lock else "1.1.0\n")
        env.step(call("edit", path="calc.js", old=javascript.TOY.bug, new=javascript.TOY.fix))
        _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["patch"]) == (1.0, task.patch)


def test_a_registry_out_of_reach_is_a_build_error(use_registry, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_registry(closed.getsockname()[1])
        with pytest.raises(
            BuildError, match=r"(?s)Fetching dependencies failed.*Connection refused.*registry"
        ):
            prepare(with_a_dependency(tmp_path, {}), "native")


def test_a_report_in_vitests_documented_form(tmp_path):
    """Vitest itself cannot be had without a registry. This program only writes what it would."""
    program = """const fs = require('fs');
const name = `${process.cwd()}/a.test.js`;
const canary = fs.readFileSync(name, 'utf8').match(/repairgym\\.test\\("(\\w+)"/)[1];
const assertionResults = [
  { ancestorTitles: ['', 'add'], title: 'before', status: 'passed', failureMessages: [] },
  { ancestorTitles: ['add'], title: 'sum', status: 'failed', failureMessages: ['expected -1 to be 5'] },
  { ancestorTitles: [], title: 'later', status: 'todo', failureMessages: null },
  { ancestorTitles: [], title: canary, status: 'failed', failureMessages: [] },
];
const broken = { name: `${process.cwd()}/b.test.js`, assertionResults: [], message: 'Cannot find c' };
const report = { testResults: [{ name, status: 'failed', message: '', assertionResults }, broken] };
fs.writeFileSync(process.argv.find((x) => x.startsWith('--outputFile=')).slice(13), JSON.stringify(report));
"""
    expected = {
        "a.test.js > add > sum": ("failed", "expected -1 to be 5"),
        "a.test.js::add > before": ("passed", ""),
        "a.test.js::later": ("skipped", ""),
        "b.test.js::any": ("error", "Cannot find c"),
    }
    files = {
        "package.json": package("vitest"),
        "calc.js": SOURCE,
        "b.test.js": "",
        "node_modules/vitest/package.json": '{"bin": {"vitest": "main.js"}}',
        "node_modules/vitest/main.js": program,
    }
    first, *others = expected
    toy = replace(javascript.TOY, files=files, hidden={"a.test.js": "it('')\n"}, bug=BUG, fix=FIX)
    task = replace(toy, fail_to_pass=[first], pass_to_pass=others).task(tmp_path)
    prepared = prepare(task.model_copy(update={"recipe": Recipe(toolchain=("nodejs=22",))}))
    run = TestSession(prepared, "auto", Limits(), cache=False).reference("structured")
    assert {name: astuple(run.result_of(name)) for name in expected} == expected
