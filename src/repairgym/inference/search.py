"""Searches over snapshots of an episode.

A strategy grows a tree, a path is chosen, and only then is anything graded.
"""

import asyncio
import copy
import json
import logging
import time
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from repairgym.agents.config import EpisodeConfig, RolloutConfig, cause_of, qualified_name
from repairgym.agents.loop import (
    PolicyOutput,
    TrajectoryBuilder,
    ending_of,
    make_env,
    start_episode,
    trajectory_of,
    unwrap,
)
from repairgym.agents.policy import Policy, token_counts
from repairgym.agents.specs import import_object
from repairgym.datasets.trees import messages_along, patch_after, path_to, tokens_along
from repairgym.envs.base import TaskEnv
from repairgym.envs.session import UngradedEnv, WorkspaceState
from repairgym.envs.toolset import ActionResult
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.problem import problem_of
from repairgym.inference.strategies import STRATEGIES, Node, ScoreLog, Search, Steps, Strategy
from repairgym.inference.verifiers.interface import Verifier, cancellable_problem
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.runs.threads import EpisodeThread
from repairgym.task import Task
from repairgym.trajectory import Ending, SearchTree, Trajectory, TreeNode, Turn
from repairgym.verdict import Verdict

_T = TypeVar("_T")

_DEFAULT_VERIFIER = "regression"
_ENVS = ("repairgym/Repair-v0", "repairgym/Patch-v0")
_MAX_SANDBOXES = 4
_FAILURES_KEPT = 10

logger = logging.getLogger(__name__)


class _StepRequest(NamedTuple):
    start: WorkspaceState
    action: str


class _StepOutcome(NamedTuple):
    result: ActionResult
    state: WorkspaceState
    seconds: float
    """The time in the tools, without that of restoring and capturing states."""


class _EnvWorker:
    """An env on its own thread. It stays in the state that its last step reached."""

    def __init__(self, env: UngradedEnv) -> None:
        self.thread = EpisodeThread(on_exit=env.close)
        self.state: WorkspaceState | None = None
        self._env = env

    def step(self, request: _StepRequest) -> _StepOutcome:
        if request.start is not self.state:
            self._env.restore(request.start)
        started = time.perf_counter()
        result = self._env.act(request.action)
        seconds = time.perf_counter() - started
        result, self.state = self._env.capture_state(result)
        return _StepOutcome(result, self.state, seconds)


async def _run_steps(workers: Sequence[_EnvWorker], requests: Sequence[_StepRequest]) -> list[_StepOutcome]:
    """Run the steps on the workers, preferring for each a worker that is already in its state.

    The assignment never depends on timing, since a worker's sandbox keeps its running processes.
    """
    queues: list[list[int]] = [[] for _ in workers]
    waiting = list(range(len(requests)))
    for worker, queue in zip(workers, queues, strict=True):
        queue += [index for index in waiting if requests[index].start is worker.state][:1]
        waiting = [index for index in waiting if index not in queue]
    for index in waiting:
        min(queues, key=len).append(index)
    done: dict[int, _StepOutcome] = {}

    async def work(worker: _EnvWorker, queue: list[int]) -> None:
        for index in queue:
            done[index] = await worker.thread.run(worker.step, requests[index])

    await _gather_or_cancel(map(work, workers, queues))
    return [done[index] for index in range(len(requests))]


async def _gather_or_cancel(jobs: Iterable[Awaitable[_T]]) -> list[_T]:
    """Await the jobs in order. On the first failure, cancel the others and raise it as it is."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass(eq=False)
class _Branch:
    """What the search needs to continue from a node. A strategy never sees it."""

    index: int
    node: Node
    state: WorkspaceState
    seed: int
    policy_state: dict[str, Any]
    """The branch's own `Episode.state`."""
    tokens_left: int | None
    waited: float = 0.0
    stop_reason: str | None = None
    count: int = 1
    draws: int = 0
    """How many replies have been asked for here."""


@dataclass(eq=False)
class _Draw:
    parent: _Branch
    builder: TrajectoryBuilder
    output: PolicyOutput | None
    """None if the context was full."""

    @property
    def key(self) -> tuple[int, str]:
        return self.parent.index, _identity(self.output)


