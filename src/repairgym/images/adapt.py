"""Adapts a pulled image for our sandboxes, and takes out whatever could give a task's answer away."""

import io
import logging
import os
import posixpath
import re
import shlex
import stat
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from repairgym.errors import BuildError, InputError
from repairgym.images import base
from repairgym.images.base import conda_layer
from repairgym.images.container import DOCKER_PATH, missing_programs
from repairgym.images.filetree import File, FileTree, Folder, symlink, tree_of
from repairgym.images.registry import REBUILD
from repairgym.images.steps import TOOLS, Builder, Step, StepRecord, image_of
from repairgym.languages.python import commands
from repairgym.languages.python.pytest_runner import in_sandbox_file
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.layers import Image

log = logging.getLogger(__name__)

_PYTHON_PROJECT = ("setup.py", "setup.cfg", "pyproject.toml", "requirements.txt", "tox.ini")
_PER_SHELL_VARIABLES = {
    "_",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "PS1",
    "PS2",
    "PROMPT_COMMAND",
    "LS_COLORS",
    "HOSTNAME",
}
_LEFT_OUT = ("/tmp", "/var/tmp", "/root/.cache", TOOLS)
_LINK_PYTHON = '{ type python || { found=$(type -p python3) && ln -s python3 "${found%3}"; }; }'
_ADD_PYTEST = f"""
cd /
if python -m pip --version; then
  python -m pip list --format=freeze | {{ grep == || true; }} > {RUN_DIR}/installed
  python -m pip install --no-compile --no-cache-dir --retries 1 -c {RUN_DIR}/installed pytest
else
  python=$(command -v python)
  uv pip list --python "$python" --format=freeze > {RUN_DIR}/installed
  uv pip install --python "$python" --no-cache -c {RUN_DIR}/installed pytest
fi
python -c 'import pytest'"""


class _Environment(StepRecord):
    env: dict[str, str]


def adapt_image(builder: Builder, pulled: Image, workdir: str) -> Image:
    """Add our guest to a pulled image, move its repository to /testbed, and put its tools on PATH.

    This is done once for all the tasks on the image.
    """
    env = {"PATH": DOCKER_PATH, **commands.ENV, **dict(pulled.env), "PYTHONDONTWRITEBYTECODE": "1"}
    layers = [*pulled.layers, base.guest_layer(builder)]

    def arrange() -> StepRecord:
        lower = tree_of(builder.store, layers)
        _check_programs(lower, env["PATH"])
        return StepRecord(
            layer=builder.store.add_layer("workspace", _move_repository(lower, workdir).members_above(lower))
        )

    layers.append(builder.once(("workspace", [x.digest for x in layers], workdir), arrange).layer)
    image = image_of(layers, env)
    done = builder.store.once(
        "steps", f"environment-{image.id}", _Environment, lambda: _set_up(builder, image), lambda x: [x.layer]
    )
    return image_of([*layers, done.layer], done.env)


def _check_programs(tree: FileTree, path: str) -> None:
    has_git = any(tree.has(f"{folder}/git") for folder in path.split(":"))
    if missing := missing_programs(tree) + ["git"] * (not has_git):
        raise BuildError(
            f"It lacks {' and '.join(missing)}, which a sandbox needs. Add that to it, {REBUILD}."
        )


def _move_repository(lower: FileTree, workdir: str) -> FileTree:
    tree, place = lower.copy(), lower.real_path(workdir)
    repository = tree.get(place)
    if not isinstance(repository, Folder) or place == "/":
        raise BuildError(f"It has no repository in {workdir}. Set the task's `workdir` to the right folder.")
    if place != REPO_ROOT:
        if place.startswith(f"{REPO_ROOT}/"):
            raise BuildError(
                f"Its repository lies inside {REPO_ROOT}. Set the task's `workdir` to that folder."
            )
        tree.put(REPO_ROOT, repository)
        tree.put(place, symlink(REPO_ROOT))
        for path, file in lower.files(place).items():
            # A relative link that leaves the repository would now lead elsewhere.
            if file.is_symlink and not file.read().startswith(b"/"):
                target = posixpath.normpath(f"{posixpath.dirname(path)}/{os.fsdecode(file.read())}")
                if not f"{target}/".startswith(f"{place}/"):
                    tree.put(REPO_ROOT + path.removeprefix(place), symlink(target))
    for folder in ("/dev", "/proc", "/sys", "/root"):
        tree.make_folder(tree.real_path(folder))
    tree.make_folder(tree.real_path("/tmp")).mode = stat.S_IFDIR | 0o1777
    for member in base.NETWORK_FILES:
        tree.put(f"/{member.path}", File(member.mode, member.data))
    return tree


