import datetime
import random
import socket

import pytest

from repairgym import BuildError, Recipe, SetupError
from repairgym.harness.prepare import prepare
from repairgym.languages.java.runner import read_results
from repairgym.languages.registry import language_named
from repairgym.languages.runner import HUNG, REPORT_END

from languages.test_go import task_on, tree
from languages.toys.maven import POM, RECIPE, TESTS, TOY

JAVA = language_named("java")
WRAPPER = "gradle/wrapper/gradle-wrapper.properties"


@pytest.mark.parametrize(
    ("files", "year", "toolchain"),
    [
        ({"pom.xml": ""}, 2017, ("openjdk=8", "maven=3.8")),
        ({"pom.xml": "<source>1.6</source>"}, 2024, ("openjdk=11", "maven=3.9")),
        ({"pom.xml": "<maven.compiler.release>8<"}, 2022, ("openjdk=17", "maven=3.8")),
        ({"pom.xml": "", "a/pom.xml": "<java.version>21<"}, 2024, ("openjdk=21", "maven=3.9")),
        ({"build.gradle": "", WRAPPER: "gradle-6.5-bin.zip"}, 2024, ("openjdk=11", "gradle=6.8")),
        ({"build.gradle.kts": "JavaLanguageVersion.of(21)"}, 2024, ("openjdk=21", "gradle=8.11")),
    ],
)
def test_the_toolchain_suits_the_project_and_its_date(files, year, toolchain):
    assert JAVA.infer_recipe(Recipe(), tree(files), datetime.date(year, 6, 1)).toolchain == toolchain


@pytest.mark.parametrize(
    "name",
    [
        "org.calc.ZeroTest",
        "ZeroTest",
        "org.calc.ZeroTest#isZero",
        "ZeroTest > isZero",
        "isZero(org.calc.ZeroTest)",
    ],
)
def test_published_names_are_found(name):
    runner = JAVA.runner(Recipe(), tree(TOY.files))
    assert runner.files_of([name], {}) == [f"{TESTS}/ZeroTest.java"]
    assert name in runner.aliases("org.calc.ZeroTest::isZero[0]")


def report(name, inside=""):
    return (
        f'<testsuite><testcase classname="{name}" name="t()">{inside}</testcase></testsuite>'.encode()
        + REPORT_END
    )


def read(data, status=0):
    return read_results(data, status, {"C::t", "D::t"}, {"A": "C::t", "B": "D::t"}.get)


def passes(data, status=0):
    return {name for name, result in read(data, status).tests.items() if result.passed}


def test_passes_count_only_where_the_modules_canary_failed():
    tests, canary = report("A") + report("B"), report("C", "<failure/>")
    assert passes(tests + canary) == {"A::t"}
    assert passes(tests) == passes(tests + canary + b"The forked VM terminated without") == set()
    whole = tests + canary
    for seed in range(200):
        rng = random.Random(seed)
        assert passes(whole[: rng.randrange(len(whole))] + rng.randbytes(3), rng.choice([0, 1])) == set()


def test_the_class_that_was_running_is_blamed():
    found = read(report("A") + b"Running A\nTests run: 1\n[INFO] Running B\n", HUNG)
    assert ({x: y.status for x, y in found.tests.items()}, found.resume) == ({"B": "timeout"}, True)


@pytest.mark.parametrize(
    ("old", "new", "steers"),
    [
        ("<packaging>", "<!-- a -->\n<description>Sums</description> <packaging>", False),
        ("<dependencies>", "<dependencies><dependency><artifactId>a</artifactId></dependency>", False),
        ("<properties>", "<properties><argLine>-da</argLine>", True),
        ("</plugin>", "<configuration><skip>true</skip></configuration></plugin>", True),
        ("<project>", "<!DOCTYPE project><project>", True),
    ],
)
def test_which_parts_of_a_pom_steer_the_tests(old, new, steers):
    before, after = (JAVA.runner_settings("pom.xml", x.encode()) for x in (POM, POM.replace(old, new)))
    assert (before != after) == steers


@pytest.mark.parametrize(
    ("start", "steers"),
    [
        ("package org.calc; // package org.junit;", False),
        ("/* package a; */ package org . /**/ assertj\n.core;", True),
        ("// \\u000a package org.\\u006aunit;", True),
    ],
)
def test_a_class_in_a_test_librarys_package_steers_the_tests(start, steers):
    before, after = (JAVA.runner_settings("A.java", x) for x in (b"", f"{start} class A {{}}".encode()))
    assert (JAVA.holds_runner_settings("A.java") and before != after) == steers


def test_a_package_may_be_named_like_a_build_folder():
    assert [JAVA.is_hook(f"{x}/target/A.java") for x in ("core", "src/main/java", "a/src/main")] == [
        True,
        False,
        False,
    ]


def use_settings(home, monkeypatch, text):
    (home / ".m2").mkdir(exist_ok=True)
    (home / ".m2/settings.xml").write_text(text)
    monkeypatch.setattr("pathlib.Path.home", lambda: home)


def mirror(url):
    return f"<mirrors><mirror><id>own</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror></mirrors>"


def test_only_a_mirrors_login_is_passed_on(tmp_path, monkeypatch):
    own, other = (f"<server><id>{x}</id><password>p</password></server>" for x in ("own", "releases"))
    settings = f"{mirror('https://mirror.test')}<servers>{own}{other}</servers></settings>"
    use_settings(tmp_path, monkeypatch, f'<settings xmlns="urn:x">{settings}')
    assert list(JAVA.network_env("ca.pem").values()) == [f"<settings>{settings.replace(other, '')}"]
    use_settings(tmp_path, monkeypatch, "<settings>")
    with pytest.raises(SetupError, match=r"settings\.xml is not XML"):
        JAVA.network_env("ca.pem")


@pytest.mark.thorough
def test_an_unreachable_registry_is_a_build_error(tmp_path, tmp_path_factory, monkeypatch):
    without_debian = Recipe(toolchain=[x for x in RECIPE.toolchain if not x.startswith("debian:")])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = f"<settings>{mirror(f'http://127.0.0.1:{closed.getsockname()[1]}')}</settings>"
        use_settings(tmp_path_factory.mktemp("home"), monkeypatch, settings)
        with pytest.raises(
            BuildError, match=r"(?s)Fetching dependencies.*relay could not connect.*registry can be reached"
        ):
            prepare(task_on(tmp_path, TOY.files, recipe=without_debian), "native")
