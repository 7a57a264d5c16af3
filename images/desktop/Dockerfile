# As ../Dockerfile, with a script before the packages and one after them.
ARG PARENT
FROM $PARENT
ARG PACKAGES
COPY finish.sh desktop/before.sh desktop/after.sh /tmp/build/
RUN sh /tmp/build/before.sh \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $PACKAGES \
    && sh /tmp/build/after.sh \
    && sh /tmp/build/finish.sh \
    && rm -r /tmp/build
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV LANG=C.UTF-8
ENV DISPLAY=:0
ENV GEODE_SANDBOX_SCREEN=1280x800
ENV GSETTINGS_BACKEND=memory
ENV MOZ_REMOTE_SETTINGS_DEVTOOLS=1
ENV NO_AT_BRIDGE=1
CMD ["bash"]
