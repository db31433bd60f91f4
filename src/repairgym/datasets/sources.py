"""Finds where tasks come from: a split's files on the Hugging Face Hub, and a snapshot's repository."""

import glob
import itertools
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from repairgym.errors import InputError
from repairgym.task import Task

# As in git, a colon before the first slash marks a URL or `host:path`; `pypi:` fits the same rule.
_REMOTE_SOURCE = re.compile(r"[^/]+:")
IMPLIED_IMAGE = "implied_image"
"""This column is true where the row did not name its image. Such a task can also be built from source."""

_DEFAULT_SPLITS = ("test", "train")
_USUAL_SPLITS = {*_DEFAULT_SPLITS, "dev", "validation"}
_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz")


def anchored(task: Task, folder: Path) -> Task:
    """Resolve a relative `source` against the task file's folder, so that any working folder will do."""
    if not task.source or _REMOTE_SOURCE.match(task.source):
        return task
    return task.model_copy(update={"source": os.path.realpath(folder / os.path.expanduser(task.source))})


def without_implied_image(task: Task) -> Task:
    """Gives the task as its row was published, if its image was only implied. Others stay as they are."""
    if not getattr(task, IMPLIED_IMAGE, None):
        return task
    return Task.model_validate(
        task.model_dump(exclude_unset=True, exclude={IMPLIED_IMAGE, "image", "workdir"})
    )


def without_image(task: Task, *, has_clones: bool) -> Task:
    """Change the task to be built from source, and drop all that only its published image has."""
    if task.harbor:
        return task.model_copy(update={"harbor": task.harbor.model_copy(update={"rebuild": True})})
    task = without_implied_image(task)
    if not task.published_image:
        return task
    if not (task.source or task.repo) or not (task.base_commit or task.location.startswith("pypi:")):
        raise InputError(
            f"{task.instance_id}: it cannot be rebuilt, since its row names only an image. "
            "Give it `repo` and `base_commit`, or leave --rebuild out."
        )
    if not (task.source or "/" in task.repo or has_clones):
        raise InputError(
            f"{task.instance_id}: its row does not say who owns {task.repo}. "
            "Clone that repository into a folder, and give the folder as --repos."
        )
    hidden_paths = tuple(path for path in task.hidden_paths if not path.startswith("/"))
    columns = {"image": None, "workdir": None, "leak_paths": (), "hidden_paths": hidden_paths}
    # A script that calls the image's own files goes with them.
    if any(path in (task.eval_script or "") for path in task.hidden_paths if path.startswith("/")):
        columns["eval_script"] = None
    return task.model_copy(update=columns)


class Clones:
    """A folder of git repositories, to build from in place of their remotes."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(os.path.realpath(os.path.expanduser(folder)))
        if not os.path.isdir(self._folder):
            raise InputError(f"{os.fspath(folder)}: no such folder. Give --repos a folder of git clones.")
        self._by_name: dict[str, Path] = {}
        for path in _folders_in(self._folder):
            for clone in [path] if _is_clone(path) else filter(_is_clone, _folders_in(path)):
                name = clone.relative_to(self._folder).as_posix()
                self._by_name.setdefault(name.lower().removesuffix(".git"), clone)

    def redirect(self, task: Task) -> Task:
        """Point the task's `source` at its clone. Images, releases and paths need none, and stay."""
        task = without_implied_image(task)
        is_remote = _REMOTE_SOURCE.match(task.location) and not task.location.startswith("pypi:")
        if task.published_image or task.harbor or not is_remote:
            return task
        return task.model_copy(update={"source": str(self._find(task))})

    def _find(self, task: Task) -> Path:
        """Find the clone, ignoring case as GitHub does. A row that names no owner takes any owner's."""
        parts = re.split("[/:]", (task.repo or task.location).rstrip("/").removesuffix(".git"))[-2:]
        names = list(dict.fromkeys(["/".join(parts), "__".join(parts), parts[-1]]))
        if len(parts) == 1:
            endings = (f"/{parts[0].lower()}", f"__{parts[0].lower()}")
            names += [name for name in self._by_name if name.endswith(endings)]
        for name in names:
            if clone := self._by_name.get(name.lower()):
                return clone
        raise InputError(
            f"{task.instance_id}: {self._folder} holds no git clone named {' or '.join(names)}. "
            "Clone the repository there, or leave this task out with --ids."
        )


def _folders_in(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(glob.glob("*/", root_dir=folder))]


def _is_clone(path: Path) -> bool:
    is_bare = os.path.isfile(path / "HEAD") and os.path.isdir(path / "objects")
    return is_bare or os.path.exists(path / ".git")


def split_files(name: str, split: str | None) -> list[Path]:
    """Download one split of a data set: by default `test`, or `train` where there is no `test`.

    Where the Hub cannot be reached, the cache serves any split that it holds whole.
    """
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    try:
        # Any download caches the list of the set's files.
        snapshot_download(name, repo_type="dataset", allow_patterns=["README.md"])
        listed = [file.path for file in get_cached_repo_tree(name, repo_type="dataset")]
        chosen = _choose_files(name, split, listed)
        folder = snapshot_download(name, repo_type="dataset", allow_patterns=list(map(glob.escape, chosen)))
    except InputError:
        raise
    except errors.HFValidationError:
        raise InputError(f"hf:{name}: this is not a data set's name. Write hf:OWNER/NAME.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"hf:{name}: no such data set, or no access to it. Check the name, or run `hf auth login`."
        ) from None
    except Exception as error:  # The library passes on the errors of whichever HTTP client its version uses.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"hf:{name}: could not be downloaded ({cause}). "
            "Check the connection and HF_HUB_OFFLINE, or give the path of a local copy."
        ) from error
    return [Path(folder, path) for path in chosen]


def _choose_files(name: str, split: str | None, listed: list[str]) -> list[str]:
    """Choose a split's files, all of one type. A set often holds the same rows in two types of file."""
    splits, wanted = _split_names(listed), (split,) if split else _DEFAULT_SPLITS
    if not splits:
        raise InputError(
            f"hf:{name}: it has no Parquet or JSON Lines files. Download its task file and give that path."
        )
    choices = [
        [f"{folder}{glob.escape(candidate)}{rest}" for folder in ("", "*/") for rest in ("", "-*", "/*")]
        for candidate in wanted
    ]
    if not split and not _USUAL_SPLITS.intersection(splits):
        # As on the Hub, where no file names a split, all of them are one.
        choices.append(["*"])
    for stems, suffix in itertools.product(choices, _SUFFIXES):
        if files := [path for path in listed if any(fnmatchcase(path, stem + suffix) for stem in stems)]:
            return sorted(files, key=PurePosixPath)
    raise InputError(
        f"hf:{name}: there is no split {' or '.join(wanted)}. Choose one of: {', '.join(splits)}."
    )


def _split_names(files: list[str]) -> list[str]:
    """Name the splits by their files (`data/test-00000-of-00001.parquet`) or folder (`java/gson.jsonl`)."""
    names = set()
    for path in (PurePosixPath(file) for file in files if file.endswith(_SUFFIXES)):
        stem = path.name.removesuffix(".gz").rpartition(".")[0]
        own = re.sub(r"-\d.*", "", stem)
        is_named = own != stem or own in _USUAL_SPLITS or path.parent.name in ("", "data")
        names.add(own if is_named else path.parent.name)
    return sorted(names)
