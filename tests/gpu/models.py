import torch
from agents.tiny_model import tiny_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM


def save_small_model(folder):
    """With grouped keys, and widths that flash attention and vLLM's kernels take."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=259,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
        bos_token_id=1,
        eos_token_id=0,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
