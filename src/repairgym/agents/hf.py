"""The `hf:MODEL` policy: a transformers model in this process, token ids in and token ids out."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply
from repairgym.errors import InputError, PolicyError


def load_model(name: str, dtype: str | None) -> tuple[Any, Any]:
    """A model and its tokenizer from the hub or a folder, on CUDA where there is a GPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = dtype or ("auto" if device == "cuda" else "float32")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except Exception as error:  # The hub, the tokenizers and safetensors share no error type.
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise InputError(
            f"The model {name!r} cannot be loaded: {cause}. Give a causal language model's name on the "
            "Hugging Face hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, or its folder."
        ) from error
    # Dropout stays off in training too, or the trainer would not score what the sampler drew from.
    return model.to(device).eval(), tokenizer


class HFPolicy(Policy):
    """Samples from the model's whole distribution. Its `generation_config` gives only the stop tokens."""

    def __init__(self, model: Any, tokenizer: Any, config: EpisodeConfig, *, name: str) -> None:
        self.name = name
        self.model, self.tokenizer, self._config = model, tokenizer, config
        self._chat = ChatEncoder(tokenizer)
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_context: int = min(config.max_context, longest or config.max_context)
        stops = model.generation_config.eos_token_id
        self._stop_ids = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
        # transformers renamed this argument during version 5.
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if takes_cache else "past_key_values"
        self._thread = ThreadPoolExecutor(1, "repairgym-model")

    async def act(self, episode: Episode) -> Reply:
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(self._thread.submit(self._reply, episode, cancelled))
        except torch.OutOfMemoryError as error:
            raise PolicyError(f"{self.name} ran out of memory. Lower `workers` or `max_context`.") from error
        finally:
            cancelled.set()

    def _prompt(self, episode: Episode) -> list[int]:
        if self._config.rewrite_history or not episode.tokens:
            return self._chat.encode(episode.messages)
        last_reply = max(i for i, message in enumerate(episode.messages) if message["role"] == "assistant")
        return self._chat.extend(episode.tokens[-1].ids, episode.messages[last_reply + 1 :])

    @torch.no_grad()
    def _reply(self, episode: Episode, cancelled: threading.Event) -> Reply:
        prompt = self._prompt(episode)
        room = min(self._config.max_new_tokens, self.max_context - len(prompt))
        if room < 1 and episode.turn == 0:
            # The model had no chance, so this must not count as its failure.
            raise InputError(
                f"The first prompt has {len(prompt)} tokens, but the context holds {self.max_context}. "
                "Raise `max_context`, or use a model with a longer context."
            )
        if room < 1:
            raise ContextFull

        cached_ids, cache = episode.state.pop("kv_cache", ([], None))
        if len(cached_ids) >= len(prompt) or prompt[: len(cached_ids)] != cached_ids:
            cached_ids, cache = [], None
        generator = torch.Generator(self.model.device).manual_seed(hash((episode.seed, episode.turn)))
        unread = prompt[len(cached_ids) :]
        token_ids: list[int] = []
        logprobs: list[float] = []
        stopped = False
        while not stopped and len(token_ids) < room:
            if cancelled.is_set():
                raise asyncio.CancelledError
            ids = torch.tensor([unread], device=self.model.device)
            output = self.model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
            cache = getattr(output, self._cache_name)
            token, logprob = _sample(output.logits[0, -1], self._config.temperature, generator)
            token_ids.append(token)
            logprobs.append(logprob)
            unread, stopped = [token], token in self._stop_ids
        episode.state["kv_cache"] = (prompt + token_ids[:-1], cache)

        spoken = token_ids[:-1] if stopped else token_ids
        text = self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)
        return Reply(text, prompt, token_ids, logprobs, cut_off=not stopped)


def _sample(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> tuple[int, float]:
    """A token and its log-probability. At temperature 0 the likeliest token is certain."""
    if temperature == 0:
        return int(logits.argmax()), 0.0
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    token = int(torch.multinomial(logprobs.exp(), 1, generator=generator))
    return token, float(logprobs[token])
