"""Mines a git history: it reads and ranks the commits, and takes each from the filters to a task.

History is read with `git log`, `ls-tree` and `diff-tree`, through the handle that `images.git` hardens.
GitPython's `Commit` objects cost a round trip to git each, and name parents that a shallow clone lacks.
"""

import datetime
import hashlib
import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING

from repairgym.errors import BuildError, InputError, PatchError, RepairGymError
from repairgym.harness.evaluation.audit.fairness import text_of, words
from repairgym.images import git as repositories
from repairgym.languages.interface import Language
from repairgym.languages.python import conventions
from repairgym.languages.registry import LANGUAGES, OTHER, PYTHON, language_named, language_of
from repairgym.mining.candidates import (
    FILTER,
    STATEMENT,
    CandidateRejected,
    changed_lines,
    check_file_count,
    check_size,
    is_cosmetic,
)
from repairgym.mining.layout import (
    Layout,
    has_tests_inside,
    is_around_the_code,
    is_code,
    is_product,
    new_lines,
    split_build_edits,
    split_inline_tests,
)
from repairgym.mining.pipeline import Outcome
from repairgym.mining.source import Repository
from repairgym.mining.statements import Evidence
from repairgym.mining.validation import CandidateValidator, outcome_of
from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, FileChange, Tree
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import write_edits
from repairgym.task import ContextFile, Recipe, Task

if TYPE_CHECKING:
    import git

log = logging.getLogger(__name__)

_BOT = re.compile(r"\[bot\]|\b(bot|dependabot|renovate|pre-commit-ci|github-actions|weblate)\b", re.I)
_LOWER_BOUND = """([>=~]=|>) *[0-9]|["'][~^][0-9]"""
_REQUIREMENT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "Pipfile", "*requirements*")
_MANIFESTS = ("*go.mod", "*Cargo.toml", "*package.json", "*pom.xml", "*.gradle", "*.gradle.kts")
_MOST_MESSAGES, _LONGEST_ENTRY = 20, 6
_CHANGELOG = re.compile(
    r"(?i)(^|/)(change(s|log)|history|news|release[-_ ]?(log|notes))[^/]*(/[^/]+)?(?<!\.py)$"
)
_HEADING = re.compile(r"(?i)#|\W*(v(ersion)? ?)?\d+\.\d|\W*(\w+\W*){1,2}$")
_MODES = {"120000": SYMLINK, "100755": EXECUTABLE}
_NO_FILE = ("000000", "160000")

_MOST_READ, _MOST_RANKED = 400, 12
_LONG_TESTS = 60_000
_FIX = re.compile(
    r"\b((bug|hot)?fix(e[sd])?|bug|regression|crash|incorrect(ly)?|wrong|handle|prevent)\b", re.I
)
_CHORE = re.compile(
    r"\b(refactor\w*|clean ?up|typos?|typing|type hints?|annotations?|mypy|lint\w*|ruff|style|renam\w+|revert"
    r"|bump|release|drop|ci|flaky|perf|performance|speed\w*|faster|optimi[sz]\w+|simplif\w+)\b",
    re.I,
)
_OTHER_MACHINE = re.compile(
    r"\b(windows|win32|macos|darwin|pypy|cuda|gpu|free.thread\w*|32.bit|big.endian|compat\w*|nightly|upstream"
    r"|cluster|ssl|tls|leaks?|race)\b|\b[a-z]+ ?[>=]* ?\d+\.\d+",
    re.I,
)
_CHECK = re.compile(r"assert|raises|warns|expect|require\.|check", re.I)
_MAY_BE_SKIPPED = re.compile(
    r"skip|xfail|@(\w+\.)*(requires?|needs?|only)|mark\.(?!parametrize|asyncio|anyio|filterwarnings)", re.I
)
_COMPILED = (".c", ".cc", ".cpp", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".rs")

