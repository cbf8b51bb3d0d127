// The overview's figures: charts of recent activity, the profiles, and use against caps.

import { overviewAddress } from "../addresses.js";
import { el } from "../dom.js";
import { bytes, clock, cores, count, duration, MIB, plural, sum, UNKNOWN } from "../format.js";
import { meter, panel } from "../parts.js";

// Of the server's spans of 10 seconds. Thinner bars would be hard to see and to point at.
const SPANS_IN_A_BAR = 2;
const SHOWN_TENANTS = 8;

export function cards(status, sessions) {
  const spans = status.activity;
  const [steps, failed, starts, refused] = ["steps", "failed_steps", "starts", "failed_starts"]
    .map((name) => sum(spans, name));
  const running = sessions.filter((session) => session.state === "running").length;
  const live = sessions.filter((session) => session.state !== "ended").length;
  const usage = (status.total ?? status.tenants[0])?.usage ?? {};
  const slowest = (some) => Math.max(0, ...some.map((span) => span.slowest_start_seconds));
  const errors = (some) => sum(some, "failed_steps") + sum(some, "failed_starts");
  return [
    card(
      "Open sessions",
      count(live),
      `${count(running)} running`,
      el(
        "dl.pair",
        el("div", el("dt", "Memory in use"), el("dd", bytes(usage.memory_bytes))),
        el("div", el("dt", "CPU"), el("dd", cores(usage.cpu_cores))),
      ),
    ),
    card(
      "Steps",
      count(steps),
      steps ? `${duration(sum(spans, "step_seconds") / steps)} on average` : "none lately",
      chart("steps", spans, (some) => sum(some, "steps"), (value) => plural(value, "step")),
    ),
    card(
      "Errors",
      count(failed + refused),
      `${count(failed)} in steps, ${count(refused)} in starts`,
      chart("errors", spans, errors, (value) => plural(value, "error")),
    ),
    card(
      "Start time",
      starts ? duration(sum(spans, "start_seconds") / starts) : UNKNOWN,
      starts ? `mean of ${count(starts)}` : "no starts lately",
      chart("starts", spans, slowest, duration),
    ),
  ];
}

function card(title, figure, remark, below) {
  return el(
    "section.card",
    { "aria-label": title },
    el("h2", title),
    el("p", el("strong.figure", figure), el("span.muted", remark)),
    below,
  );
}

function chart(name, spans, measure, describe) {
  const groups = [];
  for (let first = 0; first < spans.length; first += SPANS_IN_A_BAR) {
    groups.push(spans.slice(first, first + SPANS_IN_A_BAR));
  }
  const values = groups.map(measure), peak = Math.max(0, ...values);
  const bars = values.map((value, index) => {
    const height = value ? Math.max(3, 36 * value / peak) : 1;
    const hint = value > 0 && el("title", `${clock(Date.parse(groups[index][0].time))}: ${describe(value)}`);
    return el(value ? "rect" : "rect.none", { x: index * 6, y: 36 - height, width: 4.5, height }, hint);
  });
  const shape = { viewBox: `0 0 ${values.length * 6} 36`, preserveAspectRatio: "none" };
  const spoken = `The last 15 minutes. The highest bar: ${peak ? describe(peak) : "none"}.`;
  return [
    el(`svg.chart.${name}`, { ...shape, role: "img", "aria-label": spoken }, bars),
    el(
      "div.axis",
      el("span", "15 min ago"),
      el("span", peak > 0 && `peak ${describe(peak)}`),
      el("span", "now"),
    ),
  ];
}

/** The server knows only of backends that it has used. `findings` has the problems that `check` found, by profile. */
export function profiles(status, findings, check) {
  const isUnused = (one) => one.healthy == null;
  const completed = status.profiles.map((one) => {
    const problem = findings.get(one.name);
    return isUnused(one) && problem != null ? { ...one, healthy: !problem, problem } : one;
  });
  return panel(
    "Profiles",
    el("ul.rows", completed.map(profile)),
    status.profiles.some(isUnused) &&
      el("p.check", el("button", { onclick: check }, "Check unused profiles")),
  );
}

function profile({ name, backend, healthy, problem, pool_size, pool_ready, sessions }) {
  const [tone, word] = healthy == null
    ? ["", "Not checked"]
    : healthy
    ? ["good", "Ready"]
    : ["bad", "Not ready"];
  const pool = pool_size ? `${pool_ready} of ${pool_size} warm` : "no pool";
  return el(
    "li",
    { "data-key": name },
    el(
      "div.line",
      el("a", { href: overviewAddress({ profile: name }) }, name),
      el(`span.state.${tone}`, word),
    ),
    el("div.line.muted", el("span", `${backend} · ${plural(sessions, "session")}`), el("span", pool)),
    problem && el("p.problem", problem),
  );
}

export function caps(status) {
  const fullness = (one) =>
    Math.max(
      one.sessions / (one.max_sessions || Infinity),
      one.memory_mb / (Number(one.max_memory_mb) || Infinity),
    );
  const tenants = status.shared ? status.tenants : [];
  const rows = tenants.toSorted((a, b) => fullness(b) - fullness(a) || b.sessions - a.sessions).map(use);
  const others = rows.splice(SHOWN_TENANTS);
  return panel(
    "Use against caps",
    el("ul.rows", status.total && use(status.total), rows),
    others.length > 0 &&
      el("details", el("summary", plural(others.length, "other tenant")), el("ul.rows", others)),
  );
}

function use(tenant) {
  const line = (name, used, cap, show) => [
    el(
      "div.line",
      el("span.muted", name),
      el("span", show(used), el("span.muted", cap == null ? ", no cap" : ` of ${show(cap)}`)),
    ),
    cap != null && meter(name, used, cap),
  ];
  return el(
    "li",
    { "data-key": tenant.name },
    tenant.name
      ? el("a", { href: overviewAddress({ tenant: tenant.name }) }, tenant.name)
      : el("b", "Whole server"),
    line("Sessions", tenant.sessions, tenant.max_sessions, count),
    line("Memory reserved", tenant.memory_mb, tenant.max_memory_mb, (size) => bytes(size * MIB)),
  );
}
