"""Building Dockerfiles with no daemon. Docker's own builder and bash are the oracles."""

import io
import random
import subprocess
import tarfile
from contextlib import closing

import pytest

import repairgym
from repairgym import BuildError, Limits
from repairgym.images.dockerfile import build_environment
from repairgym.images.dockerfile_syntax import expand, parse
from repairgym.sandbox.docker import connect

from harbor_tasks import write_files

LISTING = "cd /w && find . -printf '%p %y %m %l\\n' | sort && grep -rI '' . | sort; env | grep ^V_ | sort"


def run_in(container, command, backend="native"):
    with closing(repairgym.get_backend(backend).start(container.image, Limits())) as sandbox:
        return sandbox.run(command, timeout=60).output


@pytest.fixture
def build(tmp_path, toy_image):
    def build(text, backend="native", **files):
        write_files(tmp_path, {"Dockerfile": text.replace("BASE", toy_image.tag), **files})
        return build_environment(tmp_path, backend)

    return build


def test_instructions_are_joined_and_here_documents_read():
    text = "# syntax=x\r\nfrom a\r\nRUN --mount=a=b one \\\r\n  # note\r\n\r\n two $((1<<2)) '<<X'\r\nRUN cat <<A <<-'B'\r\nFROM z \\\r\n# kept\r\nA\r\n\tb\r\n\tB\r\nENV A=1"
    found = parse(b"\xef\xbb\xbf" + text.encode())
    assert [(x.line, x.name, x.flags, x.value) for x in found] == [
        (2, "FROM", (), "a"),
        (3, "RUN", (("mount", "a=b"),), "one  two $((1<<2)) '<<X'"),
        (7, "RUN", (), "cat <<A <<-'B'"),
        (13, "ENV", (), "A=1"),
    ]
    assert [(x.text, x.is_literal) for x in found[2].documents] == [
        ("FROM z \\\n# kept\n", False),
        ("b\n", True),
    ]


def test_words_expand_as_in_bash():
    draw, variables = random.Random(0), {"A": "x y", "E": ""}
    plain = [
        "a",
        "/",
        "$A",
        "${A}",
        "$E-",
        "${N}",
        "${N:-d}",
        "${E:-$A}",
        "${E-d}",
        "${A:+p}",
        "${N+p}",
        "\\$A",
    ]
    parts = [*plain, *(f'"{x} \'"' for x in plain), *(f"'{x} \"'" for x in plain), "\\ ", '"\\n\\""']
    words = ["".join(draw.choices(parts, k=draw.randint(1, 4))) for _ in range(300)]
    script = "".join(f'x={word}; echo "$x"\n' for word in words)
    said = subprocess.run(
        ["/bin/bash", "-c", script], env=variables, capture_output=True, text=True, check=True
    )
    assert [expand(word, variables) for word in words] == said.stdout.split("\n")[:-1]


@pytest.mark.thorough
def test_an_image_is_what_docker_builds(build, tmp_path, toy_image):
    with tarfile.open(tmp_path / "data.txz", "w:xz") as tar:
        (info := tarfile.TarInfo("packed/inner")).size = 3
        tar.addfile(info, io.BytesIO(b"in\n"))
    files = ["a.txt", "b.txt", "no.log", "src/deep/yes.log", "src/x.pyc", "skip/me", "skip/keep", "two words"]
    write_files(tmp_path, {name: f"{name}\n" for name in files})
    (tmp_path / "src/link").symlink_to("/etc/hostname")
    (tmp_path / "a.txt").chmod(0o755)
    container = build(
        """ARG FIRST=BASE
FROM $FIRST AS Maker
RUN mkdir -p /made/sub && echo made > /made/sub/file && chmod 700 /made/sub
FROM BASE
ARG FIRST
ARG NAME=given
ENV V_A="one two" V_B=${NAME}\\ x V_C=${V_A:-unset}
ENV V_OLD a "quoted" $V_A
WORKDIR /w
WORKDIR sub
COPY . all
COPY *.txt ../globbed/
COPY a.txt /w/renamed
COPY a.txt all/src
COPY ["two words", "./"]
COPY --from=maker /made /w/staged
ADD data.txz b.txt /w/added/
RUN echo "$NAME $V_B $PWD ${FIRST%:*}" > seen && rm all/b.txt && rm -r all/src/deep && mkdir all/src/deep
SHELL ["/bin/bash", "-c"]
RUN [[ -e seen ]] && echo $0 >> seen
RUN ["cp", "seen", "$NAME"]
""",
        **{".dockerignore": "*.log\n**/*.pyc\n/skip/\n!skip/keep\ndata.t?z\n!data.txz\n"},
    )
    repairgym.get_backend("docker").load(toy_image)
    client = connect()
    said = list(client.build(path=str(tmp_path), forcerm=True, decode=True))
    [theirs] = [line["aux"]["ID"] for line in said if "aux" in line][-1:]
    try:
        command = ["docker", "run", "--rm", "--network=none", theirs, "bash", "-c", LISTING]
        expected = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    finally:
        for image in reversed([line["aux"]["ID"] for line in said if "aux" in line]):
            client.remove_image(image, force=True)
    assert "./staged/sub/file:made" in expected
    assert run_in(container, LISTING).splitlines() == expected.splitlines()
    assert container.workdir == "/w/sub"


