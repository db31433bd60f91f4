"""Loads models and tokenizers, and turns chat messages into token ids."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from repairgym.agents.policy import Episode
from repairgym.errors import InputError
from repairgym.trajectory import Message

VALUE_HEAD = "repairgym-value.safetensors"
"""The file that makes a model's folder a value model's."""
MERGED = "repairgym-merged.txt"
"""The file that marks a model whose float32 weights hold a merged adapter."""

_GIVE_A_MODEL = (
    "Give a causal language model's name on the Hugging Face hub, such as "
    "HuggingFaceTB/SmolLM2-135M-Instruct, or the folder of such a model or of a LoRA adapter."
)

# Private-use characters, which no template treats specially.
_REPLY = "\ue000reply\ue000"
_BREAK = "\ue000break\ue000"


def load_model(name: str, dtype: str | None) -> tuple[Any, Any]:
    """Load a model for sampling and its tokenizer, on CUDA where there is a GPU."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = read_model(name, dtype or ("auto" if device == "cuda" else "float32"))
    # Merging is faster, but in half precision it would round a small adapter away.
    if hasattr(model, "peft_config") and model.dtype == torch.float32:
        model = merged(model)
    # Dropout stays off in training too, or the trainer would not score what the sampler drew from.
    return model.to(device).eval(), tokenizer


def merged(model: Any) -> Any:
    """Merge an adapter into its base model's weights in place, and return that model.

    The adapted layers become float32, since most of a small update lies below bfloat16's resolution.
    """
    import torch

    ends = head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is embeddings.weight and any(hasattr(layer, "base_layer") for layer in ends):
        # Merging into a tied weight would change the other layer too.
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    for layer in model.modules():
        if hasattr(layer, "base_layer"):
            layer.float()
    return model.merge_and_unload()


def round_stochastically(weight: Any, generator: Any) -> Any:
    """Round float32 to bfloat16, up or down at random, so that a change below the resolution counts."""
    import torch

    bits = weight.detach().contiguous().view(torch.int32)
    bits = bits + torch.randint(1 << 16, bits.shape, generator=generator, dtype=torch.int32)
    return (bits & -(1 << 16)).view(torch.float32).bfloat16()


def read_model(name: str, dtype: Any, *, merge: bool = False) -> tuple[Any, Any]:
    """Load a model and its tokenizer into host memory. An adapter gives a trainable peft model.

    With `merge` it is merged in. Where merged weights must be bfloat16, they are rounded stochastically.
    """
    with loading(name), without_progress_bars():
        name = os.path.expanduser(name)
        tokenizer, base = _read_tokenizer(name), base_model_name(name)
        # An adapter names its base by this path, and is read from other working directories.
        source = str(Path(base).resolve()) if Path(base).is_dir() else base
        from transformers import AutoModelForCausalLM

        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        dtypes = {key: weight.dtype for key, weight in model.named_parameters(remove_duplicate=False)}
        if dtype == "bfloat16" and Path(source, MERGED).exists():
            exact = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
            _set_rounded(model, exact, dtypes)
        if base != name:
            import peft

            model = peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")
            if merge:
                model = merged(model)
                _set_rounded(model, model, dtypes)
    return model, tokenizer


def _set_rounded(model: Any, exact: Any, dtypes: Mapping[str, Any]) -> None:
    """Give `model` the weights of `exact` in these dtypes. Every process draws the same roundings."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for (key, weight), given in zip(model.named_parameters(), exact.parameters(), strict=True):
        if given.dtype != dtypes[key]:
            weight.data = round_stochastically(given, generator)


def load_tokenizer(name: str) -> Any:
    with loading(name, "Set `tokenizer` to the model's name on the Hugging Face hub, or to its folder."):
        return _read_tokenizer(os.path.expanduser(name))


def refuse_value_model(name: str) -> None:
    """Raise for a value model, which would load as a language model and write nonsense."""
    if Path(name, VALUE_HEAD).expanduser().exists():
        raise InputError(
            f"{name} is a value model, which writes no text. Use it as the verifier value:{name}."
        )


def context_of(model_config: Any, max_context: int) -> int:
    """Return `max_context`, or the model's own limit where that is lower."""
    longest = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return int(min(max_context, longest or max_context))


