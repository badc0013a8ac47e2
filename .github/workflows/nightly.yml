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
  nightly:
    name: nightly on ${{ matrix.device }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - device: cpu
            runner: [ubuntu-24.04]
          - device: cuda
            runner: [self-hosted, linux, multi-gpu]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make nightly
        timeout-minutes: 335 # so that there is time left to upload
        env:
          DEVICE: ${{ matrix.device }}
          JOBS: 4
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-${{ matrix.device }}
          path: |
            out/*.xml
            out/*.json
            out/*.html
            out/shrunk/
            out/failed/**/*.log
            out/failed/*/scenario.yaml
