"""Implements Agentless Mini (arXiv 2502.18449) and S* (arXiv 2502.14382) as policies.

Each is a fixed series of steps around a model: locate files, sample repairs, and choose one. They see a
`Problem`, and never its task.
"""

import asyncio
import inspect
import itertools
import math
import posixpath
import re
import threading
import time
from collections.abc import Awaitable, Collection, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from repairgym.actions import ActionError, parse_action
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import (
    LLMClient,
    NoUsableAnswer,
    by_relevance,
    files_by_relevance,
    section,
    user,
)
from repairgym.agents.loop import VerbatimReply
from repairgym.agents.policy import Episode, Policy, PromptTooLong, Reply, as_reply, token_counts
from repairgym.agents.reference import replay_actions
from repairgym.agents.specs import PolicySource, load_policy
from repairgym.envs.patch import SYSTEM_PROMPT, shown_file, shown_issue, text_of
from repairgym.envs.tools.files import cut_middle
from repairgym.envs.toolset import MAX_CALLS
from repairgym.errors import InputError, PatchError
from repairgym.files import content_key
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Candidate, cancellable_problem
from repairgym.inference.verifiers.ranking import rank
from repairgym.inference.verifiers.specs import stages_of
from repairgym.inference.verifiers.tests import RegressionVerifier
from repairgym.languages.registry import language_named
from repairgym.languages.syntax import outline
from repairgym.patches.changes import SYMLINK, FileChange, Tree
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import apply_edits
from repairgym.runs.threads import EpisodeThread
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.task import Task
from repairgym.trajectory import Message, Question

_MOST_FILES, _FILES_BY_WORDS = 5, 3
_LOCATE_PROMPT = f"""\
Below are an issue and the source files of its repository. Which files must be edited to fix it? Give at \
most {_MOST_FILES} full paths, the likeliest first, one a line, in one ``` block."""

_PIECE_LINES = 40
_GAP = "[... lines left out ...]"
_FAILURES_SHOWN = 3
_AGAIN = "Give all your edits again, corrected. They apply to the files as they were first shown."


