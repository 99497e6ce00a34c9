name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 1,15 * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: Oldest and newest stack, lint, manual
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
      - run: bash .ci/run

  floors:
    name: The lowest version of each dependency
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/floors python "$RUNNER_TEMP/floors" -q

  pre-releases:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    continue-on-error: true
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: ./run.sh test
        env:
          PIP_PRE: "1"