def _set_up(builder: Builder, image: Image) -> _Environment:
    lower = tree_of(builder.store, image.layers)
    tree = lower.copy()
    with builder.step(image, network=False) as step:
        env = _shell_variables(step, tree, dict(image.env))

        def succeeds(command: str) -> bool:
            return not step.sandbox.run(f"cd / && {command}", timeout=1800, env=env).exit_code

        in_python = any(tree.has(f"{REPO_ROOT}/{x}") for x in _PYTHON_PROJECT) and succeeds(_LINK_PYTHON)
        lacks_pytest = in_python and not succeeds("python -c 'import pytest'")
        has_pip = lacks_pytest and succeeds("python -m pip --version")
        if in_python:
            succeeds(_compile_missing())
        _take_changes(tree, step)
    if lacks_pytest:
        _add_pytest(builder, image, tree, env, has_pip)
    return _Environment(layer=builder.store.add_layer("environment", tree.members_above(lower)), env=env)


def _compile_missing() -> str:
    return f"python -c {shlex.quote(in_sandbox_file('compile_missing.py').decode())}"


def _take_changes(tree: FileTree, step: Step) -> None:
    for entry in step.sandbox.changes():
        if f"{entry.path}/".startswith(tuple(f"{folder}/" for folder in _LEFT_OUT)):
            continue
        # Only additions are kept, so that no installed package can have been changed.
        if not stat.S_ISDIR(entry.mode) and not tree.get(entry.path):
            tree.apply_changes([entry])


def _shell_variables(step: Step, tree: FileTree, env: dict[str, str]) -> dict[str, str]:
    """Read the variables of an interactive shell, since that is where conda, nvm and the like are set up."""
    dump = f"{RUN_DIR}/env"
    step.sandbox.run(f": > {dump}; bash -ic 'env -0 > {dump}'", timeout=120)
    pairs = (pair.partition("=") for pair in step.sandbox.read(dump).decode(errors="replace").split("\0"))
    env |= {name: value for name, _, value in pairs if name.isidentifier()}
    env = {name: value for name, value in env.items() if name not in _PER_SHELL_VARIABLES}
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    prefixes = {f"{REPO_ROOT}/{name}": "VIRTUAL_ENV" for name in (".venv", "venv")}
    if env.get("CONDA_DEFAULT_ENV", "base") == "base":
        prefixes |= {f"/opt/{name}/envs/testbed": "CONDA_PREFIX" for name in ("miniconda3", "conda")}
    prefix = next((prefix for prefix in prefixes if tree.has(f"{prefix}/bin/python")), None)
    if prefix and not env["PATH"].startswith(f"{prefix}/bin:"):
        env |= {"PATH": f"{prefix}/bin:{env['PATH']}", prefixes[prefix]: prefix}
    return env


def _add_pytest(
    builder: Builder, image: Image, tree: FileTree, env: Mapping[str, str], has_pip: bool
) -> None:
    """Install pytest with every installed package pinned, so that an old pytest is chosen over an upgrade."""
    settings = {**env, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    settings["PATH"] += f":{TOOLS}/bin"
    try:
        tools = [] if has_pip else [conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer]
        with builder.step(image_of([*image.layers, *tools], env)) as step:
            settings["PIP_INDEX_URL"] = step.package_index
            step.run(
                "Adding pytest", f"{_LINK_PYTHON}\n{_ADD_PYTEST}\n{_compile_missing()} || true", settings
            )
            step.mask_logins()
            _take_changes(tree, step)
    except BuildError as error:
        log.warning("The image has no pytest, so tests run only through a row's eval_script. %s", error)


# Using the image's own git data, through the image's own git, before that data is removed.

GIT_ENV = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "HOME": RUN_DIR,
    "XDG_CONFIG_HOME": RUN_DIR,
    "GIT_LITERAL_PATHSPECS": "1",
}
"""Turns off the image's git settings, which could name hooks, filters or another index format."""

