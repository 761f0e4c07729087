"""The command line, run in the process of the tests."""

import contextlib
import io
from dataclasses import dataclass

from vitpe.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Commands:
    """The command line, in this process."""

    def attempt(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([str(argument) for argument in arguments])
        return Outcome(status, out.getvalue(), err.getvalue())

    def __call__(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.status == 0, outcome.err
        return outcome

    def refusal(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.status == 2, outcome.out + outcome.err
        assert outcome.err.count("error: ") == 1
        return outcome.err.partition("error: ")[2]
