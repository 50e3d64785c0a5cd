// Charts of what the cluster, or one node, has been using.

import { chart, key } from "../chart.js";
import { bytes, figure } from "../format.js";
import { body, card } from "../widgets.js";

function over(history, title, lines, options) {
  const series = lines.map(([name, field, tone]) => ({
    name,
    tone,
    points: history.map((s) => [s.time, s[field]]),
  }));
  return card(title, series.map(key), body(chart(series, { label: title, ...options })));
}

export function resourceChart(history) {
  const { cpu_total = 0, gpu_total = 0 } = history.at(-1) ?? {};
  const lines = [
    ["CPUs", "cpu_used", "accent"],
    ...(gpu_total ? [["GPUs", "gpu_used", "good"]] : []),
  ];
  return over(history, "Reserved resources", lines, { top: Math.max(cpu_total, gpu_total) });
}

export function throughputChart(history) {
  const lines = [
    ["Finished", "finished_per_s", "good"],
    ["Failed", "failed_per_s", "bad"],
  ];
  return over(history, "Tasks per second", lines, { formatY: figure });
}

export function memoryChart(history) {
  const lines = [
    ["Machines", "memory_used", "busy"],
    ["Store", "store_used", "warn"],
  ];
  return over(history, "Memory", lines, { formatY: bytes, binary: true });
}

export function storeChart(history) {
  const lines = [
    ["In memory", "store_used", "accent"],
    ["Spilled to disk", "store_spilled", "warn"],
  ];
  return over(history, "Store use", lines, { formatY: bytes, binary: true, top: 3 << 20 });
}
