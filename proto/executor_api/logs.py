"""A step's logs, held within a cap."""

from __future__ import annotations

from collections import deque


class CappedLog:
    """Keeps the head and the tail of a text of any length, `limit` characters in all."""

    def __init__(self, limit: int) -> None:
        self._head: list[str] = []
        self._head_room = limit - limit // 2
        self._tail: deque[str] = deque()
        self._tail_limit = limit // 2
        self._tail_size = 0
        self._dropped = 0

    def append(self, text: str) -> None:
        if self._head_room and text:
            kept, text = text[: self._head_room], text[self._head_room :]
            self._head.append(kept)
            self._head_room -= len(kept)
        if not text:
            return
        self._tail.append(text)
        self._tail_size += len(text)
        while self._tail and self._tail_size - len(self._tail[0]) >= self._tail_limit:
            size = len(self._tail.popleft())
            self._tail_size -= size
            self._dropped += size

    def skip(self, count: int) -> None:
        """Count characters that another log has cut already."""
        self._dropped += count

    def parts(self) -> tuple[str, int, str]:
        """The head, how many characters were cut after it, and the tail."""
        tail = "".join(self._tail)
        excess = max(0, len(tail) - self._tail_limit)
        return "".join(self._head), self._dropped + excess, tail[excess:]

    def __str__(self) -> str:
        head, cut, tail = self.parts()
        return f"{head}\n[... {cut:,} characters of output were cut here ...]\n{tail}" if cut else head + tail
