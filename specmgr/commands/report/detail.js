// The panel that shows one dispatch.

const MOST_WEIGHTS = 6;

function weightList(weights) {
  if (weights.length <= MOST_WEIGHTS) return weights.join("\n");
  const more = element("summary", "", `${count(weights.length - MOST_WEIGHTS)} more`);
  const rest = element("details", "", more, weights.slice(MOST_WEIGHTS).join("\n"));
  return element("div", "", weights.slice(0, MOST_WEIGHTS).join("\n"), rest);
}

function showFacts(d) {
  const statuses = Object.entries(d.statuses).map(([status, number]) => `${count(number)} ${words(status)}`);
  const tuned = gain(d) && `tuned ${duration(d.after_us)}`;
  byId("name").replaceChildren(breakable(d.name));
  byId("outcome").replaceChildren(element("b", tone(d), outcomeWords(d)), d.reason ? `: ${d.reason}` : "");
  fillFacts("facts", {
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

function showCharts(d, choose) {
  const charts = {
    progress: progressChart(d),
    resources: resourceChart(d),
    spread: spreadChart(d),
    knobs: knobChart(d),
  };
  // Each chart's width depends on how many there are, so all are shown or hidden before any is drawn.
  for (const [id, chart] of Object.entries(charts)) byId(id).hidden = !chart;
  const onClick = (indices) => choose(indices.map((index) => d.dots[index].config));
  for (const [id, chart] of Object.entries(charts)) draw(byId(id), chart, onClick);
  const notes = [
    (charts.progress || charts.resources) && "Click a dot to see its config.",
    d.sampled && "The dots are the fastest trials, the extremes, and an even sample of the others.",
    charts.progress && run.result && "The charts show the search's quick timings, which can differ from the final race's.",
    charts.knobs && "Knobs change together, so their shares overlap.",
    charts.spread && !charts.knobs && `Knobs are ranked once ${run.fewest_for_knobs} candidates have been timed, and differ.`,
  ];
  byId("omitted").replaceChildren(notes.filter(Boolean).join(" "));
}

function showDispatch(d) {
  const choose = offerConfigs(d);
  showFacts(d);
  showFailures(d.failures, choose);
  showCharts(d, choose);
}
