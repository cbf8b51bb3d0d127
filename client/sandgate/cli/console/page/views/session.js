// One session: its heading and actions, its facts, and a tab for its timeline and one for its files.

import { overviewAddress, sessionAddress } from "../addresses.js";
import { ask, repeat } from "../api.js";
import { button, el, update } from "../dom.js";
import { openFiles } from "./files.js";
import { age, bytes, cores, count, duration, ending, livesOn, MIB, shortId, UNKNOWN } from "../format.js";
import { showConnection, showOutage, showStatus, toast } from "../frame.js";
import { empty, label, meter, panel, stateOf } from "../parts.js";
import { Timeline } from "./timeline.js";

/** `back` is the address of the overview that the reader came from. */
export function openSession(root, id, back, signal) {
  let latest, place, cursor = "0";
  const timeline = new Timeline(), files = openFiles(id, signal);
  const [heading, tabs, side, gone] = [el("div.heading"), el("nav.tabs"), el("aside"), el("div")];
  const dialog = confirmation(id, () => act("delete", {}, () => "The session was deleted."));
  const body = el("section.panel", tabs, timeline.node, files.node);
  const layout = el("div.session", { hidden: true }, heading, body, side, dialog);

  async function act(route, query, outcome) {
    try {
      toast(outcome(await ask(route, { id, ...query }, { method: "POST" })));
    } catch (problem) {
      toast(problem.message);
    }
  }

  // It names the step that the reader sees, so that a late click cannot stop the next one.
  function interrupt() {
    const { generation, last_step } = latest.session;
    const outcome = ({ was_running }) =>
      `Step ${last_step} ${was_running ? "was interrupted" : "had already ended"}.`;
    act("interrupt", { generation, step: last_step }, outcome);
  }

  function draw() {
    if (!latest) return;
    const { status, session } = latest, onFiles = place.tab === "files";
    const tab = (text, name, isCurrent) =>
      el("a", { href: sessionAddress(id, name), "aria-current": isCurrent && "page" }, text);
    update(heading, title(session, back), actions(latest, interrupt, () => dialog.showModal()));
    update(
      tabs,
      tab("Timeline", "", !onFiles),
      tab("Files", "files", onFiles),
      !onFiles && el("button.quiet", { onclick: () => timeline.follow() }, "Follow ↓"),
    );
    update(side, facts(session, Date.parse(status.time)));
    layout.hidden = false;
    timeline.node.hidden = onFiles;
    timeline.setStatus(status);
    files.show(onFiles && place.query, latest);
  }

  async function refresh() {
    latest = await ask("session", { id }, { signal });
    showStatus(latest.status);
    update(gone);
    draw();
    return latest.session.state !== "ended" || livesOn(latest.session.end_reason);
  }

  function onProblem(problem) {
    if (problem.status !== 404) return showOutage(problem);
    showConnection("Live", "good");
    if (latest) {
      // What the page has read stays, since it may be the only account of what happened.
      const { session, status } = latest;
      const end = { state: "ended", end_reason: "unknown", ended: Date.parse(status.time) };
      Object.assign(session, end, { running: false, memory_bytes: null, cpu_cores: null });
      timeline.abandon();
      return draw();
    }
    const reason = "It ended over 15 minutes ago or with its server, or it is another tenant's.";
    const all = el("a", { href: overviewAddress() }, "See all sessions");
    update(gone, el("div.panel", empty("There is no such session", el("p", reason), el("p", all))));
  }

  async function readEvents() {
    const news = await ask("events", { id, cursor }, { signal });
    cursor = news.cursor;
    timeline.add(news);
    files.note(news.events);
    return !news.over;
  }

  document.title = `${shortId(id)} · Sandgate`;
  root.append(gone, layout);
  repeat(signal, refresh, { onProblem });
  // The other loop reports an outage, and also its end.
  repeat(signal, readEvents, { rest: () => 150, onProblem: () => {} });
  return (next) => {
    place = next;
    draw();
  };
}

function title(session, back) {
  return el(
    "div",
    el("a.back", { href: back }, "← Sessions"),
    el("div.title", el("h1.id", session.id), stateOf(session)),
    el("div.labels", session.labels.map(label)),
  );
}

function actions({ status, session }, interrupt, confirm) {
  const isOwn = status.tenant === session.tenant;
  const hint = !isOwn && "Only the session's own tenant can interrupt it.";
  return el(
    "div.actions",
    button(
      "button",
      { disabled: !isOwn || !session.running, title: hint, onclick: interrupt },
      "Interrupt",
    ),
    button("button.danger", { disabled: session.state === "ended", onclick: confirm }, "Delete…"),
  );
}

function confirmation(id, onConfirm) {
  const close = () => dialog.close();
  const confirm = () => {
    close();
    onConfirm();
  };
  const dialog = el(
    "dialog",
    { "aria-labelledby": "question" },
    el("h2", { id: "question" }, "Delete session ", el("span.id", shortId(id)), "?"),
    el("p", "Its sandbox is destroyed at once, with its variables and files. That cannot be undone."),
    el(
      "div.actions",
      el("button", { onclick: close }, "Cancel"),
      el("button.danger.solid", { onclick: confirm }, "Delete session"),
    ),
  );
  return dialog;
}

function network({ mode, hosts } = {}) {
  const names = { NETWORK_MODE_CLOSED: "Closed", NETWORK_MODE_OPEN: "Open" };
  return mode === "NETWORK_MODE_HOSTS" ? hosts.join(", ") : names[mode] ?? UNKNOWN;
}

function facts(session, now) {
  const { usage = {}, limits = {}, memory_bytes, memory_mb } = session;
  const list = (rows) =>
    el(
      "dl.facts",
      Object.entries(rows).map(([name, value]) => value && el("div", el("dt", name), el("dd", value))),
    );
  const limit = memory_mb > 0 && memory_mb * MIB;
  return [
    panel(
      "Use",
      list({
        Memory: [
          bytes(memory_bytes),
          limit && el("span.muted", ` of ${bytes(limit)}`),
          limit && memory_bytes != null && meter("Memory against its limit", memory_bytes, limit),
        ],
        CPU: cores(session.cpu_cores),
        "CPU time": usage.cpu_seconds == null ? UNKNOWN : duration(usage.cpu_seconds),
        Steps: [
          count(session.steps),
          session.failed_steps > 0 && el("span.failures", ` (${count(session.failed_steps)} failed)`),
        ],
        Traffic: `${bytes(usage.bytes_in ?? 0)} in, ${bytes(usage.bytes_out ?? 0)} out`,
      }),
    ),
    panel(
      "Session",
      list({
        Tenant: session.tenant,
        Profile: session.profile,
        Age: age((session.ended ?? now) - session.created),
        Ended: session.state === "ended" && ending(session.end_reason),
        Generation: session.generation,
        Python: session.python_version,
        Timeout: limits.timeout_seconds && `${count(limits.timeout_seconds)} s`,
        Network: network(limits.network),
        Packages: session.packages.join(", "),
      }),
    ),
  ];
}
