// The summary of a rollout or an evaluation.

function summaryView(run) {
  const { summary, rows } = run;
  const graded = rows.filter((row) => row.outcome !== "error");
  const logOnly = rows.filter((row) => row.log_only).length;
  const tampered = rows.filter((row) => row.tampered).length;
  const scriptOnly = rows.filter((row) => row.script_only).length;
  const notices = [
    rows.length < run.planned &&
      `Unfinished: ${whole(rows.length)} of ${plural(run.planned, "episode")} are recorded.`,
    rows.some((row) => row.is_reference) && "The known fixes were replayed. This is not a model's work.",
    logOnly > 0 &&
      `Verdicts that rest on console output, which a patch could have printed: ${whole(logOnly)}.`,
    scriptOnly > 0 && `Rewards that rest on their task's own script: ${whole(scriptOnly)}.`,
    tampered > 0 &&
      h(
        "a",
        { href: listLink({ tampering: "tampered" }) },
        `Passes that were not believed, and earn nothing: ${whole(tampered)}.`,
      ),
    ...(run.search?.warnings ?? []),
  ];
  const counted = (pairs, filter) =>
    bars(
      pairs.map(([name, value]) => ({
        label: filter ? words(name) : name,
        value,
        text: whole(value),
        href: listLink({ [filter ?? "tool"]: name }),
        tone: filter === "outcome" ? tone(name) : undefined,
      })),
      pairs.reduce((sum, [, value]) => sum + value, 0),
    );
  const spread = (title, key, format) => {
    const known = graded.filter((row) => typeof row[key] === "number");
    const legend = h("div.legend", h("span.key.good", "resolved"), h("span.key.plain", "not resolved"));
    return known.length > 0 && card(title, "graded episodes", histogram(known, key, format), legend);
  };
  const plots = () => [
    card("Outcomes", null, counted(summary.outcomes, "outcome")),
    summary.stops.length > 0 && card("Stop reasons", null, counted(summary.stops, "stop")),
    summary.seconds.length > 0 && timeCard(summary.seconds),
    summary.pass_at_k.length > 1 && passCard(summary),
    summary.reward == null
      ? spread("Similarity to the reference", "similarity", short)
      : spread("Reward", "reward", short),
    spread("Turns", "turns", short),
    summary.repos.length > 1 && ratesCard("repository", "repo", summary.repos, summary.confidence),
    summary.flags.length > 0 && ratesCard("audit flag", "flag", summary.flags, summary.confidence),
    summary.calls.length > 0 && card("Tool calls", null, counted(summary.calls)),
    spread("Sampled tokens", "tokens", short),
    spread("Seconds", "seconds", duration),
  ];
  return [
    notices.map((text) => text && h("p.notice", text)),
    rows.length ? [headline(run), h("div.cards", plots()), tasksCard(rows)] : empty("No episodes yet."),
    summary.errors.length > 0 && errorsCard(summary.errors),
    settingsCard(run.config),
  ];
}

function headline({ summary, rows, kind, search }) {
  const [rate, best] = [summary.pass_at_k[0], summary.pass_at_k.at(-1)];
  const interval = ({ low, high }) =>
    `${percent(summary.confidence)} interval: ${percent(low)} to ${percent(high)}`;
  const whyNoRate = summary.graded ? "these tasks have no tests" : "nothing was graded";
  const errors = rows.length - summary.graded;
  const tasks = new Set(rows.map((row) => row.task)).size;
  return h(
    "div.tiles",
    tile("Resolved", percent(rate?.value), rate ? interval(rate) : whyNoRate),
    best !== rate &&
      tile(`pass@${summary.pass_at_k.length}`, percent(best.value), `on ${plural(best.tasks, "task")}`),
    search &&
      tile(
        "Any path resolved",
        percent(search.any_resolved / search.searches),
        `in ${whole(search.any_resolved)} of ${whole(search.searches)}; the choice in ${whole(search.resolved)}`,
      ),
    kind === "rollout" &&
      tile("Mean reward", fixed(summary.reward), `over ${plural(summary.graded, "graded episode")}`),
    tile("Episodes", whole(rows.length), `on ${plural(tasks, "task")}; ${whole(summary.resolved)} resolved`),
    tile(
      "Errors",
      whole(errors),
      errors ? "no verdict; left out of every rate" : "every episode has a verdict",
    ),
    summary.sampled_tokens > 0 &&
      tile(
        "Sampled tokens",
        short(summary.sampled_tokens),
        summary.prompt_tokens > 0 && `${short(summary.prompt_tokens)} in prompts`,
      ),
    search?.verifier_tokens > 0 && tile("Verifier's tokens", short(search.verifier_tokens), "read and sampled"),
  );
}

function ratesCard(title, filter, groups, confidence) {
  const bar = ([name, rate]) => ({
    ...rate,
    label: (filter === "flag" ? words(name) : name) || NONE,
    text: percent(rate.value),
    tone: "good",
    href: listLink({ [filter]: name }),
  });
  const ranked = groups.toSorted(([, a], [, b]) => b.value - a.value);
  return card(`Resolved by ${title}`, `${percent(confidence)} intervals`, bars(ranked.map(bar), 1));
}

function timeCard(seconds) {
  const total = seconds.reduce((sum, [, value]) => sum + value, 0);
  const bar = ([name, value]) => ({ label: name === "env" ? "tools" : name, value, text: duration(value) });
  return card("Where time went", `${duration(total)} over all episodes`, bars(seconds.map(bar), total));
}

function passCard({ pass_at_k: rates, confidence }) {
  const points = rates.map((rate, at) => [at + 1, rate.value]);
  const band = rates.map((rate, at) => [at + 1, rate.low, rate.high]);
  const options = { domain: [1, rates.length], range: [0, 1], format: percent, xName: "k =" };
  return card(
    "pass@k",
    `${percent(confidence)} interval`,
    lineChart("pass@k", [{ name: "", colour: 0, points, band }], options),
  );
}

const square = (row) =>
  h(`a.${tone(row.outcome)}`, {
    href: episodeLink(row, {}),
    tabindex: -1,
    title: `${row.task} #${row.sample}: ${row.outcome}`,
  });

/** A square for each episode, with a task's samples together, from the easiest task to the hardest. */
function tasksCard(rows) {
  const share = (samples) =>
    samples.filter((row) => row.outcome === "resolved").length /
    (samples.filter((row) => row.outcome !== "error").length || 1);
  const tasks = [...Map.groupBy(rows, (row) => row.task).values()].sort((a, b) => share(b) - share(a));
  const grid = h("div.squares");
  const { button } = paged(
    grid,
    tasks,
    (samples) => h("span", samples.map(square)),
    Math.ceil((1200 * tasks.length) / rows.length),
  );
  return card("Tasks", "a square for each episode, easiest task first", grid, button);
}

function errorsCard(errors) {
  const list = h("div.errors");
  const line = ([text, count]) =>
    h("a", { href: listLink({ outcome: "error", q: text }) }, h("b", `${whole(count)}×`), text);
  return card(
    "Errors",
    "failures of the machine, the server or the policy's code",
    list,
    paged(list, errors, line, 10).button,
  );
}
