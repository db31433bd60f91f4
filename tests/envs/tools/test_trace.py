import ast
import random
import re
import sysconfig
from pathlib import Path

import pytest

import repairgym
from repairgym.envs.tools.default import MAX_REPLY_CHARS
from repairgym.languages.python.in_sandbox.trace_source import Annotator, Layout, read_source
from repairgym.task import Recipe, Task

from languages.toys import shell
from projects import FIX, SUBMIT, TOY_FILES, call, commit

LOOP = """def squares(n):
    found = []
    for i in range(n):
        if i >= 0:
            found.append(i * i)
    return found


total = sum(squares({rounds}))
"""
SHAPES = '''import asyncio
import contextlib


class Box:
    __slots__ = ("size",)

    def grow(self, by=1, *rest):
        self.size = by


def countdown(n):
    while n:
        yield n
        n -= 1


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@contextlib.contextmanager
def managed():
    yield


def fails(key):
    try:
        return {}[key]
    finally:
        key = None


async def later(x):
    await asyncio.sleep(0)
    return x


def main():
    text = """a
    # b""" + \\
        "c"
    box = Box()
    box.grow(
        2,
    )
    doubled = [2 * x for x in countdown(2)]
    with managed():
        n = factorial(5)
    while n > 118: n -= 1
    n = asyncio.new_event_loop().run_until_complete(later(7))
    try:
        fails("k")
    except KeyError:
        pass
    fails(id(box))


main()
'''
SHAPES_COMMENTS = """\
def grow(self, by=1, *rest):  # (3) self=Box(), by=2, rest=()
self.size = by  # (4) self.size=2
def countdown(n):  # (6) n=2
yield n  # (7) __yield__=2; (9) __yield__=1
n -= 1  # (8) n=1; (10) n=0
def factorial(n):  # (14) n=5; (15) n=4; ...; (18) n=1
return 1 if n < 2 else n * factorial(n - 1)  # (19) __return__=1; (20) __return__=2; ...; (23) __return__=120
def managed():  # (12) CALLED
yield  # (13) __yield__=None
def fails(key):  # (31) key='k'; (36) key=<id>
return {}[key]  # (32) __exception__=KeyError('k'); (37) __exception__=KeyError(<id>)
key = None  # (33) key=None; (38) key=None
async def later(x):  # (27) x=7
await asyncio.sleep(0)  # (28) NO_CHANGE
return x  # (29) __return__=7
def main():  # (0) CALLED
"c"  # (1) text='a\\n    # bc'
box = Box()  # (2) box=Box()
)  # (5) box=Box(size=2)
doubled = [2 * x for x in countdown(2)]  # (11) doubled=[4, 2]
n = factorial(5)  # (24) n=120
while n > 118: n -= 1  # (25) n=119; (26) n=118
n = asyncio.new_event_loop().run_until_complete(later(7))  # (30) n=7
fails("k")  # (34) __exception__=KeyError('k')
pass  # (35) NO_CHANGE
fails(id(box))  # (39) __exception__=KeyError(<id>)
main()  # (40) __exception__=KeyError(<id>)"""
REPRS = """import collections, sys, time


class Raising:
    def __repr__(self):
        sys.exit(3)


class Huge:
    def __repr__(self):
        return "x" * 10**7


class Endless:
    def __repr__(self):
        while True:
            try:
                time.sleep(1)
            except Exception:
                pass


class Lines:
    def __repr__(self):
        return "one\\n  two\\r\\0\\ud800 at 0x7f0000001234"


class Proxy:
    def __getattribute__(self, name):
        print("touched")


raising = Raising()
huge = Huge()
endless = Endless()
lines = Lines()
proxy = Proxy()
cycle = []; cycle.append(cycle)
text = "ab" * 10**6
number = 7**10000
unordered = {Lines(), Huge(), Raising(), 1}
counts = collections.Counter(range(10**5))
print("done")
"""


@pytest.fixture
def env(make_env):
    return make_env(toolset="default+trace")


def traced(env, source, **arguments):
    env.unwrapped._workspace.sandbox.write(
        "/tmp/s.py", source if isinstance(source, bytes) else source.encode()
    )
    reply = env.step(call("trace", script="/tmp/s.py", **arguments))[0]
    assert len(reply) <= MAX_REPLY_CHARS
    return reply


def script_in(reply):
    return re.search(r"^# /tmp/s.py, lines.*?\n(.*?)(\n\n(# \S+, lines|\[No other)|\Z)", reply, re.S | re.M)[
        1
    ]


def comments_in(reply):
    return "\n".join(line.strip() for line in reply.split("\n") if "  # (" in line)


def same_tree(one, other):
    return ast.dump(ast.parse(one)) == ast.dump(ast.parse(other))


