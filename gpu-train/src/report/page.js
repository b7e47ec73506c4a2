const { title, device, purposes, ledger, host } = JSON.parse(byId("data").textContent);
const { sites, peak, steps } = ledger;

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const largest = (items, value) => items.filter((i) => value(i) > 0).sort((a, b) => value(b) - value(a));
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const purposeOf = (site) => html("span", {}, swatch(colour(site.purpose)), purposes[site.purpose]);
const gain = ({ first, last }) => last - first;
const perStep = (growth) => gain(growth) / (steps - 1);
const everySite = [...sites, ...(host?.sites ?? [])];
const grown = largest(everySite, (site) => gain(site.growth));
const leaks = grown.filter((site) => site.growth.leaks);

// A long path is cut to its last two parts, and is whole under the pointer.
function place({ file, line }) {
  const parts = file.split("/");
  if (file.length <= 32 || parts.length <= 2) return html("code", {}, `${file}:${line}`);
  return html("code", { title: file }, `…/${parts.slice(-2).join("/")}:${line}`);
}

// Headings that start with `>` are of numbers. Rows past the first few wait behind a button.
function table(id, headings, items, cells, ifEmpty, shown = 8) {
  if (!items.length) return say(id, ifEmpty);
  const row = (name, contents) => {
    const kind = (n) => (headings[n].startsWith(">") ? { class: "number" } : {});
    return html("tr", {}, ...contents.map((content, n) => html(name, kind(n), content)));
  };
  const head = row("th", headings.map((heading) => heading.replace(">", "")));
  const rows = items.slice(0, shown).map((item) => row("td", cells(item)));
  byId(id).replaceChildren(html("table", {}, head, ...rows));
  if (items.length > shown) {
    const more = byId(id).appendChild(html("button", {}, `Show all ${count(items.length)}`));
    more.onclick = () => table(id, headings, items, cells, ifEmpty, Infinity);
  }
}

// Adds up the sites that have the same key, such as two calls on one line.
function grouped(key, amount, among = sites) {
  const groups = new Map();
  for (const site of among) {
    const empty = { ...site, key: key(site), bytes: 0, count: 0, stack: purposes.map(() => 0) };
    const group = groups.get(empty.key) ?? empty;
    group.bytes += amount(site).bytes;
    group.count += amount(site).count;
    group.stack[site.purpose] += amount(site).bytes;
    groups.set(group.key, group);
  }
  return largest([...groups.values()], (group) => group.bytes);
}

function bar({ stack }, [longest]) {
  const style = (bytes, n) => `width:${percent(bytes, longest.bytes)};background:${colour(n)}`;
  const parts = stack.map((bytes, n) => html("span", { style: style(bytes, n) }));
  return html("div", { class: "bar" }, ...parts);
}

function showAlerts() {
  const alert = (lead, ...rest) =>
    byId("alerts").append(html("p", {}, html("strong", {}, `${lead} `), ...rest));
  const call = (site) => [place(site), site.label && ` (${site.label})`];
  for (const [side, where] of [[ledger, ""], [host, " on the host"]].filter(([side]) => side?.refused)) {
    const [site, bytes] = side.refused;
    const when = `There was no room${where} for ${size(bytes)} in step ${count(side.now.step)}, at `;
    alert("Out of memory.", when, ...call(side.sites[site]), ".");
  }
  if (leaks.length) {
    const others = leaks.length > 1 ? ` See below for ${counted(leaks.length - 1, "other")}.` : "";
    const rate = ` grows by ${size(perStep(leaks[0].growth))} a step.${others}`;
    alert("A likely leak.", "The memory made at ", ...call(leaks[0]), rate);
  }
  if (ledger.recipes.leaks) {
    const rate = `The ops held in host memory grow by ${count(+perStep(ledger.recipes).toFixed(1))}`;
    alert("Graphs outlive their steps.", `${rate} a step. Detach what you keep, such as a sum of losses.`);
  }
}

function showFigures() {
  const figure = (name, value, note, kind = "") => {
    const lines = [html("dd", { class: `value ${kind}` }, value), html("dd", { class: "muted" }, note)];
    byId("figures").append(html("div", {}, html("dt", {}, name), ...lines));
  };
  const ends = ledger.step_ends.points;
  figure("Peak", size(peak.live), `in ${counted(sum(sites, (site) => site.at_peak.count), "block")}`);
  if (peak.budget === null) figure("Budget", "none", "all that the device can give");
  else figure("Budget", size(peak.budget), `${percent(peak.live, peak.budget)} used at the peak`);
  if (host) figure("On the host", size(host.peak.live), `at its peak, of ${size(host.peak.budget)}`);
  const evictions = counted(sum(sites, (site) => site.evicted.count), "tensor");
  figure("Evicted", size(sum(sites, (site) => site.evicted.bytes)), `${evictions}, to ${host ? "fetch or " : ""}recompute`);
  figure("Moved", size(ledger.moved.bytes), `${counted(ledger.moved.count, "move")}, to close holes`);
  const growth = sum(everySite, (site) => gain(site.growth));
  const kept = ends.length ? `${size(ends.at(-1).live)} live between steps` : "no step has ended";
  figure("Growth", `${growth > 0 ? "+" : ""}${size(growth)}`, kept, leaks.length ? "alarm" : "");
}

