"""SWE-bench Pro: a statement in three columns, and test scripts that are published apart from the rows."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from repairgym.datasets.formats.scripts import applying, eval_script
from repairgym.datasets.formats.swe_bench import has_own_environment
from repairgym.datasets.row import Row
from repairgym.datasets.sources import IMPLIED_IMAGE
from repairgym.files import content_key
from repairgym.patches.paths import REPO_ROOT

IMAGES = "jefzda/sweap-images"
PARSER = "swe_bench_pro"
"""The `log_parser` that reads the JSON which the set's own parsers write."""
_SECTIONS = {"problem_statement": "", "requirements": "Requirements:\n", "interface": "New interfaces:\n"}
_SCRIPTS = {"run_script": "run_script.sh", "parsing_script": "parser.py"}
_WORKDIR, _WORKSPACE = "/app", "/tmp/workspace"


def matches(row: Row) -> bool:
    return any(row.get(column) is not None for column in ("selected_test_files_to_run", "dockerhub_tag"))


def columns(row: Row) -> dict[str, Any]:
    row.text("problem_statement")  # Unlike the other two sections, it is required.
    sections = ((heading, _unquoted(row.text(name, default=""))) for name, heading in _SECTIONS.items())
    found: dict[str, Any] = {"problem_statement": "\n\n".join(x + text for x, text in sections if text)}
    if row.get("eval_script") is None and all(_has_script(row, column) for column in _SCRIPTS):
        found |= {"eval_script": _script(row), "log_parser": PARSER}
    tag = row.text("dockerhub_tag", default="").strip()
    if tag and not has_own_environment(row):
        found |= {"image": f"{IMAGES}:{tag}", "workdir": _WORKDIR}
        if "eval_script" not in found:  # The scripts count on what the image has installed.
            found[IMPLIED_IMAGE] = True
    elif row.get("image"):
        found["workdir"] = row.get("workdir") or _WORKDIR
    return found


def with_scripts(row: Row, folder: Path) -> Row:
    """Adds the scripts that `folder` holds for the row, laid out as in the set's repository."""
    name = row.get("instance_id")
    if not (matches(row) and isinstance(name, str) and name == Path(name).name):
        return row
    scripts, place = {}, folder / "run_scripts" / name
    try:
        if place.is_dir():
            wanted = {column: file for column, file in _SCRIPTS.items() if not _has_script(row, column)}
            scripts = {column: (place / file).read_text("utf-8-sig") for column, file in wanted.items()}
    except (OSError, UnicodeDecodeError) as error:
        raise row.error(f"its scripts in {place} cannot be read ({error}). Copy them again.") from None
    return Row(row.place, row.fields | scripts)


def _has_script(row: Row, column: str) -> bool:
    """Tells a script from the one-line address of one, which some copies of the set have instead."""
    return "\n" in row.text(column, default="").strip()


def _unquoted(text: str) -> str:
    """Decodes a text that is stored as a JSON string, with its quotes and escapes."""
    with suppress(ValueError):
        text = json.loads(text) if text.startswith('"') else text
    return text.strip()


def _script(row: Row) -> str:
    """The set takes its tests from the fix's commit. No sandbox has that commit, so `test_patch` serves."""
    setup = [f"mkdir -p {_WORKSPACE}"]
    if (test_patch := row.text("test_patch", default="")).strip():
        setup.append(applying(test_patch))
    for column, file in _SCRIPTS.items():
        text = row.text(column).removesuffix("\n")
        end = f"EOF_{content_key(text)[:16]}"
        setup.append(f"cat > {_WORKSPACE}/{file} <<'{end}'\n{text}\n{end}")
    selected = ",".join(row.texts("selected_test_files_to_run"))
    out, err, results = (f"{_WORKSPACE}/{name}" for name in ("stdout.log", "stderr.log", "output.json"))
    commands = [
        f"bash {_WORKSPACE}/run_script.sh {selected and shlex.quote(selected)} > {out} 2> {err} || true",
        # The parsers expect the repository where the published image has it.
        rf"sed -i -E 's,(^|[^[:alnum:]_.-]|[0-9]m){REPO_ROOT}/,\1{_WORKDIR}/,g' {out} {err}",
        f"tail -c 20000 {out} {err}",
        f"rm -f {results}",
        f'"$(type -p python || echo python3)" {_WORKSPACE}/parser.py {out} {err} {results}',
        f"cat {results}",
    ]
    return eval_script(commands, folder=REPO_ROOT, setup=setup)
