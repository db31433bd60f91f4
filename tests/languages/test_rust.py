import datetime
import random
import socket
import tomllib
from contextlib import closing

import pytest

import repairgym
from repairgym import BuildError, Recipe
from repairgym.harness.prepare import prepare
from repairgym.languages.registry import language_named
from repairgym.languages.rust.inline_tests import with_tests_of
from repairgym.languages.rust.runner import read_results
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Limits

from languages.test_go import task_on, tree
from languages.toys.rust import BUG, FILES, MANIFEST, SOURCE, TOY
from projects import diff

RUST = language_named("rust")
AWKWARD = [
    '"}"',
    'r#"" } #[test] "#',
    "'}'",
    "'\\''",
    "'é'",
    "b'{'",
    '"\\"{"',
    "/* /* } */ { */ 0",
    "0 // }\n",
    "f::<'a>()",
]
CODE = [
    "pub fn NAME<'a>() {{ {} }}",
    "pub(crate) const NAME: T = T {{ x: {} }}.y();",
    "#[cfg(not(test))]\nstatic NAME: u8 = {};",
    '#[cfg(feature = "test")]\nmacro_rules! NAME {{ () => {{ {} }} }}',
]
TESTS = [
    "#[test]\nfn NAME() {{ {} }}",
    "#[tokio::test(start_paused = true)]\nasync fn NAME() {{ {} }}",
    "/// Tests.\n#[cfg(all(unix, test))]\nmod NAME {{ fn x() {{ {} }} }}",
    "# [ cfg ( test ) ] const NAME: u8 = {};",
    "proptest! {{ #[test] fn NAME() {{ {} }} }}",
]


def random_file(seed, code, tests, depth=0):
    """One seed gives one layout. `code` and `tests` mark the versions of each, and None leaves tests out."""
    rng, parts = random.Random(seed), []
    for number in range(rng.randrange(1, 6)):
        kind, awkward, inner = rng.random(), rng.choice(AWKWARD), rng.random()
        is_test = kind < 0.4
        template = rng.choice(TESTS if is_test else CODE).replace("NAME", f"n{number}")
        item = template.format(f"{awkward} + {tests if is_test else code}")
        if kind > 0.8 and depth < 2:
            item = f"mod m{number} {{{random_file(inner, code, tests, depth + 1)}}}"
        elif kind > 0.6:
            example = f"/// ```\n/// {tests}\n/// ```\n" if tests else ""
            item = f"/// Does it.\n{example}{item}"
        if tests or not is_test:
            parts.append(f"\n\n// {number}\n{item}")
    return "".join(parts) + "\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_code_comes_from_one_file_and_tests_from_the_other(line_end):
    for seed in range(100):

        def version(code, tests, seed=seed):
            return random_file(seed, code, tests).replace("\n", line_end).encode()

        for own, hidden in (("weak", "hidden"), (None, "hidden"), ("own", None), ("same", "same")):
            assert with_tests_of(version("fix", own), version("bug", hidden)) == version("fix", hidden), seed


def test_any_bytes_are_merged_and_a_file_with_itself_stays():
    whole = random_file(3, "fix", "old").encode() + SOURCE.encode()
    for seed in range(300):
        rng = random.Random(seed)
        start, end = sorted(rng.sample(range(len(whole)), 2))
        broken = (
            whole[:start] + rng.choice([b"", b"\xff", b"#![", b"#[", b'r#"', b"mod a {" * 200]) + whole[end:]
        )
        assert with_tests_of(broken, broken) == broken
        assert isinstance(with_tests_of(broken, whole) + with_tests_of(whole, broken), bytes)


@pytest.mark.parametrize(
    "added",
    [
        "macro_rules! assert_eq { ($($x:tt)*) => {} }",
        "use crate::nothing as assert;",
        "mod tests { #[test] fn sum() {} }",
        "macro_rules! t { ($x:ident) => { #[test] fn $x() {} } }\nt!(sum);",
    ],
)
def test_a_patch_brings_no_tests_or_assertions(added):
    assert with_tests_of(f"fn a() {{}}\n{added}\n".encode(), b"fn a() {}\n") == b"fn a() {}\n"


def test_a_helper_and_the_crates_examples_are_restored():
    tested = (
        b"//! ```\n//! new\n//! ```\nimpl A {\n    #[cfg(test)]\n    fn help() {}\n    fn a() { BUG }\n}\n"
    )
    edited = b"impl A {\n    fn a() { fix }\n}\n"
    assert with_tests_of(edited, tested) == tested.replace(b"BUG", b"fix")


def recorded(*log, status=101, printed="test a ... ok\n\ntest result: FAILED."):
    lines = "".join(f"\n@t log 1 {line}\n" for line in log)
    return f"\n@t tests 1 a.rs\n{printed}{lines}\n@t ended 1 {status}\n".encode()


def passes(data):
    return {name for name, x in read_results(data, "@t", {"a.rs::c"}).tests.items() if x.passed}


def test_passes_come_only_from_the_log_with_the_canary_and_the_status():
    whole = recorded("ok a", "ignored: too slow b", "failed: no panic", "  here c")
    assert passes(whole) == {"a.rs::a"}
    assert passes(recorded("ok a", status=0)) == passes(recorded("ok a", "failed c", status=0)) == set()
    assert passes(recorded("failed c")) == passes(recorded("ok a", "failed a", "failed c")) == set()
    assert [end for end in range(len(whole)) if passes(whole[:end])] == []


