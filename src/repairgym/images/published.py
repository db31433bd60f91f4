"""Turns a published image into a task's image, and tells whether this machine has a task's image already.

The task's image has the same layers, with a snapshot on top that hides every leak.
"""

import hashlib
import logging
import os
import posixpath
import stat
import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from repairgym.datasets.sources import without_implied_image
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import BuildError, InputError, PatchError, RepairGymError, SetupError, joined
from repairgym.files import content_key
from repairgym.images import adapt, git
from repairgym.images.build import build_image, builder_on, image_key, without_edits
from repairgym.images.built import BuiltImage, ImageResult, withhold
from repairgym.images.dockerfile import environment_keys
from repairgym.images.filetree import File, FileTree, tree_of
from repairgym.images.registry import canonical_name, is_image_name, pull, pull_key
from repairgym.images.snapshot import TRACKED_LIST, as_entries, baseline_of, bytecode_source
from repairgym.images.steps import Builder, Step, image_of, start_history
from repairgym.images.variants import variant_of
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob
from repairgym.runs.driver import run_jobs
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Entry
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, Image
from repairgym.store.programs import architecture
from repairgym.task import Recipe, Task

log = logging.getLogger(__name__)

# Python 3.6 and older refuse the option, and so get no bytecode, which could be stale.
_COMPILE = f"""
xargs -r0 -n 200 -P "$(nproc)" python -m compileall -qq --invalidation-mode checked-hash -- \\
  < {RUN_DIR}/modules >/dev/null 2>&1 || true"""
_LIST_MODULES = f"git ls-files -z | {{ grep -z '\\.py$' || true; }} > {RUN_DIR}/modules"

_TASK_FILES = (".json", ".jsonl", ".gz", ".parquet")


def import_key(task: Task) -> str:
    name, workdir = canonical_name(task.published_image or ""), task.workdir or REPO_ROOT
    removed = (sorted(set(task.hidden_paths)), sorted(set(task.leak_paths)))
    return content_key("imported", architecture(), name, workdir, task.base_commit, task.bug_patch, removed)


def import_image(task: Task, backend: str | Backend) -> BuiltImage:
    """Imports the task's image. Where the row only implied it and it cannot be had, builds from source."""
    try:
        return _import_published(task, backend)
    except (BuildError, SetupError) as error:
        if (from_source := without_implied_image(task)) is task:
            raise
        log.warning("%s: building from source, since its image cannot be had. %s", task.instance_id, error)
    return build_image(from_source, backend)


def _import_published(task: Task, backend: str | Backend) -> BuiltImage:
    """Import the task's image, unless the store has it. A stored image needs no network and no backend."""
    name, workdir = canonical_name(task.published_image or ""), task.workdir or REPO_ROOT

    def make() -> BuiltImage:
        if task.bug_patch and (variant := _as_variant(task, backend)):
            return variant
        pulled = pull(name)
        with builder_on(backend) as builder:
            try:
                return _with_snapshot(builder, adapt.adapt_image(builder, pulled.image, workdir), task, name)
            except BuildError as error:
                raise BuildError(f"Cannot use the image {name}. {error}") from error

    built = Store.current().once("images", import_key(task), BuiltImage, make, lambda x: x.stored_layers)
    return built.model_copy(update={"recipe": task.recipe or Recipe()})


def _as_variant(task: Task, backend: str | Backend) -> BuiltImage | None:
    """Put the task's bug over an import that all bugs on its image share, if a thin layer can hide it."""
    if not all(posixpath.normpath(x).partition("/")[0] not in ("", ".", "..") for x in task.hidden_paths):
        return None
    plain = _import_published(without_edits(task), backend)
    tree, baseline = tree_of(Store.current(), plain.image.layers), baseline_of(plain.image)
    tracked = {f"{REPO_ROOT}/{path}" for path in baseline}
    try:
        applied = apply_patch(task.bug_patch, baseline)
    except PatchError:  # The row may name the commit that has its bug already.
        return None
    if applied.mended or not all(change.path.endswith(".py") for change in applied.changes):
        return None
    # A thin layer hides only tracked files, and gives its own the time of ours.
    hidden = (tree.files(tree.place_of(posixpath.normpath(f"{REPO_ROOT}/{x}"))) for x in task.hidden_paths)
    if not all(path in tracked or adapt.is_git_or_cache(path) for files in hidden for path in files):
        return None
    if any((file := tree.file(x)) and file.mtime != MTIME for x in tracked if x.endswith(".py")):
        return None

    def has_copies(paths: Sequence[str]) -> bool:
        originals = {x: file for path in paths if (file := tree.file(x := f"{REPO_ROOT}/{path}"))}
        adapt.remove_originals(cleaned := tree.copy(), originals, tracked)
        return any(cleaned.members_above(tree))

    def compile_edits(edits: Mapping[str, Blob | None]) -> dict[str, File]:
        with Builder(Store.current(), get_backend(backend)).step(plain.image, network=False) as step:
            step.sandbox.apply(as_entries(edits.items(), MTIME))
            step.sandbox.write(f"{RUN_DIR}/modules", os.fsencode("\0".join(edits)))
            step.run("Compiling the changed modules", _COMPILE, dict(plain.image.env))
            written = {x.path.removeprefix(f"{REPO_ROOT}/"): x for x in step.sandbox.changes(REPO_ROOT)}
        compiled = (x for path, x in written.items() if edits.get(bytecode_source(path) or ""))
        return {x.path: File(x.mode, x.data) for x in compiled}

    return variant_of(plain, task, has_copies, compile_edits)


