"""Holds a model in training. Under several processes, each calls every method, with its own data."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from repairgym.agents.models import MERGED, copy_processor, merged, without_progress_bars
from repairgym.errors import InputError, SetupError
from repairgym.inference.verifiers.value import Output, ValueHead
from repairgym.rl.engine import parameters, processes
from repairgym.rl.engine.batching import FILLER, TokenRow, rows_of, trained_tokens
from repairgym.rl.engine.loading import has_adapter, read_model, value_head_for, with_adapter
from repairgym.rl.engine.parameters import Parameters
from repairgym.rl.engine.processes import Processes
from repairgym.rl.engine.scoring import TOLERANCE, Scorer, by_sequence, check_agreement, sequence_rows
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, Loss, Scored, Totals
from repairgym.trajectory import TokenSequence

OldPolicy = dict[tuple[int, int, int], Tensor]
"""Each sequence's log-probabilities before the first update on some groups, by its place among them."""


class UpdateStats(NamedTuple):
    """The results of one update, over all processes. Means are over trained tokens, before the step."""

    updated: bool = False
    loss: float = 0.0
    grad_norm: float = 0.0
    entropy: float | None = None
    kl: float | None = None
    clip_share: float | None = None
    capped_share: float | None = None
    logprob_gap: float | None = None
    """The mean distance between the sampler's log-probabilities and the trainer's."""
    trained_tokens: int = 0
    computed_tokens: int = 0
    """The tokens that went through the model with gradients. A shared token counts once."""
    accuracy: float | None = None
    """The share of pairs in which the better side is ahead."""


