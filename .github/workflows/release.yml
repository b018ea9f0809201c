# A tag such as v0.1.0 makes a draft release: the program and its image for each architecture, and the chart.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}

jobs:
  build:
    permissions: {contents: read}
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y nftables
      - name: Build
        env:
          NAME: holdfast-${{ github.ref_name }}-linux-${{ matrix.architecture }}
        run: |
          hack/image "" "dist/$NAME-image.tar"
          test "$(target/release/holdfast --version)" = "holdfast ${GITHUB_REF_NAME#v}"
          tar -czf "dist/$NAME.tar.gz" LICENSE -C target/release holdfast
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.architecture }}", path: dist}

  publish:
    needs: build
    permissions: {contents: write}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package manifests --destination dist
          cd dist
          sha256sum -- * >../SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes -- * ../SHA256SUMS
