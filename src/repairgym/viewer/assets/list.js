// The list of episodes.

const COLUMNS = [
  { key: "task", title: "Task" },
  { key: "sample", title: "Sample", format: whole },
  { key: "outcome", title: "Outcome" },
  { key: "reward", title: "Reward", format: fixed },
  { key: "similarity", title: "Similarity", format: fixed },
  { key: "caught", title: "Mutants caught", format: percent },
  { key: "turns", title: "Turns", format: whole },
  { key: "tokens", title: "Tokens", format: whole },
  { key: "seconds", title: "Time", format: duration },
  { key: "stop", title: "Stop" },
  { key: "note", title: "Reason" },
];
const FILTERS = [
  { key: "outcome", all: "All outcomes", values: (row) => [row.outcome] },
  { key: "stop", all: "All stop reasons", values: (row) => (row.stop ? [row.stop] : []) },
  { key: "repo", all: "All repositories", values: (row) => (row.repo ? [row.repo] : []) },
  { key: "tool", all: "Any tools", values: (row) => Object.keys(row.calls) },
  { key: "flag", all: "Any audit flags", values: (row) => row.flags ?? [] },
  { key: "tampering", all: "Tampering or not", values: (row) => [row.tampered ? "tampered" : "none"] },
];
const PAGE_ROWS = 100;

function mentions(value, needle) {
  if (typeof value === "string") return value.toLowerCase().includes(needle);
  return (
    typeof value === "object" &&
    value !== null &&
    Object.entries(value).some(([key, each]) => key !== "role" && mentions(each, needle))
  );
}

let textSearch = { needle: null };

/** Decodes one episode after another, and remembers the answers until another text is sought. */
async function inEpisodeText(rows, needle, onProgress) {
  if (textSearch.needle !== needle) textSearch = { needle, answers: new Map() };
  const search = textSearch;
  for (const [at, row] of rows.entries()) {
    if (textSearch !== search) break;
    if (search.answers.has(row)) continue;
    if (at % 20 === 0) onProgress(at / rows.length);
    const { prompt, turns, patch, tests, reason, error, log } = await load(row.block);
    search.answers.set(row, mentions([prompt, turns, patch, tests, reason, error, log], needle));
  }
  return search.answers;
}

const passes = (row, filters, wanted) =>
  filters.every(({ key, values }) => !wanted[key] || values(row).some((value) => isNamed(value, wanted[key])));

/** Selects the rows that the address asks for, in its order. Those without the sorted value come last. */
async function selectRows(run, wanted, onProgress = () => {}) {
  let rows = run.rows.filter((row) => passes(row, FILTERS, wanted));
  const needle = wanted.q?.toLowerCase();
  if (needle) {
    const inText = wanted.text ? await inEpisodeText(rows, needle, onProgress) : new Map();
    rows = rows.filter((row) => inText.get(row) || mentions([row.task, row.repo, row.note], needle));
  }
  const { key, format } = COLUMNS.find((column) => column.key === wanted.sort?.replace(/^-/, "")) ?? {};
  if (!key) return rows;
  const sign = wanted.sort.startsWith("-") ? -1 : 1;
  const compare = format ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  return rows.sort(({ [key]: a }, { [key]: b }) =>
    a == null || b == null ? (a == null) - (b == null) : sign * compare(a, b),
  );
}

async function listView(run, keys) {
  const columns = COLUMNS.filter(({ key }) => run.rows.some((row) => row[key] != null && row[key] !== ""));
  const [results, count] = [h("div.card.table"), h("span.count", { role: "status" })];
  let pages;
  const change = (changes) => {
    history.replaceState(null, "", link(changes));
    return refresh();
  };

  async function refresh() {
    const [address, wanted] = [location.hash, state()];
    const rows = await selectRows(run, wanted, (done) => setChildren(count, `Searching: ${percent(done)}`));
    if (location.hash !== address) return;
    const body = h("tbody");
    // Coming back from an episode, the list reaches as far as that one.
    const last = rows.findIndex((row) => isOpen(row, wanted));
    pages = paged(
      body,
      rows,
      (row) => listRow(row, columns, wanted),
      PAGE_ROWS,
      Math.max(PAGE_ROWS, last + 1),
    );
    const head = h(
      "thead",
      h(
        "tr",
        columns.map((column) => heading(column, wanted.sort, change)),
      ),
    );
    setChildren(count, `${whole(rows.length)} of ${plural(run.rows.length, "episode")}`);
    setChildren(results, rows.length ? [h("table", head, body), pages.button] : empty("No episode matches."));
  }

  const wanted = state();
  const search = searchBox(change);
  const inText = h("input", {
    type: "checkbox",
    checked: !!wanted.text,
    onchange: () => change({ text: inText.checked ? 1 : null }),
  });
  const move = (by) => {
    const row = document.activeElement.closest("tbody tr");
    if (row && by > 0 && !row.nextElementSibling) pages.more();
    const next = row
      ? row[by > 0 ? "nextElementSibling" : "previousElementSibling"]
      : results.querySelector("tbody tr");
    next?.querySelector("a").focus();
  };
  Object.assign(keys, { j: () => move(1), k: () => move(-1), "/": () => search.focus() });
  const ready = refresh();
  if (!wanted.text) await ready;
  return [
    h(
      "div.controls",
      search,
      h("label", inText, "in transcripts and patches too"),
      FILTERS.map((each) => menu(run, each, change)),
      count,
    ),
    results,
    hints(["j k", "move"], ["Enter", "open"], ["/", "search"]),
  ];
}

const isOpen = (row, { task, sample = "0" }) => isNamed(row.task, task) && isNamed(row.sample, sample);
const hints = (...pairs) =>
  h(
    "p.hints",
    pairs.map(([keys, does]) =>
      h(
        "span",
        keys.split(" ").map((key) => h("kbd", key)),
        does,
      ),
    ),
  );

function searchBox(change) {
  const oninput = () => change({ q: search.value });
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search", oninput });
  search.value = state().q ?? "";
  return search;
}

function menu(run, { key, all, values }, change) {
  const names = [...new Set(run.rows.flatMap(values))].sort();
  const wanted = state()[key];
  if (wanted && !names.some((name) => isNamed(name, wanted))) names.push(wanted);
  const onchange = ({ target }) => change({ [key]: names[target.selectedIndex - 1] });
  const options = names.map((name) => h("option", { selected: isNamed(name, wanted) }, name));
  return (
    (names.length > 1 || !!wanted) && h("select", { "aria-label": key, onchange }, h("option", all), options)
  );
}

function heading({ key, title, format }, sort, change) {
  const order = sort === key ? "ascending" : sort === `-${key}` ? "descending" : null;
  const onclick = async () => {
    await change({ sort: order === "ascending" || (!order && format) ? `-${key}` : key });
    document.querySelector(`th.${key} button`)?.focus();
  };
  return h(`th.${key}${format ? ".number" : ""}`, { "aria-sort": order }, h("button", { onclick }, title));
}

function listRow(row, columns, wanted) {
  const anchor = h("a", { href: episodeLink(row, wanted), "data-focus": isOpen(row, wanted) }, row.task);
  const cell = ({ key, format }) => {
    if (format) return h("td.number", format(row[key]));
    if (key === "note") return h("td.note", { title: row.note }, row.note);
    return h(
      `td.${key}`,
      key === "task" ? anchor : key === "outcome" ? badge(row.outcome) : words(row[key] ?? NONE),
    );
  };
  const onclick = ({ target }) => target !== anchor && getSelection().isCollapsed && anchor.click();
  return h("tr", { onclick }, columns.map(cell));
}
