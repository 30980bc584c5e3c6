# Run these with ./run, which first installs what they need.

set positional-arguments

# Tests and benchmarks take their S3 server from here if it is there, and else use moto's.
seaweedfs := justfile_directory() / ".tools/seaweedfs/bin"

export PATH := justfile_directory() / ".venv/bin:" + env("PATH") + ":" + seaweedfs

# Sandboxes need root. sudo would otherwise replace PATH, and with it the virtual environment.
root := if `id -u` == "0" { "" } else { 'sudo --preserve-env env "PATH=$PATH"' }

[private]
default:
    @just --list --unsorted

# Grade 16 honest, idle and cheating rollouts on a real Python package, and show why
demo:
    @{{ root }} python examples/demo.py

# Run the tests, on real sandboxes, three files at a time; arguments go to pytest
test *ARGS: _harnesses
    @{{ root }} python -m pytest -m "not slow and not vm and not parity" \
        -n 3 --dist loadfile --no-loadscope-reorder "$@"

# Run the long forms of the fault tests and others; arguments go to pytest
test-slow *ARGS: _harnesses
    @{{ root }} python -m pytest -m "slow and not vm" --timeout 1800 "$@"

# Run the tests that boot virtual machines; arguments go to pytest
test-vm *ARGS:
    @{{ root }} python -m pytest -m vm --timeout 1800 "$@"

# Give the same image and commands to dsec and to Docker, and compare; arguments go to pytest
test-parity *ARGS:
    @{{ root }} python -m pytest -m parity --timeout 3600 "$@"

# Check the style, the types, the import rules and the C
[parallel]
lint: _lint-core _lint-adapters

_lint-core:
    ruff check .
    ruff format --check .
    mypy
    lint-imports

_lint-adapters: _harnesses
    mypy --python-executable .tools/harnesses/bin/python --python-version 3.12 \
        $(find sdk/dsec/harnesses -name "*.py")
    python nodes/native/build.py --werror

# Run a benchmark from benchmarks/; most run beside other tools
bench NAME *ARGS:
    @DSEC_EXTRA_PACKAGES="{{ if NAME == "images" { "" } else { "bubblewrap podman runc" } }}" ./run _bench "$@"

_bench NAME *ARGS:
    @name=$1; shift; {{ root }} python -m "benchmarks.$name" "$@"

# Install everything, and say what this host still lacks
setup:
    @{{ root }} dsec doctor

# Pin the dependencies in pyproject.toml; --upgrade moves them to their newest releases
pin *ARGS:
    uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
        --group dev --output-file requirements.txt pyproject.toml "$@"
    uv pip compile --quiet --python-platform linux --python-version 3.12 --no-header --no-annotate \
        --all-extras --output-file tests/harnesses/requirements.txt pyproject.toml "$@"

_harnesses:
    @tests/harnesses/install