MAX_CHARACTERS = 100_000
"""The most text in a task's `context_files`: about 25,000 tokens, which leaves room for a reply."""
_MAX_FILES_READ = 200
_MIN_DECOY_CHARACTERS = 200
_IMPORT = re.compile(r"^\s*(?:from|import|use|#include)\b.*", re.M)

_MOST_COSMETIC_FILES = 20
_MOST_TEST_FILES = 200

_FixAndTests = tuple[list[FileChange], list[FileChange]]


# Reading the history.


@dataclass(frozen=True)
class Commit:
    """A candidate commit. A merge stands for its whole branch, compared with its first parent."""

    id: str
    parent: str
    created_at: datetime.datetime
    """The earliest author date of the commit, or of the branch that it merges."""
    message: str
    by_bot: bool
    is_empty_merge: bool
    """Whether it merges only commits that other candidates cover, as when a branch catches up."""
    merges: tuple[tuple[str, str], ...]
    """The merges that brought it in, each with its first parent."""

    @property
    def key(self) -> str:
        return self.id


@dataclass
class _Node:
    id: str
    parents: list[str]
    seconds: int
    author: str
    message: str
    merge: "_Node | None" = None
    merged: list["_Node"] = field(default_factory=list)

    def merges(self) -> Iterator["_Node"]:
        node = self
        while node.merge:
            yield (node := node.merge)


def list_commits(run: "git.Git", head: str) -> list[Commit]:
    """List the commits that `head` reaches and that have a parent, the latest first."""
    options = ("-z", "--date-order", "--no-show-signature", "--encoding=UTF-8")
    text = run.log(*options, "--format=%H %P%n%at%n%an <%ae>%n%B", head, "--", stdout_as_string=False)
    nodes = {}
    for record in filter(None, text.decode(errors="replace").split("\0")):
        ids, seconds, author, message = [*record.split("\n", 3), ""][:4]
        own, *parents = ids.split()
        nodes[own] = _Node(own, parents, int(seconds or 0), author, message.strip())
    _find_merges(nodes, head)
    for node in nodes.values():
        for merge in node.merges() if len(node.parents) < 2 else ():
            merge.merged.append(node)
    return [_commit(node) for node in nodes.values() if node.parents]


def _find_merges(nodes: dict[str, _Node], head: str) -> None:
    """Assign each commit to the earliest merge that reaches it."""
    unclaimed = dict(nodes)
    branches: list[tuple[str, _Node | None]] = [(head, None)]
    while branches:
        tip, merge = branches.pop()
        while node := unclaimed.pop(tip, None):
            node.merge, tip = merge, next(iter(node.parents), "")
            branches += [(side, node) for side in node.parents[1:]]


def _commit(node: _Node) -> Commit:
    parts = node.merged or [node]
    messages = dict.fromkeys(x.message for x in (node, *reversed(node.merged[-_MOST_MESSAGES:])))
    return Commit(
        id=node.id,
        parent=node.parents[0],
        created_at=_moment(min(x.seconds for x in parts)),
        message="\n\n".join(messages),
        by_bot=all(_BOT.search(x.author) for x in parts),
        is_empty_merge=len(node.parents) > 1 and not node.merged,
        merges=tuple((merge.id, merge.parents[0]) for merge in node.merges()),
    )


def dependency_day(run: "git.Git", commit: str, in_python: bool = True) -> datetime.date:
    """Choose the date as of which a commit's dependencies are locked.

    That is the start of the commit's year, or the later day on which a requirement's bounds last changed. On
    its own day nearly every commit would lock to other packages, and need a layer of its own. In other
    languages any change to a manifest counts, since that makes a new layer anyway.
    """

    def latest(*options: str) -> datetime.date | None:
        seconds = run.log("-1", "--no-show-signature", "--format=%ct", *options)
        return _moment(int(seconds)).date() if seconds else None

    start = (latest(commit, "--") or datetime.date.min).replace(month=1, day=1)
    search, paths = ([f"-G{_LOWER_BOUND}"], _REQUIREMENT_FILES) if in_python else ([], _MANIFESTS)
    changed = latest(f"--since={start}T00:00:00Z", "--no-textconv", *search, commit, "--", *paths)
    return max(start, changed or start)


