"""What a Java repository's files say: its build tool, its test classes, and the JDK that it asks for."""

import posixpath
import re
from dataclasses import dataclass

from repairgym.patches.changes import Tree

POM = "pom.xml"
GRADLE_SCRIPTS = ("build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts")
TEST_FOLDER = re.compile(r"(?<![^/])(src/(test\w*|it|\w+Test)|^tests?)/")
_TEST_NAME = re.compile(r"(Test\w+|\w+(Test|Tests|TestCase))\.java")
_ESCAPE = re.compile(rb"\\u++([0-9a-fA-F]{4})")
_COMMENT = re.compile(rb"//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LEVEL = re.compile(
    rb"(?:<(?:maven\.compiler\.)?(?:source|release|testRelease)>|<(?:java|jdk)\.version>|JavaLanguageVersion\.of\("
    rb"|(?:sourceCompatibility|JavaVersion|release)\s*=\s*(?:JavaVersion\.VERSION_)?['\"]?)\s*(?:1[._])?(\d\d?)\b"
)
_FRAMEWORKS = {
    b"org.junit.jupiter": ("@org.junit.jupiter.api.Test", "org.junit.jupiter.api.Assertions", ""),
    b"org.testng": ("@org.testng.annotations.Test", "org.testng.Assert", ""),
    b"org.junit": ("@org.junit.Test", "org.junit.Assert", ""),
    b"junit.framework": ("", "junit.framework.Assert", " extends junit.framework.TestCase"),
}
_FAILING = """package zzzz;

/** Shows that a failure gets reported. */
public class {name}{parent} {{
  {annotation}
  public void testMustFail() {{
    {assertions}.assertEquals("This test", "is meant to fail.");
  }}
}}
"""


@dataclass(frozen=True)
class JavaTest:
    """A file among the tests."""

    path: str
    name: str
    """Its class, with the package."""
    source_root: str
    module: str


def uses_maven(files: Tree) -> bool:
    return POM in files or not any(name in files for name in GRADLE_SCRIPTS)


def is_named_like_a_test(path: str) -> bool:
    return "src/main/" not in path and bool(_TEST_NAME.fullmatch(posixpath.basename(path)))


def package_of(source: bytes) -> str:
    """As the compiler reads it, whatever comments and escapes lie in the way."""
    text = _COMMENT.sub(b"", _ESCAPE.sub(lambda x: bytes([min(int(x[1], 16), 255)]), source))
    first = re.sub(rb"[^\w.]", b"", text.partition(b";")[0]).decode()
    return first.removeprefix("package") if first.startswith("package") else ""


def java_tests(files: Tree) -> dict[str, JavaTest]:
    paths, found = set(files), {}
    for path in sorted(x for x in paths if x.endswith(".java") and "/resources/" not in x):
        if not (folder := TEST_FOLDER.search(path)):
            continue
        parts = list(filter(None, package_of(files[path].data).split(".")))
        root = posixpath.dirname(path).removesuffix("".join(f"/{part}" for part in parts))
        name = ".".join([*parts, posixpath.basename(path).removesuffix(".java")])
        found[path] = JavaTest(path, name, root, path[: folder.start()].rstrip("/") or ".")
    return found


def failing_class(files: Tree, beside: list[JavaTest], name: str) -> tuple[str, str]:
    """The path and source of `zzzz.NAME`, in the framework of one module's tests."""
    sources = [files[test.path].data for test in beside]
    used = next((x for x in _FRAMEWORKS if any(x in source for source in sources)), b"org.junit")
    annotation, assertions, parent = _FRAMEWORKS[used]
    source = _FAILING.format(name=name, parent=parent, annotation=annotation, assertions=assertions)
    root = min((x.source_root for x in beside), key=lambda x: (not x.endswith("src/test/java"), len(x)))
    return f"{root}/zzzz/{name}.java", source


def by_module(tests: dict[str, JavaTest]) -> dict[str, list[JavaTest]]:
    found: dict[str, list[JavaTest]] = {}
    for test in tests.values():
        found.setdefault(test.module, []).append(test)
    return found


def levels(files: Tree) -> set[int]:
    """The releases of Java that the build files compile for."""
    paths = (
        x for x in files if posixpath.basename(x) in (POM, *GRADLE_SCRIPTS) and not TEST_FOLDER.search(x)
    )
    return {level for path in paths for x in _LEVEL.findall(files[path].data) if (level := int(x)) >= 4}


def gradle_major(files: Tree) -> int | None:
    wrapper = files.get("gradle/wrapper/gradle-wrapper.properties")
    found = wrapper and re.search(rb"gradle-(\d\d?)\.", wrapper.data)
    return int(found[1]) if found else None
