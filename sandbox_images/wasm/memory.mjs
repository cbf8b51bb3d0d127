// Makes Python's heap and the in-memory files share one budget, so that running out is an
// exception that the code survives. Code can get round this through JavaScript; the limit that
// the server puts on the whole process is the boundary.

const MIB = 1 << 20;
const PAGE = 1 << 16;
const NODE_BYTES = 1024;
// From here on a file grows in place, where Emscripten would hold two copies at once.
const LARGE_FILE = 4 * MIB;
const MAX_FILE = 2 ** 32 - PAGE;

export function limitMemory(pyodide, limit) {
  const { FS, ERRNO_CODES, _module: { memory } } = pyodide;
  const { MEMFS } = FS.filesystems;
  const large = new Set();
  // Never below what files really hold. Deletions are noticed only when the budget looks spent.
  let held = 0;

  function recount() {
    const alive = new Set([FS.root, ...FS.streams.map((stream) => stream?.node)]);
    held = 0;
    for (const node of alive) {
      if (!node || node.packed) continue;
      held += NODE_BYTES;
      if (FS.isFile(node.mode)) held += node.contents?.length ?? 0;
      else if (FS.isDir(node.mode)) {
        for (const child of Object.values(node.contents ?? {})) alive.add(child);
      }
    }
    for (const node of large) {
      if (!alive.has(node)) shrink(node, 0);
    }
  }

  function fits(needs) {
    if (needs() <= limit) return true;
    recount();
    return needs() <= limit;
  }

  function reserve(bytes) {
    // The heap never shrinks, so files keep a share even after it has been full.
    const heap = Math.min(memory.buffer.byteLength, limit - Math.min(limit / 8, 64 * MIB));
    if (!fits(() => heap + held + bytes)) throw new FS.ErrnoError(ERRNO_CODES.ENOSPC);
    held += bytes;
  }

  function expand(node, size) {
    const capacity = node.contents.length;
    if (size <= capacity) return;
    const inPlace = large.has(node);
    size = size < LARGE_FILE ? Math.max(size, capacity * 2) : Math.ceil(size / MIB) * MIB;
    reserve(inPlace ? size - capacity : size);
    try {
      if (inPlace) return node.contents.buffer.resize(size);
      const buffer = new ArrayBuffer(size, size < LARGE_FILE ? {} : { maxByteLength: MAX_FILE });
      const contents = new Uint8Array(buffer);
      contents.set(node.contents.subarray(0, node.usedBytes));
      node.contents = contents;
      if (buffer.resizable) large.add(node);
    } catch (error) {
      throw error instanceof RangeError ? new FS.ErrnoError(ERRNO_CODES.ENOSPC) : error;
    }
  }

  function shrink(node, size) {
    if (!large.has(node)) {
      node.contents = size ? node.contents.slice(0, size) : new Uint8Array(0);
      return;
    }
    node.contents.buffer.resize(size);
    if (size) return;
    large.delete(node);
    node.contents = new Uint8Array(0);
  }

  MEMFS.resizeFileStorage = (node, size) => {
    if (size < node.usedBytes) shrink(node, size);
    else expand(node, size);
    node.usedBytes = size;
  };

  MEMFS.ops_table.file.stream.write = (stream, heap, offset, length, position) => {
    const { node } = stream;
    if (!length) return 0;
    expand(node, position + length);
    node.contents.set(new Uint8Array(heap.buffer, heap.byteOffset + offset, length), position);
    node.usedBytes = Math.max(node.usedBytes, position + length);
    node.mtime = node.ctime = Date.now();
    return length;
  };

  const { mknod } = MEMFS.ops_table.dir.node;
  MEMFS.ops_table.dir.node.mknod = (...args) => {
    reserve(NODE_BYTES);
    return mknod(...args);
  };

  memory.grow = (pages) => {
    if (!fits(() => memory.buffer.byteLength + pages * PAGE + held)) throw new RangeError("over the limit");
    return WebAssembly.Memory.prototype.grow.call(memory, pages);
  };
}
