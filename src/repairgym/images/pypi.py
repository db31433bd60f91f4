"""Downloads a source release through the simple index API, without unpacking it."""

import datetime
import hashlib
import html
import logging
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urldefrag, urljoin

import requests
from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename
from packaging.version import InvalidVersion, Version
from requests.adapters import HTTPAdapter, Retry

from repairgym.errors import BuildError, InputError, SourceUnavailable
from repairgym.images import network

log = logging.getLogger(__name__)
_SOURCE = re.compile(r"pypi:([A-Za-z0-9][\w.-]*)==([\w.!+-]+)(?:#sha256=([0-9a-f]{64}))?")
_JSON = "application/vnd.pypi.simple.v1+json"


@dataclass(frozen=True)
class Release:
    filename: str
    archive: bytes
    uploaded: datetime.date | None


def releases(name: str, oldest: str | None, newest: str | None) -> dict[str, str]:
    """List each version's `source`, oldest first. Pre-releases and yanked ones count only if named."""
    try:
        ends = [Version(text) for text in (oldest, newest) if text]
    except InvalidVersion as error:
        raise InputError(f"pypi:{name}: {error}. Write a version such as 1.2.0.") from None
    found: dict[Version, str] = {}
    for file in _files(_page(name, name)):
        version = _sdist_version(file["filename"])
        if version and (version in ends or not (version.is_prerelease or file.get("yanked"))):
            sha256 = file["hashes"].get("sha256")
            found.setdefault(version, f"pypi:{name}=={version}" + (f"#sha256={sha256}" if sha256 else ""))
    if not found:
        raise InputError(f"{name} has no source releases. Use its git URL.")
    if missing := [version for version in ends if version not in found]:
        latest = ", ".join(map(str, sorted(found)[-8:]))
        raise InputError(f"{name} has no source release {missing[0]}. Its latest are {latest}.")
    if ends != sorted(ends):
        raise InputError(f"{name} {oldest} is later than {newest}. Write the older release first.")
    return {str(x): found[x] for x in sorted(found) if not ends or ends[0] <= x <= ends[-1]}


def download(source: str) -> Release:
    name, version, sha256 = _parse(source)
    log.info("Downloading %s %s", name, version)
    page = _page(name, f"{name} {version}")
    matches = [file for file in _files(page) if _sdist_version(file["filename"]) == version]
    if not matches:
        raise BuildError(f"{name} has no source release {version}. Name another version, or use its git URL.")
    file = min(matches, key=lambda file: file["hashes"].get("sha256") != sha256)
    archive = _get(urljoin(page.url, file["url"]), f"{name} {version}").content
    expected, actual = sha256 or file["hashes"].get("sha256"), hashlib.sha256(archive).hexdigest()
    if expected and actual != expected:
        raise BuildError(
            f"{file['filename']} has SHA-256 {actual}, not {expected}. Check the task and the index."
        )
    uploaded = file.get("upload-time")
    return Release(
        file["filename"], archive, datetime.date.fromisoformat(uploaded[:10]) if uploaded else None
    )


def _page(name: str, wanted: str) -> requests.Response:
    return _get(f"{network.package_index()}/{canonicalize_name(name)}/", wanted, f"{_JSON}, text/html;q=0.1")


def _get(url: str, wanted: str, accept: str = "*/*") -> requests.Response:
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            retry = Retry(total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        try:
            response = session.get(url, headers={"Accept": accept}, verify=network.ca_bundle(), timeout=120)
            response.raise_for_status()
        except requests.RequestException as error:
            # The error's own text would show an index password.
            answer = error.response
            cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
            raise SourceUnavailable(
                f"{wanted} could not be fetched from the package index ({cause}). "
                "Check the name, the network, and pip's or uv's index settings."
            ) from None
    return response


def _parse(source: str) -> tuple[str, Version, str | None]:
    try:
        if found := _SOURCE.fullmatch(source):
            return found[1], Version(found[2]), found[3]
    except InvalidVersion:
        pass
    raise InputError(f"The source {source!r} is malformed. Write it as pypi:NAME==VERSION.")


def _files(page: requests.Response) -> list[dict[str, Any]]:
    if page.headers.get("Content-Type", "").startswith(_JSON):
        return list(page.json()["files"])
    links = [urldefrag(html.unescape(link)) for link in re.findall(r"""href=["']([^"']+)""", page.text)]
    return [
        {"filename": url.rpartition("/")[2], "url": url, "hashes": dict([fragment.partition("=")[::2]])}
        for url, fragment in links
    ]


def _sdist_version(filename: str) -> Version | None:
    try:
        return parse_sdist_filename(filename)[1]
    except (InvalidSdistFilename, InvalidVersion):
        return None
