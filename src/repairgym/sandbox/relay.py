"""Implements the relay: an HTTP proxy on a sandbox's loopback, and that sandbox's only way out.

The guest only passes bytes on. Each request is judged here, on the host, against a `Grant`. The relay follows
no redirect, so the next address is judged like the first. A harness's relay hands connections to the gateway.
Unless a Harbor task lets its agent fetch packages, that relay is confined, and is no proxy.
"""

import http.client
import re
import secrets
import selectors
import socket
import ssl
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cache, lru_cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar
from urllib.parse import urlsplit

import requests.utils
import socks
import urllib3
from pydantic import BaseModel
from urllib3.contrib.socks import SOCKSProxyManager

from repairgym.files import content_key
from repairgym.languages.interface import HOST_ALIAS
from repairgym.sandbox.grant import (
    DOCKER_HOST_ALIAS,
    Grant,
    Refused,
    authority,
    endpoint,
    is_loopback,
    login_for,
    public_addresses,
)
from repairgym.sandbox.guest import wire
from repairgym.sandbox.guest.streams import CHUNK, MOST_STREAMS, STOP, Streams
from repairgym.sandbox.protocol import HOSTNAME, Sandbox
from repairgym.store import programs
from repairgym.store.home import Store
from repairgym.store.layers import Layer, Member

if TYPE_CHECKING:
    import trustme

_Reached = TypeVar("_Reached")

# The relay of one sandbox.

_CONNECT_SECONDS, _READ_SECONDS = 30, 600
_LONGEST_WAIT = 0.02
_CONFINED_WAITS = 0.002, 0.25
"""A harness is silent while the model samples, and many of them wait at once."""
_MOST_NOTES = 5
_OWN_REQUEST = re.compile(rb"[A-Z]+ (http://127\.0\.0\.1:%d)?/" % wire.RELAY_PORT)
_FAULTS = (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError)
_relays: "weakref.WeakValueDictionary[bytes, Relay]" = weakref.WeakValueDictionary()


def _first_line(connection: socket.socket) -> bytes:
    """Look at the start of a request, and leave it to be read. Clients send its first line in one piece."""
    return connection.recv(64, socket.MSG_PEEK)


def relay_of(sandbox: Sandbox) -> "Relay | None":
    """Find a sandbox's relay, through any wrapper. A backend that has a network of its own gives None."""
    try:
        return _relays.get(sandbox.read(wire.RELAY_NAME))
    except OSError:
        return None


class Destination(Protocol):
    """The server behind a relay's own address. Any thread may call it."""

    def accept(self, connection: socket.socket) -> None: ...

    def must_stop(self) -> bool:
        """Tell whether the running command is to be ended, as at its time limit."""


