"""A folder for a call's temporary files, which goes when the call ends."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from svgenes._runtime.cleanup import after_call
from svgenes._runtime.threads import stop_if_interrupted

_VARIABLE = "SVGENES_SCRATCH"


class ScratchFolder:
    """Removed when the tool's call ends, when this object is dropped, or when Python exits, whichever is first."""

    def __init__(self) -> None:
        stop_if_interrupted()
        parent = os.environ.get(_VARIABLE) or None
        if parent is not None and not Path(parent).is_dir():
            raise FileNotFoundError(f"{_VARIABLE} names {parent!r}, which is not a folder.")
        self.path = Path(tempfile.mkdtemp(prefix="svgenes-", dir=parent)).resolve()
        self.remove = weakref.finalize(self, _remove, self.path)
        after_call(self.remove)

    @property
    def exists(self) -> bool:
        """Whether the folder has not been removed yet."""
        return self.remove.alive


@contextmanager
def written(path: Path) -> Iterator[BinaryIO]:
    """Write a scratch file. It appears whole or not at all, as a cluster may run a task twice at once."""
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"The scratch folder {str(path.parent)!r} cannot be found. On a cluster, set the environment variable "
            f"{_VARIABLE} to a folder that this process and all workers share."
        )
    partial = path.with_name(uuid4().hex)
    try:
        with partial.open("wb") as file:
            yield file
    except OSError as error:
        error.add_note(f"The environment variable {_VARIABLE} moves the scratch files from {str(path.parent)!r}.")
        raise
    partial.replace(path)


def _remove(path: Path) -> None:
    # Tasks that are still running after Ctrl-C cannot add files to a folder that has another name.
    with suppress(OSError):
        path = path.rename(path.with_name(f"{path.name}-removed"))
    shutil.rmtree(path, ignore_errors=True)
