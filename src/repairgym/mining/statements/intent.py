"""Says what a real fix is for, in its author's words: a title, a few sentences, and what it adds."""

import ast
import posixpath
import re
from collections.abc import Iterator
from typing import Literal

from repairgym.agents.llm import fenced
from repairgym.harness.evaluation.audit.fairness import normalized, text_of, words
from repairgym.languages.braces.test_code import names_in
from repairgym.mining.statements.evidence import Evidence, find_leak
from repairgym.mining.statements.excerpts import fence_of
from repairgym.mining.statements.issues import ABOUT_THE_REVIEW, without_bookkeeping
from repairgym.mining.statements.sources import Function, parse

_LONGEST_TITLE, _LONGEST_INTENT, _FEWEST_WORDS = 100, 450, 3
_COMMON_STEMS = {"this", "that", "with", "when", "from", "shou", "fixe", "impo", "asse", "expe", "case"}
_ITEM = re.compile(r"\n\s*\n|^\s*[-*+] +", re.M)
_SENTENCE_END = re.compile(r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?])\s+(?=[A-Z`])")
_LINK = re.compile(r"\[([^\[\]]*)\]\(https?://[^)]*\)|:\w+:(?=`)")
_DECORATION = re.compile(
    r"^(?:\[[\w ./#-]+\]:? *|(?:fix|feat|bug|bugfix|enh|perf)(?:\([^)]*\))?!?: *)+"
    r"|[(\[][^()\[\]]*(?:#\d|https?://)[^()\[\]]*[)\]]|\((?:`\d+`,? ?)*\)(?=\.?$)(?<= \(\))"
    r"|^(?:\w+ )?(?:issue )?(?:#\d+[:,.]? )+(?:- )?|^\w{1,7}/(?=fix)|,? (?:\w+ )?(?:issue |bug )?#\d+\.?$"
    r"|,? (?:because|due to)\b.*",
    re.I,
)
_MEANS = re.compile(
    r",? by (?!(?:\w*(?:str|th)|head|encod|\w+scend|padd|rat|sett|lead|trail|miss|follow)ing\b)\w+ing\b.*",
    re.I,
)
_NEGATION = re.compile(r"\b(not|stop|never|only|avoid|no longer)\b|n't\b", re.I)
_NOT_ABOUT_BEHAVIOUR = re.compile(
    r"\b(tests?|testing|changelog|readme|docs?|documentation|docstrings?|typos?|lint\w*|flake8|mypy|coverage"
    r"|refactor\w*|clean ?up|pre-commit|bump\w*|release[sd]?|revert\w*|thanks?|wip|todo|commits?|PRs?)\b"
    r"|https?://|#\d|^(chore|style|ci|build|merge)\b|^[#=>|]|```",
    re.I,
)
_HOW = re.compile(
    r"^(?:(?:this|we|it|now|just|also|simply|so) )*"
    r"(use|using|replac|switch|mov|renam|call|wrap|catch|cast|simplif|reorder|swap|inlin|rewr[io]t)(e?[sd]?|ed)\b"
    r"|\b(the (fix|solution|cause|patch)|this (fix|patch|change)|caused by|root cause|guard|clause|helper"
    r"|hard-?cod\w+|code path"
    r"|(the|a|this|that) (\w+ )?(check|branch|loop|condition|variable|regexp?|lookahead))\b",
    re.I,
)
_CODE_WORD = re.compile(r"`+([^`]+)`+|(\w*[a-z](?:_|[A-Z]|\.[a-z_])[\w.]*|_\w+|\w+(?=\())")
_BINARY_EXPRESSION = re.compile(r"(?=\b([\w.]*\w (?:[-+*/%<>|&]{1,2}|[<>=!]?=) \w+))")
_FIXES = re.compile(r"\b((bug|hot)?fix\w*|bug|regression|crash\w*|incorrect\w*|wrong\w*|correct\w*)\b", re.I)
_ADDS = re.compile(
    r"(^|: |\] )add(s|ed|ing)?\b|\b(feat(ure)?|support\w*|allow\w*|implement\w*|introduc\w+|enabl\w+)\b", re.I
)


def change_kind(evidence: Evidence) -> Literal["bug", "feature"]:
    """Tell a feature from a bug fix, by the first word of the commit that says, and by its new names."""
    subject = without_bookkeeping(evidence.message).partition("\n")[0]
    fixes, adds = _FIXES.search(subject), _ADDS.search(subject)
    if evidence.injected or (fixes and not (adds and adds.start() < fixes.start())):
        return "bug"
    return "feature" if adds or any(not x.startswith("_") for x in evidence.new_names) else "bug"


def title_and_intent(evidence: Evidence, shown: str) -> tuple[str, str]:
    """Take a title and some sentences from the commit, if it has any. `shown` is the rest of the report."""
    kept: list[str] = []
    for sentence in _sentences(evidence.message):
        own, said = words(sentence.lower()), words(" ".join(kept).lower())
        is_news = 2 * len(own - said) > len(own) and len(" ".join([*kept[1:], sentence])) <= _LONGEST_INTENT
        # A squashed branch lists its chores too, and those share no word with the title or the examples.
        is_apt = not kept or not _stems(sentence).isdisjoint(_stems(f"{kept[0]} {shown}"))
        is_apt &= words(" ".join(re.findall(r"@(\w+)", sentence))) <= words(shown)  # Or it names a person.
        is_title = not kept and len(sentence) <= _LONGEST_TITLE
        if is_news and is_apt and not _tells_how(sentence, evidence, shown, is_title):
            kept.append(sentence[0].upper() + sentence[1:] if re.match("[a-z]+ ", sentence) else sentence)
    title = kept.pop(0).rstrip(".") if kept and len(kept[0]) <= _LONGEST_TITLE else ""
    return title, " ".join(x if x.endswith((".", "!", "?")) else f"{x}." for x in kept[:2])


def _stems(text: str) -> set[str]:
    """Give the first four letters of each word, without those that any report has."""
    return set(re.findall(r"(?<![a-z])[a-z]{4}", text.lower())) - _COMMON_STEMS


def _sentences(message: str) -> Iterator[str]:
    for item in _ITEM.split(without_bookkeeping(_LINK.sub(r"\1", message))):
        if re.search(r"^ {4}|^\t|>>>|```", item, re.M):  # Code, which has not been run.
            continue
        for sentence in _SENTENCE_END.split(" ".join(item.split())):
            text = " ".join(_DECORATION.sub("", sentence).replace("``", "`").split()).strip(" ,;-")
            text = re.sub(r" +\.$", ".", text)
            if _MEANS.search(text):  # What is left of "Do not sort by calling it" would be untrue.
                text = "" if _NEGATION.search(text) else _MEANS.sub("", text)
            is_whole = len(re.findall(r"[^\W\d]{2,}", text)) >= _FEWEST_WORDS and not text.endswith(":")
            if is_whole and not (_NOT_ABOUT_BEHAVIOUR.search(text) or ABOUT_THE_REVIEW.search(text)):
                yield text


def _tells_how(sentence: str, evidence: Evidence, shown: str, is_title: bool) -> bool:
    """Tell whether a sentence describes the repair, or names something in the fixed files that is not shown.

    A title may name what is at fault, as a user would, unless that is private or comes with the fix.
    """
    if _HOW.search(sentence) or find_leak(sentence, evidence):
        return True
    if any(posixpath.basename(change.path) in sentence for change in evidence.fix):
        return True
    if quoted := list(map(normalized, _BINARY_EXPRESSION.findall(sentence))):
        code = normalized("\n".join(text_of(x.new) + text_of(x.old) for x in evidence.fix))
        if any(x in code and x not in normalized(shown) for x in quoted):
            return True
    named = words(" ".join(map("".join, _CODE_WORD.findall(sentence)))) - words(shown)
    old, new = (words(" ".join(text_of(getattr(x, side)) for x in evidence.fix)) for side in ("old", "new"))
    secret = new - old if is_title else new | old
    return any(name in secret or name.startswith("_") for name in named - set(evidence.new_names))


def interface_of(evidence: Evidence) -> str:
    """Give the new or changed signatures that the tests need. A call shows neither types nor defaults."""
    if evidence.injected:
        return ""
    if evidence.language.has_ast:
        lines = [x for change in evidence.fix for x in _python_interface(text_of(change.new), evidence)]
        return "It calls for:\n\n" + "\n".join(dict.fromkeys(lines)) if lines else ""
    called, found = set[str](), set[str]()
    for test in evidence.tests if evidence.compile_error else ():
        called |= names_in(test.path, test.new.data).used if test.new else set()
    for change in evidence.fix:
        old, new = (names_in(change.path, x.data if x else b"").signatures for x in (change.old, change.new))
        changed = {name for name in called & old.keys() & new.keys() if old[name] != new[name]}
        found |= {text for name, text in new.items() if name in evidence.new_names or name in changed}
    if not found:
        return ""
    return "It calls for:\n\n" + fenced("\n".join(sorted(found)), fence_of(evidence.fix[0].path))


def _python_interface(source: str, evidence: Evidence) -> Iterator[str]:
    """Yield a line for each new argument, and for each new definition with its docstring's opening."""
    names, tree = set(evidence.new_names), parse(source) or ast.Module([], [])
    places = [("", tree.body), *((f"{x.name}.", x.body) for x in tree.body if isinstance(x, ast.ClassDef))]
    for prefix, node in ((prefix, x) for prefix, body in places for x in body):
        if not isinstance(node, Function | ast.ClassDef):
            continue
        name = f"{prefix}{node.name}".removesuffix(".__init__")
        if node.name in names:
            is_called = isinstance(node, Function) and "property" not in "".join(
                map(ast.dump, node.decorator_list)
            )
            listed = f"({re.sub(r'^(self|cls)(, |$)', '', ast.unparse(node.args))})" if is_called else ""  # type: ignore[union-attr]
            said = " ".join(re.split(r"\n\s*\n|>>>|\n:", ast.get_docstring(node) or "")[0].split())
            is_fair = 0 < len(said) <= _LONGEST_INTENT and not find_leak(said, evidence)
            yield f"- `{name}{listed}`" + f": {said}" * is_fair
        elif isinstance(node, Function) and not name.rpartition(".")[2].startswith("_"):
            given, named = [*node.args.posonlyargs, *node.args.args], node.args.kwonlyargs
            defaults = [None] * (len(given) - len(node.args.defaults)) + [
                *node.args.defaults,
                *node.args.kw_defaults,
            ]
            for argument, default in zip([*given, *named], defaults, strict=True):
                if argument.arg in names:
                    spelled = ast.unparse(argument) + (f"={ast.unparse(default)}" if default else "")
                    yield f"- `{spelled}`, an argument of `{name}()`"
