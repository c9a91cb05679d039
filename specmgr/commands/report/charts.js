// The charts of one dispatch. Each function gives Plotly's traces and layout, or null if there is nothing to draw.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
// Plotly reads tags and entities in any text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

// Dots this close can hide each other from the mouse, so they count as one spot.
const SPOT_PIXELS = 7;

// A trace's `customdata` has a number for each dot. A click calls `onClick` with those of all the dots at that spot.
// The first is that of the dot whose tooltip is shown.
function draw(section, chart, onClick) {
  const element = section.querySelector(".chart");
  section.hidden = !chart;
  if (!chart) return Plotly.purge(element);
  const axis = ({ title, ...own }) => ({
    title: { text: title, standoff: 6 },
    gridcolor: colour("line"),
    zeroline: false,
    automargin: true,
    ...own,
  });
  const layout = {
    height: 260,
    margin: { l: 8, r: 12, t: 24, b: 8 },
    font: { family: "system-ui, sans-serif", size: 12, color: colour("quiet") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemwidth: 30 },
    ...chart.layout,
    xaxis: axis(chart.layout.xaxis),
    yaxis: axis(chart.layout.yaxis),
  };
  element.style.height = `${layout.height}px`;
  const settings = { displayModeBar: false, responsive: true, doubleClickDelay: 0 };
  Plotly.newPlot(element, chart.traces, structuredClone(layout), settings);
  // Plotly's own double-click is off, since it would swallow the second of two quick clicks on a spot.
  let isZoomed = false;
  element.on("plotly_relayout", () => (isZoomed = true));
  element.onclick = ({ detail: clicks }) => isZoomed && clicks === 2 && draw(section, chart, onClick);
  element.on("plotly_click", ({ points: [{ x, y, xaxis, yaxis, customdata }] }) => {
    const pixels = (otherX, otherY) => Math.hypot(xaxis.d2p(otherX) - xaxis.d2p(x), yaxis.d2p(otherY) - yaxis.d2p(y));
    const here = (trace) => (trace.customdata ?? []).filter((_, i) => pixels(trace.x[i], trace.y[i]) <= SPOT_PIXELS);
    const numbers = chart.traces.toReversed().flatMap(here); // The last trace is drawn on top.
    if (customdata !== undefined) onClick([customdata, ...numbers]);
  });
}

function dotWords(dot) {
  return joined(
    dot.role !== "candidate" && dot.role,
    dot.us && `${duration(dot.us)} ${dot.raced ? "by the final race" : "in the search"}`,
    generatorOf(dot.config) !== "iree" && generatorWords(generatorOf(dot.config)),
    dot.registers !== null && `${dot.registers} registers`,
    dot.spill_bytes && `spilled ${count(dot.spill_bytes)} bytes`,
    run.failure_words[dot.status],
  );
}

// `kinds` has a marker for each name in the legend, and `kindOf` gives the name for a candidate.
function dotTraces(dispatch, dots, place, kindOf, kinds) {
  const markers = {
    ...kinds,
    default: { color: colour("ink"), size: 10, symbol: "diamond" },
    winner: { color: colour("good"), size: 14, symbol: "star" },
  };
  return Object.entries(markers).map(([name, marker]) => {
    const own = dots.filter((dot) => (dot.role === "candidate" ? kindOf(dot) : dot.role) === name);
    return {
      name,
      mode: "markers",
      marker,
      x: own.map((dot) => place(dot)[0]),
      y: own.map((dot) => place(dot)[1]),
      customdata: own.map((dot) => dispatch.dots.indexOf(dot)),
      hovertext: own.map(dotWords),
      hoverinfo: "text",
    };
  });
}

// Times are drawn in the unit of the dispatch's best, on a logarithmic axis: losers can be 100 times slower.
function timeScale(dispatch, ceiling = Infinity) {
  const best = dispatch.progress.at(-1)[1];
  const worst = Math.min(Math.max(...dispatch.dots.map((dot) => dot.us)), ceiling);
  const [unit, size] = unitFor(best);
  const dtick = worst > 6 * best ? "D2" : undefined; // 1, 2 and 5, where every digit would be too many.
  const axis = { title: `time (${unit})`, type: "log", minorloglabels: "complete", dtick };
  return { of: (us) => Math.min(us, ceiling) / size, axis };
}

