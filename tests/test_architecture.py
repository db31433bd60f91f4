import ast
import re
from pathlib import Path

import repairgym

PACKAGE = Path(repairgym.__file__).parent
PAGE = Path(__file__).parent.parent / "docs/architecture.md"


def test_imports_follow_the_layers_of_the_architecture_page():
    table = PAGE.read_text("utf-8").partition("| under")[2].partition("\n\n")[0].splitlines()[2:]
    rank = {
        name: row for row, line in enumerate(table) for name in re.findall(r"`(\w+)/?`", line.split("|")[1])
    }
    upward = []
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = rank[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            parts = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
            if parts[:1] == ["repairgym"] and rank[parts[1] if parts[1:] else "cli"] > own:
                upward.append(f"{file} imports {node.module}")
    assert upward == []
