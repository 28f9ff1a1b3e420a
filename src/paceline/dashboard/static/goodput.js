// Where a job's time went.

import { card, draw, h } from "./dom.js";
import { exactly, percent } from "./format.js";

export const ACTIVITIES = {
  training: "Training",
  repeated: "Repeated work",
  recovering: "Recovering",
  hanging: "Hanging",
  setup: "Script set-up",
  starting: "Starting",
  queueing: "Queued",
  suspended: "Suspended",
  unrecorded: "Not recorded",
};

export function goodputPanel() {
  const [split, rows, notes] = [h("div", { class: "split", "aria-hidden": "true" }), h("tbody"), h("div")];

  function update({ report }) {
    const { suspendedSeconds: suspended, wallSeconds: wall } = report;
    const times = { ...report.seconds, suspended, queueing: Math.max(report.seconds.queueing - suspended, 0) };
    const parts = Object.keys(ACTIVITIES)
      .filter((name) => times[name] || (name !== "suspended" && name !== "unrecorded"))
      .map((name) => [name, exactly(times[name]), percent(wall ? times[name] / wall : 0)]);
    draw(split, parts, () => parts.map(([name, , width]) => h("span", { class: name, style: { width } })));
    draw(rows, parts, () => parts.map(([name, time, share]) =>
      h("tr", { class: times[name] ? null : "muted" },
        h("th", { scope: "row" }, h("i", { class: `swatch ${name}` }), ACTIVITIES[name]),
        h("td", {}, time), h("td", {}, share))));
    const savings = report.savings.map(({ option, seconds, condition }) =>
      `With ${option}, the job would have saved about ${exactly(seconds)}${condition && `, ${condition}`}.`);
    draw(notes, [...savings, ...report.notes], (all) => all.map((note) => h("p", { class: "note" }, note)));
  }
  return { element: card("Where the time went", null, split, h("table", { class: "parts" }, rows), notes), update };
}
