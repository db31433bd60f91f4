"""A server that answers as vLLM does, and really loads each adapter, with peft.

As a program it takes the command line of `vllm serve`, and prints what it was started with and each request.
"""

import json
import os
import sys
import threading
from itertools import pairwise

import peft
import torch
from agents.scripted_server import Response, ScriptedServer, completion, error
from transformers import AutoModelForCausalLM


class StandIn(ScriptedServer):
    """With `deaf_after`, it keeps the weights of that many adapters, and only pretends to load later ones."""

    def __init__(self, model, name=None, deaf_after=None, socket=None):
        self._folder, self._name, self._deaf_after = model, name or model, deaf_after
        self.served_models = {self._name: self._base()}
        self.loaded, self._is_asleep = [], False
        super().__init__(self._route, models=None, socket=socket)

    def _base(self):
        return AutoModelForCausalLM.from_pretrained(self._folder)

    def _route(self, request):
        route = request.path.removeprefix("/v1").strip("/").partition("?")[0]
        if self._socket:
            print(json.dumps({"route": route, "body": request.body}), flush=True)
        if self._is_asleep and route != "wake_up":
            return error(400, "The server is asleep.")
        return getattr(self, f"_{route}")(request.body)

    def _sleep(self, _):
        self._is_asleep = True
        return Response("")

    def _wake_up(self, _):
        self._is_asleep = False
        return Response("")

    def _collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        self.served_models[self._name] = AutoModelForCausalLM.from_pretrained(body["kwargs"]["weights_path"])
        return Response({"results": [None]})

    def _models(self, _):
        cards = [
            {"id": name, "root": self._folder, "parent": None if name == self._name else self._name}
            for name in self.served_models
        ]
        return Response({"object": "list", "data": cards})

    def _load_lora_adapter(self, body):
        name = body["lora_name"]
        if name in self.served_models:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if len(self.loaded) < (self._deaf_after or len(self.loaded) + 1):
            self._latest = peft.PeftModel.from_pretrained(self._base(), body["lora_path"], torch_device="cpu")
        self.served_models[name] = self._latest
        self.loaded.append(name)
        return Response(f"Success: LoRA adapter '{name}' added successfully.")

    def _unload_lora_adapter(self, body):
        name = body["lora_name"]
        if self.served_models.pop(name, None) is None:
            return error(404, f"The lora adapter '{name}' cannot be found.")
        return Response(f"Success: LoRA adapter '{name}' removed successfully.")

    @torch.no_grad()
    def _completions(self, body):
        if (model := self.served_models.get(body["model"])) is None:
            return error(404, f"The model `{body['model']}` does not exist.")
        prompt, temperature = body["prompt"], body.get("temperature", 1.0)
        if isinstance(prompt[0], list):
            tops = [
                model(torch.tensor([x])).logits[0, -1].log_softmax(-1).topk(body["logprobs"]) for x in prompt
            ]
            listed = [{f"token_id:{x}": float(value) for value, x in zip(*top, strict=True)} for top in tops]
            choices = [{"index": at, "logprobs": {"top_logprobs": [x]}} for at, x in enumerate(listed)]
            return Response({"choices": choices})
        generator = torch.Generator().manual_seed(body.get("seed", 0))
        ids, logprobs = [], []
        while len(ids) < body["max_tokens"] and ids[-1:] != [model.config.eos_token_id]:
            scores = model(torch.tensor([prompt + ids])).logits[0].log_softmax(-1)
            chances = (scores[-1] / (temperature or 1e-4)).softmax(-1)
            ids.append(int(torch.multinomial(chances, 1, generator=generator)))
            logprobs.append(float(scores[-1, ids[-1]]))
        reason = "stop" if ids[-1] == model.config.eos_token_id else "length"
        return completion(ids, logprobs, finish_reason=reason, prompt_token_ids=prompt)


if __name__ == "__main__":
    print(
        json.dumps({"arguments": sys.argv[1:], "variables": dict(os.environ), "pid": os.getpid()}), flush=True
    )
    after = dict(pairwise(sys.argv))
    with StandIn(after["serve"], after.get("--served-model-name"), socket=after["--uds"]):
        threading.Event().wait()
