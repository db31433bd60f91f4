"""The vLLM server that a run starts itself. The program is a stand-in, which logs what it gets."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from rl.players import stranger, weights

from repairgym import InputError, SetupError, load_run
from repairgym.agents.models import read_model
from repairgym.rl import vllm_server
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine import memory

from projects import eventually

TESTS = Path(__file__).parents[1]
OWN = {"sampler": "vllm", "learning_rate": 0.02, "group_size": 6, "reward": {"similarity": 1}}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(line=None):
        stand_in = f'PYTHONPATH={shlex.quote(str(TESTS))} exec {sys.executable} -m rl.vllm_stand_in "$@"'
        (program := tmp_path / "vllm").write_text(f"#!/bin/sh\n{line or stand_in}\n")
        program.chmod(0o755)
        monkeypatch.setattr(vllm_server, "find_vllm", lambda: str(program))
        return program

    return write


def logged(out):
    return [json.loads(x) for x in (out / "vllm.log").read_text().splitlines() if x.startswith("{")]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_starts_its_server_syncs_adapters_and_has_it_sleep_through_updates(
    train, install, player, toy_task, tmp_path, monkeypatch
):
    install()
    monkeypatch.setenv("MASTER_PORT", "29500")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    options = {"enable-sleep-mode": True, "enable_prefix_caching": False, "hf_overrides": {"a": "b c"}}
    settings = OWN | {"lora_rank": 2, "vllm_gpus": [1, 2], "vllm_options": options}
    seen = []

    def look(_):
        started, *requests = logged(tmp_path / "out")
        socket = Path(started["arguments"][started["arguments"].index("--uds") + 1])
        listening = psutil.Process(started["pid"]).net_connections("inet")
        seen.append((requests[-1]["route"], socket.parent.stat().st_mode & 0o777, listening))

    rows = train(steps=2, held_out=stranger(toy_task), on_result=look, **settings).metrics

    assert [(row.updated, row.errors) for row in rows[1:]] == [(True, 0)] * 2
    assert rows[2].logprob_gap < 1e-5
    assert seen == [("sleep", 0o700, [])] * 3
    started, *requests = logged(tmp_path / "out")
    command, variables = shlex.join(started["arguments"]), started["variables"]
    assert command.startswith(f"serve {player} --uds ")
    assert "--enable-lora --max-lora-rank 8 --max-loras 1" in command
    assert "--tensor-parallel-size 2" in command
    assert command.endswith(
        """--enable-sleep-mode --no-enable-prefix-caching --hf-overrides '{"a": "b c"}'"""
    )
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["VLLM_NO_USAGE_STATS"]) == ("6,7", "1")
    assert "MASTER_PORT" not in variables
    assert [x["body"]["lora_name"][-1] for x in requests if x["route"] == "load_lora_adapter"] == list("012")
    assert has_ended(started["pid"])
    assert not (tmp_path / "out/.adapters").exists()


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_whole_weights_are_replaced_between_episodes(train, install, player, tmp_path, max_staleness):
    install()
    result = train(steps=3, max_staleness=max_staleness, spot_check=1, **OWN)

    assert [(row.updated, row.rejected) for row in result.metrics] == [(True, {})] * 3
    assert not torch.equal(weights(result.model), weights(player))
    salts = [[]]
    for request in logged(tmp_path / "out")[1:]:
        if request["route"] == "collective_rpc":
            salts.append([])
        elif "seed" in (request["body"] or {}):
            salts[-1].append(request["body"]["cache_salt"][:16])
    played = {x.policy[-16:] for step in (tmp_path / "out/rollouts").iterdir() for x in load_run(step)}
    assert sorted(salt for each in salts for salt in set(each)) == sorted(played)
    assert all(len(set(each)) <= 1 for each in salts)
    assert len(played) >= 2


def test_a_server_that_dies_stops_the_run_which_then_resumes(train, install, tmp_path):
    install()

    def kill(_):
        os.kill(logged(tmp_path / "out")[0]["pid"], signal.SIGKILL)

    with pytest.raises(SetupError, match=r"vLLM ended with status -9 .* Run again to resume"):
        train(steps=2, lora_rank=2, retry_timeout=0, on_result=kill, **OWN)
    taken = []
    train(steps=2, lora_rank=2, on_result=taken.append, **OWN | {"sampler": "transformers"})
    assert [row.step for row in taken] == [2]


def test_a_merged_model_is_served_as_the_trainer_rounds_it(train, install, tmp_path):
    half = OWN | {"lora_rank": 2, "dtype": "bfloat16", "logprob_tolerance": 1}
    merged = shutil.move(train(steps=1, **half | {"sampler": "transformers"}).model, tmp_path / "merged")
    shutil.rmtree(tmp_path / "out")
    install()
    served = []

    def look(_):
        folder = logged(tmp_path / "out")[0]["arguments"][1]
        served.append(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16"))

    train(model=merged, steps=1, on_result=look, **half)
    own = read_model(str(merged), "bfloat16")[0].state_dict()
    nearest = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype="bfloat16").state_dict()
    assert all(torch.equal(own[name], x) for name, x in served[0].state_dict().items())
    assert not all(torch.equal(own[name], x) for name, x in nearest.items())
    assert not (tmp_path / "out/.served").exists()
    with pytest.raises(InputError, match="would round much of it away"):
        train(model=merged, steps=2, base_url="http://127.0.0.1:1/v1", **half)


def test_writing_the_model_of_a_checkpoint_needs_no_server(train, install):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(steps=3, on_result=stop, **OWN | {"sampler": "transformers"})
    install("exit 1")
    assert (train(steps=1, **OWN).model / "config.json").exists()


def test_a_later_stage_that_lacks_vllm_is_refused_before_the_first(train, monkeypatch, tmp_path):
    monkeypatch.setattr(vllm_server, "find_vllm", lambda: None)
    with pytest.raises(InputError, match=r"repairgym\[vllm\]"):
        train(stages=[{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "sampler": "vllm"}])
    assert not (tmp_path / "out").exists()


def test_a_server_that_cannot_start_gives_its_reason(train, install, monkeypatch, tmp_path):
    (tmp_path / "output").write_text(
        "(APIServer pid=1) WARNING 01-01 10:00:00 [a.py:2] This can cause `OSError: Too many open files`.\n"
        "(Worker pid=2) ERROR 01-01 10:00:01 [b.py:3] a.ValidationError: 1 validation error\n"
        "(Worker pid=2) ERROR 01-01 10:00:01 [b.py:3]   Sleep mode is not supported.\n"
        "RuntimeError: The engine did not start.\n"
    )
    install(f"cat {tmp_path}/output; exit 3")
    cause = r"status 3 \(a.ValidationError: 1 validation error Sleep mode is not supported\).*vllm\.log"
    with pytest.raises(SetupError, match=cause):
        train(**OWN)
    monkeypatch.setattr(vllm_server, "find_vllm", lambda: None)
    with pytest.raises(InputError, match=r"repairgym\[vllm\]"):
        train(**OWN)


def test_a_server_and_its_workers_end_with_a_process_that_is_killed(tmp_path):
    code = """
