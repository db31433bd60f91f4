"""Show a file's lines, one of its symbols, or its outline."""

from repairgym.envs.tools.text import MAX_BYTES, MAX_LINES, TextFile
from repairgym.envs.workspace import ToolError
from repairgym.languages import syntax

_MAX_PARSED_BYTES = 2 << 20
_MAX_SUGGESTIONS = 40


def show_lines(file: TextFile, start: int | None, end: int | None, *, how_to_go_on: str) -> str:
    """Numbered lines; a negative `end` is the last. `how_to_go_on` is a template of the next `start`."""
    total = file.line_count
    if total == 0:
        return f"[{file.path} is empty.]"
    start = start or 1
    end = total if end is None or end < 0 else min(end, total)
    if not 1 <= start <= end:
        raise ToolError(f"{file.path} has lines 1 to {total}. Ask for a range within them, lowest first.")
    lines = file.numbered(start, end)
    last = start + len(lines) - 1
    if last < end:
        lines.append(f"[Lines {start}-{last} of {total}. For more, use {how_to_go_on.format(last + 1)}.]")
    return "\n".join(lines)


def show_symbol(file: TextFile, name: str) -> str:
    """The lines of every definition of `name`; past the bounds, only where the others are."""
    source = _parsable_source(file)
    symbols = syntax.find_symbols(file.path, source, name)
    if not symbols:
        names = list(dict.fromkeys(symbol.name for symbol in syntax.outline(file.path, source)))
        wanted = name.rpartition(".")[2].lower()
        names.sort(key=lambda known: wanted not in known.lower())
        listed = ", ".join(names[:_MAX_SUGGESTIONS]) + (", ..." if len(names) > _MAX_SUGGESTIONS else "")
        raise ToolError(f"{file.path} does not define {name[:100]!r}. It defines: {listed or 'nothing'}.")
    parts: list[str] = []
    for index, symbol in enumerate(symbols):
        part = show_lines(file, symbol.start, symbol.end, how_to_go_on=f"start={{}}, end={symbol.end}")
        if parts and (index == _MAX_SUGGESTIONS or sum(map(len, parts)) + len(part) > MAX_BYTES):
            places = ", ".join(f"{other.start}-{other.end}" for other in symbols[index:][:_MAX_SUGGESTIONS])
            parts.append(f"[{len(symbols) - index} more not shown, at lines {places}.]")
            break
        parts.append(part)
    return "\n\n".join(parts)


def show_outline(file: TextFile) -> str:
    """One line a definition. A long outline loses its deepest levels first."""
    symbols = syntax.outline(file.path, _parsable_source(file))
    if not symbols:
        return f"[{file.path} defines no classes or functions.]"
    for depth in (None, 1, 0):
        lines = [
            f"{'  ' * symbol.depth}{symbol.start}-{symbol.end} {symbol.signature}"
            for symbol in symbols
            if depth is None or symbol.depth <= depth
        ]
        text = "\n".join(lines[:MAX_LINES])
        if len(lines) <= MAX_LINES and len(text) <= MAX_BYTES:
            break
    if len(text) > MAX_BYTES:
        text = text[:MAX_BYTES].rpartition("\n")[0]
    hidden = len(symbols) - text.count("\n") - 1
    return f"{text}\n[{hidden} more definitions are not shown. Search for them.]" if hidden else text


def _parsable_source(file: TextFile) -> bytes:
    if not syntax.has_grammar(file.path):
        raise ToolError(f"Symbols are not known for files like {file.path}. Read it by lines, or search it.")
    if len(file.data) > _MAX_PARSED_BYTES:
        raise ToolError(f"{file.path} is too large to parse. Read it by lines, or search it.")
    return file.data.decode(file.encoding).encode()
