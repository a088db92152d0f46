# On a tag such as v0.3.0, publishes the wheel, both images with their SBOMs, and the chart.
# It needs the variables REGISTRY (a host and an owner) and REGISTRY_USER, and the secret
# REGISTRY_TOKEN. It has never run.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}
  REGISTRY_USER: ${{ vars.REGISTRY_USER }}

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: The tag is the package's version and the chart's
        run: |
          grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" service/rollserve/__init__.py
          grep -Fx "version: ${GITHUB_REF_NAME#v}" helm/rollserve/Chart.yaml
          grep -F "  tag: ${GITHUB_REF_NAME#v}-" helm/rollserve/values.yaml

  images:
    needs: check
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        device: [gpu, cpu]
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Free the disk that an image needs
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - uses: docker/setup-buildx-action@v3
      - env:
          TOKEN: ${{ secrets.REGISTRY_TOKEN }}
          CHOSEN: ${{ matrix.device }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$TOKEN"
          make image BUILDER="docker buildx" BUILD_FLAGS="--sbom=true --push" \
            DEVICE="$CHOSEN" IMAGE="$REGISTRY/rollserve"

  wheel-and-chart:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build them, with the published image as the chart's default
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" wheel --no-deps --wheel-dir dist .
          yq --inplace '.image.repository = strenv(REGISTRY) + "/rollserve"' helm/rollserve/values.yaml
          helm package helm/rollserve --destination dist
      - env:
          TOKEN: ${{ secrets.REGISTRY_TOKEN }}
          GH_TOKEN: ${{ github.token }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$TOKEN"
          helm push dist/*.tgz "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "See CHANGELOG.md."
