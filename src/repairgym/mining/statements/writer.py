"""Chooses how a task's statement is made, and has a model write it where one is given."""

import logging
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import (
    LLMClient,
    section,
    user,
)
from repairgym.agents.specs import PolicySource
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.evaluation.audit.fairness import leaked_lines, mentions
from repairgym.mining.candidates import STATEMENT, CandidateRejected
from repairgym.mining.statements.asking import ask_about, change_sections, kind_of_project
from repairgym.mining.statements.evidence import Evidence, find_leak
from repairgym.mining.statements.intent import change_kind
from repairgym.mining.statements.issues import from_message, linked_issues, read_issues
from repairgym.mining.statements.report import reports
from repairgym.mining.statements.running import ExampleRunner, Program
from repairgym.patches.diff import write_diff
from repairgym.task import StatementOrigin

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

_MIN_WORDS = 8

_TEMPERATURE = 0.7


def _issue_prompt(evidence: Evidence, runner: ExampleRunner | None) -> str:
    new_names = evidence.new_names
    reproducer = _SCRIPT if runner and evidence.has_pytest_ids else _NO_CODE
    listed = ", ".join(f"`{name}`" for name in new_names)
    names = f"- Ask for these new names, spelled exactly so: {listed}.\n" if new_names else ""
    if evidence.faults:
        names += f"- There are {len(evidence.faults)} separate faults. Give a reproducer for each.\n"
    parts = [
        _ISSUE.format(
            project=evidence.project, kind=kind_of_project(evidence), reproducer=reproducer, names=names
        ),
        *change_sections(evidence),
    ]
    if evidence.tests and not evidence.injected:
        parts.append(section("The change to the tests", write_diff(evidence.tests), 8000, "diff"))
    elif runner:  # These tests are old and many, so a few examples stand for them.
        parts += [section("How the bug shows", x, 8000) for x in islice(reports(evidence, runner), 1)]
    for test_id, output in sorted(evidence.failures.items(), key=lambda x: (len(x[1]), x))[:_MAX_FAILURES]:
        parts.append(section(f"What {test_id} gives before the change", output, 2000))
    return "\n\n".join(parts)


def _issue_in(answer: str) -> str:
    found = re.findall(r"<issue>((?:(?!<issue>).)*?)</issue>", answer, re.S | re.I)
    return found[-1].strip() if found else ""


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
        ask_about(llm, evidence, [user(_issue_prompt(evidence, runner))], check)
    except CandidateRejected:
        if not fair:
            raise
    return fair[-1] + "\n"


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
