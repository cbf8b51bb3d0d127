// A session's workspace. A listing is work for the sandbox, so it is repeated only after a change or on request.

import { sessionAddress } from "../addresses.js";
import { ask } from "../api.js";
import { el, oneLine, update } from "../dom.js";
import { bytes, UNKNOWN } from "../format.js";
import { toast } from "../frame.js";
import { empty } from "../parts.js";

const BUSY = 409;
const CHANGES =
  /^(command_ended|file_(written|deleted|moved)|folder_(made|written)|checkpoint_restored|state_loaded)$/;

export function openFiles(id, signal) {
  const node = el("div.files");
  // The listing that is shown or on its way: `path` and `after`, and then its `page` or `problem`.
  let listing, progress, changes = 0;

  async function load(path, after) {
    const isElsewhere = listing?.path !== path || listing.after !== after;
    const mine = listing = { path, after };
    if (isElsewhere) draw();
    try {
      mine.page = await ask("files", { id, path, after }, { signal });
    } catch (problem) {
      mine.problem = problem;
    }
    if (listing === mine) draw();
  }

  function draw() {
    const { path, after } = listing;
    const refresh = el("button", { onclick: () => load(path, after) }, "Refresh");
    update(node, el("div.tools", trail(id, path), refresh), contents(id, listing));
  }

  /** `query` is false while the other tab is shown. */
  function show(query, { status, session }) {
    node.hidden = !query;
    const obstacle = session.state === "ended"
      ? "The workspace ended with the session"
      : session.tenant !== status.tenant && "Only the session's own tenant can see its files";
    if (!query || obstacle) {
      listing = undefined;
      return update(node, obstacle && empty(obstacle));
    }
    const [path, after] = [query.get("path") ?? "", query.get("after") ?? ""];
    const before = progress;
    progress = `${session.generation} ${session.steps} ${changes}`;
    const isOld = progress !== before || (listing?.problem?.status === BUSY && !session.running);
    if (isOld || listing?.path !== path || listing.after !== after) load(path, after);
  }

  function note(events) {
    changes += events.filter(({ kind, name }) => CHANGES.test(kind === "operation" ? name : kind)).length;
  }

  return { node, show, note };
}

function trail(id, path) {
  const names = path.split("/").filter(Boolean);
  const link = (name, depth) =>
    el("a", { href: sessionAddress(id, "files", { path: names.slice(0, depth).join("/") }) }, name);
  return el("nav.trail", { "aria-label": "Folder" }, ["workspace", ...names].map(link));
}

function contents(id, { path, page, problem }) {
  if (problem?.status === BUSY) {
    return empty("A step is running", el("p", "The files will be listed when it ends."));
  }
  if (problem) return empty("The folder cannot be listed", el("p", problem.message));
  if (!page) return el("p.notice", "Listing…");
  if (!page.entries.length) return empty("This folder is empty");
  const isFolder = (entry) => entry.kind === "FILE_KIND_FOLDER";
  const entries = page.entries.toSorted((a, b) => isFolder(b) - isFolder(a));
  const next = sessionAddress(id, "files", { path, after: page.next_page_token });
  return [
    el(
      "table",
      el("thead", el("tr", el("th", "Name"), el("th.number", "Size"), el("th.number", "Changed"), el("td"))),
      el("tbody", entries.map((entry) => row(id, path, entry))),
    ),
    page.next_page_token && el("footer", el("a", { href: next }, "Next page")),
  ];
}

function row(id, folder, { path: name, kind, size, modified_ns }) {
  const path = folder ? `${folder}/${name}` : name, isFile = kind === "FILE_KIND_FILE";
  const changed = new Date(modified_ns / 1e6).toLocaleString("en", {
    dateStyle: "medium",
    timeStyle: "short",
  });
  const onclick = () => download(id, path, name);
  return el(
    "tr",
    el(
      "td.name",
      kind === "FILE_KIND_FOLDER"
        ? el("a", { href: sessionAddress(id, "files", { path }) }, `${oneLine(name)}/`)
        : oneLine(name),
      kind === "FILE_KIND_LINK" && el("span.tag", "link"),
    ),
    el("td.number", isFile ? bytes(size) : UNKNOWN),
    el("td.number.muted", changed),
    el("td.number", isFile && el("button", { onclick, "aria-label": `Download ${name}` }, "Download")),
  );
}

// Not a plain link, which could neither send the secret nor say why a download failed.
async function download(id, path, name) {
  toast(`Fetching ${name}…`);
  try {
    const href = URL.createObjectURL(await ask("file", { id, path }, { as: "blob" }));
    el("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    toast(`Downloaded ${name}.`);
  } catch (problem) {
    toast(problem.message);
  }
}
