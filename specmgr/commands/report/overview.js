// The parts of the page that are about the whole model.

const MOST_BARS = 10;
const MOST_LARGEST = 3;

function showHeader() {
  document.title = `${run.title} · specmgr`;
  byId("title").append(run.title);
  const started = `${run.started.slice(0, 16).replace("T", " ")} UTC`;
  const elapsed = run.result && `${run.result.elapsed_s.toFixed(0)} s`;
  byId("subtitle").append(joined(run.setup.device, `specmgr run ${run.id}`, started, elapsed));
  const [headline, text] = byId("standing").children;
  byId("standing").style.setProperty("--hue", `var(--${run.standing.tone}, var(--default))`);
  headline.append(run.standing.headline);
  text.append(...withWholeFlags(run.standing.text));
  byId("notes").append(...run.notes.map((note) => element("p", "", ...withWholeFlags(note))));
}

function addTile(id, label, figure, className, ...details) {
  const lines = details.filter(Boolean).map((detail) => element("p", "", detail));
  const tile = element("div", "card", element("span", "quiet", label), element("b", className, figure), ...lines);
  byId("tiles").append(Object.assign(tile, { id }));
}

function showModelTiles({ model, sizes }) {
  const { baseline_us: before, tuned_us: after } = model;
  if (model.speedup) {
    addTile(
      "whole",
      `Whole model: ${verdictWords(model)}`,
      speedup(before, after),
      { faster: run.standing.tone === "good" ? "good" : "", slower: "bad" }[model.verdict] ?? "",
      `${change(before, after)}${sizes?.length > 1 ? " on the weighted mean" : ""}`,
      intervalWords(model.interval),
      model.incumbent_us && `${duration(model.incumbent_us)} with the old rules`,
    );
  } else {
    addTile("whole", "Whole model", "Not timed", "", model.reason && sentence(model.reason));
  }
  const { matches, words: basis, reference } = run.check;
  const label = reference ? `Outputs, against ${reference}` : "Outputs";
  const outputs = { true: ["Match", "good"], false: ["Differ", "bad"] }[matches] ?? ["Not compared", ""];
  if (model.unchecked) addTile("check", label, "Not checked", "bad", sentence(model.unchecked));
  else addTile("check", label, ...outputs, matches != null && sentence(basis));
}

function showKernelTile() {
  const [before, after] = totals(dispatches);
  if (!before) return;
  if (!run.result) return addTile("kernels", "Kernels", "Not confirmed", "", `${change(before, after)} so far`);
  const improved = dispatches.filter((d) => d.outcome === "improved");
  const winners = Object.entries(Object.groupBy(improved, (d) => generatorWords(d.generator ?? "iree")));
  const skipped = dispatches.filter((d) => d.outcome === "skipped").length;
  addTile(
    "kernels",
    run.result.pipeline?.flags.length ? "Kernels, under the chosen options" : "Kernels, each timed alone",
    speedup(before, after),
    "",
    change(before, after),
    `${count(improved.length)} of ${counted(dispatches.length, "dispatch", "dispatches")} improved`,
    joined(...winners.map(([noun, own]) => counted(own.length, noun)), skipped && `${count(skipped)} skipped`),
  );
}

function showTiles() {
  if (run.result) showModelTiles(run.result);
  else addTile("whole", "Whole model", "Not checked", "bad", "It was neither run nor timed with these configs.");
  showKernelTile();
  const tried = dispatches.filter(trials).length;
  const reused = sum(dispatches.map((d) => d.reused));
  const all = count(sum(dispatches.map(trials)));
  const spread = joined(`on ${counted(tried, "dispatch", "dispatches")}`, reused && `${count(reused)} reused`);
  addTile("trials", "Trials", all, "", spread, failureWords(dispatches) || "none failed");
}

function showApply() {
  if (run.standing.tone !== "good") return fill("apply");
  const { command, imported } = run.result;
  const runs = imported?.run_command;
  fill("apply", command && copyable(command), runs && element("h3", "", "To run it"), runs && copyable(runs));
}