def _moment(seconds: int) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(min(seconds, 2**37), datetime.UTC)


def _paths_in(run: "git.Git", commit: str) -> list[str]:
    names = run.ls_tree("-rz", "--full-tree", "--name-only", commit, stdout_as_string=False)
    return list(names.decode(errors="surrogateescape").split("\0")[:-1])


class _CommitFiles(Mapping[str, Blob]):
    """The files of a commit. Each is read only when it is asked for."""

    def __init__(self, run: "git.Git", commit: str) -> None:
        listed = run.ls_tree("-rz", "--full-tree", commit, stdout_as_string=False)
        rows = (row.split("\t", 1) for row in listed.decode(errors="surrogateescape").split("\0")[:-1])
        self._run, self._facts = run, {path: x.split() for x, path in rows if not x.startswith(_NO_FILE)}

    def __getitem__(self, path: str) -> Blob:
        mode, _, blob_id = self._facts[path]
        return _blob(self._run, path, mode, blob_id)

    def __contains__(self, path: object) -> bool:
        return path in self._facts

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)


class _CommitDiff:
    """The changes between two commits. Each file is read only when it is asked for."""

    def __init__(self, run: "git.Git", old: str, new: str) -> None:
        raw = run.diff_tree("-r", "-z", "--no-renames", "--no-abbrev", old, new, stdout_as_string=False)
        fields = raw.decode(errors="surrogateescape").split("\0")[:-1]
        self._run = run
        self._facts = {path: x[1:].split() for x, path in zip(fields[::2], fields[1::2], strict=True)}
        self.paths = list(self._facts)

    def change(self, path: str) -> FileChange:
        old_mode, new_mode, old_id, new_id, _ = self._facts[path]
        sides = ((old_mode, old_id), (new_mode, new_id))
        old, new = (None if mode in _NO_FILE else _blob(self._run, path, mode, x) for mode, x in sides)
        return FileChange(path, old, new)


def _blob(run: "git.Git", path: str, mode: str, blob_id: str) -> Blob:
    try:
        return Blob(run.get_object_data(blob_id)[3], _MODES.get(mode, REGULAR))
    except ValueError:
        raise BuildError(f"The repository lacks the contents of {path}. Use a full clone.") from None


# Ranking commits, for when only a few tasks are wanted.


def likeliest_first(commits: Sequence[Commit], split: Callable[[Commit], _FixAndTests]) -> list[Commit]:
    """Put the latest commits that `split` accepts in front, best first. The others keep their order."""
    scores: dict[str, int] = {}
    for commit in commits[:_MOST_READ]:
        with suppress(RepairGymError):
            scores[commit.id] = _score(commit.message, *split(commit))
        if len(scores) == _MOST_RANKED:
            break
    return sorted(commits, key=lambda commit: (commit.id not in scores, -scores.get(commit.id, 0)))


def _score(message: str, fix: Sequence[FileChange], tests: Sequence[FileChange]) -> int:
    """Score how likely it is that the tests fail without the fix, pass with it, and are quick to run."""
    lines = changed_lines(write_diff(tests))
    added, removed = ([x for x in lines if x[0] == sign] for sign in "+-")
    # A merge's own subject only names its branch.
    subject = " ".join(re.sub(r"\AMerge .*\s*", "", message).split("\n")[:1])
    files = [change.new.data for change in tests if change.new]
    signs = (
        (3, any(map(_CHECK.search, added))),
        (2, len(added) > 2 * len(removed)),
        (2, _FIX.search(subject)),
        (-3, _CHORE.search(subject)),
        (-2, _OTHER_MACHINE.search(subject)),
        (-2, any(map(_MAY_BE_SKIPPED.search, added))),
        (-1, any(re.search(rb"(?m)^(\w+ = )?pytest\.importorskip|^pytestmark", data) for data in files)),
        (-2, any(change.path.endswith(_COMPILED) for change in fix)),  # Each run with the fix compiles.
        (-1, len(files) > 2),
        (-1, sum(map(len, files)) > _LONG_TESTS),
    )
    return sum(weight for weight, is_present in signs if is_present)


