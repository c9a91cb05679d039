// The list of dispatches, the links to them, and the start of the page. Only the chosen dispatch is drawn.

const rankedSide = () => document.querySelector("#rank :checked").value;
const linkedDispatch = () => dispatches.find((d) => hashOf(d) === location.hash);

function listRow(d) {
  const [before, after] = totals([d]);
  const line = (className, text) => text && element("span", `small ${className}`, text);
  return linkTo(
    d,
    breakable(d.label),
    element("b", tone(d), gain(d)),
    line("quiet", d.origin),
    line("quiet", joined(before && `default ${duration(before)}`, before && gain(d) && `${TUNED} ${duration(after)}`)),
    line("quiet", joined(outcomeWords(d), generatorWords(d.generator), trials(d) && counted(trials(d), "trial"))),
    line("bad", failureWords([d])),
  );
}

function filterText(d) {
  const failures = d.failures.flatMap(({ status, message }) => [status, words(status), message]);
  const facts = [d.name, d.kind, d.source, d.node, d.origin, ...d.weights, outcomeWords(d), d.generator, d.reason];
  return joined(...facts, failureWords([d]), ...failures).toLowerCase();
}

// A row stays if it has every word of the filter.
function applyFilter() {
  const wanted = byId("filter").value.toLowerCase().match(/\S+/g) ?? [];
  for (const d of dispatches) d.row.hidden = !wanted.every((word) => d.filterText.includes(word));
  byId("no-match").hidden = dispatches.some((d) => !d.row.hidden);
  byId("no-match").replaceChildren(`No dispatch matches “${wanted.join(" ")}”.`);
}

function showRanking() {
  showBars(rankedSide());
  byId("list").replaceChildren(...ranked(rankedSide()).map((d) => d.row));
}

function showChosen() {
  const chosen = linkedDispatch() ?? ranked(rankedSide())[0];
  byId("detail").parentNode.hidden = !chosen;
  if (!chosen) return;
  for (const d of dispatches) d.row.ariaCurrent = String(d === chosen);
  const unknown = `The link ${location.hash} names no dispatch of this run. This is the largest.`;
  byId("unknown").replaceChildren(location.hash && !linkedDispatch() ? unknown : "");
  byId("back").onclick = () => (chosen.row.hidden ? byId("filter") : chosen.row).focus();
  showDispatch(chosen);
}

function followLink() {
  showChosen();
  if (!location.hash) return;
  linkedDispatch()?.row.scrollIntoView({ block: "nearest" });
  byId("name").focus({ preventScroll: true });
  byId("detail").scrollIntoView();
}

// Setting the address to what it already is would not scroll.
function goTo(d) {
  if (d === linkedDispatch()) followLink();
  else location.hash = hashOf(d);
}

history.scrollRestoration = "manual";
for (const d of dispatches) Object.assign(d, { row: listRow(d), filterText: filterText(d) });
const sections = [showHeader, showTiles, showApply, showLeft, showSizes, showFunctions, showVariants, showSetup];
for (const show of sections) show();
showRanking();
showRoofline();
followLink();

byId("filter").addEventListener("input", applyFilter);
byId("rank").addEventListener("change", showRanking);
addEventListener("hashchange", followLink);
addEventListener("click", ({ target }) => location.hash && target.closest("a")?.hash === location.hash && followLink());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  showRoofline();
  showChosen();
});
