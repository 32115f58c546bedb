bin := ".venv/bin"

# The tests that measure coverage, and those among them that are too slow to trace.
covering := "tests/core tests/log tests/runtime tests/cli tests/projections tests/flows tests/model/test_engine.py tests/model/test_engine_regressions.py tests/model/test_table.py"
untraced := "200_sigkills or retry_resumes_more or enters_its_function_once or with_a_few_calls_each or whenever_workers_are_killed or in_a_rollout_and_a_rollback or need_no_memory_for_each"

# List the recipes
default:
    @just --list

# Create .venv, with everything that the tests and the linters need
setup:
    python3 -m venv .venv
    {{bin}}/pip install -q -e '.[dev]'

# Run the tests; with `-m thorough`, the long ones that are otherwise left out
test *arguments:
    {{bin}}/pytest -n 4 {{arguments}}

# Run ruff, mypy --strict and import-linter
lint:
    {{bin}}/ruff check .
    {{bin}}/ruff format --check .
    {{bin}}/mypy
    {{bin}}/mypy --strict fixtures/examples/volume.py
    {{bin}}/lint-imports

# Measure the branch coverage of log/ and runtime/, and fail under 95%
coverage:
    {{bin}}/coverage erase
    {{bin}}/coverage run -m pytest -q -n 4 {{covering}} -m '' -k 'not ({{untraced}})'
    {{bin}}/coverage combine -q 2>/dev/null # It warns of the files of processes that tests killed.
    rm -f .coverage.*
    {{bin}}/coverage report
    {{bin}}/coverage json -q -o - | {{bin}}/python .ci/branches.py 95

# Install a wheel and a git URL of the last commit outside the checkout, and run each
installed:
    .ci/installed

# Check 100,000 simulated histories
soak *arguments:
    {{bin}}/python -m tests.model.soak {{arguments}}

# Fuzz the parsers with atheris; takes the names of targets, and --seconds for each
fuzz *arguments:
    {{bin}}/pip install -q -e '.[dev,fuzz]'
    {{bin}}/python -m tests.fuzz {{arguments}}

# Run the benchmarks against their peers
bench *arguments:
    {{bin}}/pip install -q -e '.[dev,bench]'
    {{bin}}/python -m tests.benchmarks {{arguments}}

# Generate the diagrams, the debugging guide's output and the reference; --record records its failure
docs *options:
    {{bin}}/python -m tests.docs.diagrams
    {{bin}}/python -m tests.docs.debugging {{options}}
    {{bin}}/python -m tests.compatibility.reference

# At a release: record the documented surface and the stored schema
surface:
    {{bin}}/python -m tests.compatibility

# Kill durafold while it works, and see what survives
demo:
    {{bin}}/durafold demo
