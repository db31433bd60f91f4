"""The offline methods through `train`: their data, and what they give back."""

import re
from types import SimpleNamespace

import pytest
import torch
from agents.tiny_model import sampled_ids, save_tiny_model, tiny_tokenizer
from rl.engine.batches import make_engine, plain_logprobs
from rl.players import logged, weights
from transformers import AutoModelForCausalLM

import repairgym
from repairgym import InputError, Trajectory
from repairgym.agents.chat import Transcriber
from repairgym.agents.config import EpisodeConfig
from repairgym.inference.verifiers.interface import Candidate
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.offline.dataset import OfflineSample, read_samples, siblings_in
from repairgym.rl.offline.methods import Encoder, Learner, prepare, with_advantages
from repairgym.trajectory import GIVEN, TokenSequence

from recorded import branched_episode

PROBLEM = SimpleNamespace(problem_statement="")


def played(*replies, resolved=False, **fields):
    messages = [{"role": "user", "content": "issue"}]
    for reply in replies:
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "ok"}]
    verdict = {"outcome": "resolved" if resolved else "unresolved", "reward": float(resolved)}
    own = {"instance_id": "a", "policy": "p", "messages": messages, "patch": f"+{replies[-1] * 8}\n"}
    return Trajectory(**own | verdict | fields)


