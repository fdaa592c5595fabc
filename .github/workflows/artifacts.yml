name: Artifacts

on:
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  attention:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        variant: [base-en, tiny-en, base-es]
    env:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
      NAME: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: make "export-${NAME#*-}" VARIANT="$NAME"
      - uses: actions/upload-artifact@v7
        with:
          name: attention-${{ matrix.variant }}
          path: out/attention/
          if-no-files-found: error

  streaming:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix: &streaming
        variant: [tiny-en, small-en, tiny-de, small-de]
        contract: [anira, fast]
    env:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
      NAME: ${{ matrix.variant }}
      KIND: ${{ matrix.contract }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: make export-streaming VARIANT="$NAME" CONTRACT="$KIND"
      - uses: actions/upload-artifact@v7
        with:
          name: linux-${{ matrix.variant }}-${{ matrix.contract }}
          path: out/streaming/
          if-no-files-found: error

  sdk:
    name: Streaming for Moonshine's SDK
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        variant: [tiny-en, small-en, medium-en, tiny-de, small-de]
    env:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
      NAME: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: make setup-clients
      - run: make export-streaming VARIANT="$NAME" FOR=moonshine
      - uses: actions/upload-artifact@v7
        with:
          name: sdk-${{ matrix.variant }}
          path: out/streaming/
          if-no-files-found: error

  core-ml:
    name: Check on Apple's runtime
    needs: streaming
    runs-on: macos-15
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix: *streaming
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: linux-${{ matrix.variant }}-${{ matrix.contract }}
          path: out/streaming/
      - run: make setup
      - run: .venv/bin/moonshine-export check out/streaming/*/ --record
      - uses: actions/upload-artifact@v7
        with:
          name: streaming-${{ matrix.variant }}-${{ matrix.contract }}
          path: out/streaming/
          if-no-files-found: error
