# One recipe for every environment and engine. The build context is a folder that holds its lock.
# The whole CUDA stack comes from the lock, and the harness is mounted at run time.
# Apptainer gets a translation, which knows only the instructions used here.

# The digest is the image index that docker-library/repo-info lists for this tag.
ARG BASE_IMAGE=python:3.12-slim-bookworm@sha256:34386ef0cb081344d7ec1c103ba398e6e9f64e9ab3a1509accc92a4e24a07258
FROM ${BASE_IMAGE}

# Triton and nvcc call the host compiler when a kernel is first used. A base that has these needs
# no Debian mirror. apt stays root, since an unprivileged Apptainer build may have no other user.
RUN dpkg --status g++ libnuma1 >/dev/null 2>&1 \
    || (apt-get -o APT::Sandbox::User=root update \
        && apt-get -o APT::Sandbox::User=root install --yes --no-install-recommends g++ libnuma1 \
        && rm -rf /var/lib/apt/lists/*)

ENV PATH=/opt/env/bin:${PATH} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY requirements.txt /opt/requirements.txt
RUN python3 -m venv /opt/env \
    && /opt/env/bin/pip install --no-cache-dir --no-deps --require-hashes \
        --only-binary :all: --requirement /opt/requirements.txt

# A package with no wheel is built against the locked ones. Its file's comment names the variables.
COPY *.txt /opt/lock/
RUN [ ! -f /opt/lock/source.txt ] \
    || env $(sed -n 's/^# Built with: //p' /opt/lock/source.txt) \
        /opt/env/bin/pip install --no-cache-dir --no-deps --require-hashes \
        --no-build-isolation --requirement /opt/lock/source.txt