class Relay:
    address = f"http://127.0.0.1:{wire.RELAY_PORT}"
    """The relay's URL inside its sandbox."""

    def __init__(self) -> None:
        self.grant, self.guest_module = Grant(), socket_module()
        self.name = secrets.token_hex().encode()
        self.own_names: tuple[str, ...] = (HOSTNAME,)
        """The names that the sandbox resolves itself, which are not for the relay."""
        self.refusals: list[str] = []
        """The first requests that the grant did not cover, each with its next step."""
        self.failures: list[str] = []
        """The first requests that were granted and then failed."""
        self._streams, self._newest, self._last_traffic = Streams(), 0, 0.0
        self._handlers = threading.Semaphore(2 * MOST_STREAMS)
        self._pools: dict[tuple[str, bool], urllib3.PoolManager] = {}
        self._turn = threading.Lock()
        self._is_closed = self._is_confined = False
        self._destination: Destination | None = None
        _relays[self.name] = self

    def confine(self) -> None:
        """Withdraw every grant for good. From now on connections lead to the destination, or nowhere."""
        self._is_confined = True

    def narrow(self, only: tuple[str, ...] | None) -> None:
        """Set the grant's `only`, and end the connections that the former grant let through."""
        with self._turn:
            self.grant = replace(self.grant, only=only)
            self._disconnect()

    def lead_to(self, destination: Destination | None) -> None:
        """Hand to `destination` each connection that is meant for the relay's own address."""
        self._destination = destination

    @property
    def env(self) -> dict[str, str]:
        """Return the variables that send a command's requests here."""
        if self._is_confined:
            return {}
        on_host = [*(endpoint(x.url)[0] for x in self.grant.indexes), *(x for x, _ in self.grant.hosts)]
        local = () if any(map(is_loopback, on_host)) else ("localhost", "127.0.0.1", "::1", "0.0.0.0")
        direct = ",".join((*local, *self.own_names))
        env = {"http_proxy": self.address, "https_proxy": self.address, "no_proxy": direct}
        return env | {name.upper(): value for name, value in env.items()}

    @property
    def certificate(self) -> bytes:
        """Return the authority that a sandbox must trust, if the host is to add a login inside TLS."""
        is_needed = any(
            x.is_encrypted and (x.login or is_loopback(endpoint(x.url)[0])) for x in self.grant.indexes
        )
        return _authority_of_relay().cert_pem.bytes() if is_needed else b""

    def take_notes(self) -> tuple[list[str], list[str]]:
        """Return the refusals and the failures since the last call."""
        notes, self.refusals, self.failures = (self.refusals, self.failures), [], []
        return notes

    def take_turn(self, report: list[bytes]) -> list[bytes]:
        """Take the guest's report and give ours. Raises ValueError if the guest breaks the rules."""
        with self._turn:
            if self._is_closed or len(report) > 3 * MOST_STREAMS:
                raise ValueError("the relay takes no more connections")
            if self._destination and self._destination.must_stop():
                return STOP
            for number in map(int, report[::3]):
                if number > self._newest:
                    self._newest = number
                    self._accept(number)
            self._streams.take(report)
            if any(report[2::3]):
                self._last_traffic = time.monotonic()
            # The guest cannot speak until we answer, so the wait is long only after a long silence.
            with selectors.PollSelector() as selector:
                for end in self._streams.awaited():
                    selector.register(end, selectors.EVENT_READ)
                selector.select(self._wait() if self._streams.open else 0)
            if any((answer := self._streams.report())[2::3]):
                self._last_traffic = time.monotonic()
            return answer

    def _wait(self) -> float:
        silence, (least, most) = time.monotonic() - self._last_traffic, _CONFINED_WAITS
        return min(max(silence, least), most) if self._is_confined else min(silence / 8, _LONGEST_WAIT)

    def _accept(self, number: int) -> None:
        def serve() -> None:
            try:
                with theirs, suppress(*_FAULTS):
                    if (destination := self._destination) and _OWN_REQUEST.match(_first_line(theirs)):
                        destination.accept(theirs.dup())
                    else:
                        _Handler(theirs, self)
            finally:
                self._handlers.release()

        if len(self._streams.open) >= 2 * MOST_STREAMS:
            return
        if self._destination if self._is_confined else self._handlers.acquire(blocking=False):
            ours, theirs = socket.socketpair()
            self._streams.add(number, ours)
            if self._is_confined and self._destination:
                self._destination.accept(theirs)
            else:
                threading.Thread(target=serve, name="repairgym-relay", daemon=True).start()

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
            self._disconnect()
        for pool in list(self._pools.values()):
            pool.clear()

    def _disconnect(self) -> None:
        while self._streams.open:
            self._streams.open.popitem()[1].end.close()

    def reach(self, scheme: str, host: str, port: int, attempt: Callable[[str, str], _Reached]) -> _Reached:
        """Call `attempt` with an address that is granted and with the user's proxy, until one answers."""
        if self.grant.excludes(host, port):
            raise Refused("the task's network policy does not list it.")
        if host == DOCKER_HOST_ALIAS:
            if not self.grant.opens(host, port):
                raise Refused("that port of this machine was not opened.")
            return attempt("localhost", "")
        url = f"{scheme}://{authority(host, port)}"
        proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url)) or ""
        if not (proxy or requests.utils.should_bypass_proxies(url, None)):
            proxy = self.grant.proxy
        proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        is_named = self.grant.opens(host, port) or self.grant.indexes_at(host, port)
        *others, last = [host] if is_named else public_addresses(host, port, bool(proxy))
        for address in others:
            with suppress(*_FAULTS):
                return attempt(address, proxy)
        return attempt(last, proxy)

    def pool(self, proxy: str, verify: bool) -> urllib3.PoolManager:
        if (proxy, verify) not in self._pools:
            context = _client_context(self.grant.certificates, verify)
            pool: urllib3.PoolManager
            if proxy.startswith("socks"):
                user, password = requests.utils.get_auth_from_url(proxy)
                pool = SOCKSProxyManager(proxy, user, password, ssl_context=context, maxsize=MOST_STREAMS)
            elif proxy:
                pool = urllib3.ProxyManager(
                    proxy,
                    proxy_headers=_proxy_headers(proxy),
                    proxy_ssl_context=_client_context(self.grant.certificates, True),
                    ssl_context=context,
                    maxsize=MOST_STREAMS,
                )
            else:
                pool = urllib3.PoolManager(ssl_context=context, maxsize=MOST_STREAMS)
            pool.connection_pool_kw["cert_reqs"] = context.verify_mode
            self._pools.setdefault((proxy, verify), pool)
        return self._pools[proxy, verify]

    def connect(self, address: str, port: int, proxy: str) -> socket.socket:
        if not proxy:
            return socket.create_connection((address, port), _CONNECT_SECONDS)
        (proxy_host, proxy_port), scheme = endpoint(proxy), urlsplit(proxy).scheme
        if scheme.startswith("socks"):
            kind = socks.SOCKS4 if scheme.startswith("socks4") else socks.SOCKS5
            user, password = requests.utils.get_auth_from_url(proxy)
            by_name = scheme in ("socks4a", "socks5h")
            return socks.create_connection(
                (address, port), _CONNECT_SECONDS, None, kind, proxy_host, proxy_port, by_name, user, password
            )
        with ExitStack() as on_failure:
            end = on_failure.enter_context(
                socket.create_connection((proxy_host, proxy_port), _CONNECT_SECONDS)
            )
            if scheme == "https":
                context = _client_context(self.grant.certificates, True)
                end = on_failure.enter_context(context.wrap_socket(end, server_hostname=proxy_host))
            headers = {"Host": authority(address, port), **_proxy_headers(proxy)}
            lines = [f"CONNECT {headers['Host']} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
            end.sendall("\r\n".join(lines).encode())
            with end.makefile("rb", buffering=0) as answer:  # What follows the headers is the server's.
                status = b"".join(answer.readline(1000).split()[1:2]).decode(errors="replace")
                while answer.readline(1 << 16).strip():
                    pass
            if status != "200":
                hint = "If it allows hosts only by name, add this one to REPAIRGYM_BUILD_HOSTS"
                raise OSError(f"your proxy answered {status or 'nothing'}. {hint}")
            on_failure.pop_all()
        return end


def _proxy_headers(proxy: str) -> dict[str, str]:
    user, password = requests.utils.get_auth_from_url(proxy)
    return urllib3.make_headers(proxy_basic_auth=f"{user}:{password}") if user else {}


@lru_cache(maxsize=4)
def _client_context(certificates: str, verify: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=certificates or None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The tools accept a site's older authority.
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


_authorities: "dict[None, trustme.CA]" = {}


def _authority_of_relay() -> "trustme.CA":
    """Return this process's certificate authority. Only its sandboxes trust it, and its key stays here."""
    import trustme

    return _authorities.get(None) or _authorities.setdefault(None, trustme.CA(organization_name="repairgym"))


@cache
def _server_context(host: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _authority_of_relay().issue_cert(host).configure_cert(context)
    return context


# One connection from the sandbox.

_LARGEST_BODY = 4 << 20
_ONE_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"}


def _passed_on(headers: Iterable[tuple[str, str]], *dropped: str) -> list[tuple[str, str]]:
    unwanted = _ONE_HOP.union(dropped)
    return [x for x in headers if x[0].lower() not in unwanted and not x[0].lower().startswith("proxy-")]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, end: socket.socket, relay: Relay, origin: str = "") -> None:
        """Serve a connection. Inside a tunnel to an index, `origin` is what the tunnel was asked for."""
        self._relay, self._origin = relay, origin
        super().__init__(end, ("", 0), None)  # type: ignore[arg-type]

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _fail(self, host: str, port: int, error: Exception) -> None:
        where = authority(host[:253], port)
        if isinstance(error, Refused):
            status, notes, note = 403, self._relay.refusals, f"The relay refused {where}: {error}"
        else:
            status, notes, note = (
                502,
                self._relay.failures,
                f"The relay could not connect to {where}: {error}.",
            )
        if note not in notes and len(notes) < _MOST_NOTES:
            notes.append(note)
        # The cause may name the user's proxy, which is not for the sandbox to know.
        self.send_error(status, "Refused by the relay" if status == 403 else "The relay could not connect")

    def do_CONNECT(self) -> None:
        self.close_connection = True
        if self._origin:
            return self.send_error(400)
        host, _, number = self.path.rpartition(":")  # Older clients put no brackets around an IPv6 address.
        host, port = endpoint(f"https://{authority(host.strip('[]'), int(number))}")
        indexes = self._relay.grant.indexes_at(host, port)
        if any(x.login or not x.is_encrypted or host == HOST_ALIAS for x in indexes):
            return self._serve_inside(host, port, indexes[0].is_encrypted)
        try:
            far = self._relay.reach("https", host, port, lambda x, proxy: self._relay.connect(x, port, proxy))
        except (Refused, *_FAULTS) as error:
            return self._fail(host, port, error)
        with far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            return _join(self.connection, far)

    def _serve_inside(self, host: str, port: int, is_encrypted: bool) -> None:
        """Stand in for an index, so as to see each request. Its URLs stay as lock files have them."""
        self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        near = self.connection
        with _server_context(host).wrap_socket(near, True) if is_encrypted else nullcontext(near) as end:
            _Handler(end, self._relay, f"{'https' if is_encrypted else 'http'}://{authority(host, port)}")

    def _forward(self) -> None:
        url = urlsplit(self._origin + self.path)
        size = int(self.headers.get("Content-Length", 0))
        if url.scheme not in ("http", "https") or (self._origin and not self.path.startswith("/")):
            return self.send_error(400, "The relay is a proxy")
        if "Transfer-Encoding" in self.headers or not 0 <= size <= _LARGEST_BODY:
            return self.send_error(413)
        host, port = endpoint(url.geturl())
        scheme, path = url.scheme, (url.path or "/") + (f"?{url.query}" if url.query else "")
        body, indexes = self.rfile.read(size), self._relay.grant.indexes_at(host, port)
        is_read = self.command in ("GET", "HEAD") or (self.command, url.path[-16:]) == (
            "POST",
            "/git-upload-pack",
        )
        if indexes:
            # The index's own scheme, so that a login never travels unencrypted at the sandbox's wish.
            host, scheme = endpoint(indexes[0].url)[0], "https" if indexes[0].is_encrypted else "http"
        login = login_for(indexes, path) if is_read else ""
        headers = urllib3.HTTPHeaderDict(_passed_on(self.headers.items(), "content-length"))
        headers["Host"] = authority(host, port).removesuffix(":443" if scheme == "https" else ":80")
        if login:
            for name in [x for x in headers if "override" in x.lower() or x.lower().startswith("x-")]:
                del headers[name]  # Servers let such headers replace the method, the path or the host.
            name, _, value = login.partition(": ")
            headers[name] = value

        def attempt(address: str, proxy: str) -> urllib3.BaseHTTPResponse:
            return self._relay.pool(proxy, all(x.verify for x in indexes)).urlopen(
                self.command,
                f"{scheme}://{authority(address, port)}{path}",
                body=body or None,
                headers=headers,
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=_READ_SECONDS),
            )

        try:
            if indexes and not (is_read or self._relay.grant.opens(host, port)):
                raise Refused(
                    f"a build may only read an index, and this one sent {self.command}. Check its scripts."
                )
            answer = self._relay.reach(scheme, host, port, attempt)
        except (Refused, *_FAULTS) as error:
            return self._fail(host, port, error)
        with answer:
            return self._pass_back(answer, *["set-cookie"] * bool(login))  # A session is as good as a login.

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _forward

    def _pass_back(self, answer: urllib3.BaseHTTPResponse, *dropped: str) -> None:
        has_body = self.command != "HEAD" and answer.status not in (204, 304)
        is_unsized = has_body and (answer.chunked or "Content-Length" not in answer.headers)
        in_chunks = is_unsized and self.request_version == "HTTP/1.1"
        self.close_connection |= is_unsized and not in_chunks
        self.send_response_only(answer.status)
        for name, value in _passed_on(answer.headers.items(), *dropped, *["content-length"] * is_unsized):
            self.send_header(name, value)
        if in_chunks:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while data := answer.read1(CHUNK, decode_content=False):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if in_chunks else data)
        if in_chunks:
            self.wfile.write(b"0\r\n\r\n")


