FROM geode-sandbox/base
WORKDIR /app
