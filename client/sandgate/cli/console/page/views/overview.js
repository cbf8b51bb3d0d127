// Every session, with search and filters. Only one page of rows is ever in the document.

import { overviewAddress, sessionAddress } from "../addresses.js";
import { ask, repeat } from "../api.js";
import { button, el, update } from "../dom.js";
import { age, bytes, cores, count, MIB, sentence, shortId } from "../format.js";
import { showStatus, toast } from "../frame.js";
import { empty, label, meter, stateOf } from "../parts.js";
import { caps, cards, profiles } from "./summary.js";

const PAGE_ROWS = 50;
const SHOWN_LABELS = 3;
const STATES = ["running", "idle", "ended"];
const FILTERS = { state: "Any state", tenant: "Any tenant", profile: "Any profile" };
const lived = (session, now) => (session.ended ?? now) - session.created;
// What each column is sorted by.
const COLUMNS = {
  Session: (session) => session.id,
  State: (session) => STATES.indexOf(session.state),
  Tenant: (session) => session.tenant,
  Profile: (session) => session.profile,
  Age: lived,
  Steps: (session) => session.steps,
  Failed: (session) => session.failed_steps,
  Memory: (session) => session.memory_bytes ?? -1,
  CPU: (session) => session.cpu_cores ?? -1,
};
const FIGURES = ["Age", "Steps", "Failed", "Memory", "CPU"];

export function openOverview(root, signal) {
  let latest, chosen = {}, findings = new Map();
  const choose = (change) => {
    chosen = { ...chosen, page: "", ...change };
    history.replaceState(null, "", overviewAddress(chosen));
    drawSessions();
  };
  const search = el("input", {
    type: "search",
    "aria-label": "Search sessions",
    "aria-keyshortcuts": "/",
    placeholder: "Search ids and labels  ( / )",
    oninput: () => choose({ q: search.value }),
  });
  const selects = Object.keys(FILTERS).map((name) =>
    el("select", {
      name,
      "aria-label": sentence(name),
      onchange: ({ target }) => choose({ [name]: target.value }),
    })
  );
  const [top, list, side] = [el("div.cards"), el("div"), el("aside")];
  const tools = el("div.tools", el("h1", "Sessions"), search, selects);
  const layout = el("div.overview", { hidden: true }, top, el("section.panel.sessions", tools, list), side);

  function drawSessions() {
    if (!latest) return;
    const { status, sessions } = latest;
    for (const select of selects) {
      const { name } = select, value = chosen[name] ?? "";
      const values = name === "state" ? STATES : sessions.map((session) => session[name]).sort();
      const options = [...new Set(["", ...values, value])];
      update(
        select,
        options.map((one) => el("option", { value: one, "data-key": one }, one || FILTERS[name])),
      );
      if (select.value !== value) select.value = value;
      select.hidden = name === "tenant" && !status.admin && !value;
    }
    update(list, sessions.length ? table(latest, chosen, choose) : firstSteps(status));
  }

  function drawSide() {
    update(side, profiles(latest.status, findings, check), caps(latest.status));
  }

  async function check() {
    toast("Asking each backend…");
    try {
      findings = new Map(Object.entries(await ask("check", {}, { method: "POST" })));
      toast("The backends have answered.");
    } catch (problem) {
      toast(problem.message);
    }
    drawSide();
  }

  document.title = "Sessions · Sandgate";
  root.append(layout);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
  }, { signal });
  repeat(signal, async () => {
    latest = await ask("overview", {}, { signal });
    showStatus(latest.status);
    update(top, cards(latest.status, latest.sessions));
    drawSide();
    drawSessions();
    layout.hidden = false;
  });
  return ({ query }) => {
    chosen = Object.fromEntries(query);
    search.value = chosen.q ?? "";
    drawSessions();
  };
}

function matching(sessions, chosen) {
  const fold = (text) => text.normalize("NFKC").toLowerCase();
  const terms = fold(chosen.q ?? "").split(/\s+/).filter(Boolean);
  return sessions.filter((session) => {
    if (Object.keys(FILTERS).some((name) => chosen[name] && chosen[name] !== session[name])) return false;
    const { id, tenant, profile, labels } = session;
    const text = terms.length &&
      fold([id, tenant, profile, ...labels.map((pair) => pair.join("="))].join(" "));
    return terms.every((term) => text.includes(term));
  });
}

