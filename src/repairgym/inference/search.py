"""Searches over snapshots of an episode.

A strategy grows a tree, a path is chosen, and only then is anything graded.
"""

import asyncio
import copy
import inspect
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from repairgym.agents.config import EpisodeConfig, RolloutConfig, cause_of, qualified_name
from repairgym.agents.loop import (
    PolicyOutput,
    TrajectoryBuilder,
    ending_of,
    make_env,
    start_play,
    token_counts,
    trajectory_of,
)
from repairgym.agents.policy import Policy, Reply
from repairgym.agents.specs import import_object
from repairgym.agents.threads import EpisodeThread
from repairgym.datasets.trees import messages_along, patch_after, path_to, tokens_along
from repairgym.envs.base import TaskEnv
from repairgym.envs.session import ActionResult, SearchState, UngradedEnv
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.problem import problem_of
from repairgym.inference.strategies import STRATEGIES, Node, Opinions, Search, Steps, Strategy
from repairgym.inference.verifiers.interface import Verifier, cancellable_problem
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.task import Task
from repairgym.trajectory import Ending, SearchTree, Trajectory, TreeNode, Turn
from repairgym.verdict import Verdict

# The few sandboxes in which a search runs all its steps.


_T = TypeVar("_T")


class StepRequest(NamedTuple):
    start: SearchState
    action: str


class StepOutcome(NamedTuple):
    answer: ActionResult
    position: SearchState
    seconds: float
    """In the tools alone."""


class EnvWorker:
    """An env on its own thread. It stays where its last move ended."""

    def __init__(self, env: UngradedEnv) -> None:
        self.thread = EpisodeThread(on_exit=env.close)
        self.position: SearchState | None = None
        self._env = env

    def play(self, move: StepRequest) -> StepOutcome:
        if move.start is not self.position:
            self._env.go_to(move.start)
        started = time.perf_counter()
        answer = self._env.act(move.action)
        seconds = time.perf_counter() - started
        answer, self.position = self._env.settle(answer)
        return StepOutcome(answer, self.position, seconds)


async def play_moves(tables: Sequence[EnvWorker], moves: Sequence[StepRequest]) -> list[StepOutcome]:
    """Which table plays which move never depends on timing, since a table keeps its running processes."""
    queues: list[list[int]] = [[] for _ in tables]
    waiting = list(range(len(moves)))
    for table, queue in zip(tables, queues, strict=True):
        queue += [index for index in waiting if moves[index].start is table.position][:1]
        waiting = [index for index in waiting if index not in queue]
    for index in waiting:
        min(queues, key=len).append(index)
    done: dict[int, StepOutcome] = {}

    async def work(table: EnvWorker, queue: list[int]) -> None:
        for index in queue:
            done[index] = await table.thread.run(table.play, moves[index])

    await together(map(work, tables, queues))
    return [done[index] for index in range(len(moves))]


