# From the top of the repository: docker build --file deploy/Dockerfile --tag dsparkd .
# The image has no Python. For a torch: or python: drafter, see Dockerfile.gpu.
FROM debian:12-slim AS build
WORKDIR /src
COPY scripts/install scripts/
# hadolint ignore=DL3008
RUN scripts/install build && apt-get install --yes --no-install-recommends dpkg-dev file
COPY . .
RUN cmake --preset release && cmake --build build --target package

FROM debian:12-slim
# hadolint ignore=DL3008
RUN --mount=from=build,source=/src/build,target=/build \
    apt-get update \
    && apt-get install --yes --no-install-recommends /build/dsparkd_*.deb librdmacm1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
USER 65532:65532
EXPOSE 18620 18621
ENTRYPOINT ["dsparkd"]
CMD ["serve", "--help"]
