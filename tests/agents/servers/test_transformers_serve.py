"""Real rollouts: SmolLM2 behind `transformers serve`, on loopback."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from huggingface_hub import hf_hub_download

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.errors import SetupError
from repairgym.rollouts import rollout

CONTEXT = 200
NO_NETWORK = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY"), "1")
SHORT = {"system_prompt": "Fix it.", "max_new_tokens": 6, "backend": "native"}
# Without this the server is greedy at any temperature, as the model's own generation_config is.
SAMPLED = {"tool_calls": "text", "extra_body": {"generation_config": '{"do_sample": true}'}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The policy and the address."""
    # By name, since a mirror of the hub need not list a model's files.
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    [model] = {
        os.path.dirname(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
        for name in (*files, "model.safetensors")
    }
    log = tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", "0", "--device", "cpu", "--dtype", "float32", "--max-model-len", str(CONTEXT)]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=os.environ | NO_NETWORK, stdout=output, stderr=output, process_group=0
        )
    try:
        deadline = time.monotonic() + 600
        while not (address := re.search(r"running on (http://127\.0\.0\.1:\d+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"openai:{model}", address[1]
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_real_model_plays_through_a_real_server(served, toy_task, tmp_path):
    policy, url = served
    run = rollout(toy_task, policy, base_url=url, samples=2, max_steps=2, out=tmp_path, **SHORT, **SAMPLED)
    assert [(each.outcome, each.stop_reason) for each in run] == [("empty_patch", "max_steps")] * 2
    for first, second in (each.turns for each in run):
        assert 0 < first.sampled_tokens <= 6
        assert first.cut_off == (first.sampled_tokens == 6)
        assert second.prompt_tokens > first.prompt_tokens + first.sampled_tokens
    assert run[0].messages != run[1].messages

    # With the tools' schemas in the request, until the server says that its context is full.
    (filled,) = rollout(toy_task, policy, base_url=url, **SHORT)
    assert (filled.stop_reason, filled.truncated, filled.outcome) == ("context_full", True, "empty_patch")
    assert CONTEXT / 2 < filled.turns[-1].prompt_tokens < CONTEXT

    with pytest.raises(SetupError, match="drops the tools"):
        rollout(toy_task, policy, base_url=url, **SHORT | {"max_idle_replies": 1})

    with LLMClient(policy, EpisodeConfig(base_url=url, temperature=0, max_new_tokens=10)) as asker:
        assert "Paris" in asker.ask([{"role": "user", "content": "What is the capital of France?"}], seed=0)
    with pytest.raises(SetupError, match="requested 'absent'"):
        rollout(toy_task, "openai:absent", base_url=url, **SHORT)
