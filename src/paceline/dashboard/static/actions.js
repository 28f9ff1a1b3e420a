// The buttons that steer a job. What cannot be undone, or needs a number, asks first.

import { steer } from "./api.js";
import { fill, h, toast } from "./dom.js";
import { isFinal } from "./format.js";

// The dialog stays open with the server's words if `act` is refused.
function ask(title, fields, verb, act) {
  const problem = h("p", { class: "problem", role: "alert" });
  const confirm = h("button", { class: verb === "Delete" ? "primary danger" : "primary" }, verb);
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act();
      dialog.close();
    } catch (error) {
      if (dialog.open) problem.textContent = error.message;
      else toast(error.message);
      confirm.disabled = false;
    }
  }
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() },
    h("form", { onsubmit }, h("h2", {}, title), fields, problem,
      h("footer", {}, h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"), confirm)));
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

const elastic = (job) => job.roles.filter((role) => role.least < role.most);

function whyNotScale(job) {
  if (job.autoscale) return "The scheduler picks its size, since it has autoscale: true";
  return elastic(job).length ? "" : "Its size is fixed; minReplicas and maxReplicas make it elastic";
}

function askToScale(job, refresh) {
  const roles = elastic(job);
  const role = h("select", { onchange: show }, roles.map(({ name }) => h("option", {}, name)));
  const replicas = h("input", { type: "number", required: true, autofocus: true });
  const hint = h("p", { class: "muted" });
  function show() {
    const { least, most, desired } = roles[role.selectedIndex];
    Object.assign(replicas, { min: least, max: most, value: desired });
    fill(hint, `From ${least} to ${most}. Training continues until new replicas are warm.`);
  }
  show();
  const fields = [roles.length > 1 && h("label", {}, "Role", role), h("label", {}, "Replicas", replicas), hint];
  ask(`Scale ${job.name}`, fields, "Scale", async () => {
    const size = replicas.valueAsNumber;
    const { shortfall } = await steer(job, "scale", { role: role.value, replicas: size });
    toast(`${job.name} scaled to ${size}${shortfall && `; the resize must wait: ${shortfall}`}`);
    refresh();
  });
}

export function actionsBar(refresh) {
  let job;
  async function tell(target, verb, done) {
    await steer(target, verb);
    toast(`${target.name} ${done}`);
    refresh();
  }
  function confirmed(verb, text, done) {
    const [target, here] = [job, location.hash];
    ask(`${verb} ${target.name}?`, h("p", {}, text), verb, async () => {
      await tell(target, verb.toLowerCase(), done);
      if (verb === "Delete" && location.hash === here) location.hash = "#/";
    });
  }
  const button = (title, onclick, kind) => h("button", { onclick, class: kind }, title);
  const scale = button("Scale", () => askToScale(job, refresh));
  const suspend = button("Suspend", () =>
    confirmed("Suspend", "Its ranks stop, and its resources are freed until it is resumed.", "suspended"));
  const resume = button("Resume", () => tell(job, "resume", "resumed").catch((error) => toast(error.message)), "primary");
  const restart = button("Restart", () =>
    confirmed("Restart", "Its ranks stop, and a new round runs the code that is on disk now. It costs no retry.", "restarted"));
  const remove = button("Delete", () =>
    confirmed("Delete", "Its ranks stop, and its logs and history are removed. This cannot be undone.", "deleted"), "danger");
  const element = h("div", { class: "actions" }, scale, suspend, resume, restart, remove);

  function update(latest) {
    job = latest;
    scale.title = whyNotScale(job);
    scale.disabled = Boolean(scale.title);
    scale.hidden = isFinal(job);
    suspend.hidden = restart.hidden = isFinal(job) || job.suspend;
    resume.hidden = isFinal(job) || !job.suspend;
  }
  return { element, update };
}