function defaultLine(dispatch, scale, along, showlegend) {
  if (!dispatch.default_us) return [];
  const [at, across] = [scale.of(dispatch.default_us), along === "x" ? "y" : "x"];
  return [
    {
      type: "line",
      name: "default",
      showlegend,
      line: { color: colour("ink"), width: 1.5, dash: "dot" },
      [`${along}0`]: at,
      [`${along}1`]: at,
      [`${across}ref`]: "paper",
      [`${across}0`]: 0,
      [`${across}1`]: 1,
    },
  ];
}

function progressChart(dispatch) {
  const timed = dispatch.dots.filter((dot) => dot.us);
  if (timed.length < 2) return null;
  // Slower trials stand at the top edge, where they do not squeeze the rest.
  const ceiling = 2 * Math.max(dispatch.default_us, dispatch.progress[0][1]);
  const scale = timeScale(dispatch, ceiling);
  const best = {
    name: "best so far",
    mode: "lines",
    line: { color: colour("tuned"), shape: "hv", width: 2 },
    hoverinfo: "skip",
    x: dispatch.progress.map(([elapsed]) => elapsed),
    y: dispatch.progress.map(([, us]) => scale.of(us)),
  };
  const dots = dotTraces(
    dispatch,
    timed,
    (dot) => [dot.elapsed_s, scale.of(dot.us)],
    (dot) => (dot.us > ceiling ? "off scale" : "trial"),
    {
      trial: { color: colour("dot"), size: 6 },
      "off scale": { color: colour("default"), size: 7, symbol: "triangle-up" },
    },
  );
  const shapes = defaultLine(dispatch, scale, "y", false);
  return { traces: [best, ...dots], layout: { xaxis: { title: "elapsed (s)" }, yaxis: scale.axis, shapes } };
}

// Registers are drawn against time. If nothing was timed, they are drawn against spills.
function resourceChart(dispatch) {
  const scale = dispatch.spread && timeScale(dispatch);
  const dots = dispatch.dots.filter((dot) => dot.registers !== null && (dot.us || !scale));
  if (dots.length < 2) return null;
  const most = Math.max(64, ...dots.map((dot) => dot.spill_bytes));
  const yaxis = scale ? scale.axis : { title: "bytes spilled", range: [-0.08 * most, 1.08 * most] };
  const traces = dotTraces(
    dispatch,
    dots,
    (dot) => [dot.registers, scale ? scale.of(dot.us) : (dot.spill_bytes ?? 0)],
    (dot) => (dot.status === "spills" ? words("spills") : dot.spill_bytes ? "spilled" : "no spills"),
    {
      "no spills": { color: colour("dot"), size: 6 },
      spilled: { color: colour("spill"), size: 7, symbol: "triangle-up" },
      [words("spills")]: { color: colour("bad"), size: 7, symbol: "x" },
    },
  );
  return { traces, layout: { showlegend: true, xaxis: { title: "registers" }, yaxis } };
}

function spreadChart(dispatch) {
  if (!dispatch.spread || sum(dispatch.spread.counts) < 2) return null;
  const scale = timeScale(dispatch);
  const { edges_us: edges, counts } = dispatch.spread;
  return {
    traces: [
      {
        type: "bar",
        name: "candidates",
        marker: { color: colour("dot"), line: { color: colour("card"), width: 1 } },
        y: counts,
        offset: 0,
        x: counts.map((_, bin) => scale.of(edges[bin])),
        width: counts.map((_, bin) => scale.of(edges[bin + 1] - edges[bin])),
        hovertext: counts.map((n, bin) => `${count(n)} from ${duration(edges[bin])} to ${duration(edges[bin + 1])}`),
        hoverinfo: "text",
      },
    ],
    layout: {
      showlegend: true,
      shapes: defaultLine(dispatch, scale, "x", true),
      xaxis: scale.axis,
      yaxis: { title: "candidates", dtick: Math.max(...counts) < 6 ? 1 : undefined },
    },
  };
}
