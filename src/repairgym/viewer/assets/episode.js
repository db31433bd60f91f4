// One episode: its verdict, then its transcript, patch, tests or search.

async function episodeView(run, keys) {
  const wanted = state();
  const back = link({ view: "episodes", turn: null });
  const row = run.rows.find((each) => isOpen(each, wanted));
  if (!row) return empty("This page has no such episode.");
  const episode = await load(row.block);
  if (!episode) return empty("The file ends before this episode. Copy or write the page again.");
  const task = await load(episode.task);
  const selected = await selectRows(run, wanted);
  const rows = selected.includes(row) ? selected : run.rows;
  const at = rows.indexOf(row);
  const [previous, next] = [rows[at - 1], rows[at + 1]].map((each) => each && episodeLink(each));

  const tabs = [
    run.kind === "rollout" && ["transcript", () => transcriptTab(episode, task, wanted)],
    ["patch", () => patchesTab(episode, task)],
    ["tests", () => testsTab(episode)],
    episode.search && ["search", () => searchTab(episode, wanted)],
  ].filter(Boolean);
  const [shown, content] = tabs.find(([name]) => name === wanted.tab) ?? tabs[0];
  const tabLink = (name) => link({ tab: name, turn: null });
  const rawLink = link({ raw: wanted.raw ? null : 1 });
  const go = (address) => () => address && (location.hash = address);
  Object.assign(keys, { j: go(next), k: go(previous), Escape: go(back), r: go(rawLink) });
  tabs.forEach(([name], index) => (keys[index + 1] = go(tabLink(name))));

  return [
    h(
      "div.heading",
      h("h1", row.task, h("small", `sample ${row.sample}`), badge(row.outcome)),
      h(
        "nav",
        h("span", `${whole(at + 1)} of ${whole(rows.length)}`),
        h("a.button", { href: previous }, "Previous"),
        h("a.button", { href: next }, "Next"),
        h("a.button", { href: back }, "List"),
      ),
    ),
    episodeFacts(row, episode),
    episode.error && textBlock(episode.error, "notice.error"),
    episode.harness_output && textBlock(episode.harness_output, "notice.error"),
    episode.reason && textBlock(episode.reason, "notice"),
    row.tampered && h("p.notice", "The tests passed, but the pass was not believed."),
    row.log_only &&
      h("p.notice", "This verdict rests on console output, which the patch could have printed."),
    row.script_only &&
      h("p.notice", "This reward rests on the task's own script. No check for tampering applies to it."),
    row.flags &&
      h(
        "p.controls",
        "Audit:",
        row.flags.map((flag) => h("a", { href: listLink({ flag }) }, flagBadge(flag))),
      ),
    h(
      "nav.tabs",
      tabs.map(([name]) => h("a", { href: tabLink(name), "aria-current": name === shown && "page" }, name)),
      shown === "transcript" &&
        h("a.aside", { href: rawLink }, wanted.raw ? "Show calls apart" : "Show exact replies"),
    ),
    content(),
    hints(["j k", "next, previous"], [tabs.map((_, index) => index + 1).join(" "), "tabs"], ["Esc", "list"]),
  ];
}

function episodeFacts(row, episode) {
  const terms = { ...(row.similarity != null && { similarity: row.similarity }), ...episode.reward_terms };
  if (row.script_only) ["similarity", "source_similarity"].forEach((name) => delete terms[name]);
  const facts = [
    ["reward", row.reward, fixed],
    ...Object.entries(terms).map(([name, value]) => [name, value, fixed]),
    ["mutants caught", row.caught, percent],
    ["turns", row.turns, whole],
    ["tokens", row.tokens, whole],
    ["stop", row.stop, (stop) => words(stop) + (episode.truncated ? " (truncated)" : "")],
    ...Object.entries(row.timings).map(([name, value]) => [name === "env" ? "tools" : name, value, duration]),
    ["attempts", episode.attempts > 1 ? episode.attempts : null, whole],
    ["policy version", episode.policy_version || null, whole],
  ];
  return h(
    "dl.facts",
    facts.map(([name, value, format]) => value != null && h("div", h("dt", name), h("dd", format(value)))),
  );
}

function testsTab({ tests, test_counts, log, script_only }) {
  const counts = Object.entries(test_counts);
  const none = script_only ? "The task's script gives only a reward." : "No test results were recorded.";
  if (!tests.length && !counts.length && !log) return empty(none);
  const line = ({ name, status, message }) =>
    h("div.test", h("div", badge(status), h("code", name)), message && textBlock(message, "observation"));
  const group = (title, note, members) => {
    const list = h("div");
    return members.length > 0 && card(title, note, list, paged(list, members, line, 200).button);
  };
  const total = counts.reduce((sum, [, count]) => sum + count, 0);
  return [
    h(
      "p.controls",
      plural(total, "hidden test"),
      counts.map(([status, count]) => badge(status, `${whole(count)} ${status}`)),
    ),
    group(
      "Targets",
      "must turn from failing to passing",
      tests.filter((test) => test.is_target),
    ),
    group(
      "Other tests",
      "those that did not pass",
      tests.filter((test) => !test.is_target),
    ),
    log && card("Test output", "its end", textBlock(log, "observation")),
  ];
}
