"""Defines a repair task: a SWE-bench row, with optional columns that say how to build it."""

import ast
import datetime
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from repairgym.errors import without_logins
from repairgym.versions import FORMAT_VERSION, FormatVersion

OUR_IMAGES = "repairgym"
"""The repository part of the tags that our images have."""
MEASURED_COLUMNS = {
    *("resolve_rate", "rated_episodes", "rated_policy"),
    *("mutants_caught", "hardcodable", "audit_flags"),
}
"""These columns describe past runs and not the task, so cache and resume keys leave them out."""
MAX_VALUES = 2**22
"""How many values a row may hold. Each takes far more memory than the text that spells it."""
_ADDRESSES = ("source", "image", "repo")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_PYTHON_LIST = re.compile(rf"\s*+\[\s*+(?:{_QUOTED}\s*+(?:,\s*+|(?=\])))*+\]\s*+")


class TooManyValues(ValueError):
    """A list that is stored as text is too long to read."""


def as_list(value: object) -> object:
    """Read a list that is stored as an array, as JSON text (published sets) or as a repr (data frames)."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not value.strip():
        return ()
    if len(value) > MAX_VALUES and sum(map(value.count, ",[{")) > MAX_VALUES:
        raise TooManyValues(f"it is over the limit of {MAX_VALUES:,} values")
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy prints an array without commas, and Python would join its strings into one.
    if _PYTHON_LIST.fullmatch(value):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item[0]) for item in re.finditer(_QUOTED, value)]
    raise ValueError("expected a list")


def _as_test_list(value: object) -> object:
    try:
        return as_list(value)
    except TooManyValues:
        raise
    except ValueError:
        raise ValueError('expected a list of test ids, such as ["tests/test_a.py::test_b"]') from None


def _plain_path(path: str) -> str:
    """Refuse a path that names a whole tree or leads out of one: such paths are removed from images."""
    parts = PurePosixPath(path.lstrip("/")).parts
    if not parts or ".." in parts or "\0" in path:
        raise ValueError("expected the path of a file or folder, without `..`")
    return path


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("expected an absolute path")
    return path


def public_address(address: str) -> str:
    """Remove an address's login, and the query of a URL, which may hold a token."""
    if re.match(r"(?i)https?://", address):
        return re.sub(r"(?<=://)[^/]*@", "", address, count=1).partition("?")[0]
    return without_logins(address)


