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
