// All text enters the page through textContent, so what a model wrote stays text.
const { keys, runs } = JSON.parse(document.getElementById("data").textContent);

const MAIN = {
  "train/reward": "Reward", "val/reward": "Held-out reward", "val/loss": "Held-out loss",
  "val/accuracy": "Held-out accuracy", "val/teacher_kl": "Held-out KL to the teacher", "train/length": "Length",
  "train/truncated": "Truncated", "train/entropy": "Entropy", "train/kl": "KL to the start",
  "train/logprob_error": "Sampler gap", "train/groups_uniform": "Equal rewards", "train/loss": "Loss",
  "train/value_loss": "Value loss", "train/grad_norm": "Gradient norm", "time/step": "Seconds a step",
};
const PHASES = { rollout: "waiting for rollouts", train: "training", sync: "weight sync", validation: "validation" };
const COLOURS = ["#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#65a30d", "#dc2626", "#475569"];
const OPTIONS = { displayModeBar: false, responsive: true };
const MOST_SHOWN = 500;

const $ = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const number = (value) => String(Number(value.toPrecision(3)));
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // Plotly reads some HTML

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function showRuns() {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const columns = keys.length ? keys : ["model"];
  $("runs").append(row("th", ["run", ...columns, "state", "result"]));
  runs.forEach((run, index) => {
    const swatch = element("span", "swatch");
    swatch.style.background = colour(index);
    const result = run.ends.length ? `${run.headline} ${run.ends.map(number).join(" \u2192 ")}` : "";
    const settings = keys.length ? run.settings : [run.model];
    $("runs").append(row("td", [element("span", "", swatch, run.name), ...settings, run.progress, result]));
    const who = runs.length > 1 ? `${run.name}: ` : "";
    $("warnings").append(...run.warnings.map((text) => element("p", "warning", who + text)));
  });
  if (!$("warnings").children.length && runs.every((run) => "time/train" in run.curves)) {
    $("warnings").append(element("p", "healthy", "The latest steps show none of the usual failures."));
  }
}

// A chart is drawn when it comes into view, which keeps the page quick to open.
const drawers = new Map();
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    drawers.get(target)();
  }
}, { rootMargin: "200px" });

function chart(node, traces, layout) {
  const shared = { margin: { l: 45, r: 10, t: 8, b: 22 }, showlegend: false, font: { size: 11 } };
  drawers.set(node, () => Plotly.newPlot(node, traces, { ...shared, ...layout }, OPTIONS));
  observer.observe(node);
  return node;
}

function curve(metric) {
  const traces = runs.flatMap(({ curves, name }, index) => metric in curves ? [{
    ...curves[metric], name: escaped(name), mode: curves[metric].x.length > 30 ? "lines" : "lines+markers",
    line: { color: colour(index), width: 1.5 }, marker: { size: 4 },
  }] : []);
  const caption = element("figcaption", "", MAIN[metric] ?? "", element("span", "quiet", metric));
  const layout = { yaxis: { exponentformat: "e", zeroline: false }, xaxis: { zeroline: false } };
  return element("figure", "", caption, chart(element("div", "plot"), traces, layout));
}

function showCurves() {
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  $("curves").append(...Object.keys(MAIN).filter((metric) => metrics.includes(metric)).map(curve));
  $("others").append(...metrics.filter((metric) => !(metric in MAIN)).map(curve));
}

function showTime() {
  const traces = Object.entries(PHASES).map(([phase, name], index) => ({
    type: "bar", orientation: "h", name, marker: { color: ["#93c5fd", "#1e40af", "#f59e0b", "#cbd5e1"][index] },
    y: runs.map((run) => escaped(run.name)), x: runs.map((run) => run.seconds[`time/${phase}`] ?? 0),
  })).filter((trace) => trace.x.some(Boolean));
  $("time").style.height = `${80 + 26 * runs.length}px`;
  chart($("time"), traces, {
    barmode: "stack", showlegend: true, legend: { orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom" },
    xaxis: { ticksuffix: " s" }, yaxis: { type: "category", automargin: true, autorange: "reversed" },
  });
}

function rollout(line) {
  const facts = [line.group, line.env, `${line.tokens} tokens`];
  if (line.turns > 1) facts.push(`${line.turns} turns`);
  if (line.finish_reason === "length") facts.push("cut off");
  if (line.advantage !== null) facts.push(`advantage ${number(line.advantage)}`);
  const last = line.messages.at(-1);
  const summary = element("summary", "", element("b", "", `reward ${number(line.reward)}`),
    element("span", "quiet", facts.join(", ")), (last.text || last.calls.join(" ")).slice(0, 200));
  const message = ({ role, text, calls }) => element("div", `message ${/^(assistant|tool)$/.test(role) ? role : ""}`,
    element("span", "role", role),
    element("div", "", ...(text || !calls.length ? [element("pre", "", text)] : []),
      ...calls.map((call) => element("pre", "call", call))));
  const node = element("details", "rollout", summary);
  const grader = line.facts ? [{ role: "grader", text: line.facts, calls: [] }] : [];
  node.addEventListener("toggle", () => node.append(...[...line.messages, ...grader].map(message)), { once: true });
  return node;
}

// Keeps the choice if it is still among the options.
function offer(id, options) {
  const before = $(id).value;
  $(id).replaceChildren(...[...new Set(options)].map((option) => new Option(option, option)));
  if (options.includes(before)) $(id).value = before;
  return $(id).value;
}

function showRollouts() {
  const browsable = runs.filter((run) => run.rollouts.length);
  $("browser").hidden = !browsable.length;
  if (!browsable.length) return;
  const name = offer("run", browsable.map((run) => run.name));
  const steps = browsable.find((run) => run.name === name).rollouts;
  const title = offer("step", steps.map((step) => step.title));
  const step = steps.find((own) => own.title === title);
  let lines = step.lines;
  for (const field of ["env", "group"]) {
    const choice = offer(field, ["(all)", ...lines.map((line) => line[field])]);
    lines = lines.filter((line) => choice === "(all)" || line[field] === choice);
  }
  lines = lines.filter((line) => !(line.reward < $("low").valueAsNumber || line.reward > $("high").valueAsNumber));
  lines.sort((a, b) => [0, -1, 1][$("order").selectedIndex] * (a.reward - b.reward));
  const held = step.whole ? "this step's" : "the step's first";
  const rest = step.whole ? "" : " The others are in rollouts/, in the run's folder.";
  $("count").textContent = `${Math.min(lines.length, MOST_SHOWN)} of ${held} ${step.lines.length} rollouts.${rest}`;
  $("rollouts").replaceChildren(...lines.slice(0, MOST_SHOWN).map(rollout));
  $("rollouts").firstChild?.setAttribute("open", "");
}

showRuns();
showCurves();
showTime();
showRollouts();
document.querySelector(".filters").addEventListener("input", showRollouts);
