// Line charts: a colour a family, a thin line a seed, and their mean.

const view = { axis: "step", smoothing: 0, hidden: new Set() };
const HEIGHT = 190;
const MARGIN = { left: 50, right: 14, top: 10, bottom: 38 };
const MOST_DOTS = 25;

function pointsOf(log, name) {
  const intervals = own(log.intervals, name);
  return (own(log.values, name) ?? [])
    .map((y, i) => ({ step: log.axes.step[i], x: log.axes[view.axis][i], y, interval: intervals?.[i] }))
    .filter((point) => point.y != null && point.x != null);
}

// Only at the steps that every seed has, so that the mean does not jump where one of them ends.
function meanOf(lines) {
  const byStep = lines.map((line) => new Map(line.map((point) => [point.step, point])));
  return lines[0].flatMap(({ step }) => {
    const points = byStep.map((line) => line.get(step));
    const mean = (name) => sum(points.map((point) => point[name])) / points.length;
    return points.every(Boolean) ? [{ step, x: mean("x"), y: mean("y") }] : [];
  });
}

function smoothed(points, keep) {
  let total = 0;
  let weight = 0;
  return points.map((point) => {
    total = total * keep + point.y;
    weight = weight * keep + 1;
    return { ...point, y: total / weight };
  });
}

// A metric is drawn with its `attempt_` twin, which is dashed and gets no chart of its own.
const hasValues = (split, name) => REPORT.runs.some((run) => Object.hasOwn(run[split].values, name));
const hasTwin = (split, name) => hasValues(split, name) && hasValues(split, `attempt_${name}`);
// Such a run trains on revisions of its hard problems, whose reward does not show its progress.
const selective = (run) => run.settings.critique_on === "unsolved";
const isTwin = (split, name) => name.startsWith("attempt_") && hasTwin(split, name.slice("attempt_".length));

function seriesOf(split, name, attempt = false) {
  const keep = split === "train" ? view.smoothing : 0;
  return REPORT.families.flatMap((family, index) => {
    const lines = family.runs.map((run) => pointsOf(REPORT.runs[run][split], name)).filter((line) => line.length);
    if (!lines.length || view.hidden.has(index)) return [];
    const main = smoothed(lines.length > 1 ? meanOf(lines) : lines[0], keep);
    return [{ index, attempt, label: family.label, main, faint: lines.length > 1 || keep ? lines : [] }];
  });
}

// Round ticks that cover the values.
function ticksOf(values, most, smallest = 0) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = [Math.min(0, low), Math.max(0, high) || +(low === 0)];
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const size = Math.max(smallest, power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= most + 1e-9));
  const first = Math.floor(low / size + 1e-9);
  return Array.from({ length: Math.ceil(high / size - 1e-9) - first + 1 }, (_, i) => (first + i) * size);
}

const scale = (ticks, from, to) => (value) => from + ((to - from) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);

function axesOf(points, width) {
  const timed = view.axis === "train_time";
  const end = points.reduce((most, point) => Math.max(most, point.x), 0);
  const [unit, unitName] = timed ? timeUnit(end) : [1];
  const across = ticksOf([0, end / unit], Math.max(3, Math.floor(width / 70)), timed ? 0 : 1).map((tick) => tick * unit);
  const up = ticksOf(points.flatMap((point) => [point.y, ...(point.interval ?? [])]), 4);
  const [bottom, right] = [HEIGHT - MARGIN.bottom, width - MARGIN.right];
  const [x, y] = [scale(across, MARGIN.left, right), scale(up, bottom, MARGIN.top)];
  const title = timed ? `training time (${unitName})` : view.axis.replace("_", " ");
  const marks = [
    up.map((tick) => [
      svg("line", { class: "rule", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, number(tick, 6)),
    ]),
    across.map((tick) => svg("text", { x: x(tick), y: bottom + 17, "text-anchor": "middle" }, number(tick / unit))),
    svg("text", { x: (MARGIN.left + right) / 2, y: HEIGHT - 4, "text-anchor": "middle" }, title),
  ];
  return { x, y, marks };
}

function drawn({ index, attempt, main, faint }, x, y) {
  const line = (points, kind) => [
    svg("polyline", { class: kind, points: points.map((p) => `${x(p.x).toFixed(1)},${y(p.y).toFixed(1)}`).join(" ") }),
    points.length <= MOST_DOTS && points.map((p) => svg("circle", { class: kind, cx: x(p.x), cy: y(p.y), r: 2.5 })),
  ];
  const whiskers = main
    .filter((p) => p.interval)
    .map((p) => svg("line", { class: "interval", x1: x(p.x), x2: x(p.x), y1: y(p.interval[0]), y2: y(p.interval[1]) }));
  const attributes = { class: attempt ? "attempt" : "final", style: `color:${colour(index)}` };
  return svg("g", attributes, whiskers, faint.map((l) => line(l, "faint")), line(main, "main"));
}

function readout(series, x, at) {
  return series
    .filter(({ main }) => main.length)
    .map(({ index, attempt, label, main }) => {
      const point = main.reduce((best, p) => (Math.abs(x(p.x) - at) < Math.abs(x(best.x) - at) ? p : best));
      const bounds = point.interval ? ` (${point.interval.map((bound) => number(bound, 2)).join(" to ")})` : "";
      const where = `${REPORT.families.length > 1 ? `${label}, ` : ""}${attempt ? "attempt, " : ""}step ${count(point.step)}`;
      return html("div", {}, swatch(index), html("b", {}, number(point.y, 4)), bounds, " ", html("small", {}, where));
    });
}

function drawChart(plot, split, name) {
  const attempts = hasTwin(split, name) ? seriesOf(split, `attempt_${name}`, true) : [];
  const [series, width] = [[...seriesOf(split, name), ...attempts], plot.clientWidth];
  const points = series.flatMap(({ main, faint }) => [main, ...faint]).flat();
  if (!points.length) return plot.replaceChildren(note("No values in the runs shown."));
  const { x, y, marks } = axesOf(points, width);
  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom, x1: -1, x2: -1 });
  const attributes = { width, height: HEIGHT, role: "img", "aria-label": name };
  const picture = svg("svg", attributes, marks, series.map((each) => drawn(each, x, y)), cursor);
  const tip = html("div", { class: "tip" });
  picture.onpointermove = picture.onpointerdown = (event) => {
    const at = event.clientX - picture.getBoundingClientRect().left;
    filled(cursor, { x1: at, x2: at }, []);
    tip.replaceChildren(...readout(series, x, at));
  };
  plot.replaceChildren(picture, tip);
}

