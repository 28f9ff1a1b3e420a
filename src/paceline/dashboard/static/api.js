// Requests to the server, and the loops that keep a page up to date.

import { setText } from "./dom.js";

const KEY = "paceline-token";
const TIMEOUT_MS = 30000;
const troubles = new Map();

// Out of the address bar, where it would end up in screenshots and shared links.
const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.setItem(KEY, given);
  history.replaceState(null, "", location.pathname + location.hash);
}

async function request(path, options) {
  const headers = { Authorization: `Bearer ${localStorage.getItem(KEY)}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("paceline dashboard does not answer; check that it is still running");
  });
  const body = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

export const get = (path, query = {}) =>
  request(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });

export const pathOf = ({ namespace, name }) =>
  `jobs/${encodeURIComponent(namespace)}/${encodeURIComponent(name)}`;

export const steer = (job, verb, details = {}) =>
  request(pathOf(job), { method: "POST", body: JSON.stringify({ uid: job.uid, verb, ...details }) });

function report(source, error) {
  if (error) troubles.set(source, error);
  else troubles.delete(source);
  const [first] = troubles.values();
  const lead = first?.status === 401 ? "This page needs its token" : "This may be out of date";
  const banner = document.getElementById("trouble");
  setText(banner, first ? `${lead}: ${first.message}` : "");
  banner.hidden = !first;
  setText(document.getElementById("link"), first ? "Not live" : "Live");
  document.body.classList.toggle("stale", Boolean(first));
}

// Calls `step` again and again until `signal` aborts; `step` may return the pause that it wants.
// Short requests leave the browser's few connections free, however many tabs are open. A hidden
// tab asks nothing, and a slow server is asked less often. Returns a function that asks at once.
export function poll(signal, usualPause, step) {
  let wake = () => {};
  let isHurried = false;
  const hurry = () => {
    isHurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  signal.addEventListener("abort", hurry);
  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      let pause;
      isHurried = false;
      try {
        if (!document.hidden) {
          pause = await step();
          report(step, null);
        }
      } catch (error) {
        report(step, error.status === 404 ? null : error); // the job's page says that it has gone
      }
      pause ??= Math.max(usualPause, Math.min(3 * (performance.now() - began), 5000));
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, isHurried ? 0 : pause);
      });
    }
    report(step, null);
  })();
  return hurry;
}
