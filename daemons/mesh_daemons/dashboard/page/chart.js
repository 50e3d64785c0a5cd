// Line charts. A series is {name, tone, points}, and a point whose y is not a number is a gap.

import { h } from "./dom.js";
import { clock, figure } from "./format.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const SIDE = 1000; // Of the drawing, which is stretched to fit.

export function chart(
  series,
  { label, formatX = clock, formatY = figure, top, fromZero = true, binary },
) {
  const points = series.flatMap((each) => each.points).filter(([, y]) => Number.isFinite(y));
  if (!points.length) return h(".chart.bare", "No samples yet");
  const [xs, ys] = [points.map(([x]) => x), points.map(([, y]) => y)];
  const [left, right] = [Math.min(...xs), Math.max(...xs)];
  const ticks = ticksFor(fromZero ? 0 : Math.min(...ys), Math.max(top ?? -Infinity, ...ys), binary);
  const across = (x) => (right > left ? (x - left) / (right - left) : 0.5);
  const down = (y) => (ticks.at(-1) - y) / (ticks.at(-1) - ticks[0]);
  const place = ([x, y]) => `${(across(x) * SIDE).toFixed(1)} ${(down(y) * SIDE).toFixed(1)}`;

  function onpointermove(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const pointed = left + ((event.clientX - box.left) / box.width) * (right - left);
    const x = xs.reduce((a, b) => (Math.abs(b - pointed) < Math.abs(a - pointed) ? b : a));
    event.currentTarget.style.setProperty("--at", `${across(x) * 100}%`);
    const valueOf = (each) => each.points.find((point) => point[0] === x)?.[1];
    const line = (each) => h(".spread", key(each), h("b", formatY(valueOf(each))));
    showTooltip(event, h(".faint", formatX(x)), series.map(line));
  }

  const drawing = { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" };
  return h(
    ".chart",
    { role: "img", "aria-label": label },
    h(
      ".y",
      ticks.toReversed().map((tick) => h("span", formatY(tick))),
    ),
    h(
      ".plot",
      { onpointermove, onpointerleave: hideTooltip },
      h(
        "svg",
        drawing,
        ticks.map((tick) => h("path.rule", { d: `M0 ${down(tick) * SIDE}H${SIDE}` })),
        series.toReversed().map((each) => curve(each, place, fromZero)),
      ),
    ),
    h(
      ".x",
      [...new Set([left, right])].map((x) => h("span", formatX(x))),
    ),
  );
}

export const key = ({ name, tone }) => h("span.key", { class: tone }, name);

function curve({ points, tone }, place, filled) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point[1])) runs.at(-1).push(place(point));
    else runs.push([]);
  }
  const lines = runs.filter((run) => run.length).map((run) => [`M${run.join("L")}h0`, run[0]]);
  const area = lines.map(([line, first]) => `${line}V${SIDE}H${first.split(" ")[0]}z`);
  return h(
    "g",
    { class: tone },
    filled && h("path.area", { d: area.join("") }),
    h("path.line", { d: lines.map(([line]) => line).join("") }),
  );
}

/** Round numbers that span the range. Bytes are round in powers of two. */
function ticksFor(low, high, binary) {
  const rough = (high - low || Math.abs(high) || 3) / 3;
  const base = binary ? 2 : 10;
  const unit = base ** Math.floor(Math.log(rough) / Math.log(base));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough * 0.75);
  const first = Math.floor(low / step);
  const steps = Math.max(Math.ceil(high / step - 1e-9) - first, 1);
  return Array.from({ length: steps + 1 }, (_, at) => (first + at) * step);
}
