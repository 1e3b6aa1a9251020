name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyPI's torch for Linux brings gigabytes of CUDA. pip prefers this index's CPU build of the pinned version.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  # Windows has no make, so these steps spell out `make test` and `make test-slow`.
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install torch
        run: python -m pip install --constraint constraints.txt torch
      - name: Install dkgp
        run: python -m pip install --constraint constraints.txt --editable ".[test]"
      - name: Quick tests
        run: python -m pytest -q -n 2 -m "not slow"
      - name: Slow tests
        run: python -m pytest -q -n 2 -m slow

  check:
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, check-install]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # check-install has pip clone this checkout
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make ${{ matrix.target }}
