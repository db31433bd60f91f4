"""Turning a pointer into a later release into patches, and finding its test lists by running them."""

import logging
import threading
from collections.abc import Sequence

from pydantic import BaseModel

from repairgym.errors import BuildError
from repairgym.files import content_key
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Suite, run_hidden_tests
from repairgym.images.baseline import baseline_of
from repairgym.images.build import builder_on, read_release
from repairgym.patches.changes import Blob, FileChange, Tree
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.store.home import Store
from repairgym.store.image import Image
from repairgym.task import ReleaseFix, Splice

log = logging.getLogger(__name__)
_reading = threading.Lock()
_latest: dict[str, Tree] = {}


class Resolved(BaseModel):
    """The task's columns that the pointer stands for."""

    patch: str
    test_patch: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]


def resolve_release_fix(
    pointer: ReleaseFix, image: Image, args: Sequence[str], backend: str | Backend
) -> Resolved:
    def make() -> Resolved:
        old, new = baseline_of(image), _release_files(pointer.source, backend)
        fix, tests = _spliced(pointer.fix, old, new), _spliced(pointer.tests, old, new)
        log.info("Running the hidden tests before and after the fix")

        def run(changes: list[FileChange]) -> TestRun:
            files = {change.path: change.new for change in changes}
            return run_hidden_tests(
                get_backend(backend), image, Limits(), files, Suite(pointer.test_files, args=tuple(args))
            )

        before, after = run(tests), run(tests + fix)
        passing = [name for name, result in after.tests.items() if result.passed]
        fixed = tuple(name for name in passing if not before.result_of(name).passed)
        broken = [name for name, x in before.tests.items() if x.passed and not after.result_of(name).passed]
        if len(fixed) != pointer.failing or broken:
            raise BuildError(
                f"The fix should turn {pointer.failing} tests to passing and break none, but turns "
                f"{len(fixed)} and breaks {len(broken)}. Check `release_fix`. The last run ended:\n"
                + after.ending
            )
        kept = tuple(name for name in passing if name not in fixed)
        return Resolved(
            patch=write_diff(fix), test_patch=write_diff(tests), fail_to_pass=fixed, pass_to_pass=kept
        )

    key = content_key(pointer.model_dump(), args)
    return Store.current().once(f"results/{image.id}/fixes", key, Resolved, make)


def _release_files(source: str, backend: str | Backend) -> Tree:
    """The latest release is remembered, since its tasks come together."""
    with _reading:
        if source not in _latest:
            _latest.clear()
            with builder_on(backend) as builder:
                _latest[source] = read_release(builder, source).files
        return _latest[source]


def _spliced(splices: Sequence[Splice], old: Tree, new: Tree) -> list[FileChange]:
    changes = []
    for path in dict.fromkeys(splice.path for splice in splices):
        if path not in new:
            raise BuildError(f"The later release has no file {path}. Correct `release_fix`.")
        lines, later = _lines(old.get(path, Blob(b""))), _lines(new[path])
        # From the end, so that the earlier ranges stay where they are.
        for splice in sorted(
            (x for x in splices if x.path == path), key=lambda x: (x.old, x.new), reverse=True
        ):
            lines[slice(*splice.old)] = later[slice(*splice.new)]
        changes.append(FileChange(path, old.get(path), Blob(b"".join(lines), old.get(path, new[path]).mode)))
    return changes


def _lines(blob: Blob) -> list[bytes]:
    *whole, rest = blob.data.split(b"\n")
    return [line + b"\n" for line in whole] + ([rest] if rest else [])