function showTables() {
  const line = (site) => JSON.stringify([site.file, site.line, site.label, site.purpose]);
  const lines = grouped(line, (site) => site.at_peak);
  const holder = (g) => [place(g), g.label, purposeOf(g), count(g.count), size(g.bytes), bar(g, lines)];
  table("by-line", ["Line", "Call", "Purpose", ">Blocks", ">Size", ""], lines, holder, "Nothing.");
  const spilled = grouped(line, (site) => site.at_peak, host?.sites ?? []);
  const keeper = (g) => [place(g), purposeOf(g), size(g.bytes), bar(g, spilled)];
  table("host-by-line", ["Line", "Purpose", ">Size", ""], spilled, keeper, "Nothing.");

  const module = ({ label }) => (label.includes("::") ? label.split("::")[0] : "plain ops");
  const modules = grouped(module, (site) => site.at_peak);
  const share = (group) => [group.key, size(group.bytes), bar(group, modules)];
  table("by-module", ["Module", ">Size", ""], modules, share, "Nothing.");

  const growth = (site) => [
    place(site), site.label, purposeOf(site), size(site.growth.first), size(site.growth.last),
    `${count(site.growth.rises)} of ${count(steps - 1)}`,
    site.growth.leaks ? html("strong", { class: "alarm" }, "keeps growing") : "no steady growth",
  ];
  const headings = ["Line", "Call", "Purpose", ">At first", ">At last", ">Steps that rose", ">Trend"];
  const none = steps < 2 ? "It takes two steps to tell." : "Nothing: no line holds more than it did.";
  table("growth", headings, grown, growth, none);

  const evicted = grouped(line, (site) => site.evicted);
  const victim = (g) => [place(g), g.label, count(g.count), size(g.bytes), bar(g, evicted)];
  table("evictions", ["Line", "Call", ">Tensors", ">Size", ""], evicted, victim, "None.");
}

// With too few columns to show a step's shape they would only beat against it, so each gets one.
function runColumns({ points }) {
  if (points.length >= 8 * steps) return points;
  const columns = new Map();
  for (const point of points) {
    const before = columns.get(point.step) ?? { live: 0, evicted: 0, moved: 0 };
    const [evicted, moved] = [before.evicted + point.evicted, before.moved + point.moved];
    columns.set(point.step, { ...(point.live >= before.live ? point : before), evicted, moved });
  }
  return [...columns.values()];
}

function showCharts() {
  const caption = "allocations and frees, in order";
  stackChart("peak-step", ledger.peak_step.points, purposes, 270, caption);
  stackChart("run", runColumns(ledger.run), purposes, 190, caption);
  if (host) stackChart("host-run", runColumns(host.run), purposes, 190, caption);
  const ends = ledger.step_ends.points, losses = ends.filter((end) => end.losses);
  lineChart("loss", losses, (end) => end.loss / end.losses, numberAxis, (loss) => loss.toPrecision(5));
  lineChart("between", ends, (end) => end.live, (all) => byteAxis(1.1 * Math.max(...all)), size);
}

document.title = `${title}: memory report`;
byId("title").append(title);
byId("about").append(`${device} · ${counted(steps, "step")} · ${counted(ledger.events, "event")}`);
const isWhole = peak.step < ledger.now.step;
const when = isWhole ? `Step ${count(peak.step)}` : steps ? "After the last whole step" : "The first step";
byId("peak-title").append(`${when}, with the peak`);
purposes.forEach((name, n) => {
  const amount = html("span", { class: "muted" }, size(peak.stack[n]));
  const points = [...ledger.peak_step.points, ...ledger.run.points, ...(host?.run.points ?? [])];
  const isUsed = points.some((point) => point.stack[n]);
  if (isUsed) byId("legend").append(html("li", {}, swatch(colour(n)), `${name} `, amount));
});
byId("host").hidden = !host;
showAlerts();
showFigures();
showTables();
showCharts();
addEventListener("resize", showCharts);