# Commits on top of the base that were made in this clone are its set-up (SWE-bench's last step makes one).
_CHECK_OUT = f"""
base=$(git rev-parse -q --verify "$BASE^{{commit}}") || exit 0
[ "$base" != "$(git rev-parse HEAD)" ] || exit 0
if git merge-base --is-ancestor "$base" HEAD; then
  [ "$CLONED" -gt "$(git log -1 --format=%ct "$base")" ] || CLONED=99999999999
  git log -g --format='%H %gs' HEAD > {RUN_DIR}/reflog || true
  upstream=$(git log --format='%H %ct' "$base"..HEAD | while read -r commit time; do
    [ "$time" -ge "$CLONED" ] || grep -q "^$commit commit" {RUN_DIR}/reflog || echo "$commit"
  done)
  [ "$upstream" ] || exit 0
fi
if [ -s {RUN_DIR}/bug.patch ]; then  # A row may name the commit that already has its bug.
  GIT_INDEX_FILE={RUN_DIR}/index git read-tree "$base"
  GIT_INDEX_FILE={RUN_DIR}/index git apply --cached --check {RUN_DIR}/bug.patch 2>/dev/null || exit 0
fi
count=0
while IFS= read -rd '' path; do
  count=$((count + 1))
  git diff --binary HEAD -- "$path" > {RUN_DIR}/edit.$count
done < <(git diff --name-only --no-renames -z HEAD)
git -c core.hooksPath=/dev/null checkout -q --force --detach "$base"
for number in $(seq "$count"); do git apply {RUN_DIR}/edit.$number || true; done"""

_READ_HISTORY = f"""
git ls-files -z > {RUN_DIR}/tracked
git ls-tree -r HEAD | awk '$2 == "blob" {{ print $3 }}' | sort -u > {RUN_DIR}/blobs
git rev-list --max-parents=0 HEAD > {RUN_DIR}/roots
{{ git describe --tags --abbrev=0 2>/dev/null || true; }} | tr '\\n' '\\0' > {RUN_DIR}/tags"""
_WITHOUT_HISTORY = f"""
touch {RUN_DIR}/{{tracked,roots,tags}}
cd /
find {REPO_ROOT} -maxdepth 3 -type f -not -path '*/.*' -exec git hash-object {{}} + \\
  | sort -u > {RUN_DIR}/blobs"""

# A repository is the project's if it has the project's first commit, or most of its files.
_FIND_RELATED = f"""
count() {{ git --git-dir="$1" cat-file --batch-check < "$2" 2>/dev/null | grep -vc missing || true; }}
while IFS= read -rd '' folder; do
  blobs=$(count "$folder" {RUN_DIR}/blobs)
  if (( $(count "$folder" {RUN_DIR}/roots) || 2 * blobs > $(wc -l < {RUN_DIR}/blobs) )); then
    printf '%s\\0' "$folder"
    if [[ $folder == */.git ]]; then
      git --git-dir="$folder" ls-files -z | while IFS= read -rd '' path; do
        printf '%s\\0' "${{folder%.git}}$path"
      done || true
    fi
  fi
done < {RUN_DIR}/repositories > {RUN_DIR}/related"""


@dataclass(frozen=True)
class Checkout:
    tracked: list[str]
    """The tracked files, relative to the repository."""
    other_clones: list[str]
    """The git folders and files of the project's clones elsewhere in the image."""
    tag: str | None
    """The last release before this commit, for a project that asks git for its version."""


