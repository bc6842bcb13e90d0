"use strict";
// The table of every cell. Stored text reaches the page only as text nodes.
const { cells, lines, kernelNames, works } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE_ROWS = 300;
const natural = new Intl.Collator("en", { numeric: true }).compare;
const distinct = (key, from = cells) => [...new Set(from.map((cell) => cell[key]))];
const varies = (key) => distinct(key).length > 1;

const differsWithinAnOperation = (key) =>
  distinct("op").some((op) => distinct(key, cells.filter((cell) => cell.op === op)).length > 1);

const figure = (value) => (value >= 1000 ? value.toFixed(0) : value.toPrecision(3));
const fixed = (suffix) => (value) => value.toFixed(2) + suffix;
const columns = [
  { key: "op", title: "Operation" },
  { key: "shape", title: "Shape" },
  { key: "impl", title: "Implementation" },
  { key: "status", title: "Status" },
  { key: "time_us", title: "µs", write: figure },
  { key: "interval", title: "± %", write: figure },
  { key: "speedup", title: "Speedup", write: fixed("x") },
  { key: "tflops", title: "TFLOPS", write: figure },
  { key: "gb_s", title: "GB/s", write: figure },
  { key: "of_roofline", title: "Roofline", write: fixed("") },
  { key: "kernel_error", title: "Kernel error", write: (value) => value.toPrecision(2) },
];
const facets = { env: "Environment", variant: "Variant", gpu: "GPU", method: "Method", run: "Run" };
const rivalsTogether = [...new Set([...lines.flat(), ...cells.keys()])].map((place) => cells[place]);
const state = { sortKey: null, direction: 1, limit: PAGE_ROWS, filters: {} };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function setBaseline(name) {
  for (const cell of cells) cell.speedup = null;
  for (const line of lines) {
    const members = line.map((place) => cells[place]);
    const base = members.find((cell) => cell.name === name);
    for (const cell of base ? members : []) cell.speedup ??= base.time_us / cell.time_us;
  }
}

function compare(a, b) {
  const [x, y] = [a[state.sortKey], b[state.sortKey]];
  // A cell with no figure goes last in either direction.
  if (x === null || y === null) return (x === null) - (y === null);
  return state.direction * (typeof x === "number" ? x - y : natural(x, y));
}

function samplePlot(cell) {
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const all = cell.samples.flat();
  const [low, high] = [Math.min(...all), Math.max(...all)];
  const plot = shape("svg", { width: 560, height: 70, viewBox: "0 0 560 70", role: "img" });
  plot.setAttribute("aria-label", "The samples, in order");
  all.forEach((time, index) => {
    const [cx, cy] = [80 + (470 * index) / all.length, 60 - (50 * (time - low)) / (high - low || 1)];
    plot.append(shape("circle", { cx, cy, r: 2.5, fill: cell.colour }));
  });
  for (const [time, y] of [[high, 14], [low, 64]]) {
    const label = shape("text", { x: 0, y, fill: "currentColor", "font-size": 12 });
    label.append(`${time} µs`);
    plot.append(label);
  }
  return plot;
}

function detail(cell, span) {
  const line = (label, text) => (text ? [element("p", {}, element("b", {}, `${label}: `), text)] : []);
  const kernel = ([name, start, end, resources]) =>
    line(`Kernel, ${start} to ${end} µs`, kernelNames[name] + (resources && ` (${resources})`));
  const parts = [
    ...line("Case", [cell.variant, cell.env, cell.gpu, cell.method].join("; ")),
    ...line("Reason", cell.reason),
    ...line("Caveat", cell.caveat),
    ...line("Notes", cell.notes),
    ...line("Loaded from", cell.library),
    ...line("Launch", cell.host_us && `${figure(cell.host_us)} µs on the host`),
    ...cell.kernels.flatMap(kernel),
    ...(cell.samples.length ? [samplePlot(cell)] : []),
    ...cell.samples.flatMap((times, index) => line(`Round ${index + 1}, µs`, times.join(" "))),
  ];
  return element("tr", { className: "detail" }, element("td", { colSpan: span }, element("div", {}, ...parts)));
}

