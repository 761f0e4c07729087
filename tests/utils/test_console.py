"""A job's messages go through `logging`, and fit in with the application's own use of it."""

import logging
from contextlib import contextmanager
from pathlib import Path

import pytest

import vitpe
from tests.support.mishaps import at_batch


@pytest.fixture
def run_job(trained):
    return lambda: vitpe.train(trained / "config.yaml", {"out": None, "trainer.max_steps": 1})


@contextmanager
def logger_level(name, level):
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@contextmanager
def basic_config(**kwargs):
    """Call `logging.basicConfig` as a new application would. It does nothing while pytest's handlers are there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        logging.basicConfig(**kwargs)
        (handler,) = logging.root.handlers
        try:
            yield
        finally:
            handler.close()


def test_a_python_job_reports_its_progress_on_standard_error(run_job, capsys):
    run_job()
    printed = capsys.readouterr()
    assert printed.err.count("Epoch 1, step 1 of 1") == 1
    assert printed.out == ""


def test_the_warning_level_quiets_a_python_job_but_not_a_warning(run_job, capsys, caplog):
    with logger_level("vitpe", "WARNING"):
        run_job()
        assert capsys.readouterr() == ("", "")
        assert caplog.messages == []

        logging.getLogger("vitpe.training").warning("A warning.")
        assert capsys.readouterr().err == "A warning.\n"


def test_an_application_that_logs_to_the_terminal_sees_each_message_once(run_job, capsys):
    with basic_config(format="app: %(message)s"):
        run_job()
    lines = capsys.readouterr().err.splitlines()
    assert sum("Epoch 1, step 1 of 1" in line for line in lines) == 1
    assert all(line.startswith("app: ") for line in lines)
    assert len(set(lines)) == len(lines)


def test_an_application_that_logs_to_a_file_gets_the_messages_there_and_on_the_terminal(run_job, capsys):
    with basic_config(filename="app.log", format="%(message)s"):
        run_job()
    logged = Path("app.log").read_text()
    assert logged.count("Epoch 1, step 1 of 1") == 1
    assert capsys.readouterr().err == logged


def logging_state():
    """Return the level, handlers and switches of the root logger and of every named one."""
    loggers = {"root": logging.root} | logging.root.manager.loggerDict
    return {
        name: (logger.level, list(logger.handlers), logger.propagate, logger.disabled)
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger)
    }


def changed_loggers(before, after):
    return {name for name in before if after[name] != before[name]}


def test_a_running_job_quiets_no_logger_but_lightnings_and_restores_those(run_job, caplog, monkeypatch):
    states_during_the_job = []

    def log_from_the_application():
        logging.getLogger("application").info("From the application.")
        assert logging.root.manager.disable == logging.NOTSET
        states_during_the_job.append(logging_state())

    at_batch(1, log_from_the_application, monkeypatch)
    with logger_level("application", "INFO"):
        before = logging_state()
        run_job()
        after = logging_state()

    (during,) = states_during_the_job
    assert "From the application." in caplog.messages
    assert changed_loggers(before, during) == {"lightning.pytorch", "lightning.fabric"}
    assert changed_loggers(before, after) == set()
