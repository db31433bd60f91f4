"""Reads the user's index, proxy and CA settings for downloads and builds. No layer stores them."""

import configparser
import os
import re
import ssl
import sys
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs

_PASSED_ON = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "uv_http_timeout", "uv_insecure_host")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE")
_LOGIN_IN_URL = re.compile(r"(?<=://)(?:[^/@:\s]*:[^/@\s]+|[^/@:\s]{16,})(?=@)")
_LOGIN_NAME = re.compile(r"(?i)(auth|token|password)$")
_SHORTEST_TOKEN = 16
"""A shorter text could be in any file by chance."""


def _pip_setting(name: str) -> str | None:
    if value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
        return value
    parser = configparser.ConfigParser(interpolation=None)
    files = [
        "/etc/pip.conf",
        Path.home() / ".pip/pip.conf",
        platformdirs.user_config_path("pip") / "pip.conf",
        Path(sys.prefix, "pip.conf"),
        os.environ.get("PIP_CONFIG_FILE", ""),
    ]
    with suppress(configparser.Error):
        parser.read(map(str, files))
    return parser.get("global", name, fallback=None)


def _uv_index() -> str | None:
    if value := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return value
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "uv/uv.toml")
    for file in (Path(os.environ.get("UV_CONFIG_FILE") or user), Path("/etc/uv/uv.toml")):
        with suppress(OSError, tomllib.TOMLDecodeError):
            settings = tomllib.loads(file.read_text("utf-8"))
            defaults = [index["url"] for index in settings.get("index", ()) if index.get("default")]
            if url := next(iter(defaults), None) or settings.get("index-url"):
                return str(url)
    return None


def package_index() -> str:
    return (_uv_index() or _pip_setting("index-url") or "https://pypi.org/simple").rstrip("/")


def ca_bundle() -> str:
    import requests.utils

    named = [*map(os.environ.get, _CA_VARIABLES), _pip_setting("cert"), ssl.get_default_verify_paths().cafile]
    return next(
        (path for path in named if path and os.path.isfile(path)), requests.utils.DEFAULT_CA_BUNDLE_PATH
    )


def masks_for(env: Mapping[str, str]) -> dict[bytes, bytes]:
    """Map each login in `env` to a mask of the same length."""
    in_urls = (os.fsencode(x) for value in env.values() for x in _LOGIN_IN_URL.findall(value))
    tokens = (os.fsencode(x) for name, x in env.items() if _LOGIN_NAME.search(name))
    masks = {b"//%s@" % login: b"//%s@" % (b"x" * len(login)) for login in in_urls}
    return masks | {token: b"x" * len(token) for token in tokens if len(token) >= _SHORTEST_TOKEN}


def sandbox_env(ca_file: str) -> dict[str, str]:
    """Return the variables for a build sandbox that has a copy of the CA bundle at `ca_file`."""
    env = {name: value for name, value in os.environ.items() if name.lower() in _PASSED_ON}
    env |= dict.fromkeys(_CA_VARIABLES, ca_file)
    env["UV_DEFAULT_INDEX"] = package_index()
    if extra := os.environ.get("UV_EXTRA_INDEX_URL") or _pip_setting("extra-index-url"):
        env["UV_EXTRA_INDEX_URL"] = " ".join(extra.split())
    return env
