"""Reading one commit's files from a git URL or path. Nothing is checked out, so no hook or filter runs."""

import datetime
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from repairgym.errors import BuildError, SetupError
from repairgym.images.snapshot import Snapshot
from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob
from repairgym.store.scratch import Scratch

if TYPE_CHECKING:
    import git

log = logging.getLogger(__name__)
_COMMIT_ID = re.compile(r"[0-9a-f]{40}")


def commit_id(location: str, revision: str) -> str:
    """A full id names the same files everywhere and for ever; anything else must be looked up."""
    if _COMMIT_ID.fullmatch(revision):
        return revision
    with _commit(location, revision) as commit:
        return commit.hexsha


def read_commit(location: str, revision: str) -> Snapshot:
    with _commit(location, revision) as commit:
        run, files = commit.repo.git, {}
        # Not `git archive`, which leaves out and rewrites files as .gitattributes asks.
        for row in run.ls_tree("-rz", "--full-tree", commit.hexsha, stdout_as_string=False).split(b"\0")[:-1]:
            facts, _, path = row.partition(b"\t")
            mode, kind, blob_id = facts.decode().split()
            if kind == "blob":
                known = {"120000": SYMLINK, "100755": EXECUTABLE}.get(mode, REGULAR)
                files[path.decode(errors="surrogateescape")] = Blob(run.get_object_data(blob_id)[3], known)
        tag = run.describe("--tags", "--abbrev=0", commit.hexsha, with_exceptions=False)
        version = re.search(r"\d+(\.\d+)+", tag)
        date = datetime.datetime.fromtimestamp(commit.committed_date, datetime.UTC).date()
        return Snapshot(files, date, version[0] if version else "0.0.0")


@contextmanager
def _commit(location: str, revision: str) -> Iterator["git.Commit"]:
    try:
        import git
    except ImportError as error:
        raise SetupError("Tasks from git repositories need the git program. Install git.") from error
    if location.startswith("-") or revision.startswith("-"):
        raise BuildError(f"{location!r} at {revision!r} is no repository and commit. Correct the task's row.")
    with Scratch.current().temporary_folder() as folder:
        try:
            local = ":" not in location.partition("/")[0]
            repo = (
                git.Repo(os.path.expanduser(location), expand_vars=False)
                if local
                else git.Repo.init(folder, bare=True)
            )
            with repo:
                if not local:
                    _fetch(repo, location, revision)
                found = repo.git.rev_parse(
                    "--verify", "--quiet", f"{revision}^{{commit}}", with_exceptions=False
                )
                if not found:
                    raise BuildError(
                        f"{location} has no commit {revision}. Correct `base_commit`, or fetch it."
                    )
                yield repo.commit(found)
        except (git.NoSuchPathError, git.InvalidGitRepositoryError):
            raise BuildError(f"{location} is not a git repository. Correct the task's `source`.") from None
        except git.GitCommandError as error:
            said = str(error.stderr).strip().removeprefix("stderr: ")
            raise BuildError(f"git could not read {location}: {said}. Check `source` or `repo`.") from None


def _fetch(repo: "git.Repo", url: str, revision: str) -> None:
    import git

    log.info("Fetching %s", url)
    repo.git.update_environment(GIT_TERMINAL_PROMPT="0", GIT_ALLOW_PROTOCOL="file:git:http:https:ssh")
    if _COMMIT_ID.fullmatch(revision):
        with suppress(git.GitCommandError):  # Not every server hands out single commits.
            repo.git.fetch("--depth=1", url, revision)
            return
    repo.git.fetch("--tags", url, "+refs/heads/*:refs/heads/*", "+HEAD:refs/heads/default-branch")
    repo.git.symbolic_ref("HEAD", "refs/heads/default-branch")
