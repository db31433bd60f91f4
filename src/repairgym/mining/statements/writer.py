"""Chooses how a task's statement is made, and has a model write it where one is given."""

import logging
import os
import posixpath
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import (
    LLMClient,
    NoUsableAnswer,
    code_in,
    fenced,
    flaw_in_test,
    section,
    user,
)
from repairgym.agents.policy import PromptTooLong
from repairgym.agents.specs import PolicySource
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.evaluation.audit.fairness import leaked_lines, mentions, text_of, words
from repairgym.languages.registry import OTHER
from repairgym.mining.candidates import STATEMENT, CandidateRejected
from repairgym.mining.statements.evidence import Evidence, find_leak
from repairgym.mining.statements.excerpts import fence_of
from repairgym.mining.statements.intent import change_kind
from repairgym.mining.statements.issues import from_message, linked_issues, read_issues
from repairgym.mining.statements.report import reports
from repairgym.mining.statements.running import ExampleRunner, Program
from repairgym.patches.changes import Blob, FileChange, digests
from repairgym.patches.diff import write_diff
from repairgym.task import StatementOrigin
from repairgym.trajectory import Message

log = logging.getLogger(__name__)

LEAKS = "the statement leaks the fix"
NO_EXAMPLE = "no example shows the bug"
HARDCODABLE = "it can be hard-coded from its statement"
_MAX_FAILURES = 5

_ISSUE = """\
Below is a change to {project}, {kind}. Write the issue that a user would have filed before that \
change was made. Someone who has only your issue and the old code must be able to work out what is wanted.

- Begin with a one-line title.
{reproducer}
- Say what should happen and what happens instead, with the exact error message if there is one.
- The user does not know the cause. Do not quote or describe the change, and point to no file or line.
- The user has not seen the tests. Do not mention them or their names.
{names}
Put the issue, in Markdown, between <issue> and </issue>."""

_SCRIPT = """\
- Give a short script that uses the project as a user does, in a ```python block. It will be run: it must \
fail before the change, by an `assert` or an error, and pass after it. Use other inputs than the tests do."""
_NO_CODE = "- Describe it in words, with no block of code."
_OUTPUT = ("", "text", "txt", "console", "output", "pytb")
_BLOCK = re.compile(r"^ *(`{3,}|~{3,}) *(\w*).*\n((?s:.*?))^ *\1", re.M)

_TEST = """\
Below is a fix to {project}, {kind}, that came without a test. Write {file} that fails \
without the fix and passes with it.

- Test behaviour through the project's interface, so that any other correct fix passes too.
- Do not read or inspect the source code from the test.
- Use no network, no clock and no randomness, and no package that the project's tests do not use.

Give the whole file in one ```{fence} block."""

_MIN_WORDS = 8
_MAX_FEEDBACK_CHARACTERS = 4000

_TEMPERATURE = 0.7


def _issue_prompt(evidence: Evidence, runner: ExampleRunner | None) -> str:
    new_names = evidence.new_names
    reproducer = _SCRIPT if runner and evidence.has_pytest_ids else _NO_CODE
    listed = ", ".join(f"`{name}`" for name in new_names)
    names = f"- Ask for these new names, spelled exactly so: {listed}.\n" if new_names else ""
    if evidence.faults:
        names += f"- There are {len(evidence.faults)} separate faults. Give a reproducer for each.\n"
    parts = [
        _ISSUE.format(project=evidence.project, kind=_kind(evidence), reproducer=reproducer, names=names),
        *_the_change(evidence),
    ]
    if evidence.tests and not evidence.injected:
        parts.append(section("The change to the tests", write_diff(evidence.tests), 8000, "diff"))
    elif runner:  # These tests are old and many, so a few examples stand for them.
        parts += [section("How the bug shows", x, 8000) for x in islice(reports(evidence, runner), 1)]
    for test_id, output in sorted(evidence.failures.items(), key=lambda x: (len(x[1]), x))[:_MAX_FAILURES]:
        parts.append(section(f"What {test_id} gives before the change", output, 2000))
    return "\n\n".join(parts)


