// Draws one entry of a timeline.

import { el } from "../dom.js";
import { age, bytes, clock, count, duration, ending, livesOn, plural, sentence, words } from "../format.js";

const SHOWN_TOOL_CALLS = 8;
// A terminal's colours and cursor movements, which would be clutter if they were spelled out.
// deno-lint-ignore no-control-regex
const STYLING = /\x1b\[[0-?]{0,64}[@-~]/g;
const STARTS = { cold: "cold start", warm: "from the warm pool", restored: "taken up from another server" };
const ERRORS = { EXCEPTION: "Failed", TIMEOUT: "Timed out", LIMIT: "Over a limit" };

// Each gives a tone, a title, and perhaps a remark.
const NOTES = {
  missed: () => ["warning", "Some events are missing", "The server no longer has them."],
  session_started: ({ profile, how, packages }) => [
    "",
    "Session started",
    [profile, STARTS[how] ?? how, ...packages].join(" · "),
  ],
  session_ended: ({ why }) => ["", livesOn(why) ? "Session left this server" : "Session ended", ending(why)],
  sandbox_lost: (
    { cause },
  ) => ["bad", "Sandbox replaced", `${sentence(cause)}. Its variables and files are gone.`],
  host_refused: ({ host, port }) => ["warning", "Host refused", el("code", host, port > 0 && `:${port}`)],
  secret_used: ({ name, host }) => ["", "Secret used", [el("code", name), " sent to ", el("code", host)]],
  operation: ({ name, failed, facts }) => [
    failed ? "bad" : "",
    `${sentence(name)}${failed ? ": failed" : ""}`,
    describeFacts(facts),
  ],
};

// What a call was about comes first, and needs no name.
const SUBJECTS = ["path", "packages", "names", "name", "checkpoint"];

function describeFacts(facts) {
  const subjects = SUBJECTS.filter((key) => facts[key]).map((key) => el("code", facts[key]));
  const others = Object.keys(facts).filter((key) => !SUBJECTS.includes(key)).sort()
    .map((key) => key === "bytes" ? bytes(facts[key]) : `${words(key)}: ${facts[key]}`);
  return [...subjects, ...others].map((fact) => el("span.fact", fact));
}

export function drawEntry(entry, now) {
  if (entry.kind === "step") return step(entry, now);
  if (entry.kind === "command") return command(entry, now);
  const [tone, title, remark] = NOTES[entry.kind]?.(entry) ?? ["", sentence(entry.kind)];
  return frame(
    entry,
    `note.${tone}`,
    [el("b", title), el("span.remark", remark)],
    entry.seconds && duration(entry.seconds),
  );
}

function frame({ time }, classes, heading, took, ...body) {
  const when = time && new Date(time).toISOString();
  return el(
    `article.entry.${classes}`,
    el("time", { datetime: when, title: when }, time && clock(time)),
    el("div.content", el("header", heading, el("span.took", took)), el("div.body", body)),
  );
}

function took({ ended, open, time }, now) {
  return ended ? duration(ended.seconds) : open && now && age(now - time);
}

function stepOutcome({ ended, open }) {
  if (!ended) return open ? ["running", "Running"] : ["warning", "Outcome unknown"];
  if (!ended.error) return ["good", ended.is_final_answer ? "Final answer" : "Done"];
  const kind = String(ended.error.kind).replace("STEP_ERROR_KIND_", "");
  return [kind === "INTERRUPTED" ? "warning" : "bad", ERRORS[kind] ?? sentence(kind.toLowerCase())];
}

function step(entry, now) {
  const { number, generation, started, ended, displays, tools } = entry;
  const [tone, outcome] = stepOutcome(entry);
  const hasCode = started?.code.length > 0;
  const remark = [
    generation > 1 && `generation ${generation}`,
    started && !hasCode && !started.resumed && `${plural(started.code_chars, "character")} of code`,
    ended?.tool_calls > 0 && plural(ended.tool_calls, "tool call"),
  ];
  return frame(
    entry,
    `step.${tone}`,
    [
      el("h3", `Step ${number}`),
      el("span.outcome", outcome),
      el("span.remark", remark.filter(Boolean).join(" · ")),
    ],
    took(entry, now),
    hasCode && block("code", started.code.map(([name, text]) => name ? el(`span.${name}`, text) : text)),
    tools.size > 0 && toolCalls(entry, now),
    outputOf(entry),
    displays.map(display),
    ended?.text !== "None" && ended?.text && block("value", ended.text),
    ended?.error?.message && block("error", asOnATerminal(ended.error.message)),
  );
}

// A block that scrolls must be able to take the focus, or a keyboard could not scroll it.
function block(name, children) {
  return el(
    `div.block.${name}`,
    { "data-key": name, "data-name": sentence(name) },
    el("pre", { tabindex: 0 }, children),
  );
}

function outputOf({ output }) {
  return output.length > 0 && block("output", el("span", output.map(printed)));
}

function printed({ text, stderr, skipped }) {
  if (skipped) return el("span.skipped", `${plural(skipped, "character")} left out`);
  return el(stderr ? "span.stderr" : "span", asOnATerminal(text));
}

/** A progress bar redraws its line, and only the last drawing is worth reading. */
function asOnATerminal(text) {
  return text.replace(STYLING, "").split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join(
    "\n",
  );
}

function toolCalls({ tools, time, ended, open }, now) {
  const calls = [...tools.values()];
  const latest = Math.max(...calls.map((call) => call.time + (call.seconds ?? 0) * 1000));
  const end = Math.max(latest, ended?.time ?? now ?? 0);
  const percent = (milliseconds) => 100 * milliseconds / Math.max(1, end - time);
  const rows = calls.map((call) => {
    const isOver = call.kind === "tool_ended";
    const width = Math.max(0.5, percent(isOver ? call.seconds * 1000 : end - call.time));
    const x = Math.max(0, Math.min(100 - width, percent(call.time - time)));
    return el(
      call.failed ? "li.failed" : "li",
      el("code", { title: call.name }, call.name),
      el(
        "svg",
        { "aria-hidden": "true" },
        el("rect", { x: `${x}%`, width: `${width}%`, height: "100%", rx: 2 }),
      ),
      el("span", call.failed && "failed · ", isOver ? duration(call.seconds) : open ? "running" : "cut off"),
    );
  });
  const others = rows.splice(SHOWN_TOOL_CALLS);
  return el(
    "div.block.calls",
    { "data-key": "calls", "data-name": "Tools" },
    el(
      "div",
      el("ul", rows),
      others.length > 0 && el("details", el("summary", `${count(others.length)} more`), el("ul", others)),
    ),
  );
}

function display({ form, address, mime_type, size, rows, time }) {
  const source = `content/display?${address}`;
  const about = el("span.muted", `${mime_type}, ${bytes(size)}`);
  const save = (text) =>
    el("p", el("a", { href: `content/display/saved?${address}`, download: true }, text), " ", about);
  const forms = {
    picture: () => el("img", { src: source, alt: "A picture that the step showed" }),
    // The frame has no origin, so the page cannot measure it. A table's rows give a fair guess.
    frame: () =>
      el("iframe", {
        sandbox: true,
        src: source,
        title: "HTML that the step showed",
        height: rows ? Math.min(400, 24 + 27 * rows) : 160,
      }),
    page: () => save("Save this interactive chart as a page"),
    file: () => save("Save this display"),
  };
  const shown = forms[form]?.() ?? el("p", about, el("span.muted", ", which the server does not pass on"));
  return el(
    "div.block.display",
    { "data-key": `${time} ${address}`, "data-name": "Display" },
    el("div", shown),
  );
}

function commandOutcome({ ended, open }) {
  if (!ended) return open ? ["running", "Running"] : ["warning", "Outcome unknown"];
  if (ended.outcome !== "exited") return ["bad", sentence(ended.outcome)];
  return [ended.exit_code ? "bad" : "good", `Exit ${ended.exit_code ?? "unknown"}`];
}

function command(entry, now) {
  const [tone, outcome] = commandOutcome(entry), { background, command_line } = entry.started ?? {};
  return frame(
    entry,
    `command.${tone}`,
    [el("h3", "Command"), el("span.outcome", outcome), el("span.remark", background && "in the background")],
    took(entry, now),
    command_line && block("shell", command_line),
    outputOf(entry),
  );
}
