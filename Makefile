# Every target installs what it needs. Only Python 3.11+ and make must be there.

UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
RUN := $(UV) run --locked
LOWEST := .tools/lowest
PYTEST := pytest -n 6 --dist worksteal
# A test would fetch its own program, but a slow download could use up its time.
FETCH := $(RUN) python -m tests.support.programs
PROGRAMS := helm nginx pgbouncer psql
LONG_PROGRAMS := $(PROGRAMS) chromium promtool

# Without cached bytecode, every test process compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-lowest lint soak fuzz bench check-deploy

demo: | $(UV)  ## The real service on a simulated Cloud. `make demo KEEP=1` keeps it running.
	$(RUN) --no-dev --extra embedded followd demo $(if $(KEEP),--keep-running)

test: | $(UV)  ## The quick tests. ARGS goes to pytest.
	$(FETCH) $(PROGRAMS)
	$(RUN) $(PYTEST) -m 'not long' $(ARGS)

test-long: | $(UV)  ## The other tests: chaos, failovers, upgrades, real waits and the browser.
	$(FETCH) $(LONG_PROGRAMS)
	$(RUN) $(PYTEST) -m long $(ARGS)

test-lowest: | $(UV)  ## Every test, on the oldest dependencies that pyproject.toml allows.
	$(FETCH) $(LONG_PROGRAMS)
	$(UV) venv --quiet --clear $(LOWEST)
	$(UV) pip compile --quiet --python $(LOWEST) --resolution lowest-direct --all-extras \
		pyproject.toml --output-file $(LOWEST)/pins.txt
	$(UV) pip install --quiet --python $(LOWEST) -r $(LOWEST)/pins.txt --editable . --group dev
	$(LOWEST)/bin/$(PYTEST) $(ARGS)

lint: | $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

soak: | $(UV)  ## 1,000 random faults on real processes. ARGS takes --faults, --replicas, --seed, --only.
	$(RUN) python -m tests.chaos $(ARGS)

fuzz: | $(UV)  ## Two minutes of fuzzing the parsers. Linux only.
	$(RUN) --with atheris python -m tests.fuzz_parsers -max_total_time=120 $(ARGS)

bench: | $(UV)  ## The workloads of docs/performance.md. ARGS picks some.
	$(RUN) --group bench python -m benchmarks $(ARGS)

check-deploy: | $(UV)  ## The image, the chart and the alerts against real servers. Linux only.
	$(RUN) pytest tests/deploy -o python_files='test_*.py check_*.py' --timeout 1200 $(ARGS)

.tools/uv/bin/uv:
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
