"""Replays what vLLM 0.32 was asked and answered on a CPU, while it sampled for a run with SmolLM2-135M.

Of each version's replies, the file has one. FOLDER and RUN stand for the run's folder and its adapters' prefix.
"""

import asyncio
import gzip
import json
from pathlib import Path

import pytest

from repairgym.agents.model_server import Connections
from repairgym.agents.models import load_tokenizer
from repairgym.agents.policy import Episode
from repairgym.rl import vllm_server
from repairgym.rl.config import TrainConfig
from repairgym.rl.vllm_server import ManagedServer, WeightSync
from repairgym.rl.weights import Weights
from repairgym.trajectory import TokenSequence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXCHANGES = Path(__file__).with_name("vllm_exchanges.jsonl.gz")


@pytest.mark.parametrize(("case", "versions"), [("lora", 2), ("full", 1)])
def test_the_requests_are_those_that_vllm_took_and_its_answers_are_read(
    case, versions, tmp_path, monkeypatch
):
    text = gzip.decompress(EXCHANGES.read_bytes()).decode().replace("FOLDER", str(tmp_path / "v"))
    left = [x for x in map(json.loads, text.splitlines()) if x["case"] == case]
    probes = [x for x in left if "return_tokens_as_token_ids" in (x["request"] or {})]
    samples = [x for x in left if "seed" in (x["request"] or {})]
    assert len(probes) == len(samples) == versions

    async def answer(_, path, body):
        exchange = left.pop(0)
        seed = {"seed": exchange["request"]["seed"]} if "seed" in (body or {}) else {}
        assert (path, body and body | seed) == (exchange["path"], exchange["request"])
        return exchange["response"]

    monkeypatch.setattr(Connections, "send", answer)
    monkeypatch.setattr(vllm_server, "_run_name", lambda _: "RUN")
    monkeypatch.setattr(vllm_server, "find_vllm", lambda: "true")
    monkeypatch.setattr(ManagedServer, "_is_listening", lambda _: True)
    config = TrainConfig(lora_rank=8 * (case == "lora"), temperature=0.8, max_new_tokens=24)
    server = ManagedServer(MODEL, {}, (), tmp_path / "log")
    sync = WeightSync(tmp_path / "v", MODEL, load_tokenizer(MODEL), config, server)

    for version, (probe, sample) in enumerate(zip(probes, samples, strict=True)):
        ids, asked = [*probe["request"]["prompt"][-1], 0], sample["request"]
        listed = [x["logprobs"]["top_logprobs"][0] for x in json.loads(probe["response"])["choices"]]
        logprobs = [0.0, *(at.get(f"token_id:{x}", -99) for at, x in zip(listed, ids[1:], strict=True))]
        sequence = TokenSequence(ids=ids, loss_mask=[0] + [1] * (len(ids) - 1), logprobs=logprobs)
        checksum = asked.get("cache_salt") or asked["model"].split("-")[1]
        policy = sync.policy(Weights(version, b"", checksum, sequence, 0.25), config.for_episodes())
        sync.drop_before(version)
        policy.chat.prompt = lambda _, prompt=asked["prompt"]: prompt
        reply = asyncio.run(policy.act(Episode("task")))
        [choice] = json.loads(sample["response"])["choices"]
        assert (reply.token_ids, reply.logprobs) == (
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
        )
    server.close()
    assert not left
