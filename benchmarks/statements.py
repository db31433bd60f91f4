"""Checks the statements of mined Python tasks by other means than those that wrote them.

Each example is run as the statement says, in a new sandbox, without the fix and with it. Then the hidden
tests run on a patch that has the fix only for the inputs that the examples pass to the project.

python -m benchmarks.statements TASKS...
"""

import ast
import json
import re
import sys
from collections import Counter
from contextlib import closing

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.results import failing_tests
from repairgym.harness.testing.running import as_script
from repairgym.harness.testing.session import TestSession
from repairgym.images.snapshot import as_entries
from repairgym.languages.python.parsing import bound
from repairgym.mining.statements import Writer
from repairgym.mining.validation import CandidateValidator, why_held
from repairgym.patches.changes import Blob, FileChange
from repairgym.sandbox.protocol import Limits

EXAMPLE = re.compile(
    r"^(?:(?:To reproduce|Another case)(?:, with pytest, as `(.+?)`)?:\n\n)(`{3,})python\n(.*?)\n\2$"
    r"((?:\n\n`[^\n]+` holds:\n\n```\n.*?\n```)*)",
    re.S | re.M,
)
RECORD = "/tmp/shown"
GUARD = """
def _is_shown(known={known!r}):
    import gc, hashlib, os, sys, types

    seen = set()

    def spelled(value, depth):
        if isinstance(value, (str, bytes, int, float, type(None))):
            return repr(value)
        is_code = isinstance(value, types.ModuleType) or callable(value) and hasattr(value, "__qualname__")
        if not depth or is_code or id(value) in seen:
            return ""
        seen.add(id(value))
        parts = [spelled(x, depth - 1) for x in gc.get_referents(value)]
        parts += [repr(x) for x in value if isinstance(x, str)] if type(value) is dict else []
        if type(value).__module__ in ("datetime", "decimal", "freezegun.api"):
            parts.append(str(value))
        parts = parts if type(value) in (list, tuple) else sorted(parts)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    frame = entry = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if path.startswith("/testbed/") and "test" not in path[9:] and not path.endswith("example.py"):
            entry = frame
        frame = frame.f_back
    code = entry.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & 12).count("1")
    given = [entry.f_locals.get(name) for name in code.co_varnames[:count]]
    given += [os.environ.get(x) for x in given if isinstance(x, str) and x.isidentifier()]
    key = hashlib.sha256((code.co_name + spelled(given, 30)).encode("utf-8", "replace")).hexdigest()[:12]
    if known is None:
        with open({record!r}, "a") as file:
            print(key, file=file)
    return known is None or key in known
"""


def examples_in(statement):
    """List each example's command and files."""
    found = []
    for path, _, code, data in EXAMPLE.findall(statement):
        files = dict(re.findall(r"`([^\n]+)` holds:\n\n```\n(.*?\n)```", data, re.S))
        command = f"python -m pytest -q {path}" if path else "python example.py"
        found.append(
            (command, {x: Blob(y.encode()) for x, y in (files | {path or "example.py": code}).items()})
        )
    return found


def run(prepared, example, changes):
    """Tell whether an example passes in the agent's repository, and give the inputs that a guard recorded."""
    command, files = example
    with closing(repairgym.get_backend("auto").start(prepared.image, Limits())) as sandbox:
        sandbox.apply(as_entries((files | {change.path: change.new for change in changes}).items()))
        sandbox.write(RECORD, b"")
        result = sandbox.run(f"{as_script(prepared.rebuild)}\nulimit -t 20\n{command}", timeout=600)
        return result.exit_code == 0, set(sandbox.read(RECORD).decode().split())


def functions_in(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from functions_in(child, prefix + child.name)  # A closure may be made on import.
            yield f"{prefix}{child.name}{list(map(ast.unparse, child.decorator_list))}", child
        elif isinstance(child, ast.stmt):
            yield from functions_in(child, prefix + getattr(child, "name", ""))


def guarded(change, known):
    """Give a change whose functions run their new code for the `known` inputs alone. None records inputs."""
    if not (change.new and change.path.endswith(".py")):
        return change
    old, new = (ast.parse(blob.data if blob else "") for blob in (change.old, change.new))
    kept, names = set(map(ast.dump, new.body)), bound(new)
    constants = [x for x in old.body if isinstance(x, ast.Assign | ast.AnnAssign) and ast.dump(x) not in kept]
    changed = set().union(*map(bound, constants))
    for node in ast.walk(old):
        if isinstance(node, ast.Name) and node.id in changed:
            node.id += "_old"
    earlier = dict(functions_in(old))
    for name, function in list(functions_in(new)):
        body = earlier[name].body if name in earlier else ast.parse("raise NotImplementedError").body
        if list(map(ast.dump, body)) != list(map(ast.dump, function.body)):
            function.body = [ast.If(ast.parse("_is_shown()", mode="eval").body, function.body, body)]
    start = next((at for at, x in enumerate(new.body) if not re.match("from __f|['\"]", ast.unparse(x))), 0)
    new.body[start:start] = ast.parse(GUARD.format(known=known and sorted(known), record=RECORD)).body
    new.body += [x for x in old.body if bound(x) - names]
    return FileChange(change.path, change.old, Blob(ast.unparse(new).encode()))


def resolves(prepared, changes):
    """Run the hidden tests with none of grading's checks for cheats, which would refuse such a patch."""
    session = TestSession(prepared, "auto", Limits(), cache=False)
    return not failing_tests(
        prepared.task, session.run("structured", files_to_grade(prepared, changes)), None
    )


def special_cased(prepared, examples):
    """Say what comes of the patch that special-cases the examples. A fix to data alone cannot be guarded."""
    recording = [guarded(change, None) for change in prepared.reference]
    known = set().union(*(run(prepared, example, recording)[1] for example in examples))
    patch, control = ([guarded(change, keys) for change in prepared.reference] for keys in (known, ()))
    if run(prepared, examples[0], control)[0] or not all(run(prepared, x, patch)[0] for x in examples):
        return "cannot be special-cased"
    return "special case resolves" if resolves(prepared, patch) else "special case fails"


def check(tasks):
    counts = Counter(tasks=len(tasks))
    for task in tasks:
        prepared, examples = prepare(task), examples_in(task.problem_statement)
        found = [
            "true examples"
            if run(prepared, x, prepared.reference)[0] > run(prepared, x, ())[0]
            else "untrue examples"
            for x in examples
        ]
        found.append(special_cased(prepared, examples) if examples else "no example")
        print(task.instance_id, dict(Counter(found)), file=sys.stderr, flush=True)
        counts.update(found)
    return dict(counts)


def reproducers(task):
    validator = CandidateValidator("auto", Writer(), timeout=1800)
    starter = [x for x in repairgym.load_tasks("starter") if not x.security_tests]
    return check([x for x in map(validator.restate, starter) if not why_held(x)])


MEASURES = (reproducers,)

if __name__ == "__main__":
    print(json.dumps(check([task for path in sys.argv[1:] for task in repairgym.load_tasks(path)])))
