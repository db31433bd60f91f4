"""`hf:NAME` through the real client library, against a small hub on loopback."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from repairgym.datasets.tasks import load_tasks
from repairgym.errors import InputError

COMMIT = "c" * 40


def row(instance_id):
    return {"instance_id": instance_id, "repo": "a/b", "base_commit": "abc", "problem_statement": "Broken."}


def jsonl(instance_id):
    return json.dumps(row(instance_id)).encode()


def parquet(instance_id):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row(instance_id)]), buffer)
    return buffer.getvalue()


DATA_SETS = {
    "acme/bench": {
        "README.md": b"A card.",
        "data/test-00001-of-00002.parquet": parquet("test-2"),
        "data/test-00000-of-00002.parquet": parquet("test-1"),
        "data/dev-00000-of-00001.parquet": parquet("dev-1"),
        "data/train-00000-of-00001.parquet": parquet("train-1"),
    },
    "acme/gym": {"README.md": b"A card.", "default/train/0000.parquet": parquet("gym-1")},
    "acme/text": {"README.md": b"A card.", "tasks.csv": b""},
    "acme/multi": {"java/a__b_dataset.jsonl": jsonl("java-1"), "go/c__d_dataset.jsonl": jsonl("go-1")},
    "acme/both": {"test.jsonl": jsonl("both-1"), "data/test-00000-of-00001.parquet": parquet("both-1")},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets/")
        owner, name, action, *rest = [*path.split("/"), ""]
        files = DATA_SETS.get(f"{owner}/{name}")
        if files is None:
            self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        elif action == "resolve":
            body = files["/".join(rest[1:-1])]
            self.server.served.append(path)
            self.reply(body, 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()})
        elif action == "tree":
            tree = [
                {"type": "file", "path": file, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for file, body in files.items()
            ]
            self.reply(json.dumps(tree).encode(), 200, {})
        else:
            info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            self.reply(json.dumps(info).encode(), 200, {})

    do_HEAD = do_GET

    def reply(self, body, status, headers):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.served = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The library reads its environment variables once, on import.
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ids_of(source, **selection):
    return [task.instance_id for task in load_tasks(source, **selection)]


def test_the_default_split_is_test_and_no_other_is_downloaded(hub):
    assert ids_of("hf:acme/bench") == ["test-1", "test-2"]
    assert not any("train" in path or "dev" in path for path in hub.served)


def test_the_default_falls_back_to_train():
    assert ids_of("hf:acme/gym") == ["gym-1"]


def test_a_set_of_json_lines_without_splits_is_read_whole_or_by_folder():
    assert ids_of("hf:acme/multi") == ["go-1", "java-1"]
    assert ids_of("hf:acme/multi", split="java") == ["java-1"]


def test_a_split_that_is_stored_in_two_types_is_read_once():
    assert ids_of("hf:acme/both") == ["both-1"]


def test_cached_splits_do_not_mix():
    assert ids_of("hf:acme/bench", split="dev") == ["dev-1"]
    assert ids_of("hf:acme/bench", split="train") == ["train-1"]


def test_offline_reads_the_cache_and_never_takes_another_split_instead(monkeypatch):
    ids_of("hf:acme/bench", split="train")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ids_of("hf:acme/bench", split="train") == ["train-1"]
    for source in ("hf:acme/bench", "hf:acme/gym"):
        with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
            ids_of(source)


def test_the_cache_serves_what_it_holds_whole_while_the_hub_is_unreachable(hub):
    ids_of("hf:acme/multi")
    ids_of("hf:acme/bench", split="train")
    hub.shutdown()
    hub.socket.close()
    assert ids_of("hf:acme/multi") == ["go-1", "java-1"]
    for source in ("hf:acme/bench", "hf:acme/gym"):
        with pytest.raises(InputError, match=r"could not be downloaded.*Check the connection"):
            ids_of(source)


def test_offline_takes_no_cached_folder_for_the_whole_set(monkeypatch):
    ids_of("hf:acme/multi", split="java")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        ids_of("hf:acme/multi")


@pytest.mark.parametrize(
    ("source", "split", "message"),
    [
        ("hf:acme/bench", "tset", "no split tset. Choose one of: dev, test, train"),
        ("hf:acme/gym", "test", "no split test. Choose one of: train"),
        ("hf:acme/text", None, "no Parquet or JSON Lines files"),
        ("hf:acme/multi", "c", "no split c. Choose one of: go, java"),
        ("hf:acme/absent", None, "no such data set"),
        ("hf:", None, "Write hf:OWNER/NAME"),
    ],
)
def test_bad_names(source, split, message):
    with pytest.raises(InputError, match=message):
        load_tasks(source, split=split)
