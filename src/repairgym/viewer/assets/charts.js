// Plots: bars in HTML, the rest in SVG.

const PLOT = { width: 400, height: 180, left: 46, right: 390, top: 14, bottom: 158 };

/** Picks round values for an axis from low to high. */
function ticks(low, high, integers = false) {
  if (high - low <= Math.abs(high) * 1e-9)
    [low, high] = [Math.min(0, low), Math.max(0, high) || (low ? 0 : 1)];
  const rough = Math.max((high - low) / 5, integers ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step + 1e-9);
  return Array.from({ length: Math.ceil(high / step - 1e-9) - first + 1 }, (_, at) => (first + at) * step);
}

function frame(label, [from, to], xTicks, yTicks, formatX, formatY) {
  const { left, right, top, bottom } = PLOT;
  const x = (value) => left + (right - left) * (to === from ? 0.5 : (value - from) / (to - from));
  const y = (value) => bottom - ((bottom - top) * (value - yTicks[0])) / (yTicks.at(-1) - yTicks[0]);
  const root = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": label },
    yTicks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 3.5, "text-anchor": "end" }, formatY(tick)),
    ]),
    xTicks
      .filter((tick) => from <= tick && tick <= to)
      .map((tick) => svg("text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, formatX(tick))),
  );
  return { root, x, y };
}

/** Each item has a label, a value and its text, and may have a tone, an href and an interval. */
function bars(items, full) {
  const share = (value) => `${full ? (100 * value) / full : 0}%`;
  const list = h("div.bars");
  const bar = ({ label, value, text, href, tone = "accent", low, high }) =>
    h(
      href ? "a.bar" : "div.bar",
      { href, title: label },
      h("span.name", label),
      h(
        "span.track",
        h(`i.${tone}`, { style: { width: share(value) } }),
        low != null && h("b", { style: { left: share(low), width: share(high - low) } }),
      ),
      h("span.number", text),
    );
  return [list, paged(list, items, bar, 50, 8).button];
}

/** Resolved episodes are stacked under the others. */
function histogram(rows, key, format) {
  const values = rows.map((row) => row[key]);
  const integers = key !== "reward" && key !== "similarity" && values.every(Number.isInteger);
  const axis = ticks(
    Math.min(0, smallest(values)),
    Math.max(largest(values), key === "seconds" ? 0 : 1),
    integers,
  );
  const [from, span] = [axis[0], axis.at(-1) - axis[0]];
  const single = integers && span <= 50;
  const [count, width] = single ? [span + 1, 1] : [20, span / 20];
  const start = single ? from - 0.5 : from;
  const bins = Array.from({ length: count }, () => ({ all: 0, resolved: 0 }));
  for (const row of rows) {
    const bin = bins[Math.min(count - 1, Math.floor((row[key] - start) / width + 1e-9))];
    bin.all += 1;
    bin.resolved += row.outcome === "resolved";
  }
  const heights = ticks(0, largest(bins.map((bin) => bin.all)), true);
  const { root, x, y } = frame(
    `Episodes by ${key}`,
    [start, start + count * width],
    axis,
    heights,
    short,
    short,
  );
  const column = ({ all, resolved }, at) => {
    const [low, high] = [start + at * width, start + (at + 1) * width];
    const part = (kind, bottom, top) =>
      svg("rect", {
        class: kind,
        x: x(low) + 0.75,
        width: x(high) - x(low) - 1.5,
        y: y(top),
        height: y(bottom) - y(top),
      });
    const range = single ? format(from + at) : `${format(low)} to ${format(high)}`;
    const title = svg("title", {}, `${range}: ${plural(all, "episode")}, ${resolved} resolved`);
    return all > 0 && svg("g", {}, title, part("good", 0, resolved), part("plain", resolved, all));
  };
  return fill(root, {}, bins.map(column));
}

/**
 * Each series has a name, a colour number and [x, y] points, where a y of null breaks the line. It may be
 * `dashed`, and have a `band` of [x, low, high] and the `raw` points that were smoothed. The legend gives the
 * values under the pointer, or else the last ones.
 */
function lineChart(label, series, { domain, range, marks = [], format = short, xName }) {
  const values = series
    .flatMap((each) => (each.raw ?? each.points).map(([, y]) => y))
    .filter((y) => y != null);
  const yTicks = ticks(...(range ?? (values.length ? [smallest(values), largest(values)] : [0, 1])));
  const tickText = (value) =>
    new Set(yTicks.map(format)).size < yTicks.length ? +value.toPrecision(6) : format(value);
  const { root, x, y } = frame(label, domain, ticks(...domain, true), yTicks, short, tickText);
  const path = (points) =>
    points
      .map(([a, b], at) =>
        b == null ? "" : `${points[at - 1]?.[1] == null ? "M" : "L"}${x(a).toFixed(1)} ${y(b).toFixed(1)}h0`,
      )
      .join("");
  const rule = (kind, at) => svg("line", { class: kind, x1: at, x2: at, y1: PLOT.top, y2: PLOT.bottom });
  const cursor = rule("cursor", -10);
  const draw = ({ colour, points, raw, band, dashed }) =>
    svg(
      "g",
      { class: `series c${colour}` },
      band && svg("path", { class: "band", d: path([...band, ...band.map(([a, , b]) => [a, b]).reverse()]) }),
      raw && svg("path", { class: "raw", d: path(raw) }),
      svg("path", { class: dashed ? "dashed" : null, d: path(points) }),
      points.length <= 24 &&
        points.map(([a, b]) => b != null && svg("circle", { cx: x(a), cy: y(b), r: 2.6 })),
    );
  const stageMarks = marks.map(([at, name]) => [
    rule("stage", x(at)),
    svg("text", { x: x(at) + 3, y: 9 }, name),
  ]);
  fill(root, {}, [stageMarks, series.map(draw), cursor]);

  const legend = h("div.legend");
  const read = (wanted) => {
    const nearest = (points) =>
      points.reduce((a, b) => (Math.abs(b[0] - wanted) < Math.abs(a[0] - wanted) ? b : a));
    const found = series.map((each) => nearest(each.raw ?? each.points));
    const [at] = nearest(found);
    const entry = ({ name, colour, dashed }, index) => {
      const [place, value] = found[index];
      const text = value == null ? "not finite" : format(value);
      return h(
        `span.key.c${colour}${dashed ? ".hollow" : ""}`,
        name,
        " ",
        h("b", text),
        place !== at && ` at ${place}`,
      );
    };
    setChildren(legend, h("span", `${xName} ${at}`), series.map(entry));
    return at;
  };
  const moveCursor = (to) => fill(cursor, { x1: to, x2: to }, []);
  root.addEventListener("pointermove", (event) => {
    const box = root.getBoundingClientRect();
    const share =
      (((event.clientX - box.left) / box.width) * PLOT.width - PLOT.left) / (PLOT.right - PLOT.left);
    moveCursor(x(read(domain[0] + share * (domain[1] - domain[0]))));
  });
  root.addEventListener("pointerleave", () => {
    moveCursor(-10);
    read(domain[1]);
  });
  read(domain[1]);
  return [root, legend];
}
