"""Defines each offline method: the token sequences that it makes of its samples, its loss, and its steps.

In a tensor's name, P is pairs, S steps or states, T one episode's steps, and N tokens. A step's log-ratio ℓ
is ln(π / π_ref), summed over its tokens.
"""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, pad

from repairgym.agents.chat import ChatEncoder, Transcriber
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import Episode
from repairgym.datasets.exports.selection import is_own
from repairgym.errors import InputError
from repairgym.inference.verifiers.interface import Candidate
from repairgym.inference.verifiers.judge import JudgePrompt, answer_ids
from repairgym.inference.verifiers.value import States
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.processes import Processes
from repairgym.rl.losses import Example, Loss, Scored, SupervisedLoss, Totals
from repairgym.rl.metrics import StepResult, summarize_updates, timed
from repairgym.rl.offline.dataset import CompressedList, OfflineDataset, OfflineSample
from repairgym.trajectory import TokenSequence, is_given

_LossResult = tuple[Tensor, dict[str, Tensor]]
Group = list[Example]
Update = Callable[[Sequence[Group], float], dict[str, Any]]
"""Takes this process's groups and the learning rate, and gives the step's metrics."""

_MAX_LOG_RATIO = 30.0
_GROUPS_AT_ONCE = 64

logger = logging.getLogger(__name__)


class Encoder:
    """Turns samples into token sequences for one model. `source` names the data in errors."""

    def __init__(self, tokenizer: Any, max_length: int, config: EpisodeConfig, source: str) -> None:
        self._tokenizer, self.max_length, self._source = tokenizer, max_length, source
        self._chat = ChatEncoder(tokenizer)
        self._transcriber = Transcriber(tokenizer, config, max_length)

    def replies(self, sample: OfflineSample) -> list[TokenSequence]:
        """Return the sequences of all the sample's conversations, with loss on each reply once."""
        sequences = list(self._conversation(sample))
        is_sampler = bool(sample.further) and self._is_own(sample)
        for each in sample.further:
            # A fork's ids hold another conversation's replies, so its own messages cannot confirm them.
            is_recorded = is_sampler and any(map(is_given, each.messages)) and self._fits(each)
            sequences += each.tokens if is_recorded else self._conversation(each)
        return sequences

    def _conversation(self, sample: OfflineSample) -> list[TokenSequence]:
        """Return the recorded ids if this tokenizer can have sampled them, or else encode the text."""
        transcriber = self._transcriber
        if sample.messages:
            return (
                sample.tokens if self._is_own(sample) else transcriber.encode(sample.messages, sample.tools)
            )
        opening = transcriber.opening
        for sequence in sample.tokens:
            ids = sequence.ids
            if ids[: len(opening)] != opening or not 0 <= min(ids) <= max(ids) < len(self._tokenizer):
                raise InputError(
                    f"{self._source} ({sample.instance_id}): these token ids come from another tokenizer "
                    f"than {self._tokenizer.name_or_path}'s. Give the run, or export it as messages."
                )
        return sample.tokens

    def with_own_steps(self, sample: OfflineSample) -> OfflineSample:
        """Give a sample the steps that `replies` has, which are more if a template takes one call a reply."""
        if self._is_own(sample):
            return sample
        return sample._replace(messages=self._transcriber.converted(sample.messages, sample.tools))

    def last_reply(self, sample: OfflineSample) -> list[TokenSequence]:
        """Encode as `replies` does, with loss on the last reply alone."""
        if sample.tokens and self._transcriber.agrees_on_step(_as_episode(sample)):
            return sample.tokens
        messages, tools = sample.messages, sample.tools
        before = messages[: max(at for at, message in enumerate(messages) if message["role"] == "assistant")]
        # Where a template takes one call a reply, the last reply has become several.
        earlier = sum(map(is_own, self._transcriber.converted(before, tools)))
        own = []
        for sequence in self._transcriber.encode(messages, tools):
            spans = list(sequence.sampled_spans())
            if trained := [at for span in spans[earlier:] for at in range(*span)]:
                own.append(_with_mask(sequence.ids, trained))
            earlier = max(0, earlier - len(spans))
        return own

    def verdict(self, sample: OfflineSample) -> list[TokenSequence]:
        """Encode the judge's prompt, followed by the first token of the right answer."""
        prompt = JudgePrompt("", Candidate(sample.patch, messages=sample.messages)).ids(
            self._chat, self.max_length
        )
        yes, no = self._answers
        return [_with_mask([*prompt, (yes if sample.target else no)[0]], [len(prompt)])]

    def states(self, sample: OfflineSample, after: Sequence[int] | None = None) -> list[TokenSequence]:
        """Encode states for a value model: those after each number of steps in `after`, or else all.

        The loss mask marks the token after each state. States that fit the context share one sequence, and
        each longer state has its own. A state within the prompt counts only if `after` names it.
        """
        states = States.of(sample.messages, self._tokenizer, self._chat, finished=sample.finished)
        steps = range(sum(map(is_given, sample.messages)), len(states.ends)) if after is None else after
        ends = [states.ends[at] for at in steps if states.ends[at] <= self.max_length]
        cut = [states.after(at, self.max_length) for at in steps[len(ends) :]]
        shared = [_with_mask([*states.ids[: ends[-1]], 0], ends)] if ends else []
        return shared + [_with_mask([*ids, 0], [len(ids)]) for ids in cut]

    def _is_own(self, sample: OfflineSample) -> bool:
        return self._fits(sample) and self._transcriber.agrees(_as_episode(sample))

    def _fits(self, sample: OfflineSample) -> bool:
        return bool(sample.tokens) and all(len(x.ids) <= self.max_length for x in sample.tokens)

    @cached_property
    def _answers(self) -> tuple[list[int], list[int]]:
        return answer_ids(self._tokenizer)


