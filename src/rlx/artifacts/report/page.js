// All text enters the page through textContent, so what a model wrote stays text.
const data = JSON.parse(document.getElementById("data").textContent);
const { keys, runs, groups, comparisons } = data;
const trained = runs.filter((run) => !run.is_evaluation);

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
const MOST_SHOWN = 500, MOST_WARNINGS = 3;

const $ = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
// The seeds of one setting share a colour.
const runColour = (index) => colour(groups.length ? groups.findIndex((group) => group.runs.includes(index)) : index);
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

const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));

function table({ title, headers, rows, notes }) {
  const body = rows.length ? [row("th", headers), ...rows.map((cells) => row("td", cells))] : [];
  return element("div", "", element("h2", "", title), element("div", "scroll", element("table", "", ...body)),
    ...notes.map((note) => element("p", "note", note)));
}

function showRuns() {
  const columns = keys.length ? keys : ["model"];
  $("runs").append(row("th", ["run", ...columns, "state", "result"]));
  runs.forEach((run, index) => {
    const result = run.ends.length ? `${run.primary_metric} ${run.ends.map(number).join(" \u2192 ")}` : "";
    const settings = keys.length ? run.settings : [run.model];
    const isDrawn = !run.is_evaluation || data.by_benchmark.some(({ marks }) => marks.some((mark) => mark.run === index));
    const name = isDrawn ? swatched(runColour(index), run.name) : run.name;
    $("runs").append(row("td", [name, ...settings, run.progress, result]));
    const who = runs.length > 1 ? `${run.name}: ` : "";
    if (run.collapse) {
      const end = run.collapse.text.indexOf(":") + 1;
      const [headline, rest] = [run.collapse.text.slice(0, end), run.collapse.text.slice(end)];
      $("collapses").append(element("div", "collapse", element("b", "", who + headline), rest));
    }
    $("warnings").append(...run.warnings.map((text) => element("p", "warning", who + text)));
  });
  const further = runs.length > 1 ? [...$("warnings").children].slice(MOST_WARNINGS) : [];
  if (further.length > 1) {
    $("warnings").append(element("details", "", element("summary", "", `${further.length} more warnings`), ...further));
  }
  if (!$("warnings").children.length && runs.every((run) => "time/train" in run.curves && !run.collapse)) {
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

// Draws a line, and a band around it where the columns have an interval.
function drawLine(plot, columns, name, color, style = {}) {
  const source = new Bokeh.ColumnDataSource({ data: columns });
  const [x, y] = [{ field: "x" }, { field: "y" }];
  if (columns.low) {
    plot.varea({ x, y1: { field: "low" }, y2: { field: "high" }, source, fill_color: color, fill_alpha: 0.15 }).name = name;
  }
  plot.line(x, y, { source, color, line_width: 1.5, ...style }).name = name;
  if (columns.x.length <= 30 && !style.line_dash) plot.scatter(x, y, { source, color, size: 3 }).name = name;
}

function stepChart(title, subtitle, paint) {
  const node = chart(element("div", "plot"), {}, (plot) => {
    paint(plot);
    plot.xaxes[0].ticker.setv({ min_interval: 1, desired_num_ticks: 4 });
    plot.yaxes[0].ticker.desired_num_ticks = 4;
    return [["run", "$name"], ["step", "@x"], ["value", "@y"]];
  });
  return element("figure", "", element("figcaption", "", title, element("span", "quiet", subtitle)), node);
}

function curve(metric) {
  return stepChart(MAIN[metric] ?? "", metric, (plot) => {
    groups.forEach(({ curves, name, drawn }, index) => {
      if (metric in curves) drawLine(plot, curves[metric], `${name} (n = ${drawn.length})`, colour(index));
    });
    runs.forEach(({ curves, name, collapse }, index) => {
      if (!(metric in curves) || groups.some(({ drawn }) => drawn.includes(index))) return;
      const color = runColour(index);
      drawLine(plot, curves[metric], name, color, groups.length ? { line_dash: "dashed", line_width: 1 } : {});
      if (!collapse) return;
      const marker = { location: collapse.step, dimension: "height", line_dash: "dotted" };
      plot.add_layout(new Bokeh.Span({ ...marker, line_color: runs.length > 1 ? color : "#dc2626" }));
    });
  });
}

function showSeeds() {
  if (!groups.length) return;
  $("seeds").append(table(data.seed_table));
  const drawn = groups.map((group, index) => swatched(colour(index), `${group.name} (n = ${group.drawn.length})`));
  $("legend").append(...drawn.filter((_, index) => groups[index].drawn.length),
    "Means over seeds, with 95% intervals, at the steps that all n have. A dashed run is in no mean.");
}

function intervalChart({ figure, marks }) {
  const benchmarks = [...new Set(marks.map((mark) => mark.benchmark))];
  const shown = [...new Set(marks.map((mark) => mark.run))];
  const node = element("div", "plot");
  node.style.height = `${45 + benchmarks.length * (14 + 10 * shown.length)}px`;
  chart(node, { y_range: new Bokeh.FactorRange({ factors: [...benchmarks].reverse() }) }, (plot) => {
    shown.forEach((run, place) => {
      const column = (name) => marks.filter((mark) => mark.run === run).map((mark) => mark[name]);
      const offset = 0.7 * (0.5 - (place + 0.5) / shown.length);
      const y = column("benchmark").map((benchmark) => [benchmark, offset]);
      const source = new Bokeh.ColumnDataSource({ data: { y, mean: column("mean"), low: column("low"), high: column("high") } });
      const style = { source, color: runColour(run) };
      const ends = { x0: { field: "low" }, x1: { field: "high" }, y0: { field: "y" }, y1: { field: "y" } };
      plot.segment({ ...ends, ...style, line_width: 2 }).name = runs[run].name;
      plot.scatter({ field: "mean" }, { field: "y" }, { ...style, size: 7 }).name = runs[run].name;
    });
    plot.xaxes[0].ticker.desired_num_ticks = 4;
    plot.ygrid.visible = false;
    return [["run", "$name"], ["value", "@mean (@low to @high)"]];
  });
  return element("figure", "", element("figcaption", "", figure), node);
}

function showResults() {
  const byStep = data.by_step.map(({ figure, benchmark, lines }) => stepChart(figure, `${benchmark}, by step`, (plot) => {
    for (const each of lines) drawLine(plot, each.data, each.name, colour(each.colour));
  }));
  const names = new Map(data.by_step.flatMap(({ lines }) => lines.map((each) => [each.colour, each.name])));
  const legend = names.size > 1 ? [...names].map(([index, name]) => swatched(colour(index), name)) : [];
  $("results").append(...data.results.map(table), element("div", "legend quiet", ...legend),
    element("div", "grid", ...byStep, ...data.by_benchmark.map(intervalChart)));
  $("differences").append(...comparisons.map((comparison) => table(comparison.table)));
}

function showCurves() {
  $("training").hidden = !trained.length;
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  $("curves").append(...Object.keys(MAIN).filter((metric) => metrics.includes(metric)).map(curve));
  $("others").append(...metrics.filter((metric) => !(metric in MAIN)).map(curve));
}

function showTime() {
  const phases = Object.keys(PHASES).filter((phase) => trained.some((run) => run.seconds[`time/${phase}`]));
  const fill = (phase) => PHASE_COLOURS[Object.keys(PHASES).indexOf(phase)];
  const y = trained.map((run) => run.name);
  $("phases").append(...phases.map((phase) => swatched(fill(phase), PHASES[phase])));
  $("time").style.height = `${40 + 26 * trained.length}px`;
  chart($("time"), { y_range: new Bokeh.FactorRange({ factors: [...y].reverse() }) }, (plot) => {
    let left = y.map(() => 0);
    for (const phase of phases) {
      const seconds = trained.map((run) => run.seconds[`time/${phase}`] ?? 0);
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

function message({ role, text, calls }) {
  return element("div", `message ${/^(assistant|tool)$/.test(role) ? role : ""}`, element("span", "role", role),
    element("div", "", ...(text || !calls.length ? [element("pre", "", text)] : []),
      ...calls.map((call) => element("pre", "call", call))));
}

function transcript({ messages, facts }) {
  return [...messages, ...(facts ? [{ role: "grader", text: facts, calls: [] }] : [])].map(message);
}

function rollout(line) {
  const facts = [line.group, line.env, `${line.tokens} tokens`];
  if (line.turns > 1) facts.push(`${line.turns} turns`);
  if (line.finish_reason === "length") facts.push("cut off");
  if (line.advantage !== null) facts.push(`advantage ${number(line.advantage)}`);
  const last = line.messages.at(-1);
  const summary = element("summary", "", element("b", "", `reward ${number(line.reward)}`),
    element("span", "quiet", facts.join(", ")), (last.text || last.calls.join(" ")).slice(0, 200));
  const node = element("details", "rollout", summary);
  node.addEventListener("toggle", () => node.append(...transcript(line)), { once: true });
  return node;
}

function change({ label, benchmark, difference, prompt, sides }, names) {
  const [before, after] = sides.map((side) => number(side.mean));
  const summary = element("summary", "", element("b", difference > 0 ? "better" : "worse", `${before} \u2192 ${after}`),
    element("span", "quiet", benchmark), label);
  const answer = (side, index) => {
    const which = side.answers > 1 ? `one of ${side.answers} answers, with ` : "";
    const facts = element("span", "quiet", ` ${which}reward ${number(side.reward)}`);
    return element("div", "", element("p", "", element("b", "", names[index]), facts), ...transcript(side));
  };
  const node = element("details", "change", summary);
  const fill = () => node.append(...prompt.map(message), element("div", "sides", ...sides.map(answer)));
  node.addEventListener("toggle", fill, { once: true });
  return node;
}

function showChanges() {
  $("paired").hidden = !comparisons.length;
  if (!comparisons.length) return;
  offer("comparison", comparisons.map(({ names }) => `${names[1]} against ${names[0]}`));
  const { names, changed, prompts } = comparisons[$("comparison").selectedIndex];
  const benchmark = offer("benchmark", ["(all)", ...prompts.map((prompt) => prompt.benchmark)]);
  const sign = [0, 1, -1][$("direction").selectedIndex];
  const shown = prompts.filter((prompt) => ["(all)", prompt.benchmark].includes(benchmark) && sign * prompt.difference >= 0);
  const held = prompts.length < changed ? ` The page holds the ${prompts.length} largest changes.` : "";
  $("changed").textContent = `${shown.length} of the ${changed} prompts that changed.${held}`;
  $("changes").replaceChildren(...shown.map((prompt) => change(prompt, names)));
  $("changes").firstChild?.setAttribute("open", "");
}

// Keeps the choice if it is still among the options.
function offer(id, options) {
  const before = $(id).value;
  $(id).replaceChildren(...[...new Set(options)].map((option) => new Option(option, option)));
  if (options.includes(before)) $(id).value = before;
  return $(id).value;
}

function showRollouts() {
  $("thinning").textContent = runs.map((run) => run.thinning).filter(Boolean).join(" ");
  const browsable = runs.filter((run) => run.rollouts.length);
  $("browser").hidden = !browsable.length;
  if (!browsable.length) return;
  const name = offer("run", browsable.map((run) => run.name));
  const { rollouts: steps, is_evaluation } = browsable.find((run) => run.name === name);
  const part = is_evaluation ? "benchmark" : "step";
  $("step-label").textContent = is_evaluation ? "Benchmark" : "Step";
  const title = offer("step", steps.map((step) => step.title));
  const step = steps.find((candidate) => candidate.title === title);
  let lines = step.lines;
  for (const field of ["env", "group"]) {
    const choice = offer(field, ["(all)", ...lines.map((line) => line[field])]);
    lines = lines.filter((line) => choice === "(all)" || line[field] === choice);
  }
  lines = lines.filter((line) => !(line.reward < $("low").valueAsNumber || line.reward > $("high").valueAsNumber));
  lines.sort((a, b) => [0, -1, 1][$("order").selectedIndex] * (a.reward - b.reward));
  const whole = step.sampled_from ? "sample" : part;
  const held = step.has_all ? `this ${whole}'s` : `the ${whole}'s first`;
  let rest = step.has_all ? "" : " The others are in rollouts/, in the run's folder.";
  if (step.sampled_from) rest += ` The run saved a random sample of the step's ${step.sampled_from} groups.`;
  $("count").textContent = `${Math.min(lines.length, MOST_SHOWN)} of ${held} ${step.lines.length} rollouts.${rest}`;
  $("rollouts").replaceChildren(...lines.slice(0, MOST_SHOWN).map(rollout));
  $("rollouts").firstChild?.setAttribute("open", "");
}

showRuns();
showSeeds();
showResults();
showChanges();
showCurves();
showTime();
showRollouts();
$("change-filters").addEventListener("input", showChanges);
$("rollout-filters").addEventListener("input", showRollouts);