# Choosing the files that a similarity-only task shows.


def choose_context(
    files: Tree, fix: Sequence[FileChange], language: Language = PYTHON
) -> tuple[ContextFile, ...]:
    """Choose the files to show, sorted by path: those that `fix` edits, and two to four related decoys."""
    try:
        write_edits(fix)
    except PatchError as error:
        raise CandidateRejected(STATEMENT, "search/replace edits cannot make the fix", str(error)) from None
    for change in fix:
        if change.old and not _is_text(change.old):
            raise CandidateRejected(STATEMENT, "a file to edit is not UTF-8", change.path)
    chosen = {change.path: change.old.data.decode() for change in fix if change.old}
    characters_left = MAX_CHARACTERS - sum(map(len, chosen.values()))
    if characters_left < 0:
        raise CandidateRejected(STATEMENT, "the files to edit are too long to show")
    related = _related(files, fix, language)
    # A fixed number would tell how many files to edit.
    wanted = 2 + hashlib.sha256(b"".join(x.new.data for x in fix if x.new)).digest()[0] % 3
    decoys: dict[str, str] = {}
    for path, text in related:
        if len(decoys) < wanted and len(text) <= characters_left:
            decoys[path] = text
            characters_left -= len(text)
    if related and not decoys:
        raise CandidateRejected(STATEMENT, "the files to edit are too long to show")
    if not (chosen or decoys):
        raise CandidateRejected(STATEMENT, "there are no files to show")
    return tuple(ContextFile(path=path, text=text) for path, text in sorted((chosen | decoys).items()))


def _related(files: Tree, fix: Sequence[FileChange], language: Language) -> list[tuple[str, str]]:
    """List unchanged source files with their text, the likeliest to be mistaken for the faulty one first."""
    edited = {change.path: text_of(change.old or change.new) for change in fix}
    suffixes = {posixpath.splitext(path)[1] for path in edited}
    vocabulary = words("\n".join(edited.values()))
    imported = words("\n".join(_IMPORT.findall("\n".join(edited.values()))))
    modules = set(map(_module, edited))

    def nearness(path: str) -> int:
        return -min(_folder_distance(path, other) for other in edited)

    paths = [
        path
        for path in files
        if posixpath.splitext(path)[1] in suffixes and path not in edited
        if _is_like_source(path, language)
    ]
    scored = []
    for path in sorted(paths, key=lambda x: (_module(x) not in imported, -nearness(x), x))[:_MAX_FILES_READ]:
        blob = files[path]
        if _MIN_DECOY_CHARACTERS <= len(blob.data) <= MAX_CHARACTERS and _is_text(blob):
            text = blob.data.decode()
            own = words(text)
            links = (_module(path) in imported) + bool(modules & words("\n".join(_IMPORT.findall(text))))
            shared = len(own & vocabulary) / (len(own | vocabulary) or 1)
            scored.append((-(shared + 0.1 * links + 0.05 * nearness(path)), path, text))
    return [(path, text) for _, path, text in sorted(scored)]


def _is_like_source(path: str, language: Language) -> bool:
    if not language.has_ast:
        return is_product(path, language)
    return not (conventions.is_test(path) or conventions.is_hook(path) or is_around_the_code(path))


def _folder_distance(path: str, other: str) -> int:
    """Count the folders that lie between two files."""
    ours, theirs = path.split("/")[:-1], other.split("/")[:-1]
    return len(ours) + len(theirs) - 2 * len(posixpath.commonprefix([ours, theirs]))


def _module(path: str) -> str:
    return posixpath.basename(posixpath.splitext(path)[0].removesuffix("/__init__"))


