name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Run a command on the stock system, which restricts user namespaces
        run: |
          python -m venv "$RUNNER_TEMP/stock"
          "$RUNNER_TEMP/stock/bin/pip" install .
          "$RUNNER_TEMP/stock/bin/codemode" doctor
          "$RUNNER_TEMP/stock/bin/codemode" exec -- ls
      - name: Allow user namespaces on this runner, so that every backend is tested
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  macos:
    runs-on: macos-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --upgrade pip && python -m pip install -e . --group test
      - run: codemode doctor
      - run: echo 'print(6 * 7)' | codemode run -
      - run: python -m pytest tests/sandbox