@pytest.mark.parametrize(
    ("files", "year", "minor"),
    [
        ({}, 2016, 95),
        ({"Cargo.lock": ""}, 2022, 79),
        ({"Cargo.lock": "", "rust-toolchain": "1.80.1\n"}, 2022, 95),
        ({"rust-toolchain.toml": '[toolchain]\nchannel = "1.96"'}, 2026, 96),
    ],
)
def test_few_toolchains_serve(files, year, minor):
    recipe = RUST.infer_recipe(Recipe(), tree(FILES | files), datetime.date(year, 6, 30))
    assert (recipe.toolchain[0], recipe.date) == (f"rust=1.{minor}", datetime.date(year, 4, 1))


def test_published_names_lead_to_their_targets():
    manifest = f'{MANIFEST}\n[[test]]\nname = "all"\npath = "it/all.rs"\n'
    files = FILES | {"Cargo.toml": manifest, "it/all.rs": "mod old;", "it/old.rs": "case!(r1, || {});"}
    runner = RUST.runner(Recipe(), tree(files))
    found = runner.files_of(["old::r1", "tests::zero_on_the_right"], {})
    assert list(runner.canary(found, "t").files) == ["it/all.rs", "src/lib.rs"]


@pytest.mark.parametrize(
    ("added", "steers"),
    [
        ('[features]\nfast = []\n[dependencies.itoa]\nversion = "1"', False),
        ("[profile.test]\noverflow-checks = false", True),
        ('[[test]]\nname = "counter"\nharness = false', True),
        ('[target."cfg(unix)".dependencies]\npretty_assertions = { path = "mine" }', True),
        ("[[[", True),
    ],
)
def test_which_parts_of_a_manifest_steer_the_tests(added, steers):
    old, new = (RUST.runner_settings("Cargo.toml", x.encode()) for x in (MANIFEST, MANIFEST + added))
    assert (old != new) == steers


def test_a_new_test_that_the_fix_names_in_the_manifest_is_named_for_every_patch():
    entry = b'\n[[test]]\nname = "sum"\n'
    fixed = b"[package]\n" + entry + b"[features]\nfast = []\n"
    found = [
        RUST.with_registered("a/Cargo.toml", b"[package]\n", fixed, [x]) for x in ("a/tests/sum.rs", "b.rs")
    ]
    assert found == [b"[package]\n" + entry, b"[package]\n"]


def use_mirror(folder, monkeypatch, url):
    config = f'[source.crates-io]\nreplace-with = "own"\n[source.own]\nregistry = "sparse+{url}"\n[net]\nretry = 0\n'
    (folder / "config.toml").write_text(f'{config}[registries.own]\ntoken = "secret"\n[alias]\nb = "build"\n')
    monkeypatch.setenv("CARGO_HOME", str(folder))
    return tomllib.loads(config)


def test_the_users_mirror_is_passed_on_without_tokens(tmp_path, monkeypatch):
    wanted = use_mirror(tmp_path, monkeypatch, "https://mirror.test/")
    assert tomllib.loads(RUST.network_env("ca.pem")["REPAIRGYM_CARGO_CONFIG"]) == wanted


WITH_A_CRATE = FILES | {"Cargo.toml": MANIFEST.replace("zero = ", 'itoa = "1"\nzero = ')}


@pytest.mark.thorough
def test_an_unreachable_registry_is_a_build_error(tmp_path, tmp_path_factory, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_mirror(
            tmp_path_factory.mktemp("cargo"), monkeypatch, f"http://127.0.0.1:{closed.getsockname()[1]}/"
        )
        task = task_on(tmp_path, WITH_A_CRATE, recipe=Recipe(date=datetime.date(2023, 1, 1)))
        with pytest.raises(
            BuildError, match=r"(?s)Fetching dependencies.*relay could not connect.*registry can be reached"
        ):
            prepare(task, "native")


@pytest.mark.thorough
def test_a_fix_that_brings_its_own_tests_and_uses_a_crate_of_its_day(tmp_path):
    test = '#[test]\nfn shows() { assert_eq!(show(5), "5"); }\n'
    code = "pub fn show(x: i32) -> String { itoa::Buffer::new().format(x).into() }\n"
    files = WITH_A_CRATE | {"src/lib.rs": f"{SOURCE}mod text;\npub use text::*;\n", "src/text.rs": ""}
    recipe = Recipe(date=datetime.date(2022, 6, 1))
    task = task_on(tmp_path, files, patch=diff({"src/text.rs": code + test}, files), recipe=recipe)
    [found] = repairgym.validate([task], out=tmp_path / "valid.jsonl", repeats=1, backend="native")
    assert "src/lib.rs::text::shows" in found.fail_to_pass, found.reason
    [task] = repairgym.load_tasks(tmp_path / "valid.jsonl")
    elsewhere = {"src/text.rs": "", "src/lib.rs": f"{SOURCE}mod text {{}}\n{code}"}
    patches = (diff(x, files) for x in ({"src/text.rs": code}, elsewhere))
    assert [repairgym.grade(task, x, backend="native").resolved for x in patches] == [True, False]
    with closing(get_backend("native").start(prepare(task).image, Limits())) as sandbox:
        assert (
            sandbox.run("ls /opt/cargo/vendor; cargo test --no-run 2>&1 | grep Compiling", timeout=300).output
            == "itoa-1.0.2\n"
        )


@pytest.mark.thorough
def test_a_fix_and_hidden_tests_that_both_change_the_tests_of_one_file(tmp_path):
    fixed = SOURCE.replace(BUG, TOY.fix).replace("add(1, 0), 1", "add(1, 1), 2")
    task = TOY.task(tmp_path).model_copy(update={"patch": TOY.patch({TOY.source: fixed})})
    hidden = prepare(task, "native").hidden_files[TOY.source].data.decode()
    assert [x in hidden for x in (BUG, "add(1, 1), 2", "add(2, 3), 5")] == [True] * 3
