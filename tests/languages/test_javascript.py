"""What needs no Node: inference, scripts, protection, outlines and the reader of events."""

import datetime
import json
import random
import re

import pytest

from repairgym import BuildError, InputError, Recipe
from repairgym.languages import syntax
from repairgym.languages.javascript import project
from repairgym.languages.javascript.project import TestScript, script_of
from repairgym.languages.javascript.runner import canary_id, read_events
from repairgym.languages.registry import language_named, language_of
from repairgym.languages.runner import TIMED_OUT, Request
from repairgym.patches.changes import Blob

JS = language_named("javascript")
DAY = datetime.date(2024, 5, 1)


def tree(files=None, **package):
    files = {"package.json": json.dumps(package), **(files or {})}
    return {path: Blob(text.encode()) for path, text in files.items()}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a.js", "a.d.ts"], "javascript"),
        (["a.ts", "b.tsx", "jest.config.js"], "typescript"),
        (["a.js", "a.py", "b.py"], "python"),
        (["go.mod", "a.go", "b.go", "web/a.js"], "go"),
    ],
)
def test_the_language_is_found(paths, expected):
    assert language_of(Recipe(), tree(dict.fromkeys(paths, ""))).name == expected


@pytest.mark.parametrize(
    ("engines", "test", "year", "major"),
    [
        (">= 0.6", "mocha", 2016, 16),
        (">= 0.6", "mocha", 2024, 22),
        ("0.10.x", "mocha", 2014, 16),
        ("^14.17 || ^16.13.0 || 18.x", "jest", 2024, 18),
        (">=18 <22", "jest", 2021, 18),
        ("16 - 20", "jest", 2024, 20),
        (">=24.1", "jest", 2025, 24),
        (">=16", "node --test", 2022, 22),
    ],
)
def test_few_toolchains_serve(engines, test, year, major):
    files = tree(engines={"node": engines}, scripts={"test": test})
    assert JS.infer_recipe(Recipe(), files, datetime.date(year, 1, 1)).toolchain == (f"nodejs={major}",)


def test_a_broken_package_json_is_a_build_error():
    with pytest.raises(BuildError, match="not a JSON object"):
        JS.infer_recipe(Recipe(), tree({"package.json": "{"}), DAY)


def test_listed_dependencies_are_refused_and_an_empty_list_fetches_none():
    files = tree(devDependencies={"mocha": "1"})
    with pytest.raises(InputError, match=r"give \[\] to fetch none"):
        JS.infer_recipe(Recipe(dependencies=("mocha",)), files, DAY)
    assert JS.build_plan(JS.infer_recipe(Recipe(dependencies=()), files, DAY), files).fetch == ""
    assert project.fetch_script(tree(), DAY) == ""


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (
            {"test": "standard && mocha -R spec --bail -r should test/"},
            ("mocha", ("-r", "should"), ("test/",)),
        ),
        ({"test": "istanbul cover node_modules/mocha/bin/_mocha -- -R dot"}, ("mocha",)),
        (
            {"test": "nyc --reporter=text npm run unit -- --ui tdd", "unit": "mocha"},
            ("mocha", ("--ui", "tdd")),
        ),
        ({"test": "eslint jest; tape 'test/**/*.js' 2>&1 | tap-spec"}, ("tape", (), ("test/**/*.js",))),
        ({"test": "c8 tsx --test --test-reporter spec a.ts"}, ("node", ("--import", "tsx"), ("a.ts",))),
        ({"test": "vitest run --coverage -c a.ts || true"}, ("vitest", ("-c", "a.ts"))),
        ({"test": "karma start", "test:e2e": "tape e2e", "test:unit": "jest"}, ("jest",)),
        ({"test": "npm test"}, ()),
        (
            {"test": "cross-env TZ=UTC yarn u", "u": "node --experimental-vm-modules node_modules/.bin/jest"},
            ("jest", (), (), ("--experimental-vm-modules",), (("TZ", "UTC"),)),
        ),
        (
            {
                "pretest": "npm run build",
                "build": "rm -rf lib/* && node 'make it.js'",
                "test": "run-s test:*",
                "test:lint": "eslint .",
                "test:unit": "jest",
                "test:types": "npx tsc --noEmit",
            },
            ("jest", (), (), (), (), ("rm -rf lib/*", "node 'make it.js'", "tsc --noEmit")),
        ),
    ],
)
def test_the_runner_is_found_in_the_scripts(scripts, expected):
    assert script_of({"scripts": scripts}) == TestScript(*expected)


def test_no_package_json_makes_inference_fail():
    rng = random.Random(0)
    words = (
        "npm run a test yarn run-s * && || | ; ( ) ' -- -r --test node jest mocha tape tsc nyc A=1 {a,( [ \\"
    )
    odd = [None, 3, "x", [], [1], {"node": 1}, {"a": "file:.."}]
    for _ in range(200):
        scripts = {x: " ".join(rng.choices(words.split(), k=rng.randrange(7))) for x in ("test", "a", "prea")}
        keys = ("engines", "dependencies", "packageManager", "workspaces", "jest", "mocha")
        files = tree({"a.js": ""}, scripts=scripts, **{key: rng.choice(odd) for key in keys})
        recipe = JS.infer_recipe(Recipe(), files, DAY)
        assert "package.json" in JS.build_plan(recipe, files).manifests
        runner = JS.runner(recipe, files)
        runner.invocation(Request("/run"))
        assert runner.defining_tests(tree({"test/a.js": "it('a')"})) == ["test/a.js"]
        assert set(runner.protected_files([], {})) <= {"a.js"}


