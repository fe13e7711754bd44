// The summary, the costs and the settings; and the start of it all.

const PHASES = { sample: "sampling", reward: "waiting for graders", update: "updates" };
const PASSES = { context: "Contexts for sampling", update: "Updates" };
const ROWS = REPORT.families.flatMap((family, index) => family.runs.map((run) => ({ index, ...REPORT.runs[run] })));
const runName = (run) => html("span", { class: "name" }, swatch(run.index), run.name);

// The means of the first and the last `share` of the values, which is at least one of them.
function firstAndLast(log, name, share = 0) {
  const values = (own(log.values, name) ?? []).filter((value) => value != null);
  const size = Math.max(1, Math.round(share * values.length));
  const [first, last] = [values.slice(0, size), values.slice(-size)].map((part) => number(sum(part) / size));
  return values.length > 1 ? [`${first} → `, html("b", {}, last)] : number(values[0]);
}

function showSummary() {
  const title = ROWS.length > 1 ? `${ROWS.length} runs` : ROWS[0].name;
  document.title = `${title} – binac report`;
  show("title", title);
  show("subtitle", ["method", "model", "task"].map((name) => unique(ROWS.map((run) => run.settings[name])).join(", ")).join(" · "));
  const warning = (run, text) => html("li", {}, ROWS.length > 1 && [runName(run), ": "], text);
  show("warnings", ROWS.map((run) => run.warnings.map((text) => warning(run, text))));
  const last = (run, axis) => run.train.axes[axis].at(-1) ?? 0;
  const rows = ROWS.map((run) => [
    runName(run),
    firstAndLast(run.eval, "accuracy"),
    selective(run) ? [firstAndLast(run.train, "attempt_reward", 0.1), " (attempts)"] : firstAndLast(run.train, "reward", 0.1),
    `${count(last(run, "step"))} of ${run.settings.steps}`,
    number(last(run, "generated_tokens")),
    duration(last(run, "train_time")),
    String(run.settings.seed),
  ]);
  const results = ["Held-out accuracy", "Reward, first → last tenth"];
  show("runs", table(["Run", ...results, "Steps", "Generated tokens", "Training time", "Seed"], rows));
}

const bar = (...parts) => html("div", { class: "bar" }, parts);
const segment = (share, shade) => html("i", { style: `width:${100 * share}%;background:var(--shade-${shade % 4})` });
const cost = (run, ...children) => html("div", { class: "cost" }, ROWS.length > 1 && runName(run), children);

function timeOf(run) {
  const phases = Object.entries(run.totals.time);
  const whole = sum(phases.map(([, seconds]) => seconds));
  if (!whole) return cost(run, note("No steps yet."));
  const keys = phases.map(([name, seconds], index) => {
    const key = html("i", { class: "swatch", style: `background:var(--shade-${index % 4})` });
    return html("span", {}, key, `${own(PHASES, name) ?? name} `, html("b", {}, percent(seconds / whole)), " ", html("small", {}, duration(seconds)));
  });
  return cost(run, bar(phases.map(([, seconds], index) => segment(seconds / whole, index))), html("div", { class: "keys" }, keys));
}

function tokensOf(run) {
  const passes = Object.entries(run.totals.tokens).filter(([, [unshared]]) => unshared);
  const lines = passes.map(([name, [unshared, computed]]) => {
    const share = computed / unshared;
    const saving = html("b", {}, share > 1 ? `${percent(share - 1)} more` : `${percent(1 - share)} saved`);
    const figures = html("small", {}, `${number(computed)} computed of ${number(unshared)}`);
    return [bar(segment(Math.min(share, 1), 0)), html("div", { class: "keys" }, html("span", {}, `${PASSES[name]}: `, saving), figures)];
  });
  return cost(run, lines.length ? lines : note("No tokens counted yet."));
}

function showSettings() {
  const text = (run, name) => {
    const value = own(run.settings, name);
    return typeof value === "string" ? value : JSON.stringify(value) ?? "–";
  };
  const names = unique(ROWS.flatMap((run) => Object.keys(run.settings)));
  const differs = (name) => unique(ROWS.map((run) => text(run, name))).length > 1;
  const listing = (chosen, runs, head) =>
    html("div", { class: "card scroll" }, table(["Setting", ...head], chosen.map((name) => [name, ...runs.map((run) => text(run, name))])));
  const section = (title, attributes, content) => html("details", attributes, html("summary", {}, title), content);
  show(
    "config",
    names.some(differs) && section("Different between the runs", { open: "" }, listing(names.filter(differs), ROWS, ROWS.map(runName))),
    section(ROWS.length > 1 ? "The same in every run" : "All settings", {}, listing(names.filter((name) => !differs(name)), [ROWS[0]], ["Value"])),
  );
}

showSummary();
showCurves();
show("time", ROWS.map(timeOf));
show("tokens", ROWS.map(tokensOf));
showTranscripts();
showSettings();
