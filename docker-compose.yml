# docker compose up                  serve on an NVIDIA GPU, at http://127.0.0.1:8000
# docker compose --profile cpu up    serve on the CPU
# docker compose run --rm train train /data/tiles --recipe default --name lab
# docker compose run --rm cli models alias lab default 2
name: histovote

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-serve: &serve
  <<: *confined
  ports: ["127.0.0.1:${HISTOVOTE_PORT:-8000}:8000"]
  volumes: ["registry:/registry:ro", "workspace:/workspace"]
  environment:
    - HISTOVOTE_WORKSPACE=/workspace
    - HISTOVOTE_MODEL
    - HISTOVOTE_API_KEY
    - HISTOVOTE_WORKERS
    # The names by which other containers reach the service, and any that you add.
    - HISTOVOTE_ALLOW_HOST=gpu cpu histovote-gpu-1 histovote-cpu-1 host.docker.internal ${HISTOVOTE_ALLOW_HOST:-}
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 3m

x-task: &task
  <<: *confined
  command: [--help]
  healthcheck: { disable: true }
  volumes:
    - registry:/registry
    - cache:/home/histovote/.cache
    - ${HISTOVOTE_DATA:-.}:/data:ro

x-nvidia: &nvidia
  resources:
    reservations:
      devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  gpu:
    <<: *serve
    # The empty profile is active only when no other is, so `--profile cpu` leaves this service out.
    profiles: ["", gpu]
    build: { context: ., args: { EXTRAS: "[cuda]" } }
    command: [serve, --device, cuda]
    deploy: *nvidia

  cpu:
    <<: *serve
    profiles: [cpu]
    build: .
    command: [serve, --device, cpu]

  train:
    <<: *task
    profiles: [train]
    build: { context: ., args: { EXTRAS: "[train]" } }

  train-gpu:
    <<: *task
    profiles: [train-gpu]
    build: { context: ., args: { EXTRAS: "[train]", PACKAGES: "tensorflow[and-cuda]" } }
    deploy: *nvidia

  cli:
    <<: *task
    profiles: [cli]
    build: .

volumes:
  registry:
  workspace:
  cache:
