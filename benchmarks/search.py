"""MCTS that forks, against the same MCTS reaching each node by replaying its prefix from reset.

The baseline has the same sandbox pool and warm test runner, also goes on in a sandbox that is already at
the node, and takes no snapshot: it reads only the repository's changes, which the patch needs.
"""

import random
import time
from unittest import mock

import repairgym
from benchmarks import workload
from benchmarks.timing import cpu_seconds
from repairgym.actions import format_call
from repairgym.envs.repair import RepairEnv
from repairgym.envs.session import ToolSession, UngradedRepair, WorkspaceState
from repairgym.files import content_key
from repairgym.sandbox.protocol import REPO_ROOT, SavedEntry

DEPTH, WIDTH, BUDGET = 10, 4, 64
FILES = ("tokens", "sql", "lexer", "utils", "formatter", "engine/grouping")


class ReplayingSession(ToolSession):
    def open(self, problem, state):
        super().open(problem, WorkspaceState())
        self._actions = []
        for action in state.memory.get("actions", ()):
            self.act(action)

    def act(self, action):
        self._actions.append(action)
        return super().act(action)

    def snapshot(self):
        entries = tuple(SavedEntry(*entry) for entry in self.workspace.sandbox.changes(REPO_ROOT))
        return WorkspaceState(entries=entries, memory={"actions": list(self._actions)})


def by_replaying():
    """Make searches reach each node by replaying its actions, in place of restoring its files."""

    def ungraded(env, problem):
        return UngradedRepair(
            problem, ReplayingSession(env._session.toolset, env.max_steps, env.command_timeout)
        )

    return mock.patch.object(RepairEnv, "ungraded", ungraded)


def policy(episode):
    """One test file at step 2, then reads, searches and edits drawn by the seed, and `submit` at step 10."""
    draw = random.Random(episode.turn_seed)
    path = f"sqlparse/{draw.choice(FILES)}.py"
    fixed = {
        0: ("bash", {"command": "ls"}),
        1: ("run_tests", {"target": workload.TEST_FILE}),
        DEPTH - 1: ("submit", {}),
    }
    options = [
        ("read", {"path": path}),
        ("search", {"pattern": draw.choice(("deepcopy", "__getattr__", "TokenType")), "path": path}),
        ("bash", {"command": f"echo 'STEP_{episode.turn} = {draw.randrange(9)}' >> {path}"}),
    ]
    return format_call(*fixed.get(episode.turn) or draw.choice(options))


def verifier(problem, candidates):
    """Give arbitrary scores at no cost, so that only the search is measured."""
    return [int(content_key(x.messages)[:4], 16) / 16**4 for x in candidates]


def shape(tree, *, verdicts=True):
    """Dump the parts of a tree that must be the same in every run."""
    left_out = {"turn": {"policy_seconds", "env_seconds"}} | ({} if verdicts else {"ending": True})
    return tree.model_dump(exclude={"nodes": {"__all__": left_out}})


def measure(task):
    settings = {"search_width": WIDTH, "search_budget": BUDGET, "max_steps": DEPTH, "backend": "native"}
    cpu, started = cpu_seconds(), time.perf_counter()
    [episode] = repairgym.rollout(task, policy, search="mcts", verifier=verifier, **settings)
    figures = {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds() - cpu}
    assert episode.search, episode.error
    return episode.search, figures


def search_by_forking(task):
    """Each whole `rollout` is timed. A first run stores the leaves' test results, which both sides reuse."""
    measure(task)
    tree, forking = measure(task)
    with by_replaying():
        replayed, replaying = measure(task)
    assert shape(replayed) == shape(tree)
    speedup = {key: replaying[key] / forking[key] for key in forking}
    return {"nodes": len(tree.nodes), "forking": forking, "replaying": replaying, "speedup": speedup}


MEASURES = (search_by_forking,)
