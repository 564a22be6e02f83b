# Every target sets up .venv first. PYTHON must be 3.11 or later.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := runs/demo

.PHONY: install demo lint test test-maths test-ci test-newest test-all pretrained benchmark h100 pins

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "advtext needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@

demo: install
	$(BIN)/python launch/main.py --config=configs/lm.py --workdir=$(DEMO)
	@echo
	$(BIN)/python launch/main.py generate --workdir=$(DEMO) --prompt="If the object" --temperature=0.7 --top_p=0.9
	@printf '\nThe run is in %s.\n' $(DEMO)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The quick tests spend their time compiling, so XLA does not optimise their programs.
QUICK := -n 2 --dist worksteal -m "not slow"
test test-newest: export JAX_DISABLE_MOST_OPTIMIZATIONS = 1
test: $(VENV)/.installed-dev
	$(BIN)/pytest $(QUICK)

# The same on a second Python, with the newest release of each library in place of its pin.
NEWEST := $(VENV)-newest
test-newest:
	$(NEWEST_PYTHON) -m venv --upgrade-deps $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager -e . --group dev
	$(NEWEST)/bin/pytest $(QUICK)

# The losses, the fast paths and the step, with XLA's optimisations on, as users run them.
MATHS := $(wildcard tests/adv_*/test_losses*.py) tests/adv_lm/test_r_drop.py \
	tests/adv_lm/lstm/test_recurrence.py tests/adv_lm/transformer/test_fast_paths.py tests/adv_core/test_step.py
test-maths: $(VENV)/.installed-dev
	$(BIN)/pytest $(QUICK) $(MATHS)

# Each quick test once: the mathematics optimised, and the rest not.
test-ci: test-maths
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest $(QUICK) $(MATHS:%=--ignore=%)

# Downloads the real models (620 MB) that a few tests need. They skip without them.
pretrained: install
	$(BIN)/hf download --quiet distilbert/distilgpt2 config.json model.safetensors tokenizer.json vocab.json merges.txt \
		tokenizer_config.json generation_config.json
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct config.json model.safetensors tokenizer.json \
		vocab.json merges.txt tokenizer_config.json special_tokens_map.json generation_config.json

# The whole models are held to their formulas again, optimised, before the slow tests.
MODELS := $(wildcard tests/adv_lm/*/test_model.py) tests/adv_docgan/test_objectives.py tests/adv_core/test_noise.py
test-all: lint test-ci test-newest
	$(BIN)/pytest $(QUICK) $(MODELS)
	$(BIN)/pytest -m slow -rP

# For example: make benchmark ARGS="train_ptb_awd --rounds=9". It downloads two small models.
benchmark: pretrained
	$(BIN)/pip install --quiet torch==2.13.0 transformers==5.27.1 peft==0.22.0 ctranslate2==4.9.5
	$(BIN)/python -m benchmarks.pytorch.margin
	$(BIN)/python -m benchmarks $(ARGS)

# For example: make h100 ARGS="ptb_awd --top=10". It needs Linux, and no GPU. The CUDA wheels
# (2 GB) stay out of the environment, where JAX would look for a card at every start.
CUDA := $(abspath $(VENV))/cuda
h100: install
	test -d $(CUDA) || { version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(BIN)/pip install --quiet --no-deps --target $(CUDA) jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
		'nvidia-cudnn-cu13==9.*' $(foreach name,cuda-nvrtc cuda-runtime cuda-nvcc nvvm,'nvidia-$(name)==13.*'); }
	@PYTHONPATH=$(CUDA) CUDA_ROOT=$(CUDA)/nvidia/cu13 JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 \
		$(BIN)/python -m benchmarks.h100 $(ARGS)

# Rewrites both requirements files from pyproject.toml. It needs uv.
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --fork-strategy fewest --no-header --no-annotate
pins:
	echo "-e ." | $(COMPILE) - -o requirements.txt
	grep == requirements.txt | $(COMPILE) --group dev -c - -o requirements-dev.txt
