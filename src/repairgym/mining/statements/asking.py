"""Asks a model about a fix, and rejects the candidate if no answer will do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from repairgym.agents.llm import (
    LLMClient,
    NoUsableAnswer,
    section,
)
from repairgym.agents.policy import PromptTooLong
from repairgym.files import content_key
from repairgym.languages.registry import OTHER
from repairgym.mining.candidates import STATEMENT, CandidateRejected
from repairgym.mining.statements.evidence import Evidence
from repairgym.patches.changes import digests
from repairgym.patches.diff import write_diff
from repairgym.trajectory import Message


def kind_of_project(evidence: Evidence) -> str:
    """Name the project by its language, as in `a Python project`."""
    return "a project" if evidence.language is OTHER else f"a {evidence.language.name.capitalize()} project"


def change_sections(evidence: Evidence) -> list[str]:
    """Give the sections of a prompt that hold the commit's message and the fix."""
    message = [section("Its message", evidence.message, 3000)] if evidence.message.strip() else []
    return [*message, section("The change", write_diff(evidence.fix), 14000, "diff")]


@contextmanager
def rejecting_long_prompts(stage: str) -> Iterator[None]:
    """Reject the candidate if its prompt is too long. Any other error is not its fault, and is retried."""
    try:
        yield
    except PromptTooLong as error:
        raise CandidateRejected(stage, "the prompt is too long for the model", str(error)) from None


def ask_about(
    llm: LLMClient, evidence: Evidence, messages: list[Message], check: Callable[[str], str | None]
) -> str:
    """Give the first answer in which `check` finds no fault. The model is told each fault, and retries."""
    try:
        with rejecting_long_prompts(STATEMENT):
            return llm.ask_with_validation(messages, check, seed=int(key_of(evidence)[:7], 16))
    except NoUsableAnswer as error:
        detail = f"{llm.policy.name}: {error}"
        raise CandidateRejected(STATEMENT, "the model gave no usable answer", detail) from None


def key_of(evidence: Evidence) -> str:
    """Hash the fix, to seed the model and to name a new test file."""
    before, after = ({x.path: getattr(x, side) for x in evidence.fix} for side in ("old", "new"))
    return content_key(digests(before), digests(after))
