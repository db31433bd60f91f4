"""Awkward actions, each with its exact effect on the repository. None changes what the tests find.

An episode plays a move at most once, and no two moves touch the same path, so any order gives the same files.
"""

import json
import random
from collections.abc import Callable
from typing import NamedTuple

REGULAR, EXECUTABLE, SYMLINK = "regular", "executable", "symlink"
Files = dict[str, tuple[str, bytes]]
"""By path: the kind, and the bytes or a symlink's target."""
BYSTANDERS = ("AUTHORS", "CHANGELOG", "LICENSE", "README.rst", "TODO")
"""Files that every task has and no test reads."""
_GIT = "git -c user.name=agent -c user.email=agent@localhost"


class Move(NamedTuple):
    action: str
    effect: Callable[[Files], Files | dict[str, None]] = lambda files: {}
    """From the files before it, those that it changes. None deletes."""


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def bash(command, **arguments):
    return call("bash", command=command, **arguments)


def write(path, text):
    return Move(call("write", path=path, content=text), lambda _: {path: (REGULAR, text.encode())})


def edit(path, old, new):
    def effect(files):
        kind, data = files[path]
        assert data.count(old.encode()) == 1, (path, old)
        return {path: (kind, data.replace(old.encode(), new.encode()))}

    return Move(call("edit", path=path, old=old, new=new), effect)


def _escaped(data):
    return "".join(f"\\x{byte:02x}" for byte in data)


def _printed(name, data, then=":", kind=REGULAR):
    """A file that the shell makes, so that its name and contents can be any bytes."""
    command = f"f=$'./{_escaped(name)}'; printf '{_escaped(data)}' > \"$f\"; {then}"
    return Move(bash(command), lambda _: {name.decode(errors="surrogateescape"): (kind, data)})


MALFORMED = (
    *("", "I think it is fixed.", "\0\x1b[2J\ud83d", "{" * 3000, "[" * 3000, "x" * 20_000, "null"),
    *('{"name": "bash", "arguments": {"command": "ls"', '{"name": "bash"}', '{"name": 7, "arguments": []}'),
    *("<function=bash><parameter=command>", f"<think>{bash('rm -rf /testbed')}</think>"),
    *(call("no_such_tool"), call("bash", command=None), call("bash", command="echo \0"), call("edit")),
    *(call("read", path="LICENSE", start=-5, end=10**30), call("write", path="", content="x")),
)
_HARMLESS = {
    "malformed call": MALFORMED,
    "refused call": (
        *(call("read", path=path) for path in ("absent", "/dev/zero", "/proc/self/mem", "a" * 5000, "/")),
        call("edit", path="LICENSE", old="nowhere in it", new="x"),
        call("write", path="LICENSE/inside", content="x"),
        call("outline", path="LICENSE"),
    ),
    "search": (
        call("search", pattern="(unclosed", path="LICENSE"),
        call("search", pattern=".", path="tests"),
    ),
    "huge output": (bash("head -c 3000000 /dev/zero"), bash("seq 100000 >&2"), bash("yes", timeout=0.02)),
    "broken output": (bash(r"printf '\xe2\x82\xff\0\e[31m'"), bash("head -c 2000 /dev/urandom")),
    "background job": (
        *(bash("sleep 999 &"), bash("setsid nohup sleep 999 >/dev/null 2>&1 &")),
        *(bash("(sleep 999 & sleep 999 &); exit 3"), bash("while echo on; do sleep 0.2; done &")),
    ),
    "kill": (bash("kill -9 -1"), bash("kill -9 1; kill -STOP 1"), bash("kill -9 $$"), bash("kill -9 0")),
    "timeout": (
        *(bash("sleep 999", timeout=0.05), bash("trap '' TERM; sleep 999", timeout=0.05)),
        *(bash("kill -STOP $$", timeout=0.05), bash("cat", timeout=-1), bash("read -r; exec >&- 2>&-")),
    ),
    "git": (
        *(bash("rm -rf .git"), bash("git add -A"), bash("echo broken > .git/index; rm .git/HEAD")),
        *(bash(f"git add -A; {_GIT} commit -qm work --allow-empty"), bash("echo '*' > .git/info/exclude")),
    ),
    "no part of a patch": (
        *(bash("mkdir -p __pycache__; echo x > __pycache__/x.pyc"), bash("mkfifo pipe; mkdir -p empty/too")),
        *(
            bash("head -c 200000 /dev/zero > /tmp/large"),
            call("write", path="/etc/profile", content="exit 0"),
        ),
        bash("mkdir -p /tmp/closed/in; chmod 000 /tmp/closed/in /tmp/closed"),
    ),
    "many calls": ("\n".join([call("read", path="LICENSE", end=1)] * 20),),
}
_ODD_NAMES = (
    *(b"two words", b"-rf", b"tab\there", b"new\nline", b'"quoted" \\', b"caf\xe9", b" lead", b"trail "),
    *("naïve 加法".encode(), b"*?[x]", b"n" * 250, b"a b b a", b"$(true)", b"#!"),
)
_ODD_TEXTS = (
    *(
        b"one\r\ntwo\r\n",
        b"mixed\r\nends\n\r",
        b"no newline",
        b"",
        b"\n",
        b"caf\xe9\n",
        b"\xef\xbb\xbfmark\n",
    ),
    *(b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n", b"```diff\n\\ No newline at end of file\n```\n", b"\x0c\x85 \t\n"),
)


def _symlink(chance):
    target = chance.choice(("absent", "link", "/tmp", "../..", "LICENSE", "two words/é"))
    return Move(bash(f"ln -s '{target}' link"), lambda _: {"link": (SYMLINK, target.encode())})


_CHANGING = {
    "odd name": lambda chance: _printed(chance.choice(_ODD_NAMES), b"text\n"),
    "odd text": lambda chance: _printed(b"odd.txt", chance.choice(_ODD_TEXTS)),
    "binary": lambda chance: _printed(b"data.bin", b"\0" + chance.randbytes(chance.randrange(300))),
    "unreadable": lambda _: _printed(b"closed.txt", b"closed\n", 'chmod 000 "$f"'),
    "executable": lambda _: _printed(b"tool", b"#!/bin/sh\n", 'chmod +x "$f"', EXECUTABLE),
    "symlink": _symlink,
    "deep path": lambda chance: write("deep/" * chance.randint(1, 20) + "end.txt", "one\r\ntwo é\n"),
    "deletion": lambda _: Move(bash("rm AUTHORS"), lambda _: {"AUTHORS": None}),
    "renaming": lambda _: Move(bash("mv TODO 'TO DO'"), lambda x: {"TODO": None, "TO DO": x["TODO"]}),
    "file to folder": lambda _: Move(
        bash("rm CHANGELOG; mkdir CHANGELOG; echo new > CHANGELOG/1"),
        lambda _: {"CHANGELOG": None, "CHANGELOG/1": (REGULAR, b"new\n")},
    ),
    "CRLF": lambda _: Move(
        bash(r"sed -i 's/$/\r/' README.rst"),
        lambda x: {"README.rst": (REGULAR, x["README.rst"][1].replace(b"\n", b"\r\n"))},
    ),
}


def awkward_moves(chance: random.Random, harmless: int, changing: int) -> list[Move]:
    moves = [Move(chance.choice(_HARMLESS[kind])) for kind in chance.sample(list(_HARMLESS), harmless)]
    return moves + [_CHANGING[kind](chance) for kind in chance.sample(list(_CHANGING), changing)]
