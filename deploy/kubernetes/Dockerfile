# The daemon's image. From the checkout: docker build -f deploy/kubernetes/Dockerfile .
ARG PARENT=python:3.11-slim
FROM $PARENT
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY geode_sandbox /source/geode_sandbox
COPY images /source/images
COPY policies /source/policies
COPY skills /source/skills
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[kubernetes]'
USER 1000:1000
CMD ["geode-sandbox", "serve"]