def _as_episode(sample: OfflineSample) -> Episode:
    return Episode(
        sample.instance_id, messages=sample.messages, tools=list(sample.tools), tokens=sample.tokens
    )


def _with_mask(ids: list[int], places: Iterable[int]) -> TokenSequence:
    mask = [0] * len(ids)
    for place in places:
        mask[place] = 1
    return TokenSequence(ids=ids, loss_mask=mask, logprobs=[0.0] * len(ids))


def preference_loss(better_P: Tensor, worse_P: Tensor) -> Tensor:
    """−ln σ(s⁺ − s⁻). In DPO a score is β times the log-ratio of a whole episode."""
    return -logsigmoid(better_P - worse_P)


def step_advantages(values_S: Tensor, counts_S: Tensor) -> Tensor:
    """Subtract from each sibling's value their mean, in which a step counts as often as it was sampled."""
    return values_S - (counts_S * values_S).sum() / counts_S.sum()


def direct_advantage_loss(log_ratios_S: Tensor, advantages_S: Tensor, beta: float) -> Tensor:
    """½(A / β − ℓ)²."""
    return (advantages_S / beta - log_ratios_S).square() / 2


def oreo_value_loss(values_T: Tensor, log_ratios_T: Tensor, reward: float, beta: float) -> Tensor:
    """mean_t (V(s_t) − R + β Σ_{i≥t} ℓ_i)². Only the values have a gradient."""
    return (values_T - reward + beta * _suffix_sums(log_ratios_T.detach())).square().mean()


def oreo_policy_loss(values_T: Tensor, log_ratios_T: Tensor, reward: float, beta: float) -> Tensor:
    """mean_t (V(s_t) − R + β ℓ_t + β Σ_{i>t} ℓ_i)². In each term only ℓ_t has a gradient."""
    later_T = pad(_suffix_sums(log_ratios_T.detach())[1:], (0, 1))
    return (values_T.detach() - reward + beta * (log_ratios_T + later_T)).square().mean()


def kl_on_reference_samples(log_ratios_N: Tensor) -> Tensor:
    """For each token, u ln u − u + 1 with u = π / π_ref: KL(π ‖ π_ref) on average, if π_ref sampled them."""
    log_u_N = log_ratios_N.clamp(max=_MAX_LOG_RATIO)
    return log_u_N.exp() * log_u_N - torch.expm1(log_u_N)


def by_step(example: Example, values_N: Tensor) -> Tensor:
    """Sum the values over each reply's tokens."""
    lengths = [end - start for sequence in example.sequences for start, end in sequence.sampled_spans()]
    return torch.stack([part.sum() for part in torch.split(values_N, lengths)])


def _suffix_sums(values_T: Tensor) -> Tensor:
    return values_T.flip(0).cumsum(0).flip(0)


class PreferenceLoss(Loss):
    """Ranks a better example above a worse one: by DPO if `beta` is given, or else by a value model."""

    needs_whole_groups = True

    def __init__(self, beta: float | None) -> None:
        self._beta, self.needs_reference = beta, beta is not None

    def __call__(self, scored: Scored, totals: Totals) -> _LossResult:
        scores_N = scored.logprobs_N if self._beta is None else self._beta * scored.log_ratios_N
        better_P, worse_P = torch.stack([x.sum() for _, x in scored.by_example(scores_N)]).view(-1, 2).T
        part = preference_loss(better_P, worse_P).sum() * 2 / totals.episodes
        return part, {"accuracy": better_P > worse_P}


class CriticLoss(Loss):
    """The cross-entropy with each state's success rate. An example is one sequence."""

    def __call__(self, scored: Scored, totals: Totals) -> _LossResult:
        examples, parts = zip(*scored.by_example(scored.logprobs_N), strict=True)
        logits_S = torch.cat(parts)
        rates_S = logits_S.new_tensor([rate for example in examples for rate in example.given])
        return binary_cross_entropy_with_logits(logits_S, rates_S, reduction="sum") / totals.tokens, {}


