"""Compiles a snapshot, and takes the bytecode of unchanged modules from the repository's latest build.

A module's bytecode follows from its path and its bytes alone, so the layer is the same with any neighbour.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from repairgym.files import content_key
from repairgym.images.snapshot import as_entries, bytecode_source
from repairgym.images.steps import Step, StepRecord
from repairgym.languages.python import commands, conventions
from repairgym.languages.python.pytest_runner import in_sandbox_file
from repairgym.patches.changes import Blob, Tree
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, Chunks, Layer, StoreDamaged

_MANY_TEST_FILES = 300
_PLAIN_BYTECODE = re.compile(r"(.*/)__pycache__/([^/]+)\.cpython-\d+\.pyc")


class SnapshotCompiler:
    """Compiles one snapshot's files for one toolchain. Without an `origin` it shares nothing."""

    def __init__(self, store: Store, origin: str, toolchain: Sequence[Layer], files: Tree) -> None:
        self._store, self._files = store, files
        self._is_large = sum(x.endswith(".py") and conventions.is_test(x) for x in files) > _MANY_TEST_FILES
        digests = [layer.digest for layer in toolchain]
        # Bytecode that a snapshot ships is a file of that commit, which no other's image may get.
        shares = origin and not any(map(bytecode_source, files))
        self._key = content_key("latest snapshot", origin, digests, self._is_large) if shares else ""
        self._has_compiled = False

    def compile(self, step: Step) -> None:
        """Reset the files' times, and compile them."""
        known = list(self._known())
        with suppress(OSError):  # The repository may have a file in a folder's place.
            step.sandbox.apply(as_entries(((path, blob) for _, _, path, blob in known), MTIME))
        program, listing = f"{RUN_DIR}/compile_snapshot.py", f"{RUN_DIR}/compiled.json"
        step.sandbox.write(program, in_sandbox_file("compile_snapshot.py"))
        step.sandbox.write(listing, json.dumps({source: digest for source, digest, *_ in known}).encode())
        script = f"""
find . -name .git -prune -exec rm -rf {{}} +
find . ! -type d \\( -newermt @{MTIME} -o ! -newermt @{MTIME - 1} \\) -exec touch -h -d @{MTIME} {{}} +
{commands.finish_snapshot(program, listing, large=self._is_large)}"""
        step.run("Compiling the snapshot", script)
        self._has_compiled = True

    def offer(self, layer: Layer) -> None:
        """Offer the finished layer's bytecode to the next build, unless the layer came from the store."""
        if self._key and self._has_compiled:
            self._store.put("steps", self._key, StepRecord(layer=layer))

    def _known(self) -> Iterator[tuple[str, str, str, Blob]]:
        """For each module that the latest build shares, yield its path and digest, and then its bytecode."""
        if not (latest := self._key and self._store.get("steps", self._key, StepRecord)):
            return
        with suppress(StoreDamaged):  # The rest is compiled.
            members = {f"/{x.path}": x for x in self._store.members(latest.layer)}
            for path, member in members.items():
                if not (found := _PLAIN_BYTECODE.fullmatch(path)):
                    continue
                source = f"{found[1]}{found[2]}.py"
                ours, theirs = self._files.get(source.removeprefix(f"{REPO_ROOT}/")), members.get(source)
                if ours and theirs and isinstance(theirs.data, Chunks):
                    digest = hashlib.sha256(ours.data).hexdigest()
                    if list(theirs.data.digests) == [digest]:
                        yield source, digest, path, Blob(member.read())
