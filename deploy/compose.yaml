# The four roles and Redis on one machine. See docs/containers.md.
#   ROLLCAGE_TOKEN=$(openssl rand -hex 20) docker compose -f deploy/compose.yaml up
name: rollcage

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-role: &role
  <<: *hardened
  image: ${IMAGE:-rollcage:0.1.0}
  # The sandbox runs what it compiles there.
  tmpfs: ["/tmp:exec"]
  volumes:
    - cache:/cache
    - &work ${WORK:-..}:/work:ro

x-environment: &environment
  ROLLCAGE_SERVER: http://rollout-server:50051
  ROLLCAGE_TOKEN: ${ROLLCAGE_TOKEN:?set ROLLCAGE_TOKEN, for example to the output of openssl rand -hex 20}
  ROLLCAGE_GUEST_TOKEN:
  HF_TOKEN:

services:
  redis:
    <<: *hardened
    image: docker.io/library/redis:7.2
    user: redis
    command: [redis-server, --dir, /data, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction,
              --protected-mode, "no"]
    volumes: [redis:/data]
    # Only the rollout server is on it.
    networks: [queue]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 150

  rollout-server:
    <<: *role
    build: { context: .., dockerfile: deploy/Containerfile, target: cpu }
    command:
      - rollcage
      - rollout-server
      - --grpc=0.0.0.0:50051
      - --http=0.0.0.0:8000
      - --redis=redis://redis:6379
      - --namespace=${RUN:-default}
      - --data=/var/lib/rollcage
      - --runs=/runs
    environment:
      <<: *environment
      ROLLCAGE_BUDGET_MIB:
    volumes: [weights:/var/lib/rollcage, "runs:/runs:ro"]
    networks: [default, queue]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    depends_on:
      redis: { condition: service_healthy }

  worker:
    <<: *role
    command:
      - rollcage
      - inference-worker
      - --recipe=${RECIPE:-quickstart}
      - &model --set=${MODEL:+model.name=}${MODEL:-}
      - --grpc=0.0.0.0:50052
    environment:
      <<: *environment
      ROLLCAGE_SET:
      ROLLCAGE_KV_CACHE_MIB:
      ROLLCAGE_BATCH_TOKENS:
    depends_on: [rollout-server]

  env-host:
    <<: *role
    command: [rollcage, env-host]
    environment: *environment
    volumes: [cache:/cache, *work, saved:/saved]
    depends_on: [rollout-server]

  trainer:
    <<: *role
    command:
      - rollcage
      - trainer
      - ${RECIPE:-quickstart}
      - *model
      - --out=/runs/${RUN:-default}
    environment:
      <<: *environment
      ROLLCAGE_SET:
    volumes: [cache:/cache, *work, runs:/runs]
    restart: on-failure:3
    # It is stopped first, and has this long to checkpoint.
    stop_grace_period: 10m
    depends_on: [rollout-server, worker, env-host]

networks:
  queue: { internal: true }
volumes: { cache: {}, redis: {}, runs: {}, saved: {}, weights: {} }
