"""Reading a log with the parser that the multi-swe-bench package has for a pull request.

The package takes seconds to import, and it prints as it is imported and as it parses. So it runs in a
process of its own, with this module as the program.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import lru_cache
from typing import Any

from repairgym.errors import SandboxError, SetupError
from repairgym.extras import install_command

_SECONDS = 600


def statuses(pull_request: Mapping[str, Any], log: str) -> dict[str, str]:
    """Gives each test's status, or nothing if the package has no such parser or that refuses the log."""
    return dict(_ask(json.dumps({"pull_request": pull_request, "log": log}).encode()))


@lru_cache(maxsize=8)
def _ask(request: bytes) -> dict[str, str]:
    """Keeps recent answers, since the reference fix's log is read again for every patch."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__], input=request, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SandboxError("Multi-SWE-bench's parser did not finish in time. Run fewer workers.") from None
    if done.returncode < 0:
        raise SandboxError(f"Multi-SWE-bench's parser was ended by signal {-done.returncode}. Try again.")
    if done.returncode:
        raise SetupError(
            f"The multi-swe-bench package does not load. Run `{install_command('swebench')}`. "
            f"It said: {done.stderr.decode(errors='replace')[-500:]}"
        )
    found: dict[str, str] = json.loads(done.stdout)
    return found


def _parse(pull_request: dict[str, Any], log: str) -> dict[str, str]:
    from multi_swe_bench.harness.image import Config
    from multi_swe_bench.harness.instance import Instance
    from multi_swe_bench.harness.pull_request import Base, PullRequest

    unused = {"state": "", "title": "", "body": "", "resolved_issues": [], "fix_patch": ""}
    pull = PullRequest(**pull_request, **unused, base=Base("", "", ""))
    try:
        result = Instance.create(pull, Config(need_clone=False, global_env=None, clear_env=False)).parse_log(
            log
        )
    except Exception:  # noqa: BLE001 - parsers fail in any way on text that they do not expect.
        return {}
    return {name: x for x in ("passed", "skipped", "failed") for name in getattr(result, f"{x}_tests")}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        parsed = _parse(**json.load(sys.stdin))
    json.dump(parsed, sys.stdout)
