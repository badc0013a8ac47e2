# Every target sets up .venv first, if it has to.
PYTHON ?= python3
DEVICE ?= cpu
JOBS ?= 2
FUZZ_EXAMPLES ?= 1000
RELEASES ?= 0.18.2,0.19.2,0.19.6,0.19.9,0.20.3,0.20.4
STRICT ?=
OUT ?= out
SUMMARY ?= $(or $(GITHUB_STEP_SUMMARY),$(OUT)/summary.md)
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.11
# An environment that is named here is used as it stands, and nothing is installed in it.
OLDEST_ENV ?=
NEWEST_ENV ?=
PARTS ?= scenarios tests packages releases latest fuzz oldest newest

BIN := .venv/bin
READY := .venv/.ready
# The project's own tests are written for a CPU.
ON_CPU := CUDA_VISIBLE_DEVICES=
PYTEST := $(ON_CPU) $(BIN)/pytest -n $(JOBS)

.PHONY: smoke test lint nightly $(addprefix nightly-,scenarios tests packages releases latest fuzz oldest newest)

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
nightly:
	@mkdir -p "$(OUT)"; rm -f "$(OUT)/summary.md"; status=0; rows=; \
	for part in $(addprefix nightly-,$(PARTS)); do \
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
	$(PYTEST) -m nightly tests --ignore tests/packages --junitxml "$(OUT)/tests.xml"

# These go in a folder of their own, since Transformers and PEFT change their ways if they find them.
# torchao would compile its step in every process.
nightly-packages: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/packages -r tests/packages/requirements.txt
	PYTHONPATH="$(CURDIR)/.venv/packages" TORCHDYNAMO_DISABLE=1 $(PYTEST) -m nightly tests/packages \
		tests/fixes/test_whole_states.py --junitxml "$(OUT)/packages.xml"

nightly-releases: $(READY)
	$(BIN)/roundtrip versions scenarios/regressions --deepspeed $(RELEASES) --device cpu -j $(JOBS) \
		--json "$(OUT)/releases.json"

nightly-latest: $(READY)
	$(BIN)/roundtrip versions scenarios/smoke scenarios/regressions --deepspeed latest --device cpu -j $(JOBS) \
		--json "$(OUT)/latest.json"

nightly-fuzz: $(READY)
	$(BIN)/roundtrip fuzz --examples $(FUZZ_EXAMPLES) --device $(DEVICE) -j $(JOBS) --out "$(OUT)/shrunk" \
		--json "$(OUT)/fuzz.json"

nightly-oldest: $(if $(OLDEST_ENV),,.venv-oldest/.ready)
	$(call test_in,$(or $(OLDEST_ENV),.venv-oldest),oldest)

nightly-newest: $(if $(NEWEST_ENV),,.venv-newest/.ready)
	$(call test_in,$(or $(NEWEST_ENV),.venv-newest),newest)

test_in = $(ON_CPU) PYTHONPATH="$(CURDIR)" "$(1)/bin/pytest" -n $(JOBS) --junitxml "$(OUT)/$(2).xml"

$(READY): pyproject.toml constraints.txt
	$(call set_up,PYTHON,constraints.txt,dev)

.venv-oldest/.ready: pyproject.toml constraints-oldest.txt
	$(call set_up,OLDEST_PYTHON,constraints-oldest.txt,test)

.venv-newest/.ready: pyproject.toml constraints-newest.txt
	$(call set_up,NEWEST_PYTHON,constraints-newest.txt,test)

# Takes the variable that names the interpreter, the constraints and the extra.
# A venv whose creation was cut short has a python and no pip. torch goes first: DeepSpeed's build looks at it.
define set_up
@$($(1)) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	{ echo "$($(1)) is missing, or older than Python 3.10: make $(1)=..." >&2; exit 1; }
test -x $(@D)/bin/pip || $($(1)) -m venv $(@D)
$(@D)/bin/pip install -c $(2) "$$(grep '^torch==' $(2))"
$(@D)/bin/pip install --quiet -c $(2) -e '.[$(3)]'
touch $@
endef