class DirectAdvantageLoss(Loss):
    """An example is one step, and its weight the advantage."""

    needs_reference = True

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def __call__(self, scored: Scored, totals: Totals) -> _LossResult:
        examples, parts = zip(*scored.by_example(scored.log_ratios_N), strict=True)
        log_ratios_S = torch.stack([part.sum() for part in parts])
        advantages_S = log_ratios_S.new_tensor([example.weight for example in examples])
        part = direct_advantage_loss(log_ratios_S, advantages_S, self._beta).sum() / totals.episodes
        return part, {"kl": kl_on_reference_samples(scored.log_ratios_N)}


class OreoPolicyLoss(Loss):
    """An example is an episode: its weight is the reward, and it is given the value before each step."""

    needs_reference = needs_whole_groups = True

    def __init__(self, beta: float, kl_coef: float) -> None:
        self._beta, self._kl_coef = beta, kl_coef

    def __call__(self, scored: Scored, totals: Totals) -> _LossResult:
        consistency = [
            oreo_policy_loss(ratios_N.new_tensor(x.given), by_step(x, ratios_N), x.weight, self._beta)
            for x, ratios_N in scored.by_example(scored.log_ratios_N)
        ]
        kl_N = kl_on_reference_samples(scored.log_ratios_N)
        total = torch.stack(consistency).sum() + self._kl_coef * (kl_N / scored.episode_tokens_N).sum()
        return total / totals.episodes, {"kl": kl_N}


class OreoValueLoss(Loss):
    """An example is an episode's states: its weight is the reward, and it is given each step's log-ratio."""

    needs_whole_groups = True

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def __call__(self, scored: Scored, totals: Totals) -> _LossResult:
        # The state after the last step learns the reward itself, so that finished episodes can be scored.
        losses = [
            oreo_value_loss(values_T, values_T.new_tensor([*x.given, 0.0]), x.weight, self._beta)
            for x, values_T in scored.by_example(scored.logprobs_N)
        ]
        return torch.stack(losses).sum() / totals.episodes, {}


class Learner(NamedTuple):
    engine: Engine
    max_length: int

    def encoder(self, dataset: OfflineDataset, config: TrainConfig) -> Encoder:
        return Encoder(self.engine.tokenizer, self.max_length, config, dataset.name)


def prepare(
    dataset: OfflineDataset, learners: Sequence[Learner], config: TrainConfig
) -> tuple[Sequence[Group], Update]:
    """Return the method's examples and its update function. The second learner is OREO's value model."""
    own, *others = (learner.encoder(dataset, config) for learner in learners)
    engine = learners[0].engine

    def by(loss: Loss) -> Update:
        return lambda groups, rate: summarize_updates([engine.update(groups, loss, learning_rate=rate)])

    def replies(group: list[OfflineSample]) -> Group:
        return [Example(own.replies(sample)) for sample in group]

    def verdict(group: list[OfflineSample]) -> Group:
        return [Example(own.verdict(group[0]))]

    def last_states(group: list[OfflineSample]) -> Group:
        return [Example(own.states(sample, [-1])) for sample in group]

    def step(group: list[OfflineSample]) -> Group:
        return [Example(own.last_reply(group[0]), group[0].target)]

    def replies_and_states(group: list[OfflineSample]) -> Group:
        sample = own.with_own_steps(group[0])
        return [Example(own.replies(sample), sample.target), Example(others[0].states(sample), sample.target)]

    methods: dict[str, tuple[Callable[[list[OfflineSample]], Group], Update]] = {
        "sft": (replies, by(SupervisedLoss())),
        "judge": (verdict, by(SupervisedLoss())),
        "dpo": (replies, by(PreferenceLoss(config.beta))),
        "ppm": (last_states, by(PreferenceLoss(None))),
        "critic": (partial(_valued_states, own), by(CriticLoss())),
        "direct-advantage": (step, by(DirectAdvantageLoss(config.beta))),
        "oreo": (replies_and_states, partial(_oreo_update, engine, learners[-1].engine, config)),
    }
    examples, update = methods[dataset.method]
    return _fitting(dataset, examples, config, own.max_length), update


