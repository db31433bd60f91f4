"""Task folders in Harbor's format."""

import textwrap

CHECK = '[ "$(cat /app/answer)" = 42 ]'


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return folder


def script(condition):
    return f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def write_task(folder, base="debian", settings="", dockerfile="", **files):
    """Write a task whose answer is 42. A keyword such as `tests__test_sh` replaces or adds a file."""
    named = {
        name.replace("__", "/").replace("_sh", ".sh").replace("_md", ".md"): x for name, x in files.items()
    }
    usual = {
        "task.toml": settings,
        "instruction.md": "Write the answer to /app/answer.\n",
        "environment/Dockerfile": f"FROM {base}\nWORKDIR /app\n{textwrap.dedent(dockerfile)}",
        "tests/test.sh": script(CHECK),
        "solution/solve.sh": "#!/bin/bash\necho 42 > answer\n",
    }
    return write_files(folder, usual | named)