async def together(jobs: Iterable[Awaitable[_T]]) -> list[_T]:
    """Their results in order. The first failure is raised as it is, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


# Growing a search's tree: sampling replies, running them, and keeping to the budget.


@dataclass(eq=False)
class Branch:
    """What it takes to go on from a node. A strategy never sees it."""

    index: int
    node: Node
    position: SearchState
    seed: int
    state: dict[str, Any]
    tokens_left: int | None
    waited: float = 0.0
    stop_reason: str | None = None
    count: int = 1
    draws: int = 0
    """Replies that have been asked for here."""


@dataclass(eq=False)
class _Draw:
    parent: Branch
    play: TrajectoryBuilder
    asked: PolicyOutput

    @property
    def key(self) -> tuple[int, str]:
        return self.parent.index, _identity(self.asked.reply)


class Tree:
    def __init__(
        self,
        start: TrajectoryBuilder,
        policy: Policy,
        config: EpisodeConfig,
        tables: Sequence[EnvWorker],
        budget: int,
        on_turn: Callable[[Turn], object] | None,
    ) -> None:
        self._start, self._policy, self._config = start, policy, config
        self._tables, self._on_turn = tables, on_turn
        self.budget_left = budget
        self.prompt_tokens = self.sampled_tokens = 0
        episode = start.episode
        self.root = Node(None, 0, copy.deepcopy(episode.messages))
        self.records = [TreeNode(messages=episode.messages)]
        self.branches = {
            self.root: Branch(0, self.root, SearchState(), episode.seed, {}, episode.tokens_left)
        }
        self._by_reply: dict[tuple[int, str], Branch] = {}

    @property
    def finished(self) -> list[Node]:
        return [node for node, branch in self.branches.items() if branch.stop_reason]

    async def grow(self, nodes: Sequence[Node]) -> list[Node]:
        """One reply at each node, for as many as the budget allows. A reply seen before is not run again."""
        parents = [self.branches[node] for node in nodes[: self.budget_left]]
        self.budget_left -= len(parents)
        seeds = [self._next_seed(parent) for parent in parents]
        # All copies first, so that the requests reach the model together.
        plays = await asyncio.to_thread(lambda: list(map(self.play_at, parents, seeds)))
        draws = await together(map(self._draw, parents, plays))
        new: dict[tuple[int, str], _Draw] = {}
        for draw in draws:
            if draw.key not in self._by_reply:
                new.setdefault(draw.key, draw)
        acting = [draw for draw in new.values() if draw.asked.reply]
        moves = [StepRequest(draw.parent.position, draw.asked.action) for draw in acting]
        moved = dict(zip(acting, await play_moves(self._tables, moves), strict=True))
        for key, draw in new.items():
            self._by_reply[key] = (
                self._add_step(draw, moved[draw]) if draw in moved else self.end(draw.parent, "context_full")
            )
        children = [self._by_reply[draw.key] for draw in draws]
        for child in children:
            child.node.count = child.count = child.count + 1
        return [child.node for child in children]

    def end(self, parent: Branch, reason: str) -> Branch:
        """A leaf at which the episode stops as it is, with no further reply."""
        node = Node(parent.node, parent.node.depth, [], parent.position.patch, finished=True, count=0)
        leaf = replace(parent, index=len(self.records), node=node, state={}, stop_reason=reason, count=0)
        return self._add(parent, leaf, TreeNode(parent=parent.index))

    def play_at(self, branch: Branch, seed: int) -> TrajectoryBuilder:
        """The episode as it stands there, sharing nothing that a policy may change."""
        path = path_to(self.records, branch.index)
        try:
            state = copy.deepcopy(branch.state)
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
            state=state,
            tokens_left=branch.tokens_left,
        )
        return TrajectoryBuilder(episode, [each.turn for each in path if each.turn], branch.waited)

    def _next_seed(self, parent: Branch) -> int:
        """The first reply at each node has the plain episode's seed, so the first path is that episode."""
        draw, parent.draws = parent.draws, parent.draws + 1
        return int(content_key(parent.seed, parent.index, draw)[:8], 16) if draw else parent.seed

    async def _draw(self, parent: Branch, play: TrajectoryBuilder) -> _Draw:
        async with EpisodeThread(on_exit=lambda: None) as thread:
            asked = await play.ask(self._policy, thread)
        if reply := asked.reply:
            read, sampled = token_counts(reply)
            self.prompt_tokens += read
            self.sampled_tokens += sampled
            if self._on_turn:
                self._on_turn(Turn(prompt_tokens=read, sampled_tokens=sampled))
        return _Draw(parent, play, asked)

    def _add_step(self, draw: _Draw, moved: StepOutcome) -> Branch:
        parent, play, reply, answer = draw.parent, draw.play, draw.asked.reply, moved.answer
        assert reply
        episode, patch = play.episode, moved.position.patch
        history = episode.tokens[-1].ids if episode.tokens else []
        prompt = list(reply.prompt_ids) if reply.token_ids else []
        kept = _shared_length(history, prompt)
        known = len(episode.messages)
        turn = play.record(draw.asked, answer.observation, answer.call_replies, moved.seconds)
        record = TreeNode(
            parent=parent.index,
            messages=episode.messages[known:],
            turn=turn,
            kept_tokens=kept,
            prompt_ids=prompt[kept:],
            token_ids=list(reply.token_ids),
            logprobs=list(reply.logprobs) if reply.token_ids else [],
            patch=None if patch == parent.position.patch else patch,
            failed=answer.failed,
        )
        reason = answer.stop_reason or play.spent_budget(self._config)
        messages = copy.deepcopy(record.messages)
        node = Node(parent.node, len(play.turns), messages, patch, bool(reason), answer.failed)
        state = {} if reason else episode.state
        branch = Branch(len(self.records), node, moved.position, episode.seed, state, episode.tokens_left)
        return self._add(parent, replace(branch, waited=play.waited, stop_reason=reason, count=0), record)

    def _add(self, parent: Branch, child: Branch, record: TreeNode) -> Branch:
        self.records.append(record)
        self.branches[child.node] = child
        parent.node.children.append(child.node)
        return child


