// The workspace's changes between two receipts.

import { byId, count, counted, el, mark } from "./parts.js";
import { ask } from "./server.js";

const TONES = { "+": "good", "-": "bad", "@": "live" };
const LINES_SHOWN_OPEN = 400;

let wanted = null;
let isLoading = false;

/** One request is made at a time, so dragging the slider skips the receipts that it passes. */
export async function showDiff(session, since, until) {
  const path = `sessions/${session}/diff?since=${since}&until=${until}`;
  if (path === wanted) return;
  wanted = path;
  if (isLoading) return;
  isLoading = true;
  for (let asked; wanted && asked !== wanted; ) {
    asked = wanted;
    const nodes = await page(asked, 0);
    if (asked === wanted) byId("changes").replaceChildren(...nodes);
  }
  isLoading = false;
}

export function clearDiff() {
  wanted = null;
  byId("changes").replaceChildren();
  byId("tab-changes").textContent = "Changes";
}

async function page(path, skip) {
  let diff;
  try {
    diff = await ask(`${path}&skip=${skip}`);
  } catch (error) {
    return [el("p.empty", error.message)];
  }
  const { total, files } = diff;
  if (path === wanted) byId("tab-changes").textContent = `Changes ${count(total)}`;
  if (!total) return [el("p.empty", "No tracked file changed.")];
  const shown = skip + files.length;
  const more = el("button", counted(total - shown, "more file"));
  more.onclick = async () => {
    more.disabled = true;
    more.replaceWith(...(await page(path, shown)));
  };
  return [...files.map(fileNode), ...(shown < total ? [more] : [])];
}

function fileNode({ kind, path, lines, added, removed, note }) {
  const file = el(
    "details.file.card",
    el(
      "summary.mono",
      el("b", mark(kind), path),
      added && el("span.toned.good", `+${count(added)}`),
      removed && el("span.toned.bad", `−${count(removed)}`),
    ),
  );
  const fill = () =>
    file.append(...[lines.length && lineList(lines), note && el("p", note)].filter(Boolean));
  file.open = lines.length <= LINES_SHOWN_OPEN;
  file.open ? fill() : file.addEventListener("toggle", fill, { once: true });
  return file;
}

function lineList(lines) {
  let before, after;
  return el(
    "div.lines.mono",
    lines.map((line) => {
      const sign = line[0];
      const node = el("div", { className: TONES[sign] ?? "" }, line);
      if (sign === "@")
        [before, after] = line
          .match(/-(\d+)\S* \+(\d+)/)
          .slice(1)
          .map(Number);
      if (sign === " " || sign === "-") node.dataset.line = before++;
      if (sign === " " || sign === "+") node.dataset.line = after++;
      return node;
    }),
  );
}
