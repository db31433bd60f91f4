"""Tiny images, pulled into an empty store from servers on loopback. Nothing here starts a sandbox."""

import base64
import json
import os
import random
import secrets
import socket
import subprocess
import tarfile
import threading
import tracemalloc
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gymnasium as gym
import pyarrow
import pytest
from publishing import TIME, digest_of, entry, layer_of, running_registry, tar_of

import repairgym
from repairgym.images import registry as skopeo
from repairgym.images.filetree import tree_of
from repairgym.images.published import names_an_image
from repairgym.images.registry import MAX_LAYERS, canonical_name, pull
from repairgym.sandbox.docker import connect
from repairgym.sandbox.native import find_bubblewrap
from repairgym.store.home import Store
from repairgym.store.layers import tar_size

from projects import PROGRAM, cli, eventually
from stores import unpacked

FOLDER, SYMLINK, LINK = tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
ENGINE = os.environ.get("DOCKER_HOST", "")


@pytest.fixture(scope="module")
def programs():
    return {"skopeo": skopeo.find_skopeo(), "bwrap": find_bubblewrap()}


@pytest.fixture(autouse=True)
def home(programs, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(programs['skopeo']).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / "home with spaces, commas: and colons"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")
    monkeypatch.setattr(skopeo, "PAUSES", (0, 0))
    return Store.current().root.parent


def files_of(name):
    tree = tree_of(Store.current(), pull(name).image.layers)
    return {path: file.read().decode() for path, file in tree.files().items()}


def test_layers_mean_what_they_mean_to_a_container_runtime(registry):
    lower = layer_of(
        entry("./", kind=FOLDER),
        entry("./usr/lib/old", b"old"),
        entry("lib", kind=SYMLINK, to="usr/lib"),
        entry("lib64", kind=SYMLINK, to="/usr/lib"),
        entry("/absolute", b"absolute"),
        *(
            entry(path, b"lower")
            for path in ("gone", "folder/gone", "opaque/a", "opaque/sub/b", "device", "file")
        ),
        entry("again/lower", b"lower"),
        entry("shut", kind=FOLDER, mode=0),
        entry("shut/unreadable", b"secret", mode=0),
        entry("shut/twin", kind=LINK, to="./shut/unreadable"),
    )
    upper = tar_of(
        entry(".wh.gone"),
        entry(".wh.folder"),
        entry("opaque/sub/new", b"new"),
        entry("opaque/.wh..wh..opq"),
        entry("again/upper", b"upper"),
        entry(".wh.again"),
        entry("lib/through", b"through"),
        entry("lib64", kind=FOLDER),
        entry("lib64/.wh..wh..opq"),
        entry("device", kind=tarfile.CHRTYPE),
        entry("dev/null", kind=tarfile.CHRTYPE),
        entry("file/now a folder", b"\xc3\xa9"),
        entry("across", kind=LINK, to="lib/old"),
    )
    name = registry.push("layers", [lower, pyarrow.compress(upper, "zstd", asbytes=True)], in_list=True)
    assert files_of(name) == {
        "/usr/lib/old": "old",
        "/usr/lib/through": "through",
        "/lib": "usr/lib",
        "/absolute": "absolute",
        "/opaque/sub/new": "new",
        "/again/upper": "upper",
        "/shut/unreadable": "secret",
        "/shut/twin": "secret",
        "/file/now a folder": "é",
        "/across": "old",
    }
    first, second = (unpacked(Store.current(), x) for x in pull(name).image.layers)
    status = (first / "shut/twin").stat()
    assert (status.st_nlink, status.st_mode & 0o777, status.st_mtime) == (2, 0o600, TIME)
    assert (second / "opaque/sub/b").is_char_device()


def test_no_layer_writes_outside_the_store(registry, tmp_path):
    (tmp_path / "host file").write_text("the host's")
    escaping = [entry("out", kind=SYMLINK, to=str(tmp_path)), entry("up", kind=SYMLINK, to="../../../..")]
    writes = [entry("out/escaped", b"x"), entry("up/escaped", b"x"), entry("out/.wh.host file")]
    name = registry.push("escape", [layer_of(*escaping), layer_of(*writes)])
    assert {f"{tmp_path}/escaped", "/escaped"} <= files_of(name).keys()
    for layer in pull(name).image.layers:
        unpacked(Store.current(), layer)
    assert not (tmp_path / "escaped").exists()
    assert (tmp_path / "host file").exists()


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (layer_of(entry("../escaped")), "unsafe path"),
        (layer_of(entry("link", kind=LINK, to="/etc/passwd")), "no file of the image"),
        (layer_of(entry("a", kind=SYMLINK, to="a"), entry("a/b")), "loop of symlinks"),
        (tar_of(entry("cut", bytes(5000)))[:2000], "damaged"),
    ],
    ids=["dots", "link", "loop", "cut"],
)
def test_a_bad_layer_is_refused(registry, layer, cause):
    with pytest.raises(repairgym.BuildError, match=f"Cannot pull .*{cause}"):
        pull(registry.push("bad", [layer]))
    assert not list(Store.current().root.glob("layers/*"))
    assert not repairgym.list_images().images


