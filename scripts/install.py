"""Install repairgym into .venv at the versions in constraints.txt. Each argument is an extra or a group.

Needs only Python, even where a distribution has left out pip and ensurepip, as Debian does.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON, UV = VENV / "bin/python", VENV / "bin/uv"
GROUPS = ("dev", "fuzz")


def check_version():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("repairgym needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")
    if PYTHON.exists():
        present = re.search(r"^version\w* = (\d+\.\d+)", (VENV / "pyvenv.cfg").read_text(), re.MULTILINE)[1]
        wanted = f"{sys.version_info.major}.{sys.version_info.minor}"
        if present != wanted:
            sys.exit(f".venv has Python {present}, not {wanted}. Remove .venv, or leave out PYTHON.")


def install_debians_pip(folder):
    """With package lists of our own, apt needs no root. pip's wheel runs as it is."""
    (folder / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    # A source that does not answer matters only if the download then fails.
    subprocess.run([*apt, "update"], capture_output=True, check=False)
    subprocess.run([*apt, "download", "python3-pip-whl"], cwd=folder, capture_output=True, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "unpacked"], check=True)
    [wheel] = folder.glob("unpacked/usr/share/python-wheels/pip-*.whl")
    subprocess.run([PYTHON, wheel / "pip", "install", "-q", "--no-compile", wheel], check=True)


def create_environment():
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    venv.create(VENV, clear=not PYTHON.exists(), symlinks=True, with_pip=has_ensurepip)
    if not has_ensurepip:
        try:
            with tempfile.TemporaryDirectory() as folder:
                install_debians_pip(Path(folder))
        except (OSError, subprocess.CalledProcessError):
            sys.exit(f"{sys.executable} has no pip, and apt gave none. Install python3-venv, and try again.")
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "uv"], check=True)


def uv_environment(python):
    """uv does not read pip's settings, so an index or a CA bundle that is set only there is passed on."""
    env = dict(os.environ)
    listed = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    settings = dict(re.findall(r"^[\w:]+\.([\w-]+)='(.*)'$", listed, re.MULTILINE))
    for setting, variable in (("index-url", "UV_DEFAULT_INDEX"), ("cert", "SSL_CERT_FILE")):
        if setting in settings:
            env.setdefault(variable, settings[setting])
    return env


def install(parts):
    if not (PYTHON.exists() and UV.exists()):
        create_environment()
    options = [f"--group={part}" if part in GROUPS else f"--extra={part}" for part in parts]
    # Tests import a small share of what they install, and compile it as they do.
    if "dev" not in parts:
        options.append("--compile-bytecode")
    project = ["-c", "constraints.txt", "-e", ".", "-r", "pyproject.toml"]
    command = [UV, "pip", "install", "-q", "--python", PYTHON, *project, *options]
    subprocess.run(command, cwd=ROOT, env=uv_environment(PYTHON), check=True)


def main(parts):
    check_version()
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest, stamp = hashlib.sha256(inputs).hexdigest(), VENV / ".installed"
    installed = stamp.read_text().split() if stamp.exists() and PYTHON.exists() else []
    if {digest, *parts} <= set(installed):
        return
    print("Installing into .venv:", ", ".join(["repairgym", *parts]), file=sys.stderr)
    try:
        install(parts)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The install failed: {error}\nCheck the network and pip's index settings, and try again.")
    stamp.write_text(" ".join({digest, *parts, *(installed if digest in installed else ())}))


if __name__ == "__main__":
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # `make -j` may ask for two installs at once.
        main(sys.argv[1:])
