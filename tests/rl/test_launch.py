import json
import os
import socket
import subprocess

import pytest
import torch
from rl.players import SETTINGS, logged, stranger, twin, weights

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


@pytest.mark.thorough
def test_a_recipe_under_accelerate_launch_ends_as_it_does_in_one_process(
    train, toy_task, player, demonstration, tmp_path
):
    tasks, held_out = tmp_path / "tasks.jsonl", tmp_path / "held-out.jsonl"
    write_tasks([twin(toy_task, f"calc-{number}") for number in range(3)], tasks)
    write_tasks([stranger(toy_task)], held_out)
    shared = SETTINGS | {"tasks_per_step": 3, "held_out": str(held_out), "steps": 2}
    stages = [
        {"name": "cold", "method": "sft", "data": str(demonstration), "resolved_only": False},
        {"name": "ddp"},
        {"name": "fsdp", "parallelism": "fsdp", "steps": 1},
        {"name": "copied", "parallelism": "fsdp", "lora_rank": 2, "max_staleness": 1, "steps": 1},
        {"name": "samples", "method": "rollout"},
        {"name": "last", "method": "sft", "steps": 1},
    ]
    lines = [f"{key} = {json.dumps(value)}" for key, value in shared.items()]
    for stage in stages:
        lines += ["[[stages]]", *(f"{key} = {json.dumps(value)}" for key, value in stage.items())]
    (tmp_path / "recipe.toml").write_text("\n".join(lines))

    said = launch(tasks, "--model", player, "--config", tmp_path / "recipe.toml", "--out", tmp_path / "two")
    alone = train(tasks, "one", stages=stages, **shared)

    assert said.count("ddp step 2:") == said.count("The model is in") == 1
    for one, two in zip(logged(tmp_path / "one"), logged(tmp_path / "two"), strict=True):
        for name in ("stage", "step", "episodes", "reward", "flat_groups", "trained_tokens", "held_out"):
            assert one.get(name) == two.get(name)
        assert one.get("grad_norm", 0) == pytest.approx(two.get("grad_norm", 0), rel=1e-3)
    torch.testing.assert_close(weights(tmp_path / "two/model"), weights(alone.model), atol=1e-4, rtol=0)
