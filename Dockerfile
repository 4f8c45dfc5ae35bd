# One image for the operator, the gate, the Jobs, and the runtime that is copied into an engine's pod.
# The base needs glibc 2.28 or later, CA certificates, and Python 3.11 or later with venv.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
ARG PIP_INDEX_URL=https://pypi.org/simple
ENV UV_DEFAULT_INDEX=${PIP_INDEX_URL} UV_NO_CACHE=1 UV_NO_MANAGED_PYTHON=1
RUN python3 -m venv /uv && /uv/bin/pip install --no-cache-dir uv==0.13.15 \
 && /uv/bin/uv venv --python python3 /opt/kvseal
ENV PATH=/uv/bin:$PATH VIRTUAL_ENV=/opt/kvseal
WORKDIR /source

# `uv sync` would ignore a mirror, and choose wheels for this glibc, which an engine's may predate.
# Another Python needs its own build of cffi's one module.
COPY pyproject.toml uv.lock ./
ARG ENGINE_PYTHONS="3.11 3.12 3.13 3.14"
RUN set -eu; \
    pins="uv export --quiet --frozen --no-dev"; \
    install="uv pip install --require-hashes --no-deps --only-binary :all: \
      --python-platform $(uname -m)-manylinux_2_28"; \
    site=$(echo /opt/kvseal/lib/python3*/site-packages); \
    $pins --no-emit-project > all.txt; \
    $pins --only-emit-package cffi > cffi.txt; \
    $install -r all.txt; \
    for python in ${ENGINE_PYTHONS}; do \
      $install -r cffi.txt --python-version "$python" --target "/cffi/$python"; \
      cp "/cffi/$python"/_cffi_backend.* "$site"; \
    done

COPY README.md LICENSE ./
COPY crds crds
COPY charts charts
COPY operator operator
COPY runtime runtime
# A pod's root is read-only, so bytecode that is not compiled now is compiled at every start.
# Nothing imports the Kubernetes client's asynchronous half, whose bytecode is large.
RUN uv pip install --no-deps . && uv pip check && find /opt/kvseal -name .lock -delete \
 && python3 -m compileall -q -j0 --invalidation-mode unchecked-hash -x /kubernetes/aio/ /opt/kvseal/lib

FROM ${BASE}
COPY --from=build /opt/kvseal /opt/kvseal
ENV PATH=/opt/kvseal/bin:$PATH
USER 65532:65532
ENTRYPOINT ["kvseal"]
