"""The vote, calling verifiers, and choosing by their scores."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest

import repairgym
from repairgym.agents.llm import count_tokens
from repairgym.agents.policy import Reply
from repairgym.harness.evaluation.report import mean_difference
from repairgym.harness.problem import problem_of
from repairgym.inference.selection import measure
from repairgym.inference.verifiers.interface import Abstention, Candidate, run_verifier
from repairgym.inference.verifiers.ranking import Stage, normal_form, rank
from repairgym.inference.verifiers.specs import load_verifier, stages_of

from projects import BUGGY, FIXED, diff

CALC = "calc/__init__.py"
STALE = diff({CALC: "a\n"}, {CALC: "b\n"})
VOTE = Stage(load_verifier("vote"))


@pytest.fixture(scope="module")
def problem(toy_task):
    return problem_of(toy_task)


def numbered(*numbers):
    return [Candidate(diff({CALC: f"{FIXED}NUMBER = {number}\n"})) for number in numbers]


def giving(scores, **options):
    """A stage that scores candidate n of `numbered` as `scores[n]`."""

    def score(_, candidates):
        return [scores[int(x.patch.rpartition("NUMBER = ")[2])] for x in candidates]

    return Stage(load_verifier(score), **options)


def test_the_vote_ignores_all_but_the_code(problem):
    two = diff({CALC: FIXED}), diff({"calc/more.py": "x = 1\n"})
    assert normal_form(problem, two[0] + two[1]) == normal_form(problem, two[1] + two[0])
    same = [
        diff({CALC: FIXED}),
        diff({CALC: FIXED.replace("a + b", "a+b  # plus\n\n    # so there")}),
        diff({CALC: FIXED.replace("a + b", "a + \\\n  b").replace("    return a", "\treturn a")}),
        f"--- a/{CALC}\n+++ b/{CALC}\n@@ -5 +5 @@\n-    return a - b\n+    return a + b\n",
        diff({CALC: FIXED, "reproduce.py": "import calc\n", "tests/test_new.py": "x = 1\n"}),
    ]
    assert len({normal_form(problem, patch) for patch in same}) == 1


def test_the_vote_tells_code_apart(problem):
    endings = [
        *("", 'x = " \\n"', 'x = "  \\n"', 'x = "# a"', 'x = "# b"', "def f(:", "def g(:"),
        *("if x:\n    y\n    z", "if x:\n    y\nz", "x\n-y", "x-y", "import extra"),
    ]
    patches = [diff({CALC: f"{FIXED}{ending}\n"}) for ending in endings]
    patches += [diff({CALC: f"{FIXED}import extra\n", "extra.py": text}) for text in ("x = 1\n", "x = 2\n")]
    patches += [diff({CALC: FIXED, "README.md": text}) for text in (None, "", "other\n")]
    assert len({normal_form(problem, patch) for patch in patches} - {""}) == len(patches)


def test_the_vote_reads_go(problem):
    code = 'package a\n\nfunc f() string {{ return{0}"{1}\\n" }}{2}\n'
    spellings = [(" ", " ", ""), ("   ", " ", " // so"), (" ", "  ", "")]
    plain, same, other = (normal_form(problem, diff({"pack/a.go": code.format(*x)})) for x in spellings)
    assert plain == same != other
    helpers = (diff({CALC: FIXED, "helper.go": code.format(*x)}) for x in spellings[1:])
    assert len({normal_form(problem, patch) for patch in helpers}) == 2


def test_comments_and_blank_lines_anywhere_change_no_vote(problem):
    draw = random.Random(0)
    for _ in range(50):
        lines = FIXED.splitlines()
        for _ in range(5):
            at = draw.randrange(len(lines))
            lines[at] += draw.choice(["  # a", "  ", "\n", "\n# b", "\n            # c"])
        patch = diff({CALC: "\n".join(lines) + "\n"})
        assert normal_form(problem, patch) == normal_form(problem, diff({CALC: FIXED}))


def test_votes_are_weighed_and_flawed_patches_have_none(problem):
    one, two = numbered(1, 2)
    candidates = [one, one, Candidate(two.patch, count=6), Candidate(""), Candidate(""), Candidate(STALE)]
    assert VOTE.verifier.score(problem, candidates) == [0.25, 0.25, 0.75, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "scores", "reason"),
    [
        (lambda: 1 / 0, (None, None), "ZeroDivisionError: division by zero"),
        (lambda: [1], (None, None), "It gave 1 scores for 2 candidates"),
        (lambda: 0.5, (None, None), "It returned float"),
        (lambda: {0: 1, 1: 1}, (None, None), "It returned dict"),
        (lambda: [float("nan"), True], (None, 1.0), "The score is nan"),
        (lambda: [1.5, 0], (None, 0.0), "The score is 1.5"),
        (lambda: ["1", 0.5], (None, 0.5), "The score is '1'"),
    ],
)
def test_a_verifier_that_fails_abstains(problem, answer, scores, reason):
    def score(*_):
        count_tokens(Reply("", prompt_ids=[1, 2, 3], sampled_tokens=2))
        return answer()

    opinion = run_verifier(load_verifier(score), problem, numbered(0, 1))
    assert (opinion.scores, opinion.failed) == (scores, True)
    assert reason in opinion.reasons[0]
    assert (opinion.prompt_tokens, opinion.sampled_tokens) == (3, 2)


def test_a_reason_holds_no_key_even_where_it_is_cut(problem, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key := "hunter2-hunter2")
    refusals = load_verifier(lambda *_: [Abstention(f"Refused {key}"), Abstention("." * 490 + key)])
    assert run_verifier(refusals, problem, numbered(0, 1)).reasons == (
        "Refused [hidden]",
        "." * 490 + "[hidden]",
    )


def test_an_abstention_neither_helps_nor_harms(problem):
    first = giving([0.9, Abstention("unsure"), 0.1])
    assert rank(problem, numbered(0, 1, 2), [first, giving([0.5, 0.6, 1])]).tied == [1]
    ranking = rank(problem, numbered(0, 1, 2), [first, giving([0.6, 0.5, 1])])
    assert ranking.tied == [0]
    assert (ranking.rounds[0].opinion.reasons, ranking.rounds[0].opinion.failed) == (
        ("", "unsure", ""),
        False,
    )


def test_flawed_patches_lose_whatever_the_scores(problem):
    hostile = [Stage(load_verifier(lambda _, given: [float("NUMBER" not in x.patch) for x in given])), VOTE]
    void = [Candidate(""), Candidate(""), Candidate(STALE), Candidate(STALE), Candidate("no patch")]
    idle = [Candidate(diff({CALC: BUGGY + "# done\n"})), Candidate(diff({"tests/test_calc.py": None}))]
    assert rank(problem, void + idle + numbered(0, 1), hostile).tied == [7, 8]
    assert rank(problem, void + idle, hostile).tied == [5, 6]
    assert rank(problem, void, hostile).tied == [0, 1, 2, 3, 4]


def test_a_new_file_at_the_root_is_a_fix_only_if_the_issue_names_it(problem):
    patch = diff({"shapes.py": "x = 1\n"})
    assert rank(problem, [Candidate(patch), *numbered(0)], []).tied == [1]
    for statement in ("shapes.py is missing.", "`import shapes` fails."):
        assert normal_form(replace(problem, problem_statement=statement), patch)


def test_ties_are_fair_and_do_not_depend_on_order(problem):
    candidates, winners = numbered(0, 0, 1, 2), Counter()
    for seed in range(200):
        [patch] = {x[rank(problem, x, [], seed).best].patch for x in (candidates, candidates[::-1])}
        winners[patch] += 1
    counts = [winners[x.patch] for x in candidates[1:]]
    assert 80 < counts[0] < 120
    assert min(counts) > 30


def test_hybrid_takes_the_best_tested_of_the_judges_better_half(problem):
    judge = giving([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]).verifier
    stages = stages_of("hybrid", None, judge)
    assert [x.verifier.name for x in stages[1::2]] == ["regression:30", "vote"]
    stages[1] = giving([1, 1, 1, 1, 0.5, 0.5, 0.2, 0.2])
    ranking = rank(problem, numbered(*range(8)), stages)
    assert ranking.tied == [5]
    assert len(ranking.opinions) == 3
    assert ranking.finalists([2, 3, 6, 7]) == [3]


def test_the_vote_and_costly_stages_count_only_those_still_in_the_running(problem):
    tests, costly = giving([0, 1, 1]), giving([1, 1, 1], finalists_only=True)
    ranking = rank(problem, numbered(0, 0, 0, 1, 2, 2), [tests, costly, VOTE])
    assert ranking.tied == [4, 5]
    assert ranking.rounds[1].asked == (3, 4, 5)
    assert rank(problem, numbered(1, 1), [tests, VOTE]).rounds == ()


def test_best_at_k_is_what_choosing_from_each_subset_gives(problem):
    numbers, good = [0, 0, 1, 2, 3], [False, False, True, True, False]
    stages = [giving([1, 1, 0.5, 0.2]), VOTE]
    rates = measure({"a": rank(problem, numbered(*numbers), stages)}, {"a": good})
    for k in (1, 2, 4, 5):
        shares = []
        for subset in itertools.combinations(range(5), k):
            tied = rank(problem, numbered(*(numbers[x] for x in subset)), stages).tied
            shares.append(Fraction(sum(good[subset[x]] for x in tied), len(tied)))
        assert rates["best_at_k"][str(k)]["value"] == pytest.approx(sum(shares) / len(shares))
    assert [rates[x]["value"] for x in ("chosen", "random", "oracle", "gain")] == [0, 0.4, 1, -0.4]
    assert rates["pass_at_k"]["2"]["value"] == 0.7


def test_the_interval_of_a_gain_is_agresti_and_mins():
    # Their formula, for 8 tasks won and 2 lost of 100.
    won, lost, total = 8.5, 2.5, 102
    margin = 1.959964 * (won + lost - (won - lost) ** 2 / total) ** 0.5 / total
    found = mean_difference([1.0] * 8 + [-1.0] * 2 + [0.0] * 90)
    expected = (0.06, 6 / total - margin, 6 / total + margin)
    assert (found["value"], found["low"], found["high"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "source", ["votes", "regression:0", "regression:x", "judge:", "python:os:sep", "reproduction:gpt", 3]
)
def test_a_wrong_verifier_is_bad_input(source):
    with pytest.raises(repairgym.InputError, match="Give "):
        load_verifier(source)
