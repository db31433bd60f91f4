"""`python two_processes.py DEVICE FOLDER CASE...`: two processes that meet on the loopback address."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import peft  # noqa: F401  Imported once, before the fork.
import pytest
import torch
import torch.distributed.fsdp
from agents.tiny_model import save_tiny_model, tiny_model
from rl.engine.batches import (
    assert_same_gradients,
    policy_loss,
    random_groups,
    sequences_of,
    update_with_gradients,
)

from repairgym.errors import RepairGymError
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import load_model
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings

CASES = {
    "ddp": {},
    "ddp-lora-bfloat16": {"lora_rank": 2, "dtype": "bfloat16"},
    "fsdp": {"parallelism": "fsdp", "gradient_checkpointing": True},
    "fsdp-lora": {"parallelism": "fsdp", "lora_rank": 3},
    "fsdp-bfloat16": {"parallelism": "fsdp", "dtype": "bfloat16"},
    "fsdp-lora-bfloat16": {"parallelism": "fsdp", "lora_rank": 2, "dtype": "bfloat16"},
}
LOSS = policy_loss(kl_coef=0.1, normalization="token")


def settings_of(case):
    common = {"dtype": "float32", "kl_coef": 0.1, "micro_batch_tokens": 40, "learning_rate": 1e-4}
    return EngineSettings(**common | CASES[case], max_grad_norm=0.5)


def train(case, device, folder, groups):
    """The processes get unequal shares, and in the second step one gets nothing."""
    engine = Engine.load(str(folder / "model"), settings_of(case), device)
    rank, alone = engine.processes.rank, engine.processes.count == 1
    shares = [groups] * 2 if alone else [[groups[:1], groups[1:]][rank], [groups, []][rank]]
    first, gradients = update_with_gradients(engine, shares[0], LOSS)
    saved = folder / f"{case}-{engine.processes.count}"
    engine.save(saved / "state")
    results = {"saved": engine.weights(), "stats": [first, engine.update(shares[1], LOSS)]}
    results |= {"gradients": [x.cpu() for x in gradients], "weights": engine.weights()}
    engine.restore(saved / "state")
    engine.update(shares[1], LOSS)
    results["resumed"] = engine.weights()
    engine.export(saved / "export")
    sequences = sequences_of(groups)
    results["logprobs"] = engine.logprobs(sequences[: 2 if rank else None])[:2]
    results["sampler"] = logprobs(engine.sampling_model(), sequences)[:2]
    results["ranks"] = engine.processes.gather(rank), engine.processes.broadcast(rank)
    try:
        engine.update(shares[1], LOSS, fresh=True)
    except RepairGymError as error:
        results["refusal"] = str(error)
    return results


def start(device, folder, cases):
    save_tiny_model(folder / "model")
    tests = os.pathsep.join(str(Path(__file__).parents[2] / x) for x in ("", "support"))
    env = os.environ | {"PYTHONPATH": tests, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, __file__, device, folder, *cases], env=env, check=True, timeout=900)


def compare_with_one(case, device, folder):
    groups = random_groups(tiny_model(), count=3)
    one = train(case, device, folder, groups)
    two = [torch.load(folder / f"{case}-rank{rank}.pt", weights_only=False) for rank in range(2)]
    share, gap = (0.1, 0.2) if "bfloat16" in case else (1e-4, 1e-4)
    torch.testing.assert_close(two[0]["weights"], two[1]["weights"], rtol=0, atol=0)
    for each in two:
        assert_same_gradients(each["gradients"], one["gradients"], share)
        for ours, theirs in zip(each["stats"], one["stats"], strict=True):
            assert ours.trained_tokens == theirs.trained_tokens
            assert ours[1:5] == pytest.approx(theirs[1:5], rel=share, abs=share / 10)
        # A GPU adds up gradients in no fixed order.
        exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0.01, "atol": 1e-4}
        torch.testing.assert_close(each["resumed"], each["weights"], **exact)
        for name in ("logprobs", "sampler"):
            torch.testing.assert_close(each[name], one["logprobs"], rtol=0, atol=gap)
        assert each["ranks"] == ([0, 1], 0)
        assert "disagree" in each["refusal"]

    exported, _ = load_model(str(folder / f"{case}-2/export"), EngineSettings(dtype="float32"), device)
    torch.testing.assert_close(
        logprobs(exported, sequences_of(groups))[:2], one["logprobs"], rtol=0, atol=gap
    )
    alone = Engine.load(str(folder / "model"), settings_of(case), device)
    alone.restore(folder / f"{case}-2/state")
    torch.testing.assert_close(alone.weights(), two[0]["saved"], rtol=0, atol=0)


def work(rank, port, device, folder, cases):
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2"))
    os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    groups = random_groups(tiny_model(), count=3)
    for case in cases:
        torch.save(train(case, device, folder, groups), folder / f"{case}-rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = (free.getsockname()[1], sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    method = "fork" if sys.argv[1] == "cpu" else "spawn"
    torch.multiprocessing.start_processes(work, arguments, nprocs=2, start_method=method)