class _Tree:
    """Grows a search's tree within its budget, by sampling replies and running them."""

    def __init__(
        self,
        start: TrajectoryBuilder,
        policy: Policy,
        config: EpisodeConfig,
        workers: Sequence[_EnvWorker],
        budget: int,
        on_turn: Callable[[Turn], object] | None,
    ) -> None:
        self._start, self._policy, self._config = start, policy, config
        self._workers, self._on_turn = workers, on_turn
        self.budget_left = budget
        self.prompt_tokens = self.sampled_tokens = 0
        episode = start.episode
        self.root = Node(None, 0, copy.deepcopy(episode.messages))
        self.records = [TreeNode(messages=episode.messages)]
        self.branches = {
            self.root: _Branch(0, self.root, WorkspaceState(), episode.seed, {}, episode.tokens_left)
        }
        self._by_reply: dict[tuple[int, str], _Branch] = {}

    @property
    def finished(self) -> list[Node]:
        return [node for node, branch in self.branches.items() if branch.stop_reason]

    async def grow(self, nodes: Sequence[Node]) -> list[Node]:
        """Sample and run a reply at each node, as far as the budget allows. A repeat is not run again."""
        parents = [self.branches[node] for node in nodes[: self.budget_left]]
        self.budget_left -= len(parents)
        seeds = [self._next_seed(parent) for parent in parents]
        # All episodes are copied first, so that the requests reach the model together.
        builders = await asyncio.to_thread(lambda: list(map(self.builder_at, parents, seeds)))
        draws = await _gather_or_cancel(map(self._draw, parents, builders))
        new: dict[tuple[int, str], _Draw] = {}
        for draw in draws:
            if draw.key not in self._by_reply:
                new.setdefault(draw.key, draw)
        requests = {x: _StepRequest(x.parent.state, x.output.action) for x in new.values() if x.output}
        outcomes = dict(zip(requests, await _run_steps(self._workers, list(requests.values())), strict=True))
        for key, draw in new.items():
            self._by_reply[key] = (
                self._add_step(draw, outcomes[draw]) if draw.output else self.end(draw.parent, "context_full")
            )
        children = [self._by_reply[draw.key] for draw in draws]
        for child in children:
            child.node.count = child.count = child.count + 1
        return [child.node for child in children]

    def end(self, parent: _Branch, reason: str) -> _Branch:
        """Add a leaf at which the episode stops as it is, with no further reply."""
        node = Node(parent.node, parent.node.depth, [], parent.state.patch, finished=True, count=0)
        leaf = replace(
            parent, index=len(self.records), node=node, policy_state={}, stop_reason=reason, count=0
        )
        return self._add(parent, leaf, TreeNode(parent=parent.index))

    def builder_at(self, branch: _Branch, seed: int) -> TrajectoryBuilder:
        """Rebuild the episode at a branch, as a copy that shares nothing a policy may change."""
        path = path_to(self.records, branch.index)
        try:
            policy_state = copy.deepcopy(branch.policy_state)
        except (TypeError, copy.Error) as error:
            raise InputError(
                f"{self._policy.name}: a search gives each branch a copy of `episode.state`, which failed "
                f"({error}). Keep only values there that `copy.deepcopy` takes."
            ) from error
        episode = replace(
            self._start.episode,
            seed=seed,
            messages=copy.deepcopy(messages_along(path)),
            tools=list(self._start.episode.tools),
            tokens=tokens_along(path),
            state=policy_state,
            tokens_left=branch.tokens_left,
        )
        return TrajectoryBuilder(
            episode, self._config, [each.turn for each in path if each.turn], branch.waited
        )

    def _next_seed(self, parent: _Branch) -> int:
        """Choose a reply's seed. A node's first reply keeps the episode's, as in a plain episode."""
        draw, parent.draws = parent.draws, parent.draws + 1
        return int(content_key(parent.seed, parent.index, draw)[:8], 16) if draw else parent.seed

    async def _draw(self, parent: _Branch, builder: TrajectoryBuilder) -> _Draw:
        async with EpisodeThread(on_exit=lambda: None) as thread:
            output = await builder.ask(self._policy, thread)
        if output:
            read, sampled = token_counts(output.reply)
            self.prompt_tokens += read
            self.sampled_tokens += sampled
            if self._on_turn:
                self._on_turn(Turn(prompt_tokens=read, sampled_tokens=sampled))
        return _Draw(parent, builder, output)

    def _add_step(self, draw: _Draw, outcome: _StepOutcome) -> _Branch:
        assert draw.output
        parent, builder, reply, result = draw.parent, draw.builder, draw.output.reply, outcome.result
        episode, patch = builder.episode, outcome.state.patch
        history = episode.tokens[-1].ids if episode.tokens else []
        prompt = list(reply.prompt_ids) if reply.token_ids else []
        kept = _shared_length(history, prompt)
        known = len(episode.messages)
        turn = builder.record(draw.output, result, outcome.seconds)
        record = TreeNode(
            parent=parent.index,
            messages=episode.messages[known:],
            turn=turn,
            kept_tokens=kept,
            prompt_ids=prompt[kept:],
            token_ids=list(reply.token_ids),
            logprobs=list(reply.logprobs) if reply.token_ids else [],
            patch=None if patch == parent.state.patch else patch,
            failed=result.failed,
        )
        reason = result.stop_reason or builder.spent_budget()
        messages = copy.deepcopy(record.messages)
        node = Node(parent.node, len(builder.turns), messages, patch, bool(reason), result.failed)
        policy_state = {} if reason else episode.state
        branch = _Branch(
            len(self.records), node, outcome.state, episode.seed, policy_state, episode.tokens_left
        )
        return self._add(parent, replace(branch, waited=builder.waited, stop_reason=reason, count=0), record)

    def _add(self, parent: _Branch, child: _Branch, record: TreeNode) -> _Branch:
        self.records.append(record)
        self.branches[child.node] = child
        parent.node.children.append(child.node)
        return child


