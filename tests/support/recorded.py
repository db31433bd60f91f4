"""Episodes and run folders written without playing, with the awkward values that real runs hold."""

import json

from repairgym.datasets.runs import append_episode, resume_rollout
from repairgym.envs.toolset import make_toolset
from repairgym.task import Task
from repairgym.trajectory import GIVEN, TokenSequence, Trajectory, Turn

PROMPT = [{"role": "system", "content": "Fix it."}, {"role": "user", "content": "café \u2028 加法"}]
TOOLS = make_toolset("default").schemas
ARGUMENTS = [
    {"command": "ls", "timeout": 2.5},
    {"path": "a.py", "start": 1},
    {"path": "2024-01-01", "start": "1", "end": None, "more": {"nested": [1, "two", {}]}},
    {},
]


def episode(instance_id="a", sample=0, reward=1.0, replies=None, **fields):
    replies = [f"reply {sample}"] if replies is None else replies
    turns = [
        x
        for text in replies
        for x in ({"role": "assistant", "content": text}, {"role": "user", "content": "ok"})
    ]
    outcome = {None: "error", 1.0: "resolved"}.get(reward, "unresolved")
    defaults = {
        "repo": "example/calc",
        "policy": "p",
        "outcome": outcome,
        "messages": PROMPT + turns,
        "tools": TOOLS,
    }
    return Trajectory(instance_id=instance_id, sample=sample, reward=reward, **defaults | fields)


def native_episode(arguments=ARGUMENTS, ids="call", **fields):
    """One reply makes all calls but the last."""
    calls = [
        {
            "id": f"{ids}{number}",
            "type": "function",
            "function": {"name": "bash", "arguments": each if isinstance(each, str) else json.dumps(each)},
        }
        for number, each in enumerate(arguments)
    ]
    messages = list(PROMPT)
    for group in filter(None, (calls[:-1], calls[-1:])):
        messages.append({"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": group})
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "2024-01-01"} for call in group]
    return episode(messages=messages, turns=[Turn(prompt_tokens=30, sampled_tokens=7)] * 2, **fields)


def branched_episode(sample=0, reward=1.0, **fields):
    """A harness forked after the first reply, and then compacted. Each reply ends in the sample's number."""

    def said(*texts):
        return [
            {"role": ("assistant", "user")[at % 2], "content": f"{x}{sample}"} for at, x in enumerate(texts)
        ]

    main = PROMPT + said("look", "seen", "edit", "done")
    fork = [*PROMPT, main[2] | GIVEN, main[3], *said("review")]
    compacted = [PROMPT[0], {"role": "user", "content": "Summary."}, *said("finish")]
    further = [{"messages": x, "tools": TOOLS} for x in (fork, compacted)]
    return episode(sample=sample, reward=reward, messages=main, further_conversations=further, **fields)


def tokens(*ids):
    """The last two were sampled."""
    read = len(ids) - 2
    return TokenSequence(ids=ids, loss_mask=[0] * read + [1, 1], logprobs=[0.0] * read + [-0.5, -0.25])


def task(instance_id, **fields):
    defaults = {"repo": "example/calc", "base_commit": instance_id, "problem_statement": f"On {instance_id}."}
    return Task(instance_id=instance_id, **defaults | fields)


def write_run(folder, episodes, tasks=None):
    tasks = tasks or [task(name) for name in dict.fromkeys(each.instance_id for each in episodes)]
    folder.mkdir(parents=True, exist_ok=True)
    resume_rollout(folder, {"tasks": {each.instance_id: "" for each in tasks}}, tasks, may_change=())
    for each in episodes:
        append_episode(folder, each)
    return folder


def searched_episode(instance_id="a", text="", **fields):
    """After `look`, `fix` was sampled once and `guess` three times. A path may succeed by `retry`."""

    def node(parent, reply, count=1, outcome=None, **more):
        ending = outcome and {
            "outcome": outcome,
            "reward": {"resolved": 1.0, "error": None}.get(outcome, 0.0),
        }
        messages = [
            {"role": "assistant", "content": reply + text},
            {"role": "user", "content": f"did {reply}"},
        ]
        depth = depths[parent] + 1
        depths.append(depth)
        ids = {"kept_tokens": 2 * depth - 2, "prompt_ids": [depth], "token_ids": [100 + len(depths) - 1]}
        own = {"parent": parent, "messages": messages, "turn": {}, "count": count, "ending": ending}
        return own | ids | {"logprobs": [-0.5]} | more

    depths = [0]
    nodes = [
        {"messages": PROMPT},
        node(0, "look", 5),
        node(1, "fix", patch="+fixed\n", score=0.9),
        node(1, "guess", 3, patch="+guessed\n"),
        node(1, "nonsense", failed=True),
        node(2, "submit", 1, "resolved"),
        node(3, "submit", 3, "unresolved"),
        node(3, "retry", 1, "resolved", patch="+retried\n"),
        node(3, "lost", 1, "error"),
    ]
    tree = {"strategy": "mcts", "verifier": "v", "budget": 20, "replies": 16, "chosen": 5, "nodes": nodes}
    return episode(instance_id, replies=["look", "fix", "submit"], patch="+fixed\n", search=tree | fields)
