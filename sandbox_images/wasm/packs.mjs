// Shows packs (see packer.py) as ordinary, writable files in Pyodide's in-memory file system.
// A folder is filled when it is first entered and a file is read when Python asks, so a start
// costs the same however much is installed.

import { readAt } from "./pipes.mjs";

// packer.py stamps this time into each .pyc.
const MODIFIED_MS = 1_700_000_000_000;
const FOLDER = 0o40755;
const FILE = 0o100644;

export function mountPacks(FS, paths) {
  fill(FS, FS.root, paths.map(openPack));
}

function openPack(path) {
  const file = Deno.openSync(path);
  const end = file.statSync().size - 4;
  const size = new DataView(readAt(file, end, new Uint8Array(4)).buffer).getUint32(0);
  const index = readAt(file, end - size, new Uint8Array(size));
  return { file, entry: JSON.parse(new TextDecoder().decode(index)) };
}

/** Adds to `folder` what each layer has there. Folders merge; of two files, the later wins. */
function fill(FS, folder, layers) {
  const children = new Map();
  for (const { file, entry: entries } of layers) {
    for (const [name, entry] of Object.entries(entries)) {
      if (!children.has(name)) children.set(name, []);
      children.get(name).push({ file, entry });
    }
  }
  for (const [name, found] of children) {
    const folders = found.filter(({ entry }) => !Array.isArray(entry));
    if (Object.hasOwn(folder.contents, name)) {
      if (FS.isDir(folder.contents[name].mode)) fill(FS, folder.contents[name], folders);
    } else if (folders.length) {
      addFolder(FS, folder, name, folders);
    } else {
      addFile(FS, folder, name, found.at(-1));
    }
  }
}

function addFolder(FS, parent, name, layers) {
  const node = addNode(FS, parent, name, FOLDER);
  const plain = node.node_ops;
  node.node_ops = {
    __proto__: plain,
    lookup: (_, child) =>
      Object.hasOwn(node.contents, child) ? node.contents[child] : plain.lookup(node, child),
  };
  deferContents(node, () => {
    node.contents = {};
    fill(FS, node, layers);
    node.mtime = MODIFIED_MS;
  });
}

function addFile(FS, parent, name, { file, entry: [start, size] }) {
  const node = addNode(FS, parent, name, FILE);
  const plain = node.stream_ops;
  node.usedBytes = size;
  node.stream_ops = {
    __proto__: plain,
    read(stream, heap, offset, length, position) {
      if (!node.packed) return plain.read(stream, heap, offset, length, position);
      const count = Math.max(0, Math.min(length, size - position));
      readAt(file, start + position, new Uint8Array(heap.buffer, heap.byteOffset + offset, count));
      return count;
    },
  };
  deferContents(node, () => node.contents = readAt(file, start, new Uint8Array(size)));
}

function addNode(FS, parent, name, mode) {
  const node = FS.filesystems.MEMFS.createNode(parent, name, mode, 0);
  node.mtime = MODIFIED_MS;
  return node;
}

function deferContents(node, load) {
  node.packed = true;
  Object.defineProperty(node, "contents", {
    configurable: true,
    get() {
      load();
      return node.contents;
    },
    set(value) {
      node.packed = false;
      Object.defineProperty(node, "contents", { value, writable: true });
    },
  });
}
