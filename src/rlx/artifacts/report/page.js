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
const PHASE_COLOURS = ["#93c5fd", "#1e40af", "#f59e0b", "#cbd5e1"];
const MOST_SHOWN = 500;

const $ = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const number = (value) => String(Number(value.toPrecision(3)));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function swatched(fill, text) {
  const swatch = element("span", "swatch");
  swatch.style.background = fill;
  return element("span", "", swatch, text);
}

function showRuns() {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const columns = keys.length ? keys : ["model"];
  $("runs").append(row("th", ["run", ...columns, "state", "result"]));
  runs.forEach((run, index) => {
    const result = run.ends.length ? `${run.primary_metric} ${run.ends.map(number).join(" \u2192 ")}` : "";
    const settings = keys.length ? run.settings : [run.model];
    $("runs").append(row("td", [swatched(colour(index), run.name), ...settings, run.progress, result]));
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

// `paint` adds the marks, and returns their tooltips. Dragging zooms, and a double click undoes it.
function chart(node, options, paint) {
  drawers.set(node, async () => {
    const shared = { sizing_mode: "stretch_both", tools: "box_zoom", toolbar_location: null, outline_line_color: null };
    const plot = Bokeh.Plotting.figure({ ...shared, ...options });
    plot.add_tools(new Bokeh.HoverTool({ tooltips: paint(plot) }));
    for (const axis of [...plot.xaxes, ...plot.yaxes]) {
      axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null });
    }
    const view = await Bokeh.Plotting.show(plot, node);
    node.addEventListener("dblclick", () => view.reset());
    node.plot = plot;
  });
  observer.observe(node);
  return node;
}

function curve(metric) {
  const paint = (plot) => {
    runs.forEach(({ curves, name }, index) => {
      if (!(metric in curves)) return;
      const marks = { source: new Bokeh.ColumnDataSource({ data: curves[metric] }), color: colour(index) };
      plot.line({ field: "x" }, { field: "y" }, { ...marks, line_width: 1.5 }).name = name;
      if (curves[metric].x.length > 30) return;
      plot.scatter({ field: "x" }, { field: "y" }, { ...marks, size: 3 }).name = name;
    });
    plot.xaxes[0].ticker.setv({ min_interval: 1, desired_num_ticks: 4 });
    plot.yaxes[0].ticker.desired_num_ticks = 4;
    return [["run", "$name"], ["step", "@x"], ["value", "@y"]];
  };
  const caption = element("figcaption", "", MAIN[metric] ?? "", element("span", "quiet", metric));
  return element("figure", "", caption, chart(element("div", "plot"), {}, paint));
}

function showCurves() {
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  $("curves").append(...Object.keys(MAIN).filter((metric) => metrics.includes(metric)).map(curve));
  $("others").append(...metrics.filter((metric) => !(metric in MAIN)).map(curve));
}

function showTime() {
  const phases = Object.keys(PHASES).filter((phase) => runs.some((run) => run.seconds[`time/${phase}`]));
  const fill = (phase) => PHASE_COLOURS[Object.keys(PHASES).indexOf(phase)];
  const y = runs.map((run) => run.name);
  $("phases").append(...phases.map((phase) => swatched(fill(phase), PHASES[phase])));
  $("time").style.height = `${40 + 26 * runs.length}px`;
  chart($("time"), { y_range: new Bokeh.FactorRange({ factors: [...y].reverse() }) }, (plot) => {
    let left = y.map(() => 0);
    for (const phase of phases) {
      const seconds = runs.map((run) => run.seconds[`time/${phase}`] ?? 0);
      const right = left.map((start, index) => start + seconds[index]);
      const source = new Bokeh.ColumnDataSource({ data: { y, left, right, seconds } });
      const bars = { y: { field: "y" }, left: { field: "left" }, right: { field: "right" }, height: 0.8 };
      plot.hbar({ ...bars, source, color: fill(phase) }).name = PHASES[phase];
      left = right;
    }
    plot.x_range.range_padding = 0;
    plot.ygrid.visible = false;
    plot.xaxis.formatter = new Bokeh.PrintfTickFormatter({ format: "%f s" });
    return [["phase", "$name"], ["seconds", "@seconds{0.0}"]];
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
  const step = steps.find((candidate) => candidate.title === title);
  let lines = step.lines;
  for (const field of ["env", "group"]) {
    const choice = offer(field, ["(all)", ...lines.map((line) => line[field])]);
    lines = lines.filter((line) => choice === "(all)" || line[field] === choice);
  }
  lines = lines.filter((line) => !(line.reward < $("low").valueAsNumber || line.reward > $("high").valueAsNumber));
  lines.sort((a, b) => [0, -1, 1][$("order").selectedIndex] * (a.reward - b.reward));
  const held = step.has_all ? "this step's" : "the step's first";
  const rest = step.has_all ? "" : " The others are in rollouts/, in the run's folder.";
  $("count").textContent = `${Math.min(lines.length, MOST_SHOWN)} of ${held} ${step.lines.length} rollouts.${rest}`;
  $("rollouts").replaceChildren(...lines.slice(0, MOST_SHOWN).map(rollout));
  $("rollouts").firstChild?.setAttribute("open", "");
}

showRuns();
showCurves();
showTime();
showRollouts();
document.querySelector(".filters").addEventListener("input", showRollouts);
