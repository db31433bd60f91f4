import json
import os
import socket
import subprocess

import pytest
import torch
from agents.tiny_model import save_tiny_model
from rl.players import SETTINGS, logged, stranger, twin, weights
from rl.test_offline import EPISODES

import repairgym
from repairgym.datasets.tasks import write_tasks

from projects import PROGRAM


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PROGRAM.with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2"]
    command += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "--no_python", PROGRAM, "train"]
    done = subprocess.run(
        [*command, *arguments], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def write_stages(path, shared, stages):
    lines = [f"{key} = {json.dumps(value)}" for key, value in shared.items()]
    for stage in stages:
        lines += ["[[stages]]", *(f"{key} = {json.dumps(value)}" for key, value in stage.items())]
    path.write_text("\n".join(lines))


@pytest.mark.thorough
def test_a_staged_run_under_accelerate_launch_ends_as_it_does_in_one_process(
    train, toy_task, player, demonstration, tmp_path
):
    tasks, held_out = tmp_path / "tasks.jsonl", tmp_path / "held-out.jsonl"
    write_tasks([twin(toy_task, f"calc-{number}") for number in range(3)], tasks)
    write_tasks([stranger(toy_task)], held_out)
    shared = SETTINGS | {"tasks_per_step": 3, "held_out": str(held_out), "steps": 2}
    stages = [
        {"name": "cold", "method": "sft", "data": str(demonstration), "resolved_only": False},
        {"name": "rated", "method": "synth", "data": str(tasks), "resolve_rates": [0, 1]},
        {"name": "ddp"},
        {"name": "fsdp", "parallelism": "fsdp", "steps": 1},
        {"name": "copied", "parallelism": "fsdp", "lora_rank": 2, "max_staleness": 1, "steps": 1},
        {"name": "rated-by-a-copy", "method": "synth", "data": str(tasks), "max_staleness": 1},
        {"name": "samples", "method": "rollout"},
        {"name": "last", "method": "sft", "steps": 1},
    ]
    write_stages(tmp_path / "stages.toml", shared, stages)

    said = launch(tasks, "--model", player, "--config", tmp_path / "stages.toml", "--out", tmp_path / "two")
    alone = train(tasks, "one", stages=stages, **shared)

    assert said.count("ddp step 2:") == said.count("The model is in") == 1
    assert said.count("rated step 1: 3 of 3 tasks fit") == 1
    for one, two in zip(logged(tmp_path / "one"), logged(tmp_path / "two"), strict=True):
        for name in ("stage", "step", "episodes", "reward", "flat_groups", "trained_tokens", "held_out"):
            assert one.get(name) == two.get(name)
        assert one.get("grad_norm", 0) == pytest.approx(two.get("grad_norm", 0), rel=1e-3)
    torch.testing.assert_close(weights(tmp_path / "two/model"), weights(alone.model), atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_the_offline_methods_in_two_processes_match_one(toy_task, tmp_path):
    data, model = tmp_path / "messages.jsonl", save_tiny_model(tmp_path / "tiny")
    repairgym.export(EPISODES, format="messages", out=data)
    write_tasks([toy_task], tmp_path / "tasks.jsonl")
    ways = {"ddp": {}, "fsdp": {"parallelism": "fsdp"}, "lora": {"parallelism": "fsdp", "lora_rank": 2}}
    stages = [
        {
            "name": f"{method}-{name}",
            "method": method,
            "data": str(data),
            "model": model,
            "value_model": model,
        }
        | way
        for name, way in ways.items()
        for method in ("judge", "dpo", "direct-advantage", "oreo", "ppm")
    ]
    shared = {"steps": 3, "critic_steps": 2, "learning_rate": 1e-3, "value_learning_rate": 1e-3}
    write_stages(tmp_path / "stages.toml", shared, stages)
    launch(
        tmp_path / "tasks.jsonl",
        "--model",
        model,
        "--config",
        tmp_path / "stages.toml",
        "--out",
        tmp_path / "two",
    )
    repairgym.train(toy_task, model=model, out=tmp_path / "one", config=tmp_path / "stages.toml")
    for one, two in zip(logged(tmp_path / "one"), logged(tmp_path / "two"), strict=True):
        for name in ("loss", "value_loss", "grad_norm", "trained_tokens"):
            assert one.get(name, 0) == pytest.approx(two.get(name, 0), rel=0.01), (one["stage"], name)
