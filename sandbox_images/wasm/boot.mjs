// Starts Pyodide, for sandboxes and for the jobs that prepare them.

import { mountPacks } from "./packs.mjs";
import { addServerDevice, readAt } from "./pipes.mjs";
import { useUtc } from "./utc.mjs";

/** What the server asks of this process. */
export const job = JSON.parse(Deno.args[0]);

// stdout carries data, so nothing else may print there.
for (const level of ["log", "info", "debug"]) console[level] = console.error;

export async function boot(options = {}) {
  // This goes on in other threads while this one parses Pyodide's JavaScript.
  const compiled = WebAssembly.compile(Deno.readFileSync(`${job.pyodide}/pyodide.asm.wasm`));
  const unmask = poseAsShell(compiled);
  const loadPyodide = evaluate("pyodide.mjs", (text) => text.replace(/export\{(\w+) as load.*/, "return $1"));
  // In parentheses, V8 parses this huge function once, not twice.
  const createModule = evaluate("pyodide.asm.mjs", (text) => `return (${text.split("export default")[0]}\n)`);
  const snapshot = job.snapshot && openSnapshot(job.snapshot);
  const pyodide = await loadPyodide({
    async createPyodideModule(settings) {
      const module = await createModule(settings);
      snapshot?.restore(module);
      return module;
    },
    indexURL: job.pyodide,
    // Packages come from the server. Pyodide's own loader gets no list of them, and no address.
    lockFileContents: { info: job.lockInfo, packages: {} },
    packageBaseUrl: "/nowhere/",
    stdLibURL: job.stdlib,
    env: {
      HOME: "/home/sandbox",
      USER: "sandbox",
      LOGNAME: "sandbox",
      LANG: "C.UTF-8",
      TZ: "UTC",
      PYTHONINSPECT: "",
      // C's stdio would otherwise hold back what compiled code prints.
      PYTHONUNBUFFERED: "1",
      // This build looks for the standard library only in a zip.
      PYTHONPATH: "/lib/python3.14",
    },
    // The default is this program's path on the host.
    _sysExecutable: "/bin/python",
    stdin: () => null,
    stdout: console.error,
    stderr: console.error,
    fsInit: (FS) => mountPacks(FS, job.packs),
    _loadSnapshot: snapshot?.header,
    ...options,
  });
  unmask();
  addServerDevice(pyodide.FS);
  return pyodide;
}

/**
 * Under Node, which Deno resembles, Pyodide loads Node's modules and reaches for the host's
 * processes and sockets. As a bare JavaScript shell it does neither, and starts much sooner.
 */
function poseAsShell(compiled) {
  const wasm = new ArrayBuffer(0);
  const shell = {
    window: {},
    read() {},
    load() {},
    readbuffer: (path) => path.endsWith(".wasm") ? wasm : Deno.readFileSync(path).buffer,
  };
  const { instantiate } = WebAssembly;
  WebAssembly.instantiate = async (source, imports) => {
    if (source.buffer !== wasm) return instantiate(source, imports);
    const module = await compiled;
    useUtc(imports.env, () => instance.exports.memory);
    const instance = new WebAssembly.Instance(module, imports);
    return { module, instance };
  };
  delete globalThis.process;
  Object.assign(globalThis, shell);
  return () => {
    WebAssembly.instantiate = instantiate;
    for (const name of Object.keys(shell)) delete globalThis[name];
  };
}

/** `import` would have Deno parse the module before V8 does, which takes longer than all the rest. */
function evaluate(name, toFunctionBody) {
  const source = Deno.readTextFileSync(`${job.pyodide}/${name}`).replaceAll("import.meta.url", '"file:///"');
  return (0, eval)(`(function () {"use strict";${toFunctionBody(source)}\n})`)();
}

/** Pyodide gets only the snapshot's header. The memory is read straight into place, with no copy. */
function openSnapshot(path) {
  const file = Deno.openSync(path);
  const start = new Uint32Array(readAt(file, 0, new Uint8Array(8)).buffer)[1];
  return {
    header: readAt(file, 0, new Uint8Array(start)),
    restore(module) {
      const size = file.statSync().size - start;
      if (size > module.HEAPU8.length) module._emscripten_resize_heap(size);
      readAt(file, start, new Uint8Array(module.memory.buffer, 0, size));
      file.close();
    },
  };
}
