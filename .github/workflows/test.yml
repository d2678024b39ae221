name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - if: runner.os == 'Linux'
        run: make test
      # The simulated GPU needs Triton, which exists for Linux only.
      - if: runner.os != 'Linux'
        run: python -m pip install -e ".[dev]"
      - if: runner.os != 'Linux'
        run: python -m pytest -q -n auto --ignore tests/cuda
