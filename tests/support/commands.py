"""The command line, run in the process of the tests."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from vitpe.cli.main import main


@dataclass
class Outcome:
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str


class Commands:
    """Runs vitpe's commands. Arguments may be numbers or paths as well as strings."""

    def __call__(self, *arguments):
        """Run a command that must succeed, and return its outcome."""
        outcome = self.attempt(*arguments)
        assert outcome.status == 0, outcome.err
        return outcome

    def refusal(self, *arguments):
        """Run a command that must end in exactly one error, and return the error's message."""
        outcome = self.attempt(*arguments)
        assert outcome.status == 2, outcome.out + outcome.err
        assert outcome.err.count("error: ") == 1
        return outcome.err.partition("error: ")[2]

    def attempt(self, *arguments):
        """Run a command, and return its outcome whatever that is."""
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            status = main([str(argument) for argument in arguments])
        return Outcome(status, out.getvalue(), err.getvalue())
