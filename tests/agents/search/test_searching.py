import asyncio
import itertools
import threading
from contextlib import suppress

import pytest
from searches import LOOK, REFUSED, WRONG, breadth_first, guess, likes_times, search_run, searched

import repairgym
from benchmarks.search import by_replaying, shape
from repairgym import ContextFull, Policy, PolicyError, Reply, SandboxError
from repairgym.agents.llm import count_tokens
from repairgym.datasets.trees import paths
from repairgym.harness.grading.grader import Grader
from repairgym.harness.prepare import prepare
from repairgym.patches.edits import write_edits
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import SandboxCrashed

from projects import FIX, call

STRATEGIES = ["best-of-n", "beam", "mcts"]


class Counting:
    """The native backend, with the sandboxes that are alive, and their number at each start."""

    def __init__(self):
        self.alive, self.counts = set(), []

    def start(self, *arguments, **options):
        sandbox = get_backend("native").start(*arguments, **options)
        close = sandbox.close
        sandbox.close = lambda: (close(), self.alive.discard(sandbox))
        self.alive.add(sandbox)
        self.counts.append(len(self.alive))
        return sandbox


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_search_finds_the_fix_within_its_budget_and_repeats(toy_task, strategy):
    asked = []
    run = search_run(toy_task, strategy, lambda episode: asked.append(guess(episode)) or guess(episode))
    episode, tree = run[0], run[0].search
    assert (episode.outcome, episode.stop_reason, episode.truncated) == ("resolved", "submit", False)
    assert 20 < len(asked) == tree.replies == sum(node.count for node in tree.nodes[1:]) <= 24
    assert tree.sampled_tokens == sum(len(reply.token_ids) for reply in asked)
    assert tree.prompt_tokens == sum(len(reply.prompt_ids) for reply in asked)
    assert shape(searched(toy_task, strategy).search) == shape(tree)
    [again] = repairgym.replay(run)
    assert again.matches
    assert (again.error, again.first_difference) == (None, None)


def test_forking_gives_the_tree_that_replaying_each_prefix_gives(toy_task):
    def policy(episode):
        later = [call("bash", command=f"echo {episode.turn_seed % 2} >> log; cat log; ls /tmp"), FIX]
        return call("run_tests") if episode.turn == 1 else later[episode.turn_seed % 3 == 0]

    settings = {"max_steps": 4, "search_width": 2, "search_budget": 10}
    forked = searched(toy_task, "mcts", policy, **settings).search
    with by_replaying():
        assert shape(searched(toy_task, "mcts", policy, **settings).search) == shape(forked)
    parents = [node.parent for node in forked.nodes]
    tested = next(at for at, node in enumerate(forked.nodes) if "2 passed" in str(node.messages))
    assert any(parents.count(parent) > 1 for parent in parents[1:] if parent >= tested)


def test_the_verifier_decides_and_the_oracle_is_told_beside_it(toy_task):
    episode = searched(toy_task, "best-of-n", verifier=likes_times)
    assert (episode.outcome, episode.search.any_resolved) == ("unresolved", True)
    assert "a * b" in episode.patch


def test_the_default_verifier_prefers_the_patch_that_breaks_no_test(toy_task):
    edits = iter([WRONG, WRONG, FIX])  # The vote alone would be wrong.
    settings = {"verifier": None, "max_steps": 1, "search_width": 1, "search_budget": 3}
    episode = searched(toy_task, "best-of-n", lambda _: next(edits), **settings)
    assert [node.score for node in episode.search.nodes] == [None, 0.5, 1]
    assert episode.resolved
    assert episode.search.verifier.startswith("regression")


@pytest.mark.parametrize("env", ["repairgym/Repair-v0", "repairgym/Patch-v0"])
def test_a_search_of_one_path_is_the_plain_episode(toy_task, env):
    def edit(episode):
        return write_edits(prepare(toy_task).reference)

    policy, steps = (guess, 3) if "Repair" in env else (edit, None)
    settings = {"env": env, "max_steps": steps, "seed": 1}
    [plain] = repairgym.rollout([toy_task], policy, backend="native", **settings)
    found = searched(toy_task, "best-of-n", policy, search_width=1, search_budget=None, **settings)
    clocks = {"timings": True, "search": True, "turns": {"__all__": {"policy_seconds", "env_seconds"}}}
    assert found.model_dump(exclude=clocks) == plain.model_dump(exclude=clocks)


