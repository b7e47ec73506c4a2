"use strict";

const LEFT = 64, RIGHT = 10, TOP = 26, BOTTOM = 24, STRIP = 30;

// Every string becomes a text node or an attribute, so no name is ever read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (name, attributes, ...children) =>
  fill(document.createElement(name), attributes, children);
const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const byId = (id) => document.getElementById(id);
const say = (id, text) => byId(id).replaceChildren(html("p", { class: "muted" }, text));
const colour = (purpose) => `var(--p${purpose})`;
const swatch = (background) => html("span", { class: "swatch", style: `background:${background}` });
const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function size(bytes) {
  let unit = 0;
  for (; Math.abs(bytes) >= 1023.95 && unit < 6; unit++) bytes /= 1024;
  const name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit];
  return `${bytes.toFixed([0, 1, 1][unit] ?? 2)} ${name}`;
}

// About four round values from `low` to `high`.
function ticks(low, high, unit = 1) {
  const rough = (high - low) / unit / 5, power = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * power * [1, 2, 5, 10, 20].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function byteAxis(most) {
  const high = Math.max(most, 256), unit = 1024 ** Math.floor(Math.log2(high) / 10);
  const label = (bytes) => size(bytes).replace(/\.0+ /, " ");
  return { low: 0, high, marks: ticks(0, high, unit), label };
}

function numberAxis(values) {
  const least = Math.min(...values), most = Math.max(...values);
  const margin = (most - least || Math.abs(most) || 1) / 20;
  const [low, high] = [least - margin, most + margin];
  return { low, high, marks: ticks(low, high), label: (value) => `${+value.toPrecision(4)}` };
}

// An empty chart with one column for each point. `describe` gives the lines of a point's tip.
function frame(id, points, axis, { height, strips = 0, caption, describe }) {
  const width = byId(id).clientWidth, full = height + strips * STRIP + BOTTOM;
  const x = (index) => LEFT + (index / points.length) * (width - LEFT - RIGHT);
  const y = (value) => height - ((value - axis.low) / (axis.high - axis.low)) * (height - TOP);
  const root = svg("svg", { width, height: full, role: "img", "aria-label": caption });
  const draw = (...parts) => root.appendChild(svg(...parts));
  for (const mark of axis.marks) {
    draw("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(mark), y2: y(mark) });
    draw("text", { x: LEFT - 8, y: y(mark) + 4, "text-anchor": "end" }, axis.label(mark));
  }
  const below = (at, text) => draw("text", { x: at, y: full - 4, "text-anchor": "middle" }, text);
  const [first, last] = [points[0].step, points.at(-1).step];
  if (first === last) below(x(points.length / 2), caption);
  const steps = first === last ? [] : ticks(first, last).filter(Number.isInteger);
  for (const step of steps) {
    const at = x(points.findIndex((point) => point.step >= step) + 0.5);
    below(Math.min(at, width - 36), `step ${count(step)}`);
  }

  const cursor = svg("line", { class: "cursor", y1: TOP, y2: full - BOTTOM });
  root.onpointerleave = () => (byId("tip").hidden = true);
  root.onpointermove = ({ clientX, clientY }) => {
    const share = (clientX - root.getBoundingClientRect().left - LEFT) / (width - LEFT - RIGHT);
    const index = Math.max(0, Math.min(points.length - 1, Math.floor(share * points.length)));
    root.append(fill(cursor, { x1: x(index + 0.5), x2: x(index + 0.5) }, []));
    const tip = byId("tip");
    tip.replaceChildren(...describe(points[index]).map((line) => html("div", {}, ...line)));
    tip.hidden = false;
    const left = clientX > innerWidth / 2 ? clientX - tip.offsetWidth - 14 : clientX + 14;
    tip.style.left = `${left}px`;
    tip.style.top = `${Math.min(clientY, innerHeight - tip.offsetHeight - 8)}px`;
  };
  byId(id).replaceChildren(root);
  return { x, y, draw, width };
}

// Memory stacked by purpose under the budget, with strips for evictions and moves.
function stackChart(id, points, purposes, height, caption) {
  const most = (key) => Math.max(...points.map((point) => point[key] ?? 0));
  const peak = most("live"), strips = ["evicted", "moved"].filter(most);
  // A budget far above the peak would flatten all else.
  const top = most("budget") <= 3 * peak ? Math.max(most("budget"), peak) : peak;
  const describe = (point) => [
    [html("strong", {}, size(point.live)), ` in step ${count(point.step)}`],
    ...purposes
      .map((name, n) => point.stack[n] && [swatch(colour(n)), `${name} ${size(point.stack[n])}`])
      .filter(Boolean)
      .reverse(),
    ...strips.map((key) => [swatch(`var(--${key})`), `${key} ${size(point[key])}`]),
  ];
  const options = { height, strips: strips.length, caption, describe };
  const { x, y, draw, width } = frame(id, points, byteAxis(top), options);
  const stairs = (level) => points.map((point, n) => `V${level(point)}H${x(n + 1)}`).join("");
  const area = (base, level, paint) =>
    draw("path", { d: `M${LEFT},${base}${stairs(level)}V${base}Z`, style: `fill:${paint}` });

  // Each layer is drawn from the floor, the tallest first, so that no seam shows between two.
  for (let n = purposes.length - 1; n >= 0; n--) {
    const level = (point) => y(point.stack.slice(0, n + 1).reduce((sum, bytes) => sum + bytes));
    if (points.some((point) => point.stack[n])) area(height, level, colour(n));
  }
  strips.forEach((key, n) => {
    const base = height + (n + 1) * STRIP, scale = (STRIP - 9) / most(key);
    draw("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: base, y2: base });
    area(base, (point) => base - point[key] * scale, `var(--${key})`);
    draw("text", { x: LEFT - 8, y: base - 4, "text-anchor": "end" }, key);
  });

  const shows = (point) => point.budget !== null && point.budget <= top;
  const trace = points.map((point, n) => {
    const pen = n && shows(points[n - 1]) ? "V" : `M${x(n)},`;
    return shows(point) ? `${pen}${y(point.budget)}H${x(n + 1)}` : "";
  });
  draw("path", { class: "budget", d: trace.join("") });
  const at = x(points.findLastIndex((point) => point.live === peak) + 0.5), isLeft = at < width / 2;
  const budget = points.at(isLeft ? -1 : 0).budget;
  if (budget !== null) {
    const place = isLeft ? { x: width - RIGHT, "text-anchor": "end" } : { x: LEFT };
    const text = `budget ${size(budget)}${budget > top ? " ↑" : ""}`;
    draw("text", { class: "alarm", y: y(Math.min(budget, top)) - 8, ...place }, text);
  }
  draw("circle", { class: "peak", cx: at, cy: y(peak), r: 3.5 });
  const place = { x: at, y: y(peak) - 8, "text-anchor": isLeft ? "start" : "end" };
  draw("text", { class: "peak", ...place }, `peak ${size(peak)}`);
}

// One value for each step, or for each stretch of steps.
function lineChart(id, points, value, axisOf, format) {
  if (!points.length) return say(id, "None was recorded.");
  const describe = (point) => [
    [html("strong", {}, format(value(point))), ` at step ${count(point.step)}`],
  ];
  const options = { height: 170, caption: `step ${count(points.at(-1).step)}`, describe };
  const { x, y, draw } = frame(id, points, axisOf(points.map(value)), options);
  const places = points.map((point, n) => [x(n + 0.5), y(value(point))]);
  draw("polyline", { class: "line", points: places.join(" ") });
  draw("circle", { class: "line", cx: places.at(-1)[0], cy: places.at(-1)[1], r: 2 });
}