def _identity(output: PolicyOutput | None) -> str:
    """Build a key under which replies are equal. It leaves out call ids, which servers make up."""
    if output is None:
        return ""
    reply = output.reply
    calls = [call.get("function") for call in reply.tool_calls]
    parts = [reply.text, reply.reasoning, calls, list(reply.token_ids), reply.cut_off]
    return json.dumps(parts, sort_keys=True, default=repr)


def _shared_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(second))


def check_search(config: RolloutConfig, tasks: Sequence[Task]) -> None:
    """Check the search settings, as far as that needs no verifier to be loaded."""
    if config.search is None:
        for name in sorted({"verifier", "search_budget", "search_width"} & config.model_fields_set):
            if getattr(config, name) != RolloutConfig.model_fields[name].default:
                raise InputError(f"`{name}` is set, but `search` is not. Give --search, or remove `{name}`.")
        return
    _load_strategy(config.search)
    if config.env not in _ENVS:
        raise InputError(f"`env` is {config.env!r}, which a search cannot play. Give {' or '.join(_ENVS)}.")
    for task in tasks:
        if task.harbor:
            raise InputError(
                f"{task.instance_id}: this is a Harbor task, so it has no patches for a verifier to look at. "
                "Play it without --search."
            )
        if task.similarity_only:
            raise InputError(
                f"{task.instance_id}: this task is similarity-only, so it has no repository for a verifier "
                "to look at. Play it without --search."
            )


