"""Decides what a command may replace: only what it wrote itself for the same job, and never an input.

A hidden record beside an output lists the digest of each version that was written, and the job that wrote it.
Run folders and evaluation folders describe their own jobs, and take only the checks on paths from here.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from repairgym.datasets.tasks import TaskList, load_tasks, plain_value, write_tasks
from repairgym.errors import InputError
from repairgym.files import content_key, replacing
from repairgym.store.disk import AppendLog, locked
from repairgym.task import Task
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored

log = logging.getLogger(__name__)

OR_OVERWRITE = "Give another --out, or --overwrite to replace it."
_LONGEST_NAME = 200


def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def paths_among(values: Iterable[object]) -> Iterator[Path]:
    """Yield the paths that a command's arguments name. For tasks, those are their source and lists of ids."""
    for value in values:
        if isinstance(value, TaskList):
            yield from filter(None, (value.origin, *value.id_files))
        elif isinstance(value, str | os.PathLike) and "\0" not in str(value):
            yield Path(os.path.expanduser(value))


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    """Refuse a file or folder to replace that is an input under any name, or that holds one."""
    taken: dict[object, Path] = {}
    for given in paths_among(inputs):
        # A link to an input may lie in one folder, and the input itself in another.
        for place in {real_path(given), real_path(given.parent)}:
            taken |= {_identity(path): given for path in (place, *place.parents)}
    for path in outputs:
        if held := taken.get(_identity(path)):
            what = f"holds {held}, which is" if os.path.isdir(path) else "is"
            raise InputError(f"{path}: this {what} an input, and would be lost. Give another --out.")


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return real_path(path)
    return status.st_dev, status.st_ino


def remove(paths: Iterable[Path]) -> None:
    """Remove files and folders for `--overwrite`. A link goes, and what it leads to stays."""
    for path in paths:
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{path}: cannot be replaced ({error.strerror}). Give another --out.") from None


def name_from(out: Path, source: object) -> str | None:
    """Name a job's input so that the name holds from any working folder, and after the two move together."""
    if (path := next(paths_among([source]), None)) is None:
        return None
    # Tasks never come from a folder, though one may have the name of their set.
    if os.path.exists(path) and not (isinstance(source, TaskList) and os.path.isdir(path)):
        return os.path.relpath(real_path(path), real_path(out).parent)
    _, is_on_hub, name = str(path).rpartition("/hf:")
    return f"hf:{name}" if is_on_hub else path.name


def digest_of(path: Path) -> str:
    """Hash a file, or all that a folder holds. Where there is nothing to lose, give an empty string."""
    try:
        if path.is_dir():
            inner = [(x.name, os.readlink(x) if x.is_symlink() else digest_of(x)) for x in path.iterdir()]
            return content_key(sorted(inner)) if inner else ""
        if not path.stat().st_size:
            return ""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return ""


