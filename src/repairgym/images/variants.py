"""Stores a task's `bug_patch` and `hidden_paths` as a thin layer over a build that such tasks share.

The layer is made on the host. It hides each changed file's original, bytecode and git objects. Where the
build may have made anything else out of such a file, there is no thin layer.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

from repairgym.errors import PatchError
from repairgym.files import content_key
from repairgym.images.built import BuiltImage, withhold
from repairgym.images.filetree import File, FileTree, Folder
from repairgym.images.git_objects import History, Tracked, framed, loose
from repairgym.images.snapshot import INDEX_MTIME, TRACKED_LIST, baseline_of, bytecode_source, hidden_among
from repairgym.images.steps import StepRecord
from repairgym.languages.interface import Language
from repairgym.languages.registry import language_of
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import REGULAR, SYMLINK, Blob
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, Image, Layer, Member
from repairgym.task import Task

_GIT = f"{REPO_ROOT}/.git"
_ARCHIVES = (".whl", ".egg", ".zip", ".pyz", ".tar", ".tar.gz", ".tgz")
_NO_COPY = re.compile(rf"^{_GIT}/|\.(dist|egg)-info/|\.(pth|egg-link)$|/bin/[^./]+$|/__pycache__/")
"""Matches what copies no source: metadata, launchers, and bytecode that is removed with its source."""
_NO_CONVERSIONS = b"* -text -eol -filter -ident -working-tree-encoding\n"
_DECOY_FILES, _DECOY_BYTES = 4, 128 << 10
"""The least that a group of decoys holds. A changed file is rewritten together with its group.

