FROM geode-sandbox/base
WORKDIR /srv/site
RUN echo "Open for business" >index.html
