// The run's figures, and how to put them into words and elements. Names only ever become text nodes.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const dispatches = run.dispatches;

// Until a run ends, its best times are only the search's own.
const TUNED = run.result ? "tuned" : "best so far";
const GENERATORS = { iree: "IREE config", triton: "Triton kernel" };
const COPIED_MS = 2000;
const OUTCOMES = { not_run: "not tuned" };

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number) => number.toLocaleString("en-US");
const counted = (number, noun, plural = `${noun}s`) => `${count(number)} ${number === 1 ? noun : plural}`;
const percent = (share) => `${(100 * share).toFixed(0)}%`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
const words = (key) => run.failure_words[key] ?? key.replaceAll("_", " ");
const unitFor = (us) => (us >= 1e6 ? ["s", 1e6] : us >= 1e3 ? ["ms", 1e3] : ["µs", 1]);

function duration(us) {
  if (!us) return "–";
  const [unit, size] = unitFor(us);
  return `${(us / size).toFixed(size === 1 && us >= 10 ? 1 : 2)}\u00a0${unit}`;
}

const change = (before, after) => `${duration(before)} → ${duration(after)}`;
// A speedup is always worked out from the two times that stand beside it.
const speedup = (before, after) => `${(before / after).toFixed(2)}×`;
const intervalWords = (interval) => interval && `99% interval ${interval.map((end) => end.toFixed(2)).join("–")}`;

function verdictWords({ verdict, conclusive }) {
  if (verdict !== "same") return words(verdict);
  return conclusive === false ? "cannot tell" : "no clear change";
}

// `side` is "before_us" or "after_us". This is the time of all the calls in one run of the model.
const total = (d, side) => d.mean_calls * (d[side] ?? 0);
const totals = (some) => ["before_us", "after_us"].map((side) => sum(some.map((d) => total(d, side))));
const ranked = (side) => dispatches.toSorted((a, b) => total(b, side) - total(a, side) || trials(b) - trials(a));
const trials = (d) => sum(Object.values(d.statuses));
const gain = (d) => (d.after_us < d.before_us ? speedup(d.before_us, d.after_us) : "");
const generatorOf = (config) => run.configs[config]?.generator ?? "iree";
const generatorWords = (name) => GENERATORS[name] ?? name;
const outcomeWords = (d) => (d.kept_from ? "kept an earlier rule" : (OUTCOMES[d.outcome] ?? words(d.outcome)));
const tone = (d) => (d.outcome === "improved" ? "good" : "");
const floorWords = (d) => d.floor_us && d.after_us && `${(d.after_us / d.floor_us).toFixed(1)} times its floor`;
const hashOf = (d) => `#${encodeURIComponent(d.name)}`;

// Returns words such as "2 failed · 3 rejected for spilling", or "" if there were neither.
function failureWords(some) {
  const statuses = some.flatMap((d) => Object.entries(d.statuses));
  const tally = (belongs, label) => {
    const number = sum(statuses.filter(([status]) => belongs(status)).map(([, own]) => own));
    return number && `${count(number)} ${label}`;
  };
  return joined(
    tally((status) => status in run.failure_words && !run.rejections.includes(status), "failed"),
    ...run.rejections.map((rejection) => tally((status) => status === rejection, words(rejection))),
  );
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

// A long name then breaks after an underscore, a dot or a slash, and not within a word.
const breakable = (name) =>
  element("span", "", ...name.split(/(?<=[_./])/).flatMap((part) => [part, element("wbr", "")]));
// A browser would otherwise break a line after any hyphen of a flag.
const withWholeFlags = (text) =>
  text.split(/(?<=\s)(--\S+)/).map((part, index) => (index % 2 ? element("span", "flag", part) : part));
const linkTo = (d, ...children) => Object.assign(element("a", "", ...children), { href: hashOf(d) });
const row = (cells, className = "") => element("tr", className, ...cells.map((cell) => element("td", "", cell)));

function table(headers, rows) {
  const head = element("tr", "", ...headers.map((header) => element("th", "", header)));
  for (const { cells } of rows) headers.forEach((header, index) => (cells[index].dataset.label = header));
  return element("div", "table", element("table", headers.length > 3 ? "wide" : "", head, ...rows));
}

const fold = (summary, ...children) => element("details", "", element("summary", "", summary), ...children);

function bar(hue, share, text) {
  const style = `background: var(--${hue}); --share: ${share}`;
  return element("div", "bar", Object.assign(element("i", ""), { style }), text);
}

// Puts the children into a section's last element, and hides the section if there are none.
function fill(id, ...children) {
  const shown = children.filter(Boolean);
  byId(id).hidden = !shown.length;
  byId(id).lastElementChild.replaceChildren(...shown);
}

function fillFacts(id, facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  byId(id).replaceChildren(...known.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
}

function copyable(text) {
  const [block, button] = [element("pre", "", ...withWholeFlags(text)), element("button", "", "Copy")];
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP may not write to the clipboard.
      getSelection().selectAllChildren(block);
      button.textContent = "Press Ctrl-C";
    }
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  return element("div", "copyable", block, button);
}
