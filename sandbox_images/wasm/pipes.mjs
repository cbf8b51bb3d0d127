// Blocking, whole reads and writes. Pyodide has one thread, so nothing here is asynchronous.

export function writeAll(target, bytes) {
  for (let done = 0; done < bytes.length;) done += target.writeSync(bytes.subarray(done));
}

export function readAt(file, position, bytes) {
  file.seekSync(position, Deno.SeekMode.Start);
  for (let done = 0; done < bytes.length;) {
    const count = file.readSync(bytes.subarray(done));
    if (count === null) throw new Error("A file in Sandgate's cache is cut short.");
    done += count;
  }
  return bytes;
}

/** Makes `path` a character device. `read` and `write` get a view of Python's own buffer. */
export function addDevice(FS, path, { read = () => 0, write }) {
  const view = (heap, offset, length) => new Uint8Array(heap.buffer, heap.byteOffset + offset, length);
  const id = FS.makedev(FS.createDevice.major++, 0);
  FS.registerDevice(id, {
    read: (_stream, heap, offset, length) => read(view(heap, offset, length)),
    write(_stream, heap, offset, length) {
      write(view(heap, offset, length));
      return length;
    },
  });
  FS.mkdev(path, id);
}

/** Gives Python this process's stdin and stdout as /dev/server. */
export function addServerDevice(FS) {
  addDevice(FS, "/dev/server", {
    read: (bytes) => Deno.stdin.readSync(bytes) ?? 0,
    write: (bytes) => writeAll(Deno.stdout, bytes),
  });
}
