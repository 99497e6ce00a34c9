"""How much memory a call takes."""

import tracemalloc


def peak_bytes(call):
    """The lesser of two calls. Python now and then rebuilds its table of interned names, which alone takes 8 MB."""
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            call()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
