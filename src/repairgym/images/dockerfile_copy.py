"""Selects files and copies them between trees, by Docker's rules for `COPY`, `ADD` and .dockerignore."""

import io
import lzma
import posixpath
import stat
import tarfile
import zlib
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, cast

from pathspec import PathSpec

from repairgym.errors import BuildError
from repairgym.images.filetree import File, FileTree, Folder, apply_layer


def remove_ignored(tree: FileTree, rules: str) -> None:
    """Apply a .dockerignore. Unlike git's, its patterns all start at the top."""
    lines = (line.strip() for line in rules.splitlines() if line.strip() and not line.startswith("#"))
    patterns = ("!" * x.startswith("!") + posixpath.normpath(f"/{x.lstrip('!').lstrip('/')}") for x in lines)
    try:
        spec = PathSpec.from_lines("gitignore", patterns)
    except ValueError as error:
        raise BuildError(f".dockerignore has a malformed pattern ({error}). Correct it.") from None

    def is_ignored(path: str) -> bool:
        above = [path[1:at] for at, character in enumerate(f"{path}/") if at and character == "/"]
        verdicts = (x.include for x in reversed(spec.patterns) if any(map(x.match_file, above)))
        return bool(next(verdicts, False))

    for path, _ in reversed(list(tree.walk())):
        node = tree.get(path)
        if path != "/" and not (isinstance(node, Folder) and node.children) and is_ignored(path):
            tree.remove(path)


def matching_paths(tree: FileTree, pattern: str) -> list[str]:
    """List the paths that a source of `COPY` names. It may have wildcards."""
    found = ["/"]
    for part in filter(None, posixpath.normpath(f"/{pattern}").split("/")):
        found = [
            posixpath.join(path, name)
            for path in found
            if isinstance(folder := tree.get(tree.real_path(path)), Folder)
            for name in sorted(folder.children)
            if name == part or fnmatchcase(name, part.replace("[^", "[!"))
        ]
    return [path for path in found if tree.has(path)]


def copy_path(
    source: FileTree, path: str, tree: FileTree, target: str, mode: int | None = None
) -> dict[str, int]:
    """Copy a file to `target` or into it, or merge a folder's contents into it. Give the new paths' modes."""
    top, made = source.real_path(path), {}
    if source.file(top) and (target.endswith("/") or isinstance(tree.get(tree.real_path(target)), Folder)):
        target = posixpath.join(target, posixpath.basename(path))
    above = tree.real_path(target if isinstance(source.get(top), Folder) else posixpath.dirname(target))
    while not tree.get(above):
        made[above], above = Folder().mode, posixpath.dirname(above)
    for each, node in source.walk(top):
        place = posixpath.normpath(posixpath.join(target, posixpath.relpath(each, top)))
        kept = node.mode if mode is None or stat.S_ISLNK(node.mode) else stat.S_IFMT(node.mode) | mode
        if isinstance(node, File):
            tree.put(place := tree.place_of(place), replace(node, mode=kept))
            made[place] = kept
        elif each == top:
            tree.make_folder(tree.real_path(place))
        else:
            place = tree.real_path(place)
            made[place] = tree.make_folder(place).mode = kept
    return made


def unpacked_tar(source: FileTree, path: str, folder: Path) -> FileTree | None:
    """Give the contents of a tar file, as `ADD` unpacks them, or None for any other file."""
    if not (file := source.file(source.real_path(path))):
        return None
    try:
        with tarfile.open(fileobj=io.BytesIO(file.read())) as tar:
            (plain := cast("IO[bytes]", tar.fileobj)).seek(0)
            apply_layer(tree := FileTree(), plain, folder / "spool")
    except tarfile.ReadError:
        return None
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise BuildError(f"{path[1:]} is damaged ({error}). Pack it again.") from None
    for each, found in tree.files().items():
        tree.put(each, replace(found, data=found.read()))
    return tree if tree.files() else None