def test_a_malformed_single_turn_reply_loses_and_keeps_its_penalty(toy_task):
    replies = iter(["no edits", write_edits(prepare(toy_task).reference)])
    settings = {"env": "repairgym/Patch-v0", "max_steps": None, "search_budget": 2, "search_width": 1}
    episode = searched(toy_task, "beam", lambda _: next(replies), **settings)
    assert [(x.failed, x.ending.reward) for x in episode.search.nodes[1:]] == [(True, -1), (False, 1)]
    assert episode.resolved


def test_each_branch_has_its_own_files_seed_messages_tokens_and_state(toy_task):
    def mark(episode):
        if episode.turn == 2:
            return call("bash", command="cat marks") + f" {episode.state['marks']}"
        name = f"{episode.turn}-{episode.turn_seed}"
        episode.state.setdefault("marks", []).append(name)
        episode.messages[0]["content"] += "!"
        text = call("bash", command=f"echo {name} >> marks")
        history = episode.tokens[-1].ids if episode.tokens else []
        return Reply(text, [*history, 1], [episode.turn_seed], [-1.0])

    episodes = list(paths(searched(toy_task, breadth_first, mark, search_width=2)))
    assert len(episodes) == 4
    for episode in episodes:
        marks = episode.messages[-1]["content"].split()
        assert episode.messages[-2]["content"].endswith(f" {marks}")
        assert episode.tokens[0].ids == [x for name in marks for x in (1, int(name[2:]))]
        assert "!" not in episode.messages[0]["content"]
    assert len({episode.patch for episode in episodes}) == 4


def test_siblings_are_sampled_together_and_equal_ones_run_once(toy_task):
    runs = []

    def note() -> str:
        """Counts its calls."""
        runs.append(1)
        return "Noted."

    class Together(Policy):
        barrier, ids = asyncio.Barrier(4), itertools.count()

        async def act(self, episode):
            await asyncio.wait_for(self.barrier.wait(), 60)
            function = {"name": "note", "arguments": "{}"}
            return Reply(
                "", tool_calls=[{"id": f"c{next(self.ids)}", "type": "function", "function": function}]
            )

    tree = searched(toy_task, "beam", Together, toolset=[note], search_budget=12).search
    assert ([node.count for node in tree.nodes], len(runs)) == ([1, 4, 4, 4], 3)


def test_a_model_batches_siblings_and_each_path_has_its_own_tokens(toy_task):
    import torch
    from agents.tiny_model import tiny_model, tiny_policy

    model, rows = tiny_model(), []
    policy = tiny_policy(model, max_new_tokens=12)
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    episode = searched(toy_task, breadth_first, policy, max_steps=2, search_width=3, system_prompt="Fix.")
    assert (max(rows) >= 3, len(list(paths(episode)))) == (True, 9)
    for path in paths(episode):
        [sequence] = path.tokens
        ids, mask = torch.tensor(sequence.ids), torch.tensor(sequence.loss_mask).bool()
        read = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert torch.allclose(read[mask[1:]], torch.tensor(sequence.logprobs)[mask], atol=1e-4)


def test_cancelling_a_search_closes_its_sandboxes(toy_task):
    backend = Counting()

    async def main():
        waiting = asyncio.Event()

        async def policy(episode):
            if episode.turn:
                waiting.set()
                await asyncio.Event().wait()
            return call("bash", command=f"echo {episode.seed}")

        search = asyncio.create_task(
            repairgym.arollout([toy_task], policy, search="best-of-n", backend=backend)
        )
        await asyncio.wait_for(waiting.wait(), 120)
        assert len(backend.alive) >= 4
        search.cancel()
        with pytest.raises(asyncio.CancelledError):
            await search

    asyncio.run(main())
    assert backend.alive == set()


def test_cancelling_ends_the_verifiers_tests(toy_task):
    backend, running, finished = Counting(), threading.Event(), []

    def slow(problem, candidates):
        for _ in range(2):
            with suppress(repairgym.RepairGymError), problem.sandbox() as sandbox:
                running.set()
                finished.append(sandbox.run("sleep 30", timeout=60).exit_code == 0)

    async def main():
        search = asyncio.create_task(
            repairgym.arollout([toy_task], guess, search="mcts", verifier=slow, backend=backend)
        )
        assert await asyncio.to_thread(running.wait, 120)
        search.cancel()
        with pytest.raises(asyncio.CancelledError):
            await search

    asyncio.run(main())
    assert (any(finished), backend.alive) == (False, set())


