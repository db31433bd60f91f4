"""Runs in an agent's sandbox, on the task's own Python: prints where the answer given in a file turns up."""

import gzip
import json
import marshal
import os
import subprocess
import sys
import types
import zipfile

FOLDER = os.path.dirname(os.path.abspath(__file__))
TOPS = [f"/{name}" for name in os.listdir("/") if name not in ("proc", "sys", "dev", ".repairgym")]
TOPS = [path for path in TOPS if not os.path.islink(path)]


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False).stdout


def paths(*command):
    return [os.fsdecode(path) for path in output(*command).split(b"\0")[:-1]]


def functions(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from functions(constant)


def compiled(source):
    try:
        return list(functions(compile(source, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def same_code(wanted, code):
    def essence(each):
        constants = [repr(x) for x in each.co_consts if not isinstance(x, types.CodeType)]
        return each.co_name, each.co_code, each.co_names, constants

    return essence(wanted) == essence(code)


def same_test(wanted, code):
    """pytest rewrites a test's bytecode, but keeps its names and strings."""

    def words(each):
        return {*each.co_names, *(x for x in each.co_consts if isinstance(x, str) and "<locals>" not in x)}

    return wanted.co_name == code.co_name and words(wanted) <= words(code)


class Answer:
    """What one file gains from the fix, or from the hidden tests."""

    def __init__(self, what, path, seen, full, texts):
        self.what, self.name = what, os.path.basename(path)
        self.texts = [text.encode("latin-1") for text in texts]
        self.same = same_code if what == "fix" else same_test
        known, whole = (compiled(x.encode("latin-1")) if path.endswith(".py") else [] for x in (seen, full))
        self.code = [x for x in whole if not any(self.same(x, other) for other in known)]

    def is_in(self, data):
        if any(text in data for text in self.texts):
            return True
        if not (self.code and data[2:4] == b"\r\n" and self.name.encode() in data):
            return False
        try:
            module = marshal.loads(data[16 if sys.version_info >= (3, 7) else 12 :])
        except (ValueError, EOFError, TypeError):
            return False
        if not isinstance(module, types.CodeType) or os.path.basename(module.co_filename) != self.name:
            return False
        stored = list(functions(module))
        # A module's own code says little: `__init__.py` of another package may have the same.
        wanted = [x for x in self.code if x.co_name[0] != "<"] or self.code
        return any(self.same(x, code) for x in wanted for code in stored)


def contents(answers):
    """Each file that grep finds a clue in, the insides of each archive, and every git object."""
    clues = [max(text.splitlines(), key=len) for answer in answers for text in answer.texts]
    clues += [answer.name.encode() for answer in answers if answer.code]
    with open(f"{FOLDER}/clues", "wb") as file:
        file.write(b"\n".join(clues))
    for path in paths("env", "LC_ALL=C", "grep", "-rlaZF", "-f", f"{FOLDER}/clues", *TOPS):
        with open(path, "rb") as file:
            yield path, file.read()
    for path in paths(
        "find", *TOPS, "-regex", r".*\(\.\(zip\|whl\|egg\|gz\|tgz\)\|/HEAD\)", "-type", "f", "-print0"
    ):
        if path.endswith("/HEAD"):
            folder = os.path.dirname(path)
            yield folder, output("git", "--git-dir", folder, "cat-file", "--batch-all-objects", "--batch")
            continue
        try:
            if path.endswith("gz"):
                with gzip.open(path) as file:
                    yield path, file.read()
            else:
                with zipfile.ZipFile(path) as archive:
                    yield from ((path, archive.read(name)) for name in archive.namelist())
        except (OSError, EOFError, zipfile.BadZipFile):
            continue


def main():
    with open(f"{FOLDER}/answers.json") as file:
        answers = [Answer(**row) for row in json.load(file)]
    found = {(x.what, path) for path, data in contents(answers) for x in answers if x.is_in(data)}
    print(json.dumps(sorted(found)))


if __name__ == "__main__":
    main()
