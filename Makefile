# Each target does its own set-up, in .venv and build.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
INSTALL := .venv/bin/uv pip install $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode) --python .venv/bin/python
SOURCES = $(shell find include src python/binding examples -name '*.[ch]' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-newest test-vllm test-sglang test-sglang-server sglang-environment test-trainers test-trainers-long trainers-environment lint format sanitize sanitized-programs install test-program

demo: install
	.venv/bin/tokenyard demo $(ARGS)

test: test-program
	set -e; for program in build/python/tokenyard_*tests; do $$program --gtest_brief=1; done
	.venv/bin/pytest -q $(ARGS)

# What a user gets today: the wheel, with the newest transformers and PyTorch that it allows.
test-newest: install
	rm -rf build/newest
	.venv/bin/uv venv --quiet --python .venv/bin/python build/newest
	.venv/bin/pip wheel --quiet --no-build-isolation --no-deps -Cbuild-dir=build/python --wheel-dir build/newest .
	.venv/bin/uv pip install --python build/newest/bin/python --group test-tools "$$(echo build/newest/*.whl)[transformers]"
	build/newest/bin/pytest -q tests/integrations/test_transformers*.py $(ARGS)

# The back end against the engine's own classes, from the wheel and the engine's newest release.
test-vllm: test-%: install
	rm -rf build/$*
	.venv/bin/uv venv --quiet --python .venv/bin/python build/$*
	.venv/bin/pip wheel --quiet --no-build-isolation --no-deps -Cbuild-dir=build/python --wheel-dir build/$* .
	.venv/bin/uv pip install --quiet --python build/$*/bin/python --group test-tools "$$(echo build/$*/*.whl)[$*]"
	build/$*/bin/pytest -q tests/engines/test_$**.py $(ARGS)

test-sglang: sglang-environment
	build/sglang/bin/pytest -q $(filter-out %_server.py,$(wildcard tests/engines/test_sglang*.py)) $(ARGS)

# The whole of `sglang serve`.
test-sglang-server: sglang-environment
	build/sglang/bin/pytest -q tests/engines/test_sglang_server.py $(ARGS)

sglang-environment: install
	rm -rf build/sglang
	.venv/bin/uv venv --quiet --python .venv/bin/python build/sglang
	.venv/bin/pip wheel --quiet --no-build-isolation --no-deps -Cbuild-dir=build/python --wheel-dir build/sglang .
	.venv/bin/uv pip install --quiet --python build/sglang/bin/python --group test-tools --group sglang-cpu build/sglang/*.whl
	.venv/bin/uv pip install --quiet --python build/sglang/bin/python --no-deps sglang==1.0.1

# torchtitan's and Megatron's own trainers, from the wheel and their newest releases. PYTHON must be 3.12 or later.
test-trainers: trainers-environment
	build/trainers/bin/pytest -q $(filter-out %_long.py,$(wildcard tests/trainers/test_*.py)) $(ARGS)

# 100 steps of each, beside their own experts. It prints the losses.
test-trainers-long: trainers-environment
	build/trainers/bin/pytest -q tests/trainers/test_long.py $(ARGS)

trainers-environment: install
	rm -rf build/trainers
	.venv/bin/uv venv --quiet --python .venv/bin/python build/trainers
	.venv/bin/pip wheel --quiet --no-build-isolation --no-deps -Cbuild-dir=build/python --wheel-dir build/trainers .
	.venv/bin/uv pip install --quiet --python build/trainers/bin/python --group test-tools "$$(echo build/trainers/*.whl)[megatron,torchtitan]"

lint: .venv/has-lint test-program
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(SOURCES)
	.ci/tidy build/python

format: .venv/has-lint
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .
	@.venv/bin/clang-format -i $(SOURCES)

sanitize: sanitize-thread sanitize-address,undefined

sanitized-programs: program-thread program-address,undefined

sanitize-%: program-%
	ASAN_OPTIONS=hard_rss_limit_mb=3072:max_allocation_size_mb=1024 'build/$@/tokenyard_tests' --gtest_brief=1

# If the system has OpenBLAS, this build shows that the library needs no Python.
program-address,undefined: NO_PYTHON = $(shell pkg-config --exists openblas && echo -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON)

# AddressSanitizer takes longer to optimise than to run.
program-%: .venv/has-build
	.venv/bin/cmake -S . -B 'build/sanitize-$*' -G Ninja --log-level=WARNING \
	  $(or $(NO_PYTHON),-DPython_EXECUTABLE='$(CURDIR)/.venv/bin/python') \
	  -DCMAKE_CXX_FLAGS_RELEASE=$(if $(findstring thread,$*),-O1,-O0) -DTOKENYARD_CUDA=OFF -DTOKENYARD_TESTS=ON -DTOKENYARD_SANITIZE='$*'
	.venv/bin/cmake --build 'build/sanitize-$*' --target tokenyard_tests

# An editable install. The build is incremental, so it is quick when nothing has changed.
install: .venv/has-build
	.venv/bin/pip install --verbose --no-build-isolation --no-deps -Cbuild-dir=build/python --editable .

test-program: install .venv/has-test
	.venv/bin/cmake -S . -B build/python --log-level=WARNING -DTOKENYARD_TESTS=ON
	.venv/bin/cmake --build build/python --target tokenyard_tests

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv 'pip>=24'

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml | .venv/bin/uv
	$(INSTALL) --requirements pyproject.toml --group $*
	touch $@
