# One image for every role. Build it from the repository's root:
#   docker build --file docker/Dockerfile --tag replayline .

# Any Debian-like image with Python 3.11, its venv module and its shared library.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# replayline's extras, with commas: atari,minari
ARG EXTRAS=""
# Set it to 1 to add TensorFlow's CUDA libraries for a learner. Untested.
ARG GPU=""

ENV PATH=/opt/replayline/bin:${PATH} PYTHONUNBUFFERED=1 MPLCONFIGDIR=/tmp/matplotlib

# The dependencies come first, around empty packages, so that a change of code keeps this layer.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/replayline \
    && mkdir pipeline tables writers && touch README.md \
    && pip install --no-cache-dir --constraint constraints.txt \
        ".${EXTRAS:+[$EXTRAS]}" ${GPU:+"tensorflow[and-cuda]"} \
    && rm -rf build ./*.egg-info

COPY . .
RUN pip install --no-cache-dir --no-deps --force-reinstall . \
    && rm -rf build ./*.egg-info \
    && useradd --uid 10001 --no-create-home --home-dir /tmp replayline \
    && install --directory --owner replayline --group replayline /runs

# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /runs
ENTRYPOINT ["replayline"]
CMD ["--help"]
