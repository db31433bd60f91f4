"""The two sides of `benchmarks.training`. The tests compare gradients with the same TRL trainer."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import datasets
import torch
import transformers
import trl
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_post_hook

from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import default_device, with_adapter
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, PolicyLoss
from repairgym.trajectory import TokenSequence

GROUP = 8
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "cpu": dict(zip(_SIZES, (16384, 512, 1536, 6, 8), strict=True)),
    "cuda": dict(zip(_SIZES, (151936, 896, 4864, 24, 14), strict=True)),
}


class FixedBatchTrainer(trl.GRPOTrainer):
    """TRL's whole training loop, with given episodes in place of sampled ones. Masked ones have no loss.

    `old` has the episodes' sequences with the old policy's log-probabilities. By default that is the model.
    """

    def __init__(
        self, model, examples, folder, *, steps, micro_batch, device, masked=(), old=None, **arguments
    ):
        self.examples, self.masked, self.old = examples, masked, old
        arguments = trl.GRPOConfig(
            output_dir=str(folder),
            max_steps=steps,
            num_generations=2,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(examples) // micro_batch,
            use_cpu=device == "cpu",
            optim="adamw_torch_fused",
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **arguments,
        )
        prompts = datasets.Dataset.from_dict({"prompt": ["unused"] * len(examples)})
        super().__init__(model, _no_reward, arguments, train_dataset=prompts, processing_class=_tokenizer())
        # TRL weighs by importance only with vLLM, which given episodes never reach.
        self.use_vllm, self.vllm_importance_sampling_mode = True, "token_truncate"
        self.vllm_importance_sampling_clip_max = EngineSettings().importance_cap

    def _send_telemetry(self):
        pass

    def _generate_and_score_completions(self, _):
        sequences = [example.sequences[0] for example in self.examples]
        starts = [sequence.loss_mask.index(1) for sequence in sequences]
        device = self.accelerator.device

        def column(field, is_prompt=False, sequences=sequences):
            rows = [torch.tensor(field(sequence)) for sequence in sequences]
            rows = [row[:at] if is_prompt else row[at:] for row, at in zip(rows, starts, strict=True)]
            return pad_sequence(rows, True, padding_side="left" if is_prompt else "right").to(device)

        batch = {
            "prompt_ids": column(lambda x: x.ids, is_prompt=True),
            "prompt_mask": column(lambda x: [1] * len(x.ids), is_prompt=True),
            "completion_ids": column(lambda x: x.ids),
            "completion_mask": column(lambda x: [1] * len(x.ids)),
            "tool_mask": column(lambda x: x.loss_mask),
            "sampling_per_token_logps": column(lambda x: x.logprobs),
            "advantages": torch.tensor([example.weight for example in self.examples], device=device),
        }
        if self.old:
            batch["old_per_token_logps"] = column(lambda x: x.logprobs, sequences=self.old)
        batch["tool_mask"][list(self.masked)] = 0
        if self.beta:
            ids, mask = (
                torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1)
                for name in ("ids", "mask")
            )
            with torch.no_grad():
                batch["ref_per_token_logps"], *_ = self._get_per_token_logps_and_entropies(
                    self.ref_model, ids, mask, batch["completion_ids"].shape[1]
                )
        return batch | {"num_items_in_batch": batch["tool_mask"].sum()}


def _no_reward(completions, **_):
    raise AssertionError("The advantages are given.")


def _tokenizer():
    core = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")


def make_group(length, vocabulary):
    """Half of each sequence is the prompt. Two replies of an eighth each enclose a tool's output."""
    rng, eighth = random.Random(0), length // 8
    prompt = rng.choices(range(1, vocabulary), k=4 * eighth)
    mask = [0] * 4 * eighth + [1] * eighth + [0] * 2 * eighth + [1] * eighth
    # About what a new model gives, so that some importance weights are capped and some are not.
    logprobs = [-torch.tensor(vocabulary).log().item() * trained for trained in mask]
    group = []
    for at in range(GROUP):
        ids = prompt + rng.choices(range(1, vocabulary), k=4 * eighth)
        group.append(Example([TokenSequence(ids=ids, loss_mask=mask, logprobs=logprobs)], (-1.0) ** at))
    return group


def _megabytes(label):
    return int(Path("/proc/self/status").read_text().partition(f"{label}:")[2].split()[0]) * 1024 / 1e6


def measure(side, case, folder, steps=3, length=None):
    device = default_device().type
    length = length or (256 if device == "cpu" else 2048)
    settings = EngineSettings(
        lora_rank=16 if case.startswith("lora") else 0,
        gradient_checkpointing=case.endswith("checkpointed"),
        normalization="token",
        # Both sides take the group in one pass.
        micro_batch_tokens=length // 2 * (GROUP + 1),
    )
    config = transformers.Qwen2Config(**MODELS[device], num_key_value_heads=2, tie_word_embeddings=True)
    group, clocks = make_group(length, config.vocab_size), []

    def note_time(*_):
        if device == "cuda":
            torch.cuda.synchronize()
        clocks.append((time.perf_counter(), time.process_time()))

    register_optimizer_step_post_hook(note_time)
    imported = _megabytes("VmRSS")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Either side has float32 master weights: TRL's are the model's own, and it computes under autocast.
    if side == "ours" or settings.lora_rank:
        model.to(getattr(torch, settings.dtype_on(device)))
    model = with_adapter(model, settings)
    if side == "ours":
        engine, loss = Engine(model, None, settings), PolicyLoss(settings, temperature=1.0, max_length=length)
        norms = [engine.update([group], loss).grad_norm for _ in range(steps + 1)]
    else:
        trainer = FixedBatchTrainer(
            model,
            group,
            folder,
            steps=steps + 1,
            micro_batch=GROUP,
            device=device,
            loss_type="dapo",
            epsilon_high=settings.clip_high,
            learning_rate=settings.learning_rate,
            bf16=device == "cuda",
            gradient_checkpointing=settings.gradient_checkpointing,
        )
        trainer.train()
        norms = [trainer.state.log_history[0]["grad_norm"]]
    peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else _megabytes("VmHWM") - imported
    seconds, cpu_seconds = (
        median(column) for column in torch.tensor(clocks, dtype=float).diff(dim=0).T.tolist()
    )
    results = {"device": device, "seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": peak}
    if side == "ours":
        config.save_pretrained(folder)
        results["estimated_mb"] = estimate_memory(folder, settings, max_length=length).total / 1e6
    return results | {"first_grad_norm": norms[0]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(sys.argv[1], sys.argv[2], scratch, **json.loads(sys.argv[3]))))
