// Commands that were submitted to run on the cluster, and their own output.

import { all, get } from "../api.js";
import { h } from "../dom.js";
import { moment } from "../format.js";
import { badge, body, card, empty, facts, idLink, link, notice, paged, table } from "../widgets.js";
import { took } from "./jobs.js";
import { logPane, reading, searchBox } from "./logs.js";

const LONGEST_LINE = 100_000; // Characters. What has no end of line by then is shown without one.

const columns = (now) => ({
  "Command.name": (job) => link(job.entrypoint, "submitted/output", { id: job.submission_id }),
  Status: (job) => badge(job.status),
  "Id.name": (job) => h("span.mono", job.submission_id),
  Job: (job) => idLink("jobs", job.job_id),
  Submitted: (job) => moment(job.start_time / 1000),
  "Took.number": (job) => took(job, now),
});

const detail = {
  title: "Submitted job",
  async load({ query: { id } }, former) {
    const job = await get("submission", { id, offset: former?.job.log.offset });
    const lines = `${former?.unfinished ?? ""}${job.log.text}`.split("\n");
    const isWhole = lines.at(-1).length > (job.log.ended ? 0 : LONGEST_LINE);
    const unfinished = isWhole ? "" : lines.pop();
    return {
      job,
      unfinished,
      ...reading(
        former,
        lines.map((text) => ({ text })),
      ),
    };
  },
  heading: ({ job }) => job.submission_id,
  actions: searchBox,
  refreshMs: ({ job }) => (job.log.more ? 50 : 1000),
  render(data, _, { now }) {
    const { job } = data;
    const known = facts({
      Status: badge(job.status),
      Job: idLink("jobs", job.job_id),
      Node: idLink("nodes", job.driver_node_id),
      Submitted: moment(job.start_time / 1000),
      Took: took(job, now),
      "Exit code": job.driver_exit_code,
    });
    const tone = { PENDING: "warn", FAILED: "bad" }[job.status];
    return [
      h(".notices", tone && notice(tone, job.message)),
      card(null, null, body(h("pre", job.entrypoint), known)),
      card(
        "Output",
        null,
        data.any
          ? logPane(data)
          : empty("logs", "No output yet", "What the command prints appears here."),
      ),
    ];
  },
};

const none = () =>
  empty("submitted", "No submitted jobs", [
    "Run a command on the cluster with ",
    h("code", "mesh job submit"),
    ".",
  ]);

export default {
  title: "Submitted",
  detail,
  load: ({ query }) => all({ submissions: query }),
  render: ({ submissions }, _, { now }) =>
    card(
      null,
      null,
      paged(submissions, (rows) => table(columns(now), rows), none()),
    ),
};
