"""Reads a stored search tree as whole episodes, values of steps, and preferences between steps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from repairgym.trajectory import Message, TokenSequence, Trajectory, TreeNode

_ROUNDING = 1e-9


class Step(BaseModel):
    """A reply in its context, with how often the episodes that went through it were resolved."""

    model_config = ConfigDict(frozen=True)

    instance_id: str
    sample: int
    parent: int
    """Siblings have the same `instance_id`, `sample` and `parent`."""
    node: int
    prompt: list[Message] = Field(min_length=1)
    """The conversation before the reply."""
    completion: list[Message] = Field(min_length=1)
    """The reply."""
    observations: list[Message]
    prompt_ids: list[int]
    """Every token that the model read. For text policies this and the next two fields are empty."""
    completion_ids: list[int]
    logprobs: list[float]
    patch: str
    """The whole diff after the step."""
    finished: bool
    count: int = Field(ge=1)
    """How often the reply was sampled here: its weight among its siblings."""
    value: float = Field(ge=0, le=1)
    """The Monte-Carlo success rate after the step."""
    rollouts: int = Field(ge=1)
    """How many graded episodes `value` rests on."""
    tools: list[dict[str, Any]] = []
    log_only: bool = False
    """Some path of this search is resolved only by console output, which a patch could have printed."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.completion_ids) != len(self.logprobs):
            raise ValueError("`completion_ids` and `logprobs` must have one length")
        if [message.get("role") for message in self.completion] != ["assistant"]:
            raise ValueError("the reply must be one message, with the role `assistant`")
        if not all(isinstance(x.get("content"), str) or x.get("tool_calls") for x in self.messages):
            raise ValueError("each message's `content` must be text")
        return self

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, as a verifier is shown it."""
        return self.prompt + self.completion + self.observations


@dataclass
class SearchTotals:
    """What a run's searches found and cost."""

    searches: int = 0
    resolved: int = 0
    any_resolved: int = 0
    replies: int = 0
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    verifier_tokens: int = 0
    scored: int = 0
    abstained: int = 0
    verifier_failed: int = 0
    first_failure: str = ""
    ungraded_paths: int = 0

    def add(self, episode: Trajectory) -> None:
        if not (tree := episode.search):
            return
        self.searches += 1
        self.resolved += episode.resolved
        self.any_resolved += tree.any_resolved
        self.replies += tree.replies
        self.prompt_tokens += tree.prompt_tokens
        self.sampled_tokens += tree.sampled_tokens
        self.verifier_tokens += tree.verifier_tokens
        self.scored += tree.scored
        self.abstained += tree.abstained
        self.verifier_failed += bool(tree.verifier_failures)
        self.first_failure = self.first_failure or "".join(tree.verifier_failures[:1])
        self.ungraded_paths += sum(node.ending.reward is None for node in tree.nodes if node.ending)

    def warnings(self) -> Iterator[str]:
        if self.abstained:
            yield f"The verifier abstained on {self.abstained} of {self.scored} candidates."
        if self.verifier_failed:
            yield f"It failed in {self.verifier_failed} of {self.searches} searches: {self.first_failure}"
        if self.ungraded_paths:
            yield f"{self.ungraded_paths} paths that were not chosen could not be graded, and have no label."


def path_to(nodes: Sequence[TreeNode], index: int) -> list[TreeNode]:
    """Return the nodes from the root to the node at `index`."""
    path = [nodes[index]]
    while (parent := path[-1].parent) is not None:
        path.append(nodes[parent])
    return path[::-1]


def messages_along(path: Sequence[TreeNode]) -> list[Message]:
    return [message for node in path for message in node.messages]


def patch_after(path: Sequence[TreeNode]) -> str:
    return next((node.patch for node in reversed(path) if node.patch is not None), "")


