"""What a report takes from the commit."""

import pytest

from repairgym.mining.statements import Evidence
from repairgym.mining.statements.intent import change_kind, interface_of, title_and_intent
from repairgym.patches.changes import Blob, FileChange

OLD = "def parse_date(text):\n    return _split_parts(text)\n"
NEW = "def parse_date(text):\n    return _split_parts(re.sub(' +', ' ', text.strip_all()), start + 1)\n"


def evidence(message="", new=NEW, test=""):
    fix = FileChange("lib/dates.py", Blob(OLD.encode()), Blob(new.encode()))
    tests = [FileChange("tests/test_dates.py", None, Blob(test.encode()))]
    return Evidence("lib", {fix.path: fix.old}, [fix], tests, message=message)


@pytest.mark.parametrize(
    ("message", "title", "intent"),
    [
        ("fix(dates): accept doubled spaces (#12)", "Accept doubled spaces", ""),
        ("Fix parse_date on doubled spaces. Fixes #3", "Fix parse_date on doubled spaces", ""),
        ("Accept doubled spaces by squeezing them first", "Accept doubled spaces", ""),
        (
            "Merge pull request #4 from a/b\n\nAccept doubled spaces\n\n- Add a test\n- They gave a\nwrong year"
            " because the loop stopped early ([#4](https://example.org/4)).\n\nSigned-off-by: A <a@example.org>",
            "Accept doubled spaces",
            "They gave a wrong year.",
        ),
        ("Accept doubled spaces\n\nAccept doubled spaces in dates", "Accept doubled spaces", ""),
        ("Accept doubled spaces\n\nThis now works:\n\n    parse_date('a  b')", "Accept doubled spaces", ""),
        ("Accept doubled spaces\n\n* Run right version of black", "Accept doubled spaces", ""),
        (
            "Accept spaces under @memoized\n\nThe spaces were seen by @ann",
            "Accept spaces under @memoized",
            "",
        ),
        ("#3 #4 Accept doubled spaces\n\nThe spaces are at start + 1 now", "Accept doubled spaces", ""),
        ("Sort the dates by string value", "Sort the dates by string value", ""),
        ("Do not sort the dates by comparing text", "", ""),
        ("Fix bug", "", ""),
        ("Use a pattern for the spaces", "", ""),
        ("Mend _split_parts for doubled spaces", "", ""),
        ("Apply strip_all to each date", "", ""),
        ("Mend doubled spaces in dates.py", "", ""),
    ],
)
def test_the_commit_says_what_is_wanted_but_not_how(message, title, intent):
    assert title_and_intent(evidence(message), "@memoized\nassert found.year == 2020") == (title, intent)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Fix a crash when a month is added", "bug"),
        ("Reject line breaks in add_line", "bug"),
        ("Add support for weeks, fixes #3", "feature"),
        ("feat: weeks", "feature"),
    ],
)
def test_a_feature_is_told_from_a_bug_fix(message, kind):
    assert change_kind(evidence(message)) == kind


def test_only_the_new_definitions_that_the_tests_use_are_asked_for():
    new = (
        "def parse_date(text, lenient: tuple[int, int] = (0, 1)): pass\ndef unused(): pass\n"
        'class Week:\n    """Seven days.\n\n    It counts them in a list.\n    """\n'
        "    def shift(self, by=1): pass\n"
    )
    found = evidence(new=new, test="lib.parse_date('', lenient=True); lib.Week().shift()")
    assert (change_kind(found), interface_of(found).split("\n")[2:]) == (
        "feature",
        [
            "- `lenient: tuple[int, int]=(0, 1)`, an argument of `parse_date()`",
            "- `Week`: Seven days.",
            "- `Week.shift(by=1)`",
        ],
    )
