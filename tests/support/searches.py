"""Scripted policies and verifiers for searches on the toy task."""

import random

import repairgym
from repairgym import Reply

from projects import FIX, SUBMIT, call

LOOK = call("bash", command="ls calc")
WRONG = call("edit", path="calc/__init__.py", old="a - b", new="a * b")
REFUSED = call("edit", path="calc/__init__.py", old="not there", new="")


def with_tokens(episode, text):
    """As a model would: the history only grows, and the ids stand for the bytes."""
    history = episode.tokens[-1].ids if episode.tokens else []
    ids = list(text.encode())
    prompt = [*history, *episode.messages[-1]["content"].encode()[:20]]
    return Reply(text, prompt, ids, [-token / 256 for token in ids])


def guess(episode):
    """Looks, edits at random, and submits."""
    options = [[LOOK], [FIX, WRONG, WRONG, REFUSED], [SUBMIT]][min(episode.turn, 2)]
    return with_tokens(episode, random.Random(episode.turn_seed).choice(options))


def likes_plus(problem, candidates):
    return [0.9 if "+    return a + b" in x.patch else 0.1 if x.patch else 0.5 for x in candidates]


def likes_times(problem, candidates):
    return [1 - score for score in likes_plus(problem, candidates)]


def breadth_first(search):
    heads = [search.root]
    while heads:
        children = yield [node for node in heads for _ in range(search.width)]
        search.score(children)
        heads = [node for node in dict.fromkeys(children) if not node.finished]


def search_run(task, search, policy=guess, **settings):
    settings = {"verifier": likes_plus, "max_steps": 3, "search_budget": 24, "seed": 1, **settings}
    return repairgym.rollout([task], policy, search=search, **{"backend": "native", **settings})


def searched(task, search, policy=guess, **settings):
    [episode] = search_run(task, search, policy, **settings)
    assert episode.error is None, episode.error
    return episode
