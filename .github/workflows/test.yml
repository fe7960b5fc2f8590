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
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        # Each keeps its libraries somewhere else.
        python: [python.org, pyenv, homebrew, uv]
    steps:
      - uses: actions/checkout@v4
      - if: matrix.python == 'python.org'
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make an environment from that Python
        run: |
          case ${{ matrix.python }} in
            python.org) python=python ;;
            pyenv)
              brew install pyenv gettext openssl@3 readline sqlite xz
              pyenv install 3.12
              python="$(pyenv prefix "$(pyenv latest 3.12)")/bin/python" ;;
            homebrew)
              brew install python@3.13
              python="$(brew --prefix python@3.13)/bin/python3.13" ;;
            uv)
              brew install uv
              uv python install 3.12
              python="$(uv python find --managed-python 3.12)" ;;
          esac
          make .venv/test PYTHON="$python"
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Install Homebrew's Node, which links to many other formulae
        run: |
          brew install node
          echo "$(brew --prefix node)/bin" >> "$GITHUB_PATH"
      - run: codemode doctor
      - run: echo 'import decimal, lzma, sqlite3, ssl; print(6 * 7)' | codemode run -
      - run: echo 'console.log(6 * 7)' | codemode run --language javascript -
      - name: Run Apple's and Homebrew's tools
        run: |
          codemode exec -- /usr/bin/git log -1
          codemode exec -- git log -1
          codemode exec -- sh -ec 'cd "$TMPDIR"; echo "int main(){}" > a.c; make a; ./a; echo done > /dev/stderr'
      - run: codemode verify --policy data --junit verify.xml
      - run: sh .ci/mac-wheels
      - run: pytest tests/sandbox tests/codemode/test_{corpus,data_policy,files,plain}.py