function showLeft() {
  const left = run.result?.remaining;
  if (!left) return fill("left");
  const untimed = left.untimed_dispatches;
  const parts = [
    [left.tuned, "in tuned dispatches", "tuned"],
    [left.untuned, "in ones with their default", "default"],
    [left.skipped, "in skipped ones", "spill"],
    ...(left.outside_kernels ? [[left.outside_kernels, "outside kernels", "line"]] : []),
  ];
  const swatch = (hue, style = "") => Object.assign(element("i", ""), { style: `background: var(--${hue}); ${style}` });
  const legend = parts.map(([share, label, hue]) => element("span", "", swatch(hue), `${percent(share)} ${label}`));
  const largest = ranked("after_us")
    .slice(0, MOST_LARGEST)
    .filter((d) => total(d, "after_us"))
    .map((d) => {
      const time = `${duration(total(d, "after_us"))} in ${counted(d.calls, "call")}`;
      return [linkTo(d, breakable(d.label)), " takes ", joined(time, floorWords(d))];
    });
  fill(
    "left",
    element("p", "quiet", `The ${left.outside_kernels ? "model's" : "kernels'"} time after tuning`),
    element("div", "shares", ...parts.map(([share, , hue]) => swatch(hue, `flex: ${share}`))),
    element("div", "legend", ...legend),
    left.outside_kernels === 0 && element("p", "quiet", "Timed one by one, the tuned kernels take longer than the model."),
    untimed && element("p", "quiet", `${counted(untimed, "dispatch was", "dispatches were")} not timed.`),
    element("h3", "", "The largest dispatches"),
    ...largest.map((line) => element("p", "", ...line)),
    element("h3", "", "Next step"),
    element("p", "", ...withWholeFlags(sentence(left.next_step))),
  );
}

function showBars(side) {
  const timed = ranked(side).filter((d) => total(d, side));
  const rest = timed.splice(MOST_BARS);
  const longest = Math.max(...timed.flatMap((d) => totals([d])));
  const timeBar = (hue, name, us) => bar(hue, us / longest, `${name} ${duration(us)}`);
  const bars = timed.map((d) => {
    const [before, after] = totals([d]);
    const about = element("p", "quiet small", joined(d.origin, counted(d.calls, "call")));
    const times = [timeBar("default", "default", before), (d.winner || gain(d)) && timeBar("tuned", TUNED, after)];
    return linkTo(d, element("div", "", breakable(d.label), about), element("div", "", ...times));
  });
  const untimed = dispatches.filter((d) => !d.before_us && d.calls).length;
  const leftOut = joined(
    rest.length && `${count(rest.length)} smaller (${change(...totals(rest))})`,
    untimed && `${count(untimed)} not timed`,
  );
  byId("rank-after").replaceChildren(run.result ? "tuned time" : "best time so far");
  byId("model").hidden = !bars.length;
  byId("bars").replaceChildren(...bars);
  const scope = "Each time is of all the calls in one run of the model.";
  byId("left-out").replaceChildren(scope, leftOut && ` Not drawn: ${leftOut}.`);
}

function showSetup() {
  const { setup, result } = run;
  const timing = setup.timing;
  const flush = setup.target === "cpu" ? "" : `, flush ${timing?.flush}`;
  fillFacts("setup", {
    Device: setup.device ?? "none",
    Target: setup.target === setup.arch ? setup.target : `${setup.target} (${setup.arch})`,
    Compiler: `IREE ${setup.compiler}`,
    Timer: timing && `${timing.timer}, ${timing.warmup_ms} ms warm-up, ${timing.rep_ms} ms timed${flush}`,
    Search: result?.search.effective,
    Model: run.model,
    Reference: run.check && (run.check.reference ?? "none besides the untuned model"),
    Spec: result && (result.spec ?? "none written"),
    Flags: setup.flags.join("\n"),
  });
}