def test_a_greedy_strategy_cannot_exceed_the_budget_or_keep_many_sandboxes(toy_task):
    backend = Counting()

    def greedy(search):
        while True:
            search.budget = 10**6
            yield [search.root] * 20

    def touch(episode):
        return call("bash", command=f"touch /tmp/{episode.seed}")

    [episode] = repairgym.rollout([toy_task], touch, search=greedy, search_budget=25, backend=backend)
    assert episode.search.replies == 25 == sum(node.count for node in episode.search.nodes[1:])
    assert (episode.stop_reason, episode.truncated) == ("search_budget", True)
    # Four in use, and those that the pool is starting or closing.
    assert (len(backend.counts) >= 25, max(backend.counts) <= 14, backend.alive) == (True, True, set())


def test_a_path_that_the_budget_or_the_context_ends_replays(toy_task):
    def fix_and_stop(episode):
        if episode.turn:
            raise ContextFull
        return FIX

    for budget, reason in ((1, "search_budget"), (3, "context_full")):
        run = search_run(toy_task, "mcts", fix_and_stop, search_budget=budget)
        assert (run[0].outcome, run[0].stop_reason, len(run[0].turns)) == ("resolved", reason, 1)
    assert repairgym.replay(run)[0].matches


def test_a_branch_that_brings_its_sandbox_down_is_a_verdict_and_the_others_go_on(toy_task):
    def crash() -> None:
        """Ends the sandbox."""
        raise SandboxCrashed("It ran out of memory.")

    replies = iter([call("crash"), FIX])
    settings = {"toolset": [crash, "edit"], "max_steps": 1, "search_width": 1, "search_budget": 2}
    episode = searched(toy_task, "best-of-n", lambda _: next(replies), **settings)
    endings = [(path.stop_reason, path.outcome) for path in paths(episode)]
    assert endings == [("crash", "empty_patch"), ("max_steps", "resolved")]


def test_limits_on_an_episode_hold_for_each_path(toy_task):
    episode = searched(toy_task, "best-of-n", max_episode_tokens=len(LOOK) + 1, search_budget=8)
    assert {(x.stop_reason, len(x.turns)) for x in paths(episode)} == {("max_episode_tokens", 2)}


def test_only_steps_that_could_not_run_count_as_failed(toy_task):
    says_error = call("bash", command="echo 'Error: no'; exit 1")
    replies = iter(["prose", call("nothing"), REFUSED, call("read", path="absent"), says_error, LOOK])
    settings = {"max_steps": 1, "search_budget": 6, "search_width": 1}
    tree = searched(toy_task, "best-of-n", lambda _: next(replies), **settings).search
    assert [node.failed for node in tree.nodes[1:]] == [True] * 4 + [False] * 2


def test_a_verifier_that_fails_abstains_and_its_tokens_count(toy_task, monkeypatch):
    def broken(problem, candidates):
        count_tokens(Reply("", prompt_tokens=7, sampled_tokens=1))
        calls.append(1)
        raise RuntimeError("no key hunter2-hunter2")

    calls = []
    monkeypatch.setenv("JUDGE_API_KEY", "hunter2-hunter2")
    tree = searched(toy_task, "mcts", verifier=broken).search
    assert tree.verifier_failures == ["RuntimeError: no key [hidden]"]
    assert (tree.abstained, tree.verifier_tokens) == (tree.scored, 8 * len(calls))
    assert tree.scored
    assert {node.score for node in tree.nodes} == {None}


def test_a_failure_is_retried_and_a_leaf_that_cannot_be_graded_has_no_label(toy_task, monkeypatch):
    failures, grade = [PolicyError("busy")], Grader.grade

    def flaky(episode):
        if episode.turn == 2 and failures:
            raise failures.pop()
        return guess(episode)

    def grade_unless_wrong(grader, prepared, patch):
        if "a * b" in patch:
            raise SandboxError("gone")
        return grade(grader, prepared, patch)

    monkeypatch.setattr("repairgym.rollouts._FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(Grader, "grade", grade_unless_wrong)
    episode = searched(toy_task, "best-of-n", flaky)
    [lost] = [path for path in paths(episode) if "a * b" in path.patch]
    assert (episode.attempts, episode.resolved) == (2, True)
    assert (lost.outcome, lost.reward, lost.error) == ("error", None, "SandboxError: gone")
