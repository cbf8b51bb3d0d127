// Writes to stdout the memory of a Python that has imported the guest. stdin has the guest's modules.

import { boot } from "./boot.mjs";
import { writeAll } from "./pipes.mjs";

const modules = await new Response(Deno.stdin.readable).json();
const pyodide = await boot({ _makeSnapshot: true });
for (const [name, source] of Object.entries(modules)) {
  const path = `/sandgate/${name.replaceAll(".", "/")}.py`;
  pyodide.FS.mkdirTree(path.slice(0, path.lastIndexOf("/")));
  pyodide.FS.writeFile(path, source);
}
pyodide.runPython(`import sys; sys.path.append("/sandgate"); __import__("sandgate_guest.pyodide_main").pyodide_main.warm_up()`);
const snapshot = pyodide.makeMemorySnapshot();
// Memory past the allocator's break has never been used.
const unused = pyodide._module.HEAPU8.length - pyodide._module._sbrk(0);
writeAll(Deno.stdout, snapshot.subarray(0, snapshot.length - unused));
Deno.exit(0);