def _is_text(blob: Blob) -> bool:
    try:
        return blob.mode != SYMLINK and "\0" not in blob.data.decode()
    except UnicodeDecodeError:
        return False


# From a commit to a task.


def language_at_head(found: Repository, recipe: Recipe | None) -> str:
    """Name the language for every commit. An early commit may lack the files by which it is detected."""
    with repositories.opened(found.location) as run:
        return language_of(recipe or Recipe(), _CommitFiles(run, found.head)).name


def commits_to_mine(found: Repository, name: str, first: date, last: date, needs_tests: bool) -> list[Commit]:
    """List the commits from `first` to `last`. Raises InputError if the repository can give no task."""
    language = language_named(name)
    with repositories.opened(found.location) as run:
        is_shallow = run.rev_parse("--is-shallow-repository") == "true"
        commits, files = list_commits(run, found.head), _CommitFiles(run, found.head)
        layout = Layout(files, language)
        has_tests = layout.has_tests or any(has_tests_inside(x, files[x], language) for x in layout.sources)
    if is_shallow:
        said = f"{found.location} is a shallow clone, which lacks older commits. Run `git fetch --unshallow`."
        if not commits:
            raise InputError(said)
        log.warning("%s", said)
    if not layout.has_source:
        known = ", ".join(x.name for x in LANGUAGES if x is not OTHER)
        raise InputError(
            f"{found.location} holds no project in a known language ({known}). "
            "Give --recipe a file that sets `language`, or `test_command` and `test_report`."
        )
    if not commits:
        raise InputError(f"{found.location} has only one commit, and so no fixes. Try `repairgym synth`.")
    if needs_tests and not has_tests:
        raise InputError(
            f"{found.location} has no tests. Give --policy to have a model write them, "
            "or --no-tests for tasks that are graded by similarity."
        )
    if not (within := [commit for commit in commits if first <= commit.created_at.date() <= last]):
        days = [commit.created_at.date() for commit in commits]
        raise InputError(
            f"{found.location} has no commit in that period. They run from {min(days)} to {max(days)}."
        )
    return within


