// The roofline: each dispatch's rate of arithmetic against its arithmetic for each byte, under the device's peaks.

const gflops = (flopsPerUs) => flopsPerUs / 1e3;

// Returns a line for each kind of arithmetic. It rises with the memory's bandwidth until it meets that kind's peak.
function roofs(peaks, least, most) {
  const matrix = Object.entries(peaks.matmul_flops_per_us).map(([type, rate]) => [`${type} matmul peak`, rate]);
  const rates = [...matrix, ["f32 multiply-add peak", 2 * peaks.ops_per_us]];
  const ridges = rates.map(([, rate]) => rate / peaks.bytes_per_us);
  return rates.map(([name, rate], index) => {
    const x = [Math.min(least, ...ridges) / 2, ridges[index], Math.max(most, ...ridges) * 2];
    return {
      name,
      mode: "lines",
      line: { color: colour("ink"), width: 1, dash: ["solid", "dash", "dot", "dashdot"][index % 4] },
      hoverinfo: "skip",
      x,
      y: x.map((intensity) => gflops(Math.min(intensity * peaks.bytes_per_us, rate))),
    };
  });
}

function rooflineChart(drawn) {
  if (!run.peaks || !drawn.length) return null;
  const intensity = (d) => d.flops / d.moved_bytes;
  const largest = Math.max(...drawn.map((d) => total(d, "after_us")));
  const trace = (name, side, own, marker) => ({
    name,
    mode: "markers",
    marker: { size: own.map((d) => 6 + 10 * Math.sqrt(total(d, "after_us") / largest)), opacity: 0.8, ...marker },
    x: own.map(intensity),
    y: own.map((d) => gflops(d.flops / d[side])),
    customdata: own.map((d) => dispatches.indexOf(d)),
    hovertext: own.map((d) => {
      const time = joined(`${name} ${duration(d[side])} a call`, d[side] === d.after_us && floorWords(d));
      return [d.label, d.origin, time].filter(Boolean).map(plain).join("<br>");
    }),
    hoverinfo: "text",
  });
  const axis = { type: "log", minorloglabels: "complete", nticks: 6 };
  const improved = drawn.filter(gain);
  const gains = {
    mode: "lines",
    showlegend: false,
    hoverinfo: "skip",
    line: { color: colour("dot"), width: 1 },
    x: improved.flatMap((d) => [intensity(d), intensity(d), null]),
    y: improved.flatMap((d) => [gflops(d.flops / d.before_us), gflops(d.flops / d.after_us), null]),
  };
  return {
    traces: [
      ...roofs(run.peaks, Math.min(...drawn.map(intensity)), Math.max(...drawn.map(intensity))),
      gains,
      trace("default", "before_us", drawn, { color: colour("default") }),
      trace(TUNED, "after_us", improved, { color: colour("tuned") }),
    ],
    layout: {
      height: 280,
      showlegend: true,
      xaxis: { title: "FLOPs for each byte moved", ...axis },
      yaxis: { title: "GFLOP/s", ...axis },
    },
  };
}

function showRoofline() {
  const timed = dispatches.filter((d) => total(d, "after_us"));
  const drawn = timed.filter((d) => d.flops && d.moved_bytes);
  const others = timed.length - drawn.length;
  byId("roofline-note").replaceChildren(
    "The lines are the peaks measured on this device. Data that stays in a cache can beat them. ",
    "A larger dot takes more of the model's time.",
    others ? ` Not drawn: ${counted(others, "dispatch", "dispatches")} with no arithmetic.` : "",
  );
  draw(byId("roofline"), rooflineChart(drawn), ([index]) => goTo(dispatches[index]));
}