class Engine:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: EngineSettings,
        device: str | torch.device | None = None,
        value_head: ValueHead | None = None,
    ) -> None:
        """Take over a model, which computes in the dtype that it has.

        With a `value_head`, that head's output before each trained token stands in for the log-probability.
        """
        self._output = value_head.output if value_head else None
        if value_head and model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
            model.get_output_embeddings().requires_grad_(False)
        self.tokenizer, self.processes = tokenizer, Processes(device)
        self.dtype: torch.dtype = model.dtype
        self.tolerance = settings.logprob_tolerance or TOLERANCE[self.dtype]
        self._settings, self._model = settings, with_adapter(model, settings)
        self.is_lora = has_adapter(self._model)
        frozen = parameters.fingerprint(x for x in self._model.parameters() if not x.requires_grad)
        self._is_sharded = settings.parallelism == "fsdp" and self.processes.count > 1
        self._outline = processes.with_weights(self._model, lambda _, weight: weight.to("meta"))
        if not self._is_sharded:
            self._model.to(self.processes.device)
        self._scorer = Scorer(self._model, settings, self.processes.device, value_head)
        self._scorer.value_head.to(self.processes.device)
        if self._is_sharded:
            processes.shard(self._scorer, self.dtype, self.processes)
        weights = dict(
            [*self._model.named_parameters(), *self._scorer.value_head.named_parameters("value_head")]
        )
        is_replicated = self.processes.count > 1 and not self._is_sharded
        self._parameters = Parameters(weights, settings, is_replicated=is_replicated, frozen=frozen)

    @classmethod
    def load(cls, name: str, settings: EngineSettings, device: str | torch.device | None = None) -> Self:
        """Load a model from the hub, a folder or an adapter's folder. It is also the reference policy."""
        return cls(*read_model(name, settings, Processes(device).device.type), settings, device)

    @classmethod
    def load_value_model(cls, name: str, settings: EngineSettings, output: Output) -> Self:
        """Load a value model from its folder, or make one from any model that `load` takes."""
        model, tokenizer = read_model(name, settings, Processes().device.type)
        return cls(model, tokenizer, settings, value_head=value_head_for(name, model, output))

    def update(
        self,
        groups: Sequence[Sequence[Example]],
        loss: Loss,
        *,
        learning_rate: float | None = None,
        fresh: bool = False,
        old: OldPolicy | None = None,
    ) -> UpdateStats:
        """Take one optimizer step on the groups of all processes, unless none gives a gradient.

        `fresh` says that the present weights sampled them. The sampler's log-probabilities must then agree.
        Several updates on the same groups share one `old`, which the first of them fills.
        """
        examples = [example for group in groups for example in group]
        rows = [
            [row for at, x in enumerate(group) if not loss.ignores(x) for row in rows_of(x, (number, at))]
            for number, group in enumerate(groups)
        ]
        batches = self._scorer.plan(rows, loss.needs_whole_groups)
        sizes = self.processes.gather((len(examples), sum(map(trained_tokens, examples)), len(batches)))
        episodes, tokens, batch_count = map(sum, zip(*sizes, strict=True))
        if not batch_count:
            return UpdateStats()
        try:
            sums, counts = self._accumulate(
                groups, batches, loss, Totals(episodes, tokens), {} if old is None else old
            )
            count, computed, total = int(sums.pop("count")), int(sums.pop("computed")), sums.pop("loss")
            means = {name: value / counts[name] for name, value in sums.items()}
            if fresh and loss.is_on_policy:
                check_agreement(means["logprob_gap"], self.tolerance)
            norm = self._parameters.step(
                self._settings.learning_rate if learning_rate is None else learning_rate
            )
        except torch.OutOfMemoryError as error:
            raise SetupError(
                "The update ran out of memory. Lower `micro_batch_tokens` or `max_context`, set `lora_rank`, "
                'or use more GPUs with `parallelism = "fsdp"`.'
            ) from error
        finally:
            self._parameters.drop_gradients()
        return UpdateStats(True, total, norm, **means, trained_tokens=count, computed_tokens=computed)

    def _accumulate(
        self,
        groups: Sequence[Sequence[Example]],
        batches: list[list[TokenRow]],
        loss: Loss,
        totals: Totals,
        old: OldPolicy,
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Accumulate this process's gradients. Return each measure's sum and count over all processes."""
        references: Sequence[Tensor | None] = [None] * len(batches)
        if loss.needs_reference:
            references = self._score(batches, loss.temperature, reference=True)
        sums, counts = Counter[str](), Counter[str]()
        sums["computed"] = -self._scorer.computed_tokens
        # FSDP takes the mean of the processes' gradients.
        scale = self.processes.count if self._is_sharded else 1
        with self._passes(len(batches)) as fillers, torch.enable_grad():
            for rows, reference_N in zip(batches, references, strict=True):
                logprobs_N, entropy_N = self._scorer(rows, loss.temperature)
                scored = _scored(groups, rows, logprobs_N, reference_N, old)
                part, measures = loss(scored, totals)
                torch.autograd.backward(part * scale)
                measures |= {"loss": part} if entropy_N is None else {"loss": part, "entropy": entropy_N}
                if loss.is_on_policy:
                    measures["logprob_gap"] = (logprobs_N - scored.sampled_logprobs_N).abs()
                sums.update({name: value.sum().item() for name, value in measures.items()})
                counts.update({name: value.numel() for name, value in measures.items()})
                sums["count"] += len(logprobs_N)
            sums["computed"] += self._scorer.computed_tokens
            for _ in range(fillers):
                torch.autograd.backward(self._scorer([FILLER], 1.0)[0].sum() * 0)
        all_sums, all_counts = zip(*self.processes.gather((sums, counts)), strict=True)
        return _added(all_sums), _added(all_counts)

    def logprobs(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, reference: bool = False
    ) -> list[Tensor]:
        """Score the tokens under each sequence's loss mask, with the present or the reference weights."""
        batches = self._scorer.plan([sequence_rows(sequences)])
        return by_sequence(batches, self._score(batches, temperature, reference), len(sequences))

    @torch.no_grad()
    def _score(self, batches: list[list[TokenRow]], temperature: float, reference: bool) -> list[Tensor]:
        weights = self._parameters.reference_weights() if reference else nullcontext()
        with weights, self._passes(len(batches)) as fillers:
            scores = [self._scorer(rows, temperature)[0] for rows in batches + [[FILLER]] * fillers]
        return scores[: len(batches)]

    @contextmanager
    def _passes(self, count: int) -> Iterator[int]:
        """Yield how many filler passes must follow, since under FSDP every process takes part in each."""
        try:
            with self._scorer.scoring():
                yield max(self.processes.gather(count)) - count if self._is_sharded else 0
        finally:
            processes.reshard(self._scorer)

    def sampling_model(self) -> Any:
        """Return an ordinary model with the present weights: the live one, or under FSDP a copy."""
        if not self._is_sharded:
            return self._model
        return self._copy(self.processes.device).to(self.processes.device)

    def weights(self) -> dict[str, Tensor]:
        """Copy the trained tensors, by their names in the model."""
        outline = dict(self._outline.named_parameters())
        return {
            name: processes.whole(weight).to("cpu", outline[name].dtype, copy=True)
            for name, weight in self._parameters.live.items()
        }

    def save(self, folder: Path) -> None:
        """Save all that `restore` needs to resume exactly, in an engine that was loaded as this one was."""
        parameters.save(self._parameters, folder, self.processes)

    def restore(self, folder: Path) -> None:
        parameters.restore(self._parameters, folder)

    def export(self, folder: Path) -> None:
        """Write the whole model and its tokenizer, for transformers and vLLM. An adapter is merged in."""
        model = self._copy(torch.device("cpu" if self.processes.is_main else "meta"))
        if self.is_lora and self.processes.is_main:
            model = merged(model)
        self._write(model, folder)
        if model.config.get_text_config() is not model.config:
            parameters.write_once(folder, lambda: copy_processor(model.name_or_path, folder), self.processes)
        if self.is_lora and self.dtype != torch.float32:
            parameters.write_once(folder, lambda: _mark_as_float32(model.config, folder), self.processes)
        if self._output:
            weight_1H, bias_1 = (
                processes.whole(self._scorer.value_head[x]).cpu() for x in ("weight", "bias")
            )
            head = ValueHead(weight_1H, bias_1, self._output)
            parameters.write_once(folder, lambda: head.write(folder), self.processes)

    def export_adapter(self, folder: Path) -> None:
        """Write the adapter alone and the tokenizer, for peft and vLLM."""
        if not self.is_lora:
            raise InputError("Every weight is being trained, so there is no adapter. Set `lora_rank`.")
        weights = self.weights()
        model = processes.with_weights(self._outline, weights.get)
        # Left to decide this, peft would ask the hub about the base model.
        self._write(model, folder, save_embedding_layers=False)

    def _write(self, model: Any, folder: Path, **options: Any) -> None:
        def write() -> None:
            with without_progress_bars():
                model.save_pretrained(folder, **options)
            self.tokenizer.save_pretrained(folder)

        parameters.write_once(folder, write, self.processes)

    def _copy(self, device: torch.device) -> Any:
        live = dict(self._model.named_parameters())
        return processes.with_weights(
            self._outline, lambda name, like: processes.whole(live[name]).to(device, like.dtype, copy=True)
        )


def _mark_as_float32(config: Any, folder: Path) -> None:
    """Have a merged model load in float32, although the layers without an adapter are stored in less."""
    config = copy.deepcopy(config)
    config.dtype = config.get_text_config().dtype = torch.float32
    config.save_pretrained(folder)
    (folder / MERGED).write_text(
        "An adapter is merged into these weights. Load them in float32, or much of it is rounded away.\n"
        "For half precision, serve the base model with the run's `adapter` folder.\n"
    )


def _added(parts: Sequence[Counter[str]]) -> dict[str, float]:
    return {name: sum(part[name] for part in parts) for name in set().union(*parts)}


def _scored(
    groups: Sequence[Sequence[Example]],
    rows: Sequence[TokenRow],
    logprobs_N: Tensor,
    reference_N: Tensor | None,
    old: OldPolicy,
) -> Scored:
    lengths = [len(row.targets) for row in rows]
    sampled = np.concatenate([row.sampled_logprobs for row in rows])
    by_row = np.array([[row.weight for row in rows], [row.episode_tokens for row in rows]], np.float32)
    columns = torch.from_numpy(np.vstack([sampled, by_row.repeat(lengths, axis=1)])).to(logprobs_N.device)
    sampled_N, weights_N, episode_tokens_N = columns
    places = [row.place for row in rows]
    present = torch.split(logprobs_N.detach(), lengths)
    old_N = torch.cat([old.setdefault(place, own) for place, own in zip(places, present, strict=True)])
    return Scored(
        logprobs_N, old_N, sampled_N, reference_N, weights_N, episode_tokens_N, lengths, places, groups
    )
