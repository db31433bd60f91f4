"""Reads a Java repository's build tool and test classes, and sets Maven or Gradle up to work offline."""

import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

from repairgym.errors import SetupError
from repairgym.languages.documents import read_xml
from repairgym.languages.interface import Relayed, basic_login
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
    """Read a source's package as the compiler does, whatever comments and escapes lie in the way."""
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
    """Give the path and source of the canary `zzzz.NAME`, in the framework of one module's tests."""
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
    """Find the releases of Java that the build files compile for."""
    paths = (
        x for x in files if posixpath.basename(x) in (POM, *GRADLE_SCRIPTS) and not TEST_FOLDER.search(x)
    )
    return {level for path in paths for x in _LEVEL.findall(files[path].data) if (level := int(x)) >= 4}


def gradle_major(files: Tree) -> int | None:
    wrapper = files.get("gradle/wrapper/gradle-wrapper.properties")
    found = wrapper and re.search(rb"gradle-(\d\d?)\.", wrapper.data)
    return int(found[1]) if found else None


# Scripts for the time when an image is built


GRADLE_HOME = "/opt/gradle-home"
_REPOSITORY, _DEBIANS = "/opt/maven-repository", "/usr/share/maven-repo"
_QUICK_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
ENV = {"MAVEN_OPTS": _QUICK_START, "GRADLE_OPTS": _QUICK_START, "GRADLE_USER_HOME": GRADLE_HOME}
_CHECKS = ("checkstyle", "enforcer", "jacoco", "license", "pmd", "rat", "spotbugs", "spotless.check")
MAVEN = ("mvn", "-B", "-fae", "-Danimal.sniffer.skip", *(f"-D{check}.skip" for check in _CHECKS))
"""Checks of style and licence would refuse the canary, and say nothing of a fix."""
GRADLE = ("gradle", "--no-daemon", "--console=plain", "--continue")
_USER_SETTINGS = "REPAIRGYM_MAVEN_SETTINGS"

_OFFLINE_SETTINGS = (
    f"<settings><localRepository>{_REPOSITORY}</localRepository><offline>true</offline></settings>"
)
_DEBIAN_SETTINGS = f"""<settings><mirrors><mirror>
<id>debian</id><mirrorOf>*</mirrorOf><url>file://{_DEBIANS}</url>
</mirror></mirrors></settings>"""
_GRADLE_PROPERTIES = f"""org.gradle.daemon=false
org.gradle.jvmargs=-Xmx2g {_QUICK_START}
org.gradle.workers.max=4
org.gradle.vfs.watch=false"""
_GRADLE_INIT = f"""
gradle.startParameter.offline = !System.getenv('ONLINE')
allprojects {{ project ->
  if (new File('{_DEBIANS}').exists()) {{
    repositories.withType(MavenArtifactRepository).all {{ it.url = 'file://{_DEBIANS}' }}
  }}
  task('fetchForTests').doLast {{ project.configurations.findByName('testRuntimeClasspath')?.resolve() }}
}}"""
# Java reads no file of PEM certificates.
_TRUST = """
import java.io.*;
import java.security.KeyStore;
import java.security.cert.*;

class Trust {
  public static void main(String[] files) throws Exception {
    KeyStore store = KeyStore.getInstance("JKS");
    store.load(null, null);
    for (Certificate one : CertificateFactory.getInstance("X.509").generateCertificates(System.in)) {
      store.setCertificateEntry("ca" + store.size(), one);
    }
    store.store(new FileOutputStream(files[0]), "public".toCharArray());
  }
}"""
_ONLINE = rf"""#!/bin/bash
# online mvn|gradle ARGUMENT...: for builds. Only a failed download fails it, not the project's code.
tool=$1
shift
sed -n '/-----BEGIN CERT/,/-----END CERT/p' "$SSL_CERT_FILE" |
  java {_QUICK_START} -cp /opt/trust Trust /tmp/trust || exit
options=(-Djavax.net.ssl.trustStore=/tmp/trust -Djavax.net.ssl.trustStorePassword=public)
if [ "$tool" = mvn ]; then
  [ ! -d {_DEBIANS} ] || {_USER_SETTINGS}={shlex.quote(_DEBIAN_SETTINGS)}
  printf %s "${_USER_SETTINGS}" > /tmp/settings.xml
  export MAVEN_OPTS="$MAVEN_OPTS ${{options[*]}}"
  command=({shlex.join(MAVEN)} -s /tmp/settings.xml -Dmaven.repo.local={_REPOSITORY})
else
  if [[ ${{https_proxy:-$HTTPS_PROXY}} =~ ([^/@:]+):([0-9]+)/?$ ]]; then
    options+=("-Dhttps.proxyHost=${{BASH_REMATCH[1]}}" "-Dhttps.proxyPort=${{BASH_REMATCH[2]}}")
  fi
  command=({shlex.join(GRADLE)} "${{options[@]}}")
fi
env -u {_USER_SETTINGS} ONLINE=1 "${{command[@]}}" "$@" > /tmp/online.log 2>&1
status=$?
# These name the mirror, and Maven would use no file without it.
find {_REPOSITORY} \( -name _remote.repositories -o -name '*.lastUpdated' \
  -o -name resolver-status.properties \) -delete
find {_REPOSITORY} -name 'maven-metadata-*.xml' ! -name '*-local.xml' ! -name '*-central.xml' \
  -exec sh -c 'mv "$0" "${{0%/*}}/maven-metadata-central.xml"' {{}} \;
rm -rf {GRADLE_HOME}/daemon
[ "$status" != 127 ] || {{ cat /tmp/online.log; exit 127; }}
: "${{FATAL:=Could not (transfer|resolve|find (artifact|[^ ]+:)|GET)|not be resolved|Non-resolvable}}"
[ "$status" = 0 ] || ! grep -aE -m 8 "$FATAL" /tmp/online.log
"""


