"""A commit's message as a statement: the last resort for a fix that has no tests."""

import re

from repairgym.mining.statements.evidence import Rejected

_MIN_WORDS = 6
_BOOKKEEPING = re.compile(
    r"^(?:[\w-]+-(?:by|id|to|on): .*|\(cherry picked from .*|Merge (?:pull request|branch) .*|-{5,})$"
    r"|\(?\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?|refs?|see):? (?:#\d+|https?://\S+)\)?(?=[.,]?\s*$)[.,]?"
    r"| ?\(#\d+\)|^(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?) #\d+: +",
    re.I | re.M,
)
_ABOUT_THE_REVIEW = re.compile(r"\b(code review|review(er'?s?)? (comment|feedback|suggestion)s?)\b", re.I)


def from_message(message: str) -> str:
    text = re.sub(r"\n\s*\n", "\n\n", _BOOKKEEPING.sub("", message.replace("\r\n", "\n"))).strip()
    if len(text.split()) < _MIN_WORDS or _ABOUT_THE_REVIEW.search(text.partition("\n")[0]):
        raise Rejected("the commit message says too little", text)
    return text + "\n"
