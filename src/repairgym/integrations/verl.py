"""Gives verl a multi-turn agent loop, which is our own loop with verl's servers as its policy."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.errors import InputError, PolicyError, RepairGymError
from repairgym.integrations.convert import task_of
from repairgym.rollouts import play_with_retries
from repairgym.trajectory import Trajectory


class RepairAgentLoop:
    """Plays one episode. verl makes it from the `_target_` of an entry in its `agent_loop_config_path`.

    That entry's `config` holds settings of `rollout`, as a mapping or the path of a TOML file. verl's own
    settings decide how tokens are sampled, and how many fit.
    """

    def __init__(
        self,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        data_config: Any = None,
        config: Mapping[str, Any] | str | None = None,
        **_: Any,
    ) -> None:
        self._servers, self._tokenizer = server_manager, tokenizer
        self._rollout = trainer_config.config.actor_rollout_ref.rollout
        self._config = EpisodeConfig.load(_plain(config))
        if self._config.rewrite_history or self._config.compact:
            raise InputError(
                "verl trains on one sequence for each episode. Remove `rewrite_history` and `compact`."
            )
        options = _plain(data_config.config.get("apply_chat_template_kwargs")) if data_config else None
        self._config = EpisodeConfig.load(self._config, compact=False, template_options=options or None)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """Play the row's task, and give verl's `AgentLoopOutput`. An episode with no verdict raises."""
        from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

        policy = _ServedPolicy(self._servers, self._tokenizer, sampling_params, self._rollout, self._config)
        episode = (await play_with_retries(task_of(row), 0, policy, self._config)).trajectory
        if episode.reward is None:
            raise RepairGymError(f"{episode.instance_id}: the episode has no reward. {episode.error}")
        return AgentLoopOutput(**_output(episode, policy, self._rollout.prompt_length))


class _ServedPolicy(Policy):
    name = "verl"

    def __init__(
        self, servers: Any, tokenizer: Any, sampling: dict[str, Any], rollout: Any, config: EpisodeConfig
    ) -> None:
        self._servers, self.tokenizer, self._sampling = servers, tokenizer, sampling
        self._rollout, self._config, self._chat = rollout, config, ChatEncoder(tokenizer, config)
        self.native_calls = self._chat.native_calls
        self.has_logprobs = True
        self.server_facts: dict[str, Any] = {}

    async def act(self, episode: Episode) -> Reply:
        prompt = self._chat.prompt(episode)
        if not episode.tokens:
            self.server_facts = {}
            # One id keeps the episode on one server, whose cache holds its prefix.
            episode.state.update(request_id=uuid.uuid4().hex, most_tokens=self._most_tokens(len(prompt)))
            self._chat = ChatEncoder(self.tokenizer, self._config, episode.state["most_tokens"])
            if len(prompt) >= episode.state["most_tokens"]:
                raise InputError(
                    f"The first prompt has {len(prompt)} tokens, which leaves no room for a reply. "
                    "Raise verl's `max_prompt_length`."
                )
        max_tokens = episode.token_budget(
            self._config.max_new_tokens, episode.state["most_tokens"], len(prompt)
        )
        output = await self._servers.generate(
            request_id=episode.state["request_id"],
            prompt_ids=list(prompt),
            sampling_params={**self._sampling, "max_tokens": max_tokens},
        )
        if output.stop_reason == "aborted" or not output.token_ids:
            raise PolicyError("verl's server gave up on a reply.")
        self._note(output)
        ids = list(output.token_ids[:max_tokens])
        last = self.tokenizer.added_tokens_decoder.get(ids[-1])
        has_stop_token = bool(last and last.special)
        logprobs = list(output.log_probs or [0.0] * len(ids))[:max_tokens]
        cut_off = len(ids) == max_tokens and not has_stop_token
        return self._chat.reply(
            episode.tools, prompt, ids, logprobs, has_stop=has_stop_token, cut_off=cut_off
        )

    def _most_tokens(self, first_prompt: int) -> int:
        rollout = self._rollout
        most: int = min(first_prompt, rollout.prompt_length) + rollout.response_length
        return min(most, getattr(rollout, "max_model_len", None) or most)

    def _note(self, output: Any) -> None:
        """Record the oldest and newest weights that the episode used, by which verl judges staleness."""
        self.has_logprobs &= bool(output.log_probs)
        facts = dict(getattr(output, "extra_fields", None) or {})
        self.server_facts = facts | self.server_facts
        if facts.get("max_global_steps") is not None:
            self.server_facts["max_global_steps"] = facts["max_global_steps"]


def _output(episode: Trajectory, policy: _ServedPolicy, prompt_length: int) -> dict[str, Any]:
    [sequence] = episode.tokens
    # What does not fit verl's prompt opens the response, masked. verl's own loops would cut it off.
    start = min(sequence.loss_mask.index(1), prompt_length)
    scores = {"resolved": float(episode.resolved), "similarity": episode.similarity or 0.0}
    return {
        "prompt_ids": sequence.ids[:start],
        "response_ids": sequence.ids[start:],
        "response_mask": sequence.loss_mask[start:],
        "response_logprobs": sequence.logprobs[start:] if policy.has_logprobs else None,
        "reward_score": episode.reward,
        "num_turns": 2 * len(episode.turns),
        "metrics": {
            "generate_sequences": episode.timings["policy"],
            "tool_calls": episode.timings["env"],
            "compute_score": episode.timings["grading"],
        },
        "extra_fields": policy.server_facts
        | {"turn_scores": [], "tool_rewards": [], "reward_extra_info": scores}
        | {"outcome": episode.outcome, "episode_stop_reason": episode.stop_reason},
    }


def _plain(value: Any) -> Any:
    """Convert Hydra's own containers to dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
