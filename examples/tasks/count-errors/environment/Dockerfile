FROM geode-sandbox/base
WORKDIR /app
COPY access.log .