@dataclass(frozen=True)
class MineCommit:
    """The job that takes one commit to a task, or to the reason why it gives none."""

    repository: Repository
    recipe: Recipe | None
    language: str
    validator: CandidateValidator
    needs_tests: bool
    """Whether a fix that came without tests is rejected."""
    similarity_only: bool

    def __call__(self, commit: Commit) -> list[Outcome]:
        base = self.base_task(commit)
        try:
            fix, tests = self.fix_and_tests(commit)
            if self.similarity_only:
                task = self._similarity_only_task(base, fix, commit.message)
            else:
                with self.validator.working_on(commit.id[:12]):
                    dated, message = self._with_dependency_date(base), self.message_of(commit)
                    if tests:
                        task = self.validator.validate(dated, fix, tests, message)
                    else:
                        task = self.validator.validate_with_new_test(dated, fix, message)
        except CandidateRejected as rejection:
            return [rejection.outcome(commit.id)]
        columns = {"created_at": f"{commit.created_at:%Y-%m-%dT%H:%M:%SZ}", "fix_commit": commit.id}
        return [outcome_of(commit.id, task.model_copy(update=columns))]

    def base_task(self, commit: Commit) -> Task:
        """Make a task for the commit's parent, named after the fix, since commits may share a parent."""
        name = self.repository.snapshot_task(commit=commit.id).instance_id
        task = self.repository.snapshot_task(self.recipe, commit.parent)
        return task.model_copy(update={"instance_id": name})

    def message_of(self, commit: Commit) -> str:
        """Give the message, with its changelog entry after the subject. That is for users."""
        with repositories.opened(self.repository.location) as run:
            difference = _CommitDiff(run, commit.parent, commit.id)
            changes = [difference.change(path) for path in difference.paths if _CHANGELOG.search(path)]
        added = [(text_of(change.new).split("\n"), new_lines(change)) for change in changes]
        entry = [lines[at - 1].strip() for lines, new in added for at in sorted(new) if at <= len(lines)]
        entry = [line for line in entry if not _HEADING.match(line)]
        # A longer one is a whole release's, and tells of other changes.
        if len(entry) > _LONGEST_ENTRY:
            return commit.message
        subject, _, body = commit.message.partition("\n\n")
        return "\n\n".join(filter(None, [subject, "\n".join(entry), body]))

    def _with_dependency_date(self, base: Task) -> Task:
        recipe, in_python = self.recipe or Recipe(), self.language == PYTHON.name
        with repositories.opened(base.location) as run:
            day = recipe.date or dependency_day(run, base.base_commit, in_python)
        known = {"date": day} if in_python else {"date": day, "language": self.language}
        return base.model_copy(update={"recipe": recipe.model_copy(update=known)})

    def fix_and_tests(self, commit: Commit) -> _FixAndTests:
        """Split a commit that passes the filter. It is rejected if a merge that holds it passes too."""
        if commit.by_bot:
            raise CandidateRejected(FILTER, "by a bot")
        if commit.is_empty_merge:
            raise CandidateRejected(FILTER, "a merge of commits that are counted elsewhere")
        with repositories.opened(self.repository.location) as run:
            split = self._split(run, commit.parent, commit.id)
            for merge, parent in commit.merges:
                with suppress(CandidateRejected):
                    self._split(run, parent, merge)
                    break
            else:
                return split
        raise CandidateRejected(FILTER, "part of a merge that is tried as a whole", merge)

    def _split(self, run: "git.Git", old: str, new: str) -> _FixAndTests:
        """Split a change into the fix and the tests. Documentation and packaging go into neither."""
        difference, language = _CommitDiff(run, old, new), language_named(self.language)
        has_code = any(is_code(path, language) for path in difference.paths)
        layout = Layout(difference.paths + _paths_in(run, new) if has_code else (), language)
        sources, data, tests, builds = (
            [path for path in difference.paths if layout.role(path) == role]
            for role in ("source", "data", "test", "build")
        )
        if not sources:
            raise CandidateRejected(FILTER, "no source file")
        if self.needs_tests and not tests and language.with_tests_of(sources[0], b"", b"") is None:
            raise CandidateRejected(FILTER, "no tests")
        check_file_count(len(sources) - _MOST_COSMETIC_FILES, FILTER)
        if len(tests) + len(data) > _MOST_TEST_FILES:
            raise CandidateRejected(FILTER, f"more than {_MOST_TEST_FILES} test and data files")
        fix, changed = [], []
        for change, inside in (split_inline_tests(difference.change(path), language) for path in sources):
            changed += [inside] if inside else []
            if not is_cosmetic(change):
                fix.append(change)
                check_file_count(len(fix), FILTER)
        if not fix:
            reason = "only comments, docstrings or layout" if all(map(is_cosmetic, changed)) else "only tests"
            raise CandidateRejected(FILTER, reason)
        fix += (change for change in map(difference.change, data) if change.old != change.new)
        check_size(fix, FILTER, language)
        changed += (change for change in map(difference.change, tests) if change.old != change.new)
        if all(not change.new or is_cosmetic(change) for change in changed):
            if self.needs_tests:
                raise CandidateRejected(FILTER, "no tests")
            changed = []
        for_fix, for_tests = split_build_edits(list(map(difference.change, builds)), fix, changed)
        return fix + for_fix, changed and changed + for_tests

    def _similarity_only_task(self, base: Task, fix: list[FileChange], message: str) -> Task:
        files = repositories.read_files(base.location, base.base_commit)
        language = language_named(self.language)
        evidence = Evidence(base.repo, files, fix, message=message, language=language)
        shown = choose_context(files, fix, language)
        columns = {"context_files": shown, **self.validator.writer.write(evidence)}
        return Task.model_validate(base.model_dump(exclude_unset=True) | columns | {"patch": write_diff(fix)})
