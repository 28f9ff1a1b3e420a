# `make test-cluster` is not here, because its cluster needs Debian 12 and cgroup v1, which hosted
# runners do not have. `make test-frameworks` needs root and micromamba. .ci/run runs everything.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, demo, test-dashboard, test-package]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # the upgrade test runs the last release
      - uses: actions/setup-python@v5
        with:
          # Tests run jobs under each version. The last version becomes `python3`.
          python-version: |
            3.9
            3.10
            3.12
            3.13
            3.14
            3.11
      - run: make ${{ matrix.target }}
        env:
          PYTEST_ADDOPTS: --no-skips --durations 15
      - if: matrix.target == 'test-package'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
