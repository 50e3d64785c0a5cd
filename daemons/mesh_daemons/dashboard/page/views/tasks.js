import { all } from "../api.js";
import { h } from "../dom.js";
import { amounts, duration, moment } from "../format.js";
import {
  badge,
  body,
  button,
  card,
  choices,
  empty,
  facts,
  filters,
  idLink,
  link,
  notice,
  paged,
  table,
} from "../widgets.js";

const STATES = {
  PENDING_ARGS_AVAIL: "Waiting for arguments",
  PENDING_NODE_ASSIGNMENT: "Waiting",
  SUBMITTED_TO_WORKER: "Queued at a worker",
};
const KINDS = {
  NORMAL_TASK: "Task",
  ACTOR_TASK: "Actor's call",
  ACTOR_CREATION_TASK: "Actor's constructor",
};

const state = (task) =>
  /CANCEL/.test(task.error_type ?? "") ? badge("CANCELLED") : badge(task.state, STATES[task.state]);

function took({ start_time_ms: start, end_time_ms: end, state }, now) {
  if (!start || !(end || state === "RUNNING")) return null;
  return duration((end ? end - start : now * 1000 - start) / 1000);
}

export function taskTable(rows, now) {
  const columns = {
    "Name.name": (task) => link(task.name, `tasks/${task.task_id}`),
    State: state,
    Id: (task) => idLink("tasks", task.task_id),
    Job: (task) => idLink("jobs", task.job_id),
    Node: (task) => idLink("nodes", task.node_id),
    Started: (task) => moment(task.start_time_ms / 1000),
    "Took.number": (task) => took(task, now),
  };
  return table(columns, rows);
}

function traceback(text) {
  const isRaised = (line) => /^[\w.]*(Error|Exception|Interrupt|Exit)\b/.test(line);
  return h(
    "pre",
    text
      .trimEnd()
      .split("\n")
      .map((line) => h("span", { class: isRaised(line) && "raised" }, `${line}\n`)),
  );
}

const detail = {
  title: "Task",
  load: ({ id }) => all({ task: { id } }),
  heading: ({ task }) => task?.name,
  actions: ({ task }) =>
    task && [
      button("tasks", "Children", "tasks", { parent_task_id: task.task_id }),
      task.start_time_ms > 0 && button("logs", "Log", "logs", { task_id: task.task_id }),
    ],
  render({ task }, _, { now }) {
    if (!task)
      return card(
        null,
        null,
        empty(
          "search",
          "This task is not known",
          "Nodes keep only their latest tasks, and only while they live.",
        ),
      );
    const known = facts({
      State: state(task),
      Kind: KINDS[task.type],
      Job: idLink("jobs", task.job_id),
      Actor: idLink("actors", task.actor_id),
      Parent: idLink("tasks", task.parent_task_id),
      Node: idLink("nodes", task.node_id),
      Process: task.worker_pid || null,
      Needs: amounts(task.required_resources),
      Attempt: task.attempt_number + 1,
      Started: moment(task.start_time_ms / 1000),
      Took: took(task, now),
      Id: h("span.mono", task.task_id),
    });
    return [
      task.why && notice(task.state === "RUNNING" ? "busy" : "warn", task.why),
      card(null, null, body(known)),
      task.error_message && card("Traceback", null, body(traceback(task.error_message))),
    ];
  },
};

export default {
  title: "Tasks",
  detail,
  load: ({ query }) => all({ tasks: query }),
  render: ({ tasks }, _, { now }) => [
    filters(
      choices("state", {
        All: "",
        Running: "RUNNING",
        Waiting: "WAITING",
        Finished: "FINISHED",
        Failed: "FAILED",
      }),
    ),
    card(
      null,
      null,
      paged(
        tasks,
        (rows) => taskTable(rows, now),
        empty("tasks", "No tasks", "Unfinished tasks and each node's latest appear here."),
      ),
    ),
  ],
};
