# From the repository's root: docker build --file examples/app_controller/Dockerfile --tag IMAGE .
FROM python:3.13-alpine3.22
RUN apk add --no-cache git helm kustomize tini
COPY pyproject.toml README.md LICENSE /library/
COPY src /library/src
RUN pip install --no-cache-dir /library
COPY examples/app_controller /app/examples/app_controller
WORKDIR /app
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
# tini collects the helpers that git leaves behind when it is stopped.
ENTRYPOINT ["tini", "--", "reconcilekit", "run", "examples.app_controller.main"]
