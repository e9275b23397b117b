ARG BASE=python:3.12-slim-trixie

FROM $BASE AS build
# EXTRAS is "[cuda]" for an NVIDIA GPU, or "[train]". PACKAGES is anything else to install.
ARG EXTRAS=""
ARG PACKAGES=""
WORKDIR /src
COPY . .
# An image without CUDA's libraries can't load ONNX Runtime's GPU providers, which are its largest files.
RUN python -m venv /opt/histovote \
 && /opt/histovote/bin/pip install --no-cache-dir --no-compile ".${EXTRAS}" ${PACKAGES:+"$PACKAGES"} \
 && cd /opt/histovote/lib/python*/site-packages \
 && case "$EXTRAS $PACKAGES" in *cuda*) ;; *) rm -f onnxruntime/capi/*_providers_cuda.so onnxruntime/capi/*_providers_tensorrt.so ;; esac \
 && rm -f onnxruntime/capi/libonnxruntime.so* \
 && find pandas scipy sklearn -type d -name tests -prune -exec rm -r {} + \
 && (python -m compileall -q -j 0 . || true)

FROM $BASE
# New volumes take their owner from these folders.
RUN useradd --uid 10001 --create-home histovote \
 && install -d -o histovote -g histovote /registry /workspace /home/histovote/.cache
COPY --from=build /opt/histovote /opt/histovote
# The service listens on all of the container's addresses. Where its port is published decides who can reach it.
ENV PATH=/opt/histovote/bin:$PATH \
    HISTOVOTE_REGISTRY=/registry \
    HISTOVOTE_HOST=0.0.0.0 \
    HISTOVOTE_PORT=8000
USER 10001
WORKDIR /home/histovote
VOLUME /registry
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['HISTOVOTE_PORT'])); c.request('GET', '/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["histovote"]
CMD ["serve"]
