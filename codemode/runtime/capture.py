"""Collects what a script prints, up to the limit."""

import codecs
import math
from collections import deque
from typing import Literal

from codemode.runtime.result import Event, Output, Result

Stream = Literal["stdout", "stderr"]


class Capture:
    def __init__(self, limit: int | None, events: deque[Event] | None) -> None:
        self._room = math.inf if limit is None else limit
        self.events = events
        self.data: dict[Stream, bytearray] = {}
        self._decoders: dict[Stream, codecs.IncrementalDecoder] = {}

    def add(self, stream: Stream, data: bytes) -> bool:
        """Whether all of it fitted."""
        fits = len(data) <= self._room
        data = data if fits else data[: int(self._room)]
        self._room -= len(data)
        self.data.setdefault(stream, bytearray()).extend(data)
        if self.events is not None:
            if stream not in self._decoders:  # A character may be split between two reads.
                self._decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
            decoder = self._decoders[stream]
            whole = decoder.getstate()[0] + data
            if text := decoder.decode(data):
                self.events.append(Output(stream, text, whole.removesuffix(decoder.getstate()[0])))
        return fits

    def report(self, result: Result) -> None:
        for stream, data in self.data.items():  # A paused script may go on to print more.
            result.set_output(stream, data.copy() if result.status == "paused" else data)

    def text(self, stream: Stream) -> str:
        return self.data[stream].decode(errors="replace") if stream in self.data else ""
