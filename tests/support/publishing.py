"""Debian's registry on loopback, and images to put into it."""

import gzip
import hashlib
import io
import json
import re
import shutil
import stat
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import requests

from repairgym.images.base import download_debian_packages
from repairgym.store.disk import locked
from repairgym.store.home import Store
from repairgym.store.programs import architecture

from projects import eventually

TIME = 1_700_000_000
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OCI, _DOCKER = "application/vnd.oci.image", "application/vnd.docker"


def _program():
    folder = Store.current().root.parent / "docker-registry"
    program = folder / "unpacked/usr/bin/docker-registry"
    with locked(folder.with_suffix(".lock")):
        if not program.exists():
            shutil.rmtree(folder, ignore_errors=True)
            download_debian_packages(folder, "docker-registry")
    return program


@contextmanager
def running_registry(folder, **settings):
    program = shutil.which("docker-registry") or _program()
    storage = {"filesystem": {"rootdirectory": str(folder / "data")}}
    config = {"version": 0.1, "storage": storage, "http": {"addr": "127.0.0.1:0"}, **settings}
    (folder / "config.yml").write_text(json.dumps(config))
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen([program, "serve", folder / "config.yml"], stdout=file, stderr=file) as process,
    ):
        try:
            eventually(lambda: "listening on" in log.read_text() or process.poll() is not None)
            yield Registry(re.search(r"listening on ([\d.:]+)", log.read_text())[1], log)
        finally:
            process.kill()


def digest_of(blob):
    with blob.open("rb") if isinstance(blob, Path) else io.BytesIO(blob) as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


class Registry:
    def __init__(self, address, log):
        self.address, self.folder, self._log = address, log.parent, log
        self._session, self._uploaded = requests.Session(), {}
        self._session.trust_env = False

    def downloads_of(self, blob):
        return len(re.findall(f'"GET /v2/\\S+/blobs/{digest_of(blob)} ', self._log.read_text()))

    def _upload(self, repository, blob):
        """`blob` is bytes, or a file's path."""
        url = f"http://{self.address}/v2/{repository}/blobs/uploads/"
        if blob in self._uploaded:
            digest, source = self._uploaded[blob]
            assert self._session.post(url, params={"mount": digest, "from": source}).status_code == 201
        else:
            digest, target = digest_of(blob), self._session.post(url).headers["Location"]
            data = blob.read_bytes() if isinstance(blob, Path) else blob
            self._session.put(target, params={"digest": digest}, data=data).raise_for_status()
            self._uploaded[blob] = digest, repository
        return {"digest": digest, "size": blob.stat().st_size if isinstance(blob, Path) else len(blob)}

    def _put(self, name, manifest):
        repository, _, tag = name.partition(":")
        url, data = f"http://{self.address}/v2/{repository}/manifests/{tag or 'latest'}", json.dumps(manifest)
        self._session.put(url, data=data, headers={"Content-Type": manifest["mediaType"]}).raise_for_status()
        return {"mediaType": manifest["mediaType"], "digest": digest_of(data.encode()), "size": len(data)}

    def push(self, name, layers, env=(PATH,), processor=None, in_list=False):
        """Gives the image's full name. With only gzipped layers it is in Docker's format, else in OCI's."""
        repository, processor = name.partition(":")[0], processor or architecture()
        endings = [
            "" if isinstance(x, Path) else {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}.get(x[:2], "")
            for x in layers
        ]
        descriptors = [self._upload(repository, layer) for layer in layers]
        diff_ids = [
            digest_of(gzip.decompress(layer)) if ending == "+gzip" else descriptor["digest"]
            for layer, ending, descriptor in zip(layers, endings, descriptors, strict=True)
        ]
        platform = {"architecture": processor, "os": "linux"}
        config = {**platform, "config": {"Env": env}, "rootfs": {"type": "layers", "diff_ids": diff_ids}}
        kinds = [f"{_OCI}.manifest.v1+json", f"{_OCI}.config.v1+json"]
        kinds += [f"{_OCI}.layer.v1.tar{ending}" for ending in endings]
        if set(endings) == {"+gzip"}:
            kinds = [f"{_DOCKER}.distribution.manifest.v2+json", f"{_DOCKER}.container.image.v1+json"]
            kinds += [f"{_DOCKER}.image.rootfs.diff.tar.gzip"] * len(layers)
        manifest = {
            "schemaVersion": 2,
            "mediaType": kinds[0],
            "config": {"mediaType": kinds[1], **self._upload(repository, json.dumps(config).encode())},
            "layers": [{"mediaType": kind, **x} for kind, x in zip(kinds[2:], descriptors, strict=True)],
        }
        listed = self._put(name, manifest) | {"platform": platform}
        if in_list:
            self._put(name, {"schemaVersion": 2, "mediaType": f"{_OCI}.index.v1+json", "manifests": [listed]})
        return f"{self.address}/{name}"


def entry(name, data=b"", kind=tarfile.REGTYPE, mode=0o644, to="", mtime=TIME):
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.linkname, info.mtime, info.size, info.uid = (
        kind,
        mode,
        to,
        mtime,
        len(data),
        1000,
    )
    return info, data


def tar_of(*entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return archive.getvalue()


def layer_of(*entries):
    return gzip.compress(tar_of(*entries), 1, mtime=0)


def layer_from(sandbox):
    """What was added in the sandbox, with its real times."""
    entries = []
    for path, mode, mtime_ns, data in sandbox.changes():
        name, facts = f".{path}", {"mode": stat.S_IMODE(mode), "mtime": mtime_ns // 10**9}
        if stat.S_ISDIR(mode):
            entries.append(entry(name, kind=tarfile.DIRTYPE, **facts))
        elif stat.S_ISLNK(mode):
            entries.append(entry(name, kind=tarfile.SYMTYPE, to=data.decode(), **facts))
        else:
            entries.append(entry(name, data, **facts))
    return layer_of(*entries)
