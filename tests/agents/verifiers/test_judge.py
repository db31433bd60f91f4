import math
from types import SimpleNamespace

import pytest
import torch
from agents.scripted_server import Response, ScriptedServer, chat, error
from agents.tiny_model import CHATML, save_tiny_model, tiny_model, tiny_tokenizer
from rl.players import save_player

from repairgym import InputError, Trajectory
from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.inference.verifiers.interface import Candidate, run_verifier
from repairgym.inference.verifiers.judge import QUESTION, JudgePrompt
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.rl.config import TrainConfig
from repairgym.rl.offline.dataset import read_samples
from repairgym.rl.offline.methods import Encoder

PROBLEM = SimpleNamespace(problem_statement="add subtracts")
CALL = {"id": "1", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
MESSAGES = [
    {"role": "system", "content": "Tools."},
    {"role": "user", "content": "Fix add."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "first " + "x" * 2000 + " last"},
    {"role": "assistant", "content": "done"},
    {"role": "user", "content": "Submitted."},
]
CANDIDATE = Candidate("index 1a..2b 100644\n-a - b\n+a + b\n", messages=MESSAGES)
YES, NO = tiny_tokenizer().convert_tokens_to_ids(["Y", "N"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def listing(**chances):
    listed = [{"token": token.replace("_", " "), "logprob": math.log(x)} for token, x in chances.items()]
    answer = chat("Yes")
    answer.body["choices"][0]["logprobs"] = {"content": [{"top_logprobs": listed}]}
    return answer


def ask_server(script, candidates=(CANDIDATE,), **settings):
    with ScriptedServer(script) as server:
        judge = load_verifier("judge:openai:scripted", EpisodeConfig(base_url=server.url, **settings))
        return run_verifier(judge, PROBLEM, candidates), server.requests


def test_the_prompt_has_the_issue_the_steps_and_the_patch():
    text = JudgePrompt("unused", CANDIDATE).messages()[1]["content"]
    assert text.startswith("Issue:\nFix add.\n\nSteps:\nAgent:\n")
    assert '"command": "ls"' in text
    assert text.endswith(f" last\nAgent:\ndone\n\nPatch:\n-a - b\n+a + b\n\n{QUESTION}")
    bare = JudgePrompt("add subtracts", Candidate("")).messages()[1]["content"]
    assert bare == f"Issue:\nadd subtracts\n\nPatch:\n(nothing changed)\n\n{QUESTION}"


@pytest.mark.parametrize("max_context", [500, 8192])
def test_a_local_judge_scores_the_prompt_that_it_is_trained_on(model, max_context):
    fields = {"instance_id": "a", "policy": "p", "messages": MESSAGES, "patch": CANDIDATE.patch}
    episodes = [
        Trajectory(outcome="resolved", reward=1, **fields),
        Trajectory(outcome="unresolved", reward=0, **fields | {"instance_id": "b"}),
    ]
    encoder = Encoder(tiny_tokenizer(), max_context, EpisodeConfig(), source="")
    [yes], [no] = (encoder.verdict(x) for [x] in read_samples(episodes, TrainConfig(method="judge")).groups)
    assert (yes.ids[-1], no.ids[-1], list(yes.sampled_spans())) == (
        YES,
        NO,
        [(len(yes.ids) - 1, len(yes.ids))],
    )

    judge = load_verifier(f"judge:hf:{model}", EpisodeConfig(max_context=max_context))
    judge.close()
    result = run_verifier(judge, PROBLEM, [CANDIDATE])
    with torch.no_grad():
        chances = tiny_model()(torch.tensor([yes.ids[:-1]])).logits[0, -1].softmax(-1)
    assert result.scores[0] == pytest.approx((chances[YES] / (chances[YES] + chances[NO])).item(), abs=1e-5)
    assert result.prompt_tokens == len(yes.ids) - 1


def test_a_long_episode_loses_the_middle_of_its_longest_part():
    encoder = ChatEncoder(tiny_tokenizer())
    ids = JudgePrompt("", CANDIDATE).ids(encoder, 500)
    assert len(ids) == 499
    for kept in ("Fix add.", "first x", "x\n[...]\nx", "x last", "+a + b", QUESTION):
        assert kept in encoder.decode(ids)
    with pytest.raises(InputError, match="does not fit a context of 100"):
        JudgePrompt("", CANDIDATE).ids(encoder, 100)


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ({"Yes": 0.5, "No": 0.2, "_yes": 0.1, "Maybe": 0.05}, 0.75),
        ({"No": 0.6, "The": 0.2}, 0.25),
        ({"Yes": 0.99}, 0.99),
    ],
)
def test_a_server_s_log_probabilities_give_the_score(chances, expected):
    result, [request] = ask_server(lambda _: listing(**chances), temperature=0)
    assert (result.scores[0], result.prompt_tokens) == (pytest.approx(expected), 100)
    assert [request.body[key] for key in ("logprobs", "top_logprobs", "max_tokens", "temperature")] == [
        True,
        20,
        1,
        1,
    ]
    assert request.messages == JudgePrompt("", CANDIDATE).messages()


@pytest.mark.parametrize(
    ("answer", "reason", "failed"),
    [
        (chat("Yes"), "gives no log-probabilities", False),
        (error(400, "logprobs is not supported with this model"), "gives no log-probabilities", False),
        (listing(Well=0.9, The=0.1), "Neither Yes nor No", False),
        (error(400, "maximum context length is 10 tokens"), "shortest prompt", False),
        (error(503), "answered 503", True),
    ],
)
def test_a_judge_without_an_answer_abstains_and_says_why(answer, reason, failed):
    result, _ = ask_server(lambda _: answer, retry_timeout=0)
    assert (result.scores, result.failed) == ((None,), failed)
    assert reason in result.reasons[0]


def test_the_request_is_fitted_to_the_server_and_one_failure_spares_the_other_candidates():
    def script(request):
        text = request.messages[1]["content"]
        if request.body["top_logprobs"] > 5:
            return error(400, "top_logprobs must be at most 5")
        if len(text) > 800:
            return error(400, "maximum context length exceeded")
        return error(503) if "+broken" in text else listing(Yes=0.75, No=0.25)

    result, _ = ask_server(script, [CANDIDATE, Candidate("+broken")], retry_timeout=0)
    assert (result.scores, result.failed) == ((pytest.approx(0.75), None), True)


def test_vllm_gets_token_ids_that_fit_its_context(model):
    listed = {f"token_id:{YES}": math.log(0.1), f"token_id:{NO}": math.log(0.4), "token_id:7": math.log(0.5)}
    answer = Response({"choices": [{"logprobs": {"top_logprobs": [listed]}}]})
    with ScriptedServer(
        lambda _: answer, models=[{"id": "base", "root": model, "max_model_len": 500}]
    ) as server:
        judge = load_verifier("judge:vllm:base", EpisodeConfig(base_url=server.url))
        assert judge.score(PROBLEM, [CANDIDATE]) == [pytest.approx(0.2)]
    assert server.requests[0].body["prompt"] == JudgePrompt("", CANDIDATE).ids(
        ChatEncoder(tiny_tokenizer()), 500
    )


def test_a_judge_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(InputError, match="gives no log-probabilities"):
        load_verifier("judge:reference")
    with pytest.raises(InputError, match="cannot tell Yes from No"):
        load_verifier(f"judge:hf:{save_player(tmp_path)}")


@pytest.mark.parametrize(("opener", "closer"), [("<think>\n", "</think>"), ("[THINK]", "[/THINK]")])
def test_a_thought_that_the_template_opens_is_closed_before_the_answer(opener, closer):
    chat = ChatEncoder(tiny_tokenizer(CHATML.replace("assistant\n", f"assistant\n{opener}")))
    ids = JudgePrompt("", CANDIDATE).ids(chat, 1000)
    assert chat.decode(ids).endswith(f"assistant\n{opener}{closer}\n\n")
    assert len(ids) < 1000
