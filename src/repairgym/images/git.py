"""Reads one commit's files from a git URL or path, with its submodules, as git would check them out.

Nothing is really checked out, so no hook or filter runs.
"""

import datetime
import logging
import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, NamedTuple

from pathspec import GitIgnoreSpec

from repairgym.errors import BuildError, PatchError, SetupError, SourceUnavailable
from repairgym.images import network
from repairgym.images.git_objects import Tracked
from repairgym.images.snapshot import Snapshot
from repairgym.languages.python import recipe
from repairgym.languages.python.imports import projects_of
from repairgym.patches.apply import Applied, apply_patch
from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, FileChange, Tree
from repairgym.store.disk import blame_full_disk, explaining_disk_errors
from repairgym.store.processes import run_subprocess
from repairgym.store.scratch import Scratch
from repairgym.task import public_address

if TYPE_CHECKING:
    import git

log = logging.getLogger(__name__)

_CONVERTS = re.compile(rb"eol=crlf|\bident\b|working-tree-encoding")
_RULE = re.compile(r'(?m)^[ \t]*("[^"]+"|[^\s#!"]\S*)[ \t]+(.+)')

FULL_COMMIT_ID = re.compile(r"[0-9a-f]{40}")
_clones: dict[str, Path] = {}
_cloning = threading.Lock()


# The conversions that .gitattributes asks for at checkout.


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
        """Tell whether any rule changes more than line ends."""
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


# Commits.


def is_remote(location: str) -> bool:
    """Tell a URL from a path by git's own rule: it has a colon before the first slash."""
    return ":" in location.partition("/")[0]


def commit_id(location: str, revision: str) -> str:
    """Resolve a revision to a full commit id. One that is already full needs no repository."""
    if FULL_COMMIT_ID.fullmatch(revision):
        return revision
    with _commit(location, revision) as (_, commit):
        return commit


def read_commit(location: str, revision: str) -> Snapshot:
    with _commit(location, revision) as (run, commit):
        files = _files(run, commit, location)
        seconds = int(run.rev_list("--timestamp", "--max-count=1", commit).split()[0])
        date = datetime.datetime.fromtimestamp(seconds, datetime.UTC).date()
        if not (project := next(filter(recipe.reads_tags, projects_of(files)), None)):
            return Snapshot(files, date, None, location)
        if is_remote(location):
            _fetch_tags(run, location, commit)
        version = _tagged_version(run, commit) or recipe.version_without_tags(project)
        return Snapshot(files, date, version, location)


def read_files(location: str, revision: str) -> Tree:
    with _commit(location, revision) as (run, commit):
        return _files(run, commit, location)


class Submodule(NamedTuple):
    name: str
    path: str
    url: str
    commit: str


def submodules(location: str, revision: str) -> list[Submodule]:
    """List the submodules that the commit has and that its .gitmodules describes."""
    with _commit(location, revision) as (run, commit):
        links = re.findall(
            r"(?:^|\0)160000 commit (\w+)\t([^\0]+)", run.ls_tree("-rz", "--full-tree", commit)
        )
        listed = run.config(f"--blob={commit}:.gitmodules", "--no-includes", "-lz", with_exceptions=False)
    settings = dict(entry.partition("\n")[::2] for entry in listed.split("\0"))
    names = {y: found[1] for x, y in settings.items() if (found := re.fullmatch(r"submodule\.(.+)\.path", x))}
    return [
        Submodule(names[path], path, settings.get(f"submodule.{names[path]}.url", ""), linked)
        for linked, path in links
        if path in names
    ]