def _test_prompt(evidence: Evidence, model_test: str | None, path: str) -> str:
    file, fence = (
        "one pytest file" if evidence.has_pytest_ids else f"the test file `{path}`, one",
        fence_of(path),
    )
    task = _TEST.format(project=evidence.project, kind=_kind(evidence), file=file, fence=fence)
    parts = [task, *_the_change(evidence)]
    for change in evidence.fix:
        if source := text_of(change.new):
            parts.append(section(f"{change.path}, with the fix", source, 24000 // len(evidence.fix), fence))
    if model_test:
        parts.append(
            section(f"{model_test}, for its style", text_of(evidence.files[model_test]), 3000, fence)
        )
    return "\n\n".join(parts)


def _nearest_test(evidence: Evidence) -> str | None:
    """Find the test file whose path has most in common with those of the fixed files."""
    fixed = words(" ".join(change.path for change in evidence.fix).replace("_", " "))
    language = evidence.language
    tests = [x for x in evidence.files if language.is_named_like_a_test(x) and x.endswith(language.suffixes)]
    if not (tests or evidence.has_pytest_ids):
        tests = [x for x in evidence.files if language.is_test(x) and x.endswith(language.suffixes or "")]
    return min(tests, key=lambda x: (-len(words(x.replace("_", " ")) & fixed), len(x), x), default=None)


def _issue_in(answer: str) -> str:
    found = re.findall(r"<issue>((?:(?!<issue>).)*?)</issue>", answer, re.S | re.I)
    return found[-1].strip() if found else ""


def _kind(evidence: Evidence) -> str:
    return "a project" if evidence.language is OTHER else f"a {evidence.language.name.capitalize()} project"


def _the_change(evidence: Evidence) -> list[str]:
    message = [section("Its message", evidence.message, 3000)] if evidence.message.strip() else []
    return [*message, section("The change", write_diff(evidence.fix), 14000, "diff")]


@contextmanager
def rejecting_long_prompts(stage: str) -> Iterator[None]:
    """Reject the candidate if its prompt is too long. Any other error is not its fault, and is retried."""
    try:
        yield
    except PromptTooLong as error:
        raise CandidateRejected(stage, "the prompt is too long for the model", str(error)) from None


def _untrue_example(text: str, evidence: Evidence, runner: ExampleRunner | None) -> str | None:
    """Say what is wrong with the code in a model's issue, if anything. Blocks of output are left alone."""
    blocks = [(kind, textwrap.dedent(code)) for _, kind, code in _BLOCK.findall(text)]
    programs = [Program(code) for kind, code in blocks if kind.lower() not in _OUTPUT or ">>> " in code]
    if programs and not (runner and evidence.has_pytest_ids):
        return "it has a block of code"
    if programs and runner and not all(runner.shows_the_bug(programs)):
        return "each block of code must be a whole script, which fails before the change and passes after it"
    return None


def _back_translate(llm: LLMClient, evidence: Evidence, runner: ExampleRunner | None) -> str:
    """Have the model write a fair issue. One that omits some new names is kept if no try does better."""
    fair: list[str] = []

    def check(answer: str) -> str | None:
        text = _issue_in(answer)
        if len(text.split()) < _MIN_WORDS:
            return "there is no issue between <issue> and </issue>"
        if found := find_leak(text, evidence) or _untrue_example(text, evidence, runner):
            return found
        fair.append(text)
        missing = [name for name in evidence.new_names if not mentions(text, name)]
        return f"it does not ask for {', '.join(missing)}" if missing else None

    try:
        _ask_with_validation(llm, evidence, [user(_issue_prompt(evidence, runner))], check)
    except CandidateRejected:
        if not fair:
            raise
    return fair[-1] + "\n"


def _write_test(llm: LLMClient, evidence: Evidence, earlier: FileChange | None, feedback: str) -> FileChange:
    nearest = _nearest_test(evidence)
    path = _new_test_file(evidence, nearest)
    messages = [user(_test_prompt(evidence, nearest, path))]
    if earlier:
        messages.append(
            {"role": "assistant", "content": fenced(text_of(earlier.new).rstrip(), fence_of(path))}
        )
        messages.append(user(f"{feedback[:_MAX_FEEDBACK_CHARACTERS]}\n\nGive the whole corrected file."))

    def flaw(answer: str) -> str | None:
        if not (code := code_in(answer, r"\S")):
            return "there is no fenced block of code"
        is_read = any(
            re.search(rf"(?i)(read|open|include_str).*{re.escape(x.path)}", code) for x in evidence.fix
        )
        return "it inspects the source code, so it would fail other correct fixes" if is_read else None

    if evidence.has_pytest_ids:
        code = code_in(_ask_with_validation(llm, evidence, messages, flaw_in_test))
    else:
        code = code_in(_ask_with_validation(llm, evidence, messages, flaw), r"\S")
    return FileChange(path, evidence.files.get(path), Blob(code.encode(errors="replace")))


def _new_test_file(evidence: Evidence, nearest: str | None) -> str:
    """Name a test file beside the nearest one and in its manner, so that the runner finds it too."""
    key, suffix = _key(evidence)[:8], posixpath.splitext(evidence.fix[0].path)[1]
    folder = posixpath.dirname(nearest) if nearest else "" if "tests" in evidence.files else "tests"
    if evidence.has_pytest_ids:
        return posixpath.join(folder, f"test_regression_{key}.py")
    if not nearest:
        beside = f"{posixpath.splitext(evidence.fix[0].path)[0]}_{key}_test{suffix}"
        apart = posixpath.join(folder, f"regression_{key}_test{suffix}")
        return beside if evidence.language.is_hook(beside) else apart
    name = posixpath.basename(nearest)
    marked = re.sub(r"(?=([._-](test|spec)s?|Tests?)?\.\w+$)", f"_{key}", name, count=1)
    return posixpath.join(folder, marked)


def _ask_with_validation(
    llm: LLMClient, evidence: Evidence, messages: list[Message], check: Callable[[str], str | None]
) -> str:
    """Give the first answer in which `check` finds no fault. The model is told each fault, and retries."""
    try:
        with rejecting_long_prompts(STATEMENT):
            return llm.ask_with_validation(messages, check, seed=int(_key(evidence)[:7], 16))
    except NoUsableAnswer as error:
        detail = f"{llm.policy.name}: {error}"
        raise CandidateRejected(STATEMENT, "the model gave no usable answer", detail) from None


def _key(evidence: Evidence) -> str:
    before, after = ({x.path: getattr(x, side) for x in evidence.fix} for side in ("old", "new"))
    return content_key(digests(before), digests(after))


class Writer:
    """Takes the first of these that is fair: a linked issue, the policy's text, a report from the tests."""

    def __init__(
        self,
        issues: str | os.PathLike[str] | None = None,
        policy: PolicySource | None = None,
        base_url: str | None = None,
    ) -> None:
        if base_url and policy is None:
            raise InputError("A base URL was given, but no policy. Add one, such as --policy openai:MODEL.")
        self._issues = {} if issues is None else read_issues(issues)
        self.llm: LLMClient | None = None
        """Recipes and bugs are asked for through this client too, so a local model is loaded once."""
        self.author: str | None = None
        if policy is not None:
            config = EpisodeConfig.load(base_url=base_url, temperature=_TEMPERATURE, max_new_tokens=4096)
            self.llm = LLMClient(policy, config)
            # Loading shows a wrong policy before any build. Weights wait for the machine that needs them.
            is_heavy = isinstance(policy, str) and policy.startswith("hf:")
            self.author = str(policy) if is_heavy else self.llm.policy.name

    def describe(self) -> dict[str, Any]:
        """Give the settings that decide the statements, as JSON values."""
        issues = content_key(sorted((*key, x.text) for key, x in self._issues.items()))[:16]
        # The 1 is in the keys of stored files. When statements change, raise the commands' own versions.
        return {"statements": 1, "issues": issues if self._issues else None, "policy": self.author}

    def write(
        self,
        evidence: Evidence,
        runner: ExampleRunner | None = None,
        is_hardcodable: Callable[[str], bool | None] = lambda _: None,
    ) -> dict[str, Any]:
        """Give the task's statement columns, from the first statement that is not hard-codable.

        If all are, they are those of the first. Raises CandidateRejected if there is none at all. Only a task
        without tests needs no `runner`.
        """
        first: dict[str, Any] = {}
        for text, origin, source in self._statements(evidence, runner):
            columns: dict[str, Any] = {
                "problem_statement": text,
                "statement_origin": origin,
                "unstated_names": tuple(x for x in evidence.new_names if not mentions(text, x)),
                "change_kind": change_kind(evidence),
                "statement_source": source,
                "hardcodable": is_hardcodable(text),
            }
            columns = {name: value for name, value in columns.items() if value is not None}
            if not columns.get("hardcodable"):
                return columns
            first = first or columns
        if not first:
            raise CandidateRejected(STATEMENT, NO_EXAMPLE, next(iter(evidence.failures), ""))
        return first

    def write_test(
        self, evidence: Evidence, earlier: FileChange | None = None, feedback: str = ""
    ) -> FileChange:
        """Write a test file for a fix that has none.

        The caller runs it, and says in `feedback` what failed.
        """
        if not self.llm:
            raise InputError("Only a model writes tests. Give a policy, such as --policy openai:MODEL.")
        return _write_test(self.llm, evidence, earlier, feedback)

    def close(self) -> None:
        """Release the policy's connections."""
        if self.llm:
            self.llm.close()

    def _statements(
        self, evidence: Evidence, runner: ExampleRunner | None
    ) -> Iterator[tuple[str, StatementOrigin, str | None]]:
        if issues := linked_issues(evidence.message, evidence.project, self._issues):
            text = "\n\n".join(issue.text for issue in issues) + "\n"
            source = ", ".join(f"{issue.repo}#{issue.number}" for issue in issues)
            if leaked_lines(text, evidence.fix, evidence.tests):
                log.info("%s quotes its fix, so it is not used.", source)
            else:
                yield text, "issue", source
        if self.llm:
            try:
                text = _back_translate(self.llm, evidence, runner)
            except CandidateRejected as rejection:
                log.info("No back-translation: %s", rejection)
            else:
                with_examples = (
                    reports(evidence, runner, text) if runner and not evidence.has_pytest_ids else ()
                )
                yield from ((x, "back-translation", self.author) for x in chain(with_examples, [text]))
        if runner:
            yield from ((x, "failing-tests", None) for x in reports(evidence, runner))
            return
        text = from_message(evidence.message)
        if lines := leaked_lines(text, evidence.fix, evidence.tests):
            raise CandidateRejected(STATEMENT, LEAKS, f"it quotes the fix: {lines[0]}")
        yield text, "commit-message", None
