// Turns a zip archive into a pack, on stdout. It compiles the archive's code and runs none of it.

import { boot, job } from "./boot.mjs";

const pyodide = await boot();
pyodide.FS.writeFile("/tmp/archive.zip", Deno.readFileSync(job.archive), { canOwn: true });
const globals = pyodide.toPy({ __name__: "packer" });
pyodide.runPython(Deno.readTextFileSync(job.packer), { globals, filename: "packer.py" });
await globals.get("main").callPromising("/tmp/archive.zip", job.kind);
Deno.exit(0);
