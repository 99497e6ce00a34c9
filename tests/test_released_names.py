"""Every name and argument of version 0.1.0 is still there, and positional arguments keep their places."""

import inspect
from operator import attrgetter
from pathlib import Path

import svgenes as svg

#: On each line a name, its positional arguments, and after a star those that are passed by keyword.
RELEASED = (Path(__file__).parent / "data" / "released_names.txt").read_text().splitlines()


def test_released_calls_can_still_be_made():
    for line in RELEASED:
        (name, *positional), keywords = (part.split() for part in line.partition("*")[::2])
        found = attrgetter(name)(svg)
        if positional or keywords:
            present = [each for each in inspect.signature(found).parameters if each != "self"]
            assert present[: len(positional)] == positional, name
            assert not set(keywords) - set(present), name
