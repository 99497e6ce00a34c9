"""What users should see without setting up logging."""

import logging
import sys

from svgenes._runtime.notes import note

logger = logging.getLogger("svgenes")


def report(text: str) -> None:
    """Show one line, unless ``scanpy.settings.verbosity`` is ``"error"``.

    Python prints a record of this level to stderr where no handler is set up, and passes it to the handlers otherwise.
    """
    if not note(text):
        return
    # Nobody can have changed scanpy's verbosity without importing it.
    settings = getattr(sys.modules.get("scanpy"), "settings", None)
    is_silenced = settings is not None and int(settings.verbosity) == 0
    logger.log(logging.INFO if is_silenced else logging.WARNING, "%s", text)
