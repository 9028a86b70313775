"""What the benchmark scripts share: fresh processes, and small result files."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "RAY_USAGE_STATS_ENABLED": "0"}


def in_process(script: str, *arguments: object, peer: str | None = None, env: dict | None = None) -> dict:
    """Runs a script, in our environment or a peer's, and returns its last line of JSON with `seconds`."""
    python = Path(sys.executable) if peer is None else HERE.parent / ".peers" / peer / "bin" / "python"
    if not python.exists():
        sys.exit(f"{python} is missing. Run `make peers`.")
    start = time.perf_counter()
    command = [str(python), str(HERE / script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **QUIET, **(env or {})})
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    last = [line for line in done.stdout.splitlines() if line.startswith("{")][-1]
    return {**json.loads(last), "seconds": round(time.perf_counter() - start, 1)}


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
    """The other end of `in_process`: calls the function that the command line names."""
    name, *arguments = sys.argv[1:]
    print("\n" + json.dumps(functions[name](*arguments)), flush=True)
