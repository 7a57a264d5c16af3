// The daemon's questions, of every session. No shortcut answers one.

import { arrange, byId, el, fieldList, pill } from "./parts.js";
import { ask, poll, report } from "./server.js";

// A card that has just appeared, or moved, must not take a click that was meant for another.
const SETTLING_MILLISECONDS = 600;

let cards = new Map();
let settling;

export function watchApprovals() {
  poll("approvals", 700, async () => show(await ask("approvals")));
}

function show(approvals) {
  if (String(approvals.map(({ id }) => id)) === String([...cards.keys()])) return;
  cards = new Map(approvals.map((each) => [each.id, cards.get(each.id) ?? card(each)]));
  arrange(byId("approvals"), [...cards.values()]);
  report("answer");
  enable(false);
  clearTimeout(settling);
  settling = setTimeout(enable, SETTLING_MILLISECONDS, true);
}

function enable(isEnabled) {
  for (const button of byId("approvals").querySelectorAll("button")) button.disabled = !isEnabled;
}

function card({ id, session, tool, reason, fields }) {
  const button = (selector, label, answer) =>
    el(
      selector,
      {
        onclick: () =>
          ask(`approvals/${encodeURIComponent(id)}/${answer}`, { method: "POST" }).catch((error) =>
            report("answer", error),
          ),
      },
      label,
    );
  return el(
    "article.approval.card",
    el(
      "p",
      pill("needs approval", "warn"),
      " ",
      el("b", tool),
      " in ",
      el("a", { href: `#${session}` }, session),
      el("span.soft", `: ${reason}`),
    ),
    fieldList(fields),
    el(
      "div.row",
      button("button.primary", "Approve", "once"),
      button("button", "Deny", "no"),
      button("button", `Always allow ${tool} in this session`, "always"),
    ),
  );
}
