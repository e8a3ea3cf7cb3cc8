# Each target makes the environment that it needs, if that is missing.

# $(call python,VERSIONS): the first interpreter of these versions that runs, on PATH or among pyenv's.
python = $(shell for v in $(1); do \
	for p in python$$v "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$$v*/bin/python python3; do \
	"$$p" -c "import sys, ensurepip; sys.exit(not sys.version.startswith('$$v.'))" 2>/dev/null \
	&& { echo "$$p"; exit; }; done; done)
NEW := 3.12 3.13 3.14 3.15
PYTHON ?= $(call python,$(NEW) 3.11)
CUDA = $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)
PROMPT ?= Why is the sky blue?
export PROMPT

# $(call environment,INTERPRETER,REQUIREMENTS)
define environment
	@test -n "$(1)" || { echo "$(@D) needs another Python: see the top of the Makefile, or set PYTHON" >&2; exit 1; }
	@echo "Installing into $(@D), which takes a minute or more" >&2
	@test -x $(@D)/bin/pip || "$(1)" -m venv $(@D)
	@$(@D)/bin/pip install $(2) > $(@D)/install.log 2>&1 || { tail -n 30 $(@D)/install.log >&2; exit 1; }
	@touch $@
endef

.PHONY: run test test-slow lint test-arm test-live test-reference test-examples test-tools check-h100 check-cards check-wheel

run: .venv/installed
	@.venv/bin/headrace chat --prompt="$$PROMPT" --temperature=0 --max_tokens=256 $(FLAGS)

test: .venv/installed
	.venv/bin/pytest -q -n 2 --dist loadfile -m "not slow"

# Broad sweeps, and tests that compile programs that no other shares.
test-slow: .venv/installed
	.venv/bin/pytest -q -n 2 --dist loadfile -m slow

# The native kernels' suite for Arm. It needs Debian's qemu-user and gcc-aarch64-linux-gnu.
# The older sets differ only in their whole-number products and their atomics.
test-arm: .venv/installed
	HEADRACE_TEST_ARM=neon_i8mm .venv/bin/pytest -q tests/model/kernels -k "neon_i8mm and not processor"
	for set in neon_dotprod neon; do HEADRACE_TEST_ARM=$$set .venv/bin/pytest -q tests/model/kernels \
		-k "$$set and (8_bit or whole_number)" || exit; done

# mypy needs the five folders under their namespace.
lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/headrace
	MYPYPATH=build/types .venv/bin/mypy --explicit-package-bases \
		$(addprefix -p headrace.,checkpoints engine model sched scripts)

test-live: test-reference test-examples test-tools

# Against transformers. Python 3.11 gets JAX 0.10, whose CPU backend copies arrays in other cases, so the memory tests
# run here too, with those of the native kernels that depend on XLA. So does the test with Flax's nnx, which the
# newest JAX can be too new for.
test-reference: .venv-live/installed
	HEADRACE_TEST_OPTIMISED=1 .venv-live/bin/pytest -q tests/live/test_transformers.py
	.venv-live/bin/pytest -q tests/live/test_round_trip.py
	.venv-live/bin/pytest -q tests/engine/device/test_planner.py tests/engine/device/test_weights.py -k 'planner or nnx'
	.venv-live/bin/pytest -q tests/engine/core/test_same_bits.py tests/engine/device/test_precision.py tests/model/kernels/test_native.py \
		-k 'same_bits and int4 or no_dot or offsets'

test-examples: .venv-live/installed
	.venv-live/bin/pytest -q tests/live/test_examples.py tests/engine/text/test_tokenizer.py

# lm-eval, Ray, and 200 constrained replies.
test-tools: .venv-live/installed
	.venv-live/bin/pytest -q tests/live $(addprefix --ignore=tests/live/test_,transformers.py round_trip.py examples.py)

check-h100 check-cards: export HEADRACE_TEST_OPTIMISED = 1
check-h100 check-cards: export JAX_PLATFORMS = cpu
check-h100: .venv-h100/installed
	.venv-h100/bin/pytest -q tests/h100 -k "not other_models"
	for card in B200 A10G; do HEADRACE_CARD=$$card .venv-h100/bin/pytest -q tests/h100 -k "reference or refused" || exit; done

# Every shape for every card, on the newest JAX, which is too slow for CI.
check-cards: .venv-cards/installed
	for card in H100 B200 RTX5090 A100 A10G L4; do HEADRACE_CARD=$$card .venv-cards/bin/pytest -q tests/h100 || exit; done

# Builds a wheel of the tracked files and answers a question with it, outside the checkout.
check-wheel: .venv/installed
	d=$$(mktemp -d) && trap 'rm -rf "$$d"' EXIT && mkdir "$$d/source" && git ls-files | tar -cT - | tar -xC "$$d/source" \
	&& .venv/bin/pip install -q --no-deps --target "$$d/site" "$$d/source" && cd "$$d" \
	&& PYTHONPATH="$$d/site:$$($(CURDIR)/.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')" \
	$(CURDIR)/.venv/bin/python -S site/bin/headrace chat --prompt="What is the capital of France?" --temperature=0 \
	| grep Paris

.venv/installed: setup.cfg
	$(call environment,$(PYTHON),-e '.[test$(comma)lint$(CUDA)]')

.venv-live/installed: setup.cfg
	$(call environment,$(call python,3.11),torch==2.13.0 -e '.[test$(comma)reference]')

.venv-h100/installed: setup.cfg
	$(call environment,$(call python,$(NEW)),hypothesis pytest 'jax==0.11.2' -e '.[cuda13]')

.venv-cards/installed: setup.cfg
	$(call environment,$(call python,$(NEW)),hypothesis pytest -e '.[cuda12]')

comma := ,
