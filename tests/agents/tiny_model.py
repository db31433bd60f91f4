"""A chat model made from a config, small enough to sample and train in milliseconds."""

import asyncio

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import Episode

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_tokenizer(template=CHATML):
    """Bytes and one merge, `ab`. As in SmolLM2, the end-of-turn token also pads."""
    symbols = ["<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|start|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def tiny_model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=259,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8192,
        # Large enough for context and temperature to matter.
        initializer_range=0.2,
        bos_token_id=1,
        eos_token_id=0,
    )
    return LlamaForCausalLM(config).eval()


def save_tiny_model(folder):
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_policy(model=None, tokenizer=None, **settings):
    config = EpisodeConfig(**{"max_new_tokens": 8, **settings})
    return HFPolicy(model or tiny_model(), tokenizer or tiny_tokenizer(), config, name="tiny")


def converse(policy, observations=("first", "second", "third"), seed=0):
    """An episode in which the policy answers each observation."""
    episode = Episode("task", seed=seed, messages=[{"role": "system", "content": "Fix it."}])
    for observation in observations:
        episode.messages.append({"role": "user", "content": observation})
        episode.add_reply(asyncio.run(policy.act(episode)))
    return episode


def dictate(model, token_ids):
    """Make the model's next sampling steps all but certain of these tokens, one a step."""
    remaining = list(token_ids)

    def boost(_module, _inputs, logits):
        if logits.numel():
            logits[..., remaining.pop(0)] += 100
        if not remaining:
            hook.remove()

    hook = model.lm_head.register_forward_hook(boost)


def sampled_ids(sequence):
    return [token for token, is_sampled in zip(sequence.ids, sequence.loss_mask, strict=True) if is_sampled]
