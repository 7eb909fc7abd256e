# A tag vVERSION publishes the images, then a release with the wheels and the gallery index.
# It needs the variables IMAGE_REPOSITORY (HOST/PATH) and REGISTRY_USER, and the secret
# REGISTRY_PASSWORD. Without the last two it logs in with the workflow's own token.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}

jobs:
  index:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - id: version
        name: Check that the tag is the project's version
        run: |
          version=$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
          [[ $GITHUB_REF_NAME == "v$version" ]] || { echo "pyproject.toml has $version"; exit 1; }
          echo "version=$version" >>"$GITHUB_OUTPUT"
      - run: make gallery REPOSITORY="$REPOSITORY"
      - uses: actions/upload-artifact@v4
        with: {name: release-index, path: dist/gallery.yaml}

  wheel:
    needs: index
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - name: Check that it has the CPU kernels, which a failed compile only leaves out
        run: unzip -l dist/*.whl | grep 'native/lib.*\.so'
      - uses: actions/upload-artifact@v4
        with: {name: "release-${{ matrix.runner }}", path: dist/*.whl}

  image:
    needs: index
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: enginebay, engine: transformers, variant: cpu, arch: amd64}
          - {name: enginebay, engine: transformers, variant: cpu, arch: arm64}
          - {name: enginebay, engine: transformers, variant: gguf, arch: amd64}
          - {name: enginebay, engine: transformers, variant: gguf, arch: arm64}
          - {name: enginebay, engine: transformers, variant: cuda12, arch: amd64}
          - {name: enginebay, engine: transformers, variant: cuda13, arch: amd64}
          - {name: enginebay, engine: transformers, variant: rocm, arch: amd64}
          - {name: enginebay-vllm, engine: vllm, variant: cuda13, arch: amd64}
          - {name: enginebay-sglang, engine: sglang, variant: cuda13, arch: amd64}
    # The system of LocalAI's images. A package built on a later one would need a later glibc.
    runs-on: ${{ matrix.arch == 'arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 120
    env:
      TAG: ${{ needs.index.outputs.version }}-${{ matrix.variant }}-${{ matrix.name }}
      NAME: ${{ matrix.name }}
      ENGINE: ${{ matrix.engine }}
      VARIANT: ${{ matrix.variant }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for a GPU variant
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: UV_NO_CACHE=1 make image ENGINE="$ENGINE" VARIANT="$VARIANT" && rm -r .venvs
      - name: Log in
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: docker login -u "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}" <<<"$REGISTRY_PASSWORD"
      - name: Push the backend
        run: |
          command -v skopeo || { sudo apt-get update && sudo apt-get install -y skopeo; }
          skopeo copy "oci-archive:dist/$NAME.tar" "docker://$REPOSITORY:$TAG-$ARCH"
          rm "dist/$NAME.tar"
      - name: Push the containers
        if: matrix.variant == 'cpu'
        run: |
          for target in localai server; do
            docker buildx build --file deploy/Dockerfile --target "$target" \
              --build-context packages=dist --push --tag "$REPOSITORY:$TAG-$target-$ARCH" .
          done

  # It publishes whatever was built, so that one image that fails holds back no other.
  publish:
    needs: [index, wheel, image]
    if: ${{ !cancelled() && needs.index.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/download-artifact@v4
        with: {pattern: release-*, merge-multiple: true, path: dist}
      - name: Log in
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: docker login -u "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}" <<<"$REGISTRY_PASSWORD"
      - name: Give each image the tag that the index names, with all of its architectures
        env:
          CPU: ${{ env.REPOSITORY }}:${{ needs.index.outputs.version }}-cpu-enginebay
        run: |
          status=0
          for image in $(sed -n 's|^ *uri: oci://||p' dist/gallery.yaml) "$CPU-localai" "$CPU-server"; do
            sources=()
            for source in "$image-amd64" "$image-arm64"; do
              if docker buildx imagetools inspect "$source" >/dev/null; then sources+=("$source"); fi
            done
            if ((${#sources[@]} == 0)) || ! docker buildx imagetools create --tag "$image" "${sources[@]}"; then
              echo "::error::$image is not published; run the failed jobs again"
              status=1
            fi
          done
          exit "$status"
      - name: Create the release, or complete it on a second run
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null || gh release create "$GITHUB_REF_NAME" --generate-notes
          gh release upload "$GITHUB_REF_NAME" --clobber dist/*
