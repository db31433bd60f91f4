"""Implements the `vllm:MODEL` policy, which exchanges token ids and log-probabilities with a vLLM server."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.model_server import Address, Client, Failure, first_choice
from repairgym.agents.models import load_tokenizer
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.errors import InputError, PolicyError, SetupError

# vLLM fills in whatever a request leaves out from the model's own generation_config.
_UNTRUNCATED = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_MOST_LOGPROBS = 20
"""vLLM's default limit."""


class ModelNotServed(SetupError):
    """The server holds no model of that name."""


class VLLMPolicy(Policy):
    """Samples from a vLLM server. Set `model` to switch adapters; the tokenizer stays the same."""

    def __init__(
        self, model: str, config: EpisodeConfig, tokenizer: Any = None, socket: Path | None = None
    ) -> None:
        self.name = f"vllm:{model}"
        self.model, self._config = model, config
        if not config.base_url:
            raise InputError(f"{self.name} has no server. Give --base-url, such as http://localhost:8000/v1.")
        address = Address(config.base_url, "VLLM_API_KEY", config.extra_body, socket)
        self._client = Client(self.name, address, config)
        self._has_given_ids = False
        card = self._base_model_card()
        self.max_context: int = min(config.max_context, card.get("max_model_len") or config.max_context)
        source = config.tokenizer or card.get("root") or model
        self.tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
        self.chat = ChatEncoder(self.tokenizer, config, self.max_context)
        self.native_calls = self.chat.native_calls
        if config.temperature not in (0, 1):
            self._client.wait_for(self._check_temperature_is_applied())

    async def act(self, episode: Episode) -> Reply:
        config, model = self._config, self.model
        prompt = self.chat.prompt(episode)
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": episode.token_budget(config.max_new_tokens, self.max_context, len(prompt)),
            "temperature": config.temperature,
            "seed": episode.turn_seed,
            "logprobs": 0,
            "return_token_ids": True,
            **_UNTRUNCATED,
            **config.extra_body,
        }
        try:
            reply, waited = await self._client.generate(
                "completions", body, partial(self._read, episode, prompt)
            )
        except Failure as failure:
            if failure.is_context_full:
                raise episode.context_error("the server's context") from None
            if failure.status == 404 and model != self.model:
                raise PolicyError(
                    f"{self.name}: the adapter {model} was replaced during a request."
                ) from None
            raise self._client.explain(failure) from None
        return replace(reply, waited_seconds=waited)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def likeliest_next(self, ids: Sequence[int]) -> dict[int, float]:
        """Return the log-probabilities of the likeliest tokens after `ids`, if the server gives any."""

        def read(answer: dict[str, Any]) -> dict[int, float]:
            choice = first_choice(answer)
            if not ((listed := _likeliest_in(choice)) or choice.get("text") or choice.get("token_ids")):
                raise Failure(200, "the reply is empty")
            return listed

        body = self._request_for_likeliest(list(ids))
        try:
            return (await self._client.generate("completions", body, read))[0]
        except Failure as failure:
            raise self._client.explain(failure) from None

    def likeliest_along(self, ids: Sequence[int], **fields: object) -> list[dict[int, float]]:
        """Return `likeliest_next` before each token but the first. `fields` join the request. This blocks."""

        def read(answer: dict[str, Any]) -> list[dict[int, float]]:
            choices = {choice["index"]: choice for choice in answer["choices"]}
            if not all(listed := [_likeliest_in(choices[at]) for at in range(len(prompts))]):
                raise Failure(200, "the reply has no log-probabilities")
            return listed

        # `prompt_logprobs` would be cheaper, but it crashes vLLM 0.32 in a batch with adapters' replies.
        prompts = [list(ids[:length]) for length in range(1, len(ids))]
        body = self._request_for_likeliest(prompts) | fields
        return self._client.wait_for(self._client.generate("completions", body, read))[0]

    def _request_for_likeliest(self, prompt: object) -> dict[str, Any]:
        body = {"model": self.model, "prompt": prompt, "max_tokens": 1, "temperature": 1.0, **_UNTRUNCATED}
        return body | {
            "logprobs": min(_MOST_LOGPROBS, len(self.tokenizer)),
            "return_tokens_as_token_ids": True,
        }

    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Have the server load a LoRA adapter from a folder that it can read. Blocks."""
        body = {"lora_name": name, "lora_path": os.fspath(folder)}
        # A run that was killed may have left other weights under the name.
        if name in self.served_models():
            self.unload_adapter(name)
        self._client.wait_for(self._manage("load_lora_adapter", body, done_if="already been loaded"))

    def unload_adapter(self, name: str) -> None:
        self._client.wait_for(self._manage("unload_lora_adapter", {"lora_name": name}, done_if="be found"))

    async def _manage(self, path: str, body: dict[str, str], *, done_if: str) -> None:
        def is_about_the_adapter(failure: Failure) -> bool:
            # vLLM answers 500 for an adapter that it can never load, such as one of too high a rank.
            return failure.status == 500 and bool(re.search("lora|adapter", failure.message, re.IGNORECASE))

        try:
            await self._client.command(path, body, is_final=is_about_the_adapter)
        except Failure as failure:
            # An earlier try may have worked, and only its answer been lost.
            if done_if not in failure.text:
                advice = (
                    "Start vLLM with --enable-lora, a --max-lora-rank of at least `lora_rank` and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, on a machine that can read the folder."
                )
                raise self._client.explain(failure, advice) from None

    def served_models(self) -> dict[str, dict[str, Any]]:
        """Return the card of each model and adapter that the server holds, by name. This blocks."""

        async def fetch() -> dict[str, dict[str, Any]]:
            try:
                return await self._client.list_models()
            except Failure as failure:
                failure.is_server_down = failure.status == 200
                raise

        return self._client.wait_for(fetch())

    def _base_model_card(self) -> dict[str, Any]:
        cards = self.served_models()
        if self.model not in cards:
            served = ", ".join(list(cards)[:10]) or "none"
            raise ModelNotServed(
                f"{self.name}: the server has no such model. Give one that it serves: {served}."
            )
        return cards.get(cards[self.model].get("parent") or "", cards[self.model])

    async def _check_temperature_is_applied(self) -> None:
        def read(answer: dict[str, Any]) -> tuple[float, float]:
            listed = first_choice(answer)["logprobs"]["top_logprobs"][0].values()
            likeliest = sorted(map(float, listed), reverse=True)[:2]
            return likeliest[0], likeliest[0] - likeliest[-1]

        prompt = self.chat.encode([{"role": "user", "content": "Pick a word."}])
        body = {"model": self.model, "prompt": prompt, "max_tokens": 1, "logprobs": 2, **_UNTRUNCATED}
        (cold, cold_lead), (hot, hot_lead) = [
            (await self._client.generate("completions", body | {"temperature": temperature}, read))[0]
            for temperature in (0.5, 2.0)
        ]
        # A forced first token, such as <think>, stays certain when hot, but its lead falls to a quarter.
        if cold - hot < 0.05 and cold_lead - 2 * hot_lead < 0.05:
            raise SetupError(
                f"{self.name}: the server reports log-probabilities before temperature, which are not those "
                "it samples from. Start it with `--logprobs-mode processed_logprobs`, or use temperature 1."
            )

    def _read(self, episode: Episode, prompt: list[int], answer: dict[str, Any]) -> Reply:
        choice = first_choice(answer)
        ids = choice.get("token_ids")
        if ids is None and choice.get("text") and not self._has_given_ids:
            raise SetupError(
                f"{self.name}: the server returns no token ids. Use vLLM 0.11 or later, or `openai:`."
            )
        # A model that ends its turn at once still samples the token that ends it.
        if not (ids and choice.get("finish_reason")):
            raise Failure(200, "the reply has no tokens or no finish reason")
        self._has_given_ids = True
        logprobs = [float(each) for each in choice["logprobs"]["token_logprobs"]]
        if len(logprobs) != len(ids):
            raise Failure(200, f"{len(ids)} tokens came with {len(logprobs)} log-probabilities")
        if choice.get("prompt_token_ids") not in (None, prompt):
            raise SetupError(
                f"{self.name}: the server altered the prompt. Turn off `truncate_prompt_tokens`."
            )
        cut_off = choice["finish_reason"] == "length"
        # The token that ends a turn is no part of the text, but a stop string is.
        ends_turn = not cut_off and not isinstance(choice.get("stop_reason"), str)
        if self._config.temperature == 0:
            logprobs = [0.0] * len(ids)
        return self.chat.reply(episode.tools, prompt, ids, logprobs, has_stop=ends_turn, cut_off=cut_off)


def _likeliest_in(choice: dict[str, Any]) -> dict[int, float]:
    listed = ((choice.get("logprobs") or {}).get("top_logprobs") or [{}])[0]
    return {int(token.removeprefix("token_id:")): float(each) for token, each in listed.items()}
