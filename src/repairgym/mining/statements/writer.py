"""Choosing how a task's statement is made, and recording it."""

import logging
import os
from typing import Any

from repairgym.agents.asking import Asker
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.specs import PolicySource
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.mining.statements.author import back_translate, write_test
from repairgym.mining.statements.evidence import Evidence, Rejected
from repairgym.mining.statements.issues import linked_issues, read_issues
from repairgym.mining.statements.leaks import leaked_lines
from repairgym.mining.statements.messages import from_message
from repairgym.mining.statements.names import mentions, new_names
from repairgym.mining.statements.report import LEAKS, write_report
from repairgym.patches.changes import FileChange
from repairgym.task import StatementOrigin

log = logging.getLogger(__name__)

_TEMPERATURE = 0.7
_VERSION = 1
"""Raise it when the same evidence could get another statement."""


class Writer:
    """Takes the first of these that does not leak: a linked issue, the policy's text, the failing tests."""

    def __init__(
        self,
        issues: str | os.PathLike[str] | None = None,
        policy: PolicySource | None = None,
        base_url: str | None = None,
    ) -> None:
        if base_url and policy is None:
            raise InputError("A base URL was given, but no policy. Add one, such as --policy openai:MODEL.")
        self._issues = {} if issues is None else read_issues(issues)
        self.asker: Asker | None = None
        """For whoever else has questions, so that a local model is loaded once."""
        self.author: str | None = None
        if policy is not None:
            config = EpisodeConfig.load(base_url=base_url, temperature=_TEMPERATURE, max_new_tokens=4096)
            self.asker = Asker(policy, config)
            # Loading shows a wrong policy before any build. Weights wait for the machine that needs them.
            is_heavy = isinstance(policy, str) and policy.startswith("hf:")
            self.author = str(policy) if is_heavy else self.asker.policy.name

    def describe(self) -> dict[str, Any]:
        """What decides the statements, as JSON values."""
        issues = content_key(sorted((*key, x.text) for key, x in self._issues.items()))[:16]
        return {"statements": _VERSION, "issues": issues if self._issues else None, "policy": self.author}

    def write(self, evidence: Evidence) -> dict[str, Any]:
        """The task's columns. Raises `Rejected` if no fair statement can be had."""
        names = new_names(evidence)
        text, origin, source = self._statement(evidence, names)
        columns: dict[str, Any] = {"problem_statement": text, "statement_origin": origin}
        if source:
            columns["statement_source"] = source
        return columns | {"unstated_names": tuple(x for x in names if not mentions(text, x))}

    def write_test(
        self, evidence: Evidence, earlier: FileChange | None = None, feedback: str = ""
    ) -> FileChange:
        """A new test file for a fix that has none. The caller runs it, and says in `feedback` what failed."""
        if not self.asker:
            raise InputError("Only a model writes tests. Give a policy, such as --policy openai:MODEL.")
        return write_test(self.asker, evidence, earlier, feedback)

    def close(self) -> None:
        """Release the policy's connections."""
        if self.asker:
            self.asker.close()

    def _statement(self, evidence: Evidence, names: list[str]) -> tuple[str, StatementOrigin, str | None]:
        if issues := linked_issues(evidence.message, evidence.project, self._issues):
            text = "\n\n".join(issue.text for issue in issues) + "\n"
            source = ", ".join(f"{issue.repo}#{issue.number}" for issue in issues)
            if not leaked_lines(text, evidence.fix, evidence.tests):
                return text, "issue", source
            log.info("%s quotes its fix, so it is not used.", source)
        if self.asker:
            try:
                return back_translate(self.asker, evidence, names), "back-translation", self.author
            except Rejected as rejection:
                log.info("No back-translation: %s", rejection)
        if evidence.failures:
            return write_report(evidence, names), "failing-tests", None
        text = from_message(evidence.message)
        if lines := leaked_lines(text, evidence.fix, evidence.tests):
            raise Rejected(LEAKS, f"it quotes the fix: {lines[0]}")
        return text, "commit-message", None
