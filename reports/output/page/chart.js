// The chart that opens the page. The address holds what is picked, as #suite=...&model=...&m=...
const unique = (values) => [...new Set(values)];
const hasModel = (work, model) => work.views.some((view) => view.model === model);
const broadest = (some) => some.reduce((best, work) => (work.breadth > best.breadth ? work : best));
const models = unique(["", ...works.flatMap((work) => work.views.map((view) => view.model))]);

// Each wish narrows the choice if it can, so an old or mistyped address still shows a chart.
function resolve(wish, order) {
  const tests = {
    suite: (work) => work.suite === wish.suite,
    op: (work) => work.name === wish.op,
    model: (work) => hasModel(work, wish.model),
  };
  const narrow = (some, test) => (some.some(test) ? some.filter(test) : some);
  const work = broadest(order.map((key) => tests[key]).reduce(narrow, works));
  const model = hasModel(work, wish.model) ? wish.model : "";
  const views = work.views.filter((view) => view.model === model);
  return { work, views, view: views.find((view) => view.m === wish.m) ?? views[0] };
}

function offer(key, values, chosen) {
  const select = byId(`pick-${key}`);
  select.replaceChildren(...values.map((value) => new Option(value || "Any", value)));
  select.value = chosen;
  select.parentNode.hidden = values.length < 2;
}

function drawChart(view) {
  const [first, ...tied] = view.fastest;
  const ties = tied.length ? `, tied with ${tied.join(", ")}` : "";
  const named = first ? ["Fastest right kernel: ", element("strong", {}, first), `${ties}. `] : [];
  byId("answer").replaceChildren(...named, view.remark);
  const line = (kind, name, ...track) => [
    element("div", { className: `name ${kind}` }, name),
    element("div", { className: `track ${kind}` }, ...track),
  ];
  const bar = ({ share, colour }) =>
    element("span", { className: "bar", style: `--share: ${share}; --colour: ${colour}` });
  byId("chart").replaceChildren(
    ...view.bars.flatMap((item) => line(item.kind, item.name, bar(item), item.text)),
    ...view.failures.flatMap(([name, status]) => line("wrong", name, `✗ ${status}`)),
  );
  byId("about-chart").textContent = view.caption;
  const field = (text, index) => element("td", { className: index > 1 ? "n" : "" }, text);
  byId("shapes").tBodies[0].replaceChildren(...view.shapes.map((row) => element("tr", {}, ...row.map(field))));
  byId("shapes").hidden = !view.shapes.length;
}

function show(wish, order = ["suite", "op", "model"]) {
  const { work, views, view } = resolve(wish, order);
  offer("suite", unique(works.map((item) => item.suite)), work.suite);
  offer("op", works.filter((item) => item.suite === work.suite).map((item) => item.name), work.name);
  offer("model", models, view.model);
  offer("m", views.map((item) => item.m), view.m);
  byId("axis").textContent = work.axis;
  drawChart(view);
  for (const plot of document.querySelectorAll("[data-section]")) {
    plot.hidden = works[plot.dataset.section] !== work;
  }
  for (const warnings of document.querySelectorAll("[data-suite]")) {
    warnings.hidden = warnings.dataset.suite !== work.suite;
  }
  return { suite: work.suite, op: work.name, model: view.model, m: view.m };
}

function startChart() {
  let picked;
  const follow = () => (picked = show(Object.fromEntries(new URLSearchParams(location.hash.slice(1)))));
  for (const key of ["suite", "op", "model", "m"]) {
    byId(`pick-${key}`).onchange = ({ target }) => {
      // What was picked last counts first: a model leads to a suite that has it.
      const order = unique([key, "model", "suite", "op"]).filter((name) => name !== "m");
      picked = show({ ...picked, [key]: target.value }, order);
      location.hash = new URLSearchParams(Object.entries(picked).filter(([, value]) => value));
    };
  }
  addEventListener("hashchange", follow);
  follow();
  byId("pickers").hidden = false;
}

// A link to one of the pages below opens it, and leaves the address as it is.
for (const link of document.querySelectorAll("a[href^='#page-']")) {
  link.onclick = (event) => {
    event.preventDefault();
    Object.assign(byId(link.hash.slice(1)), { open: true }).scrollIntoView();
  };
}
if (works.length) startChart();