def check_out(step: Step, tree: FileTree, base_commit: str, bug_patch: str, env: dict[str, str]) -> Checkout:
    """Bring the repository to `base_commit` if the image has it, in the sandbox and in `tree`."""
    has_history = not step.sandbox.run("test -e .git && git rev-parse HEAD", timeout=60, env=env).exit_code
    others = [
        path
        for path, node in tree.walk()
        if isinstance(node, Folder)
        and {"HEAD", "objects"} <= node.children.keys()
        and not path.startswith(f"{REPO_ROOT}/.git/")
        and path != f"{REPO_ROOT}/.git"
    ]
    step.sandbox.write(f"{RUN_DIR}/repositories", os.fsencode("".join(f"{path}\0" for path in others)))
    if has_history and base_commit and not base_commit.startswith("-"):
        step.sandbox.write(f"{RUN_DIR}/bug.patch", bug_patch.encode(errors="surrogateescape"))
        own = tree.files(f"{REPO_ROOT}/.git").values()
        cloned = min((file.mtime for file in own if not file.is_symlink), default=0)
        script = f"BASE={shlex.quote(base_commit)} CLONED={cloned}{_CHECK_OUT}"
        step.run(f"Checking out {base_commit[:12]}", script, env, "Correct the task's `base_commit`.")
        changes = step.sandbox.changes(REPO_ROOT)
        tree.apply_changes(x for x in changes if ".git" not in x.path.split("/"))
    step.run(
        "Looking for other clones", (_READ_HISTORY if has_history else _WITHOUT_HISTORY) + _FIND_RELATED, env
    )
    tracked, related, tags = (
        read_paths(step, f"{RUN_DIR}/{name}") for name in ("tracked", "related", "tags")
    )
    present = [path for path in dict.fromkeys(tracked) if tree.file(posixpath.join(REPO_ROOT, path))]
    return Checkout(present, related, tags[0] if tags else None)


def read_paths(step: Step, file: str) -> list[str]:
    return os.fsdecode(step.sandbox.read(file)).split("\0")[:-1]


# Removing whatever could give a task's answer away.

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


def is_git_or_cache(path: str) -> bool:
    """Tell whether the path is git's own data, bytecode or a tool's cache."""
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
    """Remove the project's git data. Other repositories stay, since cargo and the like work from them."""
    for path, node in list(tree.walk()):
        nested = path.startswith(_INSIDE) and path.endswith("/.git")
        if nested or (path.endswith(".bundle") and isinstance(node, File) and _BUNDLE.match(node.read(16))):
            tree.remove(path)
    for path in other_clones:
        tree.remove(path)


def remove_caches(tree: FileTree, tracked: Collection[str]) -> None:
    """Remove all of the project's bytecode and caches, so that no gap points at the changed files."""
    for path, _ in list(tree.walk()):
        if path.startswith(_INSIDE) and not _INSTALLED.search(path):
            if (path.endswith(_BYTECODE) and path not in tracked) or posixpath.basename(path) in _CACHES:
                tree.remove(path)
        elif path.endswith(_BYTECODE) and _INSIDE in path:  # Perhaps under a PYTHONPYCACHEPREFIX.
            folder = posixpath.dirname(path[path.index(_INSIDE) :])
            if f"{folder}/{_stem(path)}.py" in tracked:
                tree.remove(path)


def remove_originals(tree: FileTree, originals: Mapping[str, File], tracked: Collection[str]) -> None:
    """Remove every copy and build product of `originals`, the files that were changed or taken out."""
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
        if (inside and _COMPILED.fullmatch(path) and _stem(path) in stems) or _holds_original(
            path, file, sums
        ):
            tree.remove(path)
        for original, data in by_size.get(file.size, ()):
            if _named_after(path, original) and file.read() == data:
                same_name = posixpath.basename(path) == posixpath.basename(original)
                if same_name and (now := tree.file(original)):
                    tree.put(path, replace(file, data=now.data))
                else:
                    tree.remove(path)
                if same_name:
                    copied_folders.add(_matching_roots(path, original))
    for copy, source in copied_folders:
        _refresh_copy(tree, copy, source)


def _stem(path: str) -> str:
    return re.split(r"[.$]", posixpath.basename(path).lstrip("."))[0]


def _named_after(path: str, original: str) -> bool:
    """Compare two files' stems. Many packages have the same `__init__.py`, so its folder must match too."""
    folders = {posixpath.basename(posixpath.dirname(each)) for each in (path, original)}
    return _stem(path) == _stem(original) and (_stem(path) != "__init__" or len(folders) == 1)


def _matching_roots(copy: str, source: str) -> tuple[str, str]:
    """Walk up from both paths while their folders have the same name, and return the last such pair."""
    while True:
        parents = posixpath.dirname(copy), posixpath.dirname(source)
        if len(set(map(posixpath.basename, parents))) > 1 or {"/", REPO_ROOT} & set(parents):
            return copy, source
        copy, source = parents


def _refresh_copy(tree: FileTree, copy: str, source: str) -> None:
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


def _holds_original(path: str, file: File, sums: set[tuple[int, int]]) -> bool:
    """Tell whether the file is a wheel, or a package built in the repository, with a member in `sums`."""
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
