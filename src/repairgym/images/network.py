"""Reads the user's index, proxy and CA settings for downloads and builds, and grants them to a relay."""

import configparser
import os
import re
import ssl
import sys
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import platformdirs

from repairgym.errors import SetupError
from repairgym.languages.interface import Relayed, basic_login

if TYPE_CHECKING:
    from repairgym.sandbox.relay import Relay

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_PASSED_ON = ("uv_http_timeout", "uv_insecure_host")
_URL = re.compile(r"""(https?://)(?:([^/\s"]*)@)?([^\s"'<>]+)""", re.IGNORECASE)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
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


def proxy_env() -> dict[str, str]:
    """Return the user's proxy variables, for a backend that has a network of its own."""
    return {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}


def grant(relay: "Relay", settings: Relayed) -> dict[str, str]:
    """Add the user's indexes and their logins to a relay's grant. Return the variables, which hold none."""
    from repairgym.sandbox.grant import Index

    insecure = _hosts("UV_INSECURE_HOST")

    def index(url: re.Match[str], login: str = "") -> Index:
        user, _, password = map(unquote, (url[2] or "").partition(":"))
        try:
            is_insecure = urlsplit(plain := url[1] + url[3]).hostname in dict(insecure)
            login = login or (basic_login(user, password) if url[2] else "")
            return Index(plain, login, settings.verify and not is_insecure)
        except ValueError:  # Its text could show a part of the password.
            raise SetupError(
                "The URL of one of your package indexes or mirrors is malformed. "
                "Correct it, and write characters such as / and # in a password as %2F and %23."
            ) from None

    indexes = [index(url) for value in settings.env.values() for url in _URL.finditer(value)]
    indexes += [index(url, login) for text, login in settings.logins.items() if (url := _URL.match(text))]
    trusted = relay.grant.certificates or Path(ca_bundle()).read_text("ascii", "ignore")
    relay.grant = replace(
        relay.grant,
        indexes=tuple(dict.fromkeys([*relay.grant.indexes, *indexes])),
        hosts=tuple(_hosts("REPAIRGYM_BUILD_HOSTS")),
        proxy=settings.proxy or relay.grant.proxy,
        certificates="\n".join(dict.fromkeys(_CERTIFICATE.findall(trusted + settings.certificates))),
    )
    return {name: _URL.sub(r"\1\3", value) for name, value in settings.env.items()} | dict(settings.fixed)


def refusal_of(url: str) -> str:
    """Judge an address that a repository chose for the host to fetch, as a relay would judge it."""
    from repairgym.sandbox import grant as rules

    return rules.refusal_of(url, rules.Grant(hosts=tuple(_hosts("REPAIRGYM_BUILD_HOSTS"))))


def _hosts(variable: str) -> list[tuple[str, int | None]]:
    """Read a variable that lists `HOST`, `HOST:PORT` or URLs, with spaces or commas between them."""
    words = os.environ.get(variable, "").replace(",", " ").split()
    try:
        return [(x.hostname or "", x.port) for x in (urlsplit(y if "//" in y else f"//{y}") for y in words)]
    except ValueError as error:
        raise SetupError(f"{variable} is malformed ({error}). List each as HOST or HOST:PORT.") from None
