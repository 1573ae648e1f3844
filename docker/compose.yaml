# Set OFFLINE_RL_TOKEN and POSTGRES_PASSWORD, then: docker compose --file docker/compose.yaml up --build
name: offline-rl

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      VARIANT: ${VARIANT:-cpu}
  init: true
  restart: unless-stopped
  shm_size: 2gb
  volumes:
    - data:/data
    - ${SOURCES:-./sources}:/sources:ro
  environment: &environment
    OFFLINE_RL_HOME: /data
    OFFLINE_RL_DATABASE_URL: postgresql://offline_rl@database/offline_rl
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}

services:
  service:
    <<: *node
    # A job's process must be on a node of the cluster, so this container is one, which takes no work.
    command:
      - sh
      - -c
      - >-
        ray start --address=ray-head:6379 --num-cpus=0 --object-store-memory=500000000
        && exec offline-rl serve --host 0.0.0.0 --port 8000 --allow-root /sources
    environment:
      <<: *environment
      OFFLINE_RL_TOKEN: ${OFFLINE_RL_TOKEN:?Set OFFLINE_RL_TOKEN to a secret of 16 characters or more}
      RAY_ADDRESS: ray-head:6379
    ports:
      - 127.0.0.1:8000:8000
    # Long enough for running jobs to save a checkpoint.
    stop_grace_period: 90s
    depends_on:
      database: {condition: service_healthy}
      ray-head: {condition: service_healthy, restart: true}
      ray-worker: {condition: service_healthy}

  ray-head:
    <<: *node
    command: >-
      ray start --block --head --port=6379 --num-cpus=0 --object-store-memory=500000000
      --include-dashboard=false --disable-usage-stats
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      start_period: 60s

  ray-worker:
    <<: *node
    command: ray start --block --address=ray-head:6379 --object-store-memory=1000000000
    healthcheck:
      test: [CMD-SHELL, test -S /tmp/ray/session_latest/sockets/raylet]
      interval: 5s
      start_period: 60s
    depends_on:
      ray-head: {condition: service_healthy, restart: true}

  database:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: offline_rl
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=offline_rl]
      interval: 5s

volumes:
  data:
  database:
