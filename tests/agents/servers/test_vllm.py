import asyncio
import json
import math
import os
from pathlib import Path

import pytest
from agents.scripted_server import DROP, Response, ScriptedServer, completion, error
from agents.tiny_model import converse, sampled_ids, tiny_tokenizer

from repairgym.agents import model_server
from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.agents.policy import ContextFull, Episode
from repairgym.agents.vllm import VLLMPolicy
from repairgym.errors import InputError, PolicyError, SetupError
from repairgym.trajectory import TokenSequence

END = 0
MODELS = [{"id": "base", "max_model_len": 4096}]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(model_server, "_FIRST_PAUSE", 0.001)


def connect(server, model="base", **settings):
    return VLLMPolicy(model, EpisodeConfig(base_url=server.url, **settings), tiny_tokenizer())


def test_tokens_are_sent_and_kept_as_sampled_and_nothing_truncates_the_distribution():
    tokenizer = tiny_tokenizer()
    reply = [*tokenizer.encode("a"), *tokenizer.encode("b"), END]
    with ScriptedServer(lambda _: completion(reply, [-0.5, -1.5, -2.5]), models=MODELS) as server:
        episode = converse(connect(server))
    (sequence,) = episode.tokens
    assert (sampled_ids(sequence), episode.messages[-1]["content"]) == (reply * 3, "ab")
    assert [each for each in sequence.logprobs if each] == [-0.5, -1.5, -2.5] * 3
    last = server.requests[-1].body
    assert last["prompt"] == sequence.ids[:-3]
    assert [last[name] for name in ("top_p", "top_k", "min_p", "repetition_penalty")] == [1, -1, 0, 1]
    assert len({request.body["seed"] for request in server.requests}) == 3


@pytest.mark.parametrize("is_applied", [True, False])
@pytest.mark.parametrize("logits", [(3, 2, 0), (3, 3, 0), (40, 0, 0)], ids=["open", "tied", "forced"])
def test_a_server_that_leaves_temperature_out_of_log_probabilities_is_refused(is_applied, logits):
    def script(request):
        scaled = [each / (request.body["temperature"] if is_applied else 1) for each in logits]
        total = math.log(sum(map(math.exp, scaled)))
        listed = {str(at): each - total for at, each in enumerate(scaled[: request.body["logprobs"]])}
        return Response({"choices": [{"logprobs": {"top_logprobs": [listed]}}]})

    with ScriptedServer(script, models=MODELS) as server:
        if is_applied:
            connect(server, temperature=0.7)
        else:
            with pytest.raises(SetupError, match="--logprobs-mode processed_logprobs"):
                connect(server, temperature=0.7)
    assert server.served == 2


def test_scores_come_from_the_chosen_adapter():
    listed = [{"token_id:8": -2.0, "token_id:3": -0.1}, {"token_id:9": -3.0}]
    choices = [{"index": at, "logprobs": {"top_logprobs": [listed[at]]}} for at in (1, 0)]
    with ScriptedServer(lambda _: Response({"choices": choices}), models=MODELS) as server:
        policy = connect(server)
        policy.model = "v2"
        assert policy.likeliest_along([7, 8, 9]) == [{8: -2.0, 3: -0.1}, {9: -3.0}]
    assert server.requests[0].body["prompt"] == [[7], [7, 8]]
    assert (server.requests[0].body["model"], policy.name) == ("v2", "vllm:base")


def test_an_adapter_left_by_an_earlier_run_is_replaced_even_if_an_answer_is_lost():
    answers = [
        Response("Success"),
        DROP,
        error(400, "The lora adapter 'v1' has already been loaded."),
        error(404),
    ]
    with ScriptedServer(lambda _: answers.pop(0), models=[*MODELS, {"id": "v1", "parent": "base"}]) as server:
        policy = connect(server, "v1")
        assert policy.max_context == 4096
        policy.load_adapter("v1", "/adapters/v1")
        with pytest.raises(SetupError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            policy.load_adapter("v2", "/adapters/v2")
    assert [each.path for each in server.requests[:2]] == ["/v1/unload_lora_adapter", "/v1/load_lora_adapter"]


def test_an_adapter_that_can_never_load_is_not_tried_again():
    answers = [Response("<html>Wait"), error(200), error(503), error(500, "LoRA rank 64 is greater than 16.")]
    with (
        ScriptedServer(lambda _: answers.pop(0), models=MODELS) as server,
        pytest.raises(SetupError, match=r"rank 64.*--max-lora-rank"),
    ):
        connect(server).load_adapter("v1", "/adapters/v1")


@pytest.mark.parametrize(
    "fault",
    [
        Response("<html>Please wait"),
        Response({"choices": []}),
        Response({"choices": [{"text": "", "finish_reason": "stop"}]}),
        error(200),
        completion([]),
        completion([5], finish_reason=None),
        completion([5], finish_reason="error"),
        completion([5], error={"code": 502}),
        completion([5], [None]),
    ],
)
def test_an_empty_or_failed_answer_is_asked_for_again_but_a_turn_may_end_at_once(fault):
    listing = Response({"data": MODELS})
    answers = [fault, listing, *[fault, completion([END])] * 3]
    with ScriptedServer(lambda _: answers.pop(0), models=None) as server:
        episode = converse(connect(server))
    assert (sampled_ids(episode.tokens[0]), answers) == ([END] * 3, [])


def test_an_adapter_that_is_replaced_during_a_request_only_costs_a_retry():
    def script(_):
        policy.model = "v2"
        return error(404)

    with ScriptedServer(script, models=MODELS) as server:
        policy = connect(server)
        with pytest.raises(PolicyError, match="was replaced"):
            converse(policy)


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (Response({"choices": [{"text": "Hello"}]}), SetupError, "no token ids"),
        (completion([5], prompt_token_ids=[1]), SetupError, "altered the prompt"),
        (completion([5, 6], [-1.0]), PolicyError, "2 tokens came with 1"),
        (completion([5], finish_reason="abort"), PolicyError, "abort"),
    ],
)
def test_tokens_that_cannot_be_trusted_are_never_recorded(answer, kind, message):
    with ScriptedServer(lambda _: answer, models=MODELS) as server, pytest.raises(kind, match=message):
        converse(connect(server, retry_timeout=0))


