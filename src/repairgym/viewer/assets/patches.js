// A patch beside the reference.

/** Each line's kind, and its old and new number. A hunk's counts tell `--- a` from a removed `-- a`. */
function diffLines(patch) {
  let [old, fresh, oldLeft, freshLeft] = [0, 0, 0, 0];
  return patch
    .replace(/\n$/, "")
    .split("\n")
    .map((text) => {
      const hunk = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/.exec(text);
      if (hunk) {
        [old, oldLeft, fresh, freshLeft] = hunk.slice(1).map((number) => +(number ?? 1));
        return { kind: "hunk", text };
      }
      if (text.startsWith("diff ")) {
        oldLeft = freshLeft = 0;
        return { kind: "file", text: /^diff --git a\/(.+) b\/\1$/.exec(text)?.[1] ?? text };
      }
      if (text[0] === "\\" || (oldLeft <= 0 && freshLeft <= 0)) return { kind: "meta", text };
      const kind = { "+": "added", "-": "removed" }[text[0]] ?? "same";
      const [inOld, inFresh] = [kind !== "added", kind !== "removed"];
      if (inOld) oldLeft--;
      if (inFresh) freshLeft--;
      return { kind, text, old: inOld && old++, fresh: inFresh && fresh++ };
    });
}

const LINE_CHARS = 2000;

function patchCard(title, patch, whenEmpty) {
  if (!patch) return card(title, null, empty(whenEmpty));
  // Under git's heading, these lines only say the file's name again.
  const isRepeat = ({ kind, text }) => kind === "meta" && /^(index |--- a\/|\+\+\+ b\/)/.test(text);
  const lines = diffLines(patch).filter((line) => !(patch.startsWith("diff --git") && isRepeat(line)));
  const count = (kind) => lines.filter((line) => line.kind === kind).length;
  const body = h("div.diff");
  const render = ({ kind, text, old, fresh }) =>
    h(
      `div.${kind}`,
      h("i", old),
      h("i", fresh),
      text.length > LINE_CHARS ? textBlock(text, "line") : h("span", text),
    );
  return card(
    title,
    `+${count("added")} −${count("removed")}`,
    body,
    paged(body, lines, render, 1000).button,
  );
}

function patchesTab(episode, task) {
  const missing = episode.script_only
    ? "A task that its own script grades has no reference fix."
    : "This folder does not hold the task's reference fix.";
  return h(
    "div.pair",
    patchCard("Patch", episode.patch, "No changes."),
    patchCard("Reference", task?.patch, missing),
  );
}
