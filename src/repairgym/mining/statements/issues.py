"""Takes statements from what people wrote: the issues of a GitHub export, and commit messages."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from repairgym.datasets.rows import read_rows
from repairgym.errors import InputError
from repairgym.mining.candidates import STATEMENT, CandidateRejected

_EXPORT = "gh issue list --state all --limit 100000 --json number,title,body,url"
_COLUMNS = ("number", "title", "body", "url", "html_url", "pull_request")
_URL = r"https?://(?:[\w.:-]+)/(?:repos/)?(?P<host_repo>[\w.-]+/[\w.-]+)/(?P<kind>issues|pull)/"
_REFERENCE = re.compile(
    rf"(?:{_URL}|(?<![\w/&#.-])(?:(?P<repo>[\w.-]+/[\w.-]+)#|#|gh-|issue ?#?))"
    r"(?P<number>\d{1,9})(?![\w-]|\.\d)",
    re.I,
)
_CLOSES = re.compile(
    r"\b(?:clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing))\b:?\s*(?:issue )?\Z", re.I
)
_AND = re.compile(r"(?:\s|,|&|and)*", re.I)
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)|(?P<kept>^```.*?^```)", re.S | re.M)

_MIN_WORDS = 6
_BOOKKEEPING = re.compile(
    r"^(?:[\w-]+-(?:by|id|to|on): .*|\(cherry picked from .*|Merge (?:pull request|branch) .*|-{5,})$"
    r"|\(?\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?|refs?|see):? (?:#\d+|https?://\S+)\)?(?=[.,]?\s*$)[.,]?"
    r"| ?\(#\d+\)|^(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?) #\d+: +",
    re.I | re.M,
)
ABOUT_THE_REVIEW = re.compile(r"\b(code review|review(er'?s?)? (comment|feedback|suggestion)s?)\b", re.I)


@dataclass(frozen=True)
class Issue:
    number: int
    text: str
    """The title, and then the body."""
    repo: str
    """The repository's `owner/name` in lower case, or empty if the export has no `url`."""


def read_issues(path: str | os.PathLike[str]) -> dict[tuple[str, int], Issue]:
    """Read an export's issues, by repository and number.

    Pull requests are left out: they describe the fix.
    """
    issues: dict[tuple[str, int], Issue] = {}
    for row in (row.with_columns(_COLUMNS) for row in read_rows(path)):
        if "number" not in row.fields or not {"title", "body"} <= row.fields.keys():
            raise row.error(f"an issue needs `number`, `title` and `body`. Export them with `{_EXPORT}`.")
        url = re.match(_URL, row.text("html_url", "") or row.text("url", ""))
        if row.get("pull_request") or (url and url["kind"] == "pull"):
            continue
        # Templates leave their instructions behind as comments, which GitHub does not show.
        body = _COMMENT.sub(lambda found: found["kept"] or "", row.text("body", "").replace("\r\n", "\n"))
        text = f"{row.text('title').strip()}\n\n{body.strip()}".strip()
        issue = Issue(row.whole_number("number"), text, url["host_repo"].lower() if url else "")
        if issues.setdefault((issue.repo, issue.number), issue) != issue:
            raise row.error(f"issue {issue.number} is here twice, with different texts. Remove one of them.")
    if not issues:
        raise InputError(f"{os.fspath(path)}: there are no issues here. Export them with `{_EXPORT}`.")
    return issues


def linked_issues(message: str, project: str, issues: dict[tuple[str, int], Issue]) -> list[Issue]:
    """List the issues that a commit closes, or if it closes none, the first that it mentions."""
    repos, project = {repo for repo, _ in issues}, project.lower()
    # A clone's folder and a fork have other names than the export, so one repository's export is trusted.
    by_name = [repo for repo in repos if repo.rpartition("/")[2] == project.rpartition("/")[2]]
    own = project if project in repos else min(by_name or repos) if len(by_name or repos) == 1 else ""
    closed: list[Issue] = []
    mentioned: list[Issue] = []
    closes_any = False
    for repo, number, closes in _references(message):
        is_ours = repo in ("", own, project) or (not own and repo.rpartition("/")[2] == project)
        closes_any |= closes and is_ours
        if is_ours and (issue := issues.get((own, number))) and issue.text:
            (closed if closes else mentioned).append(issue)
    return list(dict.fromkeys(closed)) if closes_any else mentioned[:1]


def _references(message: str) -> Iterator[tuple[str, int, bool]]:
    """Yield each reference's repository if it names one, its number, and whether a keyword closes it."""
    end, closes = 0, False
    for found in _REFERENCE.finditer(message):
        gap = message[end : found.start()]
        closes = bool(_CLOSES.search(gap[-40:]) or (closes and _AND.fullmatch(gap)))
        end = found.end()
        yield (found["host_repo"] or found["repo"] or "").lower(), int(found["number"]), closes


def without_bookkeeping(message: str) -> str:
    """Remove a commit message's trailers, its references to issues, and the subjects of merges."""
    return re.sub(r"\n\s*\n", "\n\n", _BOOKKEEPING.sub("", message.replace("\r\n", "\n"))).strip()


def from_message(message: str) -> str:
    """Make a statement of a commit's message, as the last resort for a fix that has no tests."""
    text = without_bookkeeping(message)
    if len(text.split()) < _MIN_WORDS or ABOUT_THE_REVIEW.search(text.partition("\n")[0]):
        raise CandidateRejected(STATEMENT, "the commit message says too little", text)
    return text + "\n"