import os, pathlib, sys, threading
from repairgym.store.processes import start_subprocess
with start_subprocess(["sh", "-c", "sleep 600 & echo $$ $!; wait"], os.environ, pathlib.Path(sys.argv[1])):
    threading.Event().wait()
"""
    with subprocess.Popen([sys.executable, "-c", code, log := tmp_path / "log"]) as parent:
        eventually(lambda: log.exists() and log.read_text().endswith("\n"))
        parent.kill()
    pids = list(map(int, log.read_text().split()))
    assert len(pids) == 2
    eventually(lambda: all(map(has_ended, pids)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "vllm", "executor": "ray"}, "Other nodes cannot reach"),
        ({"sampler": "transformers", "base_url": "http://localhost:1", "lora_rank": 1}, "Remove one"),
        ({"vllm_gpus": [1, 1]}, "each GPU once"),
        ({"vllm_options": {"--host": "0.0.0.0"}}, "`host`, which the trainer decides"),
        ({"vllm_options": {"hf-token": "hf_abcdefg"}}, "would be saved with the run"),
        ({"vllm_options": {"enable_sleep_mode": True}, "max_staleness": 1}, "samples during updates"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        TrainConfig(**settings).check()


@pytest.fixture
def choose(install, tmp_path, monkeypatch):
    """Chooses the sampler for a model of Qwen3-8B's shape, as on a machine with two GPUs of 80 GB."""
    install()
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "head_dim": 128}
    transformers.Qwen3Config(num_hidden_layers=36, num_key_value_heads=8, **sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(memory, "_available", lambda _: int(80e9))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def run(device="cuda", **settings):
        processes = SimpleNamespace(device=torch.device(device), count=1, is_main=True, gather=lambda x: [x])
        return vllm_server.choose_sampler(str(tmp_path), TrainConfig(**settings), 16384, processes)

    return run


def test_on_one_gpu_vllm_takes_what_the_trainer_leaves(choose):
    asleep, awake = (choose(lora_rank=32, max_staleness=x) for x in (0, 1))
    assert (asleep.starts_vllm, asleep.vllm_gpus) == (True, (0,))
    # The weights take 16 GB, and an update 15 GB more.
    assert asleep.vllm_options == {
        "gpu_memory_utilization": pytest.approx(0.7, abs=0.02),
        "enable_sleep_mode": True,
    }
    assert awake.vllm_options == {
        "gpu_memory_utilization": pytest.approx(0.53, abs=0.04),
        "enable_sleep_mode": False,
    }
    apart = choose(vllm_gpus=[1])
    assert (apart.starts_vllm, apart.vllm_options) == (True, {})


def test_transformers_samples_where_vllm_cannot(choose, caplog, monkeypatch):
    assert choose().samples_live
    assert "the trainer leaves 0%" in caplog.text
    with pytest.raises(InputError, match="Give it other GPUs"):
        choose(sampler="vllm")
    with pytest.raises(InputError, match="names GPU 2, but torch sees 2"):
        choose(vllm_gpus=[2])
    assert choose("cpu", lora_rank=32).samples_live
    assert choose(lora_rank=32, sampler="transformers").samples_live
    assert not choose(lora_rank=32, base_url="http://localhost:1").starts_vllm
    monkeypatch.setattr(vllm_server, "find_vllm", lambda: None)
    assert choose(lora_rank=32).samples_live
