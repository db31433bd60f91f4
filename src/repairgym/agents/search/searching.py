"""One search: the strategy grows a tree, a path is chosen, and only then is any graded."""

import inspect
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Self

from repairgym.agents.abandoning import abandonable
from repairgym.agents.config import EpisodeConfig, RolloutConfig, qualified_name
from repairgym.agents.loop import make_env, start_play
from repairgym.agents.play import ending_of, trajectory_of
from repairgym.agents.policy import Policy
from repairgym.agents.search.interface import Node, Opinions, Search, Steps, Strategy
from repairgym.agents.search.strategies import STRATEGIES
from repairgym.agents.search.tables import Table
from repairgym.agents.search.tree import Branch, Tree
from repairgym.agents.secrets import cause_of
from repairgym.agents.specs import import_object
from repairgym.agents.threads import EpisodeThread
from repairgym.agents.verifiers.interface import Verifier
from repairgym.agents.verifiers.specs import load_verifier
from repairgym.datasets.trees import patch_after, path_to
from repairgym.envs.base import TaskEnv
from repairgym.errors import InputError
from repairgym.harness.problem import problem_of
from repairgym.task import Task
from repairgym.trajectory import Ending, SearchTree, Trajectory, TreeNode, Turn
from repairgym.verdict import Verdict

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
                tables = [Table(game.ungraded(problem)) for _ in range(min(width, _MOST_SANDBOXES))]
                for table in tables:
                    await stack.enter_async_context(table.thread)
                tree = Tree(start, policy, config, tables, budget, on_turn)
                shown = await stack.enter_async_context(abandonable(problem))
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
