// The header, and the view that the address names.

const VIEWS = new Map([
  ["episodes", listView],
  ["episode", episodeView],
]);

function header(run, view) {
  const tab = (name, href, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, name);
  const switchTheme = () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme
      ? style.colorScheme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  };
  const policy = run.config.policy ?? run.config.model;
  return [
    h(
      "div.title",
      h("span.brand", "repairgym"),
      h("b", run.name),
      h("span", run.kind, policy && ` · ${asText(policy)}`),
    ),
    run.kind !== "train" &&
      h(
        "nav.tabs",
        tab("Summary", "#", view === summaryView),
        tab("Episodes", listLink({}), view !== summaryView),
      ),
    h("button.button", { onclick: switchTheme, "aria-label": "Switch between light and dark" }, "◐"),
  ];
}

async function start() {
  const run = await load("index");
  run.rows?.forEach((row, number) => (row.number = number));
  document.title = visible(`${run.name} · repairgym`);
  let keys = {};

  async function show() {
    const [address, { view: name }] = [location.hash, state()];
    const view = run.kind === "train" ? trainingView : (VIEWS.get(name) ?? summaryView);
    const ownKeys = {};
    const content = await view(run, ownKeys);
    if (location.hash !== address) return;
    keys = ownKeys;
    setChildren(document.getElementById("top"), header(run, view));
    setChildren(main, content);
    scrollTo(0, 0);
    const target = main.querySelector("[data-focus]");
    target?.scrollIntoView({ block: view === listView ? "center" : "start" });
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
