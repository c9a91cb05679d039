// The charts. Each function gives Plotly's traces and layout, or null where there is nothing to draw.
"use strict";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const count = (number) => number.toLocaleString("en-US");
const unitFor = (us) => (us >= 1e6 ? ["s", 1e6] : us >= 1e3 ? ["ms", 1e3] : ["µs", 1]);

function duration(us) {
  const [unit, size] = unitFor(us);
  return `${(us / size).toFixed(size === 1 ? 1 : 2)}\u00a0${unit}`;
}

// Plotly reads tags and entities in any text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function draw(section, chart) {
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
    height: 240,
    margin: { l: 8, r: 12, t: 24, b: 8 },
    font: { family: "system-ui, sans-serif", size: 12, color: colour("quiet") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    ...chart.layout,
    xaxis: axis(chart.layout.xaxis),
    yaxis: axis(chart.layout.yaxis),
  };
  element.style.height = `${layout.height}px`;
  Plotly.newPlot(element, chart.traces, layout, { displayModeBar: false, responsive: true });
}

// Times are drawn in the unit of the dispatch's best, on a logarithmic axis: losers can be 100 times slower.
function timeScale(dispatch, ceiling = Infinity) {
  const best = dispatch.progress.at(-1)[1];
  const worst = Math.min(Math.max(...pointsOf(dispatch).map((point) => point.us)), ceiling);
  const [unit, size] = unitFor(best);
  const dtick = worst > 6 * best ? "D2" : undefined; // 1, 2 and 5, where every digit would be too many.
  const axis = { title: `time (${unit})`, type: "log", minorloglabels: "complete", dtick };
  return { of: (us) => us / size, unit, axis };
}

function defaultLine(dispatch, scale, along) {
  if (!dispatch.default_us) return [];
  const [at, across] = [scale.of(dispatch.default_us), along === "x" ? "y" : "x"];
  return [
    {
      type: "line",
      name: "default",
      showlegend: true,
      line: { color: colour("ink"), width: 1.5, dash: "dot" },
      [`${along}0`]: at,
      [`${along}1`]: at,
      [`${across}ref`]: "paper",
      [`${across}0`]: 0,
      [`${across}1`]: 1,
    },
  ];
}

const pointsOf = (dispatch) =>
  dispatch.points.map(([elapsed, us, registers, spill, isDefault]) => ({ elapsed, us, registers, spill, isDefault }));

function categories(labels) {
  const rows = labels.map((_, row) => row);
  return {
    rows,
    axis: { tickvals: rows, ticktext: labels.map(plain), autorange: "reversed", showgrid: false, ticklabelstandoff: 6 },
  };
}

function modelChart(dispatches, narrow) {
  const bars = dispatches.map((d) => ({ label: d.label, before: d.calls * d.before_us, after: d.calls * d.after_us }));
  if (!bars.length) return null;
  const [unit, size] = unitFor(bars[0].before);
  const { rows, axis } = categories(bars.map((bar) => clipped(bar.label, narrow ? 18 : 42)));
  const trace = (side, name) => ({
    type: "bar",
    orientation: "h",
    name,
    marker: { color: colour(name) },
    y: rows,
    x: bars.map((bar) => bar[side] / size),
    hovertext: bars.map((bar) => `${plain(bar.label)}<br>${name}: ${duration(bar[side])}`),
    hoverinfo: "text",
  });
  return {
    traces: [trace("before", "default"), trace("after", "tuned")],
    layout: {
      height: 90 + 26 * Math.max(bars.length, 3),
      bargap: 0.3,
      xaxis: { title: `all its calls (${unit})` },
      yaxis: axis,
    },
  };
}

function progressChart(dispatch) {
  if (!dispatch.progress.length) return null;
  const ceiling = 2 * Math.max(dispatch.default_us, dispatch.progress[0][1]); // The spread shows the slower ones.
  const scale = timeScale(dispatch, ceiling);
  const timed = pointsOf(dispatch).filter((point) => point.us && point.us <= ceiling);
  const hovertemplate = `%{y:.4~g} ${scale.unit} at %{x:.1f} s<extra></extra>`;
  return {
    traces: [
      {
        name: "trial",
        mode: "markers",
        marker: { color: colour("dot"), size: 5 },
        hovertemplate,
        x: timed.map((point) => point.elapsed),
        y: timed.map((point) => scale.of(point.us)),
      },
      {
        name: "best so far",
        mode: "lines",
        line: { color: colour("tuned"), shape: "hv", width: 2.5 },
        hovertemplate,
        x: dispatch.progress.map(([elapsed]) => elapsed),
        y: dispatch.progress.map(([, us]) => scale.of(us)),
      },
    ],
    layout: { xaxis: { title: "elapsed (s)" }, yaxis: scale.axis, shapes: defaultLine(dispatch, scale, "y") },
  };
}

function spreadChart(dispatch) {
  if (!dispatch.spread) return null;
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
      shapes: defaultLine(dispatch, scale, "x"),
      xaxis: scale.axis,
      yaxis: { title: "candidates", dtick: Math.max(...counts) < 6 ? 1 : undefined },
    },
  };
}

function knobChart(dispatch) {
  if (!dispatch.knobs.length) return null;
  const { rows, axis } = categories(dispatch.knobs.map((effect) => effect.knob));
  return {
    traces: [
      {
        type: "bar",
        orientation: "h",
        marker: { color: colour("tuned") },
        y: rows,
        x: dispatch.knobs.map((effect) => effect.share),
        text: dispatch.knobs.map((effect) => (effect.share >= 0.05 ? `best: ${plain(effect.best_value)}` : "")),
        textposition: "auto",
        textangle: 0,
        constraintext: "none",
        cliponaxis: false,
        hovertemplate: "%{x:.0%}<extra></extra>",
      },
    ],
    layout: { xaxis: { title: "share of variance", range: [0, 1.04], tickformat: ".0%" }, yaxis: axis },
  };
}

// Against time where there is one. With nothing timed, spills are drawn against registers.
function resourceChart(dispatch) {
  const scale = dispatch.progress.length ? timeScale(dispatch) : null;
  const points = pointsOf(dispatch).filter((point) => point.registers !== null && (point.us || !scale));
  if (!points.length) return null;
  const trace = (name, belongs, marker) => {
    const own = points.filter(belongs);
    return {
      name,
      mode: "markers",
      marker,
      hoverinfo: "text",
      x: own.map((point) => point.registers),
      y: own.map((point) => (scale ? scale.of(point.us) : (point.spill ?? 0))),
      hovertext: own.map(
        (p) => `${p.registers} registers, ${p.spill ?? 0} bytes spilled${p.us ? `, ${duration(p.us)}` : ""}`,
      ),
    };
  };
  const most = Math.max(64, ...points.map((point) => point.spill));
  const yaxis = scale ? scale.axis : { title: "bytes spilled", range: [-0.08 * most, 1.08 * most] };
  return {
    traces: [
      trace("no spills", (p) => !p.isDefault && !p.spill, { color: colour("dot"), size: 6 }),
      trace("spills", (p) => !p.isDefault && p.spill, { color: colour("spill"), size: 7, symbol: "triangle-up" }),
      trace("default", (p) => p.isDefault, { color: colour("ink"), size: 10, symbol: "diamond" }),
    ],
    layout: { showlegend: true, xaxis: { title: "registers" }, yaxis },
  };
}
