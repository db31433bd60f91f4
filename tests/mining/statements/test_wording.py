"""Reports that once misled their readers."""

import pytest

from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.statements import Evidence, Writer
from repairgym.patches.changes import Blob, FileChange

PATH = "tests/test_store.py"
FIX = [FileChange("store.py", Blob(b"SIZE = 1\n"), Blob(b"SIZE = 2\n"))]
WRONG = "E   assert 1 == 2"


def statement(source, failures, **more):
    tests = [FileChange(PATH, None, Blob(f"import pytest\nimport store\n{source}\n".encode()))]
    lines = tests[0].new.data.decode().split("\n")
    failing = [number for number, line in enumerate(lines, 1) if line.endswith("# !")]
    outputs = {
        f"{PATH}::{name}": f"{PATH}:{line}: in {name.partition('[')[0]}\n    ...\n{output}"
        for line, (name, output) in zip(failing, failures.items(), strict=True)
    }
    return Writer().write(Evidence("store", {}, FIX, tests, outputs, **more))["problem_statement"]


@pytest.mark.parametrize(
    ("step", "entered", "title"),
    [
        ("store.Cache().close()", "close", "`close()` raises KeyError"),
        ("store.Cache().close()", "__init__", "`store.Cache()` raises KeyError"),
        ("store.Cache()['a']", "__getitem__", "KeyError when using `store.Cache()`"),
    ],
)
def test_the_title_blames_only_the_call_that_raised(step, entered, title):
    output = f"store.py:9: in {entered}\n    ...\nstore.py:3: in inner\n    ...\nE   KeyError: 'a'"
    assert statement(f"def test_it():\n    {step}  # !", {"test_it": output}).startswith(title + "\n")


@pytest.mark.parametrize(
    "body",
    [
        "cases = {1: 2}\n    for a, b in cases.items():\n        assert store.size(a) == b  # !",
        "def check(**kw):\n        if kw.get('a'):\n            assert store.size(1) == 2\n    check(a=1)  # !",
        "assert store.raises(KeyError, lambda: store.size(1))  # !",
    ],
)
def test_the_title_names_the_projects_function_and_not_the_tests_tools(body):
    assert statement(f"def test_it():\n    {body}", {"test_it": WRONG}).startswith(
        "Wrong result from `store.size()`"
    )


def test_the_last_of_several_assertions_is_marked():
    source = "def test_it():\n    x = store.Cache()\n    assert x.pop() == 1\n    assert x.pop() == 2  # !"
    assert "== 1\nassert x.pop() == 2  # <- fails here\n" in statement(source, {"test_it": WRONG})


def test_a_fixture_shows_only_the_branch_of_the_failing_case():
    source = """
@pytest.fixture(params=["memory", "disk"])
def cache(request):
    if request.param == "memory":
        return store.Memory()
    else:
        return store.Disk()

def test_it(cache):
    assert cache.size() == 2  # !"""
    assert "import store\n\ncache = store.Disk()\nassert" in statement(source, {"test_it[disk]": WRONG})


def test_a_helpers_long_docstring_stays_a_docstring():
    docstring = f'"""{"Long. " * 12}\n\n    {"More. " * 12}\n    """'
    source = (
        f"def size():\n    {docstring}\n    return store.size()\ndef test_it():\n    assert size() == 2  # !"
    )
    assert docstring in statement(source, {"test_it": WRONG})


def test_an_undefined_name_is_owned_up_to_or_rejected():
    source = "def test_it():\n    assert store.size(SAMPLE) == 2  # !"
    assert "This leaves out the definition of `SAMPLE`." in statement(source, {"test_it": WRONG})
    with pytest.raises(CandidateRejected, match="no reproducer"):
        statement(source, {"test_it": WRONG}, injected=True)


def test_each_bug_of_a_combination_gets_an_example():
    source = "".join(f"def test_{x}():\n    assert store.size({x!r}) == 2  # !\n" for x in ("a", "b", "long"))
    failures = dict.fromkeys(("test_a", "test_b", "test_long"), WRONG)
    one, other = {f"{PATH}::test_a", f"{PATH}::test_b"}, {f"{PATH}::test_long"}
    report = statement(source, failures, injected=True, faults=(one, other))
    assert ["size('a')" in report, "size('b')" in report, "size('long')" in report] == [True, False, True]
    with pytest.raises(CandidateRejected, match="only one of the bugs"):
        statement(source.replace("'long'", "SAMPLE"), failures, injected=True, faults=(one, other))
