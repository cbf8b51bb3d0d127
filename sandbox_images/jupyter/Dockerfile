# A sandbox for the `jupyter` backend: `sandgate images build jupyter`.
# The base needs Python 3.9 or later, with pip.
ARG BASE=python:3.13-slim
FROM ${BASE}

# pip reads these, so a build can use a private index or a folder of wheels.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS

USER root
# A sandbox's root is read-only, so whatever is not byte-compiled here is compiled again by every session.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install \
        --no-cache-dir --disable-pip-version-check --only-binary :all: --no-compile \
        ipykernel jupyter_kernel_gateway \
    && python3 -c "import sysconfig; print(*{sysconfig.get_path(n) for n in ('stdlib', 'platlib')}, sep='\n')" \
        | { python3 -W ignore -m compileall -qq -j 0 -x '/(tests?|debugpy)/' -i - || true; }

USER 65534:65534
# Sandgate gives its own command. This one is for running the image by hand, with KG_AUTH_TOKEN and KG_IP.
ENV HOME=/tmp
CMD ["python3", "-m", "kernel_gateway"]
