import { all } from "../api.js";
import { h } from "../dom.js";
import { bytes, count } from "../format.js";
import { card, empty, idLink, meter, paged, table } from "../widgets.js";
import { storeChart } from "./usage.js";

const STORES = 10; // On a page.

const STORE_COLUMNS = {
  Node: (store) => idLink("nodes", store.node_id),
  "In memory.prose": (store) => meter(store.used, store.capacity, bytes, true),
  "Spilled.number": (store) => bytes(store.spilled),
};
const HOLDER_COLUMNS = {
  "Holder.name": (row) => row.holder,
  Node: (row) => idLink("nodes", row.node_id),
  Job: (row) => idLink("jobs", row.job_id),
  "Objects.number": (row) => count(row.objects),
  "Size.number": (row) => bytes(row.bytes),
};
const OBJECT_COLUMNS = {
  Object: (row) => h("span.mono", row.object_id),
  "Held by.name": (row) => row.holder,
  Node: (row) => idLink("nodes", row.node_id),
  Kept: (row) => (row.in_store ? "In a store" : "Inline"),
  "Size.number": (row) => bytes(row.object_size),
};

export default {
  title: "Object store",
  load: ({ query: { offset } }) =>
    all({ memory: { offset, limit: STORES }, history: { seconds: 900 } }),
  refreshMs: () => 5000, // Every node goes through all of its objects to answer.
  render: ({ memory: { stores, holders, largest }, history }) => [
    h(
      ".grid.wide",
      storeChart(history),
      card(
        "Stores, fullest first",
        null,
        paged(stores, (rows) => table(STORE_COLUMNS, rows), null, STORES),
      ),
    ),
    holders.length
      ? [
          card("Who holds the most", null, table(HOLDER_COLUMNS, holders)),
          card("Largest objects", null, table(OBJECT_COLUMNS, largest)),
        ]
      : card(
          null,
          null,
          empty(
            "store",
            "Nobody holds an object",
            "A value is kept for as long as a ref to it is.",
          ),
        ),
  ],
};
