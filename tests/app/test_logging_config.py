import logging

from tubeflow.logging_config import configure_logging


def test_info_goes_to_stdout_and_warnings_to_stderr_once(capsys):
    configure_logging(logging.INFO)
    configure_logging(logging.INFO)
    logger = logging.getLogger("tubeflow.tasks.example")
    logger.debug("debug")
    logger.info("info")
    logger.warning("warning")
    assert capsys.readouterr() == ("info\n", "warning\n")