def test_layers_past_what_an_overlay_takes_become_one(registry):
    layers = [layer_of(entry(f"{n}", b"x"), entry(f".wh.{n - 2}")) for n in range(MAX_LAYERS + 15)]
    name = registry.push("tall", layers)
    assert len(pull(name).image.layers) == MAX_LAYERS
    assert files_of(name).keys() == {f"/{MAX_LAYERS + 13}", f"/{MAX_LAYERS + 14}"}


def test_a_layer_is_never_held_in_memory(registry):
    name = registry.push("large", [layer_of(entry("large", bytes(64 << 20)))])
    pull(registry.push("warm-up", [layer_of(entry("imports"))]))
    tracemalloc.start()
    try:
        [layer] = pull(name).image.layers
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert tar_size(Store.current().members(layer)) > 64 << 20


def test_each_layer_is_downloaded_once_whoever_asks(registry):
    shared, one, two = (layer_of(entry(secrets.token_hex())) for _ in range(3))
    first, second = registry.push("first", [shared, one]), registry.push("second:v1", [shared, two])
    both = [subprocess.Popen([PROGRAM, "images", "pull", first], stdout=subprocess.PIPE) for _ in range(2)]
    assert all(pull(first).image.tag.encode() in process.communicate()[0] for process in both)
    assert pull(second).image.layers[0] == pull(first).image.layers[0]
    assert list(map(registry.downloads_of, (shared, one, two))) == [1, 1, 1]
    assert [image.source for image in repairgym.list_images().images] == [f"{first}:latest", second]
    repairgym.prune_images([second])
    assert len(list(Store.current().root.glob("layers/*"))) == 2


@pytest.mark.parametrize("transport", ["oci", "docker-archive"])
def test_an_image_comes_from_a_file(registry, tmp_path, monkeypatch, transport):
    name = registry.push("saved", [layer_of(entry("a", b"1")), layer_of(entry("b", b"2"))])
    skopeo.run_skopeo(["copy", "--src-tls-verify=false", f"docker://{name}", f"{transport}:saved"], tmp_path)
    monkeypatch.chdir(tmp_path)
    assert files_of(f"{transport}:saved") == {"/a": "1", "/b": "2"}


