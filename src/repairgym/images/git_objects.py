"""Writes a history of one commit on the host, as loose objects so that a layer can replace any of them."""

import hashlib
import os
import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from repairgym.patches.changes import Blob
from repairgym.store.layers import MTIME

_SIGNATURE = b"repairgym <repairgym@localhost> %d +0000" % MTIME
_FOLDER = 0o40000


class Tracked(NamedTuple):
    """A file's entry in git's index."""

    mode: int
    size: int
    id: str

    @classmethod
    def of(cls, blob: Blob) -> "Tracked":
        return cls(blob.mode, len(blob.data), _id(framed(b"blob", blob.data)))


def framed(kind: bytes, body: bytes) -> bytes:
    return b"%s %d\0%s" % (kind, len(body), body)


def _object_path(object_id: str) -> str:
    return f"objects/{object_id[:2]}/{object_id[2:]}"


def loose(git_object: bytes) -> tuple[str, bytes]:
    """Return a framed object's path from `.git`, and the bytes to store there."""
    return _object_path(_id(git_object)), zlib.compress(git_object)


class History:
    """All that git needs beside the blobs."""

    def __init__(self, files: Mapping[str, Tracked], tags: tuple[str, ...]) -> None:
        self.files, self.tags = files, tags
        self.trees: dict[str, bytes] = {}
        """Each folder's framed tree object. The root is the empty string."""
        folders: dict[str, dict[str, Tracked | None]] = {"": {}}
        for path, file in files.items():
            folder, _, name = path.rpartition("/")
            folders.setdefault(folder, {})[name] = file
            while folder:
                folder, _, name = folder.rpartition("/")
                folders.setdefault(folder, {})[name] = None
        for folder in sorted(folders, key=len, reverse=True):
            self.trees[folder] = self._tree(folder, folders[folder])

    def _tree(self, folder: str, children: Mapping[str, Tracked | None]) -> bytes:
        rows = []
        for name, file in children.items():
            mode = file.mode if file else _FOLDER
            child_id = file.id if file else _id(self.trees[f"{folder}/{name}".removeprefix("/")])
            row = b"%o %s\0%s" % (mode, os.fsencode(name), bytes.fromhex(child_id))
            rows.append((os.fsencode(name if file else f"{name}/"), row))
        return framed(b"tree", b"".join(row for _, row in sorted(rows)))

    def object_paths(self) -> set[str]:
        ids = [*(file.id for file in self.files.values()), *map(_id, self.trees.values())]
        return set(map(_object_path, ids))

    def head(self) -> dict[str, bytes]:
        """The commit, its tags and the index, by path from `.git`."""
        root = _id(self.trees[""]).encode()
        commit = framed(
            b"commit", b"tree %s\nauthor %s\ncommitter %s\n\nSnapshot\n" % (root, _SIGNATURE, _SIGNATURE)
        )
        refs = {"refs/heads/main": commit}
        for tag in self.tags:
            facts = (_id(commit).encode(), os.fsencode(tag), _SIGNATURE)
            refs[f"refs/tags/{tag}"] = framed(
                b"tag", b"object %s\ntype commit\ntag %s\ntagger %s\n\nVersion\n" % facts
            )
        named = {name: f"{_id(target)}\n".encode() for name, target in refs.items()}
        return dict(map(loose, refs.values())) | named | {"index": self._index()}

    def _index(self) -> bytes:
        rows = [b"DIRC", struct.pack(">2I", 2, len(self.files))]
        for name, file in sorted((os.fsencode(path), file) for path, file in self.files.items()):
            status = (MTIME, 0, MTIME, 0, 0, 0, file.mode, 0, 0, file.size)
            row = struct.pack(">10I20sH", *status, bytes.fromhex(file.id), min(len(name), 0xFFF)) + name
            rows.append(row + bytes(8 - len(row) % 8))
        data = b"".join(rows)
        return data + bytes.fromhex(_id(data))


def _id(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()
