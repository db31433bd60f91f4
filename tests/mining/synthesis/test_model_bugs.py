import pytest

from repairgym.agents.llm import LLMClient
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.synthesis.model_bugs import ask_for_bug, functions_in

SOURCE = b'''class Box:
    @property
    def size(self, extra=0):
        """How much fits."""
        # In litres.
        return self.width + extra

    def short(self): ...
'''
BARE = 'def size(self, extra=0):\n    """How much fits."""\n    # In litres.\n    return self.width - extra\n'


class Answering:
    def __init__(self, answer):
        self.answer = answer

    def ask(self, messages, seed):
        return self.answer


def written(answer, source=SOURCE):
    [function] = functions_in("box.py", source)
    return ask_for_bug(Answering(answer), function, "a slip", 0).applied_to(source)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    "code",
    [
        BARE,
        f"@property\n{BARE}",
        BARE.replace("extra\n", "extra  # BUG: was +\n"),
        BARE.replace("    return", "    # The bug:\n    return"),
        BARE.replace("How much fits.", "How much fits, wrongly."),
    ],
)
def test_only_the_bug_is_taken_from_an_answer(code, line_end):
    answer = f"Sure.\n```python\n{code}```\nTry it:\n```\nBox().size\n```"
    source = SOURCE.replace(b"\n", line_end)
    assert written(answer, source) == source.replace(b"+", b"-")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("", "holds no function"),
        ("def size(:\n", "holds no function"),
        (f"{BARE}\0\n", "holds no function"),
        (f"{BARE}print(1)\n", "holds no function"),
        (BARE.replace("size", "volume"), "signature"),
        (BARE.replace("extra=0", "more=0"), "signature"),
        (BARE.replace("- extra", "+ (extra)  # Bug"), "unchanged"),
        (BARE + "    x = 1\n" * 50, "too much"),
    ],
)
def test_another_answer_is_rejected(code, reason):
    with pytest.raises(CandidateRejected, match=reason):
        written(f"```python\n{code}```")


def test_a_function_that_does_not_fit_the_context_falls_and_is_no_error():
    cramped = LLMClient(lambda episode: episode.token_budget(10, max_context=8, prompt_tokens=9))
    [function] = functions_in("box.py", SOURCE)
    with cramped, pytest.raises(CandidateRejected, match="too long"):
        ask_for_bug(cramped, function, "a slip", 0)


def test_a_bug_in_a_language_with_braces_loses_its_comments_and_keeps_its_first_line():
    source = b"package a\n\n// F adds.\nfunc F(a int) int {\n\t// One more.\n\treturn a + 1\n}\n"
    [function] = functions_in("a.go", source)

    class Answers:
        def __init__(self, old, new):
            self.answer = f"```go\n{source.decode().replace(old, new)}```"

        def ask(self, messages, seed):
            assert "```go\nfunc F" in messages[0]["content"]
            return self.answer

    bug = ask_for_bug(Answers("a + 1", "a - 1 // The bug."), function, "", 0)
    assert bug.applied_to(source) == source.replace(b"+", b"-")
    for old, new, reason in (("(a int)", "(a, b int)", "signature"), ("One more", "Two", "unchanged")):
        with pytest.raises(CandidateRejected, match=reason):
            ask_for_bug(Answers(old, new), function, "", 0)
