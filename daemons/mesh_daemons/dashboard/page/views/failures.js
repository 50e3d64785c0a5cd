import { all } from "../api.js";
import { h } from "../dom.js";
import { moment } from "../format.js";
import { card, empty, filters, idLink, link, paged } from "../widgets.js";

export const noFailures = () =>
  empty(
    "fine",
    "No failures",
    "A task that fails for good appears here, with its traceback.",
    "good",
  );

export function failureList(rows) {
  return rows.map((task) => {
    const where = task.node_id && h("span.faint", " on ", idLink("nodes", task.node_id));
    const when = h("span.faint.small", task.end_time_ms && moment(task.end_time_ms / 1000));
    return h(
      ".entry",
      h(".spread", h("span.cut", h("b", link(task.name, `tasks/${task.task_id}`)), where), when),
      h(".mono.cut.toned.bad", task.error),
    );
  });
}

export default {
  title: "Failures",
  load: ({ query }) => all({ failures: query }),
  render: ({ failures }) => [
    filters(),
    card(null, null, paged(failures, failureList, noFailures())),
  ],
};
