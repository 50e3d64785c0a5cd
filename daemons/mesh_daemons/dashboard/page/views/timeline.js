// Each worker's tasks against time, on a canvas: there may be ten thousand.

import { all, get } from "../api.js";
import { drawn, h } from "../dom.js";
import { clock, count, duration, plural, words } from "../format.js";
import { icon } from "../icons.js";
import { to } from "../route.js";
import { hideTooltip, showTooltip } from "../tooltip.js";
import { body, card, empty, filters } from "../widgets.js";

const [LABELS, AXIS, TALLEST] = [150, 26, 4000]; // Pixels. Many lanes are made thin to fit.
const COLOURS = ["#7b78ec", "#2fb58a", "#3f9bf0", "#e0a233", "#b872de", "#2db3c4", "#8bb340"];
const [OTHER, FAILED] = ["#8d93ab", "#e8506a"];

/** Bars in lanes, one for each process, and colours for the names that took longest. */
function arrange(rows, now) {
  const bars = rows.map(([id, name, state, node, pid, start, end]) => {
    return {
      id,
      name,
      state,
      start,
      end: end || now * 1000,
      process: `${(node ?? "").slice(0, 8)} · ${pid ?? "?"}`,
    };
  });
  const lanes = [...new Set(bars.map((bar) => bar.process))].sort();
  const laneOf = new Map(lanes.map((lane, at) => [lane, at]));
  const busy = new Map();
  for (const { name, start, end } of bars) busy.set(name, (busy.get(name) ?? 0) + end - start);
  const names = [...busy.keys()]
    .sort((a, b) => busy.get(b) - busy.get(a))
    .slice(0, COLOURS.length)
    .sort();
  const colourOf = (name) => COLOURS[names.indexOf(name)] ?? OTHER;
  for (const bar of bars) {
    bar.lane = laneOf.get(bar.process);
    bar.colour = bar.state === "FAILED" ? FAILED : colourOf(bar.name);
  }
  const whole = [
    Math.min(...bars.map((bar) => bar.start)),
    Math.max(...bars.map((bar) => bar.end)),
  ];
  return {
    bars,
    lanes,
    names,
    colourOf,
    whole,
    pitch: Math.max(Math.min(28, TALLEST / lanes.length), 1),
  };
}

function scaleOf(canvas, plan) {
  const [from, until] = canvas.zoom ?? plan.whole;
  const perMs = (canvas.clientWidth - LABELS) / Math.max(until - from, 0.001);
  return {
    from,
    until,
    xOf: (time) => LABELS + (time - from) * perMs,
    timeOf: (x) => from + (x - LABELS) / perMs,
  };
}

function paint(canvas, plan) {
  const [width, height] = [canvas.clientWidth, AXIS + plan.lanes.length * plan.pitch];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  const [pen, style, scale] = [
    canvas.getContext("2d"),
    getComputedStyle(canvas),
    scaleOf(canvas, plan),
  ];
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: `11px ${style.fontFamily}`, textBaseline: "middle" });
  paintAxes(pen, style, scale, plan, height);
  const gap = Math.min(plan.pitch / 7, 4);
  for (const bar of plan.bars) {
    if (bar.end < scale.from || bar.start > scale.until) continue;
    const left = Math.max(scale.xOf(bar.start), LABELS);
    const [long, top] = [
      Math.min(scale.xOf(bar.end), width) - left,
      AXIS + bar.lane * plan.pitch + gap,
    ];
    pen.fillStyle = bar.colour;
    pen.fillRect(left, top, Math.max(long - 1, 1), plan.pitch - 2 * gap);
    if (plan.pitch > 16 && long > 40 && pen.measureText(bar.name).width < long - 10) {
      pen.fillStyle = "#0d0e14";
      pen.fillText(bar.name, left + 5, top + plan.pitch / 2 - gap);
    }
  }
  if (canvas.dragged) {
    pen.fillStyle = "#7b78ec44";
    pen.fillRect(canvas.dragged[0], 0, canvas.dragged[1] - canvas.dragged[0], height);
  }
}