def _with_snapshot(builder: Builder, image: Image, task: Task, name: str) -> BuiltImage:
    published = tree_of(builder.store, image.layers)
    tree, env = published.copy(), dict(image.env) | adapt.GIT_ENV
    with builder.step(image, network=False) as step:
        checkout = adapt.check_out(step, tree, task.base_commit, task.bug_patch, env)
        in_sandbox = tree.copy()
        tracked = {f"{REPO_ROOT}/{path}" for path in checkout.tracked}
        tracked |= _inject(tree, task.bug_patch)
        adapt.remove_history(tree, checkout.other_clones)
        adapt.remove_caches(tree, tracked)
        answers = adapt.take_out(tree, task.leak_paths, "leak_paths")
        hidden = adapt.take_out(tree, task.hidden_paths, "hidden_paths")
        changed = _changed(published, tree)
        adapt.remove_originals(tree, changed | answers | hidden, tracked)
        step.sandbox.apply(list(_entries(in_sandbox, tree)))
        sources = [path.removeprefix(f"{REPO_ROOT}/") for path in sorted(tracked) if tree.file(path)]
        start_history(step, sources, env, checkout.tag)
        step.run("Compiling the snapshot", _LIST_MODULES + _COMPILE, env)
        committed = [f"{REPO_ROOT}/{path}" for path in adapt.read_paths(step, TRACKED_LIST)]
        times = _times(published, committed, changed.keys() - hidden.keys() - answers.keys())
        _take_snapshot(tree, step, times)
    layer = builder.store.add_layer("snapshot", tree.members_above(published))
    withheld = withhold(builder.store, {path: file.blob() for path, file in hidden.items()})
    return BuiltImage(
        image=image_of([*image.layers, layer], dict(image.env)),
        source=name,
        recipe=Recipe(),
        withheld=withheld,
    )


class _WorkingFiles(Mapping[str, Blob]):
    def __init__(self, tree: FileTree) -> None:
        self._files = {path.removeprefix(f"{REPO_ROOT}/"): x for path, x in tree.files(REPO_ROOT).items()}

    def __getitem__(self, path: str) -> Blob:
        return self._files[path].blob()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _inject(tree: FileTree, bug_patch: str) -> set[str]:
    """Apply the bug to the tree, and return the paths that it touched."""
    try:
        changes = apply_patch(bug_patch, _WorkingFiles(tree)).changes if bug_patch else ()
    except PatchError as error:
        raise InputError(f"`bug_patch` does not apply to the image's repository. {error}") from error
    for change in sorted(changes, key=lambda change: change.new is not None):
        tree.remove(f"{REPO_ROOT}/{change.path}")
        if change.new:
            tree.put(f"{REPO_ROOT}/{change.path}", File(change.new.mode, change.new.data))
    return {f"{REPO_ROOT}/{change.path}" for change in changes}


def _changed(published: FileTree, tree: FileTree) -> dict[str, File]:
    """Find the working files that were changed or removed, and return the image's version of each."""
    return {
        path: old
        for path, old in published.files(REPO_ROOT).items()
        if (new := tree.file(path)) is not old
        and not adapt.is_git_or_cache(path)
        and (not new or new.read() != old.read())
    }


def _entries(old: FileTree, new: FileTree) -> Iterator[Entry]:
    """Yield the changes that bring a sandbox's repository up to `new`. The commit needs nothing else."""
    for member in new.members_above(old):
        path = f"/{member.path}"
        if path.startswith(f"{REPO_ROOT}/") and not stat.S_ISDIR(member.mode):
            file = new.file(path)
            yield Entry(path, member.mode, 0, file.read() if file else b"")


