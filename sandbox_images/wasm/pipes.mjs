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

/** Gives Python this process's stdin and stdout as the character device /dev/server. */
export function addServerDevice(FS) {
  const view = (heap, offset, length) => new Uint8Array(heap.buffer, heap.byteOffset + offset, length);
  const id = FS.makedev(FS.createDevice.major++, 0);
  FS.registerDevice(id, {
    read: (_stream, heap, offset, length) => Deno.stdin.readSync(view(heap, offset, length)) ?? 0,
    write(_stream, heap, offset, length) {
      writeAll(Deno.stdout, view(heap, offset, length));
      return length;
    },
  });
  FS.mkdev("/dev/server", id);
}
