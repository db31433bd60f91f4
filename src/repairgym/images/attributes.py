"""The changes that git makes to a file as it checks it out, as the repository's .gitattributes ask."""

import posixpath
import re
from contextlib import suppress

from pathspec import GitIgnoreSpec

from repairgym.images.git_objects import Tracked
from repairgym.patches.changes import SYMLINK, Blob, Tree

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
        for path in paths:
            for pattern, settings in _RULE.findall(files[path].data.decode("utf-8-sig", "replace")):
                # Unlike in .gitignore, a pattern for a folder says nothing of the files in it.
                pattern = pattern.strip('"') + "\1" * (not pattern.endswith("*"))
                with suppress(ValueError):
                    spec = GitIgnoreSpec.from_lines([pattern])
                    self._rules.append((path.removesuffix(".gitattributes"), spec, settings.split()))

    def checked_out(self, path: str, blob: Blob) -> Blob:
        """Give the file as a checkout on Linux has it."""
        settings, data = self._settings_of(path), blob.data
        if not settings or blob.mode == SYMLINK:
            return blob
        if settings.get("ident") == "set":
            data = data.replace(b"$Id$", f"$Id: {Tracked.of(blob).id} $".encode())
        is_guessed = settings.get("text") == "auto"
        is_text = settings.get("text") != "unset" and not (is_guessed and (b"\0" in data or b"\r" in data))
        if is_text and settings.get("eol") == "crlf":
            data = re.sub(rb"(?<!\r)\n", b"\r\n", data)
        if encoding := settings.get("working-tree-encoding"):
            mark = "\ufeff" * encoding.upper().endswith("-BOM")
            with suppress(LookupError, ValueError):  # git too leaves such a file as it is.
                data = (mark + data.decode()).encode(encoding.upper().removesuffix("-BOM")) if data else data
        return Blob(data, blob.mode)

    def _settings_of(self, path: str) -> dict[str, str]:
        found = {}
        for folder, spec, settings in self._rules:
            if path.startswith(folder) and spec.match_file(f"{path.removeprefix(folder)}\1"):
                for setting in settings:
                    name, _, value = setting.replace("binary", "-text").partition("=")
                    found[name.lstrip("-!")] = value or {"-": "unset", "!": ""}.get(name[:1], "set")
        return found
