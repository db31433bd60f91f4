"""What batching and the KV cache are worth to `hf:`."""

import asyncio
import time

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import Episode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARMS = {
    "one_at_a_time": {"batch_size": 1, "kv_cache_mb": 0},
    "cached": {"batch_size": 1},
    "batched_and_cached": {},
}


async def _sampled_tokens(policy, statement, episodes, turns):
    async def play(seed):
        episode, observation = Episode("task", seed=seed), statement
        for turn in range(turns):
            episode.messages.append({"role": "user", "content": observation})
            episode.add_reply(await policy.act(episode))
            observation = f"tests/test_parse.py::test_{seed}_{turn} failed. Look at the file, and try again."
        return sum(episode.tokens[0].loss_mask)

    return sum(await asyncio.gather(*map(play, range(episodes))))


def sampling(task, episodes=8, turns=2, reply_tokens=16, model=MODEL):
    """A group of episodes on one task's statement, without sandboxes. Reading prompts is part of the time."""
    from repairgym.agents.hf import HFPolicy
    from repairgym.agents.models import load_model

    weights, tokenizer = load_model(model, None)
    statement = tokenizer.decode(tokenizer.encode(task.problem_statement)[:200])
    figures = {}
    for arm, settings in {"warm_up": {}, **ARMS}.items():
        policy = HFPolicy(
            weights, tokenizer, EpisodeConfig(max_new_tokens=reply_tokens, **settings), name=arm
        )
        started = time.perf_counter()
        tokens = asyncio.run(
            _sampled_tokens(policy, statement, *((episodes, turns) if arm in ARMS else (1, 1)))
        )
        if arm in ARMS:
            figures[arm] = {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - started)}
    return figures


MEASURES = (sampling,)
