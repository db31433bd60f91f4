"""`datasets` and TRL's own trainers on our exports and our env. One file, since the imports are slow."""

import asyncio
import json
import math
import re
import shutil
import threading

import datasets
import huggingface_hub.constants
import pytest
import torch
import trl
from agents.tiny_model import tiny_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen3_chat_template

import repairgym
from repairgym.datasets.exports.files import read_export
from repairgym.errors import InputError, SandboxError
from repairgym.integrations.trl import EnvironmentFactory

from projects import FIX, SUBMIT
from recorded import ARGUMENTS, TOOLS, branched_episode, episode, native_episode, searched_episode, tokens

EDIT = {"path": "calc/__init__.py", "old": "a - b", "new": "a + b"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Both libraries would report their use. They have read the environment already, at import."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def load(path):
    kind = "json" if path.suffix == ".jsonl" else "parquet"
    return datasets.load_dataset(kind, data_files=str(path), split="train")


@pytest.fixture(scope="module")
def run(toy_task):
    """A real episode that resolves the task, and one that gives up."""
    return repairgym.rollout(
        toy_task, lambda x: FIX if x.sample == x.turn == 0 else SUBMIT, samples=2, backend="native"
    )


@pytest.fixture
def tokenizer():
    """Bytes, with a real model's template, which TRL can parse tool calls for."""
    tokenizer = tiny_tokenizer(qwen3_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    return tokenizer


def make_model(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    return LlamaForCausalLM(config)


def settings(tmp_path, **more):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    small = {"use_cpu": True, "bf16": False, "max_steps": 1}
    return {
        "output_dir": str(tmp_path),
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        **quiet,
        **small,
        **more,
    }


def take_a_step(trainer):
    before = trainer.model.lm_head.weight.detach().clone()
    trainer.train()
    log = trainer.state.log_history[0]
    assert math.isfinite(log["loss"])
    assert log["grad_norm"] > 0
    assert not torch.equal(before, trainer.model.lm_head.weight)
    return log


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("format", ["messages", "tokens", "preference", "predictions", "atif"])
def test_exports_load_in_datasets_unchanged(tmp_path, format, suffix):
    episodes = [
        episode("text", tokens=[tokens(1, 2, 3)], patch="+é\n"),
        native_episode(tokens=[tokens(4, 5, 6, 7)]),
        native_episode(ARGUMENTS[::-1], sample=1, reward=0.25),
    ]
    repairgym.export(episodes, format=format, out=tmp_path / "plain.jsonl")
    repairgym.export(episodes, format=format, out=tmp_path / f"rows{suffix}")
    written = list(map(json.loads, (tmp_path / "plain.jsonl").read_bytes().splitlines()))
    assert list(load(tmp_path / f"rows{suffix}")) == written


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_the_card_makes_the_folder_a_data_set(tmp_path, suffix):
    episodes = [native_episode(instance_id=f"t{n}", repo=f"x/r{n}") for n in range(8)]
    report = repairgym.export(episodes, out=tmp_path / "set" / f"my set{suffix}", test_fraction=0.5)
    shutil.move(report.card, tmp_path / "set" / "README.md")
    loaded = datasets.load_dataset(str(tmp_path / "set"))
    assert loaded.num_rows == report.rows
    assert loaded["test"].features["messages"] == datasets.List(datasets.Json())
    assert loaded["test"][0]["messages"] == next(read_export(report.files["test"])).messages


def test_sft_takes_a_step_on_messages(run, tokenizer, tmp_path):
    repairgym.export([run[0], native_episode()], out=tmp_path / "rows.parquet")
    config = trl.SFTConfig(**settings(tmp_path, max_length=None, assistant_only_loss=True))
    trainer = trl.SFTTrainer(
        make_model(tokenizer),
        config,
        train_dataset=load(tmp_path / "rows.parquet"),
        processing_class=tokenizer,
    )
    text, native = (tokenizer.decode(row["input_ids"]) for row in trainer.train_dataset)
    # Each is shown its tools once, as it was when it played.
    assert (text.count("Create or overwrite a file"), native.count("Create or overwrite a file")) == (1, 1)
    assert '"arguments": {"command": "ls", "timeout": 2.5}' in native
    take_a_step(trainer)


@pytest.mark.parametrize(
    ("name", "dropped"), [("rows.jsonl", []), ("rows.parquet", ["prompt", "completion"])]
)
def test_sft_learns_each_reply_of_a_harness_once(tokenizer, tmp_path, name, dropped):
    repairgym.export([branched_episode()], out=tmp_path / name)
    trainer = trl.SFTTrainer(
        make_model(tokenizer),
        trl.SFTConfig(**settings(tmp_path, max_length=None, assistant_only_loss=True)),
        train_dataset=load(tmp_path / name).remove_columns(dropped),
        processing_class=tokenizer,
    )
    learnt = [tokenizer.decode([x for x in row["labels"] if x != -100]) for row in trainer.train_dataset]
    assert [re.findall(r"[a-z]+0", text) for text in learnt] == [["look0", "edit0"], ["review0"], ["finish0"]]
    if not dropped:
        fork = tokenizer.decode(trainer.train_dataset[1]["input_ids"])
        assert "look0<|im_end|>\n<|im_start|>user\nseen0" in fork
    take_a_step(trainer)


def test_sft_takes_a_step_on_the_sampled_tokens_alone(tokenizer, tmp_path):
    episodes = [episode(sample=n, tokens=[tokens(5, 6, 7, 8 + n)]) for n in (0, 1)]
    repairgym.export(episodes, format="tokens", out=tmp_path / "rows.jsonl")
    trainer = trl.SFTTrainer(
        make_model(tokenizer),
        trl.SFTConfig(**settings(tmp_path)),
        train_dataset=load(tmp_path / "rows.jsonl"),
        processing_class=tokenizer,
    )
    batch = next(iter(trainer.get_train_dataloader()))
    assert sorted(batch["labels"].tolist()) == [[-100, -100, 7, 8], [-100, -100, 7, 9]]
    take_a_step(trainer)


def test_dpo_takes_a_step_on_preferences(run, tokenizer, tmp_path):
    repairgym.export(run, format="preference", out=tmp_path / "rows.jsonl")
    trainer = trl.DPOTrainer(
        make_model(tokenizer),
        make_model(tokenizer),
        args=trl.DPOConfig(**settings(tmp_path, max_length=None)),
        train_dataset=load(tmp_path / "rows.jsonl"),
        processing_class=tokenizer,
    )
    [pair] = trainer.train_dataset
    assert ["a + b" in tokenizer.decode(pair[side]) for side in ("chosen_ids", "rejected_ids")] == [
        True,
        False,
    ]
    assert take_a_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_dpo_takes_a_step_on_step_preferences(tokenizer, tmp_path, name):
    repairgym.export([searched_episode()], format="step-values", out=tmp_path / name)
    assert load(tmp_path / name)["value"][:] == [0.4375, 1, 0.25, 1, 0, 1]
    repairgym.export([searched_episode()], format="step-preferences", out=tmp_path / name, overwrite=True)
    trainer = trl.DPOTrainer(
        make_model(tokenizer),
        make_model(tokenizer),
        args=trl.DPOConfig(**settings(tmp_path, max_length=None)),
        train_dataset=load(tmp_path / name),
        processing_class=tokenizer,
    )
    pair = trainer.train_dataset[0]
    assert "did look" in tokenizer.decode(pair["prompt_ids"])
    assert "fix<|im_end|>" in tokenizer.decode(pair["chosen_ids"])
    assert "guess<|im_end|>" in tokenizer.decode(pair["rejected_ids"])
    assert take_a_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-3)


def test_grpo_takes_a_step_in_our_env(toy_task, watched, tokenizer, tmp_path, monkeypatch):
    """A random model never calls a tool, so its samples are scripted. The rest is TRL's own."""
    script = [
        [f"<tool_call>\n{FIX}\n</tool_call>\n<tool_call>\n{SUBMIT}\n</tool_call>", "I give up."],
        ["Done."],
    ]
    prompts = []

    def generate(input_ids, **_):
        prompts.append(tokenizer.decode(input_ids[0]))
        replies = tokenizer([f"{x}<|im_end|>" for x in script.pop(0)], padding=True, padding_side="right")
        return torch.cat([input_ids, torch.tensor(replies["input_ids"])], dim=1)

    model, factory = make_model(tokenizer), EnvironmentFactory(toy_task, backend=watched, toolset=["edit"])
    monkeypatch.setattr(model, "generate", generate)
    trainer = trl.GRPOTrainer(
        model,
        args=trl.GRPOConfig(**settings(tmp_path, num_generations=2, max_completion_length=1000)),
        train_dataset=factory.dataset(),
        environment_factory=factory,
        processing_class=tokenizer,
    )
    log = take_a_step(trainer)
    assert (log["rewards/RepairGym/mean"], log["tools/failure_frequency"]) == (0.5, 0)
    assert toy_task.problem_statement in prompts[0]
    assert "Submitted." in prompts[1]
    assert not watched.open


def test_the_methods_are_the_tools_and_nothing_else(toy_task):
    environment = EnvironmentFactory(toy_task)()
    public = {name for name in dir(environment) if not name.startswith("_")}
    assert public == {"reset", "get_reward", *(tool["function"]["name"] for tool in TOOLS)}
    for function in (tool["function"] for tool in TOOLS):
        derived, ours = (
            get_json_schema(getattr(environment, function["name"]))["function"],
            function["parameters"],
        )
        assert derived["description"] == function["description"]
        assert derived["parameters"].get("required") == ours.get("required")
        types = [
            {name: x["type"] for name, x in each["properties"].items()}
            for each in (derived["parameters"], ours)
        ]
        assert types[0] == types[1]
    editor = get_json_schema(EnvironmentFactory(toy_task, toolset="r2e-gym")().file_editor)["function"]
    assert "str_replace" in editor["parameters"]["properties"]["command"]["enum"]


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls)

    return asyncio.run(gather())


def test_calls_keep_their_order_and_an_episode_ends_once(toy_task, watched):
    with EnvironmentFactory(toy_task, backend=watched, max_steps=4) as factory:
        env = factory()
        for _ in range(2):
            env.reset(instance_id="calc-1", prompt=[])
            replies = together(
                env.bash(command="sleep 0.1; echo x >> a.log"), env.bash(command="cat a.log"), env.read(wrong=1),
                env.edit(**EDIT), env.submit(),
            )  # fmt: skip
            assert replies[1] == "x\n"
            assert "No such argument" in replies[2]
            assert "has ended" in replies[4]
            assert env.get_reward() == env.get_reward() == 1.0
        env.reset(instance_id="calc-1")
        assert watched.open


def test_unsubmitted_episodes_are_graded_together(toy_task, watched):
    barrier = threading.Barrier(3)

    def reward(verdict):
        barrier.wait(120)
        return float(verdict.resolved)

    with EnvironmentFactory(toy_task, backend=watched, reward=reward) as factory:
        envs = [factory() for _ in range(3)]
        for env in envs:
            env.reset(instance_id="calc-1")
        together(envs[1].edit(**EDIT))
        assert [env.get_reward() for env in envs] == [0, 1, 0]
        assert not watched.open


def test_an_episode_can_go_on_after_another_was_graded(toy_task, watched):
    barrier, graded = threading.Barrier(2), []

    def reward(verdict):
        if len(graded) < 2:
            graded.append(verdict)
            barrier.wait(120)
        return float(verdict.resolved)

    with EnvironmentFactory(toy_task, backend=watched, reward=reward) as factory:
        done, busy = factory(), factory()
        for env in (done, busy):
            env.reset(instance_id="calc-1")
        assert done.get_reward() == 0
        together(busy.edit(**EDIT))
        assert busy.get_reward() == 1


@pytest.mark.parametrize(("failures", "on_error"), [(2, "raise"), (3, "raise"), (3, "skip")])
def test_a_failed_sandbox_is_never_reward_0(toy_task, watched, failures, on_error):
    env = EnvironmentFactory(toy_task, backend=watched, on_error=on_error)()
    env.reset(instance_id="calc-1")
    watched.failures = failures
    together(env.edit(**EDIT), env.bash(command="echo FAIL"), env.submit())
    if failures == 2:
        assert env.get_reward() == 1.0
    elif on_error == "skip":
        assert env.get_reward() is None
    else:
        with pytest.raises(SandboxError):
            env.get_reward()


def test_a_bug_in_a_tool_stops_the_training(toy_task, watched):
    def broken() -> str:
        raise KeyError("bug")

    env = EnvironmentFactory(toy_task, backend=watched, toolset=[broken], on_error="skip")()
    env.reset(instance_id="calc-1")
    together(env.broken())
    with pytest.raises(KeyError):
        env.get_reward()


def test_bad_arguments_are_refused(toy_task):
    def reset() -> None: ...

    for options, message in [
        ({"env": "repairgym/Patch-v0"}, "has no tools"),
        ({"toolset": [reset]}, "Rename it"),
        ({"on_error": "zero"}, "'raise' or 'skip'"),
    ]:
        with pytest.raises(InputError, match=message):
            EnvironmentFactory(toy_task, **options)
    for row, message in [({}, "no `instance_id`"), ({"instance_id": "calc"}, "Did you mean calc-1")]:
        with pytest.raises(InputError, match=message):
            EnvironmentFactory(toy_task)().reset(**row)
