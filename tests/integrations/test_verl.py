"""The agent loop with a scripted sampler. verl itself needs GPUs, so its output class is a stand-in here."""

import asyncio
import sys
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from agents.tiny_model import CHATML, tiny_tokenizer

import repairgym
from repairgym.errors import InputError, RepairGymError
from repairgym.integrations.convert import task_of
from repairgym.integrations.verl import RepairAgentLoop

from projects import FIX, SUBMIT, call

TOKENIZER = tiny_tokenizer("{{ greeting }}" + CHATML)


@pytest.fixture(autouse=True)
def output_class(monkeypatch):
    module = SimpleNamespace(AgentLoopOutput=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "verl.experimental.agent_loop.agent_loop", module)


@pytest.fixture
def row(toy_task, tmp_path):
    repairgym.convert_tasks(toy_task, format="verl", out=tmp_path / "tasks.parquet")
    return pyarrow.parquet.read_table(tmp_path / "tasks.parquet").to_pylist()[0]


class Sampler:
    """Spells each reply a character at a time, which the tokenizer itself would not. None is an abort."""

    def __init__(self, *replies):
        self.replies, self.requests, self.sampled = list(replies), [], []

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        self.requests.append((request_id, prompt_ids, dict(sampling_params)))
        if (reply := self.replies.pop(0)) is None:
            return SimpleNamespace(token_ids=[], stop_reason="aborted")
        ids = [token for character in reply for token in TOKENIZER.encode(character)] + [
            TOKENIZER.eos_token_id
        ]
        # As in verl's server, the settings are changed in place.
        ids = ids[: sampling_params.pop("max_tokens")]
        self.sampled += ids
        steps = dict.fromkeys(("min_global_steps", "max_global_steps"), len(self.requests))
        logprobs = [-0.5] * len(ids) if sampling_params.pop("logprobs") else None
        return SimpleNamespace(token_ids=ids, log_probs=logprobs, stop_reason="completed", extra_fields=steps)


def play(row, sampler, prompt_length=4000, response_length=4000, logprobs=True, **settings):
    rollout = SimpleNamespace(prompt_length=prompt_length, response_length=response_length)
    loop = RepairAgentLoop(
        name="repairgym",
        trainer_config=SimpleNamespace(
            config=SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=rollout))
        ),
        data_config=SimpleNamespace(config={"apply_chat_template_kwargs": {"greeting": "Hi."}}),
        server_manager=sampler,
        tokenizer=TOKENIZER,
        processor=None,
        config={"backend": "native", **settings},
    )
    return asyncio.run(loop.run({"temperature": 0.7, "logprobs": logprobs}, **row))


def test_rows_have_verls_columns_and_hold_their_tasks(row, toy_task, tmp_path):
    assert (row["data_source"], row["agent_name"], row["reward_model"]["style"]) == (
        "repairgym",
        "repairgym",
        "rule",
    )
    assert row["prompt"][-1] == {"role": "user", "content": toy_task.problem_statement}
    assert task_of(row) == toy_task
    many = [toy_task.model_copy(update={"instance_id": f"t{n}"}) for n in range(300)]
    assert (
        repairgym.convert_tasks(
            [*many, *repairgym.load_tasks("starter")[:1]], format="verl", out=tmp_path / "a.parquet"
        )
        == 301
    )
    rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert [x["extra_info"]["index"] for x in rows] == list(range(301))
    assert task_of(rows[-1]) == repairgym.load_tasks("starter")[0]
    with pytest.raises(InputError, match=r"NAME\.parquet"):
        repairgym.convert_tasks(toy_task, format="verl", out=tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="no task in `extra_info`"):
        task_of({"extra_info": {"index": 0}})


def test_the_mask_marks_exactly_what_was_sampled(row):
    sampler = Sampler(call("bash", command="echo ab '<|end|>'"), FIX, SUBMIT)
    output = play(row, sampler)
    whole = output.prompt_ids + output.response_ids
    marked = list(zip(output.response_ids, output.response_mask, output.response_logprobs, strict=True))
    assert [token for token, mask, _ in marked if mask] == sampler.sampled
    assert {(mask, logprob) for _, mask, logprob in marked} == {(1, -0.5), (0, 0.0)}
    assert "ab <|end|>" in TOKENIZER.decode([token for token, mask, _ in marked if not mask])
    assert output.prompt_ids == sampler.requests[0][1]
    assert TOKENIZER.decode(output.prompt_ids).startswith("Hi.<|start|>system")
    assert all(whole[: len(prompt)] == prompt for _, prompt, _ in sampler.requests)
    assert len({(name, params["temperature"]) for name, _, params in sampler.requests}) == 1
    assert (output.reward_score, output.num_turns, output.response_mask[-1]) == (1.0, 6, 1)
    assert (output.extra_fields["min_global_steps"], output.extra_fields["max_global_steps"]) == (1, 3)


def test_a_full_response_is_graded_as_it_is(row):
    output = play(row, Sampler(FIX, "x" * 999), response_length=500, logprobs=False)
    assert (len(output.response_ids), output.response_logprobs) == (500, None)
    assert (output.reward_score, output.extra_fields["episode_stop_reason"]) == (1.0, "context_full")


def test_a_long_prompt_loses_nothing(row):
    sampler = Sampler(SUBMIT)
    output = play(row, sampler, prompt_length=100)
    assert (len(output.prompt_ids), output.reward_score) == (100, 0.0)
    assert output.prompt_ids + output.response_ids == sampler.requests[0][1] + sampler.sampled
    with pytest.raises(RepairGymError, match="no room for a reply"):
        play(row, Sampler(), prompt_length=100, response_length=100)


def test_a_failure_is_tried_again_and_is_never_reward_0(row, watched):
    assert play(row, Sampler(FIX, None, FIX, SUBMIT), retries=1).reward_score == 1.0
    watched.failures = 1
    with pytest.raises(RepairGymError, match=r"no reward.*sandbox is gone"):
        play(row, Sampler(call("bash", command="echo FAIL")), retries=0, backend=watched)
