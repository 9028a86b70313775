"""The `tfrnnpolicy` command, whose arguments `_tfrnnpolicy_main` parses."""

from __future__ import annotations

import contextlib
import json
import sys
from argparse import Namespace

import gymnasium as gym

from tfrnnpolicy.cli import commands, training

__all__: list[str] = []

_COMMANDS = {
    "train": training.train,
    "evaluate": commands.evaluate,
    "estimate": commands.estimate,
    "inspect": commands.inspect,
    "export": commands.export,
}
# What the API raises for bad input. Anything else is a bug, ours or an env's, and keeps its traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError, gym.error.Error)


def run(arguments: Namespace) -> int:
    """Runs a command and returns its exit status. Only the result goes to stdout."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            text, facts = _COMMANDS[arguments.command](arguments)
    except _USER_ERRORS as error:
        if arguments.traceback:
            raise
        print(f"tfrnnpolicy {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    # JSON has no NaN, which a return is until an episode has ended.
    facts = json.loads(json.dumps(facts), parse_constant=lambda _: None)
    print(json.dumps(facts, indent=2) if arguments.json else text)
    return 0
