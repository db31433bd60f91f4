"""Turns a SPEC, a class or a function into a verifier, and combines verifiers as the published methods do."""

from collections.abc import Sequence
from typing import TypeAlias

from repairgym.agents.config import EpisodeConfig, qualified_name
from repairgym.agents.llm import LLMClient
from repairgym.agents.specs import PolicySource, import_object, named_instance
from repairgym.errors import InputError, require_extra
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Candidate, Scores, Verifier, VerifierFunction
from repairgym.inference.verifiers.ranking import Stage, VoteVerifier
from repairgym.inference.verifiers.tests import RegressionVerifier, ReproductionTests

VerifierSource: TypeAlias = str | Verifier | type[Verifier] | VerifierFunction

METHODS = ("hybrid", "agentless", "s-star")


def load_verifier(source: VerifierSource, config: EpisodeConfig | None = None) -> Verifier:
    """Load a verifier, where `config` holds the settings of any model that it asks."""
    if isinstance(source, str):
        return _as_verifier(_named_by(source, config or EpisodeConfig()), source)
    return _as_verifier(source, qualified_name(source))


def loaded_client(policy: PolicySource, config: EpisodeConfig) -> LLMClient:
    """Load a client's policy now, so that a bad one is an error and not an abstention on every task."""
    llm = LLMClient(policy, config)
    _ = llm.policy
    return llm


def _named_by(spec: str, config: EpisodeConfig) -> object:
    match spec.split(":", 1):
        case ["regression", *seconds] if all(x.isdecimal() and 0 < int(x) < 10**6 for x in seconds):
            return RegressionVerifier(*map(int, seconds))
        case ["vote"]:
            return VoteVerifier()
        case ["reproduction", policy] if policy:
            return ReproductionTests(loaded_client(policy, config))
        case ["distinguish", policy] if policy:
            from repairgym.inference.verifiers.distinguishing import DistinguishingInputs

            return DistinguishingInputs(loaded_client(policy, config))
        case ["judge", policy] if policy:
            from repairgym.inference.verifiers.judge import JudgeVerifier

            return JudgeVerifier(policy, config)
        case ["value", folder] if folder:
            require_extra("train", f"The verifier {spec}")
            from repairgym.inference.verifiers.value import ValueVerifier

            return ValueVerifier(folder, config)
        case ["python", target]:
            return import_object(target)
    raise InputError(
        f"There is no verifier {spec!r}. Give regression, regression:SECONDS, vote, reproduction:POLICY, "
        "distinguish:POLICY, judge:POLICY, value:DIR or python:module:object."
    )


class _FunctionVerifier(Verifier):
    def __init__(self, function: VerifierFunction, name: str) -> None:
        self._function = function
        self.name = name

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        return self._function(problem, candidates)


def _as_verifier(source: object, name: str) -> Verifier:
    if (found := named_instance(source, Verifier, "score", name)) is not None:  # type: ignore[type-abstract]
        return found
    if callable(source) and not isinstance(source, type):
        return _FunctionVerifier(source, name)
    raise InputError(
        f"{name} is not a verifier. Give a repairgym.Verifier, or a function of the problem and candidates."
    )


def stages_of(method: str, llm: LLMClient | None, judge: Verifier | None = None) -> list[Stage]:
    """List a method's stages, without any whose model is missing. Regressions and the vote need none."""
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Give {', '.join(METHODS)}.")
    stages = [Stage(RegressionVerifier())]
    if llm and method == "s-star":
        from repairgym.inference.verifiers.distinguishing import DistinguishingInputs

        stages.append(Stage(_named(DistinguishingInputs(llm), "distinguish", llm), finalists_only=True))
    elif llm:
        stages.append(Stage(_named(ReproductionTests(llm), "reproduction", llm)))
    if judge and method == "hybrid":
        stages = [Stage(judge, shortlist=True), *stages, Stage(judge)]
    return [*stages, Stage(VoteVerifier())]


def _named(verifier: Verifier, kind: str, llm: LLMClient) -> Verifier:
    verifier.name = f"{kind}:{llm.policy.name}"
    return verifier
