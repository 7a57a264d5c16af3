// The grid: a row for each task, and a cell for each attempt.

const ROWS_AT_ONCE = 500;
const TASK_FILTERS = {
  "All tasks": () => true,
  "Never passed": (task) => !task.passed,
  "Sometimes passed": (task) => task.passed && task.passed < task.scored,
  "Always passed": (task) => task.passed && task.passed === task.scored,
  "Has an invalid trial": (task) => task.scored < task.trials.length,
  "Flagged or broken": (task) => task.trials.some((trial) => trial.flags.length || trial.broken),
};
const GRID_COLUMNS = [
  ["Task", "name"],
  ["Attempts"],
  ["Passed", "passed"],
  ["Mean reward", "mean"],
  ["Mean cost", "cost"],
  ["Mean time", "seconds"],
];

function gridPanel(grid) {
  const tasks = grid.map(withTotals);
  const [body, more] = [el("tbody", { onkeydown: moveInGrid }), el("button")];
  let [key, direction] = ["name", 1];
  const draw = (limit) => {
    const text = search.value.toLowerCase();
    const shown = tasks.filter(
      (t) => t.name.toLowerCase().includes(text) && TASK_FILTERS[filter.value](t),
    );
    shown.sort((a, b) => direction * ((a[key] > b[key]) - (a[key] < b[key])));
    arrange(
      body,
      shown.slice(0, limit).map((task) => (task.row ??= taskRow(task))),
    );
    more.hidden = shown.length <= limit;
    more.textContent = `${count(shown.length - limit)} more`;
    more.onclick = () => draw(limit + ROWS_AT_ONCE);
    GRID_COLUMNS.forEach(([, own], at) => {
      headings[at].ariaSort = own !== key ? null : direction > 0 ? "ascending" : "descending";
    });
  };
  const redraw = () => draw(ROWS_AT_ONCE);
  const sortBy = (own) => {
    [key, direction] = [own, own === key ? -direction : own === "name" ? 1 : -1];
    redraw();
  };
  const headings = GRID_COLUMNS.map(([title, own], at) =>
    el(
      at > 1 ? "th.number" : "th",
      own ? el("button", { onclick: () => sortBy(own) }, title) : title,
    ),
  );
  const search = el("input", {
    id: "find",
    type: "search",
    placeholder: "Find a task",
    ariaLabel: "Find a task",
    oninput: redraw,
  });
  const filter = el(
    "select",
    { ariaLabel: "Show", onchange: redraw },
    Object.keys(TASK_FILTERS).map((name) => el("option", name)),
  );
  redraw();
  const marks = legend([
    ["passed", "✓ passed"],
    ["failed", "✕ failed"],
    ["invalid", "! invalid"],
    ["warn", "⚑ flagged"],
  ]);
  return panel(
    "Tasks",
    [marks, search, filter],
    el("div.overflowing", el("table", { id: "grid" }, el("thead", el("tr", headings)), body), more),
  );
}

/** What is not known is -Infinity, so that it sorts. */
function withTotals(task) {
  const mean = (values) =>
    values.length && !values.includes(null) ? sum(values) / values.length : -Infinity;
  const scored = task.trials.filter((trial) => trial.reward !== null);
  return {
    ...task,
    scored: scored.length,
    passed: scored.filter((trial) => trial.outcome === "passed").length,
    mean: mean(scored.map((trial) => trial.reward)),
    cost: mean(task.trials.map((trial) => trial.cost_usd)),
    seconds: mean(task.trials.map((trial) => trial.seconds)),
  };
}

function taskRow({ name, planned, trials, passed, scored, mean, cost, seconds }) {
  const cells = Array.from({ length: planned }, () => el("span.cell", { title: "Not run" }));
  for (const trial of trials) cells[trial.attempt - 1] = trialCell(trial, trial === trials[0]);
  const known = (value, word) => el("td.number", Number.isFinite(value) ? word(value) : "–");
  return el(
    "tr",
    el("td.name", name, trials.some((trial) => trial.broken) && [" ", pill("broken", "warn")]),
    el("td", el("div.cells", cells)),
    el("td.number", `${passed} / ${scored}`),
    known(mean, (value) => value.toFixed(2)),
    known(cost, money),
    known(seconds, duration),
  );
}

/** Tab stops once in each row, and the arrow keys reach the rest. */
function trialCell(trial, isFirst) {
  const { outcome, reward, flags, attempt, task } = trial;
  const isPartial = outcome === "failed" && reward > 0;
  const label = `${task}, attempt ${attempt}: ${verdict(trial)}${flags.length ? ", flagged" : ""}`;
  return el(
    `button.cell.${outcome}${flags.length ? ".flagged" : ""}`,
    { title: label, ariaLabel: label, tabIndex: isFirst ? 0 : -1, onclick: () => openTrial(trial) },
    isPartial
      ? (Math.floor(reward * 100 + 1e-9) / 100).toFixed(2).slice(1)
      : { passed: "✓", failed: "✕", invalid: "!" }[outcome],
  );
}

function moveInGrid(event) {
  const [down, right] =
    { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ??
    [];
  if (down === undefined) return;
  event.preventDefault();
  const cellsOf = (row) => [...row.querySelectorAll("button.cell")];
  const rows = [...event.currentTarget.rows].filter((row) => row.querySelector("button.cell"));
  const row = event.target.closest("tr");
  const cells = cellsOf(rows[rows.indexOf(row) + down] ?? row);
  cells[Math.min(cells.length - 1, cellsOf(row).indexOf(event.target) + right)]?.focus();
}