def _writing(files: dict[str, str]) -> str:
    return "\n".join(
        f"mkdir -p ./{shlex.quote(posixpath.dirname(path))}\n"
        f"printf %s {shlex.quote(text)} > ./{shlex.quote(path)}"
        for path, text in files.items()
    )


_FILES = {
    "root/.m2/settings.xml": _OFFLINE_SETTINGS,
    f"{GRADLE_HOME}/gradle.properties": _GRADLE_PROPERTIES,
    f"{GRADLE_HOME}/init.d/offline.gradle": _GRADLE_INIT,
    "opt/trust/Trust.java": _TRUST,
    "usr/local/bin/online": _ONLINE,
}
PREPARE = f"""cd /
{_writing(_FILES)}
mkdir -p {_REPOSITORY}
chmod +x /usr/local/bin/online
javac /opt/trust/Trust.java"""


def maven_fetch(files: Tree) -> str:
    """Give the script that fetches Maven's dependencies.

    Surefire fetches its part for a framework only when it has a test to run, so each module gets one.
    """
    modules = by_module(java_tests(files)).values()
    stubs = dict(failing_class(files, tests, "FetchTest") for tests in modules)
    return f"""
cp -r . /tmp/manifests
cd /tmp/manifests
{_writing(stubs)}
FATAL='Could not transfer' online mvn test -Dmaven.test.failure.ignore -DfailIfNoTests=false"""


def network_env() -> dict[str, str]:
    """Pass on the mirrors with their logins, and the proxies, from the user's Maven settings."""
    file, kept, data = Path.home() / ".m2/settings.xml", ElementTree.Element("settings"), b"<settings/>"
    with suppress(OSError):
        data = file.read_bytes()
    if (settings := read_xml(data)) is None:
        raise SetupError(
            f"{file} is not XML that Maven's mirrors can be read from. Correct it, or move it away."
        )
    kept.extend([*settings.findall("mirrors"), *settings.findall("proxies")])
    mirrors = {x.findtext("id") for x in settings.findall("mirrors/mirror")}
    logins = [x for x in settings.findall("servers/server") if x.findtext("id") in mirrors]
    ElementTree.SubElement(kept, "servers").extend(logins)
    return {_USER_SETTINGS: ElementTree.tostring(kept, "unicode")}


def relayed(env: Mapping[str, str], relay: str) -> Relayed:
    """Keep Maven's logins and proxies on the host. Java reads no `https_proxy`, so name the relay for it."""

    def text(element: ElementTree.Element, name: str) -> str:
        written = (element.findtext(name) or "").strip()
        return re.sub(r"\$\{env\.(\w+)\}", lambda x: os.environ.get(x[1], ""), written)

    settings, kept = ElementTree.fromstring(env[_USER_SETTINGS]), ElementTree.Element("settings")
    servers, logins = {text(x, "id"): x for x in settings.findall("servers/server")}, {}
    for mirror in settings.findall("mirrors/mirror"):
        url, server = text(mirror, "url"), servers.get(text(mirror, "id"), ElementTree.Element("server"))
        if text(mirror, "blocked") != "true":
            user = text(server, "username")
            logins[url] = basic_login(user, text(server, "password")) if user else ""
            for header in server.findall("configuration/httpHeaders/property"):
                if re.search(r"(?i)auth|token|key", name := text(header, "name")):
                    logins[url] = f"{name}: {text(header, 'value')}"
        for element in mirror.findall("url"):
            element.text = re.sub(r"://[^/]*@", "://", url, count=1)
    proxy = ""
    for each in (x for x in settings.findall("proxies/proxy")[::-1] if text(x, "active") != "false"):
        login = ":".join(quote(text(each, x), safe="") for x in ("username", "password"))
        proxy = f"http://{login}@{text(each, 'host')}:{text(each, 'port') or 8080}"
    kept.extend(settings.findall("mirrors"))
    proxies, address, options = ElementTree.SubElement(kept, "proxies"), urlsplit(relay), []
    for scheme in ("http", "https"):
        ours = {"id": scheme, "protocol": scheme, "host": address.hostname, "port": address.port}
        entry = ElementTree.SubElement(proxies, "proxy")
        for name, value in ours.items():
            ElementTree.SubElement(entry, name).text = str(value)
        options += [f"-D{scheme}.proxyHost={address.hostname}", f"-D{scheme}.proxyPort={address.port}"]
    fixed = {_USER_SETTINGS: ElementTree.tostring(kept, "unicode"), "JAVA_TOOL_OPTIONS": " ".join(options)}
    return Relayed(fixed=fixed, logins=logins, proxy=proxy)
