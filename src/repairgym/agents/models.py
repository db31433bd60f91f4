"""Loads models and tokenizers, and merges adapters."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from repairgym.errors import InputError

VALUE_HEAD = "repairgym-value.safetensors"
"""The file that makes a model's folder a value model's."""
MERGED = "repairgym-merged.txt"
"""The file that marks a model whose float32 weights hold a merged adapter."""

_GIVE_A_MODEL = (
    "Give a causal language model's name on the Hugging Face hub, such as "
    "HuggingFaceTB/SmolLM2-135M-Instruct, or the folder of such a model or of a LoRA adapter."
)


def load_model(name: str, dtype: str | None) -> tuple[Any, Any]:
    """Load a model for sampling and its tokenizer, on CUDA where there is a GPU."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = read_model(name, dtype or ("auto" if device == "cuda" else "float32"), text_only=True)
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


def read_model(name: str, dtype: Any, *, merge: bool = False, text_only: bool = False) -> tuple[Any, Any]:
    """Load a model and its tokenizer into host memory. An adapter gives a trainable peft model.

    With `merge` it is merged in. Where merged weights must be bfloat16, they are rounded stochastically.
    """
    with loading(name), without_progress_bars():
        name = os.path.expanduser(name)
        tokenizer, base = _read_tokenizer(name), base_model_name(name)
        # An adapter names its base by this path, and is read from other working directories.
        source = str(Path(base).resolve()) if Path(base).is_dir() else base
        kind = auto_class(name, text_only=text_only)
        model = kind.from_pretrained(source, dtype=dtype)
        dtypes = {key: weight.dtype for key, weight in model.named_parameters(remove_duplicate=False)}
        if dtype == "bfloat16" and Path(source, MERGED).exists():
            _set_rounded(model, kind.from_pretrained(source, dtype="float32"), dtypes)
        if base != name:
            import peft

            model = peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")
            if merge:
                model = merged(model)
                _set_rounded(model, model, dtypes)
    return model, tokenizer


def auto_class(name: str, *, text_only: bool = False) -> Any:
    """Choose the class that builds a model, which may be a multimodal one around a language model.

    `text_only` chooses the language model alone, where it can stand alone. For an adapter, its keys decide.
    """
    import transformers
    from safetensors import safe_open

    kind = type(transformers.AutoConfig.from_pretrained(base_model_name(name)))
    if kind not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForCausalLM
    if (file := Path(name, "adapter_model.safetensors")).exists():
        with safe_open(file, "np") as adapter:
            text_only = are_of_text_model(adapter.keys())
    if text_only and kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def are_of_text_model(weights: Iterable[str]) -> bool:
    """Whether weights of these names belong to a language model that stands alone."""
    return not any("language_model." in name for name in weights)


def copy_processor(source: str, folder: Path) -> None:
    """Copy the files that tell a server how a multimodal model reads images, video and sound."""
    from transformers.utils.hub import cached_file

    for name in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        found = None
        with suppress(OSError):  # Each model has only some of them.
            found = cached_file(source, name)
        if found:
            shutil.copyfile(found, folder / name)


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
