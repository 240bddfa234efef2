// Draws a graph, and answers clicks and searches. Text only ever goes into text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const canvas = byId("canvas");
const HEAD = 22;
const ROW = 15;
const MOST_ROWS = 6;
const MOST_LISTED = 200;
const RAMP = [[240, 243, 247], [254, 232, 178], [252, 170, 92], [222, 84, 48], [150, 22, 40]];
const state = { graph: null, svg: null, scale: 1, chosen: null, matches: [] };

function make(parent, tag, attributes = {}, text = null) {
  const drawn = parent instanceof SVGElement || tag === "svg";
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== null) element.textContent = text;
  // A long name is best broken after a slash.
  if (text?.includes("/") && !drawn && tag !== "option") {
    element.replaceChildren(...text.split(/(?<=\/)/).flatMap((part) => [part, document.createElement("wbr")]));
  }
  return parent.appendChild(element);
}

function colour(heat) {
  const place = Math.min(heat, 0.9999) * (RAMP.length - 1);
  const [low, high] = RAMP.slice(Math.floor(place));
  return `rgb(${low.map((part, at) => Math.round(part + (high[at] - part) * (place % 1)))})`;
}

const ruler = document.createElement("canvas").getContext("2d");

// The end of a name says more than its start.
function clipped(text, room, font = "11px") {
  ruler.font = `${font} system-ui, sans-serif`;
  let letters = [...text.slice(-80)];
  if (text.length <= 80 && ruler.measureText(text).width <= room) return text;
  while (letters.length && ruler.measureText(`\u2026${letters.join("")}`).width > room) letters = letters.slice(2);
  return `\u2026${letters.join("")}`;
}

function prepare(graph) {
  const most = graph.boxes.reduce((top, box) => Math.max(top, box.weight || 0), 0);
  for (const box of graph.boxes) {
    const hidden = box.rows.length - (MOST_ROWS - 1);
    box.shown = hidden > 1 ? [...box.rows.slice(0, MOST_ROWS - 1), [`and ${hidden} more`, ""]] : box.rows;
    if (box.shape) box.shown = [...box.shown, [box.shape, ""]];
    box.width = box.name === undefined && box.role === "node" ? 170 : 240;
    box.height = HEAD + (box.shown.length && box.shown.length * ROW + 7);
    box.heat = most ? Math.sqrt((box.weight || 0) / most) : 0;
    box.label = box.name ?? (box.role === "node" ? box.rows[0][1] : box.title);
    box.text = [box.title, ...box.details.flatMap(([, lines]) => lines)].join("\n").toLowerCase();
  }
  Object.assign(graph, layOut(graph.boxes));
}

function drawBox(parent, box, at) {
  const { width, height } = box;
  box.element = make(parent, "g", {
    class: `box ${box.role}${box.heat > 0.68 ? " hot" : ""}`,
    transform: `translate(${box.x - width / 2},${box.y - height / 2})`,
    "data-at": at,
  });
  make(box.element, "rect", { class: "frame", width, height, rx: 5 });
  const band = { class: "band", x: 0.5, y: 0.5, width: width - 1, height: HEAD - 1, rx: 4.5, fill: colour(box.heat) };
  make(box.element, "rect", band);
  const title = clipped(box.title, width - 16 - 7 * box.note.length, "600 12px");
  make(box.element, "text", { class: "head", x: 8, y: 15 }, title);
  make(box.element, "text", { class: "note", x: width - 8, y: 15 }, box.note);
  box.shown.forEach(([operator, name], row) => {
    const y = HEAD + ROW * (row + 1) - 1;
    const left = clipped(operator, name ? width / 2 : width - 16);
    make(box.element, "text", { x: 8, y }, left);
    const room = width - 24 - ruler.measureText(left).width;
    make(box.element, "text", { class: "name", x: width - 8, y }, clipped(name, room));
  });
}

