// Elements and formats. Every string reaches the page through `h` or `svg`, as a text node.

// Controls, invisible and direction-changing characters, and (with the u flag) lone surrogates only.
const HIDDEN =
  /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]/gu;

function visible(value) {
  return String(value).replace(HIDDEN, (character) => {
    const code = character.charCodeAt(0);
    return code < 256
      ? `\\x${code.toString(16).padStart(2, "0")}`
      : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, visible(value));
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child != null && child !== false) element.append(visible(child));
  }
  return element;
}

/** h("a.chip", {href}, "text", child). The attributes may be left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  return fill(element, children[0]?.constructor === Object ? children.shift() : {}, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function setChildren(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

const NONE = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = (value) => (value == null ? NONE : Math.round(value).toLocaleString("en"));
const fixed = (value) => (typeof value === "number" ? value.toFixed(3) : (value ?? NONE));
const percent = (value) => (value == null ? NONE : `${+(value * 100).toFixed(1)}%`);
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const words = (name) => name.replaceAll("_", " ");
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2));
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

function short(value) {
  if (value == null) return NONE;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return (+value.toPrecision(3)).toExponential();
  return COMPACT.format(value);
}

function duration(seconds) {
  if (typeof seconds !== "number") return NONE;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

const TONES = new Map([
  ...["resolved", "passed", "xpassed"].map((name) => [name, "good"]),
  ...["unresolved", "failed"].map((name) => [name, "bad"]),
  ...["patch_failed", "timeout", "missing"].map((name) => [name, "warn"]),
  ["error", "error"],
  ["won", "good"],
  ["lost", "bad"],
]);
const tone = (status) => TONES.get(status) ?? "plain";
const badge = (status, label = words(status)) => h(`span.badge.${tone(status)}`, label);
const flagBadge = (flag) =>
  h(`span.badge.${flag === "no_flags" ? "good" : flag === "not_audited" ? "plain" : "warn"}`, words(flag));
const card = (title, note, ...body) =>
  h("section.card", h("h2", title, note ? h("small", note) : null), body);
const tile = (label, value, note) => h("div.tile", h("span", label), h("strong", value), h("small", note));
const empty = (text) => h("p.empty", text);

/** Appends `step` items at a time, or `first` at first, since any list may be huge. `more` adds the next. */
function paged(container, items, render, step, first = step) {
  let shown = 0;
  const button = h("button.more", { onclick: () => more() });
  function more(count = step) {
    fill(
      container,
      {},
      items.slice(shown, shown + count).map((item, at) => render(item, shown + at)),
    );
    shown = Math.min(shown + count, items.length);
    setChildren(button, `Show more (${whole(items.length - shown)} left)`).hidden = shown === items.length;
  }
  more(first);
  return { button, more };
}

/** Shows the start and the end of a long text, with a button for the middle. */
function textBlock(text, kind = "code") {
  const block = h(`pre.${kind}`);
  const show = (lines, characters) => {
    const head = text.slice(0, characters).split("\n", lines).join("\n");
    const tail = text.slice(-800).split("\n").slice(-8).join("\n");
    const left = text.length - head.length - tail.length;
    if (left < 400) return setChildren(block, text);
    const onclick = () => show(text.length, characters + 200_000);
    return setChildren(
      block,
      head,
      h("button.more", { onclick }, `Show ${whole(left)} more characters`),
      tail,
    );
  };
  return show(18, 2400);
}

function settingsCard(config) {
  const pairs = Object.entries(config).filter(([, value]) => value != null);
  const line = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return card(
    "Settings",
    null,
    h(
      "dl.settings",
      pairs.map(([key, value]) => h("div", h("dt", key), h("dd", line(value)))),
    ),
  );
}
