// The plots, as SVG.

const PLOT = { width: 540, height: 200, left: 40, right: 526, top: 8, bottom: 178 };
const BINS = 24;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2));
  return node;
}

const across = (share) => PLOT.left + share * (PLOT.right - PLOT.left);
const up = (share) => PLOT.bottom - share * (PLOT.bottom - PLOT.top);

/** Each tick is its share of the axis, and its label. */
function frame(label, xTicks, yTicks, marks) {
  return shape(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": label },
    yTicks.map(([share, text]) => [
      shape("line", { class: "rule", x1: PLOT.left, x2: PLOT.right, y1: up(share), y2: up(share) }),
      shape("text", { x: PLOT.left - 7, y: up(share) + 4, "text-anchor": "end" }, text),
    ]),
    xTicks.map(([share, text]) =>
      shape("text", { x: across(share), y: PLOT.height - 4, "text-anchor": "middle" }, text),
    ),
    marks,
  );
}

/** The least of 1, 2 and 5 times a power of ten that is at least this. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].find((times) => times * power >= least) * power;
}

/** How many trials, of each outcome, have a value in each range. */
function histogram(label, trials, valueOf, word) {
  const most = greatest(trials.map(valueOf));
  const width = roundStep(most / BINS);
  const bins = Array.from({ length: Math.floor(most / width) + 1 }, () => [0, 0, 0]);
  for (const trial of trials)
    bins[Math.floor(valueOf(trial) / width)][OUTCOMES.indexOf(trial.outcome)]++;
  const step = Math.max(1, roundStep(greatest(bins.map(sum)) / 4));
  const steps = Math.ceil(greatest(bins.map(sum)) / step);
  const bars = bins.flatMap((bin, at) =>
    bin.map((number, kind) => {
      const [low, high] = [kind, kind + 1].map((end) =>
        up(sum(bin.slice(0, end)) / (step * steps)),
      );
      const x = across(at / bins.length) + 1;
      const size = { width: across((at + 1) / bins.length) - x - 1, height: low - high };
      const title = `${word(at * width)} to ${word((at + 1) * width)}: ${number} ${OUTCOMES[kind]}`;
      return number
        ? shape("rect", { class: OUTCOMES[kind], x, y: high, ...size }, shape("title", {}, title))
        : [];
    }),
  );
  const xTicks = [...bins, null].map((_, at) => [at / bins.length, word(at * width)]);
  const yTicks = Array.from({ length: steps + 1 }, (_, at) => [at / steps, count(at * step)]);
  return frame(
    label,
    xTicks.filter((_, at) => at % 5 === 0),
    yTicks,
    bars,
  );
}

function passPlot(rates) {
  const place = (at) => (at + 0.5) / rates.length;
  const series = (name, tone, shift) => {
    const x = (at) => across(place(at)) + shift;
    return shape(
      "g",
      { class: tone },
      shape("polyline", { points: rates.map((row, at) => `${x(at)},${up(row[name])}`).join(" ") }),
      rates.map((row, at) => {
        const [y1, y2] = row[`${name}_interval`].map(up);
        return [
          shape("line", { class: "whisker", x1: x(at), x2: x(at), y1, y2 }),
          shape("circle", { cx: x(at), cy: up(row[name]), r: 3.5 }),
        ];
      }),
    );
  };
  return frame(
    "pass@k and pass^k, as in the table",
    rates.map((row, at) => [place(at), `k = ${row.k}`]),
    [0, 0.25, 0.5, 0.75, 1].map((share) => [share, `${share * 100}%`]),
    [series("pass_at_k", "live", -3), series("pass_all_k", "warn", 3)],
  );
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

function intervalMeter(mean, [low, high]) {
  return el(
    "div.meter",
    styled(el("i.interval"), { left: percent(low), width: percent(high - low) }),
    styled(el("i.point"), { left: percent(mean) }),
  );
}

function shareMeter(parts) {
  return el(
    "div.meter",
    parts.map(([tone, flex]) => flex && styled(el(`i.${tone}`), { flex })),
  );
}
