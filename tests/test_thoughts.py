import random

import pytest
from support.thoughts import MARKS, MESSAGE_MARKS

from repairgym.thoughts import split_thoughts

PIECES = ["Words. ", "\n", "\n```python\nx\n```\n", "`</think>` ", "'<think>' ", "<solution>", "a < b "]
ANSWER = "Yes.\n```python\n# <think> or </think> or [/THINK]\n```\nIt reads `</think>`."


@pytest.mark.parametrize(("opener", "closer"), [*MARKS, *MESSAGE_MARKS])
def test_only_the_answer_is_left(opener, closer):
    rng = random.Random(0)
    for _ in range(100):
        thought = "Hm. " + "".join(rng.choices(PIECES, k=rng.randrange(8)))
        assert split_thoughts(f"{opener}{thought}{closer}\n{ANSWER}").answer == ANSWER
        cut_off = split_thoughts(opener + thought)
        assert cut_off.unclosed
        assert not cut_off.answer
        if (opener, closer) in MARKS:
            assert split_thoughts(f"{thought}{closer}\n{ANSWER}").answer == ANSWER


def test_a_reply_without_thoughts_is_unchanged():
    assert split_thoughts(f"  {ANSWER}") == ([], f"  {ANSWER}", "")


@pytest.mark.parametrize("draft", ["```python\nx = ", "<<<<<<< SEARCH\nx = "])
def test_an_unfinished_draft_does_not_hide_the_end_of_the_thought(draft):
    answer = "```python\n<<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE\n```"
    assert split_thoughts(f"{draft}\n</think>\n{answer}").answer == answer


@pytest.mark.parametrize(
    "answer",
    [
        "It drops the <reasoning> tag. Here is my thought process: none.",
        "```md\n### a.md\n<<<<<<< SEARCH\na\n=======\n```\n</think>\n<thought>\n>>>>>>> REPLACE\n```",
    ],
)
def test_a_mark_in_a_sentence_or_after_an_edit_s_own_fence_is_text(answer):
    assert split_thoughts(f"<think>Hm.</think>{answer}").answer == answer