def _files(run: "git.Git", commit: str, location: str) -> Tree:
    # Not `git archive`, which leaves out and rewrites files that a checkout has as they are.
    listing = run.ls_tree("-rz", "--full-tree", commit, stdout_as_string=False)
    rows = re.findall(rb"(?:^|\0)(\d+) blob (\w+)\t([^\0]+)", listing)
    files, scratch = {}, Scratch.current()
    with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"), TemporaryFile(dir=scratch.owned) as ids:
        ids.write(b"".join(blob_id + b"\n" for _, blob_id, _ in rows))
        ids.seek(0)
        # All are asked for at once, since a round trip for each takes twice as long.
        process = run.cat_file("--batch", "--buffer", istream=ids, as_process=True)
        for mode, _, name in rows:
            path, header = name.decode(errors="surrogateescape"), process.stdout.readline().split()
            if len(header) != 3 or len(data := process.stdout.read(int(header[2]))) != int(header[2]):
                raise BuildError(f"{location} lacks the contents of {path}. Use a full clone.")
            process.stdout.read(1)
            files[path] = Blob(data, {b"120000": SYMLINK, b"100755": EXECUTABLE}.get(mode, REGULAR))
    attributes = Attributes(files)
    return {path: attributes.checked_out(path, blob) for path, blob in files.items()}


def _tagged_version(run: "git.Git", commit: str) -> str | None:
    described = run.describe("--tags", "--long", "--match=*[0-9].[0-9]*", commit, with_exceptions=False)
    found = re.fullmatch(r"(.+)-(\d+)-g[0-9a-f]+", described)
    return recipe.version_after(found[1], int(found[2])) if found else None


def _fetch_tags(run: "git.Git", url: str, commit: str) -> None:
    """Fetch the tags and the commits between them, without their files where the server allows."""
    if run.rev_parse("--is-shallow-repository") == "true":
        run.remote("add", "origin", url)
        _ask_remote(run, "fetch", "--unshallow", "--tags", "--filter=tree:0", "origin", commit)


def _local_folder(location: str) -> Path | None:
    if is_remote(location):
        return _clones.get(location)
    return Path(location).expanduser()


@contextmanager
def opened(location: str) -> Iterator["git.Git"]:
    """Yield git, set to run in the whole history. A URL is cloned once a process, and read from there."""
    with _cloning:
        if not _local_folder(location):
            folder = Scratch.current().new_folder()
            with _git_in(folder, location) as run:
                _fetch(run, location, "HEAD")
            _clones[location] = folder
    with _git_in(_local_folder(location), location) as run:
        yield run


@contextmanager
def _commit(location: str, revision: str) -> Iterator[tuple["git.Git", str]]:
    """Yield git, set to run in a repository that holds the commit, and the commit's full id."""
    if revision.startswith("-"):
        raise BuildError(f"{location!r} at {revision!r} is no repository and commit. Correct the task's row.")
    local = _local_folder(location)
    if location in _clones:
        with _git_in(local, location) as run:  # The clone may be older than the commit.
            local = local if FULL_COMMIT_ID.fullmatch(revision) and _look_up(run, revision) else None
    # Checked here, because git would go on to a repository further up.
    if local and not location.startswith("-") and not any((local / x).exists() for x in (".git", "HEAD")):
        raise BuildError(f"{location} is not a git repository. Correct the task's `source`.")
    with Scratch.current().temporary_folder() as folder, _git_in(local or folder, location) as run:
        if not local:
            _fetch(run, location, revision)
        run.rev_parse("--git-dir")
        if not (found := _look_up(run, revision)):
            raise BuildError(f"{location} has no commit {revision}. Correct `base_commit`, or fetch it.")
        yield run, found


def _look_up(run: "git.Git", revision: str) -> str:
    return str(run.rev_parse("--verify", "--quiet", f"{revision}^{{commit}}", with_exceptions=False))


@contextmanager
def _git_in(folder: Path | None, location: str) -> Iterator["git.Git"]:
    try:
        import git
    except ImportError as error:
        raise SetupError("Tasks from git repositories need the git program. Install git.") from error
    if location.startswith("-"):
        raise BuildError(f"{location!r} is no repository and commit. Correct the task's row.")
    run = git.Git(folder)
    # A repository's own settings can name commands: to watch its files, and to fetch what it lacks.
    run.set_persistent_git_options(c="core.fsmonitor=")
    run.update_environment(GIT_ALLOW_PROTOCOL="none", GIT_NO_LAZY_FETCH="1")
    try:
        yield run
    except git.GitCommandError as error:
        said = str(error.stderr).strip().removeprefix("stderr: ")
        if folder and folder.is_relative_to(Scratch.current().owned):
            blame_full_disk(said, folder)
        place = public_address(location)
        raise SourceUnavailable(f"git could not read {place}: {said}. Check its path or URL.") from None
    finally:
        run.clear_cache()


