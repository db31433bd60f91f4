"""Describes Java: how a project is built, and which of its files are tests or settings."""

import datetime
import posixpath
import re
import shlex
from collections.abc import Iterable, Mapping
from xml.etree import ElementTree

from repairgym.languages.documents import read_xml
from repairgym.languages.grammar import Grammar
from repairgym.languages.interface import BuildPlan, Language, Relayed
from repairgym.languages.java import project
from repairgym.languages.java.project import GRADLE_SCRIPTS, POM, TEST_FOLDER
from repairgym.languages.java.runner import Gradle, Maven
from repairgym.languages.runner import TestRunner
from repairgym.patches.changes import Tree
from repairgym.task import Recipe

_JDKS = (
    (8, datetime.date.min, 0),
    (11, datetime.date(2018, 9, 25), 6),
    (17, datetime.date(2021, 9, 14), 7),
)
"""Each JDK with its first day, and the oldest release that it compiles for. Later ones serve if asked for."""
_LATER_JDKS = (21, 25)
_MAVEN_3_9 = datetime.date(2023, 2, 1)
_GRADLES = {5: ("5.6", 8, 11), 6: ("6.8", 8, 11), 7: ("7.4", 8, 17), 8: ("8.11", 8, 21), 9: ("9", 17, 25)}
"""By the wrapper's major version: conda-forge's release, and the JDKs that it runs on."""
_LEFT_OUT = r"include|lib/jvm/(jmods|demo|man|lib/src\.zip)|src\.zip|share/(gir-1\.0|locale|cups)|lib/.*\.a"
_HOOK = re.compile(
    r"(^|/)(\.mvn|\.gradle)(/|$)|(^|/)junit-platform\.properties$"
    r"|META-INF/services/(org\.junit|org\.testng|org\.apache\.maven\.surefire)"
)
_PRODUCT = re.compile(r"(^|/)(target|build/(classes|resources|test-results|generated|tmp))(/|$)")
_GRADLE_SETTINGS = re.compile(
    r"\.gradle(\.kts)?$|(^|/)(gradle\.properties$|buildSrc/)|^(gradle|build-logic)/"
)
_TEST_LIBRARY = re.compile(
    r"(junit|com\.google\.common\.truth|org\.(junit|opentest4j|testng|hamcrest|assertj))\."
)
"""A project's classes come before the jars, so one in these packages could stand in for an assertion."""
_STEERING = ("parent", "modules", "properties", "build", "profiles")
_GRAMMAR = Grammar(
    module="tree_sitter_java",
    definitions=frozenset(
        f"{kind}_declaration"
        for kind in ("class", "interface", "enum", "record", "annotation_type", "method", "constructor")
    ),
    comments=frozenset({"line_comment", "block_comment"}),
    verbatim=frozenset({"string_literal", "character_literal"}),
)


def _jdk(levels: set[int], date: datetime.date) -> int:
    usual = max(
        jdk for jdk, since, oldest in _JDKS if since <= date and oldest <= min(levels, default=oldest)
    )
    needed = max({usual, *levels})
    return next((jdk for jdk in (*(x[0] for x in _JDKS), *_LATER_JDKS) if jdk >= needed), needed)


def _flattened(element: ElementTree.Element) -> list[tuple[str, str, int, object]]:
    return [(x.tag, (x.text or "").strip(), len(x), sorted(x.attrib.items())) for x in element.iter()]


class Java(Language):
    name = "java"
    suffixes = (".java",)
    grammars = dict.fromkeys(suffixes, _GRAMMAR)
    build_products = (
        *("target/", "build/", "!**/src/**/target/", "!**/src/**/build/", ".gradle/"),
        *("*.class", "hs_err_pid*.log", "*.orig", "*.rej"),
    )
    builds_by_time = True

    def recognises(self, files: Tree) -> bool:
        return any(name in files for name in (POM, *GRADLE_SCRIPTS))

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        date = given.date or date
        jdk = _jdk(project.levels(files), date)
        if project.uses_maven(files):
            tool, install = f"maven=3.{8 if date < _MAVEN_3_9 else 9}", "online mvn test-compile"
        else:
            release, oldest, newest = _GRADLES[min(max(project.gradle_major(files) or 8, 5), 9)]
            jdk = min(max(jdk, oldest), newest)
            tool, install = f"gradle={release}", "online gradle testClasses fetchForTests"
        return self.filled(given, Recipe(toolchain=(f"openjdk={jdk}", tool), date=date, install=(install,)))

    def build_plan(self, recipe: Recipe, files: Tree) -> BuildPlan:
        """Plan the build. Gradle's scripts may read any file, so it fetches only in `install`."""
        is_maven = POM in files
        manifests = (x for x in files if posixpath.basename(x) == POM or x.startswith(".mvn/"))
        is_warm = any(command.startswith("online ") for command in recipe.install or ())
        warm = [*project.MAVEN, "test-compile"] if is_maven else [*project.GRADLE, "testClasses"]
        return BuildPlan(
            env=project.ENV,
            left_out=_LEFT_OUT,
            prepare=project.PREPARE,
            manifests=tuple(manifests) if is_maven else (),
            fetch=project.maven_fetch(files) if is_maven else "",
            warm="" if is_warm else shlex.join(warm),
            aged_caches=(project.GRADLE_HOME,),
        )

    def network_env(self, ca_file: str) -> dict[str, str]:
        return project.network_env()

    def relayed(self, env: Mapping[str, str], relay: str) -> Relayed:
        return project.relayed(env, relay)

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        return (Maven if project.uses_maven(files) else Gradle)(recipe, files)

    def is_named_like_a_test(self, path: str) -> bool:
        return project.is_named_like_a_test(path)

    def is_test(self, path: str) -> bool:
        return bool(TEST_FOLDER.search(path)) or self.is_named_like_a_test(path)

    def is_source(self, path: str) -> bool:
        return super().is_source(path) and not _GRADLE_SETTINGS.search(path)

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        found = {path[: at.end()] for path in (*files, *hidden_tests) if (at := TEST_FOLDER.search(path))}
        return (*found, "src/test/")

    def is_hook(self, path: str) -> bool:
        """Count a build's products as hooks too, since a patch could bring classes and reports of its own."""
        return bool(_HOOK.search(path) or _PRODUCT.search(f"/{path}".partition("/src/")[0]))

    def holds_runner_settings(self, path: str) -> bool:
        return (
            path.endswith(".java") or posixpath.basename(path) == POM or bool(_GRADLE_SETTINGS.search(path))
        )

    def runner_settings(self, path: str, data: bytes) -> object:
        """Extract what steers the tests: all of a Gradle script, and any plugin of a POM."""
        if path.endswith(".java") and not _GRADLE_SETTINGS.search(path):
            package = project.package_of(data)
            return package if _TEST_LIBRARY.match(f"{package}.") else ""
        if posixpath.basename(path) != POM or (pom := read_xml(data)) is None:
            return data
        for_tests = (
            x for x in pom.iter("dependency") if (x.findtext("scope") or "").strip() in ("test", "system")
        )
        return [_flattened(x) for x in (*(x for x in pom if x.tag in _STEERING), *for_tests)]
