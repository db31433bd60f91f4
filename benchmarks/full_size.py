"""Sampling and updates on random weights of a real model's shape: `python -m benchmarks.full_size`.

It downloads nothing, and needs only the `train` extra. Without a GPU it takes a small shape.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from statistics import median

import torch
import transformers

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import Request, Sampler
from repairgym.agents.kv_cache import Prefix
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import default_device
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, PolicyLoss
from repairgym.trajectory import TokenSequence


def _shape(kind, layers, hidden, inner, heads, key_heads, head, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "head_dim": head}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": kind, "max_position_embeddings": 131072, **sizes, **more}


SHAPES = {
    "small": _shape("qwen3", 2, 256, 768, 8, 2, 32, vocab_size=2048),
    "qwen3-8b": _shape("qwen3", 36, 4096, 12288, 32, 8, 128),
    "qwen3-30b-a3b": _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 128),
    "qwen3.5-9b": _shape("qwen3_5_text", 32, 4096, 12288, 16, 4, 256),
    "gpt-oss-20b": _shape("gpt_oss", 24, 2880, 2880, 64, 8, 64, num_local_experts=32),
    "gemma-4": {"model_type": "gemma4_text"},
}
"""Whatever a shape leaves out is the default of its config class in transformers."""
TURNS = 16


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_flops(device, dtype):
    """Measure the device's rate on one large matrix product."""
    size = 8192 if device.type == "cuda" else 1024
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    clocks = [(left @ right, now(device))[1] for _ in range(12)]
    return 2 * size**3 / median(torch.tensor(clocks, dtype=float).diff().tolist())


def model_flops(model, length, trained):
    """Count what a dense model must compute for one sequence with frozen weights. Recomputing is left out."""
    config = model.config
    head = model.get_output_embeddings().weight.numel()
    layers = sum(x.numel() for name, x in model.named_parameters() if ".layers." in name)
    attention = 2 * length**2 * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    return 4 * (layers * length + head * trained) + 3 * attention


def sample(model, prompts, tokens):
    """Sample a reply to each prompt at once. Return the requests, and the rates of reading and decoding."""
    sampler, clocks = Sampler(model, EpisodeConfig(batch_size=len(prompts)), ()), []
    requests = [Request(x, tokens, random.Random(at), Prefix(), 0, True) for at, x in enumerate(prompts)]

    def note_time(_module, _inputs, logits):
        if logits.numel():
            clocks.append((now(model.device), len(logits)))

    with model.get_output_embeddings().register_forward_hook(note_time):
        started = now(model.device)
        for request in requests:
            sampler.submit(request)
        for request in requests:
            request.done.result()
    rows = max(rows for _, rows in clocks)
    steps = torch.tensor([clock for clock, count in clocks if count == rows], dtype=float).diff().tolist()
    return requests, {
        "first_token_seconds": clocks[0][0] - started,
        "rows": rows,
        "step_ms": 1000 * median(steps),
        "tokens_per_second": rows / median(steps),
    }


def sampling(engine, length, rows, tokens):
    rng, model = random.Random(0), engine.sampling_model()
    long = rng.choices(range(model.config.vocab_size), k=length - tokens)
    short = long[: len(long) // 10]
    sample(model, [short], 3)
    batches = {"one_long": [long], "all_long": [long] * rows, "one_long_among_short": [long] + [short] * 15}
    figures = {}
    for name, prompts in batches.items():
        requests, figures[name] = sample(model, prompts, tokens)
    first = requests[0]
    mask = [0] * len(long) + [1] * tokens
    sequence = TokenSequence(ids=long + first.token_ids, loss_mask=mask, logprobs=[0.0] * length)
    [scored] = engine.logprobs([sequence])
    return figures | {"logprob_gap": float((scored - torch.tensor(first.logprobs)).abs().mean())}


def updating(engine, settings, length, steps):
    """Update on two episodes that share no prompt. Half of each is trained, in turns of equal length."""
    rng, device = random.Random(0), engine.processes.device
    vocabulary = engine.sampling_model().config.vocab_size
    mask = [at * 2 * TURNS // length % 2 for at in range(length)]
    logprobs = [-torch.tensor(vocabulary).log().item() * trained for trained in mask]
    group = [
        Example(
            [TokenSequence(ids=rng.choices(range(vocabulary), k=length), loss_mask=mask, logprobs=logprobs)],
            advantage,
        )
        for advantage in (1.0, -1.0)
    ]
    loss = PolicyLoss(settings, temperature=1.0, max_length=length)
    clocks = [(engine.update([group], loss), now(device))[1] for _ in range(steps + 1)]
    seconds = median(torch.tensor(clocks, dtype=float).diff().tolist()) / len(group)
    return {"seconds_a_sequence": seconds, "tokens_per_second": length / seconds}


def with_peak(device, estimate, work, *arguments):
    """Add the peak of the GPU's tensors during `work`, and the estimate of it, to its figures."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    figures = work(*arguments)
    peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else None
    return figures | {"peak_gb": peak, "estimated_gb": estimate.total / 1e9}


def full_size(shape=None, length=None, rows=16, tokens=32, steps=2, lora_rank=32):
    device = default_device()
    shape = shape or ("qwen3-8b" if device.type == "cuda" else "small")
    length = length or (16384 if device.type == "cuda" else 1024)
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    settings = EngineSettings(lora_rank=lora_rank)
    dtype = getattr(torch, settings.dtype_on(device.type))
    peak = peak_flops(device, dtype)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for_update, for_sampling = (
            estimate_memory(folder, settings, max_length=length, sampled_sequences=count, kept_cache=kept)
            for count, kept in [(0, 0), (rows, EpisodeConfig().kv_cache_mb << 20)]
        )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    needed = model_flops(model, length, length // 2) if config.model_type == "qwen3" else None
    engine = Engine(model, None, settings)
    update = with_peak(device, for_update, updating, engine, settings, length, steps)
    update["share_of_peak_flops"] = needed and needed / update["seconds_a_sequence"] / peak
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "shape": shape,
        "length": length,
        "peak_tflops": peak / 1e12,
        "update": update,
        "sampling": with_peak(device, for_sampling, sampling, engine, length, rows, tokens),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size")
    parser.add_argument("--shape", choices=SHAPES, help="default: qwen3-8b on a GPU, else small")
    parser.add_argument("--length", type=int, help="tokens a sequence; default: 16384 on a GPU, else 1024")
    parser.add_argument("--rows", type=int, default=16, help="long replies sampled at once")
    parser.add_argument("--steps", type=int, default=2, help="updates timed, after one that warms up")
    print(json.dumps(full_size(**vars(parser.parse_args())), indent=2))
