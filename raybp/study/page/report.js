"use strict";
// Names reach the page only through textContent, so they stay text.

function showOneViewAtATime() {
  const buttons = [...document.querySelectorAll("nav button")];
  const views = [...document.querySelectorAll(".view")];
  const show = (chosen) => buttons.forEach((button, i) => {
    button.setAttribute("aria-pressed", i === chosen);
    views[i].hidden = i !== chosen;
  });
  buttons.forEach((button, i) => button.addEventListener("click", () => show(i)));
  show(Math.max(0, buttons.findIndex((button) => "winner" in button.dataset)));
}

function add(parent, tag, attributes = {}, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

const place = ({ at }) => [40 + 440 * at[0], 22 + 346 * at[1]];
const strength = (moved) => Math.min(1, Math.max(0, 1 + Math.log10(moved) / 7));

function arrow(parent, from, to, kind) {
  const [[x, y], [toX, toY]] = [place(from), place(to)];
  const tip = Math.max(Math.hypot(toX - x, toY - y) - 6, 12);
  add(parent, "path", {
    class: kind,
    d: `M4 -2.5H${tip - 10}V-7L${tip} 0L${tip - 10} 7V2.5H4Z`,
    transform: `translate(${x} ${y}) rotate(${(Math.atan2(toY - y, toX - x) * 180) / Math.PI})`,
  });
}

class Player {
  constructor(data, first, length) {
    Object.assign(this, { data, length, position: 1 });
    this.root = document.getElementById("player").content.firstElementChild.cloneNode(true);
    this.choice = this.root.querySelector("select");
    data.runs.forEach((run) => add(this.choice, "option", {}, run.label));
    this.choice.selectedIndex = first;
    this.choice.addEventListener("change", () => this.show(this.position));
    document.getElementById("players").append(this.root);
  }

  part(selector) {
    const node = this.root.querySelector(selector);
    node.replaceChildren();
    return node;
  }

  show(position) {
    this.position = position;
    const run = this.data.runs[this.choice.selectedIndex];
    const done = run.steps.slice(0, position);
    const current = run.steps[position - 1];
    this.drawGraph(done, current);
    this.drawStrip(run.steps, position);
    this.describe(run, done, current);
  }

  drawGraph(done, current) {
    const { variables, factors } = this.data;
    const graph = this.part(".graph");
    const lastMove = new Map(done.map(([factor, variable, , moved]) => [`${factor} ${variable}`, moved]));
    factors.forEach((factor, row) => factor.scope.forEach((variable) => {
      const [[x1, y1], [x2, y2]] = [place(factor), place(variables[variable])];
      const moved = lastMove.get(`${row} ${variable}`);
      const look = moved === undefined
        ? { stroke: "#c5ccd6", "stroke-dasharray": "2 3" }
        : { stroke: `hsl(215 22% ${92 - 68 * strength(moved) ** 2}%)` };
      add(graph, "line", { x1, y1, x2, y2, ...look });
    }));
    for (const factor of factors) {
      const [x, y] = place(factor);
      add(add(graph, "rect", { x: x - 4, y: y - 4, width: 8, height: 8 }), "title", {}, factor.name);
    }
    const involved = current ? factors[current[0]].scope : [];
    for (const [id, variable] of variables.entries()) {
      const [cx, cy] = place(variable);
      const letters = [...variable.name];
      const inside = letters.length < 3;
      add(add(graph, "circle", { cx, cy, r: inside ? 10 : 7 }), "title", {}, variable.name);
      const name = letters.length > 13 ? `${letters.slice(0, 12).join("")}…` : variable.name;
      const roomy = inside || variables.length <= 16 || involved.includes(id);
      if (roomy) add(graph, "text", { x: cx, y: cy + (inside ? 3.5 : 19) }, name);
    }
    if (current) {
      const [factor, variable, , , , inputs] = current;
      inputs.forEach(([source]) => arrow(graph, variables[source], factors[factor], "input"));
      arrow(graph, factors[factor], variables[variable], "update");
    }
  }

  drawStrip(steps, position) {
    const strip = this.part(".strip");
    const width = 520 / this.length;
    const bars = steps.map(([, , , moved], i) => `M${i * width} 50v${-50 * strength(moved)}h${width}V50Z`);
    add(strip, "path", { class: "moves", d: bars.join("") });
    add(strip, "rect", { class: "cursor", x: (position - 0.5) * width - 1, width: 2, height: 50 });
  }

  describe(run, done, current) {
    const [caption, table] = [this.part(".caption"), this.part(".values")];
    if (!current) {
      caption.textContent = `This run ended after ${run.steps.length} updates.`;
      return;
    }
    const { variables, factors } = this.data;
    const [factor, variable, shard, moved, values, inputs] = current;
    const target = variables[variable];
    add(add(caption, "b"), "bdi", {}, factors[factor].name);
    caption.append(" → ");
    add(add(caption, "b"), "bdi", {}, target.name);
    caption.append(` moved by ${moved}${run.sharded ? `, on shard ${shard}` : ""}.`);

    const row = (label, states, thousandths, kind) => {
      const line = add(table, "tr", { class: kind });
      add(line, "th", {}, label);
      thousandths.forEach((value, i) =>
        add(line, "td", { style: `--share:${value / 10}%` }, `${states[i]}: ${(value / 1000).toFixed(3)}`));
    };
    for (const [source, sent] of inputs) row(`from ${variables[source].name}`, variables[source].states, sent, "input");
    const before = done.slice(0, -1).findLast((step) => step[0] === factor && step[1] === variable);
    row("before", target.states, before ? before[4] : values.map(() => 1000 / values.length), "update");
    row("after", target.states, values, "update");
  }
}

function replayMessages(data) {
  const [slider, play] = [document.getElementById("step"), document.getElementById("play")];
  const length = Math.max(1, ...data.runs.map((run) => run.steps.length));
  const players = [...new Set([0, data.runs.length - 1])].map((first) => new Player(data, first, length));
  let timer = null;

  function goTo(position) {
    slider.value = position; // The slider keeps it in range.
    document.getElementById("position").textContent = `update ${slider.value} of ${length}`;
    players.forEach((player) => player.show(slider.valueAsNumber));
    if (slider.valueAsNumber === length) setPlaying(false);
  }

  function setPlaying(playing) {
    clearInterval(timer);
    timer = playing ? setInterval(() => goTo(slider.valueAsNumber + 1), 200) : null;
    play.textContent = playing ? "Pause" : "Play";
  }

  slider.max = length;
  slider.addEventListener("input", () => goTo(slider.valueAsNumber));
  document.getElementById("back").addEventListener("click", () => goTo(slider.valueAsNumber - 1));
  document.getElementById("forward").addEventListener("click", () => goTo(slider.valueAsNumber + 1));
  play.addEventListener("click", () => {
    if (slider.valueAsNumber === length) goTo(1);
    setPlaying(timer === null);
  });
  goTo(1);
}

showOneViewAtATime();
const replay = document.getElementById("replay");
if (replay) replayMessages(JSON.parse(replay.textContent));