def with_advantages(dataset: OfflineDataset, critic: Learner, config: TrainConfig) -> OfflineDataset:
    """Return each sibling step as a group of its own, with its advantage under the frozen critic."""
    encoder, processes = critic.encoder(dataset, config), critic.engine.processes
    sibling_groups, size = dataset.groups, _GROUPS_AT_ONCE * processes.count
    rated = CompressedList[list[OfflineSample]]()
    for start in range(0, len(sibling_groups), size):
        chunk = [sibling_groups[at] for at in range(start, min(start + size, len(sibling_groups)))]
        own = chunk[processes.rank :: processes.count]
        states = [Example([x for step in steps for x in encoder.states(step, [-1])]) for steps in own]
        shares = processes.gather(_outputs(critic.engine, states))
        for at, steps in enumerate(chunk):
            values_S = shares[at % processes.count][at // processes.count].sigmoid()
            advantages_S = step_advantages(values_S, torch.tensor([step.times for step in steps]))
            for step, advantage in zip(steps, advantages_S.tolist(), strict=True):
                rated.append([step._replace(target=advantage)])
    return replace(dataset, groups=rated)


def _valued_states(encoder: Encoder, group: list[OfflineSample]) -> Group:
    steps, rates = zip(*sorted(group[0].values.items()), strict=True)
    remaining = iter(rates)
    return [
        Example([sequence], given=[next(remaining) for _ in sequence.sampled_spans()])
        for sequence in encoder.states(group[0], steps)
    ]


def _oreo_update(
    policy: Engine, value_model: Engine, config: TrainConfig, groups: Sequence[Group], rate: float
) -> dict[str, Any]:
    """Update the policy and the value model, each against the other as it was before this step."""
    episodes, states = [group[0] for group in groups], [group[1] for group in groups]
    scores = zip(
        episodes, _outputs(policy, episodes), _outputs(policy, episodes, reference=True), strict=True
    )
    log_ratios = [by_step(episode, now_N - start_N).tolist() for episode, now_N, start_N in scores]
    values = [values_T[:-1].tolist() for values_T in _outputs(value_model, states)]

    def given(examples: Sequence[Example], numbers: Sequence[list[float]]) -> list[Group]:
        return [[example._replace(given=own)] for example, own in zip(examples, numbers, strict=True)]

    stats = policy.update(
        given(episodes, values), OreoPolicyLoss(config.beta, config.kl_coef), learning_rate=rate
    )
    value_rate = config.value_learning_rate * rate / config.learning_rate
    fitted = value_model.update(
        given(states, log_ratios), OreoValueLoss(config.beta), learning_rate=value_rate
    )
    return summarize_updates([stats]) | {"value_loss": fitted.loss}


def _outputs(engine: Engine, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
    """Compute each example's outputs at the tokens under its loss mask."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    outputs = iter(engine.logprobs(sequences, reference=reference))
    return [torch.cat([next(outputs) for _ in example.sequences]) for example in examples]


def _fitting(
    dataset: OfflineDataset,
    examples: Callable[[list[OfflineSample]], Group],
    config: TrainConfig,
    max_length: int,
) -> Sequence[Group]:
    """Encode the groups, and leave out those whose examples for a policy exceed the context."""
    fitting, too_long, unit = CompressedList[Group](), 0, config.traits.unit
    # A judge or a value model reads a shortened episode, but a policy has to be trained on what it read.
    checked = (2 if unit == "pair" else 1) if config.trains_policy else 0
    for samples in dataset.groups:
        group = examples(samples)
        if any(len(sequence.ids) > max_length for x in group[:checked] for sequence in x.sequences):
            too_long += 1
        else:
            fitting.append(group, samples[0].times if len(samples) == 1 else 1)
    if not fitting:
        raise InputError(
            f"{dataset.name}: every {unit} is longer than the context of {max_length} tokens. "
            "Raise `max_context`, or use a model with a longer context."
        )
    if too_long:
        logger.warning("Left out %d %ss that are longer than %d tokens.", too_long, unit, max_length)
    return fitting


def steps_per_epoch(groups: int, config: TrainConfig) -> int:
    return -(-groups // config.episodes_per_step)


def offline_steps(
    groups: Sequence[Group], update: Update, config: TrainConfig, steps: range, processes: Processes
) -> Iterator[StepResult]:
    """Take these steps. An epoch's shuffle depends only on the seed, so resuming restores nothing."""
    per_epoch = steps_per_epoch(len(groups), config)
    order: list[int] = []
    for step in steps:
        epoch, index = divmod(step - 1, per_epoch)
        if index == 0 or not order:
            order = random.Random(f"{config.seed}/{epoch}").sample(range(len(groups)), len(groups))
        # Taking strides keeps an epoch from ending on a small batch.
        chosen = order[index::per_epoch]
        own = [groups[at] for at in chosen[processes.rank :: processes.count]]
        rate = config.learning_rate_at(step, steps[-1])
        seconds: dict[str, float] = {}
        with timed(seconds, "update"):
            measured = {name: value for name, value in update(own, rate).items() if value is not None}
        measured |= {"learning_rate": rate, "episodes": len(chosen), "seconds": seconds}
        yield StepResult(step, measured)
