// The table that compares one of a dispatch's configs with its default, knob by knob.

const TABLE_NOTE =
  "The marked rows differ. A dash means that the config does not set the knob. " +
  "A row that starts with “op” is a setting of one of the dispatch's other ops.";

// Returns the configs that the reader can choose among. The winner, or else the fastest, comes first.
function choicesOf(d) {
  const candidates = d.dots.filter((dot) => dot.role === "candidate");
  const winner = d.dots.find((dot) => dot.role === "winner");
  const examples = d.failures.filter((cause) => cause.config && !candidates.some((dot) => dot.config === cause.config));
  return [
    d.winner && { config: d.winner, header: "winner", label: winner ? dotWords(winner) : "winner" },
    ...candidates.map((dot, index) => {
      const header = `candidate ${index + 1}`;
      return { config: dot.config, header, label: joined(header, dotWords(dot)) };
    }),
    ...examples.map(({ config, status }) => ({ config, header: words(status), label: `example: ${words(status)}` })),
    d.default && { config: d.default, label: "default" },
  ].filter(Boolean);
}

// `columns` has a config for each header. Where there are two, the rows in which they differ are marked.
function knobTable(columns) {
  const tables = Object.values(columns).map((text) => run.configs[text]?.knobs ?? {});
  const rows = [...new Set(tables.flatMap(Object.keys))].map((knob) => {
    const values = tables.map((own) => own[knob] ?? "–");
    return row([knob, ...values], values[0] === values.at(-1) ? "" : "differs");
  });
  return rows.length && table(["knob", ...Object.keys(columns)], rows);
}

function showConfig(d, { config, header }) {
  const theDefault = { default: d.default };
  if (!header) return fill("config", knobTable(theDefault), copyable(config));
  // A generated kernel has none of IREE's knobs, so there is nothing to compare row by row.
  const isComparable = generatorOf(config) === "iree";
  const knobs = knobTable({ ...(isComparable && theDefault), [header]: config });
  fill(
    "config",
    knobs,
    knobs && isComparable && element("p", "quiet small", TABLE_NOTE),
    copyable(config),
    d.default && fold("The default", !isComparable && knobTable(theDefault), copyable(d.default)),
  );
}

// Sets up the list of a dispatch's configs. Returns a function that shows the next of some configs, given as text.
function offerConfigs(d) {
  const [choices, select] = [choicesOf(d), byId("candidate")];
  const show = () => {
    byId("stacked").replaceChildren();
    showConfig(d, choices[select.selectedIndex]);
  };
  select.replaceChildren(...choices.map((choice) => new Option(choice.label)));
  select.hidden = choices.length < 2;
  select.onchange = show;
  if (choices.length) show();
  else fill("config");
  return (configs) => {
    const found = configs.map((config) => choices.findIndex((choice) => choice.config === config));
    const indices = [...new Set(found)].filter((index) => index >= 0);
    if (!indices.length) return;
    const next = (indices.indexOf(select.selectedIndex) + 1) % indices.length;
    select.selectedIndex = indices[next];
    show();
    if (indices.length > 1)
      byId("stacked").append(`This is ${next + 1} of ${indices.length} at that spot. Click it again for the next.`);
    byId("config").scrollIntoView({ block: "nearest" });
  };
}