def _ask_remote(run: "git.Git", *arguments: str) -> bytes:
    """Run a git command that may wait for a server for ever, so that it ends with this process."""
    import git

    command = [str(run.GIT_PYTHON_GIT_EXECUTABLE), *arguments]
    done = run_subprocess(command, str(run.working_dir), {"LC_ALL": "C", **run.environment()})
    if done.returncode:
        raise git.GitCommandError(command, done.returncode, done.stderr.decode(errors="replace").strip())
    return done.stdout


def _fetch(run: "git.Git", url: str, revision: str) -> None:
    import git

    log.info("Fetching %s", url)
    run.update_environment(
        GIT_TERMINAL_PROMPT="0", GIT_ALLOW_PROTOCOL="file:git:http:https:ssh", GIT_NO_LAZY_FETCH="0"
    )
    run.init("--bare")
    if FULL_COMMIT_ID.fullmatch(revision):
        with suppress(git.GitCommandError):  # Not every server hands out single commits.
            _ask_remote(run, "fetch", "--depth=1", url, revision)
            return
    if revision == "HEAD" and not _ask_remote(run, "ls-remote", url, "HEAD"):  # An empty repository.
        return
    _ask_remote(run, "fetch", "--tags", url, "+refs/heads/*:refs/heads/*", "+HEAD:refs/heads/default-branch")
    run.symbolic_ref("HEAD", "refs/heads/default-branch")


# Submodules, whose files a snapshot holds as its own.


def read_submodules(location: str, revision: str) -> tuple[dict[str, Blob], list[str]]:
    """Read the files of all that can be had, and say for each other one why it cannot.

    A local clone gives them from its own git folder, and a remote one from their URLs.
    """
    files: dict[str, Blob] = {}
    absent: list[str] = []
    for module in submodules(location, revision):
        try:
            source = _url(location, module) if is_remote(location) else _folder(location, module)
            own, (inner, lacking) = (
                read_files(source, module.commit),
                read_submodules(source, module.commit),
            )
        except BuildError as error:
            absent.append(f"The submodule {module.path} cannot be read. {error}")
        else:
            files |= {f"{module.path}/{path}": blob for path, blob in {**own, **inner}.items()}
            absent += lacking
    return files, absent


def _folder(location: str, module: Submodule) -> str:
    with opened(location) as run:
        folder = Path(run.rev_parse("--absolute-git-dir"), "modules", module.name.lstrip("/"))
    if ".." in module.name.split("/") or not folder.is_dir():
        raise BuildError(
            f"{location} lacks it. Run `git submodule update --init --recursive` there, "
            "at a commit that has it."
        )
    return str(folder)


def _url(location: str, module: Submodule) -> str:
    """Resolve a submodule's URL. The repository chooses it, so it must be https or relative to its own.

    Another host must be one that a build may reach, and a relative `file:` URL may only name a sibling.
    """
    if module.url.startswith(("./", "../")) and (base := re.fullmatch(r"(\w+://[^/]*|[^/]*:)(.*)", location)):
        if location.startswith("file:") and not re.fullmatch(r"\.\./(?!\.\./?$)[^/]+/?", module.url):
            raise BuildError(f"It lies at {module.url!r}, and not beside its parent. Use a clone.")
        return base[1] + posixpath.normpath(f"{base[2]}/{module.url}")
    url = re.sub(r"^git://|^git@([\w.-]+):", lambda x: f"https://{x[1]}/" if x[1] else "https://", module.url)
    if not url.startswith("https://"):
        raise BuildError(
            f"It lies at {module.url!r}, which is no https address. "
            "Clone the repository with its submodules, and build from that clone."
        )
    own = re.match(r"(?:\w+://)?(?:[^/]*@)?([^/:]*)", location)
    is_beside_parent = own and own[1] and url.startswith(f"https://{own[1]}/")
    if not is_beside_parent and (cause := network.refusal_of(url)):
        raise BuildError(f"It lies at {module.url!r}, and {cause}")
    return url
