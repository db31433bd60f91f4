// The tree of a search.

const PAGE_NODES = 200;
const DEEPEST_INDENT = 16;

/** Lists the nodes in reading order. Only a fork indents, so that a long path stays in one column. */
function outline({ nodes, chosen }) {
  const children = Map.groupBy(nodes.keys(), (index) => nodes[index].parent);
  const onPath = new Set();
  for (let at = chosen; at != null; at = nodes[at].parent) onPath.add(at);
  const lines = [];
  const waiting = [{ index: 0, depth: 0, indent: 0 }];
  while (waiting.length) {
    const { index, depth, indent, forks } = waiting.pop();
    const node = nodes[index];
    if (index) lines.push({ node, depth, indent, forks, isChosen: index === chosen, onPath: onPath.has(index) });
    const below = children.get(index) ?? [];
    const isFork = below.length > 1;
    // The chosen path comes last, so each of its steps stands under the rivals that it beat.
    for (const child of below.toSorted((a, b) => onPath.has(b) - onPath.has(a) || b - a)) {
      const indents = isFork && !onPath.has(child);
      waiting.push({ index: child, depth: depth + 1, indent: indent + indents, forks: indents });
    }
  }
  return lines;
}

/** One line for a step: its calls, or else its text. */
function gist({ turn, ending }) {
  if (!turn) return h("small", `ends here: ${words(ending?.stop_reason ?? "")}`);
  const values = (given) => Object.values(given ?? {}).map((value) => asText(value).slice(0, 120));
  if (!turn.calls.length) return contentOf(turn.reply).slice(0, 200);
  return turn.calls.map((call) => [h("b", asText(call.name)), ` ${values(call.arguments).join(" · ")} `]);
}

function nodeLine({ node, depth, indent, forks, isChosen, onPath }, search, wanted) {
  const patchAfter = (at) => {
    while (at.patch == null && at.parent != null) at = search.nodes[at.parent];
    return at.patch;
  };
  const body = () => [
    node.turn && turnBody(node.turn, wanted),
    node.ending?.error && textBlock(node.ending.error, "notice.error"),
    (node.patch != null || node.ending) && patchCard("Patch so far", patchAfter(node), "No changes."),
  ];
  const ontoggle = ({ target }) => target.childElementCount === 1 && target.append(h("div.turn", body()));
  return h(
    `details.node${onPath ? ".chosen" : ""}${forks ? ".fork" : ""}`,
    { ontoggle },
    h(
      "summary",
      h(
        "span.step",
        { style: { marginLeft: `${18 * Math.min(indent, DEEPEST_INDENT)}px` } },
        h("small", depth),
        h("span.name", gist(node)),
        node.failed && badge("timeout", "did not run"),
        isChosen && h("span.badge.accent", "chosen"),
        node.ending && badge(node.ending.outcome),
      ),
      h("span.number", node.count ? `${whole(node.count)}×` : NONE),
      h("span.number", fixed(node.score)),
      h("span.number", percent(node.value)),
    ),
  );
}

function searchTab({ search }, wanted) {
  const facts = [
    ["strategy", search.strategy],
    ["verifier", search.verifier],
    ["replies", `${whole(search.replies)} of ${whole(search.budget)}`],
    ["finished paths", whole(search.nodes.filter((node) => node.ending).length)],
    ["any resolved", search.any_resolved ? "yes" : "no"],
    search.sampled_tokens > 0 && ["tokens sampled", whole(search.sampled_tokens)],
    search.prompt_tokens > 0 && ["tokens read", whole(search.prompt_tokens)],
    search.verifier_tokens > 0 && ["verifier's tokens", whole(search.verifier_tokens)],
    search.abstained > 0 && ["abstentions", `${whole(search.abstained)} of ${whole(search.scored)}`],
  ];
  const list = h("div");
  const columns = ["sampled", "score", "success"].map((name) => h("small.number", name));
  return [
    h(
      "dl.facts",
      facts.map((fact) => fact && h("div", h("dt", fact[0]), h("dd", fact[1]))),
    ),
    search.verifier_failures.map((text) => textBlock(`The verifier failed, and abstained: ${text}`, "notice")),
    card(
      "Steps",
      "scores guided the search; success rates come from the hidden tests, after the choice",
      h("div.node-heads", h("span"), columns),
      list,
      paged(list, outline(search), (line) => nodeLine(line, search, wanted), PAGE_NODES).button,
    ),
  ];
}
