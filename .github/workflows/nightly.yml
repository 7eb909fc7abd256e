# What is too slow to run on every change.
name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    strategy:
      fail-fast: false
      matrix:
        target: [coverage, test-engines, test-packaging, test-slow, check-vllm]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      ENGINEBAY_TEST_STRICT: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          name: ${{ matrix.target }}
      - run: make ${{ matrix.target }}