function show(graph) {
  if (!graph.edges) prepare(graph);
  canvas.replaceChildren();
  const svg = make(canvas, "svg", { viewBox: `${-graph.width / 2} 0 ${graph.width} ${graph.height}` });
  for (const edge of graph.edges) {
    edge.element = make(svg, "path", { class: edge.far ? "edge far" : "edge", d: pathOf(edge, graph.boxes, false) });
  }
  graph.boxes.forEach((box, at) => drawBox(svg, box, at));
  Object.assign(state, { graph, svg, chosen: null });
  byId("measure").textContent = `Colour: ${graph.measure}`;
  byId("most").textContent = heaviest()[0]?.note ?? "";
  zoom(1);
  canvas.scrollTo((graph.boxes[0]?.x ?? 0) + (graph.width - canvas.clientWidth) / 2, 0);
  search();
  choose(null);
}

function heaviest() {
  return state.graph.boxes.filter((box) => box.weight).sort((a, b) => b.weight - a.weight);
}

// Keeps the point at (x, y) of the window where it is.
function zoom(scale, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const { graph, svg } = state;
  const margin = () => Math.max((canvas.clientWidth - graph.width * state.scale) / 2, 0);
  const [atX, atY] = [(canvas.scrollLeft + x - margin()) / state.scale, (canvas.scrollTop + y) / state.scale];
  state.scale = Math.max(0.05, Math.min(scale, 3));
  svg.setAttribute("width", graph.width * state.scale);
  svg.setAttribute("height", graph.height * state.scale);
  canvas.scrollTo(atX * state.scale + margin() - x, atY * state.scale - y);
  drawStrip();
}

function drawStrip() {
  const strip = byId("strip");
  const pen = strip.getContext("2d");
  [strip.width, strip.height] = [strip.clientWidth, strip.clientHeight];
  const unit = strip.height / Math.max(state.graph.height, canvas.clientHeight / state.scale);
  for (const box of [...heaviest().reverse(), ...state.matches]) {
    const found = state.matches.length && box.element.classList.contains("found");
    const length = found ? strip.width : Math.max(box.heat * strip.width, 2);
    pen.fillStyle = found ? "#1c5fd6" : colour(Math.max(box.heat, 0.2));
    pen.fillRect(0, box.y * unit - 1, length, 2);
  }
  pen.strokeStyle = "#1c2330";
  const [top, seen] = [canvas.scrollTop, canvas.clientHeight].map((pixels) => pixels / state.scale * unit);
  pen.strokeRect(0.5, top, strip.width - 1, Math.max(seen, 4));
}

function describe(pairs) {
  for (const [label, lines] of pairs) {
    make(byId("details"), "h3", {}, label);
    for (const line of lines) make(byId("details"), "p", {}, line);
  }
}

function choose(box, travel = false) {
  const { graph } = state;
  const details = byId("details");
  state.chosen?.element.classList.remove("chosen");
  state.chosen = box;
  const at = graph.boxes.indexOf(box);
  for (const edge of graph.edges) {
    const lit = edge.from === at || edge.to === at;
    if (lit !== edge.element.classList.contains("lit")) edge.element.setAttribute("d", pathOf(edge, graph.boxes, lit));
    edge.element.classList.toggle("lit", lit);
  }
  for (const item of byId("list").querySelectorAll("button")) item.toggleAttribute("aria-current", item.box === box);
  details.replaceChildren();
  if (!box) return describe([...graph.facts, ...data.facts]);
  box.element.classList.add("chosen");
  describe(box.details);
  const neighbours = [["Comes after", box.after], ["Comes before", graph.edges.filter((e) => e.from === at).map((e) => e.to)]];
  for (const [label, places] of neighbours.filter(([, places]) => places.length)) {
    make(details, "h3", {}, label);
    for (const other of places.map((place) => graph.boxes[place])) {
      make(make(details, "p"), "button", {}, other.label).onclick = () => choose(other, true);
    }
  }
  make(details, "button", {}, "Back to the summary").onclick = () => choose(null);
  if (!travel) return;
  if (state.scale < 0.6) zoom(1);
  canvas.scrollTo((box.x + graph.width / 2) * state.scale - canvas.clientWidth / 2, box.y * state.scale - canvas.clientHeight / 2);
}

