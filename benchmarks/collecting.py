"""How well the trainer's episodes are used: whether workers stay busy, and how many episodes a limit cuts."""

import itertools
import json
import math
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean
from unittest import mock

import repairgym
from repairgym.agents.chat import ChatEncoder
from repairgym.agents.models import load_tokenizer
from repairgym.agents.policy import Policy
from repairgym.rl.collection import BackgroundCollector
from repairgym.rl.config import TrainConfig

WORKERS, GROUPS, GROUP_SIZE, STEPS, EPISODE_SECONDS = 16, 8, 8, 24, 0.5
TOKENIZER = "ibm-granite/granite-4.0-350m"
EXAMPLES = Path(__file__).parents[1] / "examples"


def _save_tiny_model(folder):
    import transformers
    from tokenizers import Tokenizer, models

    core = Tokenizer(models.WordLevel({"end": 0, "?": 1}, unk_token="?"))
    template = "{% for message in messages %}{{ message.content }}end{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="end", chat_template=template
    ).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2, **sizes)).save_pretrained(folder)


def _busy_share(folder, max_staleness, streams):
    """Train with episodes that only wait. The time runs from the first one's start to the last one's end."""
    size, rng, numbers, spans = GROUPS * GROUP_SIZE, random.Random(0), itertools.count(), []
    slow = {step * size + rng.randrange(size) for step in range(STEPS)}
    init = BackgroundCollector.__init__

    def reward(_verdict):
        number, started = next(numbers), time.perf_counter()
        time.sleep(EPISODE_SECONDS * (10 if number in slow else 1))
        spans.append((started, time.perf_counter()))
        return number

    def choose(collector, *arguments):
        init(collector, *arguments)
        collector.streams = streams
        collector._jobs._max_workers = collector._jobs._max_workers if streams else 1

    task = {
        "repo": "example/a",
        "problem_statement": "Fix it.",
        "context_files": [{"path": "a", "text": "a\n"}],
    }
    task["patch"] = "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+b\n"
    with mock.patch.object(BackgroundCollector, "__init__", choose):
        rows = repairgym.train(
            [task | {"instance_id": f"a-{number}"} for number in range(4 * GROUPS)],
            model=folder / "model",
            out=folder / f"run-{max_staleness}-{streams}",
            steps=STEPS,
            config={
                "env": "repairgym/Patch-v0",
                "reward": reward,
                "mask_truncated": False,
                "max_new_tokens": 1,
            },
            tasks_per_step=GROUPS,
            group_size=GROUP_SIZE,
            workers=WORKERS,
            batch_size=WORKERS,
            max_staleness=max_staleness,
        ).metrics
    assert len(spans) == STEPS * size
    assert all(row.updated and row.staleness <= max_staleness for row in rows)
    starts, ends = zip(*spans, strict=True)
    return (sum(ends) - sum(starts)) / WORKERS / (max(ends) - min(starts))


def busy_workers(_task):
    """One of each step's episodes takes ten times as long as the others."""
    with tempfile.TemporaryDirectory() as name:
        _save_tiny_model((folder := Path(name)) / "model")
        arms = {"whole_steps": (1, False), "staleness_1": (1, True), "staleness_2": (2, True)}
        return {arm: _busy_share(folder, *settings) for arm, settings in arms.items()}


class Explorer(Policy):
    """Thinks for a lognormal number of tokens, looks at real files, and submits after 4 to 30 turns."""

    name = "explorer"

    def __init__(self, config):
        self.tokenizer, self._config = load_tokenizer(TOKENIZER), config
        self._chat = ChatEncoder(self.tokenizer, config, config.max_context)
        self.native_calls = self._chat.native_calls

    def act(self, episode):
        rng, prompt = random.Random(episode.turn_seed), self._chat.prompt(episode)
        most = episode.token_budget(self._config.max_new_tokens, self._config.max_context, len(prompt))
        path = (
            f"sqlparse/{rng.choice(['sql', 'lexer', 'keywords', 'engine/grouping', 'filters/reindent'])}.py"
        )
        name, arguments = rng.choice(
            [
                ("read", {"path": path}),
                ("bash", {"command": f"sed -n {rng.randint(1, 80)},+40p {path}"}),
                (
                    "bash",
                    {"command": f"grep -rn {rng.choice(['ttype', 'Parenthesis', 'flatten'])} sqlparse/*.py"},
                ),
            ]
        )
        if episode.turn >= random.Random(episode.seed).randint(4, 30):
            name, arguments = "submit", {}
        call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        thought = " think" * round(rng.lognormvariate(math.log(400), 0.8))
        ids = [*self.tokenizer.encode(f"{thought}\n{call}"), self.tokenizer.eos_token_id]
        is_cut, ids = len(ids) > most, ids[:most]
        return self._chat.reply(
            episode.tools, prompt, ids, [0.0] * len(ids), has_stop=not is_cut, cut_off=is_cut
        )


def long_episodes(task, episodes=64):
    one_gpu = TrainConfig.load(EXAMPLES / "one-gpu.toml")
    arms = {
        "defaults": TrainConfig(),
        "one_gpu": one_gpu,
        "eight_gpus": TrainConfig.load(EXAMPLES / "eight-gpus.toml"),
        "one_gpu_without_compaction": TrainConfig.load(one_gpu, compact=False),
    }
    figures = {}
    for arm, settings in arms.items():
        config = settings.for_episodes(backend="native", workers=2)
        run = repairgym.rollout(task, Explorer(config), samples=episodes, config=config)
        assert not any(x.error for x in run)
        figures[arm] = {
            "cut_short": fmean(x.truncated for x in run),
            "turns": fmean(len(x.turns) for x in run),
            "sequences": fmean(len(x.tokens) for x in run),
        }
    return figures


MEASURES = (busy_workers, long_episodes)