def tokens_along(path: Sequence[TreeNode]) -> list[TokenSequence]:
    """Join a path's tokens into sequences, as in `Trajectory.tokens`."""
    parts: list[tuple[list[int], list[int], list[float]]] = []
    for node in path:
        if not node.token_ids:
            continue
        if not parts or node.kept_tokens < len(parts[-1][0]):
            parts.append((parts[-1][0][: node.kept_tokens] if parts else [], [], []))
        ids, loss_mask, logprobs = parts[-1]
        ids += node.prompt_ids
        unsampled = len(ids) - len(loss_mask)
        ids += node.token_ids
        loss_mask += [0] * unsampled + [1] * len(node.token_ids)
        logprobs += [0.0] * unsampled + node.logprobs
    return [TokenSequence(ids=ids, loss_mask=mask, logprobs=logprobs) for ids, mask, logprobs in parts]


def paths(episode: Trajectory) -> Iterator[Trajectory]:
    """Yield each finished path of the episode's search as an episode. With no search, yield the episode."""
    if not (tree := episode.search):
        yield episode
        return
    for index, node in enumerate(tree.nodes):
        if index == tree.chosen:
            yield episode.model_copy(update={"search": None})
        elif node.ending:
            path = path_to(tree.nodes, index)
            own = {
                "patch": patch_after(path),
                "messages": messages_along(path),
                "turns": [each.turn for each in path if each.turn],
                "tokens": tokens_along(path),
            }
            unknown: dict[str, object] = {"search": None, "tests": [], "test_counts": {}, "timings": {}}
            yield episode.model_copy(update=dict(node.ending) | own | unknown)


def step_values(nodes: Sequence[TreeNode]) -> dict[int, tuple[float, int]]:
    """Compute each node's success rate, and how many graded episodes it rests on. Omit nodes with none.

    A node's rate is the mean of its children's, each weighted by how often it was sampled. Pooling the leaves
    instead would favour the branches on which the search spent most.
    """
    values: dict[int, tuple[float, int]] = {}
    below: dict[int | None, list[tuple[int, float, int]]] = defaultdict(list)
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if node.ending and node.ending.reward is not None and node.count:
            values[index] = float(node.ending.outcome == "resolved"), node.count
        elif children := below[index]:
            rate = sum(count * value for count, value, _ in children) / sum(x[0] for x in children)
            values[index] = rate, sum(rollouts for _, _, rollouts in children)
        if index in values and node.count:
            below[node.parent].append((node.count, *values[index]))
    return values


def sibling_steps(episode: Trajectory) -> Iterator[list[Step]]:
    """Yield the steps that have a value, grouped by the point where they were sampled, even if alone."""
    nodes = episode.search.nodes if episode.search else []
    values = step_values(nodes)
    log_only = any(x.ending and x.ending.log_only and x.ending.outcome == "resolved" for x in nodes)
    children_of: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.parent is not None and node.turn and node.count and index in values:
            children_of[node.parent].append(index)
    for parent, children in children_of.items():
        path = path_to(nodes, parent)
        before, sequences = messages_along(path), tokens_along(path)
        history = sequences[-1].ids if sequences else []
        steps = []
        for index in children:
            node = nodes[index]
            reply, _, observations = node.exchange
            step = Step(
                instance_id=episode.instance_id,
                sample=episode.sample,
                parent=parent,
                node=index,
                prompt=before + node.messages[: -1 - len(observations)],
                completion=[reply],
                observations=observations,
                prompt_ids=history[: node.kept_tokens] + node.prompt_ids,
                completion_ids=node.token_ids,
                logprobs=node.logprobs,
                patch=patch_after([*path, node]),
                finished=node.ending is not None,
                count=node.count,
                value=values[index][0],
                rollouts=values[index][1],
                log_only=log_only,
                tools=episode.tools,
            )
            steps.append(step)
        yield steps


def step_pairs(siblings: Sequence[Step], min_margin: float = 0.5) -> Iterator[tuple[Step, Step]]:
    """Yield each better and worse sibling whose values differ by `min_margin` or more."""
    for better in siblings:
        for worse in siblings:
            if (
                is_ahead(better.value, worse.value, min_margin)
                and (better.prompt, better.prompt_ids) == (worse.prompt, worse.prompt_ids)
                # Two ways to tokenise one text are no preference.
                and better.completion != worse.completion
            ):
                yield better, worse


def is_ahead(better: float, worse: float, min_margin: float) -> bool:
    return better - worse >= max(min_margin - _ROUNDING, _ROUNDING)
