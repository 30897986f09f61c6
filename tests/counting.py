"""Counts the Python that runs, for tests that must not measure time."""

import gc
import sys
from collections import Counter
from contextlib import contextmanager


@contextmanager
def counted():
    """Count calls, and also executed lines, which show a loop that calls nothing. Both are counted by function."""
    calls, lines = Counter(), Counter()

    def note_call(frame, event, _):
        calls[frame.f_code.co_filename, frame.f_code.co_name] += event in ("call", "c_call")

    def note_line(frame, event, _):
        lines[frame.f_code.co_filename, frame.f_code.co_name] += event == "line"
        return note_line

    profiler, tracer = sys.getprofile(), sys.gettrace()
    gc.disable()  # a collection would run the finalizers of earlier tests
    sys.setprofile(note_call)
    sys.settrace(note_line)
    try:
        yield calls, lines
    finally:
        sys.settrace(tracer)
        sys.setprofile(profiler)
        gc.enable()
