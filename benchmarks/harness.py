"""What the benchmark scripts share: fresh processes, and small result files."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "RAY_USAGE_STATS_ENABLED": "0"}
ONE_CORE = {"TF_NUM_INTRAOP_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _command(script: str, peer: str | None) -> list[str]:
    python = Path(sys.executable) if peer is None else HERE.parent / ".peers" / peer / "bin" / "python"
    if not python.exists():
        sys.exit(f"{python} is missing. Run `make peers`.")
    return [str(python), str(HERE / script)]


def in_process(script: str, *arguments: object, peer: str | None = None, env: dict | None = None) -> dict:
    """Runs a script, in our environment or a peer's, and returns its last line of JSON with `seconds`."""
    start, command = time.perf_counter(), [*_command(script, peer), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **QUIET, **(env or {})})
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    last = [line for line in done.stdout.splitlines() if line.startswith("{")][-1]
    return {**json.loads(last), "seconds": round(time.perf_counter() - start, 1)}


@contextlib.contextmanager
def waiting(script: str, peer: str | None = None, env: dict | None = None) -> Iterator[Callable[[str], dict]]:
    """Keeps a script's process alive, and gives a function that has it make one call.

    A shared machine's speed drifts within seconds, so contenders must take turns quicker than they start up.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        _command(script, peer), env={**os.environ, **QUIET, **(env or {})}, **pipes
    ) as process:

        def call(words: str) -> dict:
            print(words, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("{"):
                    return json.loads(line)
            raise RuntimeError(f"{script} stopped at {words!r}; its error is above.")

        yield call


def save(name: str, result: dict) -> None:
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(rounded(result)) + "\n")
    draft.replace(path)


def load(name: str) -> dict | None:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def rounded(value: object) -> object:
    """Five significant digits, and null for NaN, which is not JSON."""
    if isinstance(value, dict):
        return {key: rounded(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(part) for part in value]
    if isinstance(value, float):
        return None if value != value else value if value.is_integer() else float(f"{value:.5g}")
    return value


def serve(functions: dict) -> None:
    """The other end: makes the call that the command line names, or else one for each line of input."""
    for name, *arguments in [sys.argv[1:]] if sys.argv[1:] else map(str.split, sys.stdin):
        print("\n" + json.dumps(functions[name](*arguments)), flush=True)
