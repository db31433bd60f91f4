"""Changes to an input that keep most of its structure, so that it gets past a parser's first check."""

import re

_VALUE = re.compile(rb'"(?:[^"\\\n]|\\.){0,200}+"|\[[^][]{0,200}+\]|\{[^{}]{0,200}+\}|\d+')
_WORD = re.compile(rb"\w+|\W")
_LINE = re.compile(rb"[^\n]*+\n|[^\n]++")
_ODD_VALUES = [
    *b'null true 0 -1 1.5 1e999 NaN "" [] {} [null] [[]] {"a":{}} "[" "~x" ".." "/" "\\u0000" "\\ud800" "\\udc80"'.split(),
    *(b'{"\\ud800":1}', b'["\\ud800"]', b'[["a","b"]]', b"9" * 30, b"9" * 5000),
    *(b"[" * depth + b"]" * depth for depth in (300, 3000)),
]
_ODD_WORDS = [
    *(b"", b" ", b"\n", b"\r\n", b"\r", b"\t", b"\0", b"\xff", b"\x1b[1m", b"\\", b'"', b"-"),
    *(b"../", b"/", b".git/", b"/dev/null", b"\\ud800", b"\\u0000"),
    *(text.encode(errors="surrogatepass") for text in "\ud800\udc80\ufeff\u2028\x85é²٣"),
]


def _pick(rng, pattern, data):
    spans = [found.span() for found in pattern.finditer(data)]
    return rng.choice(spans or [(0, 0)])


def mutated(rng, data, seeds):
    for _ in range(rng.choice((1, 1, 2, 4))):
        pattern, odd = rng.choice(((_VALUE, _ODD_VALUES), (_WORD, _ODD_WORDS), (_LINE, [b"", b"\n"])))
        start, end = _pick(rng, pattern, data)
        other = rng.choice(seeds)
        new = rng.choice(odd) if rng.random() < 0.6 else other[slice(*_pick(rng, pattern, other))]
        data = data[:start] + new + rng.choices((data[end:], data[start:], b""), (12, 7, 1))[0]
    return data


def stretcher(rng, data):
    """Gives `data` with one or two pieces repeated to any size: a long thing, many things, or both."""
    repeats = []
    for _ in range(rng.randint(1, 2)):
        start, end = _pick(rng, rng.choice((_WORD, _LINE, _VALUE)), data)
        piece = rng.choice((data[start:end], data[start:end], data[start : end + 1], b" ", b"\n")) or b"a"
        is_numbered = len(piece) > 8 and rng.random() < 0.5
        repeats.append((start, piece, _pick(rng, _WORD, piece)[1] if is_numbered else 0))

    def stretched(size):
        result = data
        for start, piece, at in sorted(repeats, reverse=True):
            count = size // len(piece)
            copies = (b"%s%d%s" % (piece[:at], n, piece[at:]) for n in range(count))
            result = result[:start] + (b"".join(copies) if at else piece * count) + result[start:]
        return result

    return stretched
