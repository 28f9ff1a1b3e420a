// The answer of `paceline why`, and the ranks' stacks on request.

import { get, pathOf, poll, steer } from "./api.js";
import { card, draw, fill, h } from "./dom.js";
import { clock, culprit, moment, plural, seconds } from "./format.js";

const code = (text) => h("pre", { tabindex: 0 }, text);
// Advice marks commands and fields with backticks.
const marked = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));

function ranksOf({ ranks }) {
  const runs = [];
  for (const rank of ranks.toSorted((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  const list = runs.map(([low, high]) => (low === high ? low : `${low}–${high}`)).join(", ");
  return `Rank${ranks.length > 1 ? "s" : ""} ${list}`;
}

function stack(group, at) {
  const frames = group.frames.map(({ file, line, function: name, code: source }) =>
    `${file.split("-packages/").at(-1)}:${line} in ${name}${source ? `\n    ${source}` : ""}`);
  return h("details", { open: at === 0 },
    h("summary", {}, `${ranksOf(group)}: ${group.summary}`),
    code(frames.join("\n") || `No stack: ${group.note}`));
}

function explanation(answer, onLogs) {
  const { cause } = answer;
  if (cause.kind === "Healthy") return h("p", {}, "Nothing has gone wrong.");
  const where = [culprit(cause), cause.round && `round ${cause.round}`, cause.time && moment(seconds(cause.time))];
  const others = [
    answer.alike && `${plural(answer.alike, "rank")} failed in the same way`,
    answer.victims && `${plural(answer.victims, "rank")} only lost a peer`,
  ];
  const sections = {
    Others: others.filter(Boolean).join("; "),
    Slow: answer.stragglers.map((each) => each.message).filter((text) => text !== cause.message).join("; "),
    Paceline: answer.action,
    Try: answer.advice,
    Warning: answer.warnings.filter((each) => each.kind !== cause.kind)
      .map((each) => `${each.message}. ${each.advice}`).join(" "),
  };
  return [
    h("p", {}, h("strong", {}, cause.kind), " ", h("span", { class: "muted" }, where.filter(Boolean).join(" · "))),
    h("p", {}, cause.message),
    answer.trace && code(answer.trace),
    answer.stacks.map(stack),
    h("dl", {}, Object.entries(sections).filter(([, text]) => text)
      .map(([title, text]) => [h("dt", {}, title), h("dd", {}, marked(text))])),
    cause.rank != null && h("button", { class: "link", onclick: () => onLogs(cause) }, `Output of rank ${cause.rank}`),
  ];
}

export function whyPanel(job, signal, onLogs) {
  const [text, stacks] = [h("div", { class: "why" }), h("div", { class: "why", "aria-live": "polite" })];
  let gist;

  async function takeStacks() {
    fill(stacks, h("p", { class: "muted" }, "Asking the ranks…"));
    try {
      const { time, groups, unanswered } = await steer(job, "stacks");
      fill(stacks, h("h3", {}, `Stacks at ${clock(seconds(time))}`), groups.map(stack),
        unanswered.length > 0 && h("p", { class: "problem" }, `No stacks from ${unanswered.join(", ")}`));
    } catch (error) {
      fill(stacks, h("p", { class: "problem" }, error.message));
    }
  }

  const button = h("button", { onclick: takeStacks, title: "What every rank is doing now" }, "Take stacks");
  const refresh = poll(signal, 5000, async () => {
    const answer = await get(`${pathOf(job)}/why`, { uid: job.uid });
    draw(text, { ...answer, message: null }, () => explanation(answer, onLogs));
  });

  function update({ phase, reason, message, round, counts, active }) {
    button.hidden = !active;
    const before = gist;
    gist = JSON.stringify([phase, reason, message, round, counts]);
    if (before && before !== gist) refresh();
  }
  return { element: card("Why", button, text, stacks), update };
}
