# Every image of ours. Where there is no registry, mmdebstrap installs the same list and runs the
# same script, and the ENV and CMD lines below are applied to what it makes.
ARG PARENT
FROM $PARENT
ARG PACKAGES
COPY finish.sh /tmp/finish.sh
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $PACKAGES \
    && sh /tmp/finish.sh \
    && rm /tmp/finish.sh
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV LANG=C.UTF-8
CMD ["bash"]