function row(cell, shown) {
  const made = element("tr", { className: `cell ${cell.status}`, tabIndex: 0, ariaExpanded: "false" });
  for (const { key, write } of shown) {
    const text = cell[key] === null ? "-" : (write ?? String)(cell[key]);
    const field = element("td", { className: write ? "n" : "" }, text);
    if (key === "impl") {
      field.prepend(element("span", { className: "swatch", style: `background: ${cell.colour}` }));
      if (cell.role === "yardstick") field.append(" (yardstick)");
    }
    made.append(field);
  }
  made.onclick = () => {
    const wasOpen = made.ariaExpanded === "true";
    if (wasOpen) made.nextSibling.remove();
    else made.after(detail(cell, shown.length));
    made.ariaExpanded = String(!wasOpen);
  };
  made.onkeydown = (event) => event.key === "Enter" && made.click();
  return made;
}

function redraw() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const kept = rivalsTogether.filter(
    (cell) =>
      Object.entries(state.filters).every(([key, value]) => value === undefined || cell[key] === value) &&
      words.every((word) => cell.words.includes(word)),
  );
  if (state.sortKey) kept.sort(compare);
  byId("grid").tBodies[0].replaceChildren(...kept.slice(0, state.limit).map((cell) => row(cell, columns)));
  const showing = kept.length > state.limit ? `, the first ${state.limit} shown` : "";
  byId("count").textContent = `${kept.length} of ${cells.length} cells${showing}.`;
  byId("more").hidden = !showing;
}

function addHeading({ key, title, write }) {
  const heading = element("th", { className: write ? "n" : "" }, element("button", {}, title));
  heading.onclick = () => {
    state.direction = state.sortKey === key ? -state.direction : 1;
    state.sortKey = key;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = state.direction > 0 ? "ascending" : "descending";
    redraw();
  };
  byId("grid").tHead.rows[0].append(heading);
}

function addFilter(key, title) {
  const values = distinct(key);
  const options = ["All", ...values].map((value) => new Option(value));
  const select = element("select", { id: `filter-${key}` }, ...options);
  select.onchange = () => {
    state.filters[key] = values[select.selectedIndex - 1];
    redraw();
  };
  byId("search").parentNode.before(element("label", {}, `${title} `, select));
}

function start() {
  const runs = varies("run");
  for (const cell of cells) {
    cell.name = `${cell.impl}@${cell.env}${runs ? ` (run ${cell.run})` : ""}`;
    cell.interval = cell.time_high_us && 100 * (cell.time_high_us / cell.time_us - 1);
    const kernels = cell.kernels.map(([name]) => kernelNames[name]);
    cell.words = [cell.op, cell.shape, cell.variant, cell.name, cell.reason, ...kernels].join(" ").toLowerCase();
  }
  const isEmpty = ({ key }) => key !== "speedup" && cells.every((cell) => cell[key] === null);
  columns.splice(0, Infinity, ...columns.filter((column) => !isEmpty(column)));
  const filters = { op: "Operation", impl: "Implementation", status: "Status", ...facets };
  for (const [key, title] of Object.entries(filters).filter(([key]) => varies(key))) {
    addFilter(key, title);
    if (key in facets && differsWithinAnOperation(key)) columns.push({ key, title });
  }
  columns.forEach(addHeading);

  const names = distinct("name", cells.filter((cell) => cell.time_us));
  byId("baseline").append(...names.map((name) => new Option(name)));
  byId("baseline").onchange = () => {
    setBaseline(names[byId("baseline").selectedIndex]);
    redraw();
  };
  byId("search").oninput = redraw;
  byId("more").onclick = () => {
    state.limit += PAGE_ROWS;
    redraw();
  };
  byId("baseline").onchange();
}

start();
