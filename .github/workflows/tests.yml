name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: actions/cache@v6
        with:
          path: ~/.cache/moonshine-export-tests
          key: trained-model-${{ hashFiles('tests/support/trained_model.py', 'validate/clips/en/*') }}
      - run: make lint
      - run: make test
      - run: .uv/bin/uv python install 3.10
      - run: make test-installed
      - run: make test-clients

  arm:
    name: Export and benchmark Tiny on Arm Linux
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: make export-en VARIANT=tiny-en
      - run: .venv/bin/moonshine-export bench out/attention/tiny-en-fast
