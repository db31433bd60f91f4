"""Defines a grant: the hosts that a sandbox's relay may reach, and the logins that the host adds."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

import psutil

from repairgym.languages.interface import HOST_ALIAS

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_DISTRIBUTIONS = (
    *("deb.debian.org", "security.debian.org"),
    *("archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
)
"""These serve signed packages over plain HTTP too."""
PACKAGE_HOSTS = (
    *("pypi.org", "files.pythonhosted.org", "conda.anaconda.org", *_DISTRIBUTIONS),
    *("crates.io", "index.crates.io", "static.crates.io", "proxy.golang.org", "sum.golang.org"),
    *("registry.npmjs.org", "registry.yarnpkg.com", "repo.maven.apache.org", "repo1.maven.org"),
    *("plugins.gradle.org", "plugins-artifacts.gradle.org"),
)
REGISTRIES = (*PACKAGE_HOSTS, "github.com", "codeload.github.com")
"""The tools' default sources. A site may point their names at its cache, or leave them to its proxy."""
DOCKER_HOST_ALIAS = "host.docker.internal"
"""Docker's name for the host. Among a grant's `hosts`, it leads to the host's loopback."""
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("168.63.129.16", "192.0.0.0/24", "2001::/23")))
"""Azure's host agent, and two reserved blocks of which some Pythons call parts global."""
_UNICAST, _NAT64 = ipaddress.IPv6Network("2000::/3"), ipaddress.IPv6Network("64:ff9b::/96")
_PACKAGE_FILE = re.compile(r".*(\.(whl|egg|zip|tgz|tar(\.\w+)?|metadata|crate)|/download)")


def is_public(address: _Address, own: Iterable[_Network]) -> bool:
    """Tell whether `address` is on the internet, and outside `own`, the networks that the host is on."""
    if any(address in network for network in (*own, *_NOT_PUBLIC)):
        return False
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner, own)
        if address not in _UNICAST:
            return False
    return address.is_global and not address.is_multicast


def own_networks() -> list[_Network]:
    found = []
    for each in (x for addresses in psutil.net_if_addrs().values() for x in addresses):
        if each.family in (socket.AF_INET, socket.AF_INET6):
            address = ipaddress.ip_address(each.address.partition("%")[0])
            bits = int(ipaddress.ip_address(each.netmask)).bit_count() if each.netmask else 0
            # A tunnel's interface may claim most of the internet.
            found.append(ipaddress.ip_network((address, bits) if bits >= 8 else address, strict=False))
    return found


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|127\.[\d.]+|::1", host))


def authority(host: str, port: int) -> str:
    """Join a host and a port as a URL has them."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def endpoint(url: str) -> tuple[str, int]:
    """Return a URL's host and port. Raises ValueError if either is malformed."""
    parts = urlsplit(url)
    if not parts.hostname or not re.fullmatch(r"[\w.:-]+", parts.hostname):
        raise ValueError("the address has no host")
    return parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme, 1080)


@dataclass(frozen=True)
class Index:
    """A package index or mirror, which a sandbox may read at any address. Raises ValueError for a bad URL."""

    url: str
    login: str = field(default="", repr=False)
    """The header that the host adds, as `Name: value`."""
    verify: bool = True

    def __post_init__(self) -> None:
        endpoint(self.url)

    @property
    def is_encrypted(self) -> bool:
        return urlsplit(self.url).scheme == "https"

    @property
    def folder(self) -> str:
        return re.sub(r"/\+?simple$", "", unquote(urlsplit(self.url).path).rstrip("/")) + "/"


def login_for(indexes: Iterable[Index], path: str) -> str:
    """Choose among one server's logins. None serves the rest of that server, such as a forge's API."""
    path = unquote(path.partition("?")[0])
    if re.search(r"/\.\.(?![^/;])|\\|%2[eE]", path):
        return ""
    known = [x for x in indexes if x.login]
    if above := [x for x in known if path.startswith(x.folder)]:
        return max(above, key=lambda x: len(x.folder)).login
    return known[0].login if known and _PACKAGE_FILE.fullmatch(path) else ""


@dataclass(frozen=True)
class Grant:
    """What a sandbox may reach, besides public addresses and `REGISTRIES`."""

    indexes: tuple[Index, ...] = ()
    hosts: tuple[tuple[str, int | None], ...] = ()
    """Hosts that are open at any address, each on one port or on all."""
    proxy: str = field(default="", repr=False)
    """The user's proxy, where the environment names none."""
    certificates: str = field(default="", repr=False)
    """The authorities that the host trusts, as PEM. The default is the system's."""
    only: tuple[str, ...] | None = None
    """Patterns of names. If they are given, no other host may be reached. An index counts as PyPI."""

    def excludes(self, host: str, port: int) -> bool:
        names = (host, "pypi.org") if self.indexes_at(host, port) else (host,)
        return self.only is not None and not any(fnmatchcase(x, y) for x in names for y in self.only)

    def indexes_at(self, host: str, port: int) -> list[Index]:
        def answers(name: str, number: int) -> bool:
            return number == port and (name == host or (host == HOST_ALIAS and is_loopback(name)))

        return [x for x in self.indexes if answers(*endpoint(x.url))]

    def opens(self, host: str, port: int) -> bool:
        is_source = (host in REGISTRIES and port == 443) or (host in _DISTRIBUTIONS and port == 80)
        return is_source or not {(host, port), (host, None)}.isdisjoint(self.hosts)


class Refused(Exception):
    """The grant does not cover a request. The message has the cause and the next step."""


def public_addresses(host: str, port: int, has_proxy: bool) -> list[str]:
    """Resolve a name once. The caller connects to these addresses, so a second answer cannot differ."""
    advice = f"If builds may use it, add {authority(host, port)} to REPAIRGYM_BUILD_HOSTS."
    try:
        answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        if has_proxy:
            raise Refused(f"this machine cannot resolve it, to see that it is public. {advice}") from None
        raise
    addresses, own = list(dict.fromkeys(str(x[4][0]) for x in answers)), own_networks()
    if not all(is_public(ipaddress.ip_address(x), own) for x in addresses):
        raise Refused(f"it is neither a public address nor a configured index. {advice}")
    return addresses


def refusal_of(url: str, grant: Grant) -> str:
    """Say why a build may not reach `url`, or return an empty string if it may."""
    try:
        host, port = endpoint(url)
        if not grant.opens(host, port):
            public_addresses(host, port, has_proxy=True)
    except (Refused, ValueError) as error:
        return str(error)
    return ""