@dataclass(frozen=True)
class Searcher:
    """Plays episodes by search. One searcher serves many of them at once."""

    strategy: Strategy
    verifier: Verifier
    settings: RolloutConfig

    @classmethod
    def load(cls, config: EpisodeConfig) -> Self | None:
        """Load the strategy and the verifier, or return None if the settings ask for no search."""
        if not isinstance(config, RolloutConfig) or config.search is None:
            return None
        verifier = _DEFAULT_VERIFIER if config.verifier is None else config.verifier
        return cls(_load_strategy(config.search), load_verifier(verifier, config), config)

    def close(self) -> None:
        if self.verifier is not self.settings.verifier:  # The caller's own may be in use elsewhere.
            self.verifier.close()

    async def play(
        self,
        task: Task,
        sample: int,
        policy: Policy,
        config: EpisodeConfig,
        on_turn: Callable[[Turn], object] | None = None,
    ) -> Trajectory:
        """Search one task, and return the chosen path as an episode that also holds the tree."""
        version, wrapped, width = policy.version, make_env(task, config), self.settings.search_width
        env = unwrap(wrapped)
        budget = self.settings.search_budget or width * env.max_steps
        async with EpisodeThread(on_exit=wrapped.close) as thread:
            started = time.perf_counter()
            start = await start_episode(wrapped, task, sample, policy, config, thread)
            problem = await thread.run(problem_of, task, config.backend or "auto", config.limits)
            ready = time.perf_counter()
            async with AsyncExitStack() as stack:
                workers = [_EnvWorker(env.ungraded(problem)) for _ in range(min(width, _MAX_SANDBOXES))]
                for worker in workers:
                    await stack.enter_async_context(worker.thread)
                tree = _Tree(start, policy, config, workers, budget, on_turn)
                shown = await stack.enter_async_context(cancellable_problem(problem))
                seed, score_log = start.episode.seed, ScoreLog()
                search = Search(
                    shown, tree.root, width, env.max_steps, budget, self.verifier, seed, score_log
                )
                chosen = await self._choose(search, tree, thread)
            decided = time.perf_counter()

            # The strategy has ended and the choice is final. Nothing above this line can grade.
            verdicts: dict[str, Verdict] = {}
            assert chosen.stop_reason
            last_step = await thread.run(env.grade_state, chosen.state, chosen.stop_reason, verdicts)
            timings = {"reset": ready - started, "grading": time.perf_counter() - decided}
            builder = tree.builder_at(chosen, chosen.seed)
            episode = trajectory_of(builder, task, policy, version, env, last_step, timings)
            nodes = _scored_records(score_log, tree)
            for leaf in (branch for branch in tree.branches.values() if branch.stop_reason):
                nodes[leaf.index] = await thread.run(_graded, nodes, leaf, env, verdicts)
        stored = self._stored(score_log, tree, budget, chosen, nodes)
        timings = episode.timings | {"search": decided - ready - sum(builder.seconds.values())}
        return episode.model_copy(update={"search": stored, "timings": timings})

    @property
    def _name(self) -> str:
        given = self.settings.search
        return given if isinstance(given, str) else qualified_name(given)

    async def _choose(self, search: Search, tree: _Tree, thread: EpisodeThread) -> _Branch:
        node = await self._follow_strategy(search, tree, thread)
        if node is None:
            node = await thread.run(search.best, tree.finished or list(tree.branches))
        chosen = tree.branches[node]
        return chosen if chosen.stop_reason else tree.end(chosen, "search_budget")

    async def _follow_strategy(self, search: Search, tree: _Tree, thread: EpisodeThread) -> Node | None:
        """Run the strategy and return its choice. It runs on `thread`, as verifiers block."""
        steps = await thread.run(self.strategy, search)
        if not isinstance(steps, Generator):
            raise InputError(f"{self._name} returned {type(steps).__name__}. A strategy is a generator.")
        children = None
        while True:
            has_ended, given = await thread.run(_advance, steps, children)
            if has_ended:
                if given is None or (isinstance(given, Node) and given in tree.branches):
                    return given
                raise InputError(f"{self._name} returned {given!r}. Return a node of this search, or None.")
            if not (children := await tree.grow(self._checked(given, tree))):
                await thread.run(steps.close)
                return None
            search.budget = tree.budget_left
            search.finished = tree.finished

    def _checked(self, given: object, tree: _Tree) -> list[Node]:
        if not isinstance(given, list | tuple):
            raise InputError(f"{self._name} yielded {type(given).__name__}. Yield a list of nodes.")
        for node in given:
            if not isinstance(node, Node) or node not in tree.branches or tree.branches[node].stop_reason:
                raise InputError(f"{self._name} yielded {node!r}. Yield unfinished nodes of this search.")
        return list(given)

    def _stored(
        self, score_log: ScoreLog, tree: _Tree, budget: int, chosen: _Branch, nodes: list[TreeNode]
    ) -> SearchTree:
        results = [result for _, result in score_log]
        failures = (reason for x in results if x.failed for reason in x.reasons if reason)
        return SearchTree(
            strategy=self._name,
            verifier=self.verifier.name,
            budget=budget,
            replies=budget - tree.budget_left,
            prompt_tokens=tree.prompt_tokens,
            sampled_tokens=tree.sampled_tokens,
            verifier_tokens=sum(x.prompt_tokens + x.sampled_tokens for x in results),
            scored=sum(len(x.scores) for x in results),
            abstained=sum(x.abstentions for x in results),
            verifier_failures=list(dict.fromkeys(failures))[:_FAILURES_KEPT],
            chosen=chosen.index,
            nodes=nodes,
        )


def _load_strategy(source: object) -> Strategy:
    found = source
    if isinstance(source, str):
        is_own = source.startswith("python:")
        found = import_object(source.removeprefix("python:")) if is_own else STRATEGIES.get(source)
    if not callable(found) or isinstance(found, type):
        raise InputError(
            f"There is no search {source!r}. Give {', '.join(STRATEGIES)}, or python:module:object for a "
            "generator function."
        )
    return found


def _advance(steps: Steps, children: Any) -> tuple[bool, Any]:
    try:
        return False, steps.send(children)
    except StopIteration as stop:
        return True, stop.value


def _scored_records(score_log: ScoreLog, tree: _Tree) -> list[TreeNode]:
    scores = {
        node: score for nodes, result in score_log for node, score in zip(nodes, result.scores, strict=True)
    }
    return [
        tree.records[branch.index].model_copy(update={"count": branch.count, "score": scores.get(node)})
        for node, branch in tree.branches.items()
    ]


def _graded(nodes: list[TreeNode], leaf: _Branch, env: TaskEnv, verdicts: dict[str, Verdict]) -> TreeNode:
    assert leaf.stop_reason
    path = path_to(nodes, leaf.index)
    try:
        last_step = env.grade_state(leaf.state, leaf.stop_reason, verdicts)
    except Exception as error:
        logger.debug("A leaf could not be graded", exc_info=True)
        ending = Ending(outcome="error", stop_reason=leaf.stop_reason, error=cause_of(error))
        return path[-1].model_copy(update={"ending": ending})
    # The graded diff may hold an ignored file that the search's own did not.
    patch = last_step[-1]["patch"]
    ending = ending_of(last_step, [node.turn for node in path if node.turn], env)
    own_patch = None if patch == patch_after(path[:-1]) else patch
    return path[-1].model_copy(update={"ending": ending, "patch": own_patch})
