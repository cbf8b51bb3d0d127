// Gathers a session's events into entries: one for each step or command, and one for anything else.

import { el, update } from "../dom.js";
import { drawEntry } from "./entries.js";
import { livesOn } from "../format.js";

// A page may stay open for days.
const KEPT_ENTRIES = 500;
const KEPT_OUTPUT_CHARS = 100_000;
const KEPT_DISPLAYS = 50;
// Within this many pixels of the end, the reader is following.
const FOLLOWING = 60;

export class Timeline {
  #notice = el("div");
  #list = el("ol.timeline");
  node = el("div", this.#notice, this.#list);
  // By key, oldest first. Each entry has its own `node`, so that news redraws only what it is about.
  #entries = new Map();
  #serial = 0;
  #trimmed = false;
  #status;

  setStatus(status) {
    this.#status = status;
    this.#draw([...this.#entries.values()].filter((entry) => entry.open));
  }

  add({ events, missed }) {
    const beyond = this.#list.getBoundingClientRect().bottom - innerHeight;
    const following = scrollY > 0 && Math.abs(beyond) < FOLLOWING && !this.node.hidden;
    const changed = new Set(missed ? [this.#entry({ kind: "missed" })] : []);
    for (const event of events) for (const entry of this.#take(event)) changed.add(entry);
    for (const [key, entry] of this.#entries) {
      if (this.#entries.size <= KEPT_ENTRIES) break;
      this.#entries.delete(key);
      changed.delete(entry);
      entry.node.remove();
      this.#trimmed = true;
    }
    this.#draw(changed);
    if (following && changed.size) this.follow();
  }

  /** Scroll to the latest entry. The page then keeps up with new ones, until the reader scrolls back. */
  follow() {
    this.#list.scrollIntoView({ block: "end" });
  }

  /** No more news will come of what is under way. */
  abandon() {
    this.#draw(this.#close(() => true));
  }

  #draw(entries) {
    const now = this.#status && Date.parse(this.#status.time);
    for (const entry of entries) update(entry.node, drawEntry(entry, now));
    const withheld =
      "This server does not show code, output or charts. Its operator can set telemetry.watch_content.";
    update(
      this.#notice,
      this.#status?.content === false && el("p.notice", withheld),
      this.#trimmed && el("p.notice", `Only the latest ${KEPT_ENTRIES} entries are shown.`),
      !this.#entries.size && el("p.notice", "Waiting for events."),
    );
  }

  #entry(fields, key = this.#serial++) {
    if (!this.#entries.has(key)) {
      this.#entries.set(key, { ...fields, node: this.#list.appendChild(el("li")) });
    }
    return this.#entries.get(key);
  }

  #close(test) {
    const closed = [...this.#entries.values()].filter((entry) => entry.open && test(entry));
    for (const entry of closed) entry.open = false;
    return closed;
  }

  /** Return the entries that the event changed. */
  #take(event) {
    const { kind, time, generation } = event;
    // A client with an output folder looks for new files after each step, and mostly finds none.
    if (kind === null || (event.name === "folder_read" && event.facts?.entries === "0" && !event.failed)) {
      return [];
    }
    if ("step" in event) {
      const step = this.#takeForStep(event);
      // Steps take turns, so an earlier one is over even if the news of its end was lost.
      const earlier = kind === "step_started"
        ? this.#close((one) => one.kind === "step" && one !== step)
        : [];
      return [step, ...earlier];
    }
    if ("command_id" in event) {
      const command = this.#entry(
        { kind: "command", time, generation, output: [] },
        `${generation} command ${event.command_id}`,
      );
      if (kind === "command_output") addOutput(command.output, event);
      else {
        command.open = kind === "command_started";
        command[command.open ? "started" : "ended"] = event;
      }
      return [command];
    }
    const isEnd = kind === "sandbox_lost" || (kind === "session_ended" && !livesOn(event.why));
    return [this.#entry(event), ...(isEnd ? this.#close((entry) => entry.generation <= generation) : [])];
  }

  #takeForStep(event) {
    const { kind, time, generation, step: number } = event;
    const fresh = {
      kind: "step",
      time,
      generation,
      number,
      open: true,
      output: [],
      displays: [],
      tools: new Map(),
    };
    const step = this.#entry(fresh, `${generation} step ${number}`);
    if (kind === "step_started") step.started ??= event;
    else if (kind === "step_output") addOutput(step.output, event);
    else if (kind === "step_display") step.displays = [...step.displays, event].slice(-KEPT_DISPLAYS);
    else if (kind === "tool_started") step.tools.set(event.call_id, event);
    else if (kind === "tool_ended") {
      step.tools.set(event.call_id, { ...event, time: time - event.seconds * 1000 });
    } else if (kind === "step_ended") Object.assign(step, { ended: event, open: false });
    return step;
  }
}

function addOutput(runs, { text, stderr, skipped_chars }) {
  if (Number(skipped_chars)) runs.push({ skipped: Number(skipped_chars), text: "" });
  if (runs.at(-1)?.stderr === stderr) runs.at(-1).text += text;
  else runs.push({ text, stderr });
  let excess = runs.reduce((total, run) => total + run.text.length, 0) - KEPT_OUTPUT_CHARS;
  if (excess <= 0) return;
  let skipped = excess;
  while (runs[0].text.length <= excess) {
    const dropped = runs.shift();
    excess -= dropped.text.length;
    skipped += dropped.skipped ?? 0;
  }
  runs[0].text = runs[0].text.slice(excess);
  runs.unshift({ skipped, text: "" });
}
