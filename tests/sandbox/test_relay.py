"""A build's one way out. Every request here is aimed at a listener that the test itself has started."""

import hashlib
import random
import select
import shlex
import socket
import ssl
import threading
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest
import trustme

from repairgym.errors import BuildError, SetupError
from repairgym.images import network
from repairgym.images.steps import Builder
from repairgym.languages.interface import basic_login
from repairgym.languages.registry import LANGUAGES
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.grant import Index, is_public, login_for, own_networks
from repairgym.sandbox.guest.streams import CHUNK, MOST_STREAMS
from repairgym.sandbox.protocol import Limits
from repairgym.sandbox.relay import Relay, relay_of
from repairgym.store.home import Store

from projects import shell

LOGIN = basic_login("me", "hunter/2").partition(": ")[2]
LARGE = random.Random(0).randbytes(3 << 20)
FETCH = """
import hashlib, ssl, sys, urllib.error, urllib.request as request
from concurrent.futures import ThreadPoolExecutor

def fetch(argument):
    method, _, url = argument.rpartition(" ")
    try:
        with request.urlopen(request.Request(url, method=method or "GET")) as answer:
            data = answer.read()
            return (data.decode() if len(data) < 100 else hashlib.md5(data).hexdigest()) + answer.headers.get("Set-Cookie", "")
    except urllib.error.HTTPError as error:
        return error.code
    except urllib.error.URLError as error:
        return "untrusted" if isinstance(error.reason, ssl.SSLError) else str(error.reason).split(": ")[-1][:3]

print(*ThreadPoolExecutor(20).map(fetch, sys.argv[1:]), file=open("/tmp/fetched", "w"), end="")
"""


