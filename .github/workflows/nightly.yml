name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  cpu:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: cpu, python: "3.11", parts: scenarios tests packages releases latest fuzz}
          - {name: oldest, python: "3.10", parts: oldest}
          - {name: newest, python: "3.11", parts: newest}
    runs-on: ubuntu-24.04
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make nightly
        timeout-minutes: 335 # so that there is time left to upload
        env:
          PARTS: ${{ matrix.parts }}
          JOBS: 4
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-${{ matrix.name }}
          path: |
            out/*.xml
            out/*.json
            out/*.html
            out/shrunk/
            out/failed/**/*.log
            out/failed/*/scenario.yaml

  # A job that no runner takes waits for a day, so this one exists only once the variable gives a runner's label.
  cuda:
    if: vars.GPU_RUNNER != ''
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER }}"]
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make nightly
        timeout-minutes: 335
        env:
          PARTS: scenarios fuzz
          DEVICE: cuda
          STRICT: ${{ vars.GPU_STRICT == 'true' && '--strict' || '' }}
          FUZZ_EXAMPLES: 300 # phases take turns on a single GPU
          JOBS: 4
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-cuda
          path: |
            out/*.json
            out/*.html
            out/shrunk/
            out/failed/**/*.log
            out/failed/*/scenario.yaml