const charts = new Map(); // from a plot's element to what draws it
const redraw = (plots) => plots.forEach((plot) => plot.closest("details").open && charts.get(plot)());
const resized = new ResizeObserver((entries) => redraw(entries.map((entry) => entry.target)));

function chart(split, name) {
  const plot = html("div", { class: "plot", style: `height:${HEIGHT}px` });
  charts.set(plot, () => drawChart(plot, split, name));
  resized.observe(plot);
  const which = split === "train" && REPORT.runs.some(selective) ? " (critiqued attempts only)" : "";
  const key = hasTwin(split, name) && html("small", { class: "key" }, `solid: revision${which}, dashed: attempt`);
  return html("figure", { class: "card" }, html("figcaption", {}, html("small", {}, split), " ", name, key), plot);
}

// The first group that matches takes a metric, so one that is unknown here still gets its chart.
const GROUPS = [
  ["Accuracy and reward", (split, name) => (split === "eval" ? /^(attempt_)?accuracy$/ : /^(attempt_)?reward$/).test(name)],
  ["Other evaluation metrics", (split) => split === "eval"],
  ["Replies", (_, name) => /^(completions\/|feedback\/|grader_errors$|shortened$)/.test(name)],
  ["Time, tokens and memory a step", (_, name) => /^(step_time$|peak_memory$|decode_passes$|live_rows$|time\/|tokens\/)/.test(name)],
  ["Other training metrics", () => true],
];

const inOrder = (a, b) => a.localeCompare(b, "en");

function showCharts() {
  const groups = GROUPS.map(() => []);
  for (const split of ["eval", "train"]) {
    for (const name of unique(REPORT.runs.flatMap((run) => Object.keys(run[split].values))).sort(inOrder)) {
      if (!isTwin(split, name)) groups[GROUPS.findIndex(([, takes]) => takes(split, name))].push(chart(split, name));
    }
  }
  const sections = groups.map((members, index) => {
    const grid = html("div", { class: index ? "grid" : "grid wide" }, members);
    const summary = html("summary", {}, GROUPS[index][0], " ", html("small", {}, members.length));
    const section = html("details", index ? {} : { open: "" }, summary, grid);
    section.ontoggle = () => redraw([...grid.querySelectorAll(".plot")]);
    return members.length > 0 && section;
  });
  show("charts", charts.size ? sections : note("Nothing has been logged yet."));
  redraw([...charts.keys()]);
}

function showCurves() {
  const change = (values) => Object.assign(view, values) && redraw([...charts.keys()]);
  const buttons = [...byId("axes").children];
  for (const button of buttons) {
    button.onclick = () => {
      buttons.forEach((other) => other.setAttribute("aria-pressed", other === button));
      change({ axis: button.value });
    };
  }
  byId("smoothing").oninput = (event) => change({ smoothing: Number(event.target.value) });
  const entries = REPORT.families.map(({ label, runs }, index) => {
    const seeds = runs.length > 1 && html("small", {}, ` mean of ${runs.length}`);
    const entry = html("button", { "aria-pressed": true, title: "Hide or show" }, swatch(index), label, seeds);
    entry.onclick = () => {
      if (!view.hidden.delete(index)) view.hidden.add(index);
      entry.setAttribute("aria-pressed", !view.hidden.has(index));
      change({});
    };
    return entry;
  });
  show("legend", REPORT.runs.length > 1 && entries);
  const evaluated = (family) => family.runs.length === 1 && REPORT.runs[family.runs[0]].eval.axes.step.length > 0;
  show(
    "curve-note",
    REPORT.families.some(evaluated) && "Vertical bars are 95% intervals. ",
    REPORT.runs.length > REPORT.families.length && "Thin lines are seeds; their mean covers the steps that all have. ",
    REPORT.steps_a_point > 1 && `Each training point is the mean of ${REPORT.steps_a_point} steps.`,
  );
  showCharts();
}
