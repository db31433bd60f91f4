import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from agents.scripted_server import ScriptedServer

import repairgym
from repairgym import InputError, PolicyError, Task
from repairgym.agents.policy import ContextFull, Episode
from repairgym.harness.prepare import prepare
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.model_tests import write_test
from repairgym.mining.statements import Evidence, ExampleRunner, Writer
from repairgym.mining.statements.issues import linked_issues, read_issues
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff

from projects import BUGGY, FIXED, HIDDEN_TESTS, TOY_FILES

FILES = {path: Blob(text.encode()) for path, text in TOY_FILES.items()}
FAIR = "Sums are wrong\n\n`add(2, 3)` gives -1 where I expect it to give 5."


def evidence(fixed=FIXED, test=HIDDEN_TESTS, **more):
    fix = [FileChange("calc/__init__.py", FILES["calc/__init__.py"], Blob(fixed.encode()))]
    failures = {"tests/test_sum.py::test_sum_of_two_and_three": "E   assert -1 == 5"}
    tests = [FileChange("tests/test_sum.py", None, Blob(test.encode()))]
    return Evidence("example/calc", FILES, fix, tests, failures, **more)


def untested(message):
    return replace(evidence(message=message), tests=(), failures={})


def issue(number, body="It is wrong.", repo="example/calc", kind="issues"):
    url = f"https://github.com/{repo}/{kind}/{number}"
    return {"number": number, "title": f"Issue {number}", "body": body, "url": url}


@pytest.fixture
def runner(toy_task):
    with closing(ExampleRunner(prepare(toy_task), "native", evidence().fix)) as made:
        yield made


@pytest.fixture
def export(tmp_path):
    def write(*rows):
        (tmp_path / "issues.json").write_text(json.dumps(rows))
        return tmp_path / "issues.json"

    return write


class Scripted(repairgym.Policy):
    name = "scripted"

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    def act(self, episode):
        self.asked.append(episode.messages)
        answer = self.answers[min(len(self.asked), len(self.answers)) - 1]
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.mark.parametrize(
    ("message", "numbers"),
    [
        ("Fixes #12", [12]),
        ("Mend it (GH-12)", [12]),
        ("See issue 12.", [12]),
        ("closes: https://github.com/Example/Calc/issues/12#issuecomment-3", [12]),
        ("Resolves example/calc#12", [12]),
        ("Like #13. Fixes #12", [12]),
        ("Fixes #12, #13 and #12", [12, 13]),
        ("Fix sums (#14)\n\nSee #13", [13]),
        ("Fixes #99, which is not like #12", []),
        ("Fixes other/calc#12", []),
        ("Fixes https://github.com/other/lib/issues/12", []),
        ("As https://example.org/page#12 and https://example.org/#12 say", []),
        ("Use colour #12f, &#12; and high-12, as in #12.5 and #123", []),
    ],
)
def test_a_commit_is_linked_to_its_own_repositorys_issues(export, message, numbers):
    issues = read_issues(export(issue(12), issue(13), issue(14, kind="pull")))
    assert [x.number for x in linked_issues(message, "example/calc", issues)] == numbers


def test_an_export_of_several_repositories_is_told_apart(export):
    writer = Writer(export(issue(1, "Theirs", "other/lib"), issue(1, "Ours")))
    for project in ("example/calc", "calc"):
        columns = writer.write(replace(evidence(message="Fixes #1"), project=project))
        assert (columns["problem_statement"], columns["statement_source"]) == (
            "Issue 1\n\nOurs\n",
            "example/calc#1",
        )
    with pytest.raises(CandidateRejected):
        writer.write(replace(evidence(message="#1"), project="third"))


def test_an_export_without_urls_still_knows_the_projects_own(export):
    writer = Writer(export({"number": 1, "title": "Sums", "body": None}))
    message = "Fixes https://github.com/example/calc/issues/1"
    for project in ("example/calc", "calc"):
        assert (
            writer.write(replace(evidence(message=message), project=project))["problem_statement"] == "Sums\n"
        )


def test_a_templates_comments_go_but_those_in_code_stay(export):
    writer = Writer(export(issue(1, "<!-- Describe\r\nit -->\r\nÇa casse:\r\n```\r\n<!-- x -->\r\n```")))
    text = writer.write(evidence(message="#1"))["problem_statement"]
    assert text == "Issue 1\n\nÇa casse:\n```\n<!-- x -->\n```\n"


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "no issues"),
        ([{"number": 1, "title": "No body"}], "gh issue list"),
        ([issue("one")], "whole number"),
    ],
)
def test_a_bad_export_is_refused_at_once(export, rows, cause):
    with pytest.raises(InputError, match=cause):
        Writer(export(*rows))


