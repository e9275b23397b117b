FROM python:3.12-slim-trixie AS build
# EXTRAS is "[cuda]" for an NVIDIA GPU, or "[train]". PACKAGES is anything else to install.
ARG EXTRAS=""
ARG PACKAGES=""
WORKDIR /src
COPY . .
RUN python -m venv /opt/histovote \
 && /opt/histovote/bin/pip install --no-cache-dir ".${EXTRAS}" ${PACKAGES:+"$PACKAGES"}

FROM python:3.12-slim-trixie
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