def test_json_survives_comments_and_last_commas():
    rng = random.Random(0)
    for _ in range(300):
        value = {
            "".join(rng.choices('a/*",]}\\\n', k=6)): ["".join(rng.choices('/*",] ', k=5))] for _ in "ab"
        }
        assert project.parse(f'/* " */{json.dumps(value)[:-1]}, // "\r\n}}') == value


@pytest.mark.parametrize(
    ("files", "manager", "command"),
    [
        ({}, None, "npm install --no-save --before=2024-05-02"),
        ({"package-lock.json": "", "yarn.lock": ""}, None, "npm ci ||"),
        ({"package-lock.json": "", "yarn.lock": ""}, "yarn@1.22.0", "yarn install --pure-lockfile"),
        ({"yarn.lock": "__metadata:"}, "yarn@4.1.0+sha1.a", "@yarnpkg/cli-dist@4.1.0\n"),
        ({"pnpm-lock.yaml": "lockfileVersion: '6.0'"}, None, "pnpm@8\npnpm install --frozen-lockfile"),
    ],
)
def test_the_projects_own_manager_installs(files, manager, command):
    assert command in project.fetch_script(tree(files, dependencies={"a": "1"}, packageManager=manager), DAY)


def test_only_the_users_network_settings_are_passed_on(tmp_path, monkeypatch):
    (tmp_path / "ca").write_text("PEM")
    (tmp_path / "rc").write_bytes(
        f'\ufeffregistry = "http://a.test/" \r\n;proxy=x\r\n@my:registry=http://b.test # ours\r\nprefix=/x\r\n'
        f"//b.test/:_authToken=${{SECRET}}\r\ncafile={tmp_path}/ca".encode()
    )
    monkeypatch.setattr("os.environ", {"NPM_CONFIG_USERCONFIG": str(tmp_path / "rc"), "SECRET": "s"})
    passed = {x[11:]: y for x, y in JS.network_env("/ca").items() if x.startswith("npm_config_")}
    assert passed == {
        "registry": "http://a.test/",
        "@my:registry": "http://b.test",
        "//b.test/:_authToken": "s",
        "ca": "PEM",
        "offline": "false",
    }


@pytest.mark.parametrize(
    ("path", "edited", "kept"),
    [
        (
            "package.json",
            {"version": "2", "exports": "./b.js", "scripts": {"test": "jest", "docs": "x"}},
            True,
        ),
        ("package.json", {"scripts": {"test": "jest", "pretest": "babel x"}}, False),
        ("package.json", {"jest": {"setupFiles": ["./a.js"]}}, False),
        ("package.json", {"name": "chai"}, False),
        ("tsconfig.json", {"compilerOptions": {"strict": True, "lib": ["es2022"]}}, True),
        ("tsconfig.json", {"compilerOptions": {"strict": False}}, False),
        ("tsconfig.json", {"exclude": ["src"]}, False),
    ],
)
def test_which_settings_a_patch_may_change(path, edited, kept):
    old = {"scripts": {"test": "jest"}, "compilerOptions": {"strict": True}}
    before, after = (JS.runner_settings(path, json.dumps(x).encode()) for x in (old, old | edited))
    assert JS.holds_runner_settings(path)
    assert (before == after) is kept


def test_hooks_tests_and_sources_are_told_apart():
    hooks = [
        "jest.config.ts",
        "a/vitest.setup.js",
        ".babelrc",
        "src/__mocks__/fs.js",
        "a.js.snap",
        "node_modules",
    ]
    tests = ["test.js", "src/a.spec.tsx", "src/__tests__/a.js", "spec/aSpec.js", "index.test-d.ts"]
    sources = ["index.js", "src/createTest.ts", "lib/contest.mjs", "src/config.js"]
    paths = [*hooks, *tests, *sources, "dist/a.js", "rollup.config.js"]
    assert [x for x in paths if JS.is_hook(x)] == hooks
    assert [x for x in paths if JS.is_test(x) and x not in hooks] == tests
    assert [x for x in paths if JS.is_source(x)] == sources


def test_what_the_settings_load_is_protected_but_not_what_they_map():
    names = ["a.js", "tools/b.ts", "c/index.js", "d.js", "e.js", "f.js"]
    configs = {
        "own.js": "import './source';\nexport default { globalSetup: './d', alias: './source.js' }",
        ".mocharc.yml": "require:\n  - e.js\nspec: source.js",
        "test/mocha.opts": "--require f\n",
    }
    jest = {"setupFiles": ["<rootDir>/a.js", "./tools/b"], "testEnvironment": "./c", "main": "source.js"}
    files = tree(
        dict.fromkeys([*names, "source.js"], "") | configs, scripts={"test": "jest -c own.js"}, jest=jest
    )
    assert set(JS.runner(Recipe(), files).protected_files([], {})) == {*names, "own.js"}


