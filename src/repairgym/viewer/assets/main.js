// The header, and the view that the address names.

const VIEWS = new Map([
  ["summary", summaryView],
  ["episodes", listView],
  ["episode", episodeView],
]);

function header(page, run, view) {
  const tab = (name, href, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, name);
  const switchTheme = () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme
      ? style.colorScheme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  };
  const tabsOf = (each, label) => [
    tab(
      `Summary${label}`,
      page.comparison ? link({ view: "summary", side: each.side }, {}) : "#",
      each === run && view === summaryView,
    ),
    tab(
      `Episodes${label}`,
      listLink({ side: each.side }),
      each === run && (view === listView || view === episodeView),
    ),
  ];
  const policy = run.config.policy ?? run.config.model;
  return [
    h(
      "div.title",
      h("span.brand", "repairgym"),
      h("b", run.name),
      view === comparisonView
        ? h("span", `against ${page.comparison.a.name}`)
        : h("span", run.kind, policy && ` · ${asText(policy)}`),
    ),
    run.kind !== "train" &&
      h(
        "nav.tabs",
        page.comparison && tab("Comparison", "#", view === comparisonView),
        page.baseline && tabsOf(page.baseline, " of A"),
        tabsOf(page, page.comparison ? " of B" : ""),
      ),
    h("button.button", { onclick: switchTheme, "aria-label": "Switch between light and dark" }, "◐"),
  ];
}

async function start() {
  const page = await load("index");
  page.rows?.forEach((row, number) => (row.block = `episode-${number}`));
  if (page.baseline) page.baseline.side = "a";
  page.baseline?.rows.forEach((row, at) => Object.assign(row, { block: `baseline-episode-${at}`, side: "a" }));
  document.title = visible(`${page.name} · repairgym`);
  let keys = {};

  async function show() {
    const [address, { view: name, side }] = [location.hash, state()];
    const first = page.comparison ? comparisonView : summaryView;
    const view = page.kind === "train" ? trainingView : (VIEWS.get(name) ?? first);
    const run = (side === "a" && view !== first && page.baseline) || page;
    const ownKeys = {};
    const content = await view(run, ownKeys);
    if (location.hash !== address) return;
    keys = ownKeys;
    setChildren(document.getElementById("top"), header(page, run, view));
    setChildren(main, content);
    scrollTo(0, 0);
    const target = main.querySelector("[data-focus]");
    target?.scrollIntoView({ block: view === episodeView ? "start" : "center" });
    target?.focus({ preventScroll: true });
  }

  addEventListener("hashchange", () => show().catch(fail));
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const inSearch = event.target.matches("input[type=search]");
    // Enter leaves the search box for the first result.
    const key = inSearch ? event.key === "Enter" && "j" : event.key;
    if (event.target.matches("select") || !Object.hasOwn(keys, key)) return;
    event.preventDefault();
    keys[key]();
  });
  await show();
}

const main = document.getElementById("main");
const fail = (error) =>
  setChildren(main, empty(`This cannot be shown (${error}). Write the page again, or use a newer browser.`));
start().catch(fail);
