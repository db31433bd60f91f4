"""A model with Qwen3's template plays, is checked and trains with its own calls."""

import json

import pytest
from agents.test_chat import tokenizer_of
from agents.tiny_model import tiny_model

import repairgym
from repairgym import load_run
from repairgym.agents import hf
from repairgym.datasets.rows import read_rows
from repairgym.datasets.runs import EPISODES

from projects import FIX, SUBMIT, call

SETTINGS = {"backend": "native", "max_new_tokens": 200, "max_context": 7000}
NOISE = call("bash", command="seq 3000")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer, model = tmp_path_factory.mktemp("qwen"), tokenizer_of("qwen3"), tiny_model()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def dictate(monkeypatch):
    """Makes the sampler pick these replies in turn, with the model's own probabilities."""

    def dictate(*actions):
        replies = (
            f"<think>\nHm.\n</think>\n\n<tool_call>\n{as_json(x)}\n</tool_call><|im_end|>" for x in actions
        )
        ids = iter(tokenizer_of("qwen3").encode("".join(replies)))

        def sample(logits, temperature, _draws):
            token = next(ids)
            return [token], [(logits[0] / temperature).log_softmax(0)[token].item()]

        monkeypatch.setattr(hf, "sample", sample)

    return dictate


def as_json(action):
    return action.removeprefix("<tool_call>").removesuffix("</tool_call>").strip()


def test_grpo_checks_and_trains_on_a_compacted_episode(model, toy_task, dictate, tmp_path):
    dictate(*[NOISE] * 4, FIX, SUBMIT, call("no such.tool"), SUBMIT)
    sizes = {"tasks_per_step": 1, "group_size": 2, "workers": 1, "spot_check": 1.0}
    [row] = repairgym.train(toy_task, model=model, out=tmp_path, steps=1, **sizes, **SETTINGS).metrics
    assert (row.updated, row.spot_checked, row.rejected, row.truncated) == (True, 2, {}, 0)
    long = load_run(tmp_path / "rollouts/step-000001")[0]
    assert (long.resolved, long.native_calls) == (True, True)
    assert len(long.tokens) > 1
    assert max(len(sequence.ids) for sequence in long.tokens) <= 7000
    assert row.trained_tokens == row.sampled_tokens
    reply, answer = long.messages[2:4]
    assert (reply["content"], reply["reasoning_content"], answer["role"]) == ("", "Hm.", "tool")
    assert "characters omitted" in answer["content"]
    assert {(x.matches, x.first_difference) for x in repairgym.replay(tmp_path / "rollouts/step-000001")} == {
        (True, None)
    }


def test_without_compaction_output_is_cut_to_the_room_left_or_to_the_setting(model, toy_task, dictate):
    def play(**settings):
        dictate(*[NOISE] * 30)
        return repairgym.rollout(toy_task, f"hf:{model}", compact=False, **SETTINGS | settings)[0]

    full = play()
    assert (full.stop_reason, len(full.tokens), len(full.turns) > 1) == ("context_full", 1, True)
    assert len(play(max_observation_chars=300, max_steps=1).messages[3]["content"]) <= 300


@pytest.mark.parametrize("has_results", [True, False])
def test_a_run_from_before_native_calls_resumes_in_text(has_results, model, toy_task, dictate, tmp_path):
    def play(samples, **settings):
        dictate(SUBMIT, SUBMIT)
        return repairgym.rollout(
            toy_task, f"hf:{model}", samples=samples, out=tmp_path, **SETTINGS | settings
        )

    play(1, tool_calls="text")
    manifest = json.loads((tmp_path / "run.json").read_text())
    for name in ("template_options", "compact", "max_observation_chars"):
        del manifest["config"][name]
    manifest["config"]["tool_calls"] = None
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    if not has_results:
        (tmp_path / EPISODES).unlink()
    play(2)
    assert [episode.native_calls for episode in play(3)] == [False] * 3


def test_a_run_exports_in_either_form_and_both_train_alike(model, demonstration, tmp_path):
    losses = []
    for form in ("native", "text"):
        repairgym.export(demonstration, out=(file := tmp_path / f"{form}.jsonl"), tool_calls=form)
        assert all(("tool_calls" in row.get("messages")[-1]) == (form == "native") for row in read_rows(file))
        losses.append(repairgym.train(file, method="sft", model=model, out=tmp_path / form).metrics[0].loss)
    assert losses[0] == losses[1]
