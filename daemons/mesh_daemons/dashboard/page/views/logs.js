import { get } from "../api.js";
import { drawn, h } from "../dom.js";
import { clock } from "../format.js";
import { card, choices, empty, filters } from "../widgets.js";

const LINES_KEPT = 3000; // In the page. Then the oldest go.
const COLOUR_CODE = /\x1b\[[0-9;?]*[A-Za-z]/g;
const GAP = {
  text: "Some lines are missing here: they came faster than they were read.",
  stream: 2,
};

let sought = "";

function lineOf({ time, source, pid, stream, text }) {
  const origin = time && h("span.faint", `${clock(time)} ${source ? `${source} ${pid}` : "mesh"}`);
  const line = h(
    "div",
    origin,
    h("span", { class: stream === 2 && "toned warn" }, text.replace(COLOUR_CODE, "")),
  );
  line.hidden = !matches(line);
  return line;
}

const matches = (line) => line.textContent.toLowerCase().includes(sought);

function search(event) {
  sought = event.target.value.toLowerCase();
  for (const line of document.querySelectorAll(".log > div")) line.hidden = !matches(line);
}

export const searchBox = () =>
  h("input", {
    type: "search",
    placeholder: "Filter lines",
    "aria-label": "Filter lines",
    value: sought,
    oninput: search,
  });

/** Adds what has not been shown. It scrolls along only if the reader is at the end. */
export function logPane({ key, unshown }) {
  const draw = (pane) => {
    const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
    pane.append(...unshown.splice(0).map(lineOf));
    while (pane.childElementCount > LINES_KEPT) pane.firstChild.remove();
    if (following) pane.scrollTop = pane.scrollHeight;
  };
  return drawn(".log", key, draw, { role: "log", tabindex: 0 });
}

let readings = 0;

/** What `logPane` needs, after `rows` more have been read. */
export function reading(former, rows) {
  const unshown = [...(former?.unshown ?? []), ...rows].slice(-LINES_KEPT);
  return {
    unshown,
    any: former?.any || rows.length > 0,
    key: former?.key ?? `log ${(readings += 1)}`,
  };
}

export default {
  title: "Logs",
  async load({ query }, former) {
    const log = await get("log", { ...query, cursor: former?.log.cursor });
    return { log, ...reading(former, former && log.lost ? [GAP, ...log.rows] : log.rows) };
  },
  refreshMs: ({ log }) => (log.more ? 50 : 700),
  actions: searchBox,
  render: (data) => [
    filters(choices("stream", { Both: "", stdout: "1", stderr: "2" })),
    card(
      null,
      null,
      data.any
        ? logPane(data)
        : empty(
            "logs",
            "No output yet",
            "What tasks and actors print appears here as they print it.",
          ),
    ),
  ],
};
