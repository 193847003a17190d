"""followd's logger, and how `followd run` sets logging up."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

from followd.text import locate

# Never give it `exc_info`: in someone else's program, structlog would print the frames' values.
log: structlog.stdlib.BoundLogger = structlog.get_logger("followd")


def configure(level: str, style: str) -> None:
    """Write to stderr as JSON, or readably on a terminal, for structlog and `logging` alike."""
    readable = style == "console" or (style == "auto" and sys.stderr.isatty())
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if readable else "iso", utc=not readable),
        _exception_without_values,
    ]
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
        if readable
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*common, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=common)
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)


def _exception_without_values(_: object, __: str, entry: EventDict) -> EventDict:
    """An exception's message often quotes the Event that caused it."""
    info = entry.pop("exc_info", None)
    error = sys.exception() if info is True else info[1] if isinstance(info, tuple) else info
    if isinstance(error, BaseException):
        entry["error"] = locate(error)
    return entry