def test_the_local_engine_is_asked_before_any_registry(registry, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", ENGINE)
    client, name = connect(), f"{registry.address}/only-in-the-engine-{secrets.token_hex(4)}"
    client.import_image_from_data(tar_of(entry("a", b"1")), name, "latest", changes=["ENV KEPT=a=b"])
    try:
        assert files_of(name) == {"/a": "1"}
        assert ("KEPT", "a=b") in pull(name).image.env
    finally:
        client.remove_image(name)


@pytest.fixture(scope="module")
def private(registry, tmp_path_factory):
    """The same images behind a login. It starts before `home`, where its program would be fetched again."""
    folder = tmp_path_factory.mktemp("private")
    (folder / "data").symlink_to(registry.folder / "data")
    (folder / "htpasswd").write_text("user:$2b$04$495Lv7MEjlI4jHKczOwN1e5QVw9H7UUrdmDKVV7ap9cX1Awr4jfjm")
    auth = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    with running_registry(folder, auth=auth) as running:
        yield running


def test_a_login_is_used(registry, private, tmp_path, monkeypatch):
    registry.push("private", [layer_of(entry("a", b"1"))])
    with pytest.raises(repairgym.BuildError, match=r"Access is refused.*skopeo login"):
        pull(f"{private.address}/private")
    login = {private.address: {"auth": base64.b64encode(b"user:password").decode()}}
    (tmp_path / "auth.json").write_text(json.dumps({"auths": login}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    assert files_of(f"{private.address}/private") == {"/a": "1"}


@pytest.mark.parametrize("in_list", [False, True])
def test_an_image_for_another_processor_is_not_downloaded(registry, in_list):
    layer = layer_of(entry("foreign"))
    with pytest.raises(repairgym.BuildError, match=r"another processor.*--rebuild"):
        pull(registry.push("foreign", [layer], processor="s390x", in_list=in_list))
    assert not registry.downloads_of(layer)


def test_errors_name_their_cause(registry, tmp_path):
    with pytest.raises(repairgym.BuildError, match="There is no such image"):
        pull(f"{registry.address}/denied-certificate")
    with pytest.raises(repairgym.BuildError, match="There is no such image"):
        pull(f"oci:{tmp_path}/absent")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(repairgym.BuildError, match=r"cannot be reached.*--rebuild"):
            pull(f"127.0.0.1:{closed.getsockname()[1]}/image")
    for name in ("--help", "Upper/Case", "a b"):
        with pytest.raises(repairgym.InputError, match="is no image name"):
            pull(name)


@contextmanager
def in_front_of(registry, interfere, said=""):
    """A server that sends each request on to the registry, unless `interfere` gives a status for its path."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v2/" else interfere(self.path) or 307)
            self.send_header("Location", f"http://{registry.address}{self.path}")
            self.send_header("Retry-After", "0")
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            if said:
                self.wfile.write(
                    json.dumps({"errors": [{"code": "TOOMANYREQUESTS", "message": said}]}).encode()
                )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("status", "cause"), [(429, "limits our requests"), (503, "is failing")])
@pytest.mark.parametrize("part", ["manifests", "blobs"])
def test_a_busy_registry_is_asked_again(registry, monkeypatch, status, cause, part):
    registry.push("busy", [layer_of(entry("a", b"1"))])
    pauses, recovers = [], False
    monkeypatch.setattr(skopeo, "sleep", pauses.append)
    with in_front_of(registry, lambda path: part in path and not (recovers and pauses) and status) as address:
        with pytest.raises(repairgym.BuildError, match=cause) as raised:
            pull(f"{address}/busy")
        assert raised.value.retryable
        assert len(pauses) == len(skopeo.PAUSES)
        pauses.clear()
        recovers = True
        assert files_of(f"{address}/busy") == {"/a": "1"}
        assert len(pauses) == 1


def test_a_spent_quota_is_waited_out(registry, monkeypatch):
    registry.push("metered", [layer_of(entry("a", b"1"))])
    monkeypatch.setattr(skopeo, "sleep", (pauses := []).append)
    monkeypatch.setattr(skopeo, "QUOTA_PAUSES", (3600,) * 4)
    said = "You have reached your unauthenticated pull rate limit. https://www.docker.com/increase-rate-limit"
    with in_front_of(registry, lambda _: sum(pauses) < 5 * 3600 and 429, said) as address:
        with pytest.raises(repairgym.BuildError, match="quota of pulls is spent") as raised:
            pull(f"{address}/metered")
        assert (raised.value.retryable, len(pauses)) == (True, 4)
        assert files_of(f"{address}/metered") == {"/a": "1"}
        assert len(pauses) == 5


def test_a_pull_from_docker_hub_asks_for_one_manifest(registry, monkeypatch):
    monkeypatch.setattr(skopeo, "is_on_docker_hub", lambda _: True)
    monkeypatch.setattr(skopeo, "architecture", lambda: "amd64")
    base, other = (layer_of(entry(secrets.token_hex(), bytes(2 << 20))) for _ in range(2))
    small, asked = layer_of(entry("small", b"1")), []

    def manifests_for(name, *layers):
        registry.push(name, layers, processor="amd64")
        asked.clear()
        files = files_of(f"{address}/{name}")
        assert (len(files), files["/small"]) == (len(layers), "1")
        assert pull(f"{address}/{name}").image.env[0][0] == "PATH"
        return sum("/manifests/" in path for path in asked)

    with in_front_of(registry, asked.append) as address:
        assert manifests_for("hub-one", base, small) == 1
        assert manifests_for("hub-two", base, other, small) == 1
        assert registry.downloads_of(base) == 1
        # Above other layers a blob means something else, and has to be fetched after all.
        assert manifests_for("hub-three", other, small) == 2


def test_a_reset_says_why_its_image_cannot_be_had(registry, programs, toy_task, backend, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", ENGINE)
    monkeypatch.setenv("PATH", f"{Path(programs['bwrap']).parent}:{os.environ['PATH']}")
    monkeypatch.setattr(skopeo, "sleep", (pauses := []).append)

    def refusal(image, cause):
        task = toy_task.model_copy(update={"image": image})
        with (
            gym.make("repairgym/Repair-v0", tasks=task, backend=backend) as env,
            pytest.raises(repairgym.BuildError, match=f"calc-1: .*{cause}") as raised,
        ):
            env.reset()
        return raised.value.retryable, len(pauses)

    foreign = registry.push("foreign", [layer_of(entry("foreign"))], processor="s390x")
    assert refusal(foreign, "another processor") == (False, 0)
    with in_front_of(registry, lambda _: 429) as address:
        assert refusal(f"{address}/busy", r"limits our requests \(429\)") == (True, len(skopeo.PAUSES))


def test_an_image_for_another_processor_in_the_engine_is_refused_too(registry, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", ENGINE)
    client, layer = connect(), tar_of(entry(secrets.token_hex()))
    name = f"{registry.address}/foreign-in-the-engine:latest"
    config = {
        "architecture": "s390x",
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [digest_of(layer)]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    documents = [
        entry(f"{x}.json", json.dumps(y).encode()) for x, y in (("config", config), ("manifest", manifest))
    ]
    list(client.load_image(tar_of(*documents, entry("layer.tar", layer))))
    try:
        with pytest.raises(repairgym.BuildError, match=r"another processor.*linux/s390x"):
            pull(name)
    finally:
        client.remove_image(name)


def test_a_killed_pull_leaves_no_download_running(registry):
    registry.push("slow", [layer_of(entry("a", b"1"))])
    asked, go_on = threading.Event(), threading.Event()

    def stall(_):
        asked.set()
        go_on.wait()

    def running():
        return not subprocess.run(["pgrep", "-f", f"docker://{address}/slow"], capture_output=True).returncode

    with in_front_of(registry, stall) as address:
        with subprocess.Popen([PROGRAM, "images", "pull", f"{address}/slow"]) as process:
            asked.wait(120)
            was_running = running()
            process.kill()
        eventually(lambda: not running())
        go_on.set()
        assert was_running
        assert files_of(f"{address}/slow") == {"/a": "1"}


@pytest.mark.parametrize("variable", ["REPAIRGYM_HOME", "REPAIRGYM_SCRATCH"])
def test_a_full_disk_leaves_nothing_half_written(registry, programs, tmp_path, variable):
    name = registry.push("filling", [layer_of(entry("large", random.Random(0).randbytes(3 << 20)))])
    small = tmp_path / "small"
    script = f'"$@"; status=$?; find {small} -type f -size +0; exit $status'
    disk = [programs["bwrap"], "--dev-bind", "/", "/", "--size", str(1 << 20), "--tmpfs", small]
    env = {"REPAIRGYM_SCRATCH": str(tmp_path / "scratch"), variable: str(small)}
    done = cli("images", "pull", name, env=env, prefix=[*disk, "sh", "-c", script, "-"], status=1)
    assert f"Free some space, or set {variable}" in done.stderr
    assert done.stdout == ""


def test_spellings_of_a_name(tmp_path):
    digest = f"sha256:{'0' * 64}"
    assert {canonical_name(x) for x in ("a/b", "docker.io/a/b:latest", "docker://a/b")} == {"a/b:latest"}
    assert canonical_name(f"host:5000/a:1@{digest}") == f"host:5000/a@{digest}"
    assert all(skopeo.is_on_docker_hub(canonical_name(x)) for x in ("a", "a/b.c:1", "docker.io/a/b"))
    assert not any(map(skopeo.is_on_docker_hub, ("ghcr.io/a:1", "localhost/a:1", "host:5000/a:1", "oci:/a")))
    assert all(map(names_an_image, ("debian", "a/b:1", "oci:folder", "docker-archive:a.tar.gz")))
    assert not any(map(names_an_image, ("starter", "hf:a/b", "missing.jsonl", str(tmp_path))))
