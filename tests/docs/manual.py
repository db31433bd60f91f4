"""The manual's pages and their code blocks. docs/contributing.md gives the rules for writing a block."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(x.relative_to(ROOT)) for x in (ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- needs: ([^\n]+) -->\n+)?(`{3,})(\w*)\n(.*?)^\2$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    needs: str | None
    """What a test machine lacks to run it."""

    @property
    def file_name(self):
        named = re.match(r"# ([\w.-]+\.(?:py|toml))\n", self.text)
        return named[1] if named and self.language != "bash" else None

    @property
    def runs(self):
        return self.language in ("bash", "python") and not self.needs and not self.file_name


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    text = text_of(page)
    return [
        Block(f"{page}:{text.count(chr(10), 0, x.start(4))}", x[3], x[4], x[1]) for x in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", text_of(page))