def _times(published: FileTree, committed: Collection[str], changed: Collection[str]) -> dict[str, int]:
    """Choose each tracked file's time: older than all that was built, unless the build is out of date.

    In that case every file with the same suffix is newer, so that no time points at the changed ones.
    """

    def kind(path: str) -> str:
        return posixpath.splitext(path)[1] or posixpath.basename(path)

    files = {path: x for path, x in published.files(REPO_ROOT).items() if not adapt.is_git_or_cache(path)}
    built = max((files[path].mtime for path in files.keys() - committed - set(changed)), default=None)
    if built is None:
        return dict.fromkeys(committed, MTIME)
    later = [path for path in committed if path in files and files[path].mtime > built]
    outdated = set(map(kind, [*changed, *later])) - {".py"}
    return {path: built + 1 if kind(path) in outdated else min(MTIME, built) for path in committed}


def _take_snapshot(tree: FileTree, step: Step, times: Mapping[str, int]) -> None:
    """Add the new history and bytecode, and put every tracked file into the top layer."""
    tree.apply_changes(x for x in step.sandbox.changes(REPO_ROOT) if adapt.is_git_or_cache(x.path))
    for path, mtime in times.items():
        tree.set_mtime(path, mtime)
    if index := tree.file(f"{REPO_ROOT}/.git/index"):
        tree.put(f"{REPO_ROOT}/.git/index", replace(index, data=_with_times(index.read(), times)))


def _with_times(index: bytes, times: Mapping[str, int]) -> bytes:
    """Rewrite git's index (version 2) with `times`, over the times and inodes that show what we changed."""
    data, at = bytearray(index[:-20]), 12
    for _ in range(int.from_bytes(index[8:12])):
        end = index.index(b"\0", at + 62)
        mtime = times[f"{REPO_ROOT}/{os.fsdecode(index[at + 62 : end])}"]
        data[at : at + 24] = struct.pack(">6I", mtime, 0, mtime, 0, 0, 0)
        at += (end - at + 8) // 8 * 8
    return bytes(data) + hashlib.sha1(data, usedforsecurity=False).digest()


def is_image_cached(task: Task) -> bool:
    """Tell whether the store has the task's image, or the one its bug goes into. Reads only the store."""
    try:
        return any(
            Store.current().whole("images", key, BuiltImage, lambda built: built.stored_layers)
            for key in _keys(task)
        )
    except RepairGymError:  # Whoever gets the task will report it.
        return False


def _keys(task: Task) -> list[str]:
    if task.harbor:
        return environment_keys(task.harbor)[0]
    if name := task.published_image:
        return [pull_key(name), import_key(task)]
    if task.location.startswith("pypi:"):
        revision = task.location
    elif git.FULL_COMMIT_ID.fullmatch(task.base_commit):
        revision = task.base_commit
    else:  # A branch or tag would have to be looked up.
        return []
    return [image_key(without_edits(task), revision), image_key(task, revision)]


def names_an_image(source: str) -> bool:
    """Tell whether an argument that could name either tasks or an image names an image."""
    names_tasks = source == "starter" or source.startswith("hf:") or source.endswith(_TASK_FILES)
    on_disk = source.startswith(("oci", "docker-archive:")) and ":" in source
    return is_image_name(source) and (on_disk or not (names_tasks or os.path.exists(source)))


def pull_images(
    source: TaskSource,
    *,
    backend: str | Backend = "auto",
    workers: int | None = None,
    on_result: Callable[[ImageResult], object] | None = None,
) -> dict[str, str]:
    """Import each task's published image, and return the tags by instance id. Other tasks are passed over.

    Given an image's name, only pulls it. A task that fails stops no other; `BuildError`, or `InputError`
    for bad rows, is raised at the end.
    """
    report = on_result or (lambda _: None)
    if isinstance(source, str) and names_an_image(source):
        report(ImageResult(source, tag := pull(source).image.tag))
        return {source: tag}
    tasks = load_tasks(source)
    wanted = {number: task.instance_id for number, task in enumerate(tasks) if task.published_image}
    if not wanted:
        raise InputError("None of these tasks names a published image. Use `repairgym build` for them.")
    chosen = get_backend(backend)

    def import_one(number: int) -> str:
        image = _import_published(tasks[number], chosen).image
        if load := getattr(chosen, "load", None):
            load(image)
        return image.tag

    tags, errors = {}, {}
    for number, result in run_jobs(import_one, list(wanted), workers):
        if isinstance(result, RepairGymError):
            errors[wanted[number]] = result
        else:
            tags[wanted[number]] = result
        report(ImageResult.of(wanted[number], result))
    if errors:
        causes = [type(error)(f"{name}: {error}") for name, error in errors.items()]
        raise joined(f"{len(errors)} of {len(wanted)} images could not be imported.", causes)
    return {name: tags[name] for name in wanted.values()}
