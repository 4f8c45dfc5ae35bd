name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash # named, it has pipefail

jobs:
  checks:
    # The tests need 12 GB of memory, which a private repository's standard runner lacks.
    runs-on: ${{ vars.TEST_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: .ci/run

  long:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        include:
          - {target: test-wide}
          - {target: soak, setup: vllm}
          - {target: soak, setup: sglang}
          - {target: soak, setup: hybrid}
    runs-on: ${{ vars.TEST_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # a test upgrades from the last release
      - uses: ./.github/actions/prepare
      - run: make "$TARGET"
        env:
          TARGET: ${{ matrix.target }}
          "ON": ${{ matrix.setup }}

  kind:
    runs-on: ${{ vars.TEST_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    permissions:
      contents: read
    env:
      # The action gives its registry this name, on the runner and on the node.
      IMAGE: kind-registry:5000/kvseal:ci
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - uses: helm/kind-action@ef37e7f390d99f746eb8b610417061a60e82a6cc # v1.14.0
        with:
          # The registry's set-up reads only the default kubeconfig, so no other is named.
          registry: true
      - run: docker build --tag "$IMAGE" . && docker push "$IMAGE"
      # The kernels in SGLang's CPU image need Intel's AMX, which few runners have.
      - run: |
          which=$(grep -q amx_tile /proc/cpuinfo || echo "-k 'not sglang'")
          make test-external KUBECONFIG="$HOME/.kube/config" ARGS="tests/e2e tests/kubelet $which"

  registry:
    if: github.ref_type == 'tag'
    needs: [checks, kind]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
      id-token: write # the signatures' identity
    outputs:
      image: ${{ steps.image.outputs.image }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: |
          version=${GITHUB_REF_NAME#v}
          expect() { grep -qxF "$2" "$1" || { echo "::error file=$1::$1 lacks the line: $2"; exit 1; }; }
          expect pyproject.toml "version = \"$version\""
          expect charts/kvseal/Chart.yaml "version: $version"
          expect charts/kvseal/Chart.yaml "appVersion: $version"
          printf '%s\n' "VERSION=$version" "REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
      - uses: docker/setup-qemu-action@96fe6ef7f33517b61c61be40b68a1882f3264fb8 # v4.2.0
        with:
          platforms: arm64
          cache-image: false
      - uses: docker/setup-buildx-action@37fe631027851001ddb9b187196cc803df7f5f0e # v4.3.0
        with:
          cache-binary: false
      - uses: sigstore/cosign-installer@6f9f17788090df1f26f669e9d70d6ae9567deba6 # v4.1.2
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - name: Push the image with its SBOM, and sign both
        id: image
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --sbom=true --push \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --tag "$REPOSITORY:$VERSION" --metadata-file "$RUNNER_TEMP/built.json" .
          digest=$(jq -er '."containerimage.digest"' "$RUNNER_TEMP/built.json")
          cosign sign --yes --recursive "$REPOSITORY@$digest"
          echo "image=$REPOSITORY@$digest" >> "$GITHUB_OUTPUT"
      - name: Push the chart, which names that image, and sign it
        run: |
          sed -i "s|^  repository: \"\"|  repository: $REPOSITORY|" charts/kvseal/values.yaml
          helm template charts/kvseal --kube-version 1.32.0 | grep -F "$REPOSITORY:$VERSION"
          helm package charts/kvseal
          helm push "kvseal-$VERSION.tgz" "oci://$REPOSITORY/charts" 2>&1 | tee "$RUNNER_TEMP/pushed"
          cosign sign --yes "$REPOSITORY/charts/kvseal@$(sed -n 's/^Digest: //p' "$RUNNER_TEMP/pushed")"

  release:
    needs: registry
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: python3 -m pip wheel --no-deps --wheel-dir dist .
      - name: Publish the wheel
        env:
          GH_TOKEN: ${{ github.token }}
          IMAGE: ${{ needs.registry.outputs.image }}
        run: gh release create "$GITHUB_REF_NAME" dist/*.whl --verify-tag --notes "The image is \`$IMAGE\`."
