name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04]
        target: [lint, docs, test, test-slow, check-wheel, check-lowest, check-git-install]
        include:
          - { os: macos-15, target: test }
          - { os: macos-15, target: check-wheel }
    env:
      # torch's CPU build, in place of several gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      # The Linux runner has Chrome and PostgreSQL already.
      WITH_SERVERS: ${{ startsWith(matrix.target, 'test') && startsWith(matrix.os, 'ubuntu') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - if: env.WITH_SERVERS != 'true'
        run: make ${{ matrix.target }}
      - if: env.WITH_SERVERS == 'true'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.target == 'test-slow'
        run: make .venv-lerobot
      - if: env.WITH_SERVERS == 'true'
        run: |
          micromamba create --yes --prefix "$PWD/.tools" --channel conda-forge seaweedfs docker-compose
          PATH="$PATH:$PWD/.tools/bin" .ci/with-postgresql make .venv-d4rl ${{ matrix.target }}
