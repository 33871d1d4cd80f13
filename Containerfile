# A site's Nova image, with scheduler-nova in the place of nova-scheduler.
# See docs/build-the-image.rst.
ARG NOVA_IMAGE

FROM ${NOVA_IMAGE} AS build
# This version is downloaded only if the image's Python is older than 3.11.
ARG OWN_PYTHON=3.12
# These are for a site that builds without the internet.
ARG PIP_INDEX_URL
ARG UV_PYTHON_INSTALL_MIRROR
USER 0
COPY . /source
RUN sh /source/etc/container/install.sh /source /layer

# COPY needs no change of user, so this stage keeps the user, entry point and command of Nova's.
FROM ${NOVA_IMAGE}
COPY --from=build /layer/ /
# The site's own filters and weighers, and those of a fork, run in Nova's interpreter.
ENV OS_NOVA_PLUGINS__PYTHON=/opt/scheduler-worker/bin/nova-python
