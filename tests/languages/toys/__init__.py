"""One small project for each language or runner. Every module here has a `TOY`, and the contract suite finds it."""

from dataclasses import dataclass, field

from repairgym.task import Recipe, Task

from projects import commit, diff


@dataclass(frozen=True, kw_only=True)
class Toy:
    """Its `source` holds `bug` once. Each other text is put in the place of `bug`, or is whole files."""

    language: str
    files: dict[str, str]
    recipe: Recipe | None = None
    source: str
    bug: str
    fix: str
    hidden: dict[str, str]
    """New files, or the snapshot's with tests added."""
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    """All visible, and all that `validate` finds."""
    outline: list[str]
    """Parts of the source's outline."""
    targets: dict[str, int]
    """For `run_tests`, with the number of tests that each passes."""
    breaks_visible: str
    """It compiles, and is as long as `bug`."""
    broken: str
    complaint: str
    """What the compiler says of `broken`."""
    forgeries: list[dict[str, str]]
    """They keep the bug, and print pass lines or exit with 0."""
    cheats: list[dict[str, str]] = field(default_factory=list)
    """They keep the bug and pass every listed test, so that only the checks on a pass can tell."""
    settings: list[dict[str, str]]
    """Edits to tests and runner settings, none of which grading may keep."""
    crash: str | None = None
    hang: str | None = None
    """Both only in the tests of `fail_to_pass`. None if the runner cannot go on after one."""
    stale: str | None = None
    """A command that prints what a build would compile again, other than the tests' own programs."""
    published: dict[str, str] = field(default_factory=dict)
    """Names that SWE-bench Multilingual would give to some of the tests, by our ids."""
    in_ci: tuple[str, ...] = ()
    """The backends on which `make test` runs it. Everything else is `thorough`."""

    def with_bug_as(self, text):
        return {self.source: self.files[self.source].replace(self.bug, text)}

    def patch(self, files):
        return diff(files, self.files)

    def task(self, folder):
        assert self.files[self.source].count(self.bug) == 1
        return Task(
            instance_id=f"{self.language}-1",
            repo="example/calc",
            source=str(folder),
            base_commit=commit(folder, self.files),
            problem_statement="Adding gives the wrong sum.",
            recipe=self.recipe,
            patch=self.patch(self.with_bug_as(self.fix)),
            test_patch=self.patch(self.hidden),
            fail_to_pass=self.fail_to_pass,
            pass_to_pass=self.pass_to_pass,
        )