def locate(problem: Problem, llm: LLMClient) -> list[str]:
    """Ask the model which files to edit. If it names none that exists, take those most like the issue."""
    files = problem.files
    is_source = language_named(problem.language).is_source
    sources = {path: files[path].data for path in files if is_source(path)}
    ranked = [
        path for path in files_by_relevance(problem.problem_statement, sources) if _is_editable(files, path)
    ]

    def validate(answer: str) -> str | None:
        return None if paths_in(answer, files) else "it names no file of the repository by its full path"

    def ask(max_chars: int) -> str:
        listing, count = _listing(ranked, max_chars // 2)
        title = "The files" if count == len(ranked) else f"The {count} likeliest of {len(ranked)} files"
        parts = [
            _LOCATE_PROMPT,
            section("The issue", problem.problem_statement, max_chars // 3),
            section(title, listing, max_chars),
        ]
        return llm.ask_with_validation([user("\n\n".join(parts))], validate, seed=llm.seed_for("locate"))

    try:
        return paths_in(llm.shrink_to_context(ask), files)[:_MOST_FILES]
    except NoUsableAnswer:
        return ranked[:_FILES_BY_WORDS]


def paths_in(answer: str, files: Tree) -> list[str]:
    """Read paths from the last block that has any, or else from the prose. A unique suffix will do."""
    by_name: dict[str, list[str]] = {}
    for path in files:
        by_name.setdefault(posixpath.basename(path), []).append(path)

    def find(word: str) -> list[str]:
        word = word.strip().rstrip(".").removeprefix(f"{REPO_ROOT}/").removeprefix("./")
        ends = [
            x for x in by_name.get(posixpath.basename(word), ()) if "." in word and x.endswith(f"/{word}")
        ]
        return [word] if word in files else ends if len(ends) == 1 else []

    for text in [*reversed(answer.split("```")[1::2]), answer]:
        found = [
            path
            for line in text.splitlines()
            for word in ([line] if find(line) else re.findall(r"[\w./+@-]+", line))
            for path in find(word)
            if word is line or "." in posixpath.basename(path)  # In prose, `test` is a word.
        ]
        if editable := [path for path in dict.fromkeys(found) if _is_editable(files, path)]:
            return editable
    return []


def _is_editable(files: Tree, path: str) -> bool:
    return (blob := files[path]).mode != SYMLINK and text_of(blob) is not None


def _listing(ranked: Sequence[str], max_chars: int) -> tuple[str, int]:
    """List as many of the first paths as fit, sorted by name, and return the list and its length."""
    shown = []
    for path in ranked:
        if (max_chars := max_chars - len(path) - 1) < 0:
            break
        shown.append(path)
    return "\n".join(sorted(shown)), len(shown)


class Repairer:
    """Samples search/replace edits of the located files, and debugs them as S* does. Threads may share it."""

    def __init__(self, problem: Problem, llm: LLMClient, paths: Sequence[str]) -> None:
        self._problem, self._llm = problem, llm
        self._texts = {path: text_of(problem.files[path]) or "" for path in paths}
        self._testing = threading.Lock()  # One test run at a time, so that `workers` bounds them.

    def repair(self, number: int, debug_rounds: int) -> str:
        """Return the last revision that breaks the fewest visible tests, or "" if none applies."""
        seed = partial(self._llm.seed_for, "repair", number)
        answer = self._llm.shrink_to_context(partial(self._ask, [], seed(0)))
        best, fewest = "", None
        for revision in range(debug_rounds + 1):
            try:
                patch = self._patch_in(answer)
            except PatchError as error:
                feedback = f"Your edits do not apply: {error}"
            else:
                broken, feedback = self._try(patch) if debug_rounds else (0, "")
                if fewest is None or broken <= fewest:
                    best, fewest = patch, broken
            if not feedback or revision == debug_rounds:
                break
            # Only the latest try is shown, so that the prompt does not grow from round to round.
            follow_up = [{"role": "assistant", "content": answer}, user(f"{feedback}\n\n{_AGAIN}")]
            with suppress(PromptTooLong):
                answer = self._llm.shrink_to_context(partial(self._ask, follow_up, seed(revision + 1)))
        return best

    def _try(self, patch: str) -> tuple[int, str]:
        with self._testing:
            broken = RegressionVerifier().regressions(self._problem, patch)
        shown = [section(name, x.message, 1500) for name, x in list(broken.items())[:_FAILURES_SHOWN]]
        opening = f"Your edits break {len(broken)} of the repository's tests, which passed before."
        return len(broken), "\n\n".join([opening, *shown]) if broken else ""

    def _ask(self, follow_up: Sequence[Message], seed: int, max_chars: int) -> str:
        statement = self._problem.problem_statement
        parts = [shown_issue(cut_middle(statement, max_chars // 3)), "Not every file below needs to change."]
        taken = len(SYSTEM_PROMPT) + sum(map(len, parts)) + sum(len(x["content"]) for x in follow_up)
        texts = _fit_files(self._texts, statement, max(max_chars - taken, max_chars // 4))
        parts += itertools.starmap(shown_file, texts.items())
        system = {"role": "system", "content": SYSTEM_PROMPT}
        return self._llm.ask([system, user("\n\n".join(parts)), *follow_up], seed=seed)

    def _patch_in(self, answer: str) -> str:
        """Turn an answer's edits into a patch. The tags that `Patch-v0` requires may be missing."""
        edits = answer.rpartition("<solution>")[2].partition("</solution>")[0]
        response = f"<think>.</think><solution>\n{edits}\n</solution>"
        patch = write_diff(apply_edits(response, self._problem.files))
        self._problem.changes(patch)  # It may be more than a patch can hold.
        return patch


def _fit_files(texts: dict[str, str], statement: str, max_chars: int) -> dict[str, str]:
    """Cut files to fit `max_chars`. Short ones stay whole, and long ones share what is left."""
    shown = dict(texts)
    for done, path in enumerate(sorted(texts, key=lambda path: len(texts[path]))):
        if len(texts[path]) > (share := max_chars // (len(texts) - done)):
            shown[path] = _excerpt(path, texts[path], statement, share)
        max_chars -= len(shown[path])
    return shown


def _excerpt(path: str, text: str, statement: str, max_chars: int) -> str:
    """Keep the definitions that share most words with the issue, in the file's order."""
    lines = text.split("\n")
    starts = sorted({0, len(lines), *(x.start - 1 for x in outline(path, text.encode()))})
    pieces = [
        "\n".join(lines[at : min(at + _PIECE_LINES, end)])
        for start, end in itertools.pairwise(starts)
        for at in range(start, end, _PIECE_LINES)
    ]
    chosen, max_chars = set(), max_chars - len(_GAP)
    for index in by_relevance(statement, dict(enumerate(pieces))):
        if (cost := len(pieces[index]) + len(_GAP) + 2) <= max_chars:
            chosen.add(index)
            max_chars -= cost
    runs = itertools.groupby(range(len(pieces)), chosen.__contains__)
    return "\n".join("\n".join(pieces[index] for index in run) if is_kept else _GAP for is_kept, run in runs)


def solve(method: str, problem: Problem, llm: LLMClient, config: EpisodeConfig) -> str:
    """Locate, repair and rerank. The patch is empty if no repair applies."""
    repairer = Repairer(problem, llm, locate(problem, llm))
    repair = partial(repairer.repair, debug_rounds=config.debug_rounds if method == "s-star" else 0)
    patches = llm.map(repair, range(config.candidates))
    ranking = rank(problem, list(map(Candidate, patches)), stages_of(method, llm), llm.seed_for("rank"))
    # The choice is graded, so a verifier's failure must fail the episode and not lower its reward.
    if ranking.errors:
        raise ranking.errors[0]
    return patches[ranking.best]


class PipelinePolicy(Policy):
    """Works out a patch with a pipeline, and then makes it with the episode's tools."""

    needs_problem = True

    def __init__(self, method: str, model: Policy, config: EpisodeConfig) -> None:
        if model.is_reference or model.needs_problem:
            raise InputError(
                f"{method}: cannot run on {model.name}. Give a model, as in {method}:openai:MODEL."
            )
        if "Patch-v0" in config.env:
            raise InputError(f"{method}: finds the files itself. Remove `env`, to play repairgym/Repair-v0.")
        self.name, self.version = f"{method}:{model.name}", model.version
        self._method, self._model, self._config = method, model, config

    async def act(self, episode: Episode) -> str | Reply:
        if episode.turn:
            return str(episode.state["actions"][episode.turn])
        if not (problem := episode.problem):
            raise InputError(f"{self.name} only plays episodes. Give {self._model.name} here.")
        config = self._config
        model = _RecordingPolicy(self._model, episode, config)
        # A failed episode is played again whole, and a budget is spent in an order that repeats.
        own = config.model_copy(update={"retries": 0, "seed": episode.turn_seed})
        llm = LLMClient(model, own, sequential=episode.tokens_left is not None)
        async with EpisodeThread(on_exit=llm.close) as thread, cancellable_problem(problem) as shown:
            try:
                patch = await thread.run(solve, self._method, shown, llm, config)
            finally:
                model.stop()
        tools = {schema["function"]["name"] for schema in episode.tools}
        episode.state["actions"] = actions = _actions(problem.changes(patch), tools)
        return model.reply_with(actions[0])

    async def aclose(self) -> None:
        await self._model.aclose()


def _actions(changes: Sequence[FileChange], tools: Collection[str]) -> list[str]:
    """Write the changes as one action if possible, so that no budget ends the episode halfway through."""
    for chosen in (tools, {*tools} - {"edit", "file_editor"}):
        with suppress(ActionError, InputError):
            actions = replay_actions(changes, chosen)
            calls = [call for action in actions for call in parse_action(action)]
            if len(calls) <= MAX_CALLS and parse_action(joined := "\n".join(actions)) == calls:
                return [joined]
    return replay_actions(changes, tools)


class _RecordingPolicy(Policy):
    """Records what one episode's pipeline asks its model. Past a budget, every answer is empty."""

    def __init__(self, model: Policy, episode: Episode, config: EpisodeConfig) -> None:
        self.name, self._model, self._episode = model.name, model, episode
        self.max_context: int = getattr(model, "max_context", config.max_context)
        self.tokenizer = model.tokenizer
        self._loop = asyncio.get_running_loop()
        self._deadline = time.monotonic() + (config.episode_timeout or math.inf)
        self._lock = threading.Lock()
        self._asked: list[tuple[list[Message], int, Reply]] = []
        self._pending: list[Future[str | Reply]] = []
        self._prompt_tokens = self._sampled_tokens = 0
        self._waited = 0.0
        self._is_stopped = self._is_spent = False

    def act(self, episode: Episode) -> Reply:
        budget = self._episode.tokens_left
        left = None if budget is None else budget - self._sampled_tokens
        if self._is_stopped:
            raise CancelledError
        if (left is not None and left <= 0) or time.monotonic() > self._deadline + self._waited:
            self._is_spent = True
            return Reply("")
        waited = self._waited
        own = replace(episode, instance_id=self._episode.instance_id, sample=self._episode.sample)
        answer = self._model.act(replace(own, tokens_left=left))
        reply = as_reply(self._wait_for(answer) if inspect.isawaitable(answer) else answer, self._model)
        read, sampled = token_counts(reply)
        with self._lock:
            self._asked.append((episode.messages, episode.seed, reply))
            self._prompt_tokens += read
            self._sampled_tokens += sampled
            self._waited = max(self._waited, waited + reply.waited_seconds)  # Waits may overlap.
        return reply

    def _wait_for(self, answer: Awaitable[str | Reply]) -> str | Reply:
        """Await an answer on the rollout's own loop, whose connections all episodes share."""

        async def wait() -> str | Reply:
            return await answer

        with self._lock:
            self._pending.append(future := asyncio.run_coroutine_threadsafe(wait(), self._loop))
            if self._is_stopped:
                future.cancel()
        return future.result()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for future in self._pending:
                future.cancel()

    def reply_with(self, action: str) -> Reply:
        """Build the episode's reply. Each prompt is stored once, as it may hold whole files."""
        questions = {content_key(x): Question(messages=x, answers=[]) for x, _, _ in self._asked}
        for messages, _, reply in sorted(self._asked, key=lambda asked: asked[1]):
            thoughts = f"<think>{reply.reasoning}</think>" if reply.reasoning else ""
            questions[content_key(messages)].answers.append(thoughts + reply.text)
        return VerbatimReply(
            action,
            cut_off=self._is_spent,
            questions=list(questions.values()),
            prompt_tokens=self._prompt_tokens,
            sampled_tokens=self._sampled_tokens,
            waited_seconds=self._waited,
        )


def load_agent(source: PolicySource, tasks: Sequence[Task], config: EpisodeConfig) -> Policy:
    """Load what plays a rollout's episodes: a policy, or a pipeline around one."""
    match source.split(":", 1) if isinstance(source, str) else None:
        case [("agentless" | "s-star") as method, model] if model:
            policy: Policy = PipelinePolicy(method, load_agent(model, (), config), config)
        case _:
            policy = load_policy(source, tasks, config)
    if config.harness and (policy.is_reference or policy.needs_problem):
        raise InputError(
            f"{policy.name} plays with repairgym's own tools, so it cannot serve a `harness`. "
            "Give a model, or leave the harness out: in a stage, set `harness = false`."
        )
    return policy