class _Version(BaseModel):
    """One line of a record. It is added before its files are renamed into place."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    job: str
    digests: list[str]
    parts: dict[str, str] = {}


class Output:
    """The files that one job writes. Creating it refuses, before any work, whatever would be lost.

    `job` is what makes two calls the same job, as JSON-like values. `parts` has a further key for each task,
    in which two calls of one job must agree only where both have that task. `files` are replaced together,
    and are by default `path` alone. Where they have no record, as after an earlier release or a copy,
    `is_own` tells from their contents whether this job wrote them.
    """

    def __init__(
        self,
        path: Path,
        job: object,
        *,
        files: Sequence[Path] | None = None,
        inputs: Iterable[object] = (),
        overwrite: bool = False,
        is_own: Callable[[], bool] = lambda: False,
        parts: Mapping[str, str] | None = None,
        is_folder: bool = False,
    ) -> None:
        self.path, self.overwrite = path, overwrite
        self._files = [path] if files is None else files
        self._job, self._is_own, self._parts = content_key(job), is_own, parts or {}
        real = real_path(path)
        name = real.name if len(os.fsencode(real.name)) <= _LONGEST_NAME else content_key(real.name)
        self._record = AppendLog(real.parent / f".{name}.repairgym")
        self._inputs = list(paths_among(inputs))
        for file in self._files:
            self.check_path(file, is_folder)
        self._checked_parts()

    def check_path(self, path: Path, is_folder: bool = False) -> None:
        """Refuse a path that not even `overwrite` makes usable."""
        real = real_path(path)
        if os.path.exists(path) and not (os.path.isdir if is_folder else os.path.isfile)(path):
            what = "not a folder" if is_folder else "a folder" if os.path.isdir(path) else "not a plain file"
            raise InputError(f"{path}: this is {what}. Give another --out.")
        refuse_inputs([path], self._inputs)
        # The starter set has a name and no path, so a folder that is named after it is no input.
        for folder in (real_path(x) for x in self._inputs if x.name != "starter"):
            if folder in real.parents and os.path.exists(real):
                raise InputError(f"{path}: this is part of an input, and would be lost. Give another --out.")
        nearest = next(folder for folder in real.parents if os.path.exists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"{path}: cannot write here, in {nearest}. Give another --out.")

    def claim(self, path: Path, is_own: Callable[[], bool]) -> None:
        """Check a side file that tells by its contents whose it is, such as a journal."""
        self.check_path(path)
        with self._explaining_errors():
            if os.path.exists(path) and path.stat().st_size and not is_own():
                if not self.overwrite:
                    raise _not_written(path)
                remove([path])

    def _checked_parts(self) -> dict[str, str]:
        """Refuse files that this job did not write, and give the parts that they hold."""
        if self.overwrite:
            return {}
        with self._explaining_errors():
            # The files are read first, so that the record has whatever another shard writes meanwhile.
            found = {file: digest for file in self._files if (digest := digest_of(file))}
            versions = list(self._versions()) if found else []
        if found and not versions:
            with suppress(InputError, OSError, ValueError):
                if self._is_own():
                    return {}
        parts: dict[str, str] = {}
        for file, digest in found.items():
            writers = [x for x in versions if digest in x.digests]
            if not writers:
                raise _not_written(file)
            if not (own := [x for x in writers if x.job == self._job]):
                raise other_job(file)
            parts = own[-1].parts
            if any(self._parts.get(name, key) != key for name, key in parts.items()):
                raise other_job(file)
        return parts

    def _versions(self) -> Iterator[_Version]:
        for _, _, line in self._record.lines():
            with suppress(ValueError):
                yield _Version.model_validate(parse_stored(line, self._record.path))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self.path}: could not be written ({error.strerror or error}). "
                "Check the path, its permissions and the free space."
            ) from None

    def locked(self) -> AbstractContextManager[None]:
        """Keep out the other shards that write these files."""
        return locked(self._record.path)

    @contextmanager
    def replacing(self) -> Iterator[list[Path]]:
        """Yield a temporary path for each file, and then rename them into place, through any link."""
        with self._explaining_errors(), ExitStack() as lock, self._partials() as partials:
            yield partials
            lock.enter_context(self.locked())
            self._note(partials, self._checked_parts())

    @contextmanager
    def updating(self) -> Iterator[list[Path]]:
        """Do as `replacing` does, but keep other shards out throughout, so that the old files can be read."""
        with self._explaining_errors(), self.locked(), self._partials() as partials:
            parts = self._checked_parts()
            yield partials
            self._note(partials, parts)

    @contextmanager
    def _partials(self) -> Iterator[list[Path]]:
        with ExitStack() as stack:
            yield [stack.enter_context(replacing(real_path(file))) for file in self._files]

    def _note(self, partials: Sequence[Path], parts: Mapping[str, str]) -> None:
        digests = list(map(digest_of, partials))
        version = _Version(job=self._job, digests=digests, parts={**parts, **self._parts})
        if version not in list(self._versions())[-1:]:
            self._record.append(json.dumps(version.model_dump()))

    def has_earlier(self, file: Path) -> bool:
        """Tell whether a file holds rows that this call adds to."""
        return not self.overwrite and file.exists() and file.stat().st_size > 0


def _not_written(path: Path) -> InputError:
    return InputError(
        f"{path}: this command did not write it, or it has changed since, so its contents would be lost. "
        + OR_OVERWRITE
    )


def other_job(path: Path, difference: str = "other inputs or settings") -> InputError:
    return InputError(f"{path}: it was written for {difference}, and would be lost. {OR_OVERWRITE}")


# Files with a row for each task, to which the shards of one source add up.


def added_up(given: TaskList, earlier: Iterable[str]) -> list[str]:
    """List the ids that a file covers once `given` joins its `earlier` ones.

    Where the source is a file, they come in its order, and a task that has left it leaves the output too.
    """
    both = dict.fromkeys([*earlier, *given.ids])
    if len(both) == len(given):
        return list(given.ids)
    if given.origin and given.origin.is_file():
        order = [name for name in load_tasks(given.origin).ids if name in both]
        return list(dict.fromkeys([*order, *given.ids]))
    return list(both)


class TaskOutput(Output):
    """A file of tasks that are made from `given`. Rows for other tasks of the same source stay in it."""

    def __init__(
        self,
        path: Path,
        job: object,
        given: TaskList,
        *,
        inputs: Iterable[object] = (),
        overwrite: bool = False,
        is_own: Callable[[], bool],
        read: Callable[[Path], TaskList] = load_tasks,
        write: Callable[[Iterable[Task], Path], object] = write_tasks,
    ) -> None:
        job = (job, name_from(path, given))
        super().__init__(path, job, inputs=[given, *inputs], overwrite=overwrite, is_own=is_own)
        self._given, self._read, self._write = given, read, write
        if not given.origin:
            self._earlier()

    def _earlier(self) -> TaskList:
        earlier = self._read(self.path) if self.has_earlier(self.path) else TaskList()
        # Nothing tells whether two lists in memory are parts of one set.
        if not self._given.origin and not set(earlier.ids) <= set(self._given.ids):
            raise other_job(self.path, "other tasks")
        return earlier

    def write(self, tasks: TaskList, failed: Container[str] = ()) -> None:
        """Replace the given tasks' rows with `tasks`, without logins. One that `failed` keeps any old row."""
        with self.updating() as [partial]:
            earlier, given = self._earlier(), set(self._given.ids)
            homes = {name: earlier for name in earlier.ids if name not in given or name in failed}
            homes |= dict.fromkeys(tasks.ids, tasks)
            names = [name for name in added_up(self._given, earlier.ids) if name in homes]
            self._write((homes[name].by_id(name).without_login() for name in names), partial)
        if kept := len(names) - len(tasks):
            log.info("%s also keeps %d tasks from earlier runs. --overwrite drops those.", self.path, kept)
        if any(task.without_login() is not task for task in tasks):
            log.warning(
                "%s holds no login. To fetch its tasks anew, give git a credential helper.", self.path
            )


def same_rows(first: Iterable[Task], second: Iterable[Task], ignoring: Iterable[str] = ()) -> bool:
    """Tell whether two lists hold the same tasks, whatever their logins and the columns to ignore."""
    left_out = set(ignoring)

    def keys(tasks: Iterable[Task]) -> list[str]:
        rows = (x.without_login().model_dump(exclude=left_out, exclude_defaults=True) for x in tasks)
        return [content_key(json.loads(json.dumps(row, default=plain_value))) for row in rows]

    return keys(first) == keys(second)