def _identity(reply: Reply | None) -> str:
    """Servers make up an id for each call, which tells nothing."""
    if reply is None:
        return ""
    calls = [call.get("function") for call in reply.tool_calls]
    parts = [reply.text, reply.reasoning, calls, list(reply.token_ids), reply.cut_off]
    return json.dumps(parts, sort_keys=True, default=repr)


def _shared_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(second))


# One search: the strategy grows a tree, a path is chosen, and only then is any graded.


_DEFAULT_VERIFIER = "regression"
_ENVS = ("repairgym/Repair-v0", "repairgym/Patch-v0")
_MOST_SANDBOXES = 4
_FAILURES_KEPT = 10

logger = logging.getLogger(__name__)


def check_search(config: RolloutConfig, tasks: Sequence[Task]) -> None:
    """Refuses what can be refused without loading a verifier."""
    if config.search is None:
        for name in sorted({"verifier", "search_budget", "search_width"} & config.model_fields_set):
            if getattr(config, name) != RolloutConfig.model_fields[name].default:
                raise InputError(f"`{name}` is set, but `search` is not. Give --search, or remove `{name}`.")
        return
    _load_strategy(config.search)
    if config.env not in _ENVS:
        raise InputError(f"`env` is {config.env!r}, which a search cannot play. Give {' or '.join(_ENVS)}.")
    for task in tasks:
        if task.similarity_only:
            raise InputError(
                f"{task.instance_id}: this task is similarity-only, so it has no repository for a verifier "
                "to look at. Play it without --search."
            )


