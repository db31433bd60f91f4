"""Running skopeo, which speaks to registries with the user's own logins, certificates and proxies."""

import logging
import os
import re
import shutil
from pathlib import Path
from time import sleep

from repairgym.errors import BuildError, SetupError
from repairgym.images import network
from repairgym.store.conda import architecture
from repairgym.store.disk import blame_full_disk
from repairgym.store.programs import fetch_program, version_of
from repairgym.store.tether import run_tethered

log = logging.getLogger(__name__)

OLDEST = (1, 6)
PAUSES: tuple[float, ...] = (2, 10, 45)
"""Seconds before each further try. After a 429, skopeo has already waited and asked again itself."""
REBUILD = "or build the task from source with --rebuild"
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")
_PASSING = (
    r"toomanyrequests|too many requests|(status( code)?|StatusCode|from registry):? (429|5\d\d)\b"
    r"|connection reset|unexpected EOF"
)
_CAUSES = {
    r"no image found in (manifest list|image index)": "It is for another processor. Use a matching machine",
    r"x509|tls: failed to verify": "The registry's certificate is not trusted. Set SSL_CERT_FILE to your CA",
    r"dial tcp|no such host|proxyconnect|pinging container registry|i/o timeout|deadline exceeded": (
        "The registry cannot be reached. Check the network and proxy settings"
    ),
    r"unauthorized|denied|authentication required|forbidden|invalid username": (
        "Access is refused, or there is no such image. Check its name, run `skopeo login` or `docker login`"
    ),
    r"manifest unknown|name unknown|not found|no such file|no descriptor found|StatusCode: 404": (
        "There is no such image. Check its name"
    ),
}


class RegistryBusy(BuildError):
    """A registry kept limiting or failing our requests. Try again later."""

    retryable = True


def find_skopeo() -> str:
    """The machine's own if it is new enough, else conda-forge's."""
    if (program := shutil.which("skopeo")) and version_of(program) >= OLDEST:
        return program
    try:
        return fetch_program("skopeo", "skopeo>=1.15", "skopeo")
    except (BuildError, SetupError) as error:
        raise SetupError(
            "Pulling an image needs skopeo 1.6 or later, and it could not be fetched. "
            f"Install skopeo, or `docker pull` the image first. ({error})"
        ) from error


def run_skopeo(arguments: list[str], folder: Path) -> bytes:
    """skopeo's output. It runs in `folder`, and keeps its temporary files there."""
    policy = next(filter(os.path.isfile, map(os.path.expanduser, _POLICIES)), None)
    command = [
        *(find_skopeo(), f"--policy={policy}" if policy else "--insecure-policy", f"--tmpdir={folder}"),
        *("--override-os=linux", f"--override-arch={architecture()}", *arguments),
    ]
    pauses = list(PAUSES)
    while (done := run_tethered(command, folder, _env(folder))).returncode:
        said = _last_words(done.stderr)
        blame_full_disk(said, folder)
        words = re.sub(r"[\w.:-]{2,}/\S+", "", said)  # An image's name may hold any word.
        if not re.search(_PASSING, words, re.IGNORECASE):
            causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, words, re.IGNORECASE))
            raise BuildError(f"{next(causes, 'Try again')}, {REBUILD}. (skopeo: {said})")
        limited = re.search(r"too ?many ?requests|\b429\b", words, re.IGNORECASE)
        cause = "The registry limits our requests (429)" if limited else "The registry is failing"
        if not pauses:
            raise RegistryBusy(f"{cause}. Try later, log in to it, {REBUILD}. (skopeo: {said})")
        log.warning("%s; trying again in %g s.", cause, pauses[0])
        sleep(pauses.pop(0))
    return done.stdout


def _env(folder: Path) -> dict[str, str]:
    env = {"SSL_CERT_FILE": network.ca_bundle(), **os.environ}
    # Without this variable skopeo looks for logins there, and fails where only root may look.
    if not os.access(f"/run/containers/{os.getuid()}", os.R_OK):
        env.setdefault("XDG_RUNTIME_DIR", str(folder))
    return env


def _last_words(stderr: bytes) -> str:
    text = stderr.decode(errors="replace").strip()
    text = text.rpartition("level=fatal msg=")[2].replace('\\"', "'").replace("\\n", " ").strip('"')
    return " ".join(text.split())[-600:] or "it ended without a message"