def base_model_name(name: str) -> str:
    """Return the base model of an adapter's folder. Any other name is its own base."""
    file = Path(name, "adapter_config.json")
    if not file.exists():
        return name
    base = Path(recorded := str(json.loads(file.read_bytes())["base_model_name_or_path"]))
    # In a run that was moved, the base may be an earlier stage's model.
    moved = file.resolve().parent.parent.parent.joinpath(*base.parts[-2:])
    return str(moved) if base.is_absolute() and not base.exists() and moved.is_dir() else recorded


@contextmanager
def loading(name: str, advice: str = _GIVE_A_MODEL) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the tokenizers, peft and safetensors share no error type.
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise InputError(f"The model {name!r} cannot be loaded: {cause}. {advice}") from error


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers draws for loads and saves, but not those of downloads."""
    from transformers.utils import logging

    usual = logging.set_tqdm_hook(
        lambda bar, arguments, options: bar(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(usual)


def _read_tokenizer(name: str) -> Any:
    has_its_own = Path(name, "tokenizer_config.json").exists()
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name if has_its_own else base_model_name(name))


class ChatEncoder:
    """Applies a tokenizer's chat template, without ever tokenising a sampled reply again."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. Give an instruction-tuned model."
            )
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        self._special = re.compile("|".join(special) or "(?!)")

    def prompt(self, episode: Episode, *, rewrite_history: bool) -> list[int]:
        """Return the token ids that the model reads before its next reply."""
        if rewrite_history or not episode.tokens:
            return self.encode(episode.messages)
        last_reply = max(i for i, message in enumerate(episode.messages) if message["role"] == "assistant")
        return self.extend(episode.tokens[-1].ids, episode.messages[last_reply + 1 :])

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids with their special tokens, since some models write their calls with those."""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Encode a whole conversation, up to where the model's reply begins."""
        return self._tokenize(self._render(messages))

    def extend(self, history: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """Append `messages` to `history`, which ends with a sampled reply, up to the next reply."""
        # The template runs on a stand-in for the past, so it has no chance to rewrite the real one.
        stand_in = [{"role": "user", "content": "."}, {"role": "assistant", "content": _REPLY}]
        _, found, tail = self._render([*stand_in, *messages]).partition(_REPLY)
        if not found:
            raise InputError(
                f"{self._tokenizer.name_or_path}: the chat template drops earlier replies. "
                "Set `rewrite_history = true`."
            )
        # The tail opens by closing the reply, which the model has done itself unless it was cut off.
        last = self._tokenizer.decode(history[-1:])
        if self._special.fullmatch(last) and tail.lstrip().startswith(last):
            tail = tail.lstrip().removeprefix(last)
        return [*history, *self._tokenize(tail)]

    def _render(self, messages: Sequence[Message]) -> str:
        import jinja2

        plain = [{**message, "content": self._as_plain_text(message["content"])} for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=True))
        except jinja2.TemplateError as error:
            if messages[0]["role"] != "system":
                raise InputError(
                    f"{self._tokenizer.name_or_path}: the chat template failed: {error}"
                ) from None
        # Some templates have no system role.
        system, first, *rest = messages
        return self._render([{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest])

    def _as_plain_text(self, content: str) -> str:
        """Split text that spells a special token, so that a file's content cannot end the turn."""
        encodable = content.encode(errors="replace").decode()
        return self._special.sub(lambda token: token[0][0] + _BREAK + token[0][1:], encodable)

    def _tokenize(self, text: str) -> list[int]:
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]
