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
        target: [coverage, test-engines, test-fleet, test-packaging, test-slow, check-vllm]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      ENGINEBAY_TEST_STRICT: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          name: ${{ matrix.target }}
      - if: matrix.target == 'test-fleet'
        name: Install Mooncake's library, and fail where the tests would all skip
        run: sudo apt-get update && sudo apt-get install -y libibverbs1 && unshare -rnm true
      - run: make ${{ matrix.target }}
