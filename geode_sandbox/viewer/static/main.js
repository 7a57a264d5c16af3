// The address's fragment is the page's state: #SESSION, or #SESSION/RECEIPT.

import { watchApprovals } from "./approvals.js";
import { byId, onKeys, switchTheme } from "./parts.js";
import { ask, poll } from "./server.js";
import { SessionPage } from "./session.js";
import { SessionList } from "./sessions.js";

const list = new SessionList();
let page = null;

function route() {
  const [, id, receipt] = location.hash.match(/^#(\w[\w.-]*)(?:\/(\d+))?$/) ?? [];
  if (!id) return;
  if (id !== page?.id) {
    page?.close();
    page = new SessionPage(id);
    list.choose(id);
  }
  page.choose(receipt ? Number(receipt) : null);
}

function showFocusedDiff() {
  const receipt = document.activeElement.closest(".call")?.dataset.receipt;
  if (receipt) location.hash = `${page.id}/${receipt}`;
}

addEventListener("hashchange", route);
route();
watchApprovals();

poll("list", 2000, async () => {
  const sessions = await ask("sessions");
  list.update(sessions);
  byId("nothing").hidden = sessions.length > 0 || page !== null;
  if (!page && sessions.length) location.replace(`#${sessions[0].session}`);
});

byId("theme").onclick = switchTheme;
onKeys({
  j: () => page?.timeline.step(1),
  k: () => page?.timeline.step(-1),
  d: showFocusedDiff,
  t: switchTheme,
  s: () => byId("find-session").focus(),
  "/": () => byId("find-entry").focus(),
  "]": () => list.step(1),
  "[": () => list.step(-1),
});
