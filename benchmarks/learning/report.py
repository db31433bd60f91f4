"""The runs as a table, as curves, and against the margin that they must reach."""

MARGIN = 0.3
COLORS = {"tests": "#0072b2", "mixed": "#009e73", "similarity": "#cc79a7", "shuffled": "#d55e00"}
LABELS = {
    "tests": "hidden tests",
    "mixed": "mixed (default)",
    "similarity": "similarity only",
    "shuffled": "hidden tests, shuffled",
}
WIDTH, HEIGHT, TOP = 340, 220, 34
"""The size of one panel."""


def gain(run, blind):
    """Compute the last step's lead on held-out tasks over the better of the start and any blind policy."""
    return run["held_out"][-1][1] - max(run["held_out"][0][1], *blind.values())


def misses(runs, blind):
    return [
        f"{LABELS[run['reward']]}, seed {run['seed']}: the gain is {100 * gain(run, blind):+.0f} points."
        for run in runs
        if run["reward"] == ("shuffled" if gain(run, blind) >= MARGIN else "tests")
    ]


def table(runs, blind):
    titles = (
        "reward",
        "seed",
        "before",
        "after",
        "gain",
        "distinct patches",
        "errors",
        "CPU s",
        "wall s",
        "load",
    )
    rows = []
    for run in sorted(runs, key=lambda run: (list(COLORS).index(run["reward"]), run["seed"])):
        rates = [f"{run['held_out'][at][1]:.1%}" for at in (0, -1)]
        rest = [round(run[name]) for name in ("patches", "errors", "cpu_seconds", "wall_seconds", "load")]
        rows.append((LABELS[run["reward"]], run["seed"], *rates, f"{100 * gain(run, blind):+.0f}", *rest))
    bounds = (
        f"Blind: {blind['fixed']:.1%} with one operator, {blind['by_fault']:.1%} with one for each fault."
    )
    return f"{as_markdown(titles, rows)}\n\n{bounds}"


def as_markdown(titles, rows):
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [titles, ["---"] * len(titles), *rows]
    )


def curves(runs, blind):
    """An SVG of the resolve rate by step, a line for each run."""
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="820" height="330" viewBox="0 0 820 330" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="820" height="330" fill="white"/>',
        *_panel(50, "Held-out tasks resolved (greedy)", runs, "held_out", max(blind.values())),
        *_panel(460, "Training episodes resolved (sampled)", runs, "training"),
    ]
    for at, (reward, color) in enumerate(COLORS.items()):
        left = 90 + 170 * at
        parts += [_line([(left, 311), (left + 22, 311)], color, 3), _text(left + 28, 315, LABELS[reward])]
    return "\n".join([*parts, "</svg>\n"])


def _panel(left, title, runs, series, blind=None):
    last = max(run[series][-1][0] for run in runs)

    def place(step, rate):
        return left + WIDTH * step / last, TOP + HEIGHT * (1 - rate)

    yield _text(left, TOP - 14, title, 'font-weight="bold" font-size="13"')
    for rate in (0, 0.25, 0.5, 0.75, 1):
        yield _line([place(0, rate), place(last, rate)], "#e2e2e2", 1)
        yield _text(left - 6, place(0, rate)[1] + 4, f"{rate:.0%}", 'text-anchor="end"')
    for step, _ in runs[0]["held_out"]:
        yield _text(place(step, 0)[0], TOP + HEIGHT + 16, step, 'text-anchor="middle"')
    yield _text(left + WIDTH / 2, TOP + HEIGHT + 34, "GRPO step", 'text-anchor="middle"')
    if blind is not None:
        yield _line([place(0, blind), place(last, blind)], "#555", 1, 'stroke-dasharray="5 4"')
        yield _text(left + WIDTH, place(0, blind)[1] + 13, "best blind policy", 'text-anchor="end"')
    for run in reversed(runs):
        yield _line([place(*point) for point in run[series]], COLORS[run["reward"]], 1.8)


def _line(points, color, width, more=""):
    listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{listed}" fill="none" stroke="{color}" stroke-width="{width}" {more}/>'


def _text(x, y, text, more=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" {more}>{text}</text>'
