// The tables of the whole model: at each size, for each function, and under each variant of the compiler's options.

const MOST_VARIANTS = 10;
const MEDIANS_NOTE = "Each row is a median of its own, so the others need not add up to the last exactly.";

// `parts` are the sizes or the functions. The last row has the figures of the headline.
function showParts(id, headers, parts, cellsOf, wholeName) {
  const times = (part) => {
    const { baseline_us: before, tuned_us: after } = part;
    const ratio = part.speedup ? joined(speedup(before, after), intervalWords(part.interval)) : "–";
    return [duration(before), duration(after), ratio, verdictWords(part)];
  };
  if (!parts?.some((part) => part.speedup)) return fill(id);
  const rows = parts.map((part) => row([...cellsOf(part), ...times(part)]));
  const whole = parts.length > 1 && row([wholeName, "", ...times(run.result.model)], "chosen");
  fill(
    id,
    table([...headers, "untuned", "tuned", "speedup", "verdict"], [...rows, whole].filter(Boolean)),
    whole && element("p", "quiet small", MEDIANS_NOTE),
  );
}

function showSizes() {
  const cells = (size) => [element("span", "name", size.at), percent(size.weight)];
  showParts("sizes", ["size", "weight"], run.result?.sizes, cells, "weighted mean");
}

function showFunctions() {
  const cells = (one) => [element("span", "name", one.function), count(one.calls)];
  showParts("functions", ["function", "calls"], run.result?.functions, cells, "all the calls");
}

const VARIANT_TIMES = {
  untuned_us: "kernels, untuned",
  tuned_us: "kernels, briefly tuned",
  model_us: "model, briefly tuned",
};
const BRIEFLY_NOTE =
  "To choose among the variants, each was tuned briefly, the one with no added options too. " +
  "So a briefly tuned time is neither the untuned one nor the final one, which stand at the top of the page.";

function variantTable(variants) {
  const times = Object.keys(VARIANT_TIMES).filter((key) => variants.some((variant) => variant[key]));
  const variantRow = (variant) => {
    const name = element("span", "", variant.options.join(" + ") || "no added options");
    const flags = element("p", "quiet small", ...withWholeFlags(` ${variant.flags.join(" ")}`));
    const outcome = element("span", "name", joined(words(variant.status), variant.reason));
    const figures = [String(variant.launches ?? "–"), ...times.map((key) => duration(variant[key]))];
    return row([element("div", "name", name, flags), ...figures, outcome], variant.status === "chosen" ? "chosen" : "");
  };
  const byKernels = run.result.pipeline.tried.some((variant) => variant.tuned_us);
  const headers = times.map((key) => (byKernels ? VARIANT_TIMES[key] : "model, untuned"));
  return table(["options", "launches", ...headers, "outcome"], variants.map(variantRow));
}

function showVariants() {
  const { tried = [], options = [] } = run.result?.pipeline ?? {};
  const isDuplicate = (variant) => variant.status === "duplicate";
  const place = (variant) => (variant.status === "chosen" ? 0 : (variant.tuned_us ?? Number.MAX_VALUE));
  const sorted = tried.toSorted((a, b) => isDuplicate(a) - isDuplicate(b) || place(a) - place(b));
  const { shown = [], folded = [] } = Object.groupBy(sorted, (variant, index) =>
    variant.status === "failed" || !variant.options.length || (index < MOST_VARIANTS && !isDuplicate(variant))
      ? "shown"
      : "folded",
  );
  fill(
    "variants",
    ...options.map(({ name, reason }) => element("p", "", "Chosen: ", element("b", "", name), `. ${sentence(reason)}`)),
    tried.some((variant) => variant.tuned_us) && element("p", "quiet", BRIEFLY_NOTE),
    shown.length && variantTable(shown),
    folded.length && fold(counted(folded.length, "more variant"), variantTable(folded)),
  );
}