def test_here_documents_mounts_and_modes(build):
    container = build(
        """FROM nowhere.invalid/unused AS unused
FROM BASE
ENV WHO=you
WORKDIR /w
COPY --chmod=500 <<ONE <<"TWO" ./
"$WHO" \\$WHO
ONE
$WHO
TWO
RUN <<END
#!/usr/bin/env python
open("python", "w").write("ran\\n")
END
RUN --network=none --mount=type=cache,target=/cache --mount=source=given,target=/w/lent cat - lent > out <<END && touch /cache/x
$WHO
END
RUN touch -d 2020-02-02 python
""",
        given="lent\n",
    )
    seen = run_in(
        container, "ls /cache lent 2>&1 | wc -l; cat ONE TWO python out; stat -c %a ONE; date -r python +%F"
    )
    assert seen == '2\n"you" $WHO\n$WHO\nran\nyou\nlent\n500\n2020-02-02\n'


USERS = """FROM BASE
WORKDIR /w
RUN --network=none echo bob:x:1000:1000::/home/bob:/bin/sh >> /etc/passwd && echo a > closed && chmod 0 closed \\
  && mkdir open own && chmod 777 open && chown bob own
COPY --chown=bob:7 given sub/
RUN --network=none true
"""
AS_BOB = """echo b >> closed; stat -c '%n %u:%g %a' open own sub sub/given
setpriv --reuid 1000 --clear-groups sh -c 'id -u; touch open/a own/a /dev/shm/a; cat closed' 2>&1
for x in mem environ fd/0 fd/1; do (: < /proc/1/$x) 2>/dev/null && echo opened $x; done
unshare --user true 2>/dev/null && echo nested; python -c 'import threading; threading.Thread().start()'"""


def test_users_and_owners_are_kept_and_root_cannot_reach_the_guest(build, backend):
    if not repairgym.get_backend(backend).has_users:
        pytest.skip("only root has other users on the native backend")
    assert run_in(build(USERS, backend, given="x"), AS_BOB, backend).splitlines() == [
        *("open 0:0 777", "own 1000:0 755", "sub 1000:7 755", "sub/given 1000:7 644"),
        *("1000", "cat: closed: Permission denied"),
    ]


def test_root_stands_in_for_every_user_where_there_is_no_other(build, monkeypatch):
    monkeypatch.setattr(repairgym.get_backend("native"), "has_users", False)
    assert run_in(build(USERS, given="y"), AS_BOB).splitlines() == [
        *("open 0:0 777", "own 0:0 755", "sub 0:0 755", "sub/given 0:0 644", "0", "a", "b"),
    ]


@pytest.mark.thorough
def test_a_shared_beginning_is_run_once_and_many_layers_are_merged(build):
    start = "FROM BASE\nRUN --network=none echo $$ $(date +%N) > /token\n"
    first = run_in(build(start), "cat /token")
    steps = "".join(f"COPY token /n/{n}\nRUN --network=none rm -f /n/{n - 1}\n" for n in range(11))
    many = build(start + steps, token="x")
    assert len(many.image.layers) < 25
    assert run_in(many, "cat /token; ls /n") == f"{first}10\n"


def test_an_image_is_imported_or_else_its_dockerfile_built(tmp_path, toy_image, caplog):
    write_files(tmp_path / "plain", {"note": "copied"})
    imported = build_environment(tmp_path / "plain", docker_image=toy_image.tag)
    assert run_in(imported, "cat /testbed/note") == "copied"
    write_files(tmp_path / "both", {"Dockerfile": f"FROM {toy_image.tag}\nWORKDIR /built"})
    assert build_environment(tmp_path / "both", docker_image=toy_image.tag).workdir == "/testbed"
    assert build_environment(tmp_path / "both", docker_image=f"oci:{tmp_path}/absent").workdir == "/built"
    assert "its image cannot be had" in caplog.text


def test_no_file_of_the_host_is_copied_through_a_symlink(build, tmp_path, tmp_path_factory):
    private = write_files(tmp_path_factory.mktemp("private"), {"key": "secret"})
    (tmp_path / "link").symlink_to(private)
    for source in ("link/key", "link", f"../{private.name}/key"):
        with pytest.raises(BuildError, match="There is no"):
            build(f"FROM BASE\nCOPY {source} /key\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no FROM"),
        ("RUN true", "only ARG may come before FROM"),
        ("FROM scratch\nRUN true", "without glibc and bash"),
        ("FROM --platform=windows/amd64 BASE", "It is for windows"),
        ("FROM BASE\nRUN echo cause; false", r"line 2 \(RUN echo cause; false\).*\ncause"),
        ("FROM BASE\nRUN cat <<END\ntext", "END of line 2 has no end"),
        ("FROM BASE\nRUN --mount=type=secret,id=key true", "type=secret,id=key is not supported"),
        ("FROM BASE\nCOPY --parents a b", "--parents is not supported"),
        ("FROM BASE\nADD https://example.invalid/a /a", "on the network is not supported"),
        ("FROM BASE\nENV A=${B#x}", r"\$\{B#x\} is not supported"),
        ("FROM BASE\nRUNN true", "no such instruction"),
        ("FROM BASE\nCOPY", "no arguments"),
        ("# escape=`\nFROM BASE", "`escape` directive"),
    ],
)
def test_what_cannot_be_built_is_named(build, text, message):
    with pytest.raises(BuildError, match=f"(?s)Dockerfile: .*{message}"):
        build(text)
