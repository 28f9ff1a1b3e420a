// A job's output, by rank and round. It follows the end unless the reader has scrolled away.

import { get, pathOf, poll } from "./api.js";
import { card, draw, fill, h, setText } from "./dom.js";
import { clock } from "./format.js";

const KEPT_LINES = 1000;
const COLOURS = 6;

const nameOf = (source) => (source.startsWith("@") ? source.slice(1) : `rank ${source}`);

function line({ time, round, replica, source, text }) {
  const colour = source.startsWith("@") ? "muted" : `voice-${Number(source) % COLOURS}`;
  return h("div", { class: "line" },
    h("time", {}, clock(time)),
    h("span", { class: `voice ${colour}`, title: `${replica}, round ${round}` }, nameOf(source)),
    h("span", { class: "text" }, text));
}

function offer(select, all, values, name) {
  const chosen = select.dataset.chosen ?? "";
  const listed = [...new Set(["", ...values.map(String), chosen])];
  draw(select, listed, () => listed.map((value) => h("option", { value }, value ? name(value) : all)));
  if (select.value !== chosen) select.value = chosen;
}

export function logsPanel(job, signal) {
  let cursor = "";
  let generation = 0; // of the choice, so that the answer to an earlier one is dropped
  const choose = (event) => {
    event.target.dataset.chosen = event.target.value;
    again();
  };
  const source = h("select", { "aria-label": "Rank", onchange: choose });
  const round = h("select", { "aria-label": "Round", onchange: choose });
  const search = h("input", { type: "search", "aria-label": "Search the logs", placeholder: "Search", oninput: again });
  const [lines, unended, state] = [h("div"), h("div"), h("p", { class: "muted" })];
  const screen = h("div", { class: "screen", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" },
    lines, unended, state);
  const follow = h("button", { hidden: true, onclick: () => { toEnd(); refresh(); } }, "Follow");
  let top = 0;

  function toEnd() {
    screen.scrollTop = screen.scrollHeight;
    top = screen.scrollTop;
    follow.hidden = true;
  }

  // Only scrolling up stops the following. The end also leaves the view when lines wrap anew.
  function noteScroll() {
    if (screen.scrollHeight - screen.scrollTop - screen.clientHeight < 4) follow.hidden = true;
    else if (screen.scrollTop < top) follow.hidden = false;
    top = screen.scrollTop;
  }
  screen.addEventListener("scroll", noteScroll);

  function again() {
    cursor = "";
    generation += 1;
    refresh();
  }

  const refresh = poll(signal, 1000, async () => {
    const asked = generation;
    const answer = await get(`${pathOf(job)}/logs`, {
      uid: job.uid, since: cursor, text: search.value,
      source: source.dataset.chosen ?? "", round: round.dataset.chosen ?? "",
    });
    if (asked !== generation) return 0;
    offer(source, "All ranks", answer.sources, nameOf);
    offer(round, "All rounds", answer.rounds, (number) => `round ${number}`);
    noteScroll();
    // New lines would push out the ones being read. The cursor stays, so they come later.
    if (cursor && !follow.hidden) return undefined;
    cursor = answer.cursor;
    if (answer.whole) fill(lines);
    lines.append(...answer.lines.map(line));
    for (let extra = lines.childElementCount - KEPT_LINES; extra > 0; extra--) lines.firstChild.remove();
    draw(unended, answer.unended, (all) => all.map(line));
    const isEmpty = !lines.firstChild && !unended.firstChild;
    const isFiltered = search.value || source.value || round.value;
    setText(state, answer.behind ? "Loading more…" : !isEmpty ? "" : isFiltered ? "No line matches." : "No output yet.");
    toEnd();
    return answer.behind ? 0 : undefined;
  });

  function show(incident) {
    source.dataset.chosen = incident.rank ?? "";
    round.dataset.chosen = incident.round || "";
    search.value = "";
    again();
    screen.focus();
  }

  const element = card("Logs", h("div", { class: "tools" }, follow, source, round, search), screen);
  return { element, show };
}
