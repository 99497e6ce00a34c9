"""Writing files so that a failure leaves neither half a new file nor half an old one."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile


def check_destination(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse, before any work, a path that could not be written."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {' or '.join(suffixes)}.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    if path.is_dir() and path.suffix.lower() != ".zarr":
        raise IsADirectoryError(f"{path} is a folder; choose another name.")
    try:
        TemporaryFile(dir=folder).close()
        if path.is_file():
            path.open("ab").close()  # Fails if the file is read-only, or is open in Excel.
    except OSError as error:
        raise PermissionError(f"{path} cannot be written: {error.strerror}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path of the same name in a hidden folder beside ``path``, and move it there once it is written."""
    target = path.resolve()
    with TemporaryDirectory(prefix=".svgenes-", dir=target.parent) as folder:
        draft = Path(folder) / path.name
        try:
            yield draft
        except OSError as error:
            raise OSError(f"{path} could not be written: {error.strerror or error}") from error
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
