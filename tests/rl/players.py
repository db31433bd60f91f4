"""A model whose tokens are whole actions, so that it repairs the toy task now and then by chance."""

import json

import torch
from agents.tiny_model import CHATML
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from projects import FIX, SUBMIT, call

NEAR_MISS = call("edit", path="calc/__init__.py", old="a - b", new="a * b")
ACTIONS = (FIX, NEAR_MISS, SUBMIT)
ANSWERS = tuple(
    "<think>x</think><solution>\n```python\n### calc/__init__.py\n<<<<<<< SEARCH\n    return a - b\n=======\n"
    f"    return a {sign} b\n>>>>>>> REPLACE\n```\n</solution>"
    for sign in "+*"
)
SETTINGS = {
    "backend": "native",
    "system_prompt": "Fix it.",
    "tasks_per_step": 1,
    "group_size": 4,
    "resample_rounds": 1,
    "max_steps": 2,
    "max_new_tokens": 1,
    "max_idle_replies": 2,
    "mask_truncated": False,
    "learning_rate": 1e-3,
    "workers": 2,
}


def save_player(folder, actions=ACTIONS, width=16):
    words = ["<|end|>", "<|start|>", "?", *actions]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_tokens(list(actions))
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=CHATML
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=512,
        initializer_range=0.1,
        bos_token_id=1,
        eos_token_id=0,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def twin(task, name):
    """The same repair under another name. Its image and verdicts are the task's."""
    return task.model_copy(update={"instance_id": name})


def stranger(task, name="other-1"):
    """The same repair, disguised well enough for the overlap check to take it for another project's."""
    disguise = {"instance_id": name, "repo": "example/other", "base_commit": task.base_commit[:12]}
    return task.model_copy(update=disguise)


def weights(model):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.nn.utils.parameters_to_vector(loaded.parameters()).detach()


def logged(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
