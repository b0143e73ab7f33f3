"""Console output for the records of the `tubeflow` logger."""

import logging
import sys

PACKAGE_LOGGER = logging.getLogger("tubeflow")


class ConsoleHandler(logging.Handler):
    """Writes the bare message: INFO and below to standard output, the rest to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write one record. A write error, such as a broken pipe, propagates to the caller."""
        # The stream is looked up for each record, because a progress bar replaces it.
        stream = sys.stdout if record.levelno <= logging.INFO else sys.stderr
        stream.write(f"{self.format(record)}\n")
        stream.flush()


def configure_logging(level: int) -> None:
    """Send the package's log records to the console, and to no handler of the root logger.

    Args:
        level: Minimum level of a written record, such as `logging.INFO`.
    """
    if not any(isinstance(handler, ConsoleHandler) for handler in PACKAGE_LOGGER.handlers):
        PACKAGE_LOGGER.addHandler(ConsoleHandler())
    PACKAGE_LOGGER.setLevel(level)
    PACKAGE_LOGGER.propagate = False  # Prefect adds a console handler to the root logger
