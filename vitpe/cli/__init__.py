"""The `vitpe` command line. Each command parses its arguments, calls one function and prints the result.

Start at `main.py`, which imports the module named after the command and calls its `run`. `parser.py` has the argument
parser that they share. A command imports torch only after it has parsed its arguments, so that `--help` is quick.
"""
