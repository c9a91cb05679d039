// The panel that shows one dispatch.

const MOST_WEIGHTS = 6;
const LEAST_TELLING_SHARE = 0.05;

function weightList(weights) {
  if (weights.length <= MOST_WEIGHTS) return weights.join("\n");
  const rest = fold(`${count(weights.length - MOST_WEIGHTS)} more`, weights.slice(MOST_WEIGHTS).join("\n"));
  return element("div", "", weights.slice(0, MOST_WEIGHTS).join("\n"), rest);
}

function showFacts(d) {
  const statuses = Object.entries(d.statuses).map(([status, number]) => `${count(number)} ${words(status)}`);
  const tuned = gain(d) && `${TUNED} ${duration(d.after_us)}`;
  byId("name").replaceChildren(breakable(d.name));
  // Beside a new winner, the reason tells of the other candidates or of the default.
  const isAside = d.outcome === "improved" && !d.kept_from;
  byId("outcome").replaceChildren(element("b", tone(d), outcomeWords(d)), d.reason && !isAside ? `: ${d.reason}` : "");
  fillFacts("facts", {
    Winner: generatorWords(d.generator),
    "One call": d.before_us && joined(`default ${duration(d.before_us)}`, tuned, gain(d), intervalWords(d.interval)),
    Floor: floorWords(d) && `${duration(d.floor_us)} a call. It takes ${floorWords(d)}.`,
    Op: joined(d.kind, counted(d.calls, "call"), d.node),
    Source: d.source,
    Weights: weightList(d.weights),
    Sizes: d.at.join("\n"),
    Trials: joined(
      statuses.join(", "),
      d.reused && `${count(d.reused)} reused`,
      d.space_size && `${count(d.space_size)} configs in its space`,
    ),
    Also: isAside && d.reason,
    "No Triton kernel": d.no_kernel,
  });
}

function showFailures(failures, choose) {
  const rows = failures.map(({ status, count: number, message, config }) => {
    const example = message || (status === "spills" ? "It spilled more than --max-spill allows, so it was not run." : "");
    const button = config && element("button", "", "Show config");
    if (button) button.addEventListener("click", () => choose([config]));
    return row([count(number), words(status), element("span", "message", example), button]);
  });
  fill("failures", rows.length && table(["trials", "status", "example", ""], rows));
}

function showKnobs(d) {
  const rows = d.knobs.map(({ knob, share, best_value: best }) =>
    row([breakable(knob), bar("tuned", share, percent(share)), share >= LEAST_TELLING_SHARE && breakable(best)]),
  );
  const note = `These are the knobs of ${generatorWords(d.knobs_of)}s. They change together, so their shares overlap.`;
  fill(
    "knobs",
    rows.length && table(["knob", "share of variance", "best on average"], rows),
    rows.length && element("p", "quiet small", note),
  );
}

function showKernel({ generator, kernel }) {
  const elsewhere = "The store does not have it. It stands in the spec, in the comment above the kernel.";
  fill("kernel", generator === "triton" && (kernel ? copyable(kernel) : element("p", "quiet", elsewhere)));
}

function showCharts(d, choose) {
  const charts = { progress: progressChart(d), resources: resourceChart(d), spread: spreadChart(d) };
  // Each chart's width depends on how many there are, so all are shown or hidden before any is drawn.
  for (const [id, chart] of Object.entries(charts)) byId(id).hidden = !chart;
  const onClick = (indices) => choose(indices.map((index) => d.dots[index].config));
  for (const [id, chart] of Object.entries(charts)) draw(byId(id), chart, onClick);
  const notes = [
    (charts.progress || charts.resources) && "Click a dot for its config. Drag to zoom in; double-click to zoom out.",
    d.sampled && "The dots are the fastest trials, the extremes, and an even sample of the others.",
    charts.progress && run.result && "The charts show the search's quick timings, which can differ from the final race's.",
    charts.spread && !d.knobs.length && `Knobs are ranked once ${run.fewest_for_knobs} candidates have been timed, and differ.`,
  ];
  byId("omitted").replaceChildren(notes.filter(Boolean).join(" "));
}

function showDispatch(d) {
  const choose = offerConfigs(d);
  showFacts(d);
  showFailures(d.failures, choose);
  showCharts(d, choose);
  showKnobs(d);
  showKernel(d);
}
