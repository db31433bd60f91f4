"""Install repairgym into .venv at the versions in constraints.txt. Arguments go to `uv pip install`.

Needs only Python, even where a distribution has left out pip and ensurepip, as Debian does.
"""

import hashlib
import html
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON, UV = VENV / "bin/python", VENV / "bin/uv"


def fetch_pip(folder):
    """pip's wheel runs as it is, without being installed."""
    index = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX") or "https://pypi.org/simple"
    page = f"{index.rstrip('/')}/pip/"
    with urllib.request.urlopen(page) as response:
        link = re.search(r'href="([^"]*pip-25\.2-py3-none-any\.whl[^"]*)"', response.read().decode())[1]
    urllib.request.urlretrieve(urllib.parse.urljoin(page, html.unescape(link)), f"{folder}/pip.whl")
    subprocess.run([PYTHON, f"{folder}/pip.whl/pip", "install", "-q", "pip"], check=True)


def create_environment():
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    venv.create(VENV, symlinks=True, with_pip=has_ensurepip)
    if not has_ensurepip:
        with tempfile.TemporaryDirectory() as folder:
            fetch_pip(folder)
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "uv"], check=True)


def uv_environment():
    """uv does not read pip's settings, so an index or a CA bundle that is set only there is passed on."""
    env = dict(os.environ)
    listed = subprocess.run([PYTHON, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    settings = dict(re.findall(r"^[\w:]+\.([\w-]+)='(.*)'$", listed, re.MULTILINE))
    for setting, variable in (("index-url", "UV_DEFAULT_INDEX"), ("cert", "SSL_CERT_FILE")):
        if setting in settings:
            env.setdefault(variable, settings[setting])
    return env


def main(options):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("repairgym needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")
    inputs = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    stamp = VENV / f".installed-{hashlib.sha256(repr((inputs, options)).encode()).hexdigest()[:16]}"
    if stamp.exists():
        return
    print("Installing repairgym into .venv", *options, file=sys.stderr)
    try:
        if not UV.exists():
            create_environment()
        install = [UV, "pip", "install", "-q", "-p", PYTHON, "--compile-bytecode", "-c", "constraints.txt"]
        subprocess.run(
            [*install, "-e", ".", "-r", "pyproject.toml", *options],
            cwd=ROOT,
            env=uv_environment(),
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The install failed: {error}\nCheck the network and pip's index settings, and try again.")
    stamp.touch()


if __name__ == "__main__":
    main(sys.argv[1:])
