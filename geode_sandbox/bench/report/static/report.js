// The report, from top to bottom.

const FLAGS_SHOWN = 500;

function meanPanel(title, mean, interval, total, trials, kind) {
  if (mean === null)
    return panel(title, null, el("p.figure", "–"), el("p.soft", `There are no ${kind} trials.`));
  return panel(
    title,
    null,
    el("p.figure", interval ? percent(mean) : decimal(mean)),
    interval && intervalMeter(mean, interval),
    el(
      "p.soft",
      `${decimal(total)} / ${count(trials)}`,
      interval && ` · 95% interval ${range(interval)}`,
    ),
  );
}

function headline(data, trials) {
  const total = sum(trials.map((trial) => trial.reward));
  const causes = Object.entries(data.causes)
    .map(([cause, number]) => `${number} ${cause}`)
    .join(", ");
  const tokens = (name) =>
    sum(trials.map((trial) => trial[name])).toLocaleString("en", { notation: "compact" });
  return el(
    "div.columns",
    meanPanel(
      "Mean of scored trials",
      data.mean,
      data.mean_interval,
      total,
      trials.length - data.invalid,
      "scored",
    ),
    meanPanel(
      "Mean with invalid as 0",
      data.mean_invalid_as_zero,
      data.mean_invalid_as_zero_interval,
      total,
      trials.length,
      "finished",
    ),
    panel(
      "Trials",
      data.retried && pill(`${data.retried} retried`, "plain"),
      el("p.figure", count(trials.length)),
      shareMeter(OUTCOMES.map((outcome) => [outcome, data[outcome]])),
      legend(OUTCOMES.map((outcome) => [outcome, `${count(data[outcome])} ${outcome}`])),
      causes && el("p.soft", `Invalid by cause: ${causes}`),
    ),
    panel(
      "Cost",
      null,
      el("p.figure", price(data.cost_usd)),
      el("p.soft", `${tokens("input_tokens")} tokens in, ${tokens("output_tokens")} out`),
      el("p.soft", `${duration(sum(trials.map((trial) => trial.seconds)))} of trial time`),
    ),
  );
}

function passPanels(data) {
  const [plot, figures] = [el("div"), el("div.overflowing")];
  const rate = (row, name) => [
    percent(row[name]),
    " ",
    el("small.soft", range(row[`${name}_interval`])),
  ];
  const draw = (rates) => {
    plot.replaceChildren(passPlot(rates));
    figures.replaceChildren(
      table(
        ["k", "#pass@k", "#pass^k", "#Tasks"],
        rates.map((row) => [
          String(row.k),
          rate(row, "pass_at_k"),
          rate(row, "pass_all_k"),
          count(row.tasks),
        ]),
      ),
    );
  };
  const onchange = ({ target }) =>
    draw(target.checked ? data.pass_rates_invalid_as_failed : data.pass_rates);
  draw(data.pass_rates);
  const choice = el(
    "label",
    el("input", { type: "checkbox", onchange }),
    " Count invalid as failed",
  );
  const lines = legend([
    ["live", "pass@k: any passes"],
    ["warn", "pass^k: all pass"],
  ]);
  return [
    panel("Pass rates, with 95% intervals", data.invalid && el("p.soft", choice), figures),
    data.pass_rates_invalid_as_failed.length > 1 && panel("Passing in k attempts", lines, plot),
  ];
}

function spreadPanel(title, trials, valueOf, word) {
  const known = trials.filter((trial) => valueOf(trial) !== null);
  const values = known.map(valueOf).sort((a, b) => a - b);
  if (!values.at(-1)) return null;
  const median = (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2;
  const unknown = trials.length - known.length;
  const remark = `median ${word(median)}, most ${word(values.at(-1))}${unknown ? `, ${unknown} unknown` : ""}`;
  return panel(
    title,
    el("p.soft", remark),
    histogram(title, known, valueOf, word),
    legend(OUTCOMES.map((outcome) => [outcome, outcome])),
  );
}

function plotPanels(trials) {
  const seconds = (value) => (value < 600 ? `${Number(value.toPrecision(3))} s` : duration(value));
  const usd = (value) =>
    value && value < 0.01 ? `$${Number(value.toPrecision(2))}` : `$${value.toFixed(2)}`;
  return [
    spreadPanel("Trials by cost", trials, (trial) => trial.cost_usd, usd),
    spreadPanel("Trials by time", trials, (trial) => trial.seconds, seconds),
  ];
}

function flagPanel(trials) {
  const flagged = trials.filter((trial) => trial.flags.length);
  if (!flagged.length)
    return panel(
      "Integrity",
      pill("no flags", "good"),
      el(
        "p.soft",
        "No receipt shows an agent writing to the reward or test folders, changing a program that the verifier runs, or leaving a process that ran beside it.",
      ),
    );
  const rows = flagged
    .slice(0, FLAGS_SHOWN)
    .map((trial) => [
      el("button", { onclick: () => openTrial(trial) }, `${trial.task}, attempt ${trial.attempt}`),
      pill(verdict(trial), trial.outcome),
      [...new Set(trial.flags.map((flag) => FLAGS[flag.kind]))].join("; "),
      [el("code", trial.flags[0].path), trial.flags.length > 1 && " and more"],
    ]);
  return panel(
    "Integrity",
    pill(`${counted(flagged.length, "trial")} flagged`, "warn"),
    el("p.soft", "A flag changes no reward. Open a trial to see the call that raised it."),
    el("div.overflowing.short", table(["Trial", "Result", "Flag", "Path"], rows)),
  );
}

function brokenPanel(broken) {
  return (
    broken.length > 0 &&
    panel(
      "Broken tasks",
      pill(counted(broken.length, "task"), "warn"),
      el(
        "p.soft",
        "Their own solutions do not pass. They count in the scores above, and comparisons leave them out.",
      ),
      el("div.overflowing.short", table(["Task", "Why"], broken)),
    )
  );
}

const data = await unpack(byId("data").textContent);
const trials = data.grid.flatMap((task) => task.trials);
trials.forEach((trial, index) => {
  trial.index = index;
});
const started = new Date(data.started_at * 1000).toLocaleString("en-GB", {
  dateStyle: "medium",
  timeStyle: "short",
});

document.title = `${data.subject} · Benchmark report`;
byId("report").append(
  ...[
    el(
      "header",
      el("h1", data.subject),
      el("p.soft", `${counted(data.tasks, "task")} · ${data.jobs.join(", ")} · ${started}`),
    ),
    ...data.warnings.map((text) => el("p.warning.warn", text)),
    headline(data, trials),
    el("div.columns.wide", passPanels(data), plotPanels(trials)),
    flagPanel(trials),
    brokenPanel(data.broken),
    gridPanel(data.grid),
  ].filter(Boolean),
);
byId("theme").onclick = switchTheme;
onKeys({ t: switchTheme, "/": () => byId("find").focus() });