function sorted(sessions, { sort, down }, now) {
  // Live sessions first, and the newest of those. Rows then keep their places as steps start and end.
  sessions.sort((a, b) => (a.state === "ended") - (b.state === "ended") || b.created - a.created);
  if (!Object.hasOwn(COLUMNS, sort)) return sessions;
  return sessions.sort((a, b) => {
    const [first, second] = [COLUMNS[sort](a, now), COLUMNS[sort](b, now)];
    return ((first > second) - (first < second)) * (down ? -1 : 1);
  });
}

function table({ status, sessions }, chosen, choose) {
  const now = Date.parse(status.time);
  const found = sorted(matching(sessions, chosen), chosen, now);
  if (!found.length) {
    return empty(
      "No session matches",
      el("p", el("a", { href: overviewAddress() }, "Clear the search and filters")),
    );
  }
  const pages = Math.ceil(found.length / PAGE_ROWS);
  const page = Math.min(pages, Math.max(1, parseInt(chosen.page) || 1));
  const first = (page - 1) * PAGE_ROWS, shown = found.slice(first, first + PAGE_ROWS);
  const heading = (name) => {
    const isSorted = chosen.sort === name, isFigure = FIGURES.includes(name);
    const onclick = () => choose({ sort: name, down: (isSorted ? !chosen.down : isFigure) ? "1" : "" });
    const order = isSorted && (chosen.down ? "descending" : "ascending");
    return el(
      isFigure ? "th.number" : "th",
      { scope: "col", "aria-sort": order },
      el("button", { onclick }, name),
    );
  };
  const turn = (text, to) =>
    button("button", { disabled: to < 1 || to > pages, onclick: () => choose({ page: to }) }, text);
  return [
    el(
      "table",
      el("thead", el("tr", Object.keys(COLUMNS).map(heading))),
      el("tbody", shown.map((session) => row(session, now))),
    ),
    el(
      "footer",
      el("span.muted", `${count(first + 1)}–${count(first + shown.length)} of ${count(found.length)}`),
      pages > 1 && [turn("Previous", page - 1), turn("Next", page + 1)],
    ),
  ];
}

function row(session, now) {
  const { id, labels, memory_bytes, memory_mb, failed_steps } = session;
  const more = labels.slice(SHOWN_LABELS).map((pair) => pair.join("="));
  const figure = (name, ...children) => el("td.number", { "data-name": name }, children);
  return el(
    `tr.${session.state}`,
    { "data-key": id },
    el(
      "td.name",
      el("a.id", { href: sessionAddress(id), title: id }, shortId(id)),
      labels.slice(0, SHOWN_LABELS).map(label),
      more.length > 0 && el("span.label", { title: more.join("\n") }, `+${more.length}`),
    ),
    el("td", stateOf(session)),
    el("td", { "data-name": "Tenant" }, session.tenant),
    el("td", { "data-name": "Profile" }, session.profile),
    figure("Age", age(lived(session, now))),
    figure("Steps", count(session.steps)),
    figure("Failed", el(failed_steps ? "span.failures" : "span.muted", count(failed_steps))),
    figure(
      "Memory",
      bytes(memory_bytes),
      memory_bytes != null && memory_mb > 0 &&
        meter("Memory against its limit", memory_bytes, memory_mb * MIB),
    ),
    figure("CPU", cores(session.cpu_cores)),
  );
}

function firstSteps(status) {
  const python = 'from sandgate import Sandbox\n\nwith Sandbox() as box:\n    box.run("print(6 * 7)")';
  return empty(
    "No sessions yet",
    status.shared
      ? [
        el("p", "Set SANDGATE_SERVER and SANDGATE_TOKEN, and then run:"),
        el("pre", 'sandgate run -c "print(6 * 7)"'),
        el("p", "Or, in Python:"),
      ]
      : el("p", "Start one in the program that printed this link:"),
    el("pre", python),
    el("p", "It will appear here at once."),
  );
}