def _join(near: socket.socket, far: socket.socket) -> None:
    """Copy each end's bytes to the other, until one closes."""
    for end in (near, far):
        end.settimeout(_READ_SECONDS)
    with selectors.PollSelector() as selector:
        selector.register(near, selectors.EVENT_READ, (near, far))
        selector.register(far, selectors.EVENT_READ, (far, near))
        while True:
            for source, target in (key.data for key, _ in selector.select()):
                if not (data := source.recv(CHUNK)):
                    return
                target.sendall(data)


# What the guest needs for its end.


class _Stored(BaseModel):
    layer: Layer


def socket_module(prefix: Path | None = None) -> bytes:
    """Return `_socket` for the guest's interpreter. It is sent at the start, so any image has a relay.

    The store keeps it. At first use it is taken from the installation at `prefix`, or else fetched.
    """
    store, spec = Store.current(), f"python={wire.PYTHON}"

    def make() -> _Stored:
        with (
            nullcontext((prefix, ())) if prefix else programs.installed([spec], wire.PRIVATE_DIR) as (root, _)
        ):
            [module] = root.glob(f"lib/python{wire.PYTHON}/lib-dynload/_socket.*.so")
            return _Stored(
                layer=store.add_layer("relay", [Member("_socket", stat.S_IFREG, module.read_bytes())])
            )

    key = content_key(programs.architecture(), ("relay", spec))
    [module] = store.members(store.once("steps", key, _Stored, make, lambda x: [x.layer]).layer)
    return module.read()
