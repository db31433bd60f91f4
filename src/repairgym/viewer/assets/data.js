// The page's blocks, and its state, all of which is in the address so that any view can be linked to.

const fileIsRead = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

/** A block's value, or null where the page has none of that name. */
async function load(name) {
  if (name !== "index") await fileIsRead;
  const block = document.getElementById(name);
  if (!block) return null;
  const packed = atob(block.content.textContent);
  const bytes = new Uint8Array(packed.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = packed.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function link(changes, from = state()) {
  const pairs = Object.entries({ ...from, ...changes }).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(pairs)}`;
}

// On a comparison's page, `side` is "a" for the baseline, and every link stays on its side.
const listLink = (filters) => link({ view: "episodes", side: state().side, ...filters }, {});
const episodeLink = (row, from) =>
  link({ view: "episode", side: row.side, task: row.task, sample: row.sample, turn: null }, from);

/** Compares a value with its name in the address, which cannot hold a lone surrogate. */
const isNamed = (value, name) => String(value).toWellFormed() === name;
