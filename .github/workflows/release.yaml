# On a tag such as v0.1.0, publishes the image and the chart to the repository owner's packages.
name: Release
on:
  push:
    tags: ["v*"]
permissions: {contents: read, packages: write}
defaults:
  run: {shell: bash}

jobs:
  image:
    strategy:
      matrix:
        include: [{arch: amd64, runner: ubuntu-24.04}, {arch: arm64, runner: ubuntu-24.04-arm}]
    runs-on: ${{ matrix.runner }}
    env: {ARCH: "${{ matrix.arch }}", TOKEN: "${{ github.token }}"}
    steps:
      - uses: actions/checkout@v4
      - run: |
          version="${GITHUB_REF_NAME#v}"
          image="ghcr.io/${GITHUB_REPOSITORY,,}:$version-$ARCH"
          docker build --tag "$image" .
          test "$(docker run --rm "$image" --version)" = "weir $version"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$image"

  chart:
    needs: image
    runs-on: ubuntu-24.04
    env: {TOKEN: "${{ github.token }}"}
    steps:
      - uses: actions/checkout@v4
      - run: |
          version="${GITHUB_REF_NAME#v}"
          image="ghcr.io/${GITHUB_REPOSITORY,,}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker buildx imagetools create --tag "$image:$version" "$image:$version-amd64" "$image:$version-arm64"
          sed -i "s|^  repository: weir$|  repository: $image|" charts/weir/values.yaml
          helm package charts/weir --version "$version" --app-version "$version"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push "weir-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
