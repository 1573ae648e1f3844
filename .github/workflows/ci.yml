name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, check-wheel]
    env:
      # torch's CPU build, in place of several gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - if: ${{ !startsWith(matrix.target, 'test') }}
        run: make ${{ matrix.target }}
      # The runner has Chrome and PostgreSQL already.
      - if: startsWith(matrix.target, 'test')
        uses: mamba-org/setup-micromamba@v2
      - if: startsWith(matrix.target, 'test')
        run: |
          micromamba create --yes --prefix "$PWD/.tools" --channel conda-forge seaweedfs docker-compose
          PATH="$PATH:$PWD/.tools/bin" .ci/with-postgresql make .venv-d4rl ${{ matrix.target }}
