"""What holds for every policy. Behind each is a model that says what the test scripts."""

import asyncio
from contextlib import ExitStack

import pytest
from agents.scripted_server import ScriptedServer, chat, completion
from agents.tiny_model import CHATML, dictate, save_tiny_model, tiny_tokenizer

from repairgym.actions import parse_action
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient
from repairgym.agents.loop import play_episode
from repairgym.agents.policy import Reply
from repairgym.agents.replay import play_again
from repairgym.agents.specs import load_policy

TOUCH, SUBMIT = "```sh\necho x=1 >a.py\n```", "```sh\nsubmit\n```"
TOKENIZER = tiny_tokenizer()
END = TOKENIZER.eos_token_id


def spoken(text, limit):
    return [*TOKENIZER.encode(text), END][:limit]


def length_of(messages):
    return sum(len(message["content"] or "") + 10 for message in messages)


def answer_in_tokens(text, request):
    ids = spoken(text, request.body["max_tokens"])
    return completion(ids, finish_reason="stop" if ids[-1] == END else "length")


def answer_in_chat(text, request):
    ids = spoken(text, request.body["max_tokens"])
    tokens = (length_of(request.messages), len(ids))
    if ids[-1] != END:
        return chat(TOKENIZER.decode(ids), finish_reason="length", tokens=tokens)
    if "tools" in request.body:
        return chat(calls=[(call.name, call.arguments) for call in parse_action(text)], tokens=tokens)
    return chat(text, tokens=tokens)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["hf", "vllm", "openai-native", "openai-text", "function"])
def scripted(request, model_folder):
    """Makes a policy that gives these replies in turn, and its config."""
    kind, _, tool_calls = request.param.partition("-")

    def make(*replies, **settings):
        left = list(replies)
        settings = {
            "system_prompt": "Fix it.",
            "backend": "native",
            "tool_calls": tool_calls or None,
            **settings,
        }

        def function(episode):
            length = length_of(episode.messages)
            ids = spoken(left.pop(0), episode.token_budget(config.max_new_tokens, config.max_context, length))
            text = TOKENIZER.decode(ids, skip_special_tokens=True)
            return Reply(text, cut_off=ids[-1] != END, prompt_tokens=length, sampled_tokens=len(ids))

        if kind in ("vllm", "openai"):
            answer = answer_in_tokens if kind == "vllm" else answer_in_chat
            models = [{"id": "tiny", "root": model_folder}]
            server = ScriptedServer(lambda request: answer(left.pop(0), request), models=models)
            settings["base_url"] = stack.enter_context(server).url
        config = EpisodeConfig(**settings)
        policy = load_policy(
            {"hf": f"hf:{model_folder}", "function": function}.get(kind, f"{kind}:tiny"), [], config
        )
        if kind == "hf":
            dictate(
                policy.model, [token for text in replies for token in spoken(text, config.max_new_tokens)]
            )
        return policy, config

    with ExitStack() as stack:
        yield make


def play(task, policy, config):
    async def main():
        try:
            return await play_episode(task, 0, policy, config, on_turn=seen.append)
        finally:
            await policy.aclose()

    seen = []
    trajectory = asyncio.run(main())
    assert seen == trajectory.turns
    return trajectory


def test_an_episode_is_recorded_and_the_policy_outlives_its_event_loop(scripted, toy_task):
    policy, config = scripted(TOUCH, SUBMIT, SUBMIT)
    trajectory = play(toy_task, policy, config)
    assert (trajectory.outcome, trajectory.stop_reason, trajectory.truncated) == (
        "unresolved",
        "submit",
        False,
    )
    assert "+x=1" in trajectory.patch
    assert [call["name"] for turn in trajectory.turns for call in turn.calls] == ["bash", "submit"]
    assert [parse_action(each.action) for each in trajectory.exchanges()] == [
        parse_action(TOUCH),
        parse_action(SUBMIT),
    ]
    first, second = trajectory.turns
    assert 0 < first.prompt_tokens < second.prompt_tokens
    assert trajectory.sampled_tokens == len(TOUCH) + len(SUBMIT) + 2
    for sequence in trajectory.tokens:
        assert (sum(sequence.loss_mask), len(trajectory.tokens)) == (trajectory.sampled_tokens, 1)
    assert type(trajectory).model_validate_json(trajectory.model_dump_json()) == trajectory

    policy.version = 7
    assert play(toy_task, policy, config).policy_version == 7


def test_a_reply_that_is_cut_off_is_explained_and_the_episode_goes_on(scripted, toy_task):
    trajectory = play(toy_task, *scripted(TOUCH, SUBMIT, max_new_tokens=len(SUBMIT) + 1))
    assert [turn.cut_off for turn in trajectory.turns] == [True, False]
    assert "cut off" in trajectory.messages[3]["content"]
    assert (trajectory.outcome, trajectory.stop_reason) == ("empty_patch", "submit")


def test_the_token_budget_is_exact_and_the_work_so_far_is_graded(scripted, toy_task):
    trajectory = play(toy_task, *scripted(TOUCH, TOUCH, max_episode_tokens=len(TOUCH) + 5))
    assert (trajectory.stop_reason, trajectory.truncated) == ("max_episode_tokens", True)
    assert (trajectory.sampled_tokens, trajectory.outcome) == (len(TOUCH) + 5, "unresolved")


def test_a_full_context_ends_the_episode_and_the_work_so_far_is_graded(scripted, toy_task):
    loud = "```sh\necho x=1 >a.py; seq 999\n```"
    trajectory = play(toy_task, *scripted(*[loud] * 5, max_context=1000, compact=False))
    assert (trajectory.stop_reason, trajectory.truncated) == ("context_full", True)
    assert trajectory.outcome == "unresolved"


def test_one_off_questions_are_answered(scripted):
    with LLMClient(*scripted("<think>Hm.</think>\nYes.", "No.")) as asker:
        assert asker.ask([{"role": "user", "content": "Well? \udc80"}], seed=1) == "Yes."
        asker.close()
        assert asker.ask([{"role": "user", "content": "Sure?"}], seed=2) == "No."


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_reply_that_is_cut_off_runs_only_after_the_thought_that_the_template_opened(
    scripted, toy_task, is_closed
):
    text = f"So</think>\n{TOUCH}\n" if is_closed else f"Perhaps\n{TOUCH}\n"
    policy, config = scripted(*[text + "Or " * 20] * 2, max_new_tokens=len(text) + 9, max_steps=1)
    if policy.tokenizer is not None:
        policy.tokenizer.chat_template = CHATML.replace("assistant\n", "assistant\n<think>\n")
    trajectory = play(toy_task, policy, config)
    assert bool(trajectory.patch) == is_closed != ("cut off" in trajectory.messages[-1]["content"])
    assert play_again(trajectory, toy_task, config).patch == trajectory.patch
    with LLMClient(policy, config) as asker:
        assert (TOUCH in asker.ask([{"role": "user", "content": "Well?"}], seed=1)) == is_closed


def test_a_whole_call_before_the_cut_runs_where_the_prompt_shows_no_thought(scripted, toy_task):
    policy, config = scripted(TOUCH + "\nOr" * 20, max_new_tokens=len(TOUCH) + 9, max_steps=1)
    assert bool(play(toy_task, policy, config).patch) == (policy.tokenizer is not None)
