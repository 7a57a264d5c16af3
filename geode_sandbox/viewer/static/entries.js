// One entry of the timeline: a call, something said, or any other event.

import { callCard, el, money, pill, toneOf } from "./parts.js";
import { ask } from "./server.js";

export const imageAddress = (session, receipt, index) =>
  `api/sessions/${session}/receipts/${receipt}/images/${index}`;

// Each gives the words and tone of an event's label, and the fields that the label leaves to say.
const EVENTS = {
  session_opened: () => ["session opened", "plain", []],
  turn_ended: ({ reason }) => [
    reason === "natural" ? "turn completed" : `turn ended: ${reason}`,
    toneOf(reason),
    ["error"],
  ],
  verification: ({ verified }) =>
    verified === "true"
      ? ["verified", "good", []]
      : verified
        ? ["not verified", "bad", ["problem"]]
        : ["nothing checked the answer", "plain", []],
  approval: ({ approved }) =>
    approved === "true" ? ["approved", "live", ["tool"]] : ["not approved", "bad", ["tool"]],
  child_completed: () => ["child completed", "good", []],
  child_failed: () => ["child failed", "bad", ["status"]],
  model_call_failed: () => ["model call failed", "bad", ["error"]],
  retry: () => ["retry", "warn"],
  cost_warning: () => ["cost warning", "warn"],
};

export function entryNode(session, entry) {
  if (entry.kind === "call") return call(session, entry);
  return entry.fields ? event(entry) : said(entry);
}

export function unfinishedNode(entry, isActive) {
  const status = !isActive ? "interrupted" : entry.status === "prepared" ? "waiting" : "running";
  return callCard({ ...entry, status, receipt: null }, () => ({ arguments: entry.arguments }));
}

function call(session, entry) {
  const { receipt, row, images = 0, has_diff } = entry;
  const href = `#${session}/${receipt}`;
  const picture = (_, index) =>
    el(
      "a",
      { href },
      el("img", {
        loading: "lazy",
        src: imageAddress(session, receipt, index),
        alt: `Screenshot at receipt ${receipt}`,
      }),
    );
  const load = () => ask(`sessions/${session}/${receipt ? `receipts/${receipt}` : `rows/${row}`}`);
  const card = callCard(entry, load, () => [
    images > 0 && el("div.row", Array.from({ length: images }, picture)),
    has_diff && el("a", { href }, "Diff here"),
  ]);
  if (receipt) card.dataset.receipt = receipt;
  return card;
}

function said({ kind, at, text, cost_usd, child }) {
  return el(
    `div.said.${kind}`,
    el(
      "header",
      el("b", kind === "reply" ? "Model" : "Prompt"),
      child && pill(`child ${child}`, "live"),
      clock(at),
      cost_usd && el("span", money(cost_usd)),
    ),
    el("p", text),
  );
}

function event({ kind, at, fields }) {
  const known = Object.hasOwn(EVENTS, kind) && EVENTS[kind](Object.fromEntries(fields));
  const [label, tone, kept] = known || [kind, "plain"];
  const shown = fields.filter(([name]) => !kept || name === "child" || kept.includes(name));
  return el(
    "div.event",
    pill(label, tone),
    shown.map(([name, text]) => el("span", `${name.replaceAll("_", " ")} `, el("b", text))),
    clock(at),
  );
}

function clock(at) {
  const moment = new Date(at * 1000);
  return el("time", { title: moment.toString() }, moment.toTimeString().slice(0, 8));
}