function paintAxes(pen, style, { from, until, xOf }, { lanes, pitch }, height) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(until - from, 0.01) / 6));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor * 8 >= until - from);
  for (let offset = 0; offset < until - from; offset += step) {
    pen.fillStyle = style.borderColor;
    pen.fillRect(xOf(from + offset), 0, 1, height);
    pen.fillStyle = style.color;
    if (xOf(until) - xOf(from + offset) < 70) continue;
    pen.fillText(
      offset ? `+${duration(offset / 1000)}` : clock(from / 1000),
      xOf(from + offset) + 5,
      9,
    );
  }
  const every = Math.ceil(14 / pitch);
  lanes.forEach((lane, at) => at % every || pen.fillText(lane, 0, AXIS + (at + 0.5) * pitch));
}

function barAt({ target: canvas, offsetX: x, offsetY: y }, plan) {
  const [{ xOf }, lane] = [scaleOf(canvas, plan), Math.floor((y - AXIS) / plan.pitch)];
  return (
    x >= LABELS &&
    plan.bars.find((bar) => bar.lane === lane && xOf(bar.start) - 1 <= x && x <= xOf(bar.end) + 1)
  );
}

function pointing(plan) {
  return {
    onpointerdown({ target: canvas, offsetX: x, pointerId }) {
      canvas.setPointerCapture(pointerId);
      canvas.dragged = [x, x];
    },
    onpointermove(event) {
      const [canvas, bar] = [event.target, barAt(event, plan)];
      if (canvas.dragged) {
        canvas.dragged[1] = event.offsetX;
        paint(canvas, plan);
      }
      if (!bar || canvas.dragged) return hideTooltip();
      const facts = `${words(bar.state)} · ${duration((bar.end - bar.start) / 1000)}`;
      showTooltip(event, h("b", bar.name), h("div", facts), h(".faint", bar.process));
    },
    onpointerup(event) {
      const [canvas, bar] = [event.target, barAt(event, plan)];
      const ends = (canvas.dragged ?? [0, 0]).toSorted((a, b) => a - b);
      canvas.dragged = null;
      if (ends[1] - ends[0] > 4) canvas.zoom = ends.map(scaleOf(canvas, plan).timeOf);
      else if (bar) location.hash = to(`tasks/${bar.id}`);
      paint(canvas, plan);
    },
    onpointerleave: hideTooltip,
  };
}

function zoomOut() {
  const canvas = document.querySelector(".timeline");
  canvas.zoom = null;
  canvas.draw(canvas);
}

async function download(event, job_id) {
  const button = event.currentTarget;
  try {
    const href = URL.createObjectURL(new Blob([JSON.stringify(await get("trace", { job_id }))]));
    h("a", { href, download: "mesh-timeline.json" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    showTooltip(event, error.message);
    button.addEventListener("pointerleave", hideTooltip, { once: true });
  }
}

export default {
  title: "Timeline",
  load: ({ query }) => all({ timeline: query }),
  refreshMs: ({ timeline }) => 2000 + timeline.rows.length,
  actions: ({ timeline }, { query }) =>
    timeline.rows.length > 0 && [
      h("button", { onclick: zoomOut }, icon("search"), "Zoom out"),
      h(
        "button",
        { onclick: (event) => download(event, query.job_id) },
        icon("timeline"),
        "Download for Perfetto",
      ),
    ],
  render({ timeline: { rows, most } }, { query }, { now }) {
    if (!rows.length)
      return [
        filters(),
        card(
          null,
          null,
          empty(
            "timeline",
            "Nothing has run yet",
            "Each worker's tasks are drawn here against time.",
          ),
        ),
      ];
    const plan = arrange(rows, now);
    const legend = [
      ...plan.names.map((name) => [name, plan.colourOf(name)]),
      ["Others", OTHER],
      ["Failed", FAILED],
    ];
    const keys = legend.map(([name, colour]) =>
      h("span.key.name", { style: { "--tone": colour } }, name),
    );
    const title =
      rows.length < most ? plural(rows.length, "task") : `The newest ${count(most)} tasks`;
    const about = { ...pointing(plan), role: "img", "aria-label": `Timeline: ${title}` };
    const canvas = drawn(
      "canvas.timeline",
      `timeline ${query.job_id}`,
      (live) => paint(live, plan),
      about,
    );
    const hint = h("span.faint", "Drag to zoom. Click a task to open it.");
    return [filters(), card(title, hint, body(h(".row", keys), canvas))];
  },
};
