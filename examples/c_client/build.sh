#!/bin/sh
# Builds cartpole.c on Linux, against the header and libraries in TensorFlow's pip package.
# Usage: [PYTHON=.venv/bin/python] sh examples/c_client/build.sh [OUTPUT]
set -eu
tf=$("${PYTHON:-python}" -c 'import importlib.util as u; print(u.find_spec("tensorflow").submodule_search_locations[0])')
# The default linker takes ten times as long over libraries of this size.
linker=$(command -v ld.gold >/dev/null && echo -fuse-ld=gold || true)
"${CC:-cc}" $linker -std=c11 -Wall -Wextra -isystem "$tf/include" "$(dirname "$0")/cartpole.c" -o "${1:-cartpole}" \
  "$tf/libtensorflow_cc.so.2" "$tf/libtensorflow_framework.so.2" -lm -Wl,-rpath,"$tf"
