# Every target sets up .venv first, if it has to.
PYTHON ?= python3
DEVICE ?= cpu
JOBS ?= 2
FUZZ_EXAMPLES ?= 1000
RELEASES ?= 0.18.2,0.19.2,0.19.6,0.19.9,0.20.3
STRICT ?= --strict
OUT ?= out
SUMMARY ?= $(or $(GITHUB_STEP_SUMMARY),$(OUT)/summary.md)

BIN := .venv/bin
READY := .venv/.ready
# The project's own tests are written for a CPU.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n $(JOBS)
NIGHTLY_PARTS := nightly-scenarios nightly-tests nightly-releases nightly-latest nightly-fuzz

.PHONY: smoke test lint nightly $(NIGHTLY_PARTS)

smoke: $(READY)
	$(BIN)/roundtrip run --device $(DEVICE) -j $(JOBS)

test: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs every part, even after one has failed, and then fails if any did.
nightly: $(READY)
	@mkdir -p "$(OUT)"; rm -f "$(OUT)/summary.md"; status=0; rows=; \
	for part in $(NIGHTLY_PARTS); do \
		started=$$(date +%s); \
		if $(MAKE) --no-print-directory $$part; then result=passed; else result=FAILED; status=1; fi; \
		rows="$$rows| $$part | $$result | $$(($$(date +%s) - started)) |\n"; \
	done; \
	printf '\n| part | result | seconds |\n|---|---|---|\n%b' "$$rows" | tee -a "$(SUMMARY)"; \
	exit $$status

nightly-scenarios: $(READY)
	$(BIN)/roundtrip run scenarios --device $(DEVICE) $(STRICT) -j $(JOBS) --work "$(OUT)/failed" \
		--json "$(OUT)/scenarios.json" --html "$(OUT)/scenarios.html" --summary "$(SUMMARY)"

nightly-tests: $(READY)
	$(PYTEST) -m nightly tests --junitxml "$(OUT)/tests.xml"

nightly-releases: $(READY)
	$(BIN)/roundtrip versions scenarios/regressions --deepspeed $(RELEASES) -j $(JOBS) --json "$(OUT)/releases.json"

nightly-latest: $(READY)
	$(BIN)/roundtrip versions scenarios/smoke scenarios/regressions --deepspeed latest -j $(JOBS) \
		--json "$(OUT)/latest.json"

nightly-fuzz: $(READY)
	$(BIN)/roundtrip fuzz --examples $(FUZZ_EXAMPLES) --device $(DEVICE) -j $(JOBS) --out "$(OUT)/shrunk" \
		--json "$(OUT)/fuzz.json"

# A venv whose creation was cut short has a python and no pip. torch goes first: DeepSpeed's build looks at it.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
