# A tag such as v0.1.0 drafts a release with the archives and the wheels. Started by hand, it only builds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  archive:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest image, since a binary needs a C library as new as the one that it was built with.
          - { name: linux, runner: ubuntu-22.04, features: "" }
          - { name: cuda, runner: ubuntu-22.04, features: cuda }
          - { name: macos, runner: macos-15, features: "" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install stable --profile minimal && rustup default stable
      - name: Build the archive
        env:
          FEATURES: ${{ matrix.features }}
        run: scripts/package --features "$FEATURES" --out dist
      - name: Try it outside the checkout
        run: |
          tar -xzf dist/*.tar.gz --strip-components=1 -C "$RUNNER_TEMP"
          cd "$RUNNER_TEMP"
          bin/rollcage doctor --device cpu
          bin/rollcage run quickstart --dry-run
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$("$RUNNER_TEMP/bin/rollcage" --version)" = "rollcage ${GITHUB_REF_NAME#v}"
      - name: Build the wheel, and try it in a new environment
        if: matrix.features == ''
        run: |
          pipx run --spec maturin==1.17.3 maturin build --release --out dist
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          cd "$RUNNER_TEMP"
          venv/bin/python -c 'import rollcage.binary; print(rollcage.binary.find_binary())'
          venv/bin/rollcage doctor --device cpu
          venv/bin/envctl --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist/
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: archive
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
