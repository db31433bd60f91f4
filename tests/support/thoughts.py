"""How the model families mark a thought."""

MARKS = [
    *(
        (f"<{tag}>", f"</{tag}>")
        for tag in ("think", "thinking", "reasoning", "THOUGHT", "seed:think", "mm:think")
    ),
    (f"<think_never_used_{'5' * 32}>", f"</think_never_used_{'5' * 32}>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
]
MESSAGE_MARKS = [
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|content_thinking|>", "<|end_message|>"),
    (" to=self<|message|>", "<|eom|>"),
]
"""Their closers end any message, so a template that opened the thought would leave no sign."""
