name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # The runners have no GPU, and little room for CUDA's wheels.
  UV_TORCH_BACKEND: cpu

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
        with:
          python: ${{ matrix.python }}
      # First, while .venv holds only the core.
      - run: make demo
      - run: .venv/bin/repairgym doctor
      - run: .ci/run

  thorough:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        target: [test-all, soak, fuzz]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
        with:
          python: "3.13"
      - run: make ${{ matrix.target }}
      - if: failure() && matrix.target == 'fuzz'
        uses: actions/upload-artifact@v4
        with:
          name: fuzz-finds
          path: runs/fuzz
