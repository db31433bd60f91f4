"""Tests that need CUDA. They download nothing and need no sandbox.

With REPAIRGYM_TEST_DEVICE=cpu the same tests run on a CPU.
"""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest
import torch

from repairgym.rl.vllm_server import find_vllm


@pytest.fixture(scope="session", autouse=True)
def device():
    name = os.environ.get("REPAIRGYM_TEST_DEVICE", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return name


@pytest.fixture
def start_vllm():
    """Gives a function that serves a model's folder on the loopback address, and returns the base URL."""
    program = find_vllm()
    if not program:
        pytest.skip("needs vLLM")
    env = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1")
    env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"

    def stop(server):
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()

    def start(model, dtype="bfloat16", length=1024):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = (
            f"--host 127.0.0.1 --port {port} --dtype {dtype} --max-model-len {length} --enforce-eager "
            "--enable-lora --max-loras 2 --gpu-memory-utilization 0.2 --logprobs-mode processed_logprobs"
        )
        server = subprocess.Popen(
            [program, "serve", model, *options.split()], env=env, start_new_session=True
        )
        stack.callback(stop, server)
        for _ in range(900):
            assert server.poll() is None, "vLLM ended while it started"
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return f"http://127.0.0.1:{port}/v1"
            time.sleep(1)
        pytest.fail("vLLM did not start")

    with ExitStack() as stack:
        yield start