Otherwise inode times and missing bytecode would single it out. Decoys are compiled again at each import, so a
large package is not rewritten whole.
"""


def variant_of(
    plain: BuiltImage,
    task: Task,
    has_copies: Callable[[Sequence[str]], bool] = lambda _: False,
    compile_edits: Callable[[Mapping[str, Blob | None]], Mapping[str, File]] | None = None,
) -> BuiltImage | None:
    """Add the task's edits to `plain` as a thin layer. Returns None if the task needs a build of its own.

    `has_copies` tells whether the layers beneath the snapshot hold anything that was made from these files.
    With `compile_edits`, which gives the edited files' bytecode, every module is a decoy and keeps its own.
    """
    store, baseline = Store.current(), baseline_of(plain.image)
    try:
        changes = apply_patch(task.bug_patch, baseline).changes
    except PatchError:
        return None
    edits = {change.path: change.new for change in changes}
    after = {path for path in (*baseline, *edits) if edits.get(path, True)}
    hidden = {path: edits.get(path) or baseline[path] for path in hidden_among(after, task.hidden_paths)}
    if not (edits or hidden):
        return plain
    language = language_of(plain.recipe, baseline)
    # Only Python's build is known to leave nothing of a test under another name.
    if not all(map(language.needs_no_build, (*edits, *hidden) if language.may_bundle_files else edits)):
        return None
    if language.may_bundle_files and plain.recipe.install:  # It may have bundled them.
        return None
    shared = _shared(store, plain.image, language, baseline.layer_files)
    if not all(map(shared.has_no_product, (*edits, *hidden))):
        return None
    if has_copies([*edits, *hidden]):
        return None
    if any(blob and blob.mode == SYMLINK for change in changes for blob in (change.old, change.new)):
        return None
    history = _history_layer(store, plain.image, shared.tree.members_above(shared.packed))
    grouped = (other for path in edits for other in shared.decoys.get(path, ()))
    decoys = {x: baseline[x] for x in (shared.decoys if compile_edits else grouped)}
    tree = shared.changed(decoys | edits | dict.fromkeys(hidden))
    if compile_edits:
        unchanged = shared.bytecode_of(decoys.keys() - edits.keys() - hidden.keys())
        compiled = compile_edits({path: blob for path, blob in edits.items() if path not in hidden})
        for path, file in {**unchanged, **compiled}.items():
            tree.put(path, File(file.mode, file.data))
    variant = store.add_layer("variant", tree.members_above(shared.tree))
    cover = store.add_layer("cover", _object_folders(tree))
    layers = (*plain.image.layers, history, variant, cover)
    image = Image(architecture=plain.image.architecture, layers=layers, env=plain.image.env)
    withheld = withhold(store, {f"{REPO_ROOT}/{path}": blob for path, blob in hidden.items()})
    return plain.model_copy(update={"image": image, "withheld": withheld})


def _history_layer(store: Store, plain: Image, members: Iterable[Member]) -> Layer:
    return store.once(
        "steps",
        content_key("history", plain.layers[-1].digest),
        StepRecord,
        lambda: StepRecord(layer=store.add_layer("history", members)),
        lambda record: [record.layer],
    ).layer


def _object_folders(tree: FileTree) -> Iterator[Member]:
    """Yield all of git's object folders, for a layer that lies over the variant.

    A folder shows the inode of its highest layer. Without this one, the folders in which the variant has
    removed an object would give the first byte of the original's id.
    """
    folders = sorted({posixpath.dirname(path) for path in tree.files(f"{_GIT}/objects")})
    for path in (REPO_ROOT, _GIT, f"{_GIT}/objects", *folders):
        yield Member(path[1:], (tree.get(path) or Folder()).mode)


def _stem(path: str) -> str:
    return posixpath.basename(path).lstrip(".").partition(".")[0]


@lru_cache(maxsize=8)
def _shared(store: Store, image: Image, language: Language, files: tuple[Path, ...]) -> "_SharedBuild":
    """Read a build once for all its bugs. `files` renew the entry once a layer has been converted."""
    return _SharedBuild(store, image, language)


class _SharedBuild:
    """Holds the files of a snapshot layer, with its history written again as loose objects."""

    def __init__(self, store: Store, image: Image, language: Language) -> None:
        baseline, self.packed = baseline_of(image), FileTree()
        self.packed.stack(store.members(image.layers[-1]))
        self._bytecode = defaultdict[str, list[str]](list)
        built = []
        for path, file in self.packed.files().items():
            inside = path.removeprefix(f"{REPO_ROOT}/")
            if source := bytecode_source(inside):
                self._bytecode[source].append(path)
            if not (source in baseline or inside in baseline or file.is_symlink or _NO_COPY.search(path)):
                built.append(path)
        self._built_stems = set(map(_stem, built))
        self._has_archive = any(path.endswith(_ARCHIVES) for path in built)

        tags = tuple(x.removeprefix(f"{_GIT}/refs/tags/") for x in self.packed.files(f"{_GIT}/refs/tags"))
        tree, files = self.packed.copy(), {}
        for name in ("objects", "info/refs"):
            tree.remove(f"{_GIT}/{name}")
        for path, blob in baseline.items():
            files[path] = Tracked.of(blob)
            _write(tree, [loose(framed(b"blob", blob.data))])
        self._history = History(files, tags)
        self._objects, self._head = self._history.object_paths(), self._history.head()
        _write(tree, [*map(loose, self._history.trees.values()), *self._head.items()])
        _write(tree, [("info/attributes", _NO_CONVERSIONS)])
        self.tree, self.decoys = tree, decoy_groups(files, language)

    def has_no_product(self, path: str) -> bool:
        """Tell whether the build made nothing from `path`.

        Copies, object files and extension modules bear their source's name. An archive may hold anything.
        """
        return not self._has_archive and _stem(path) not in self._built_stems

    def bytecode_of(self, sources: Iterable[str]) -> dict[str, File]:
        paths = (path for source in sources for path in self._bytecode.get(source, ()))
        return {path: file for path in paths if (file := self.tree.file(path))}

    def changed(self, edits: Mapping[str, Blob | None]) -> FileTree:
        files = {path: file for path, file in self._history.files.items() if edits.get(path, True)}
        files |= {path: Tracked.of(blob) for path, blob in edits.items() if blob}
        history, tree = History(files, self._history.tags), self.tree.copy()
        for path in (self._objects - history.object_paths()) | self._head.keys():
            tree.remove(f"{_GIT}/{path}")
            folder = posixpath.dirname(f"{_GIT}/{path}")
            if path.startswith("objects/") and not tree.files(folder):
                tree.remove(folder)
        for path in edits:
            for gone in (*self._bytecode.get(path, ()), f"{REPO_ROOT}/{path}"):
                tree.remove(gone)
        for path, blob in edits.items():
            if blob:
                tree.put(f"{REPO_ROOT}/{path}", File(blob.mode, blob.data))
                _write(tree, [loose(framed(b"blob", blob.data))])
        folders = {path[:at] for path in edits for at in _slashes(path)}
        for folder in sorted(folders, key=len, reverse=True):
            if folder in history.trees:
                _write(tree, [loose(history.trees[folder])])
            elif folder not in files and not tree.files(f"{REPO_ROOT}/{folder}"):
                tree.remove(f"{REPO_ROOT}/{folder}")
        _write(tree, history.head().items())
        if files.keys() != self._history.files.keys():
            listing = "".join(f"{path}\0" for path in sorted(files)).encode(errors="surrogateescape")
            tree.put(f"{REPO_ROOT}/{TRACKED_LIST}", File(REGULAR, listing))
        return tree


def _slashes(path: str) -> list[int]:
    """List the offsets at which the folders above `path` end, the root first."""
    return [0, *(at for at, character in enumerate(path) if character == "/")]


def _write(tree: FileTree, git_files: Iterable[tuple[str, bytes]]) -> None:
    for path, data in git_files:
        tree.put(f"{_GIT}/{path}", File(REGULAR, data, INDEX_MTIME if path == "index" else MTIME))


def decoy_groups(files: Mapping[str, Tracked], language: Language) -> dict[str, list[str]]:
    """Group each source module with those nearest to it in size under the same top folder."""
    by_folder = defaultdict[str, list[str]](list)
    for path, file in sorted(files.items(), key=lambda item: (-item[1].size, item[0])):
        if (
            language.needs_no_build(path)
            and file.size
            and file.mode != SYMLINK
            and not language.is_test(path)
        ):
            by_folder[path.partition("/")[0] if "/" in path else ""].append(path)
    decoys: dict[str, list[str]] = {}
    for paths in by_folder.values():
        groups: list[list[str]] = [[]]
        size = 0
        for path in paths:
            groups[-1].append(path)
            size += files[path].size
            if len(groups[-1]) >= _DECOY_FILES and size >= _DECOY_BYTES:
                groups, size = [*groups, []], 0
        groups[-2:] = [list(chain(*groups[-2:]))]  # The rest is too little to stand alone.
        decoys |= {path: group for group in groups for path in group}
    return decoys