def test_wrong_settings_are_found_on_loading(tmp_path):
    with pytest.raises(InputError, match="Give --base-url"):
        VLLMPolicy("base", EpisodeConfig())
    with ScriptedServer(None, models=[{"id": "base", "root": str(tmp_path)}]) as server:
        with pytest.raises(SetupError, match="that it serves: base"):
            connect(server, "absent")
        with pytest.raises(InputError, match="Set `tokenizer`"):
            VLLMPolicy("base", EpisodeConfig(base_url=server.url))


class TestAgainstRecordedReplies:
    """What a real vLLM answered when it served SmolLM2-135M-Instruct."""

    @pytest.fixture
    def recorded(self):
        if not os.environ.get("REPAIRGYM_TEST_DATA"):
            pytest.skip("REPAIRGYM_TEST_DATA is not set")
        lines = Path(os.environ["REPAIRGYM_TEST_DATA"], "vllm_exchanges.jsonl").read_text().splitlines()
        return {exchange["case"]: exchange for exchange in map(json.loads, lines)}

    @pytest.fixture
    def server(self, recorded):
        def script(request):
            exchange = recorded["list models"] if request.body is None else server.exchange
            assert request.path == exchange["path"]
            return Response(exchange["response"], exchange["status"])

        with ScriptedServer(script, models=None) as server:
            yield server

    @pytest.fixture
    def policy(self, server):
        """Its tokenizer and context come from what the server says of its model."""
        return VLLMPolicy("base", EpisodeConfig(base_url=server.url, max_new_tokens=6))

    def reply(self, policy, server, exchange, prompt=None):
        server.exchange = exchange
        policy.chat.prompt = lambda *_, **__: prompt or exchange["request"]["prompt"]
        earlier = TokenSequence(ids=[1], loss_mask=[0], logprobs=[0])
        return asyncio.run(policy.act(Episode("task", messages=[{"role": "assistant"}], tokens=[earlier])))

    def test_replies(self, recorded, server, policy):
        assert policy.max_context == 1024
        for case in (
            "token ids in, token ids and logprobs out",
            "temperature 0.5",
            "ends on a stop string",
            "sample from adapter",
        ):
            exchange = recorded[case]
            policy.model = exchange["request"]["model"]
            reply, choice = (
                self.reply(policy, server, exchange),
                json.loads(exchange["response"])["choices"][0],
            )
            assert (reply.token_ids, reply.logprobs) == (
                choice["token_ids"],
                choice["logprobs"]["token_logprobs"],
            )
            assert (reply.text, reply.cut_off) == (
                choice["text"] + (choice["stop_reason"] or ""),
                "stop" not in case,
            )
            for name in ("model", "prompt", "logprobs", "return_token_ids"):
                assert server.requests[-1].body[name] == exchange["request"][name]

    def test_refusals(self, recorded, server, policy):
        too_long = recorded["prompt over the context length"]
        for prompt in (None, [198]):
            with pytest.raises(ContextFull):
                self.reply(policy, server, too_long, prompt)
        assert [each.body["prompt"] for each in server.requests if each.body] == [[198]]
        for case in ("unknown model", "sample from unloaded adapter"):
            with pytest.raises(SetupError, match="Valid aliases: base"):
                self.reply(policy, server, recorded[case])

    def test_adapters(self, recorded, server, policy):
        for case in ("load adapter", "load the same name again", "unload adapter"):
            server.exchange = recorded[case]
            policy.unload_adapter("v1") if "unload" in case else policy.load_adapter("v1", "/adapters/v1")
            assert server.requests[-1].body == recorded[case]["request"]

    def test_chat(self, recorded, server, policy):
        server.exchange = recorded["chat with token ids, ends on end-of-turn"]
        messages, answer = server.exchange["request"]["messages"], json.loads(server.exchange["response"])
        assert ChatEncoder(policy.tokenizer).encode(messages) == answer["prompt_token_ids"]
        with LLMClient("openai:base", EpisodeConfig(base_url=server.url)) as asker:
            reply = asker.reply(messages, seed=0)
            assert (reply.text, reply.prompt_tokens, reply.sampled_tokens) == (messages[0]["content"], 38, 9)
            server.exchange = recorded["forced tool call"]
            (episode := Episode("task")).add_reply(reply := asker.reply(messages, seed=0))
        assert reply.cut_off
        assert episode.messages[0]["tool_calls"][0]["function"] == {"name": "bash", "arguments": "{}"}