GOOD, BAD, LOST = played("look", "fix", resolved=True), played("look", "zzz"), played("quit")
EPISODES = [x.model_copy(update={"sample": at}) for at, x in enumerate([GOOD, BAD, BAD, LOST])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def dataset_of(source, method, **settings):
    return read_samples(source, TrainConfig(method=method, **settings))


def last_replies(dataset):
    replies = [[[x for x in y.messages if x["role"] == "assistant"][-1] for y in z] for z in dataset.groups]
    return [[reply["content"] for reply in group] for group in replies]


def preference(folder):
    """ln π(good) − ln π(bad)."""
    loaded, transcriber = (
        AutoModelForCausalLM.from_pretrained(folder),
        Transcriber(tiny_tokenizer(), EpisodeConfig()),
    )
    good, bad = (plain_logprobs(loaded, *transcriber.encode(x.messages), 1).sum().item() for x in (GOOD, BAD))
    return good - bad


METHODS = ("judge", "dpo", "direct-advantage", "oreo", "ppm")
QUICK = [("dpo", 0), ("direct-advantage", 0), ("oreo", 2)]
CASES = [
    pytest.param(method, rank, marks=() if (method, rank) in QUICK else pytest.mark.thorough)
    for method in METHODS
    for rank in (0, 2)
]


@pytest.mark.parametrize(("method", "lora_rank"), CASES)
def test_a_method_learns_resumes_exactly_and_plugs_back_in(method, lora_rank, model, tmp_path, capfd):
    rates = {"learning_rate": 5e-3, "value_learning_rate": 5e-3}
    settings = {"model": model, "method": method, "lora_rank": lora_rank, "critic_steps": 12, **rates}
    settings |= {"steps": {"judge": 30, "oreo": 20}.get(method, 12), "save_every": 5}

    def interrupt(row):
        if row.step == 7 and not row.stage:
            raise KeyboardInterrupt

    capfd.readouterr()
    whole = repairgym.train(EPISODES, out=tmp_path / "whole", **settings)
    assert "it/s" not in capfd.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        repairgym.train(EPISODES, out=tmp_path / "parts", on_result=interrupt, **settings)
    taken = []
    resumed = repairgym.train(EPISODES, out=tmp_path / "parts", on_result=taken.append, **settings)
    assert taken[0].step == 6
    assert torch.equal(weights(whole.model), weights(resumed.model))
    rows = logged(tmp_path / "parts")
    assert [row["loss"] for row in rows] == [row.loss for row in whole.metrics]
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert (whole.value_model is None) == (method in ("judge", "dpo"))

    if method not in ("judge", "ppm"):
        assert preference(whole.model) > preference(model) + 1
    if method in ("dpo", "ppm"):
        assert (rows[0]["accuracy"], rows[-1]["accuracy"]) == (0, 1)
    if method != "dpo":
        specs = [
            f"value:{x.value_model}" if x.value_model else f"judge:hf:{x.model}" for x in (whole, resumed)
        ]
        candidates = [Candidate(x.patch, messages=x.messages) for x in (GOOD, BAD)]
        (good, bad), again = (load_verifier(spec).score(PROBLEM, candidates) for spec in specs)
        assert again == [good, bad]
        assert good > bad + 0.2


def test_episodes_that_begin_alike_share_their_steps():
    dataset = dataset_of(EPISODES, "direct-advantage")
    assert last_replies(dataset) == [["look", "quit"], ["fix", "zzz"]]
    assert [[step.times for step in steps] for steps in dataset.groups] == [[3, 1], [1, 2]]
    rates = [sample.values for [sample] in dataset.for_critic.groups]
    assert rates == [{1: 0}, {1: pytest.approx(1 / 3), 2: 1}, {2: 0}]
    assert last_replies(dataset_of(EPISODES, "ppm")) == [["fix", "zzz"]]
    assert last_replies(dataset_of(EPISODES, "ppm", min_margin=0.3)) == [["look", "quit"], ["fix", "zzz"]]


def test_a_step_s_advantage_is_the_critic_s_value_less_its_siblings_and_only_its_reply_is_trained(
    model, tmp_path
):
    settings = {"method": "direct-advantage", "critic_steps": 3, "value_learning_rate": 0.01}
    result = repairgym.train(EPISODES, model=model, out=tmp_path, steps=1, **settings)
    steps = [Candidate("", messages=GOOD.messages[:3], finished=False)]
    steps += [Candidate("", messages=x.messages) for x in (LOST, GOOD, BAD)]
    look, lost, good, bad = load_verifier(f"value:{tmp_path}").score(PROBLEM, steps)
    expected = (
        [(look - lost) / 4] * 3 + [(lost - look) * 3 / 4, (good - bad) * 2 / 3] + [(bad - good) / 3] * 2
    )
    # The policy is still its reference, so each ℓ is 0.
    assert result.metrics[0].loss == pytest.approx(sum((x / 0.01) ** 2 / 2 for x in expected) / 7, rel=1e-3)

    config = TrainConfig(**settings)
    critic = Learner(
        Engine.load_value_model(str(result.value_model), config.for_value_model(), "logit"), 1000
    )
    groups, _ = prepare(with_advantages(read_samples(EPISODES, config), critic, config), [critic], config)
    assert [x.weight for [x] in groups] == pytest.approx(expected, abs=1e-5)
    trained = [tiny_tokenizer().decode(sampled_ids(*x.sequences)[:-1]) for [x] in groups]
    assert trained == ["look"] * 3 + ["quit", "fix", "zzz", "zzz"]


def test_a_step_is_trained_as_sampled_unless_another_tokenizer_made_its_ids():
    tokenizer = tiny_tokenizer()
    encoder = Encoder(tokenizer, 1000, EpisodeConfig(), source="")
    episode = played("look", "ab", resolved=True)
    [merged] = Transcriber(tokenizer, EpisodeConfig()).encode(episode.messages)
    apart = [*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id]
    for shift, expected in ((0, apart), (1, merged.ids[-2:])):
        ids = [token + shift for token in merged.ids[:-2] + apart]
        tokens = [TokenSequence(ids=ids, loss_mask=[*merged.loss_mask, 1], logprobs=[0.0] * len(ids))]
        *_, [step] = siblings_in([episode.model_copy(update={"tokens": tokens})])
        [sequence] = encoder.last_reply(OfflineSample.of_step(step))
        assert (sequence.ids, sampled_ids(sequence)) == (merged.ids[:-2] + expected, expected)


def test_dpo_rejects_each_worse_episode_once_within_its_own_prompt():
    elsewhere = BAD.model_copy(update={"messages": [{"role": "user", "content": "other"}, *BAD.messages[1:]]})
    episodes = [*EPISODES, played("mend", resolved=True), played("near", reward=0.6), elsewhere]
    assert last_replies(dataset_of(episodes, "dpo")) == [["fix", "zzz"], ["mend", "quit"]]
    assert len(dataset_of(episodes, "dpo", min_margin=0.1).groups) == 3


BRANCHED = [branched_episode(0, patch="+a\n"), branched_episode(1, 0.0, patch="+b\n")]


def trained_on(source, method):
    """The replies that carry loss, for each example of each group."""
    config, decode = TrainConfig(method=method), tiny_tokenizer().decode
    groups, _ = prepare(read_samples(source, config), [Learner(make_engine(), 10_000)], config)
    return [
        [[decode(x.ids[a : b - 1]) for x in each.sequences for a, b in x.sampled_spans()] for each in group]
        for group in groups
    ]


@pytest.mark.parametrize("is_exported", [False, True])
def test_an_episode_with_several_conversations_is_one_whole_example(is_exported, tmp_path):
    source = repairgym.export(BRANCHED, out=tmp_path / "x.jsonl").files["train"] if is_exported else BRANCHED
    good, bad = ([f"{x}{n}" for x in ("look", "edit", "review", "finish")] for n in (0, 1))
    assert trained_on(source, "sft") == [[good]]
    assert trained_on(source, "dpo") == [[good, bad]]
    judged = [
        [x["content"] for x in y.messages if x["role"] == "assistant"]
        for [y] in dataset_of(source, "judge").groups
    ]
    assert judged == [good, bad]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_fork_is_trained_as_sampled_unless_another_tokenizer_made_the_ids(shift):
    tokenizer, forked = tiny_tokenizer(), [GOOD.messages[0], GOOD.messages[1] | GIVEN, *played("ab").messages]
    transcriber = Transcriber(tokenizer, EpisodeConfig())
    [main], [fork] = transcriber.encode(GOOD.messages), transcriber.encode(forked)
    apart = [*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id]
    tokens = [
        TokenSequence(ids=[x + shift for x in ids], loss_mask=mask, logprobs=[0.0] * len(ids))
        for ids, mask in ((main.ids, main.loss_mask), (fork.ids[:-2] + apart, [*fork.loss_mask, 1]))
    ]
    episode = played(
        "look", "fix", tokens=tokens, further_conversations=[{"messages": forked, "sequences": 1}]
    )
    _, trained = Encoder(tokenizer, 1000, EpisodeConfig(), source="").replies(
        OfflineSample.of_episode(episode)
    )
    assert sampled_ids(trained) == (fork.ids[-2:] if shift else apart)


@pytest.mark.parametrize("method", ["oreo", "direct-advantage", "ppm"])
def test_a_method_that_values_steps_leaves_out_an_episode_with_several_conversations(method, caplog):
    assert list(dataset_of([*EPISODES, *BRANCHED], method).groups) == list(
        dataset_of(EPISODES, method).groups
    )
    assert "2 with several conversations" in caplog.text
    with pytest.raises(
        InputError, match=r"no episode is left.*2 with several conversations.*sft, dpo and judge"
    ):
        dataset_of(BRANCHED, method)


@pytest.mark.parametrize("lost", [0, 2])
def test_only_sft_learns_from_an_episode_whose_rows_are_not_all_there(lost, tmp_path):
    file = repairgym.export(BRANCHED, out=tmp_path / "x.jsonl").files["train"]
    file.write_bytes(b"".join(x for at, x in enumerate(file.read_bytes().splitlines(True)) if at % 3 != lost))
    assert trained_on(file, "sft") == [[["look0", "edit0", "review0"] if lost else ["review0", "finish0"]]]
    with pytest.raises(InputError, match=r"2 whose rows are not all together.*Sort the rows"):
        dataset_of(file, "dpo")


def test_a_reply_in_the_prompt_is_no_step(model, tmp_path):
    shown = [GOOD.messages[0], {"role": "assistant", "content": "example"} | GIVEN]
    episodes = [x.model_copy(update={"messages": shown + x.messages}) for x in EPISODES]
    dataset = dataset_of(episodes, "direct-advantage")
    assert last_replies(dataset) == [["look", "quit"], ["fix", "zzz"]]
    encoder = Encoder(tiny_tokenizer(), 1000, EpisodeConfig(), source="")
    assert tiny_tokenizer().decode(sampled_ids(*encoder.last_reply(dataset.groups[1][0]))[:-1]) == "fix"
    assert repairgym.train(episodes, model=model, out=tmp_path, method="oreo", steps=1).metrics[0].updated


def test_a_judge_sees_both_verdicts_equally_often():
    config = TrainConfig(method="judge")
    groups, _ = prepare(
        read_samples([*EPISODES, played("x")], config), [Learner(make_engine(), 1000)], config
    )
    assert sorted(tiny_tokenizer().decode(sampled_ids(*x.sequences)) for [x] in groups) == list("NNNYYY")


def test_a_state_beyond_the_context_is_cut_as_it_is_for_scoring():
    [[sample], _] = dataset_of([played("x" * 40, "y" * 40, resolved=True), LOST], "oreo").groups
    [whole] = Encoder(tiny_tokenizer(), 1000, EpisodeConfig(), source="").states(sample)
    ends = [start for start, _ in whole.sampled_spans()]
    shared, cut = Encoder(tiny_tokenizer(), 100, EpisodeConfig(), source="").states(sample)
    assert [start for start, _ in shared.sampled_spans()] == ends[:2]
    assert cut.ids[:-1] == whole.ids[:50] + whole.ids[-51:-1]


ONLY_TOKENS = [
    x.model_copy(
        update={"messages": [], "tokens": [TokenSequence(ids=[1, at], loss_mask=[0, 1], logprobs=[0, 0])]}
    )
    for at, x in enumerate([GOOD, BAD])
]


@pytest.mark.parametrize(
    ("method", "episodes", "message"),
    [
        ("judge", [BAD, LOST], "both verdicts, but 0 of 2"),
        ("judge", [GOOD, played("x", outcome="untested")], "both verdicts, but 1 of 1"),
        ("judge", [x.model_copy(update={"patch": ""}) for x in EPISODES], "no episode has one"),
        ("dpo", [GOOD, played("x", instance_id="b")], "there are no pairs"),
        ("dpo", [GOOD, played("x", outcome="error", reward=None)], "there are no pairs"),
        ("ppm", [BAD, LOST], "there are no pairs"),
        ("ppm", [GOOD, played("x", outcome="error", reward=None)], "there are no pairs"),
        ("ppm", [GOOD, played("look", "x", outcome="untested")], "there are no pairs"),
        ("direct-advantage", [GOOD, GOOD], "there is no tree"),
        ("direct-advantage", [BAD, LOST], "every step has the success rate 0"),
        ("oreo", [BAD, LOST], "every episode has the reward 0"),
        ("oreo", [], "it is empty"),
        *((method, ONLY_TOKENS, "a tokens export has none") for method in ("judge", "oreo", "ppm")),
        *((method, [played("x", resolved=True, log_only=True), BAD], "trust_logs") for method in METHODS),
    ],
)
def test_data_that_cannot_train_a_method_is_refused(method, episodes, message, model, tmp_path):
    with pytest.raises(InputError, match=message):
        repairgym.train(episodes, model=model, out=tmp_path / "out", method=method)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def searched(toy_task, player, tmp_path_factory):
    out = tmp_path_factory.mktemp("searched")
    settings = {"backend": "native", "system_prompt": "Fix it.", "max_steps": 2, "max_new_tokens": 1}
    search = {
        "search": "best-of-n",
        "search_budget": 32,
        "verifier": lambda _, candidates: [0.5] * len(candidates),
    }
    repairgym.rollout(toy_task, f"hf:{player}", out=out, **settings, **search)
    return out


@pytest.mark.parametrize(
    ("method", "format"),
    [
        ("judge", "messages"),
        ("oreo", "messages"),
        ("dpo", "messages"),
        ("direct-advantage", "step-values"),
        ("ppm", "step-values"),
        ("ppm", "step-preferences"),
    ],
)
def test_an_export_gives_the_same_samples_as_its_search(method, format, searched, tmp_path):
    file = tmp_path / "export.jsonl"
    repairgym.export(searched, format=format, out=file, **{"all_paths": True} if format == "messages" else {})
    run, export = (
        [[x._replace(tokens=[]) if format == "messages" else x for x in group] for group in dataset.groups]
        for dataset in (dataset_of(searched, method), dataset_of(file, method))
    )
    assert len(run) > 1
    assert export == run


@pytest.mark.parametrize(
    ("method", "format"), [("direct-advantage", "step-values"), ("ppm", "step-preferences")]
)
def test_steps_whose_values_rest_on_a_log_need_trust(method, format, searched, tmp_path):
    repairgym.export(searched, format=format, out=(file := tmp_path / "export.jsonl"))
    file.write_text(re.sub(r'log_only": ?false', 'log_only": true', file.read_text()))
    with pytest.raises(InputError, match="trust_logs"):
        dataset_of(file, method)
    assert dataset_of(file, method, trust_logs=True).groups


@pytest.mark.parametrize("format", ["preference", "tokens"])
def test_dpo_takes_pairs_or_token_ids(format, searched, player, tmp_path):
    repairgym.export(searched, format=format, out=tmp_path / "export.jsonl", all_paths=True)
    [row] = repairgym.train(
        tmp_path / "export.jsonl", model=player, out=tmp_path / "out", method="dpo", steps=1
    ).metrics
    assert row.loss == pytest.approx(0.6931, abs=1e-3)
