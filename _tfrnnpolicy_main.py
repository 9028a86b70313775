"""The arguments of the `tfrnnpolicy` command.

This module lies outside the package because importing that loads TensorFlow, which takes seconds: `--help`
and mistyped arguments are answered before then.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

_EXAMPLES = """\
examples:
  tfrnnpolicy train tfrnnpolicy/CartPoleNoVelocity-v0 --run runs/pole
  tfrnnpolicy evaluate runs/pole --memory
  tfrnnpolicy inspect logs.npz --sequence-length 50
  tfrnnpolicy export runs/pole served --format onnx"""
_OPTIONS = "Each may be repeated. VALUE is read as JSON, or else as text."
_LOAD = "Episodes.load, such as max_bytes=20000000000"
_ENV = "a Gymnasium id, or module:id to import the module that registers it"
_NO_TENSORFLOW = "The command needs TensorFlow. Run `pip install .` in the tfrnnpolicy checkout."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    if importlib.util.find_spec("tensorflow") is None:
        print(f"tfrnnpolicy {arguments.command}: error: {_NO_TENSORFLOW}", file=sys.stderr)
        return 1
    try:
        with _quiet_start():
            import tensorflow as tf

            from tfrnnpolicy import cache_compilations, cli

            with warnings.catch_warnings(action="ignore"):  # nobody asked for it, so it fails in silence
                cache_compilations()
            tf.config.list_logical_devices()  # the search for GPUs is noisy too
        return cli.run(arguments)
    except KeyboardInterrupt:
        advice = " The same command goes on from here." if arguments.command == "train" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return 130


@contextlib.contextmanager
def _quiet_start() -> Iterator[None]:
    """Holds back the process's stderr, where C++ logs, and shows it only after a failure."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"  # later errors still show
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfrnnpolicy",
        description="Train, evaluate and export reinforcement-learning policies with memory.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments, summary in (
        ("train", _train, "train on an env or a log, into a run folder; the same command resumes"),
        ("evaluate", _evaluate, "score a policy or an export in an env"),
        ("estimate", _estimate, "estimate the return of a policy or an export from a log, without an env"),
        ("inspect", _inspect, "describe a log with its plan, a policy or an export"),
        ("export", _export, "write a policy for serving"),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def _train(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [SOURCE] [options]"
    add = command.add_argument
    add("source", nargs="?", metavar="SOURCE", help=f"a log file or folder, or else {_ENV}")
    add("--run", metavar="FOLDER", help="the run folder (default: runs/SOURCE-LEARNER-CORE)")
    add(
        "--preset",
        metavar="NAME",
        help="start from these named settings, and their env if there is no SOURCE",
    )
    add(
        "--learner",
        metavar="NAME",
        help="ppo, bc, marwil, iql, sac or r2d2 (default: ppo for an env, bc for a log)",
    )
    add("--core", metavar="NAME", help="lstm, gru, transformer, linear or none (default: lstm)")
    add("--env-steps", type=int, metavar="N", help="for an env: transitions in all (default: 100000)")
    add("--num-envs", type=int, metavar="N", help="for an env: how many to step together")
    add(
        "--epochs",
        type=int,
        metavar="N",
        help="passes over a log, or parts of --env-steps; each is checkpointed",
    )
    _sizes(command)
    add("--seed", type=int, default=0, metavar="N", help="seeds weights, envs and sampling (default: 0)")
    add("--start-from", metavar="POLICY", help="train on from the policy of a run folder or a .keras file")
    add(
        "--evaluate-on-logs",
        action="store_true",
        help="for a log: estimate the return as training goes on, and keep the best policy by it",
    )
    add("--tensorboard", action="store_true", help="also log to the run folder's tensorboard/")
    add("--quiet", action="store_true", help="show no progress")
    _env_flags(command)
    _log_flags(command)
    _options(
        command,
        policy="the policy, such as units=128",
        learner="the learner, such as learning_rate=3e-4",
        fit="fit, such as validation_split=0.1",
        env="gymnasium.make",
        load=_LOAD,
    )


def _evaluate(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s POLICY [ENV] [options]"
    add = command.add_argument
    add("policy", metavar="POLICY", help="a run folder, a .keras file or an export")
    add("env", nargs="?", metavar="ENV", help=f"{_ENV} (default: the run's own, with its options)")
    add("--episodes", type=int, default=100, metavar="N", help="how many to play (default: 100)")
    add("--seed", type=int, default=0, metavar="N", help="seeds envs and sampling (default: 0)")
    add("--sample", action="store_true", help="sample actions instead of taking the likeliest")
    add("--animation", metavar="FILE.gif", help="save one episode as a GIF; needs the plot extra")
    add(
        "--memory",
        nargs="?",
        const="",
        metavar="FILE.png",
        help="also wipe the memory every 1, 2, 4, ... steps, and draw the returns if given a file",
    )
    _env_flags(command)
    _options(command, env="gymnasium.make")


def _estimate(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s POLICY LOG [options]"
    add = command.add_argument
    add("policy", metavar="POLICY", help="a run folder, a .keras file or an export")
    add("log", metavar="LOG", help="a log file or folder, with rewards")
    add("--horizon", type=int, metavar="N", help="steps in an episode at most (default: as in the log)")
    add("--seed", type=int, default=0, metavar="N", help="seeds the models and their episodes (default: 0)")
    add("--sample", action="store_true", help="sample actions instead of taking the likeliest")
    _log_flags(command)
    _options(command, load=_LOAD)


def _inspect(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s PATH [options]"
    command.add_argument("path", metavar="PATH", help="a log, a run folder, a .keras file or an export")
    _sizes(command)
    _log_flags(command)
    _options(command, load=_LOAD)


def _export(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s POLICY FOLDER [options]"
    add = command.add_argument
    add("policy", metavar="POLICY", help="a run folder or a .keras file")
    add("folder", metavar="FOLDER", help="where to write")
    add("--format", default="tf_saved_model", metavar="NAME", help="tf_saved_model (default), litert or onnx")
    add("--version", type=int, metavar="N", help="write to FOLDER/N, as TensorFlow Serving expects")
    add("--batch-size", type=int, metavar="1", help="constant shapes, for microcontrollers and C")
    add("--probabilities", action="store_true", help="add an output with each discrete choice's probability")
    add("--quantize", metavar="TYPE", help="for litert: float16 or int8 weights, unless decisions change")
    add(
        "--check-on", metavar="SOURCE", help="the log or env to compare decisions on (default: the run's own)"
    )
    add("--episodes", type=int, metavar="N", help="how many to compare them on, in an env (default: 20)")
    _wrapper_flag(command)
    _options(command, env="gymnasium.make", load="Episodes.load, such as time_limit=500")


def _env_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, metavar="N", help="step the envs in N processes")
    _wrapper_flag(command)
    command.add_argument(
        "--info-key",
        dest="info_keys",
        action="append",
        default=[],
        metavar="KEY",
        help="report the mean of this key of info at the end of episodes; may be repeated",
    )


def _wrapper_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--wrapper",
        dest="wrappers",
        action="append",
        default=[],
        type=_wrapper,
        metavar="NAME[=JSON]",
        help="wrap the env in a class of gymnasium.wrappers, or in module:Class, with these keyword "
        "arguments; may be repeated, innermost first",
    )


def _log_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reading a log")
    add = functools.partial(group.add_argument, action=_LoadArgument, default=argparse.SUPPRESS)
    add(
        "--column",
        dest="columns",
        type=_assignment,
        metavar="ROLE=NAME",
        help="a role's column, such as action=Valve; repeat a role for a vector, write observation/KEY for a "
        "part of a dict, and give no NAME if the log lacks the role",
    )
    add(
        "--choices",
        type=_assignment,
        metavar="PART=A,B",
        help="the logged values that stand for 0, 1, ..., such as action=-10,10; may be repeated",
    )
    add(
        "--reward",
        metavar="MODULE:FUNCTION",
        help="computes the rewards from (step, following); the module may lie in the working folder",
    )
    add("--missing", choices=["error", "previous", "drop"], help="what an empty cell gets (default: error)")
    add("--missing-values", type=_names, metavar="A,B", help="codes that also stand for no value")
    add("--max-gap", type=float, metavar="SECONDS", help="cut episodes where more time than this passes")
    add(
        "--time-format",
        metavar="FORMAT",
        help="of times that are not ISO 8601, such as '%%d/%%m/%%Y %%H:%%M'",
    )
    add("--time-limit", type=int, metavar="N", help="the env's limit in steps; a time series is cut at it")
    add("--header", type=_names, metavar="A,B", help="the columns' names, for a text table that has none")


class _LoadArgument(argparse.Action):
    """Adds a flag's value to the arguments of `Episodes.load`, as `--load-option` does."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, _: str | None = None
    ) -> None:
        earlier = dict(namespace.load_options).get(self.dest)
        earlier = earlier if isinstance(earlier, dict) else {}
        if self.dest == "choices":
            value = {**earlier, value[0]: [_number_or_text(choice) for choice in _names(value[1])]}
        elif self.dest == "columns":
            try:
                value = _with_column(earlier, value[0].split("/"), value[1] or None)
            except ValueError:
                raise argparse.ArgumentError(self, f"{value[0]} contradicts an earlier --column") from None
        namespace.load_options = [*namespace.load_options, (self.dest, value)]


def _with_column(columns: dict[str, Any], path: list[str], name: str | None) -> dict[str, Any]:
    """`columns=` with one more name, at a path such as `["observation", "pos"]`."""
    key, *inner = path
    found = columns.get(key)
    if key not in columns:
        return {**columns, key: _with_column({}, inner, name) if inner else name}
    if inner and isinstance(found, dict):
        return {**columns, key: _with_column(found, inner, name)}
    if name and not inner and isinstance(found, str | list):
        return {**columns, key: [found, name] if isinstance(found, str) else [*found, name]}
    raise ValueError(key)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected a name, = and a value, got {text!r}")
    return name, value


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _number_or_text(text: str) -> int | float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _wrapper(text: str) -> tuple[str, dict[str, Any]]:
    name, equals, value = text.partition("=")
    with contextlib.suppress(ValueError):
        options = json.loads(value) if equals else {}
        if isinstance(options, dict):
            return name, options
    raise argparse.ArgumentTypeError(f'expected NAME, or NAME={{"argument": value}} in JSON, got {text!r}')


def _sizes(command: argparse.ArgumentParser) -> None:
    command.add_argument("--sequence-length", type=int, metavar="N", help="time steps in each sequence")
    command.add_argument("--batch-size", type=int, metavar="N", help="sequences in each update")
    command.add_argument("--burn-in", type=int, metavar="N", help="time steps replayed to warm up the memory")


def _options(command: argparse.ArgumentParser, **receivers: str) -> None:
    group = command.add_argument_group("arguments of the Python API", _OPTIONS)
    for name, receiver in receivers.items():
        group.add_argument(
            f"--{name}-option",
            dest=f"{name}_options",
            action="append",
            default=[],
            type=_option,
            metavar="NAME=VALUE",
            help=f"for {receiver}",
        )


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    # As text, "False" would count as true.
    value = {"True": "true", "False": "false", "None": "null"}.get(value, value)
    try:
        return name, json.loads(value)
    except ValueError as error:
        if value.startswith(("[", "{", "(", '"')):
            raise argparse.ArgumentTypeError(f"the value of {name} is not JSON: {value} ({error})") from None
        return name, value


if __name__ == "__main__":
    sys.exit(main())