class Handler(BaseHTTPRequestHandler):
    """Serves as an index, a service of the host's, or the user's proxy."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        login = self.headers["Proxy-Authorization"] or self.headers["Authorization"]
        self.server.seen.append((self.command, self.path, login))
        _, _, target = self.path.partition("?to=")
        body = LARGE if "large" in self.path else b"page"
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        if self.headers["Authorization"]:
            self.send_header("Set-Cookie", "session=1")
        if "unsized" in self.path:
            self.close_connection = True
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, self.headers["Proxy-Authorization"]))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([far, self.connection], [], [])[0][0]).recv(1 << 16):
                (self.connection if ready is far else far).sendall(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 100

    def handle_error(self, *_):
        pass


@pytest.fixture
def listen(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setattr(network, "ca_bundle", lambda: str(tmp_path / "ca.pem"))
    for name in (*network.proxy_env(), "UV_EXTRA_INDEX_URL", "REPAIRGYM_BUILD_HOSTS"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:

        def listen(scheme="http", issuer=authority):
            server = stack.enter_context(Server(("127.0.0.1", 0), Handler))
            if scheme == "https":
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                issuer.issue_cert("127.0.0.1", "public.test").configure_cert(context)
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
            server.url = f"{scheme}://{server.address}"
            return server

        yield listen


@pytest.fixture
def step_on(toy_image):
    @contextmanager
    def step_on(backend="native"):
        with Builder(Store.current(), get_backend(backend)).step(toy_image) as step:
            yield step

    return step_on


def fetch(step, *requests):
    step.run("Fetching", shlex.join(["python", "-c", FETCH, *requests]))
    return step.sandbox.read("/tmp/fetched").decode().split()


def use_index(monkeypatch, server, path="/team/simple"):
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.url.replace("://", "://me:hunter%2F2@") + path)


def call_it_public(monkeypatch):
    """Makes `public.test` a name for the test's own listeners. Returns the names that are looked up."""
    resolve, asked = socket.getaddrinfo, []

    def getaddrinfo(host, *arguments, **options):
        asked.append(host)
        return resolve("127.0.0.1" if host == "public.test" else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("repairgym.sandbox.grant.is_public", lambda address, _: str(address) == "127.0.0.1")
    return asked


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16
    192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff0e::1 ::7f00:1
    2001:0:4136:e378:8000:63bf:3fff:fdd2 64:ff9b:1::808:808 93.184.215.14 93.184.215.200 2a01:4f8::9""".split(),  # noqa: SIM905
)
def test_no_spelling_of_an_inner_address_is_public(address):
    own = [ip_network("93.184.215.0/24"), ip_network("2a01:4f8::/64")]
    spellings = [found := ip_address(address)]
    if found.version == 4:
        spellings += [ip_address(f"{prefix}{address}") for prefix in ("::ffff:", "64:ff9b::")]
        spellings.append(ip_address(b"\x20\x02" + found.packed + bytes(10)))
    assert [x for x in spellings if is_public(x, own)] == []


def test_the_internet_is_public_and_the_hosts_networks_are_known():
    for address in ("151.101.0.223", "2a04:4e42::223", "::ffff:151.101.0.223", "64:ff9b::151.101.0.223"):
        assert is_public(ip_address(address), [ip_network("93.184.215.0/24")])
    assert ip_network("127.0.0.0/8") in own_networks()


@pytest.mark.parametrize(
    ("path", "login"),
    [
        ("/a/simple/six/", "a"),
        ("/a/b/six?x=1", "b"),
        ("/files/six-1.0-py3-none-any.whl", "a"),
        *(
            (x, "")
            for x in ("/api/user", "/ab/", "/api/user?x=.whl", "/a/../api", "/a/%2e%2e/api", "/a/..;/x")
        ),
    ],
)
def test_a_login_serves_only_its_index_and_package_files(path, login):
    assert (
        login_for([Index("https://x.test/a/simple", "a"), Index("https://x.test/a/b/", "b")], path) == login
    )


@pytest.mark.parametrize(
    ("backend", "scheme"), [("native", "http"), ("native", "https"), ("docker", "https")]
)
def test_the_host_adds_the_login_to_reads_of_an_index(listen, step_on, monkeypatch, backend, scheme):
    use_index(monkeypatch, index := listen(scheme))
    with step_on(backend) as step:
        step.run("Looking", "env > /tmp/env; cat /proc/1/environ /.repairgym/run/* >> /tmp/env || true")
        assert step.package_index == f"{index.url}/team/simple"
        assert not [x for x in (b"hunter", LOGIN.encode(), b"PRIVATE") if x in step.sandbox.read("/tmp/env")]
        requests = [f"{index.url}/team/simple/six/", f"{index.url}/api", f"PUT {index.url}/team/simple/"]
        assert fetch(step, *requests) == ["page", "page", "403"]
        assert sorted(index.seen) == [("GET", "/api", None), ("GET", "/team/simple/six/", LOGIN)]
        downloads = [f"{index.url}/team/large", f"{index.url}/team/large-unsized"] * 4
        assert fetch(step, *downloads) == [hashlib.md5(LARGE).hexdigest()] * 8


def test_no_service_of_the_hosts_is_reached_and_the_error_says_what_to_do(
    listen, step_on, monkeypatch, backend
):
    index, service = listen(), listen()
    use_index(monkeypatch, index)
    port = service.server_port
    with step_on(backend) as step:
        assert "refused" in step.sandbox.run(f"echo > /dev/tcp/127.0.0.1/{port}", timeout=60).output
        hosts = ("127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]")
        requests = [f"{scheme}://{host}:{port}/" for host in hosts for scheme in ("http", "https")]
        assert fetch(step, *requests, f"{index.url}/team/?to={service.url}") == ["403"] * 11
        with pytest.raises(BuildError, match=f"refused {service.address}: .*REPAIRGYM_BUILD_HOSTS"):
            step.run("Cloning", f"git ls-remote {service.url}/x.git")
    assert service.seen == []


def test_a_host_that_the_user_names_is_open_and_gets_no_login(listen, step_on, monkeypatch):
    index, plain, encrypted, other = listen(), listen(), listen("https"), listen()
    use_index(monkeypatch, index)
    monkeypatch.setenv("REPAIRGYM_BUILD_HOSTS", f"{plain.address}, {encrypted.url}")
    with step_on() as step:
        requests = [f"{index.url}/team/?to={plain.url}/a.whl", f"{encrypted.url}/large", other.url]
        assert fetch(step, *requests) == ["page", hashlib.md5(LARGE).hexdigest(), "403"]
    assert plain.seen == [("GET", "/a.whl", None)]


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_login_goes_to_no_server_that_the_host_does_not_trust(listen, step_on, monkeypatch):
    use_index(monkeypatch, index := listen("https", trustme.CA()))
    with step_on() as step:
        assert (fetch(step, f"{index.url}/team/", f"http://{index.address}/team/"), index.seen) == (
            ["502"] * 2,
            [],
        )
    monkeypatch.setenv("UV_INSECURE_HOST", "127.0.0.1")
    with step_on() as step:
        assert fetch(step, f"{index.url}/team/") == ["page"]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_public_name_is_resolved_once(listen, step_on, monkeypatch, scheme):
    site = listen(scheme)
    with step_on() as step:
        asked = call_it_public(monkeypatch)
        assert fetch(step, f"POST {scheme}://public.test:{site.server_port}/") == ["page"]
    assert asked.count("public.test") == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_users_proxy_is_used_with_its_login_on_the_host(listen, step_on, monkeypatch, scheme):
    proxy, site, index = listen(scheme), listen("https"), listen("https")
    use_index(monkeypatch, index)
    monkeypatch.setenv("all_proxy", proxy.url.replace("://", "://me:hunter%2F2@"))
    with step_on() as step:
        assert (fetch(step, site.url, proxy.url), proxy.seen) == (["403", "403"], [])
        call_it_public(monkeypatch)
        public = [f"{x}://public.test:{site.server_port}/" for x in ("http", "https")]
        assert fetch(step, *public, f"{index.url}/team/") == ["page"] * 3
        step.run("Looking", "! env | grep hunter")
    asked = [("CONNECT", site.address), ("CONNECT", index.address), ("GET", f"http://{site.address}/")]
    assert sorted(proxy.seen) == sorted((*x, LOGIN) for x in asked)


MAVEN = """<settings><mirrors><mirror><id>m</id><url>https://m.test/r</url></mirror></mirrors>
<servers><server><id>m</id><username>me</username><password>${env.SECRET}</password></server></servers>
<proxies><proxy><host>p.test</host><port>8</port><username>u</username><password>hunter</password></proxy></proxies>
</settings>"""
NPM = "registry=https://m.test/r\n//m.test/:_auth=bWU6aHVudGVyLzI=\nhttps-proxy=http://u:hunter@p.test:8"
CARGO = (
    '[source.m]\nregistry="sparse+https://me:hunter%2F2@m.test/r/"\n[http]\nproxy="http://u:hunter@p.test:8"'
)


@pytest.mark.parametrize(
    ("language", "file", "text"),
    [
        ("java", ".m2/settings.xml", MAVEN),
        ("javascript", ".npmrc", NPM),
        ("rust", ".cargo/config.toml", CARGO),
        ("go", "go.env", "GOPROXY=https://me:hunter%2F2@m.test/r|other.test,direct"),
    ],
    ids=["java", "javascript", "rust", "go"],
)
def test_each_languages_logins_stay_on_the_host(step_on, tmp_path, monkeypatch, language, file, text):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    with step_on() as step, monkeypatch.context() as patch:
        patch.setattr(
            "os.environ", {"HOME": str(tmp_path), "GOENV": str(tmp_path / file), "SECRET": "hunter/2"}
        )
        env = str(step.settings_for(next(x for x in LANGUAGES if x.name == language)))
        grant = relay_of(step.sandbox).grant
    assert "https://m.test/r" in env
    assert not [x for x in ("hunter", "bWU6", "p.test") if x in env]
    assert login_for(grant.indexes_at("m.test", 443), "/r/package") == f"Authorization: {LOGIN}"
    assert grant.proxy == ("" if language == "go" else "http://u:hunter@p.test:8")
    assert not grant.indexes_at("p.test", 8)


def test_a_sandbox_keeps_its_own_loopback_and_limits_beside_the_relay(toy_image):
    with closing(get_backend("native").start(toy_image, Limits(), network=True)) as sandbox:
        assert shell(sandbox, "echo $no_proxy; tail -n +3 /proc/net/dev | grep -c ' lo:'").split() == [
            "localhost,127.0.0.1,::1,0.0.0.0,sandbox",
            "1",
        ]
        held = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; sleep 600"
        assert sandbox.run(held, timeout=0.3).stopped_by == "time"
        assert shell(sandbox, "echo alive") == "alive\n"


def test_a_wrapped_backend_has_the_relay_and_one_with_its_own_network_gets_the_settings(
    listen, step_on, monkeypatch
):
    use_index(monkeypatch, index := listen())

    def wrapping(passes_network):
        def start(image, limits, *, network=False):
            assert network is True
            inner = get_backend("native").start(image, limits, network=passes_network)
            return SimpleNamespace(**{x: getattr(inner, x) for x in ("run", "read", "write", "close")})

        return SimpleNamespace(start=start)

    with step_on(wrapping(True)) as step:
        assert (fetch(step, f"{index.url}/team/"), index.seen) == (["page"], [("GET", "/team/", LOGIN)])
    monkeypatch.setenv("https_proxy", "http://proxy.test")
    with step_on(wrapping(False)) as step:
        step.run("Looking", 'echo "$https_proxy $UV_DEFAULT_INDEX" > settings')
        assert step.sandbox.read("settings").startswith(b"http://proxy.test http://me:hunter%2F2@")


@pytest.mark.parametrize(
    ("name", "value"),
    [("UV_DEFAULT_INDEX", "https://me:hunter/2@x.test/"), ("REPAIRGYM_BUILD_HOSTS", "x.test:y")],
)
def test_a_malformed_setting_is_explained_without_its_password(step_on, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match="malformed") as caught, step_on():
        pass
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    "report",
    [[b"1", b""], [b"x", b"", b""], [b"1", b"", bytes(CHUNK + 1)], [b"1", b"", b""] * (MOST_STREAMS + 1)],
    ids=["cut short", "no number", "too much", "too many"],
)
def test_a_guest_that_breaks_the_rules_is_refused(toy_image, report):
    with closing(Relay()) as host, pytest.raises(ValueError, match=r"\w"):
        host.take_turn(report)