@pytest.mark.parametrize(
    ("glob", "expected"),
    [("test", "abc"), ("./test/*.js", "a"), ("test/**/*.{js,ts}", "abc"), ("**/*.@(spec|test).js", "d")],
)
def test_a_scripts_globs(glob, expected):
    paths = {"a": "test/a.js", "b": "test/x/b.js", "c": "test/c.ts", "d": "d.spec.js", "e": "test/e.json"}
    pattern = project.files_pattern(TestScript("tape", patterns=(glob,)))
    assert "".join(x for x, path in paths.items() if re.match(pattern, path)) == expected


def test_published_names_lead_to_their_files():
    runner = JS.runner(Recipe(), tree({"test/a.js": "it('is old')", "test/b.js": "it('is other')"}))
    hidden = {"test/c.js": Blob(b"it('is new')")}
    assert runner.files_of(["sum is new"], hidden) == ["test/c.js"]
    assert runner.files_of(["sum > is old", "test/b.js:x"], hidden) == ["test/b.js", "test/c.js", "test/a.js"]
    assert {"a b", "a > b", "b", "t.js > a > b", "t.js:b", "t.js"} <= runner.aliases("t.js::a > b")


def test_an_outline_names_functions_by_what_holds_them():
    source = b"""module.exports = function parse(a) {};
Parser.prototype.next = function () { const limit = 3; };
exports.b = async () => {};
const api = { get() {}, 'put': (x) => x, size: 1 };
export default class C { static #d = () => {}; }
"""
    names = [symbol.name for symbol in syntax.outline("a.js", source)]
    assert names == ["parse", "Parser.next", "b", "get", "put", "C", "C.#d"]
    typed = b"type A = 1;\nnamespace N { export const B = () => <p>it's</p>; }\n"
    assert [symbol.name for symbol in syntax.outline("a.tsx", typed)] == ["A", "N", "N.B"]
    assert syntax.only_comments_differ("a.ts", b"f(`a`);\n", b"// why\nf(`a`);\n")
    assert not syntax.only_comments_differ("a.js", b"f(`a\nb`);\n", b"f(`a\n\nb`);\n")


def events(*lines):
    """Each is `EVENT FILE NAME STATUS MESSAGE`, as far as it goes."""
    keys = ("event", "file", "name", "status", "message")
    return "\n".join(json.dumps(dict(zip(keys, x.split(" ", 4), strict=False))) for x in lines).encode()


def statuses(*lines, **options):
    found = read_events(events(*lines), "T", **options).tests
    return {name: result.status for name, result in found.items() if "::T" not in name}


def test_a_pass_counts_only_beside_a_failed_canary_of_its_file_and_process():
    passed, canary = "result a x passed", "result a T failed"
    assert statuses(passed, canary) == {"a::x": "passed"}
    assert statuses("result a x failed", passed, canary) == {"a::x": "failed"}
    assert statuses(passed, "result b T failed") == {}
    assert statuses(passed, "process", canary) == {}
    assert statuses(passed, "result a T passed") == {}
    assert statuses(passed, "result a T2 passed", canary) == {}
    assert read_events(events("result a T passed"), "T").tests[canary_id("T")].passed


def test_only_a_graded_tests_timeout_is_one():
    lines = (
        "result a x timeout",
        "result a y timeout",
        "result a z failed Error: Timeout of 2000ms exceeded.",
    )
    found = statuses(*lines, is_listed=lambda name: name != "a::y")
    assert found == {"a::x": TIMED_OUT.status, "a::y": "failed", "a::z": TIMED_OUT.status}


def test_only_a_compilers_complaint_is_a_compile_error():
    def complaint(message):
        return read_events(events(f"error a - - {message}"), "").compile_error

    assert complaint("SyntaxError: no\n    at f (node:internal/x:1:1)") == "SyntaxError: no"
    assert complaint("a.ts:1:1 - \x1b[91merror\x1b[0m TS2322: no") == "a.ts:1:1 - error TS2322: no"
    assert complaint("SyntaxError: Unexpected end of JSON input") == complaint("TypeError: no") == ""


def test_damaged_events_never_raise_or_pass_a_failed_test():
    rng = random.Random(0)
    whole = events(
        "process", "start a x", "result a x failed", "start a y", "result a y passed", "result a T failed"
    )
    assert read_events(whole[: whole.rindex(b'{"event": "result", "file": "a", "name": "y"')], "T").unfinished
    junk = [b"\xff", b"\n", b"[]\n", b'{"event": 1}\n', b"\\ud800", b"[" * 2000]
    for _ in range(300):
        start, end = sorted(rng.choices(range(len(whole)), k=2))
        found = read_events(whole[:start] + rng.choice(junk) + whole[end:], "T").tests
        assert not ("a::x" in found and found["a::x"].passed)
