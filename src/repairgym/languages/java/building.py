"""Scripts that set Maven and Gradle up to work offline, and fetch for them while an image is built."""

import posixpath
import shlex
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from repairgym.errors import SetupError
from repairgym.languages.documents import read_xml
from repairgym.languages.java import projects
from repairgym.patches.changes import Tree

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
    """Surefire fetches its part for a framework only when it has a test to run, so each module gets one."""
    modules = projects.by_module(projects.java_tests(files)).values()
    stubs = dict(projects.failing_class(files, tests, "FetchTest") for tests in modules)
    return f"""
cp -r . /tmp/manifests
cd /tmp/manifests
{_writing(stubs)}
FATAL='Could not transfer' online mvn test -Dmaven.test.failure.ignore -DfailIfNoTests=false"""


def network_env() -> dict[str, str]:
    """Of the user's settings, the mirrors with their logins, and the proxies."""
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