function listed(title, note, label, box = null) {
  const item = make(make(byId("list"), "li"), "button");
  make(item, "b", {}, title);
  make(item, "span", {}, note);
  make(item, "small", {}, label);
  Object.assign(item, { box, disabled: !box, onclick: () => choose(box, true) });
  if (box) item.style.borderLeftColor = colour(box.heat);
}

function search() {
  const { graph, svg } = state;
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (text) => words.length > 0 && words.every((word) => text.includes(word));
  // Boxes that are named so come before those that only mention it.
  const named = (box) => has(box.rows.flat().join(" ").toLowerCase());
  state.matches = graph.boxes.filter((box) => has(box.text)).sort((a, b) => named(b) - named(a));
  const others = graph.elsewhere.filter((pair) => has(pair.join(" ").toLowerCase()));
  const found = new Set(state.matches);
  svg.classList.toggle("searching", words.length > 0);
  for (const box of graph.boxes) box.element.classList.toggle("found", found.has(box));
  const count = state.matches.length + others.length;
  const cut = Math.max(state.matches.length, others.length) > MOST_LISTED ? ", not all listed" : "";
  byId("heading").textContent = words.length ? `${count} found${cut}` : graph.ranking;
  byId("list").replaceChildren();
  for (const box of (words.length ? state.matches : heaviest()).slice(0, MOST_LISTED)) listed(box.title, box.note, box.label, box);
  for (const [operator, name] of others.slice(0, MOST_LISTED)) listed(operator, "", `${name}: ${graph.why_elsewhere}`);
  drawStrip();
}

function listen() {
  let drag = null;
  canvas.onpointerdown = (event) => { drag = event.pointerType === "mouse" ? { moved: 0 } : null; };
  canvas.onpointermove = (event) => {
    if (!drag || event.buttons !== 1) return;
    drag.moved += Math.abs(event.movementX) + Math.abs(event.movementY);
    canvas.scrollBy(-event.movementX, -event.movementY);
  };
  canvas.onclick = (event) => {
    if (!(drag?.moved > 4)) choose(state.graph.boxes[event.target.closest(".box")?.dataset.at] ?? null);
  };
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const frame = canvas.getBoundingClientRect();
    const factor = Math.exp(-Math.max(-40, Math.min(event.deltaY, 40)) / 200);
    zoom(state.scale * factor, event.clientX - frame.left, event.clientY - frame.top);
  }, { passive: false });
  canvas.onscroll = window.onresize = drawStrip;
  byId("strip").onpointerdown = byId("strip").onpointermove = (event) => {
    const place = event.offsetY / event.target.clientHeight;
    if (event.buttons === 1) canvas.scrollTop = place * canvas.scrollHeight - canvas.clientHeight / 2;
  };
  byId("in").onclick = () => zoom(state.scale * 1.4);
  byId("out").onclick = () => zoom(state.scale / 1.4);
  byId("fit").onclick = () => zoom(Math.min(canvas.clientWidth / state.graph.width, 1));
  byId("which").onchange = (event) => show(data.graphs[event.target.selectedIndex]);
  byId("search").oninput = search;
  document.onkeydown = (event) => {
    const { matches, chosen } = state;
    const typing = event.target === byId("search");
    if (event.key === "Enter" && typing && matches.length) choose(matches[(matches.indexOf(chosen) + 1) % matches.length], true);
    if (event.key === "Escape" && !typing) choose(null);
    if (event.key === "/" && !typing) {
      event.preventDefault();
      byId("search").select();
    }
  };
}

document.title = `${data.title} \u00b7 tactica`;
byId("title").textContent = data.title;
byId("ramp").style.background = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(colour)})`;
for (const graph of data.graphs) make(byId("which"), "option", {}, graph.title);
byId("which").hidden = data.graphs.length < 2;
if (data.graphs.length) {
  listen();
  show(data.graphs[0]);
} else {
  describe(data.facts);
}
