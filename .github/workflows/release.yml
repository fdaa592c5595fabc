name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency: release

jobs:
  tests:
    uses: ./.github/workflows/tests.yml

  artifacts:
    uses: ./.github/workflows/artifacts.yml

  publish:
    needs: [tests, artifacts]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    environment: release
    env:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: make .venv/installed-base
      - uses: actions/download-artifact@v8
        with:
          pattern: attention-*
          merge-multiple: true
          path: out/attention/
      - uses: actions/download-artifact@v8
        with:
          pattern: streaming-*
          merge-multiple: true
          path: out/streaming/
      - uses: actions/download-artifact@v8
        with:
          pattern: sdk-*
          merge-multiple: true
          path: out/sdk/
      - name: Publish to the hub
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          OWNER: ${{ vars.HUB_OWNER }}
        run: |
          for bundle in out/attention/*/; do
            .venv/bin/moonshine-export publish "$bundle" --repo "$OWNER/moonshine-$(basename "$bundle")"
          done
          .venv/bin/moonshine-export catalog write out/streaming
          .venv/bin/moonshine-export publish out/streaming --repo "$OWNER/moonshine-streaming"
          # anira would download every .ort file of its repository, so these have one of their own.
          .venv/bin/moonshine-export catalog write out/sdk
          .venv/bin/moonshine-export publish out/sdk --repo "$OWNER/moonshine-streaming-sdk"
      - uses: actions/upload-artifact@v7
        with:
          name: pinned-catalogs
          path: |
            out/attention/*.catalog.json
            out/streaming.catalog.json
            out/sdk.catalog.json
