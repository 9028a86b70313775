PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-releases lint docs peers benchmark suite results saved-models

demo: .venv/plot.installed
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python examples/cartpole_lstm.py

test: lint docs
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# Learning, workers, examples, the manual, other processes and long compilations.
test-slow: .venv/test.installed .peers/kserve/installed .peers/browser/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

# The manuals' programs and the examples of earlier releases, from git's history.
test-releases: .venv/test.installed
	$(BIN)/pytest -n 2 --dist worksteal tests/stored/released_programs.py

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in build/site. A broken link or a malformed docstring fails it.
docs: .venv/docs.installed
	$(BIN)/mkdocs build --strict

# Speed, memory and latency beside the peers. Run nothing else meanwhile.
benchmark: .venv/test.installed peers
	$(BIN)/python -m pip install --quiet --no-deps opencv-python-headless  # for Breakout's frames
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/report_speed.py
	$(BIN)/python benchmarks/report_logs.py

# The control and memory tasks that guard the defaults. `make suite ARGS="--trial NAME"` judges a change.
suite: .venv/test.installed .venv/control.installed .peers/sb3/installed
	$(BIN)/python benchmarks/suite.py $(ARGS)

# The other learning results that benchmarks/results/learning lacks.
results: .venv/test.installed .peers/d3rlpy/installed
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/report_learning.py
	$(BIN)/python benchmarks/report_offline.py

saved-models: .venv/plot.installed .venv/onnx.installed
	$(BIN)/python saved_models/make.py

peers: .peers/sb3/installed .peers/rllib/installed .peers/jax/installed .peers/factory/installed

# Its pins contradict each other, so it is installed without them.
.peers/factory/installed: benchmarks/peers/factory.txt
	test -x .peers/factory/bin/python || $(PYTHON) -m venv .peers/factory
	.peers/factory/bin/python -m pip install --quiet --requirement $<
	.peers/factory/bin/python -m pip install --quiet --no-deps sample-factory==2.1.1
	touch $@

# The model server of examples/kserve_server, in an environment without TensorFlow.
.peers/kserve/installed: examples/kserve_server/requirements.txt
	test -x .peers/kserve/bin/python || $(PYTHON) -m venv .peers/kserve
	.peers/kserve/bin/python -m pip install --quiet --requirement $<
	touch $@

# The runtime that docs/browser.md names. The test of that page also needs Chromium, and is skipped without either.
.peers/browser/installed:
	mkdir -p .peers/browser
	if command -v npm; then npm install --silent --prefix .peers/browser $$(grep -o 'onnxruntime-web@[^/]*' docs/browser.md) && touch $@; fi

.venv/%.installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.peers/%/installed: benchmarks/peers/%.txt
	test -x .peers/$*/bin/python || $(PYTHON) -m venv .peers/$*
	.peers/$*/bin/python -m pip install --quiet --requirement $<
	touch $@