def test_a_thousand_rounds_show_as_the_first_two_and_the_last(env):
    reply = traced(env, source := LOOP.format(rounds=1000))
    assert len(reply) < 800
    assert same_tree(script_in(reply), source)
    assert comments_in(reply).split("\n") == [
        "def squares(n):  # (0) n=1000",
        "found = []  # (1) found=[]",
        "for i in range(n):  # (2) i=0; (4) i=1; ...; (2000) i=999",
        "found.append(i * i)  # (3) found=[0]; (5) found=[0, 1]; ...; (2001) found=[0, 1, 4, 9, ..., 996004, 998001] (1000 items)",
        "return found  # (2002) __return__=[0, 1, 4, 9, ..., 996004, 998001] (1000 items)",
        "total = sum(squares(1000))  # (2003) total=332833500",
    ]


def test_a_far_longer_loop_claims_no_last_round_but_shows_how_it_failed(env):
    reply = traced(env, "def f():\n    for i in range(50000, -1, -1):\n        x = 1 // i\n\nf()\n")
    assert "for i in range(50000, -1, -1):  # (1) i=50000; (3) i=49999; ...\n" in reply
    assert re.search(r"x = 1 // i  # .*; \.\.\.; \(\d+\) i=0, x=1, __exception__=ZeroDivisionError", reply)


def check_shapes(env):
    reply = traced(env, SHAPES)
    assert same_tree(script_in(reply), SHAPES)
    # Python 3.6 writes KeyError('k',).
    assert comments_in(reply).replace(",)", ")").split("\n") == SHAPES_COMMENTS.split("\n")
    assert "trace_runner" not in reply


def test_generators_recursion_exceptions_and_statements_of_several_lines(env):
    check_shapes(env)


def test_no_repr_can_harm_the_run_or_the_comments(env):
    reply = traced(env, REPRS)
    assert reply.startswith("done\n\n")
    assert same_tree(script_in(reply), REPRS)
    assert re.findall(r"# \(\d+\) (.*)", reply)[:-1] == [
        *("raising=Raising()", "huge=Huge()", "endless=Endless()"),
        *("lines=one two\\r\\x00\\ud800", "proxy=Proxy()", "cycle=[[[...]]]"),
        f"text='{'ab' * 32}a...{'ab' * 7}' (2000000 long)",
        "number=<int of 28074 bits>",
        "unordered={1, <Huge>, <Raising>, one two\\r\\x00\\ud800}",
        "counts=Counter({0: 1, 1: 1, 2: 1, 3: 1, ...}) (100000 items)",
    ]


def test_crlf_and_latin_1(env):
    source = b"# coding: latin-1\r\n\x0cname = 'caf\xe9' \\\r\n  '!'\r\nsize = len(name)"
    reply = traced(env, source)
    assert same_tree(script_in(reply), source)
    assert comments_in(reply) == "'!'  # (0) name='café!'\nsize = len(name)  # (1) size=5"


def test_a_run_that_hangs_or_overflows_the_stack_is_still_shown(make_env):
    env = make_env(toolset=["trace"], command_timeout=4)
    reply = traced(env, "import time\nx = 1\ntime.sleep(999)\n")
    assert "time limit of 4 s" in reply
    assert "last seen at /tmp/s.py, line 3" in reply
    assert "x = 1  # (0) x=1" in reply
    reply = traced(make_env(toolset=["trace"]), "def f(n):\n    return f(n + 1)\n\nf(0)\n")
    assert "RecursionError" in reply
    assert "def f(n):  # (0) n=0; (1) n=1; ..." in reply


def test_a_failing_test_is_traced_into_the_repository_and_the_diff_stays_as_it_was(env):
    test = (
        "from calc import Counter, add\n\n\ndef test_it():\n    Counter().bump()\n    assert add(2, 3) == 5\n"
    )
    env.step(call("write", path="tests/test_new.py", content=test + "\n\ndef test_other():\n    pass\n"))
    before = env.unwrapped._workspace.sandbox.changes("/testbed")
    reply = env.step(call("trace", test="tests/test_new.py"))[0]
    assert reply.startswith("FAILED tests/test_new.py::test_it")
    assert "2 tests match. Only the first was run" in reply
    assert "assert add(2, 3) == 5  # (9) __exception__=AssertionError('assert -1 == 5" in reply
    assert "# calc/__init__.py, lines 4-5\ndef add(a, b):  # (7) a=2, b=3\n" in reply
    assert "self.count += 1  # (4) self.count=1" in reply
    assert env.unwrapped._workspace.sandbox.changes("/testbed") == before
    assert env.step(call("trace", test="tests/test_new.py"))[0] == reply

    env.step(FIX)
    focused = env.step(call("trace", test="tests/test_new.py::test_it", focus="add"))[0]
    assert focused.startswith("1 passed.")
    assert "__return__=5" in focused
    assert "def bump" not in focused
    assert env.step(SUBMIT)[4]["resolved"]


