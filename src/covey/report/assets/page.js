// The page, top to bottom. It shows one run, or several side by side.

const { runs, version, writtenAt, patience } = JSON.parse(document.getElementById("data").textContent);
const isComparison = runs.length > 1;
const RELOAD_SECONDS = 30;

const metricNames = [...new Set(runs.flatMap(({ curves }) => Object.keys(curves)))].sort();
const mainResults = metricNames.filter((name) => /^(val-core\/.*\/mean@\d+|val\/loss)$/.test(name));
const resultLabel = (name) => name.replace(/^val(-core)?\//, "");

// Each chart has those of its metrics that were logged, under these labels.
const CHARTS = [
  { title: "Reward", metrics: { "critic/score/mean": "mean" } },
  { title: "Loss", metrics: { "train/loss": "training", "actor/dpo_loss": "DPO" }, onlyFirst: true },
  { title: "Validation", metrics: Object.fromEntries(mainResults.map((name) => [name, resultLabel(name)])), isSparse: true },
  { title: "Response length", metrics: { "response_length/mean": "tokens" } },
  {
    title: "Responses",
    metrics: { "reward/tied_groups": "tied", "response_length/clip_ratio": "cut off", "reward/no_answer/mean": "no answer" },
    format: percent,
    isShare: true,
  },
  { title: "Entropy", metrics: { "actor/entropy": "nats a token" } },
  {
    title: "KL to the reference",
    metrics: { "actor/reference_kl": "KL", "actor/kl_loss": "KL", "actor/reward_kl_penalty": "KL" },
    onlyFirst: true,
  },
  { title: "KL within a step", metrics: { "actor/ppo_kl": "KL" } },
  { title: "Gradient norm", metrics: { "actor/grad_norm": "policy", "critic/grad_norm": "critic" } },
  { title: "Sampler gap", metrics: { "rollout_corr/k3_kl": "KL", "rollout_corr/logprob_abs_diff_mean": "log-probability" } },
  { title: "Value loss", metrics: { "critic/vf_loss": "loss" } },
  { title: "Gap to the teacher", metrics: { "actor/distillation/abs_loss": "KL" } },
  { title: "Pairs in order", metrics: { "actor/reward_accuracy": "share", "actor/implicit_acc": "share" }, format: percent, isShare: true },
];
const COST_CHARTS = [
  { title: "Seconds a step", metrics: { "timing_s/step": "all", "timing_s/gen": "sampling", "timing_s/update_actor": "update" } },
  { title: "Peak memory, GiB", metrics: { "perf/max_memory_allocated_gb": "device", "perf/max_host_memory_gb": "host" } },
  { title: "Throughput", metrics: { "perf/throughput": "per second, per device" } },
];
const PHASES = [
  ["sampling", ["gen"]],
  ["scoring", ["reward"]],
  ["policy's update", ["update_actor"]],
  ["other passes", ["ref", "old_log_prob", "values", "teacher"]],
  ["validation", ["testing"]],
  ["critic's update", ["update_critic"]],
  ["moving and saving weights", ["update_weights", "release", "save_checkpoint"]],
];

const curveOf = (run, name) => (Object.hasOwn(run.curves, name) ? run.curves[name] : undefined);
const runLabel = (run) => el("span.run", isComparison && swatch(runs.indexOf(run)), run.name);
const seconds = (run, phase) => curveOf(run, `timing_s/${phase}`)?.total ?? 0;
const totalSeconds = (run) => seconds(run, "step") + seconds(run, "testing");

/** For one run, a chart with a line for each metric. For several, a chart for each metric with a line for each run. */
function chartCards({ title, metrics, onlyFirst, ...options }) {
  const names = Object.keys(metrics).filter((name) => metricNames.includes(name)).slice(0, onlyFirst ? 1 : NUM_COLORS);
  options.lastStep = Math.max(...runs.map(({ step }) => step));
  options.marks = isComparison ? [] : runs[0].diagnoses.map(({ firstStep }) => firstStep);
  if (!isComparison) {
    const lines = names.map((name, color) => ({ label: metrics[name], curve: curveOf(runs[0], name), color }));
    return lines.length ? [chartCard(title, names.length === 1 && names[0] !== title && names[0], lines, options)] : [];
  }
  return names.map((name) => {
    const lines = runs.map((run, color) => ({ label: run.name, curve: curveOf(run, name), color }));
    const fullTitle = names.length > 1 ? `${title}: ${metrics[name]}` : title;
    return chartCard(fullTitle, name !== title && name, lines.filter(({ curve }) => curve), options);
  });
}

function header() {
  const [run] = runs;
  const { settings, status, step, numSteps } = run;
  const method = ["supervised.method", "diffusion.method", "algorithm.advantage"]
    .map((name) => settings[name])
    .find((value) => value && value !== "null");
  const facts = isComparison ? [] : [settings["model.path"], method, `step ${step}${numSteps >= step ? ` of ${numSteps}` : ""}`];
  const written = new Date(1000 * writtenAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const title = isComparison ? `${runs.length} runs compared` : run.name;
  document.title = `${title} · covey`;
  return el(
    "header",
    el(
      "div",
      el("h1", title, status && el(`span.status.${status}`, status)),
      el("p.faint", [...facts, `as of ${written}`].filter(Boolean).join(" · ")),
    ),
    el(".controls", status === "running" && reloadControl(), smoothingControl(), themeControl()),
  );
}

function reloadControl() {
  const box = Object.assign(el("input"), { type: "checkbox", checked: choices.get("reload") === "true" });
  box.onchange = () => choices.set("reload", box.checked);
  setInterval(() => box.checked && location.reload(), 1000 * RELOAD_SECONDS);
  return el("label", box, `reload every ${RELOAD_SECONDS} s`);
}

function smoothingControl() {
  const slider = Object.assign(el("input"), { type: "range", min: 0, max: 0.95, step: 0.05 });
  slider.value = choices.get("smoothing") ?? 0;
  slider.onchange = () => {
    choices.set("smoothing", slider.value);
    redrawCharts();
  };
  return el("label", "smoothing", slider);
}

function themeControl() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const button = el("button");
  const apply = () => {
    const isDark = choices.get("theme") ? choices.get("theme") === "dark" : system.matches;
    document.documentElement.classList.toggle("dark", isDark);
    button.textContent = isDark ? "light" : "dark";
    redrawCharts();
  };
  button.onclick = () => {
    choices.set("theme", button.textContent);
    apply();
  };
  system.onchange = apply;
  apply();
  return button;
}

function diagnosisCard(run, { title, evidence, advice, example, firstStep, lastStep }) {
  const when = firstStep === lastStep ? `at step ${firstStep}` : `first at step ${firstStep}, last at step ${lastStep}`;
  return el(
    ".diagnosis",
    el("h3", title, isComparison && runLabel(run), el("small", when)),
    el("p", evidence),
    el("p.advice", advice.split(/\b([a-z_]+\.[a-z][a-z0-9_]*(?:=[\w-]+)?)/).map((part, index) => (index % 2 ? el("code", part) : part))),
    example && el("details", el("summary", "An example"), groupCard(example)),
  );
}

function diagnoses() {
  const cards = runs.flatMap((run) => run.diagnoses.map((diagnosis) => diagnosisCard(run, diagnosis)));
  const healthy = runs.some((run) => run.step < patience)
    ? el("p.card", el("b", "Too early to tell. "), `Most signs of a wasted run take ${patience} steps to show.`)
    : el("p.healthy", el("b", "No diagnoses. "), "None of the signs of a wasted run has shown.");
  return Object.assign(el("section.stack", cards.length ? cards : healthy), { id: "diagnoses" });
}

/** The figures to see first: each with its title, and a way to get its value and a remark from a run. */
function headlines() {
  const trend = (name) => (run) => {
    const curve = curveOf(run, name);
    return [number(curve?.last), curve?.steps.length > 1 && `from ${number(curve.first)}`];
  };
  const latest = (name, format) => (run) => format(curveOf(run, name)?.last);
  const peak = (run) => curveOf(run, "perf/max_memory_allocated_gb")?.last;
  const trends = [
    ...mainResults.slice(0, 3).map((name) => [mainResults.length > 1 ? resultLabel(name) : "Validation", name]),
    ["Training reward", "critic/score/mean"],
    ["Training loss", "train/loss"],
    ["Response length", "response_length/mean"],
  ];
  return [
    ...trends.filter(([, name]) => metricNames.includes(name)).map(([title, name]) => [title, trend(name)]),
    ["Time", (run) => [duration(totalSeconds(run)), `last step ${latest("timing_s/step", duration)(run)}`]],
    ["Device memory", (run) => [peak(run) == null ? "–" : `${number(peak(run))} GiB`]],
  ];
}

function summary() {
  const figures = headlines();
  const figure = ([value, remark]) => el("span.figure", el("b", value), el("small", remark));
  if (!isComparison) {
    return el("section.tiles", figures.map(([title, of]) => el(".card", el("span.label", title), figure(of(runs[0])))));
  }
  const rows = runs.map((run) => [runLabel(run), number(run.step), ...figures.map(([, of]) => figure(of(run)))]);
  const differing = settingNames().filter((name) => differs(name) && !["run.dir", "run.name"].includes(name));
  return el(
    "section.stack",
    el(".card", table("summary", ["Run", "Steps", ...figures.map(([title]) => title)], rows)),
    differing.length > 0 && el(".card", settingsTable("Settings that differ", differing)),
  );
}

const settingNames = () => [...new Set(runs.flatMap(({ settings }) => Object.keys(settings)))];

/** A setting that is newer than a run is no difference. */
const differs = (name) => new Set(runs.map(({ settings }) => settings[name]).filter((value) => value != null)).size > 1;

function settingsTable(title, names) {
  const rows = names.map((name) => [name, ...runs.map(({ settings }) => settings[name] ?? "–")]);
  return table("settings", [title, ...runs.map(runLabel)], rows);
}

function timeCard(run) {
  const total = totalSeconds(run);
  const phases = PHASES.map(([label, names]) => [label, names.reduce((sum, name) => sum + seconds(run, name), 0)]);
  phases.push(["the rest", total - phases.reduce((sum, [, spent]) => sum + spent, 0)]);
  const parts = phases.map(([label, spent], index) => ({ label, spent, index })).filter(({ spent }) => spent > total / 1000);
  const segments = parts.map(({ label, spent, index }) => {
    const segment = Object.assign(el("span"), { title: label });
    Object.assign(segment.style, { flexGrow: spent / total, background: color(index) });
    return segment;
  });
  const keys = parts.map(({ label, spent, index }) =>
    el("span", swatch(index), `${label} `, el("b", `${number((100 * spent) / total, 2)}%`), el("small", ` ${duration(spent)}`)),
  );
  return el(".card.time", el("b", isComparison ? runLabel(run) : "Where the time went"), el(".bar", segments), el(".keys", keys));
}

function responses(id, title, draw) {
  const shown = runs.filter(({ hasResponses }) => hasResponses);
  return shown.length > 0 && section(id, title, tabs(shown, runLabel, draw));
}

function allMetrics() {
  const MAX_CHARTS = 48;
  const search = Object.assign(el("input"), { type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name" });
  const [grid, count] = [el(".charts"), el("small")];
  search.oninput = () => {
    const names = metricNames.filter((name) => name.toLowerCase().includes(search.value.toLowerCase()));
    const cards = names.slice(0, MAX_CHARTS).flatMap((name) => chartCards({ title: name, metrics: { [name]: "value" } }));
    const more = runs.some(({ hasMoreMetrics }) => hasMoreMetrics) ? " There are more in metrics.jsonl." : "";
    count.textContent = `Showing ${cards.length} of ${names.length}.${more}`;
    grid.replaceChildren(...cards);
  };
  search.oninput();
  return el(".stack", el(".controls", search, count), grid);
}

document.body.append(
  el(
    "main",
    header(),
    diagnoses(),
    summary(),
    section("curves", ["Curves", el("small", "Drag to zoom, and double-click to go back.")], el(".charts", CHARTS.flatMap(chartCards))),
    section("costs", "Time and memory", el(".stack", runs.map(timeCard), el(".charts", COST_CHARTS.flatMap(chartCards)))),
    responses("groups", "Groups of responses", groupsOf),
    responses("validation", "Validation across steps", validationOf),
    folded("metrics", "All metrics", allMetrics),
    folded("settings", "All settings", () => el(".card", settingsTable("Setting", settingNames()))),
    el("footer.faint", `covey ${version}. Charts by uPlot, © Leon Sorokin, under the MIT licence.`),
  ),
);
