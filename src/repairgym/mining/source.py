"""Reading a SOURCE: a path, a git URL, GitHub's `owner/name`, or releases on the package index."""

import os
import re
from dataclasses import dataclass

from repairgym.errors import BuildError, InputError
from repairgym.images import git
from repairgym.task import Recipe, Task

_RELEASES = re.compile(r"pypi:([A-Za-z0-9][\w.-]*)(?:==([\w!+-]+(?:\.[\w!+-]+)*)(?:\.\.([\w.!+-]+))?)?")
_LOGIN = re.compile(r"(?!ssh://[^/:@]*@)[\w+]+://[^/]*@|.*\?", re.IGNORECASE)
_FORMS = "a git repository's path or URL, GitHub's OWNER/NAME, or pypi:NAME==VERSION"


@dataclass(frozen=True)
class Repository:
    location: str
    """An absolute path or a URL."""
    repo: str
    """`owner/name` where that is known, or else the folder's name."""
    head: str

    def snapshot_task(self, recipe: Recipe | None = None, commit: str | None = None) -> Task:
        """A task with no bug yet, which names the files of `commit`; by default the latest."""
        commit = commit or self.head
        return Task(
            instance_id=f"{self.repo.replace('/', '__')}-{commit[:12]}",
            repo=self.repo,
            base_commit=commit,
            problem_statement="",
            source=self.location,
            recipe=recipe,
        )


@dataclass(frozen=True)
class Releases:
    repo: str
    """The package's name."""
    versions: tuple[str, ...]
    """Those with a source release, oldest first."""
    sources: tuple[str, ...]
    """Each of them as a task's `source`, with its hash."""

    def snapshot_task(self, recipe: Recipe | None = None, index: int = -1) -> Task:
        """A task with no bug yet, which names the files of one release; by default the latest."""
        return Task(
            instance_id=f"{self.repo}-{self.versions[index]}",
            repo=self.repo,
            problem_statement="",
            source=self.sources[index],
            recipe=recipe,
        )


def read_source(source: str | os.PathLike[str]) -> Repository | Releases:
    """`pypi:NAME` alone stands for every release."""
    text = os.fspath(source)
    try:
        return _releases(text) if text.startswith("pypi:") else _repository(text)
    except BuildError as error:
        raise InputError(str(error).replace("`source` or `repo`", "SOURCE")) from error


def _releases(text: str) -> Releases:
    from packaging.utils import canonicalize_name

    from repairgym.images import pypi

    if not (found := _RELEASES.fullmatch(text)):
        raise InputError(f"{text!r} is malformed. Write pypi:NAME==VERSION or pypi:NAME==OLD..NEW.")
    name = canonicalize_name(found[1])
    sources = pypi.releases(name, found[2], found[3] or found[2])
    return Releases(name, tuple(sources), tuple(sources.values()))


def _repository(text: str) -> Repository:
    path = os.path.expanduser(text)
    if os.path.exists(path):
        location = os.path.realpath(path)
        if not any(os.path.exists(os.path.join(location, name)) for name in (".git", "HEAD")):
            raise InputError(f"{text} is not the top folder of a git repository. Give {_FORMS}.")
    elif re.match(r"[^/\0-][^/\0]*:[^\0]*$", text):
        location = text
        if _LOGIN.match(text):
            raise InputError(
                "The URL holds a login or a query, which every row would repeat. "
                "Leave it out and use git's credential helper, or give the path of a clone."
            )
    elif re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*/[\w.-]+", text) and not os.path.isdir(os.path.dirname(text)):
        location = f"https://github.com/{text.removesuffix('.git')}.git"
    else:
        raise InputError(f"{text!r}: no such folder. Give {_FORMS}.")
    with git.opened(location) as run:
        head = run.rev_parse("--verify", "--quiet", "HEAD^{commit}", with_exceptions=False)
        origin = run.config("--get", "remote.origin.url", with_exceptions=False)
    if not head:
        raise InputError(f"{text} has no commits on its current branch. Give a repository that has some.")
    return Repository(location, _hosted_name(origin or location) or _folder_name(location), head)


def _hosted_name(url: str) -> str | None:
    found = re.fullmatch(r"(?!file:)[^/]+:(?://[^/]+/)?(?:.*/)?([\w.-]+/[\w.-]+?)(?:\.git)?/*", url, re.ASCII)
    return found[1] if found else None


def _folder_name(location: str) -> str:
    name = re.split("[/:]", location.rstrip("/").removesuffix(".git").rstrip("/"))[-1]
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.") or "repository"
