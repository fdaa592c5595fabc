# Asked from outside the checkout, where pyenv does not insist on .python-version.
PYTHON ?= "$$(cd / && python3 -c 'import sys; print(sys.executable)')"
VARIANT ?= tiny-en
# Set to https://download.pytorch.org/whl/cpu on Linux to skip PyTorch's CUDA libraries.
TORCH_INDEX ?=

VENV := .venv
BIN := $(VENV)/bin
RUN := $(BIN)/moonshine-export
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Values reach the commands through the environment, so spaces and quotes in them stay text.
export CHECKPOINT BASE_MODEL NAME MODEL_LANGUAGE LICENSE_ID AUDIO BASELINE OUT LICENSE PROFILE CONTRACT FOR VARIANT TORCH_INDEX
# The shell and other tools define some of these names, so only make's own command line counts.
given = $(and $(filter command line,$(origin $(1))),$($(1)))
option = $(if $(call given,$(1)),--$(2) "$$$(1)")
flag = $(if $(filter-out 0 no false,$(call given,$(1))),--$(2))
comma := ,

COMMON = $(call option,CHECKPOINT,checkpoint) $(call option,AUDIO,audio) $(call option,OUT,out) \
	$(call option,NAME,name) $(call option,MODEL_LANGUAGE,language) $(call option,BASE_MODEL,base-model) \
	$(call option,LICENSE_ID,license-id) $(call option,LICENSE,license) $(call flag,FORCE,force)
FORMATS = $(if $(call given,FORMAT),$(subst $(comma), ,$(FORMAT)))
STREAMING_EXTRAS = $(if $(call given,FOR),base,$(if $(filter-out onnx,$(or $(FORMATS),all)),devices,base))
BUNDLES = $(if $(call given,OUT),$$OUT,out)/attention

# Every target installs into the one environment.
.NOTPARALLEL:
.PHONY: help setup setup-clients test test-quick test-installed test-clients lint bench export-streaming always

help:
	@echo "make export-en | export-es | export-LANG   Moonshine Base with word timestamps"
	@echo "make export-en FOR=CLIENT                  only the files for moonshine, sherpa-onnx, transformers-js or onnx"
	@echo "make export-streaming VARIANT=tiny-en      a streaming model; add FOR=moonshine for Moonshine's SDK"
	@echo "make test | test-quick | test-installed | test-clients | lint | bench | setup | setup-clients"
	@echo "Variables: VARIANT CHECKPOINT NAME MODEL_LANGUAGE BASE_MODEL LICENSE_ID LICENSE AUDIO OUT"
	@echo "           PROFILE FORMAT CONTRACT INT8=1 STAND_IN=1 FORCE=1 BASELINE"
	@echo "docs/commands.md explains them."

export-streaming: $(VENV)/installed-$(STREAMING_EXTRAS)
	@$(RUN) streaming "$$VARIANT" $(COMMON) $(addprefix --format ,$(FORMATS)) \
		$(call option,CONTRACT,contract) $(call option,FOR,for) $(call flag,INT8,int8) $(call flag,STAND_IN,stand-in)

export-%: $(VENV)/installed-base always
	@$(RUN) attention $(if $(call given,VARIANT),"$$VARIANT",base-$*) $(COMMON) \
		$(call option,PROFILE,profile) $(call option,FOR,for)

bench: setup-clients
	@test -d "$(BUNDLES)/base-en" -a -d "$(BUNDLES)/base-en-fast" || $(RUN) attention base-en $(call option,OUT,out)
	@for client in moonshine sherpa-onnx transformers-js onnx; do test -d "$(BUNDLES)/base-en-$$client" \
		|| $(RUN) attention base-en --for $$client $(call option,OUT,out) || exit; done
	@test -d "$(BUNDLES)/tiny-en-fast" || $(RUN) attention tiny-en $(call option,OUT,out)
	@$(RUN) bench "$(BUNDLES)/base-en-fast" --full $(call option,AUDIO,audio) $(call option,BASELINE,baseline)
	@$(RUN) bench "$(BUNDLES)/tiny-en-fast" $(call option,AUDIO,audio)

setup: $(VENV)/installed-peers $(VENV)/installed-devices $(VENV)/installed-dev

setup-clients: $(VENV)/installed-peers $(VENV)/installed-clients $(VENV)/web-clients

test: setup
	$(PYTEST)

# These share no exports, so a worker that is done may take over the other's tests.
test-quick: setup
	$(PYTEST) --dist worksteal -m "not real_export"

# The wheel outside the checkout, the script on the oldest versions that it promises, and the README.
test-installed: $(VENV)/installed-dev
	$(BIN)/pytest tests/installed/check_*.py

# Each client's folder in its real clients, and each card's programs as they are printed.
test-clients: setup-clients $(VENV)/installed-dev
	$(BIN)/pytest tests/clients/check_*.py

lint: setup $(VENV)/installed-clients
	.uv/bin/uv lock --check --quiet
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/lint-imports

$(VENV)/web-clients: tools/web-clients/package-lock.json | $(VENV)/installed-clients
	@if node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' 2>/dev/null; then \
		echo "Installing the web clients into $(VENV)" >&2 && \
		cp tools/web-clients/package.json tools/web-clients/package-lock.json $(VENV) && \
		(cd $(VENV) && npm ci --ignore-scripts --no-audit --no-fund --loglevel error >&2) && touch $@; \
	else \
		echo "Node 26 is not on the PATH, so the web clients are not installed and will not be run." >&2; \
	fi

.PRECIOUS: $(VENV)/installed-%
$(VENV)/installed-%: pyproject.toml uv.lock .python-version __init__.py
	@$(PYTHON) tools/install_packages.py $*
	@touch $@
