PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint peers benchmark results saved-models

demo: .venv/plot.installed
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python examples/cartpole_lstm.py

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# Learning, workers, examples, the manual and other processes.
test-slow: .venv/test.installed
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Speed, memory and latency beside the peers. Run nothing else meanwhile.
benchmark: .venv/test.installed peers
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/report_speed.py

# The learning results that benchmarks/results/learning lacks.
results: .venv/test.installed
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/report_learning.py

saved-models: .venv/plot.installed
	$(BIN)/python saved_models/make.py

peers: .peers/sb3/installed .peers/rllib/installed

.venv/%.installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.peers/%/installed: benchmarks/peers/%.txt
	test -x .peers/$*/bin/python || $(PYTHON) -m venv .peers/$*
	.peers/$*/bin/python -m pip install --quiet --requirement $<
	touch $@
