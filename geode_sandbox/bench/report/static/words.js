// The report's wording of its numbers.

const OUTCOMES = ["passed", "failed", "invalid"];
const FLAGS = {
  reward: "wrote to the reward folder",
  tests: "wrote to the test folder",
  program: "changed a program that the verifier runs",
  process: "left a process that ran beside the tests",
  unseen: "changes could not be looked for",
};

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const greatest = (numbers) => numbers.reduce((most, each) => Math.max(most, each), 0);
const decimal = (number) => String(Number(number.toFixed(3)));
const percent = (share) => `${(share * 100).toFixed(1)}%`;
const range = ([low, high]) => `${(low * 100).toFixed(1)} to ${percent(high)}`;
const price = (usd) => (usd === null ? "unknown" : money(usd));
const legend = (items) =>
  el(
    "div.legend",
    items.map(([tone, text]) => el(`span.${tone}`, text)),
  );

function verdict({ outcome, reward, cause }) {
  if (outcome === "invalid") return `invalid: ${cause}`;
  return reward === 0 || reward === 1 ? outcome : `${outcome}: reward ${decimal(reward)}`;
}

function panel(title, aside, ...body) {
  return el("section.card.panel", el("header", el("h2", title), aside), body);
}

/** A heading that starts with # is of a column of numbers. */
function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith("#") ? "number" : "name"));
  return el(
    "table",
    el(
      "thead",
      el(
        "tr",
        headings.map((text, at) => el(`th.${kinds[at]}`, text.replace("#", ""))),
      ),
    ),
    el(
      "tbody",
      rows.map((row) =>
        el(
          "tr",
          row.map((cell, at) => el(`td.${kinds[at]}`, cell)),
        ),
      ),
    ),
  );
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}