@pytest.mark.parametrize("spell", [str.upper, str.title, " {} ".format])
def test_an_exports_columns_are_read_in_any_letter_case(export, spell):
    rows = [issue(1), issue(2, kind="pull"), issue(3) | {"pull_request": {"url": "x"}}]
    found = read_issues(export(*({spell(key): value for key, value in row.items()} for row in rows)))
    assert {key: x.text for key, x in found.items()} == {("example/calc", 1): "Issue 1\n\nIt is wrong."}


def test_an_issue_may_be_given_twice_only_with_the_same_text(export):
    assert len(read_issues(export(issue(1), issue(1), issue(1, "Theirs", "other/lib")))) == 2
    with pytest.raises(InputError, match="row 2: issue 1 is here twice, with different texts"):
        read_issues(export(issue(1), issue(1, "Edited.")))


def test_an_issue_that_holds_the_fix_gives_way_to_a_report(export, runner):
    columns = Writer(export(issue(1, "Just `return a+b`."))).write(evidence(message="Fixes #1"), runner)
    assert columns["statement_origin"] == "failing-tests"
    assert "a+b" not in columns["problem_statement"]


def test_copies_and_threads_write_the_same_valid_row(export, toy_task):
    writer = Writer(export(issue(1)))
    copy = pickle.loads(pickle.dumps(writer))
    with ThreadPoolExecutor(4) as pool:
        rows = list(
            pool.map(copy.write, [evidence(test=f"{HIDDEN_TESTS}# {n}", message="#1") for n in range(8)])
        )
    assert rows == [writer.write(evidence(message="#1"))] * 8
    assert Task(**toy_task.model_dump() | rows[0]).statement_origin == "issue"
    assert copy.describe() == writer.describe() != Writer(export(issue(1, "Edited."))).describe()


def test_a_model_sees_the_change_and_is_told_what_it_leaked():
    policy = Scripted(
        f"<issue>{FAIR} Use `return a + b`.</issue>",
        f"<issue>{FAIR} See test_sum_of_two_and_three.</issue>",
        f"<think>Use <issue> tags.</think>Here: <issue>{FAIR}</issue>",
    )
    columns = Writer(policy=policy).write(evidence(message="Sum with plus"))
    assert columns == {
        "problem_statement": FAIR + "\n",
        "statement_origin": "back-translation",
        "statement_source": "scripted",
        "unstated_names": (),
        "change_kind": "bug",
    }
    prompt, _, first, _, second = (message["content"] for message in policy.asked[-1])
    assert all(
        x in prompt for x in ("Sum with plus", "+    return a + b", "+    assert add(2, 3)", "-1 == 5")
    )
    assert "quotes the fix" in first
    assert "names a hidden test" in second


@pytest.mark.parametrize(
    "answer",
    [
        f"<issue>{FAIR} See calc/__init__.py, line 5.</issue>",
        f"<issue>{FAIR}",
        "<issue></issue>",
        ContextFull(),
        Episode("", seed=0, messages=[]).context_error("a context of 8"),
    ],
)
def test_a_model_that_gives_nothing_fair_gives_way_to_a_report(answer, runner):
    assert (
        Writer(policy=Scripted(answer)).write(evidence(injected=True), runner)["statement_origin"]
        == "failing-tests"
    )


def test_a_models_example_is_run_and_the_model_is_told_if_it_is_untrue(runner):
    issues = [
        f"{FAIR}\n```python\nfrom calc import add\nassert {x}\n```"
        for x in ("add(1, 0)", "add(1, 1) == 3", "add(1, 1)")
    ]
    policy = Scripted(*(f"<issue>{text}</issue>" for text in issues))
    assert Writer(policy=policy).write(evidence(), runner)["problem_statement"] == issues[2] + "\n"
    assert "fails before the change and passes after it" in policy.asked[-1][-1]["content"]


def test_a_wrong_setting_is_not_taken_for_a_long_prompt():
    with pytest.raises(InputError, match="no such model"):
        Writer(policy=Scripted(InputError("There is no such model."))).write(evidence())


