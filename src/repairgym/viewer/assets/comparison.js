// A comparison with a baseline. The page's own run is B, and every difference is B less A.

const RESULTS = ["lost", "won", "tied", "both", "neither", "untested"];
const LEFT_OUT = {
  only_a: "only in A",
  only_b: "only in B",
  changed: "rows differ",
  error: "errors",
  pending: "not finished",
  no_prediction: "no prediction",
};
const TASK_FILTERS = [
  { key: "result", all: "All results", values: (row) => [row.result] },
  { key: "repo", all: "All repositories", values: (row) => (row.repo ? [row.repo] : []) },
  { key: "flag", all: "Any audit flags", values: (row) => row.flags },
];

const signed = (value, digits) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(digits)}`;
const points = (value) => signed(100 * value, 1);
const pValue = ({ p_value: p }) => (p < 1e-4 ? "p\xa0<\xa00.0001" : `p\xa0=\xa0${+p.toPrecision(3)}`);
const cells = (tag, ...contents) => contents.map((content) => h(tag, content));
const stillTable = (title, note, head, body, ...rest) =>
  h(
    "section.card.still",
    h("h2", title, note && h("small", note)),
    h("table", h("thead", h("tr", head)), body),
    rest,
  );

function comparisonView(page, keys) {
  const report = page.comparison;
  const { a, b, difference, reward_difference: reward, results } = report;
  const interval = (found, format) =>
    `${percent(report.confidence)} interval: ${format(found.low)} to ${format(found.high)}; ${pValue(found)}`;
  const sideTile = (letter, side) =>
    tile(
      `${letter}: ${side.name}`,
      difference ? percent(side.resolve_rate.value) : fixed(side.reward),
      [side.policy, plural(side.episodes, "episode")].filter(Boolean).join(" · "),
    );
  const ties = `both ${whole(results.both)}, neither ${whole(results.neither)}`;
  return [
    h("p.conclusion", report.conclusion),
    h(
      "div.tiles",
      sideTile("A", a),
      sideTile("B", b),
      difference && [
        tile("B less A", `${points(difference.value)} points`, interval(difference, points)),
        tile(
          "Won and lost by B",
          `${whole(results.won)} : ${whole(results.lost)}`,
          `of ${plural(difference.tasks, "task")}; ${ties}${results.tied ? `, tied ${whole(results.tied)}` : ""}`,
        ),
      ],
      reward &&
        tile(
          "Reward, B less A",
          signed(reward.value, 3),
          interval(reward, (value) => signed(value, 3)),
        ),
    ),
    report.notes.length > 0 && h("div.notice", cells("p", ...report.notes)),
    h("div.pair", costCard(a.cost, b.cost), differingCard(report.settings)),
    Object.keys(report.by_repository).length > 1 && groupsCard("By repository", "repo", report.by_repository),
    groupsCard("By audit flag", "flag", report.by_audit_flag),
    pairedTasks(page, keys),
    leftOutCard(report.left_out),
  ];
}

function costCard(a, b) {
  const kinds = Object.keys({ ...a, ...b });
  const row = (kind) => {
    const format = kind === "seconds" ? duration : short;
    const values = ["per_episode", "per_resolved"].flatMap((per) => [a[kind]?.[per], b[kind]?.[per]]);
    return h("tr", h("td", words(kind)), cells("td.number", ...values.map(format)));
  };
  const head = [h("th"), cells("th.number", "A, an episode", "B, an episode", "A, a fix", "B, a fix")];
  return kinds.length > 0 && stillTable("Cost", "on the compared tasks", head, h("tbody", kinds.map(row)));
}

function differingCard(settings) {
  const value = (each) => h("td.value", asText(each).slice(0, 600));
  const rows = Object.entries(settings).map(([key, { a, b }]) => h("tr", h("td", key), value(a), value(b)));
  return rows.length > 0 && stillTable("Settings that differ", null, cells("th", "", "A", "B"), h("tbody", rows));
}

function groupsCard(title, filter, groups) {
  const ranked = Object.entries(groups).sort(([, x], [, y]) => y.difference.tasks - x.difference.tasks);
  const reach = largest(ranked.flatMap(([, { difference: x }]) => [-x.low, x.high]));
  const place = (value) => `${50 + (48 * value) / reach}%`;
  const row = ([name, { a, b, won, lost, difference }]) => {
    const { value, low, high, tasks } = difference;
    return h(
      "tr",
      h("td.group", h("a", { href: link({ [filter]: name }, {}) }, filter === "flag" ? words(name) : name)),
      cells("td.number", whole(tasks), percent(a), percent(b), whole(won), whole(lost), points(value)),
      h(
        "td.range",
        { title: `${points(low)} to ${points(high)}` },
        h(
          "span.track",
          h("b", { style: { left: place(low), right: place(-high) } }),
          h("i.accent", { style: { left: place(value) } }),
        ),
      ),
    );
  };
  const head = [h("th"), cells("th.number", "Tasks", "A", "B", "Won", "Lost", "B less A"), h("th")];
  const body = h("tbody");
  const note = "the intervals are not widened for their number";
  return ranked.length > 0 && stillTable(title, note, head, body, paged(body, ranked, row, 50, 12).button);
}

/** The compared tasks, with the largest losses first. Each square leads to its episode. */
function pairedTasks(page, keys) {
  const gap = ({ a, b }) => Math.abs(b.resolved / b.samples - a.resolved / a.samples);
  const tasks = page.comparison.tasks.toSorted(
    (x, y) => RESULTS.indexOf(x.result) - RESULTS.indexOf(y.result) || gap(y) - gap(x),
  );
  const [ofA, ofB] = [page.baseline, page].map((run) => Map.groupBy(run?.rows ?? [], (row) => row.task));
  const isAudited = tasks.some((task) => task.flags.length);
  const side = ({ resolved, samples }, episodes = []) =>
    h("td", h("div.squares", h("small", `${resolved} of ${samples}`), h("span", episodes.map(square))));
  const row = ({ task, result, flags, a, b }) =>
    h(
      "tr",
      h("td.task", { title: task }, task),
      h("td", badge(result)),
      side(a, ofA.get(task)),
      side(b, ofB.get(task)),
      isAudited && h("td", h("div.controls", flags.map(flagBadge))),
    );
  const [results, count] = [h("div"), h("span.count", { role: "status" })];
  function change(changes) {
    if (changes) history.replaceState(null, "", link(changes));
    const [wanted, body] = [state(), h("tbody")];
    const shown = tasks.filter(
      (task) => passes(task, TASK_FILTERS, wanted) && mentions(task.task, wanted.q?.toLowerCase() ?? ""),
    );
    const head = cells("th", "Task", "For B", "A", "B", ...(isAudited ? ["Audit"] : []));
    const { button } = paged(body, shown, row, PAGE_ROWS);
    setChildren(count, `${whole(shown.length)} of ${plural(tasks.length, "task")}`);
    setChildren(results, shown.length ? stillTable("Tasks", null, head, body, button) : empty("No task matches."));
  }
  const search = searchBox(change);
  keys["/"] = () => search.focus();
  change();
  const isNarrowed = TASK_FILTERS.some(({ key }) => state()[key]);
  const menus = TASK_FILTERS.map((each) => menu({ rows: tasks }, each, change));
  return [h("div.controls", { "data-focus": isNarrowed }, search, menus, count), results];
}

function leftOutCard(leftOut) {
  const groups = Object.entries(leftOut).filter(([, ids]) => ids.length);
  const group = ([reason, ids]) =>
    h("details", h("summary", `${LEFT_OUT[reason]}: ${whole(ids.length)}`), textBlock(ids.join("\n")));
  return groups.length > 0 && card("Tasks left out", null, groups.map(group));
}