_Item = TypeVar("_Item")
# An error for each of a million wrong items would take gigabytes.
_List = Annotated[tuple[_Item, ...], Field(fail_fast=True)]
TestList = Annotated[_List[str], BeforeValidator(_as_test_list)]
_Path = Annotated[str, AfterValidator(_plain_path)]
_Paths = Annotated[_List[_Path], BeforeValidator(as_list)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Recipe(_Strict):
    """How to build a snapshot. A field left out is inferred from the repository and its date."""

    toolchain: _List[str] | None = None
    """conda-forge packages, such as `python=3.11`."""
    date: datetime.date | None = None
    """Dependencies published after this day are not used."""
    dependencies: _List[str] | None = None
    """Requirements to lock and install, the test runner included."""
    install: _List[str] | None = None
    """Shell commands that install the repository itself."""
    rebuild: _List[str] | None = None
    """Shell commands that run offline before any tests, to compile what an edit has changed."""
    test_args: _List[str] | None = None
    """Extra arguments for the test runner."""
    language: str | None = Field(default=None, exclude_if=lambda name: name is None)
    test_command: str | None = Field(default=None, exclude_if=lambda command: command is None)
    """A shell command in place of the language's own runner."""
    test_report: str | None = Field(default=None, exclude_if=lambda pattern: pattern is None)
    """The JUnit or TAP file that this command writes, or a glob for several."""
    services: _List[str] | None = Field(default=None, exclude_if=lambda commands: commands is None)
    """Shell commands that start the servers that tests need, or `export` variables for the tests."""

    @model_validator(mode="after")
    def _reports_what_it_runs(self) -> Self:
        if bool(self.test_command) != bool(self.test_report):
            raise ValueError(
                "give both `test_command` and `test_report`, the JUnit or TAP file that it writes"
            )
        return self


class Splice(_Strict):
    """Replaces the lines `old` of the older release with the lines `new` of the newer. Both are slices."""

    path: str
    old: tuple[int, int]
    new: tuple[int, int]


class ReleaseFix(_Strict):
    """Where a task's fix and hidden tests lie in a later source release."""

    source: str
    fix: _List[Splice]
    tests: _List[Splice]
    test_files: _List[str]
    """The files to run; their tests give FAIL_TO_PASS and PASS_TO_PASS."""
    failing: int
    """How many tests the fix must turn from failing to passing."""


class ContextFile(_Strict):
    """A file of the snapshot, carried in the row."""

    path: _Path
    text: str


class HarborFolder(_Strict):
    """Where a task in Harbor's format lies. Its files say how to build and to grade it."""

    path: str
    digest: str
    """A hash of those files."""
    agent_timeout: float | None = Field(default=None, gt=0)
    """The seconds that the task gives an agent."""
    rebuild: bool = False
    """Build its Dockerfile even if it names an image."""


StatementOrigin = Literal["issue", "back-translation", "failing-tests", "commit-message"]


class Task(BaseModel):
    """One bug to repair. Columns that repairgym does not know are kept as attributes."""

    model_config = ConfigDict(
        frozen=True, extra="allow", validate_by_name=True, serialize_by_alias=True, hide_input_in_errors=True
    )

    instance_id: str = Field(min_length=1)
    repo: str = ""
    base_commit: str = ""
    problem_statement: str
    patch: str | None = None
    """The reference fix. A task that only points to its fix has None until it is built."""
    test_patch: str = ""
    fail_to_pass: TestList = Field(default=(), alias="FAIL_TO_PASS")
    pass_to_pass: TestList = Field(default=(), alias="PASS_TO_PASS")
    security_tests: TestList = Field(default=(), exclude_if=lambda names: not names)
    """Those of the listed tests that check for a vulnerability. The others are the functional tests."""
    source: str | None = None
    """A git URL or path, or `pypi:NAME==VERSION[#sha256=HASH]`. By default `repo` on GitHub."""
    image: str | None = None
    """A published image to use in place of a build from source, or the tag of one that we built."""
    workdir: Annotated[_Path, AfterValidator(_absolute)] | None = None
    """Where a published image keeps the repository, if not at /testbed."""
    bug_patch: str = ""
    """Applied to the snapshot before an agent sees it. `patch` and `test_patch` apply to the result."""
    hidden_paths: _Paths = ()
    """Files and folders that only grading sees: absolute, or relative to the repository."""
    leak_paths: _Paths = ()
    """Files and folders of a published image that give the answer away. No sandbox has them."""
    eval_script: str | None = None
    """A script in SWE-bench's form, which applies `test_patch` and runs the tests between two markers."""
    log_parser: str | None = None
    """The name of the swebench package's parser for that script's output."""
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"
    expected_results: Annotated[_List[tuple[str, str]], BeforeValidator(as_list)] = ()
    """R2E-Gym's rule, in place of the two lists: exactly these tests run, each PASSED, FAILED or ERROR."""
    recipe: Recipe | None = None
    release_fix: ReleaseFix | None = None
    context_files: Annotated[_List[ContextFile], BeforeValidator(as_list)] = ()
    """Makes the task similarity-only: it is never built, and these files are all that Patch-v0 has."""
    harbor: HarborFolder | None = Field(default=None, exclude_if=lambda folder: folder is None)
    """Makes it a Harbor task, which has no patch and no test lists. Its own script grades an episode."""
    statement_origin: StatementOrigin | None = None
    statement_source: str | None = None
    """The issues that `problem_statement` was taken from, or the policy that wrote it."""
    unstated_names: Annotated[_List[str], BeforeValidator(as_list)] = ()
    """Names that the fix introduces and the tests need, but that the statement never gives."""
    change_kind: Literal["bug", "feature"] | None = Field(default=None, exclude_if=lambda kind: kind is None)
    """Whether the fix mends what was there, or adds something."""
    test_author: str | None = None
    """The policy that wrote `test_patch`, for a fix that came without tests."""
    resolve_rate: float | None = Field(default=None, ge=0, le=1)
    """The share of `rated_episodes` episodes in which `rated_policy` resolved the task."""
    rated_episodes: int | None = Field(default=None, ge=1)
    rated_policy: str | None = None
    mutants_caught: float | None = Field(default=None, ge=0, le=1, exclude_if=lambda share: share is None)
    """The share of wrong fixes that the hidden tests catch."""
    hardcodable: bool | None = Field(default=None, exclude_if=lambda found: found is None)
    """Whether a patch that special-cases the statement's examples would pass."""
    audit_flags: Annotated[_List[str], BeforeValidator(as_list)] = Field(
        default=(), exclude_if=lambda flags: not flags
    )
    """The weaknesses that an audit found."""
    repairgym_format: FormatVersion = FORMAT_VERSION

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, row: Any) -> Any:
        """Drop null and NaN from known columns, since a table writes them where a row has no value."""
        if not isinstance(row, dict):
            return row
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {
            key: value
            for key, value in row.items()
            if key not in known or not (value is None or (isinstance(value, float) and math.isnan(value)))
        }

    @model_validator(mode="after")
    def _names_a_snapshot(self) -> Self:
        if "\0" in self.location + self.base_commit:
            raise ValueError("`source`, `repo` or `base_commit` holds a NUL character; remove it")
        if self.published_image or self.similarity_only or self.harbor:
            return self
        if not (self.source or self.repo):
            raise ValueError("give `repo`, or `source` (a git URL or path, or pypi:NAME==VERSION)")
        if not self.base_commit and not self.location.startswith("pypi:"):
            raise ValueError("`base_commit` is missing; a git source needs the commit to start from")
        return self

    @model_validator(mode="after")
    def _has_one_way_to_be_graded(self) -> Self:
        if self.similarity_only and (self.fail_to_pass or self.expected_results):
            raise ValueError("`context_files` is for a task without tests; remove it, or the test lists")
        if self.similarity_only and not (self.patch or "").strip():
            raise ValueError("`patch` is empty; a task with `context_files` is graded by similarity to it")
        return self

    @model_validator(mode="after")
    def _lists_its_security_tests(self) -> Self:
        # If `validate` has yet to fill in the lists, the check waits until it has.
        has_lists = self.fail_to_pass and "pass_to_pass" in self.model_fields_set
        if (has_lists or self.expected_results or self.similarity_only) and (
            stray := self.unlisted_security_tests
        ):
            raise ValueError(f"`security_tests` has {stray[0]}, which no test list has; write it as they do")
        return self

    def without_login(self) -> Self:
        """Give the task as any output may hold it. One that has no login is returned itself."""
        given = {name: address for name in _ADDRESSES if (address := getattr(self, name))}
        public = {name: public_address(address) for name, address in given.items()}
        return self if public == given else self.model_copy(update=public)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        yield from BaseModel.__repr_args__(self.without_login())

    @property
    def unlisted_security_tests(self) -> list[str]:
        """List the `security_tests` that are in no test list, and that grading would therefore not run."""
        if not self.security_tests:
            return []
        listed = dict(self.expected_results) or {*self.fail_to_pass, *self.pass_to_pass}
        return [name for name in self.security_tests if name not in listed]

    @property
    def similarity_only(self) -> bool:
        """Tell whether the task has no tests and no image, so that only Patch-v0 can play it."""
        return bool(self.context_files)

    @property
    def counts_regressions(self) -> bool:
        """Tell whether `mine` or `synth` made the task. Its lists then hold only the tests near the bug."""
        return self.statement_origin is not None and bool(self.patch)

    @property
    def published_image(self) -> str | None:
        """Return `image`, unless it only records a build of ours."""
        return self.image if self.image and not self.image.startswith(f"{OUR_IMAGES}:") else None

    @property
    def project(self) -> str:
        """Return a name that all tasks of one repository share, whatever their commit or release."""
        if self.harbor and not self.repo:
            return self.instance_id
        # Episodes and exports carry this name, so a login in the address is left out.
        address = public_address(self.repo or self.source or self.image or "")
        return address if self.repo else re.sub(r"(?<=://)[^/]*@", "", address).partition("==")[0]

    @property
    def location(self) -> str:
        """Return the git URL, path or `pypi:` release that the snapshot comes from."""
        return self.source or f"https://github.com/{self.repo}.git"