def test_of_more_than_fits_the_failure_is_shown_and_the_rest_is_named(env):
    body = "".join(f"    v{n} = 'value {n} ' * 5\n" for n in range(25))
    unused = "    if not inner:\n" + "        print('never')\n" * 70
    module = "".join(f"def f{n}():\n{body}\n\n" for n in range(40))
    module += (
        f"def inner():\n{unused}    else:\n        raise ValueError('deep')\n\n\ndef outer():\n    inner()\n"
    )
    env.step(call("write", path="calc/many.py", content=module))
    script = "from calc import many\nfor n in range(40):\n    getattr(many, f'f{n}')()\nmany.outer()\n"
    reply = traced(env, script)
    assert "characters omitted" not in reply
    assert re.findall(r"^def (\w+)", reply, re.M)[:4] == ["inner", "outer", "f39", "f38"]
    assert "    if not inner:\n# [lines 1123-1192 did not run]\n    else:\n        raise ValueError" in reply
    assert re.search(r"These also ran.*\ncalc/many.py: .*f20, f21", reply)
    assert re.findall(r"^def (\w+)", traced(env, script, focus="f20, f3"), re.M) == ["f20", "f3"]


def test_mistakes_get_a_reply(env):
    assert env.step(call("trace"))[0].startswith("Error: Give either test")
    assert "No such file or directory" in env.step(call("trace", script="nothing.py"))[0]
    assert "SyntaxError" in (reply := traced(env, "def broken(:\n"))
    assert "Comments show" not in reply
    assert "No tests ran" in env.step(call("trace", test="tests/nothing.py"))[0]


def test_a_config_file_switches_it_on(toy_task, tmp_path):
    (tmp_path / "run.toml").write_text('toolset = "default+trace"')
    actions = [call("trace", script="calc/__init__.py"), SUBMIT]
    [episode] = repairgym.rollout([toy_task], lambda x: actions[x.turn], config=tmp_path / "run.toml")
    assert "trace(test?, script?, focus?)" in episode.messages[0]["content"]
    assert "# calc/__init__.py, lines 1-14" in episode.messages[3]["content"]


def test_it_is_off_by_default(make_env):
    env = make_env()
    assert "trace" not in env.unwrapped.system_prompt
    assert "There is no tool 'trace'" in env.step(call("trace", script="x.py"))[0]


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.thorough)])
def test_comments_on_any_statements_leave_a_real_file_its_tree(count, tmp_path):
    rng = random.Random(count)
    ours, standard = Path(repairgym.__file__).parent, Path(sysconfig.get_path("stdlib"))
    files = sorted(
        x for x in [*ours.rglob("*.py"), *standard.glob("*.py")] if 500 < x.stat().st_size < 40_000
    )
    for file in rng.sample(files, count):
        data = file.read_bytes().replace(b"\n", rng.choice([b"\n", b"\r\n"]))
        (tmp_path / "copy.py").write_bytes(rng.choice([data, data.rstrip()]))
        source = read_source(str(tmp_path / "copy.py"))
        layout = Layout(source)
        starts = {layout.statement_at(line) for line in range(1, source.count("\n") + 2)}
        comments = {start: f'({start}) x=\'""" \\' for start in starts if rng.random() < 0.8}
        annotated = "\n".join(Annotator(source).annotated(comments))
        assert same_tree(annotated, data), file
        assert all(comment in annotated for comment in comments.values()), file


@pytest.mark.thorough
@pytest.mark.parametrize("python", ["3.6", "3.12", "3.13"])
def test_the_oldest_and_newest_interpreters_give_the_same_comments(python, make_env, tmp_path):
    files = {path: text for path, text in TOY_FILES.items() if path.endswith(".py")}
    task = Task(
        instance_id=f"calc-{python}",
        source=str(tmp_path),
        base_commit=commit(tmp_path, files),
        problem_statement="None.",
        fail_to_pass=["tests/test_calc.py::test_zero"],
        recipe=Recipe(toolchain=[f"python={python}"]),
    )
    env = make_env(tasks=[task], toolset=["trace"])
    check_shapes(env)
    assert "return a - b  # (2) __return__=3" in env.step(call("trace", test="tests/test_calc.py"))[0]


def test_a_project_in_another_language_is_refused(make_env, tmp_path):
    env = make_env(tasks=[shell.TOY.task(tmp_path)], toolset=["trace"])
    for arguments in ({"test": "zero"}, {"script": "calc.sh"}):
        assert env.step(call("trace", **arguments))[0].startswith("Error: Only Python projects")
