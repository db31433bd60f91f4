"""Taking out of an image's files whatever could give a task's answer away."""

import io
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from repairgym.errors import InputError
from repairgym.images.filetree import File, FileTree, symlink
from repairgym.sandbox.protocol import REPO_ROOT

_INSIDE = f"{REPO_ROOT}/"
_BYTECODE = (".pyc", ".pyo")
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".pytype", ".pyre"}
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".f", ".f90", ".java", ".pyx")
_COMPILED = re.compile(r".*\.(o|lo|obj|class|c|cpp|html)")
"""What compilers make of one source file, under its name. Cython's C and HTML quote the source."""
_BUNDLE = re.compile(rb"# v\d git bundle")
_LARGEST_ARCHIVE = 256 << 20
_UNREADABLE = (zipfile.BadZipFile, tarfile.TarError, EOFError, OSError, zlib.error, ValueError, RuntimeError)


def is_residue(path: str) -> bool:
    """Whether git or the interpreter keeps this for itself."""
    return path.endswith(_BYTECODE) or not {".git", *_CACHES}.isdisjoint(path.split("/"))


def take_out(tree: FileTree, paths: Iterable[str], column: str) -> dict[str, File]:
    """Remove `paths`, and return the files that were there."""
    taken: dict[str, File] = {}
    for given in paths:
        path = posixpath.normpath(posixpath.join(REPO_ROOT, given))
        if (path := tree.place_of(path)) in ("/", REPO_ROOT) or tree.real_path(path) == REPO_ROOT:
            raise InputError(f"`{column}` holds {given!r}, which is the whole repository. Name a part of it.")
        taken |= tree.files(path)
        tree.remove(path)
    return taken


def remove_history(tree: FileTree, other_clones: Iterable[str]) -> None:
    """Other projects' repositories stay, since package managers such as cargo work from them."""
    for path, node in list(tree.walk()):
        nested = path.startswith(_INSIDE) and path.endswith("/.git")
        if nested or (path.endswith(".bundle") and isinstance(node, File) and _BUNDLE.match(node.read(16))):
            tree.remove(path)
    for path in other_clones:
        tree.remove(path)


def remove_caches(tree: FileTree, tracked: Collection[str]) -> None:
    """All of the project's bytecode, so that a gap cannot point at the files that matter."""
    for path, _ in list(tree.walk()):
        if path.startswith(_INSIDE) and not _INSTALLED.search(path):
            if (path.endswith(_BYTECODE) and path not in tracked) or posixpath.basename(path) in _CACHES:
                tree.remove(path)
        elif path.endswith(_BYTECODE) and _INSIDE in path:  # Perhaps under a PYTHONPYCACHEPREFIX.
            folder = posixpath.dirname(path[path.index(_INSIDE) :])
            if f"{folder}/{_stem(path)}.py" in tracked:
                tree.remove(path)


def remove_originals(tree: FileTree, originals: Mapping[str, File], tracked: Collection[str]) -> None:
    """`originals` are files that were changed or taken out. No copy or product of one may stay."""
    by_size = defaultdict[int, list[tuple[str, bytes]]](list)
    for path, file in originals.items():
        if not file.is_symlink and (data := file.read()).strip():
            by_size[len(data)].append((path, data))
    if not by_size:
        return
    sums = {(size, zlib.crc32(data)) for size, same in by_size.items() for _, data in same}
    stems = {_stem(path) for path in originals if path.startswith(_INSIDE) and path.endswith(_SOURCES)}
    copied_folders = set()
    for path, file in tree.files().items():
        if path in tracked or file.is_symlink:
            continue
        inside = path.startswith(_INSIDE) and not _INSTALLED.search(path)
        if (inside and _COMPILED.fullmatch(path) and _stem(path) in stems) or _archives(path, file, sums):
            tree.remove(path)
        for original, data in by_size.get(file.size, ()):
            if _named_after(path, original) and file.read() == data:
                same_name = posixpath.basename(path) == posixpath.basename(original)
                if same_name and (now := tree.file(original)):
                    tree.put(path, replace(file, data=now.data))
                else:
                    tree.remove(path)
                if same_name:
                    copied_folders.add(_tops(path, original))
    for copy, source in copied_folders:
        _refresh(tree, copy, source)


def _stem(path: str) -> str:
    return re.split(r"[.$]", posixpath.basename(path).lstrip("."))[0]


def _named_after(path: str, original: str) -> bool:
    """Many packages have the very same `__init__.py`, so its folder must match too."""
    folders = {posixpath.basename(posixpath.dirname(each)) for each in (path, original)}
    return _stem(path) == _stem(original) and (_stem(path) != "__init__" or len(folders) == 1)


def _tops(copy: str, source: str) -> tuple[str, str]:
    """The highest folders, or else the files, that bear the same name on the way up from both."""
    while True:
        parents = posixpath.dirname(copy), posixpath.dirname(source)
        if len(set(map(posixpath.basename, parents))) > 1 or {"/", REPO_ROOT} & set(parents):
            return copy, source
        copy, source = parents


def _refresh(tree: FileTree, copy: str, source: str) -> None:
    """Drop a copy's bytecode. An installed one is linked to the repository, so that a fix takes effect."""
    parent, name = posixpath.split(copy)
    stem = name.removesuffix(".py")
    beside = [*tree.files(f"{parent}/__pycache__"), f"{parent}/{stem}.pyc", f"{parent}/{stem}.pyo"]
    for path in [*tree.files(copy), *(path for path in beside if _stem(path) == stem)]:
        counterpart = source + path.removeprefix(copy)
        if path.endswith(_BYTECODE):
            tree.remove(path)
        elif _INSTALLED.search(path) and path.endswith(".py") and tree.file(counterpart):
            tree.put(path, symlink(counterpart))


def _archives(path: str, file: File, sums: set[tuple[int, int]]) -> bool:
    """Whether it is a wheel, or a package built in the repository, that holds a file of such size and CRC."""
    built_here = path.startswith(_INSIDE) and not _INSTALLED.search(path)
    zipped = path.endswith((".whl", ".egg")) or (built_here and path.endswith((".zip", ".jar")))
    if file.size > _LARGEST_ARCHIVE:
        return False
    with suppress(*_UNREADABLE):
        if zipped:
            with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
                return any((info.file_size, info.CRC) in sums for info in archive.infolist())
        if built_here and path.endswith((".tar.gz", ".tgz", ".tar")):
            sizes = {size for size, _ in sums}
            with tarfile.open(fileobj=io.BytesIO(file.read())) as tar:
                found = (tar.extractfile(info) for info in tar if info.isfile() and info.size in sizes)
                return any((len(data := x.read()), zlib.crc32(data)) in sums for x in found if x)
    return False
