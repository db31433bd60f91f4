"""SWE-rebench: SWE-bench's columns, with the test command and log parser in `install_config`."""

import re
import shlex
from contextlib import suppress
from typing import Any

from repairgym.datasets.formats.scripts import CONDA, applying, eval_script
from repairgym.datasets.row import Row
from repairgym.errors import InputError
from repairgym.patches.paths import REPO_ROOT

_PYTHON_FILE = re.compile(r"^\+\+\+ b/(.+\.py)\t?$", re.MULTILINE)
_DURATION = re.compile(r"[\[(]\s*+[\d.]++\s*+m?s\s*+[\])]\s*+$|\sin [\d.]++ m?sec\b", re.IGNORECASE)


def matches(row: Row) -> bool:
    return row.get("install_config") is not None and row.get("eval_script") is None


def is_v2(row: Row) -> bool:
    """Tells V2 from V1, which installs only Python. It works on a loaded task's own columns too."""
    with suppress(InputError):  # A row with a script of its own may mean anything by this column.
        return row.get("install_config") is not None and row.nested("install_config").get("python") is None
    return False


def without_duration(name: str) -> str:
    """V2 compares names without the time that the test took, in its lists and in a log alike."""
    return _DURATION.sub("", name).strip()


def columns(row: Row) -> dict[str, Any]:
    config, test_patch = row.nested("install_config"), row.text("test_patch", default="")
    command = config.get("test_cmd")
    commands = [command] if isinstance(command, str) else config.texts("test_cmd")
    if not any(map(str.strip, commands)):
        raise config.error("`test_cmd` is missing. Give the command that runs the tests.")
    image = row.text("docker_image", default="") or row.text("image_name", default="")
    setup = [applying(test_patch)] if test_patch.strip() else []
    found = {"image": row.get("image") or image or None, "log_parser": config.get("log_parser")}
    if not is_v2(row):
        # V1 is laid out like SWE-bench, and its command takes the test files.
        commands[-1] = f"{commands[-1].rstrip()} {shlex.join(_PYTHON_FILE.findall(test_patch))}"
        return found | {"eval_script": eval_script(commands, folder=REPO_ROOT, setup=[CONDA, *setup])}
    for column in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        found[column] = [without_duration(name) for name in row.texts(column)]
    workdir = f"/{row.text('repo').rpartition('/')[2]}" if found["image"] else None
    return found | {"workdir": workdir, "eval_script": eval_script(commands, folder=REPO_ROOT, setup=setup)}
