name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # Debian 12 fixes the versions of the compilers, the linters and the emulators.
    container: debian:12
    timeout-minutes: 360
    env:
      CCACHE_DIR: /tmp/ccache
      TARGETS: ${{ (github.event_name == 'push' || github.event_name == 'pull_request') && 'test lint' || 'test-full lint' }}
    steps:
      # Without git, the checkout would be an archive, and `make test-git` needs a repository.
      - name: Install git
        run: |
          apt-get update
          apt-get install -y --no-install-recommends git ca-certificates
          git config --global --add safe.directory '*'
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - name: Test and lint
        run: echo "$TARGETS" | xargs .ci/run

  oldest:
    runs-on: ubuntu-24.04
    # Debian 12 has the oldest Python and the oldest g++ that slantile supports.
    container: debian:12
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Test on the oldest versions of the dependencies
        run: .ci/run test-oldest

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Build and test the manylinux wheels
        run: pipx run 'cibuildwheel>=4,<5' --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ runner.arch }}
          path: wheelhouse/*.whl
