// A patch beside the reference.

/** Each line's kind and its numbers in the old and new file. A hunk's counts tell `--- a` from a removed `-- a`. */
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
      if (text[0] === "+") return freshLeft--, { kind: "added", text, fresh: fresh++ };
      if (text[0] === "-") return oldLeft--, { kind: "removed", text, old: old++ };
      return oldLeft--, freshLeft--, { kind: "same", text, old: old++, fresh: fresh++ };
    });
}

const LINE_CHARS = 2000;

function patchCard(title, patch, whenEmpty) {
  if (!patch) return card(title, null, empty(whenEmpty));
  const lines = diffLines(patch);
  const count = (kind) => lines.filter((line) => line.kind === kind).length;
  const body = h("div.diff");
  const render = ({ kind, text, old, fresh }) =>
    h(`div.${kind}`, h("i", old), h("i", fresh), text.length > LINE_CHARS ? textBlock(text, "line") : h("span", text));
  return card(title, `+${count("added")} −${count("removed")}`, body, paged(body, lines, render, 1000).button);
}

function patchesTab(episode, task) {
  const missing = "This folder does not hold the task's reference fix.";
  return h("div.pair", patchCard("Patch", episode.patch, "No changes."), patchCard("Reference", task?.patch, missing));
}
