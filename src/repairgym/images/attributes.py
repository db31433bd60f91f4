"""The changes that git makes to a file as it checks it out, as the repository's .gitattributes ask."""

import posixpath
import re
from contextlib import suppress
from dataclasses import replace

from pathspec import GitIgnoreSpec

from repairgym.errors import PatchError
from repairgym.images.git_objects import Tracked
from repairgym.patches.apply import Applied, apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange, Tree

_CONVERTS = re.compile(rb"eol=crlf|\bident\b|working-tree-encoding")
_RULE = re.compile(r'(?m)^[ \t]*("[^"]+"|[^\s#!"]\S*)[ \t]+(.+)')


class Attributes:
    """Applies `eol`, `ident` and `working-tree-encoding`. Filters are programs, so none is run."""

    def __init__(self, files: Tree) -> None:
        paths = sorted(
            (x for x in files if posixpath.basename(x) == ".gitattributes"), key=lambda x: x.count("/")
        )
        self._rules: list[tuple[str, GitIgnoreSpec, list[str]]] = []
        if not any(_CONVERTS.search(files[path].data) for path in paths):
            return
        macros = {"binary": ["-text"]}
        for path in paths:
            for pattern, text in _RULE.findall(files[path].data.decode("utf-8-sig", "replace")):
                settings = [each for word in text.split() for each in macros.get(word, [word])]
                if pattern.startswith("[attr]"):
                    macros[pattern.removeprefix("[attr]")] = settings
                    continue
                # Unlike in .gitignore, a pattern for a folder says nothing of the files in it.
                pattern = pattern.strip('"') + "\1" * (not pattern.endswith("**"))
                with suppress(ValueError, re.error):
                    spec = GitIgnoreSpec.from_lines([pattern])
                    self._rules.append((path.removesuffix(".gitattributes"), spec, settings))

    @property
    def rewrites_text(self) -> bool:
        """Whether any rule changes more than line ends."""
        return any(x.startswith(("ident", "working-tree-encoding")) for *_, each in self._rules for x in each)

    def checked_out(self, path: str, blob: Blob) -> Blob:
        """Give the file as a checkout on Linux has it."""
        settings, data = self._settings_of(path), blob.data
        if not settings or blob.mode == SYMLINK:
            return blob
        if settings.get("ident") == "set":
            data = data.replace(b"$Id$", f"$Id: {Tracked.of(blob).id} $".encode())
        text = settings.get("text") or settings.get("crlf")
        is_text = text != "unset" and not (text == "auto" and (b"\0" in data or b"\r" in data))
        if is_text and settings.get("eol") == "crlf":
            data = re.sub(rb"(?<!\r)\n", b"\r\n", data)
        if encoding := settings.get("working-tree-encoding"):
            mark = "\ufeff" * encoding.upper().endswith("-BOM")
            with suppress(LookupError, ValueError):  # git too leaves such a file as it is.
                data = (mark + data.decode()).encode(encoding.upper().removesuffix("-BOM")) if data else data
        return Blob(data, blob.mode)

    def checked_in(self, path: str, blob: Blob) -> Blob:
        """Undo `ident` and `working-tree-encoding`, which git's own diffs know nothing of."""
        settings, data = self._settings_of(path), blob.data
        if encoding := settings.get("working-tree-encoding"):
            with suppress(LookupError, ValueError):
                data = data.decode(encoding.upper().removesuffix("-BOM")).removeprefix("\ufeff").encode()
        if settings.get("ident") == "set":
            data = re.sub(rb"\$Id: [0-9a-f]+ \$", b"$Id$", data)
        return blob if blob.mode == SYMLINK else Blob(data, blob.mode)

    def _settings_of(self, path: str) -> dict[str, str]:
        found = {}
        for folder, spec, settings in self._rules:
            if path.startswith(folder) and spec.match_file(f"{path.removeprefix(folder)}\1"):
                for setting in settings:
                    name, _, value = setting.partition("=")
                    found[name.lstrip("-!")] = value or {"-": "unset", "!": ""}.get(name[:1], "set")
        return found


def apply_to_checkout(patch: str, files: Tree) -> Applied:
    """Apply a patch that was made against the files as they are checked out, or else as git stores them."""
    try:
        return apply_patch(patch, files)
    except PatchError:
        attributes = Attributes(files)
        if not attributes.rewrites_text:
            raise
    applied = apply_patch(patch, {path: attributes.checked_in(path, blob) for path, blob in files.items()})
    changes = (
        FileChange(
            x.path, files.get(x.path), x.new and attributes.checked_out(x.path, x.new) if x.old else x.new
        )
        for x in applied.changes
    )
    return replace(applied, changes=tuple(changes))