def test_a_copy_of_the_writer_asks_the_same_server():
    with ScriptedServer(lambda request: f"<issue>{FAIR}</issue>") as server:
        writer = Writer(policy="openai:scripted", base_url=server.url)
        with closing(pickle.loads(pickle.dumps(writer))) as copy:
            columns = copy.write(evidence())
    assert (columns["problem_statement"], columns["statement_source"]) == (FAIR + "\n", "openai:scripted")


def test_a_model_that_is_down_is_an_error_and_no_rejection(monkeypatch):
    monkeypatch.setattr("repairgym.agents.llm._FIRST_RETRY_SECONDS", 0)
    with pytest.raises(PolicyError):
        Writer(policy=Scripted(PolicyError("down"))).write(evidence())


def test_a_model_is_asked_for_new_names_and_flagged_if_it_never_gives_them():
    feature = evidence(
        FIXED + "\ndef triple(a):\n    return 3 * a\n", HIDDEN_TESTS + "\nfrom calc import triple\n"
    )
    policy = Scripted(f"<issue>{FAIR}</issue>")
    columns = Writer(policy=policy).write(feature)
    assert (columns["statement_origin"], columns["unstated_names"]) == ("back-translation", ("triple",))
    assert "does not ask for triple" in policy.asked[-1][-1]["content"]
    policy = Scripted(f"<issue>{FAIR}</issue>", f"<issue>{FAIR} I want `triple` too.</issue>")
    assert Writer(policy=policy).write(feature)["unstated_names"] == ()


@pytest.mark.parametrize(
    ("added", "used", "names"),
    [
        ("def add(a, b, wrap=False): pass", "add(1, 2, wrap=True)", ["wrap"]),
        ("class Counter:\n    def reset(self): self.floor = 0", "c.reset(); c.floor", ["floor", "reset"]),
        ("MODES = ['half-up']", "add('half-up')", ["half-up"]),
        ("def simple(): pass", "calc.simple()", ["simple"]),
        ("def add(a, b):\n    total = a + b\n    return total", "total = add(1, 2)", []),
        ("def _helper(): pass", "add(1, 2)", []),
        ("class Other:\n    def bump(self): pass\n    def __len__(self): pass", "c.bump(); c.__len__()", []),
    ],
)
def test_new_names_are_those_that_an_agent_cannot_find(added, used, names):
    assert evidence(f"{BUGGY}\n{added}\n", used).new_names == names


def test_a_fix_without_tests_gets_its_message_less_the_bookkeeping():
    message = (
        "Sums of two numbers came out too small (#31)\n\nFixes #30.\n\nSigned-off-by: A <a@example.org>\n"
    )
    columns = Writer().write(untested(message))
    assert columns["problem_statement"] == "Sums of two numbers came out too small\n"
    assert columns["statement_origin"] == "commit-message"
    for message, reason in [
        ("Fix #3: mend the add function", "says too little"),
        ("Address the review comments on the last change", "says too little"),
        ("It has to return a + b here", "leaks the fix"),
    ]:
        with pytest.raises(CandidateRejected) as caught:
            Writer().write(untested(message))
        assert reason in pickle.loads(pickle.dumps(caught.value)).reason


def test_a_model_written_test_makes_a_task_on_its_second_try(toy_task):
    weak = HIDDEN_TESTS.replace("(2, 3)", "(5, 0)")
    policy = Scripted(
        "```python\ndef test_a(:\n```", f"```python\n{weak}```", f"Now:\n```py\n{HIDDEN_TESTS}```"
    )
    writer, fix = Writer(policy=policy), untested("Mend add")
    first = write_test(writer.llm, fix)
    second = write_test(writer.llm, fix, first, "It passes without the fix.")
    assert (first.new.data.decode(), first.path) == (weak, second.path)
    assert weak in policy.asked[-1][1]["content"]
    assert "It passes without the fix." in policy.asked[-1][2]["content"]
    test = f"{second.path}::test_sum_of_two_and_three"
    task = toy_task.model_copy(update={"test_patch": write_diff([second]), "fail_to_pass": (test,)})
    assert repairgym.grade(task, task.patch).resolved


def test_a_test_that_reads_the_source_is_rejected():
    answer = "```python\ndef test_a():\n    assert '+' in inspect.getsource(add)\n```"
    with pytest.raises(CandidateRejected, match="inspects the source"):
        write_test(Writer(policy=Scripted(answer)).llm, untested(""))


def test_what_needs_a_model_says_so():
    with pytest.raises(InputError, match="There is no policy"):
        Writer(policy="gpt")
    with pytest.raises(InputError, match="--policy"):
        Writer(base_url="http://127.0.0.1:1/v1")
