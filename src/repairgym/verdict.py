"""Defines what grading says about one patch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["resolved", "unresolved", "empty_patch", "patch_failed", "timeout", "untested"]
"""`untested` is for a similarity-only task. A failure of ours is an error, and never an outcome."""
Rules = Literal["strict", "swebench", "multi-swe-bench"]
NOT_RUN = ("skipped", "xfailed")


@dataclass(frozen=True)
class TestResult:
    __test__ = False

    status: str
    """`passed`, `failed`, `error`, `skipped`, `xfailed`, `xpassed`, `timeout` or `missing`."""
    message: str = ""

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "xpassed")


def severity(result: TestResult) -> int:
    """Rank a result, so that the most severe counts where one name has several."""
    return 0 if result.passed else 1 if result.status in NOT_RUN else 2


@dataclass(frozen=True)
class Verdict:
    """The outcome and the reward of one patch. A reward function gets it before `reward` is set."""

    instance_id: str
    outcome: Outcome
    patch: str
    reason: str = ""
    """Why the patch did not resolve the task."""
    tests: Mapping[str, TestResult] = field(default_factory=dict)
    """Each hidden test's result."""
    similarity: float = 0.0
    cosmetic: bool = False
    """The patch changes only comments or blank lines."""
    dropped_edits: tuple[str, ...] = ()
    """The paths whose edits were left out: tests, their inputs and settings, and what no patch can hold."""
    mended: tuple[str, ...] = ()
    """What had to be put right for the patch to apply."""
    reward: float = 0.0
    rules: Rules = "strict"
    failing: tuple[str, ...] = ()
    """The tests that count against the patch under these rules."""
    log_only: bool = False
    """The results were read from console output, which the patch itself could have printed."""
    functional: bool | None = None
    """Every functional test was seen to pass. None unless the task has `security_tests`."""
    security: bool | None = None
    """Every security test was seen to pass. None unless the task has `security_tests`."""
    closeness: Mapping[str, float] = field(default_factory=dict)
    """The syntax-tree and embedding terms, where the reward weighs them."""
    log: str = field(default="", compare=False, repr=False)
    """What the test run printed."""
    compiles: bool = True
    """False if a compiler refused the patched code."""
    tampering: str = ""
    """Why a pass was not believed. The outcome is then `unresolved`, and the reward 0."""
    source_similarity: float = 0.0
    """As `similarity`, over the graded changes to source. It is 0 for code that does not parse or compile."""
    script_only: bool = False
    """The verdict rests on a Harbor task's own script, and none of our checks for tampering applies."""
    script_rewards: Mapping[str, float] = field(default_factory=dict)
    """The numbers that this script wrote, by name. The one that counts is `reward`."""

    @property
    def resolved(self) -> bool:
        return self.outcome == "resolved"

    @property
    def reward_terms(self) -> dict[str, float]:
        """The value of each reward term, before weighting."""
        terms = {"resolved": float(self.resolved), "similarity": self.similarity}
        terms["source_similarity"] = self.source_similarity
        if self.functional is not None and self.security is not None:
            terms |= {"functional": float(self.functional), "security": float(self.security)}
        if self.script_only:
            terms["script"] = self.script_rewards.get("reward", 0.0)
        return {**terms, **self.closeness}
