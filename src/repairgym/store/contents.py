"""Keeps the bytes of all layers' files once each, compressed, and named by their SHA-256.

A file is one chunk, unless it is large or one of git's packs. Chunks are not flushed to the disk, since each
is checked whenever it is read or stored again.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import zstandard

from repairgym.errors import SetupError
from repairgym.store.disk import partial_file

LARGEST_CHUNK = 4 << 20
DIGEST = re.compile(r"[0-9a-f]{64}")
_ZLIB_HEADER = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_SMALLEST_PACK_CHUNK, _MOST_PACK_CHUNKS = 4096, 4096


class _Codecs(threading.local):
    """Zstandard's contexts, which threads cannot share."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def compressed(data: bytes) -> bytes:
    return _codecs.compressor.compress(data)


def decompressed(frame: bytes, most: int) -> bytes | None:
    """Give a frame's bytes, or None if it is damaged or holds more than `most`."""
    with suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(frame) <= most:
            return _codecs.decompressor.decompress(frame)
    return None


def chunks_of(path: str, size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Cut a file's bytes into chunks, in the same places however they come in `pieces`.

    git compresses each object of a pack apart, so a pack is cut where objects start. Two commits' packs then
    share the chunks of the files that they have in common.
    """
    is_pack = path.endswith(".pack")
    least = max(_SMALLEST_PACK_CHUNK, (1 << size.bit_length()) // _MOST_PACK_CHUNKS)
    rest = b""
    for piece in pieces:
        data, start = rest + piece, 0
        while True:
            end = start + LARGEST_CHUNK
            if is_pack and (header := _ZLIB_HEADER.search(data, start + least, end)):
                end = header.start()
            elif end > len(data):
                break
            yield data[start:end]
            start = end
        rest = data[start:]
    if rest:
        yield rest


@dataclass(frozen=True)
class Contents:
    folder: str
    partial_folder: Path

    def file(self, digest: str) -> str:
        return f"{self.folder}/{digest[:2]}/{digest[2:]}"

    def get(self, digest: str) -> bytes | None:
        """Give a chunk, or None if it is absent or damaged."""
        data = self._unchecked(digest)
        return data if data is not None and hashlib.sha256(data).hexdigest() == digest else None

    def _unchecked(self, digest: str) -> bytes | None:
        try:
            fd = os.open(self.file(digest), os.O_RDONLY)
            try:
                return decompressed(os.read(fd, min(os.fstat(fd).st_size, 2 * LARGEST_CHUNK)), LARGEST_CHUNK)
            finally:
                os.close(fd)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise SetupError(
                f"Cannot read {self.file(digest)}: {error.strerror}. Check its disk, or delete it."
            ) from error

    @contextmanager
    def adding(self) -> Iterator[Callable[[bytes], str]]:
        """Give a function that stores a chunk. If the disk fills, the new ones are removed again.

        Another writer may have counted on one of them. Its layer is then found damaged, and built again.
        """
        new: list[str] = []
        try:
            yield lambda data: self._put(data, new)
        except OSError:
            for file in new:
                with suppress(OSError):
                    os.unlink(file)
            raise

    def _put(self, data: bytes, new: list[str]) -> str:
        """Store a chunk and give its digest. A damaged copy is replaced, for every layer that has it."""
        digest = hashlib.sha256(data).hexdigest()
        if self._unchecked(digest) == data:
            return digest
        file, frame = self.file(digest), compressed(data)
        try:
            new.append(file)
            _create(file, frame)
        except FileExistsError:  # It is damaged, or another process is still writing it.
            new.pop()
            with partial_file(self.partial_folder) as partial:
                partial.write_bytes(frame)
                partial.replace(file)
        return digest

    def sizes(self) -> dict[str, int]:
        """Give the disk space of each chunk."""
        sizes = {}
        for digest, entry in self._entries():
            with suppress(FileNotFoundError):
                sizes[digest] = entry.stat().st_blocks * 512
        return sizes

    def remove_all_but(self, keep: Collection[str]) -> None:
        for digest, entry in self._entries():
            if digest not in keep:
                os.unlink(entry)

    def _entries(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        for folder in Path(self.folder).glob("[0-9a-f][0-9a-f]/"):
            for entry in list(os.scandir(folder)):
                if DIGEST.fullmatch(digest := folder.name + entry.name):
                    yield digest, entry


def _create(file: str, data: bytes) -> None:
    """Write a new file in place. No layer names it yet, so a rename would only double the cost."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        fd = os.open(file, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        fd = os.open(file, flags, 0o666)
    try:
        write_all(fd, data)
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
