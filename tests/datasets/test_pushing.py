"""`export --push`, through the real client, against a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from repairgym import InputError, SetupError, export

from projects import cli
from recorded import episode, write_run

TOKEN, NAME = "hf_sesame0123456789", "ada/repairs"


class Hub(ThreadingHTTPServer):
    """It holds one data set. As on the hub, Parquet files are sent apart from the commit, by Git LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.large, self.commits = None, {".gitattributes": b"*"}, {}, 0
        self.requests, self.failing = [], {}

    def answer(self, path, body):
        if path == "/api/repos/create":
            given, is_new = json.loads(body), self.private is None
            if is_new:
                self.private = given.get("private", given.get("visibility") == "private")
            return 200 if is_new else 409, {"url": f"{self.url}/datasets/{NAME}"}
        if path == f"/api/datasets/{NAME}":
            files = [self.entry(name, data) for name, data in self.files.items()]
            return 200, {"id": NAME, "private": self.private, "sha": f"{self.commits:040}", "siblings": files}
        if "/preupload/" in path:
            names = [x["path"] for x in json.loads(body)["files"]]
            modes = ["lfs" if x.endswith(".parquet") else "regular" for x in names]
            files = [
                {"path": x, "uploadMode": y, "shouldIgnore": False} for x, y in zip(names, modes, strict=True)
            ]
            return 200, {"files": files}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{self.url}/storage"}}}
            return 200, {"transfer": "basic", "objects": [x | upload for x in json.loads(body)["objects"]]}
        if path == "/storage":
            self.large[hashlib.sha256(body).hexdigest()] = body
        elif "/commit/" in path:
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            assert header["parentCommit"] == f"{self.commits:040}"
            for x in files:
                self.files[x["path"]] = self.large[x["oid"]] if "oid" in x else base64.b64decode(x["content"])
            self.commits += 1
            return 200, {"commitUrl": f"{self.url}/datasets/{NAME}/commit/1", "commitOid": "1"}
        return 200, {}

    @staticmethod
    def entry(name, data):
        entry = {"rfilename": name, "blobId": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}
        large = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        return entry | {"blobId": "0" * 40, "lfs": large} if name.endswith(".parquet") else entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path, login = self.server, self.path.partition("?")[0], self.headers["Authorization"]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        hub.requests.append((path, login, body))
        failure = next((status for part, status in hub.failing.items() if part in path), None)
        status, answer = (failure, {"error": f"Not with {login}."}) if failure else hub.answer(path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The library has read the environment already, at import, but a command reads it anew."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
        settings["HF_TOKEN_PATH"] = str(tmp_path / "token")
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", [episode(f"t{n}", repo=f"x/r{n}") for n in range(8)])


def test_the_command_pushes_splits_and_card_in_one_private_commit(hub, run, tmp_path):
    done = cli("export", run, "--out", tmp_path / "sft.parquet", "--test-fraction", "0.5", "--push", NAME)
    assert f"Pushed to {hub.url}/datasets/{NAME}" in done.stderr
    assert (hub.private, hub.commits) == (True, 1)
    local = {x.name: x.read_bytes() for x in tmp_path.glob("*.parquet")}
    assert hub.files == {
        ".gitattributes": b"*",
        "README.md": (tmp_path / "sft.parquet.card.md").read_bytes(),
        **local,
    }
    assert len(local) == 2
    assert {login for path, login, _ in hub.requests if path != "/storage"} == {f"Bearer {TOKEN}"}
    written = [x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()]
    sent = [body for *_, body in hub.requests]
    assert not any(TOKEN.encode() in x for x in (*written, *sent, done.stderr.encode()))


def test_nothing_is_sent_unasked(hub, run, tmp_path):
    assert (export(run, out=tmp_path / "x.jsonl").url, hub.requests) == (None, [])


@pytest.mark.parametrize("is_private", [True, False])
def test_a_push_never_changes_or_overlooks_who_can_read(is_private, hub, run, tmp_path):
    hub.private = is_private
    with pytest.raises(InputError, match=r"Nothing was pushed: ada/repairs is p.*--public"):
        export(run, out=tmp_path / "x.jsonl", push=NAME, public=is_private, overwrite=True)
    assert hub.commits == 0
    export(run, out=tmp_path / "x.jsonl", push=f"hf:{NAME}", public=not is_private)
    assert (hub.private, hub.commits) == (is_private, 1)


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet"])
def test_only_overwrite_replaces_what_the_hub_holds(name, hub, run, tmp_path):
    for _ in range(2):
        export(run, out=tmp_path / name, push=NAME, public=True)
    assert hub.private is False
    hub.files[name] = b"theirs"
    with pytest.raises(InputError, match=f"holds a {name} that is not this export's"):
        export(run, out=tmp_path / name, push=NAME, public=True)
    hub.files["notes.txt"] = b"theirs"
    export(run, out=tmp_path / name, push=NAME, public=True, overwrite=True)
    assert (hub.files[name], hub.files["notes.txt"]) == ((tmp_path / name).read_bytes(), b"theirs")


@pytest.mark.parametrize(
    ("part", "status", "error"),
    [("/api/", 401, InputError), ("/storage", 400, SetupError), ("/commit/", 412, SetupError)],
)
def test_a_failed_push_keeps_the_export_and_the_token_and_can_be_tried_again(
    part, status, error, hub, run, tmp_path
):
    hub.failing = {part: status}
    with pytest.raises(error, match="The export is whole in") as caught:
        export(run, out=tmp_path / "x.parquet", push=NAME)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))
    kept, hub.failing = (tmp_path / "x.parquet").read_bytes(), {}
    assert list(hub.files) == [".gitattributes"]
    export(run, out=tmp_path / "x.parquet", push=NAME)
    assert hub.files["x.parquet"] == kept


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ({"push": NAME}, "", "hf auth login"),
        ({"push": NAME}, f"{TOKEN}\x1b", "stray character"),
        ({"public": True}, TOKEN, "Give --push"),
        *(({"push": name}, TOKEN, "OWNER/NAME") for name in ("", TOKEN, "a/b/c", "../x")),
    ],
)
def test_bad_arguments_are_refused_before_any_work(options, token, message, hub, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=message) as caught:
        export(run, out=tmp_path / "x.jsonl", **options)
    assert (hub.requests, (tmp_path / "x.jsonl").exists(), TOKEN in str(caught.value)) == ([], False, False)
