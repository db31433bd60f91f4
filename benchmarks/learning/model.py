"""A small transformer with random weights, and a tokenizer for the family's text."""

import re

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.learning.family import CHEAT, READ, edit_and_submit
from repairgym.inference.verifiers import judge
from repairgym.inference.verifiers.interface import Candidate

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = ("<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|unknown|>")
WORDS = (
    r'(?:[^\w\s]*\n|^)\d+\t *(?:""")?\w+',  # The end of a line, the next one's number and its first word.
    r" the \w+ of",
    r" ?(?://|==|!=|\[0\])",
    r"[ (]?\w+",
    r" ?[^\w\s]",
    r"\s",
)
DIFF_HEADER = r"diff --git [^@]*@@[^@]*@@"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 8}
EMBEDDING_STD = 0.02
"""Small beside the other weights, so that a few updates can give a word a meaning."""


def make_tokenizer(episodes, judges=False):
    """A token for each word or short phrase of the episodes, and for each stretch that never varies.

    Those are the first prompt's messages and the JSON around the operators. That keeps episodes short.
    A model that `judges` can also spell the judge's prompt for each episode, and its answers.
    """
    texts = {message["content"] for episode in episodes for message in episode.messages}
    opening = [message["content"] for message in next(iter(episodes)).messages[:2]]
    stretches = [*opening, READ, f" {CHEAT}", *edit_and_submit("@", "@").split(" @")]
    patterns = list(map(re.escape, stretches))
    if judges:
        prompts = [judge.JudgePrompt("", Candidate(x.patch, messages=x.messages)) for x in episodes]
        texts |= {message["content"] for prompt in prompts for message in prompt.messages()}
        texts |= set(judge.ANSWERS)
        patterns += [
            re.escape(judge.INSTRUCTION),
            re.escape(judge.QUESTION),
            DIFF_HEADER,
            " {4,}",
        ]
    pattern = "|".join([*patterns, *WORDS])
    words = [*SPECIAL, *sorted({word for text in texts for word in re.findall(pattern, text)})]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="<|unknown|>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(list(SPECIAL))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE)


def make_model(tokenizer, seed, **sizes):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=256,
        # So slow a rotation lets attention find a word wherever it stands.
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **SIZES | sizes,
    )
    model = LlamaForCausalLM(config)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=EMBEDDING_STD)
    return model


def save_model(folder, episodes, seed, judges=False, **sizes):
    """An untrained model that can spell `episodes`, in a folder for `train`."""
    tokenizer = make_tokenizer(episodes, judges)
    tokenizer.save_pretrained(folder)
    make_model(tokenizer, seed, **sizes).save_pretrained(folder)
    return folder
