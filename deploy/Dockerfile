# Two images, built from the repository's root. docs/installing.md has the arguments.
#   docker build -f deploy/Dockerfile --target localai .    LocalAI's image, with Enginebay in it
#   docker build -f deploy/Dockerfile --target server .     Enginebay's own HTTP server

ARG LOCALAI_IMAGE=localai/localai:latest
# The system of LocalAI's images, so that the package needs no newer glibc than they have.
ARG BASE_IMAGE=ubuntu:24.04
ARG ENGINE=transformers
ARG VARIANT=cpu

FROM ${BASE_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates python3-dev python3-venv
WORKDIR /usr/src/enginebay
COPY . .
ARG ENGINE
ARG VARIANT
RUN --mount=type=cache,target=/root/.cache/uv \
    make package ENGINE="$ENGINE" VARIANT="$VARIANT" && rm -r .venvs

# `--build-context packages=dist` uses the one package in dist/ instead, and skips the build.
FROM scratch AS packages
COPY --from=build /usr/src/enginebay/dist/ /

FROM ${LOCALAI_IMAGE} AS localai
ARG VARIANT
RUN --mount=source=deploy/runtime-packages.sh,target=/tmp/runtime-packages.sh \
    /tmp/runtime-packages.sh "$VARIANT"
# LocalAI's folder for system backends, since a volume hides whatever an image has in /backends.
COPY --from=packages / /var/lib/local-ai/backends/

FROM ${BASE_IMAGE} AS server
ARG VARIANT
RUN --mount=source=deploy/runtime-packages.sh,target=/tmp/runtime-packages.sh \
    /tmp/runtime-packages.sh "$VARIANT"
COPY --from=packages / /opt/
RUN ln -s /opt/enginebay*/run.sh /usr/local/bin/enginebay \
    && useradd --create-home --home-dir /data enginebay
USER enginebay
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["enginebay", "serve", "--host", "0.0.0.0"]