@dataclass(frozen=True)
class Searcher:
    """Serves many searches at once."""

    strategy: Strategy
    verifier: Verifier
    settings: RolloutConfig

    @classmethod
    def load(cls, config: EpisodeConfig) -> Self | None:
        """None where the settings ask for no search."""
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
        """As `play_episode`. The episode is the chosen path, and holds the tree."""
        version, env, width = policy.version, make_env(task, config), self.settings.search_width
        game: Any = env.unwrapped
        max_steps = getattr(game, "max_steps", 1)
        budget = self.settings.search_budget or width * max_steps
        async with EpisodeThread(on_exit=env.close) as thread:
            started = time.perf_counter()
            start = await start_play(env, task, sample, policy, config, thread)
            problem = await thread.run(problem_of, task, config.backend or "auto", config.limits)
            ready = time.perf_counter()
            async with AsyncExitStack() as stack:
                tables = [EnvWorker(game.ungraded(problem)) for _ in range(min(width, _MOST_SANDBOXES))]
                for table in tables:
                    await stack.enter_async_context(table.thread)
                tree = Tree(start, policy, config, tables, budget, on_turn)
                shown = await stack.enter_async_context(cancellable_problem(problem))
                seed, said = start.episode.seed, Opinions()
                search = Search(shown, tree.root, width, max_steps, budget, self.verifier, seed, said)
                chosen = await self._choose(search, tree, thread)
            decided = time.perf_counter()

            # The strategy has ended and the choice is final. Nothing above this line can grade.
            verdicts: dict[str, Verdict] = {}
            result = await thread.run(game.conclude, chosen.position, chosen.stop_reason, verdicts)
            timings = {"reset": ready - started, "grading": time.perf_counter() - decided}
            play = tree.play_at(chosen, chosen.seed)
            episode = trajectory_of(play, task, policy, version, game, result, timings)
            nodes = _scored_records(said, tree)
            for leaf in (branch for branch in tree.branches.values() if branch.stop_reason):
                nodes[leaf.index] = await thread.run(_graded, nodes, leaf, game, verdicts)
        stored = self._stored(said, tree, budget, chosen, nodes)
        timings = episode.timings | {"search": decided - ready - sum(play.seconds.values())}
        return episode.model_copy(update={"search": stored, "timings": timings})

    @property
    def _name(self) -> str:
        given = self.settings.search
        return given if isinstance(given, str) else qualified_name(given)

    async def _choose(self, search: Search, tree: Tree, thread: EpisodeThread) -> Branch:
        node = await self._follow_strategy(search, tree, thread)
        if node is None:
            node = await thread.run(search.best, tree.finished or list(tree.branches))
        chosen = tree.branches[node]
        return chosen if chosen.stop_reason else tree.end(chosen, "search_budget")

    async def _follow_strategy(self, search: Search, tree: Tree, thread: EpisodeThread) -> Node | None:
        """The strategy runs on `thread`, since it waits for the verifier."""
        steps = await thread.run(self.strategy, search)
        if not inspect.isgenerator(steps):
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

    def _checked(self, given: object, tree: Tree) -> list[Node]:
        if not isinstance(given, list | tuple):
            raise InputError(f"{self._name} yielded {type(given).__name__}. Yield a list of nodes.")
        for node in given:
            if not isinstance(node, Node) or node not in tree.branches or tree.branches[node].stop_reason:
                raise InputError(f"{self._name} yielded {node!r}. Yield unfinished nodes of this search.")
        return list(given)

    def _stored(
        self, said: Opinions, tree: Tree, budget: int, chosen: Branch, nodes: list[TreeNode]
    ) -> SearchTree:
        opinions = [opinion for _, opinion in said]
        failures = (reason for x in opinions if x.failed for reason in x.reasons if reason)
        return SearchTree(
            strategy=self._name,
            verifier=self.verifier.name,
            budget=budget,
            replies=budget - tree.budget_left,
            prompt_tokens=tree.prompt_tokens,
            sampled_tokens=tree.sampled_tokens,
            verifier_tokens=sum(x.prompt_tokens + x.sampled_tokens for x in opinions),
            scored=sum(len(x.scores) for x in opinions),
            abstained=sum(x.abstentions for x in opinions),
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


def _scored_records(said: Opinions, tree: Tree) -> list[TreeNode]:
    scores = {
        node: score for nodes, opinion in said for node, score in zip(nodes, opinion.scores, strict=True)
    }
    return [
        tree.records[branch.index].model_copy(update={"count": branch.count, "score": scores.get(node)})
        for node, branch in tree.branches.items()
    ]


def _graded(nodes: list[TreeNode], leaf: Branch, env: TaskEnv, verdicts: dict[str, Verdict]) -> TreeNode:
    assert leaf.stop_reason
    path = path_to(nodes, leaf.index)
    try:
        result = env.conclude(leaf.position, leaf.stop_reason, verdicts)
    except Exception as error:
        logger.debug("A leaf could not be graded", exc_info=True)
        ending = Ending(outcome="error", stop_reason=leaf.stop_reason, error=cause_of(error))
        return path[-1].model_copy(update={"ending": ending})
    # The graded diff may hold an ignored file that the search's own did not.
    patch = result[4]["patch"]
    ending = ending_of(result, [node.turn for node in path if node.turn], env)
    own_patch = None if patch == patch_after(path[:-1]) else patch
    return path[-1].model_copy(update={"ending": ending, "patch": own_patch})
