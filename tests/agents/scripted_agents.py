"""Scripts for a `ScriptedServer`, which play the model of a real harness."""

from agents.scripted_server import call, chat, completion

from repairgym.actions import format_call

SHELLS = {"exec_command": "cmd", "terminal": "command", "bash": "command"}
"""The shell tool of Codex, OpenHands and mini-swe-agent, each with its argument."""


def applying(patch):
    return f"echo {patch.encode().hex()} | python -c 'print(bytes.fromhex(input()).decode())' | git apply"


def fixing(patch):
    """A model that applies a patch with whichever shell tool it is given, and then ends."""

    def script(request):
        tools = {tool["function"]["name"] for tool in request.body["tools"]}
        shell = next(x for x in SHELLS if x in tools)
        if not request.turn:
            return call(shell, **{SHELLS[shell]: applying(patch)})
        if shell == "bash":
            return call(shell, command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
        return call("finish", message="Done.") if "finish" in tools else chat("Done.")

    return script


class Compacting:
    """A model behind vLLM that fills its context, and applies a patch only once it has read its own summary."""

    SUMMARY = "I have counted enough."

    def __init__(self, tokenizer, patch, lines):
        self._tokenizer, self._patch, self._lines = tokenizer, patch, lines
        self.exchanges = []
        """The ids of each prompt and its reply."""

    def __call__(self, request):
        prompt = request.body["prompt"]
        text = self._reply(self._tokenizer.decode(prompt)) + "<|im_end|>"
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        self.exchanges.append((prompt, kept := ids[: request.body["max_tokens"]]))
        return completion(kept, finish_reason="stop" if kept == ids else "length")

    def _reply(self, prompt):
        if not (shell := next((x for x in SHELLS if f'"name": "{x}", "description"' in prompt), None)):
            return self.SUMMARY
        if self.SUMMARY not in prompt:
            # OpenHands stops an agent that repeats itself.
            start = 10_000 + len(self.exchanges)
            return format_call(shell, {SHELLS[shell]: f"seq {start} {start + self._lines}"})
        if (command := applying(self._patch)) not in prompt:
            return format_call(shell, {SHELLS[shell]: command})
        return format_call("finish", {"message": "Done."}) if shell == "terminal" else "Done."
