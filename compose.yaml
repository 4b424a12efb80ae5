# A grid of five sites, one container each. They elect their master and its backup.
#
#   docker compose up --detach
#   docker compose exec lima gridlb status
#   docker compose exec lima gridlb run --array 1-20 -- sh -c 'sleep 1; echo $GRIDLB_SITE'
#   docker compose exec lima gridlb dashboard
#   docker compose down --volumes
#
# tests/compose/failover.sh takes such a grid through a crash and a partition.
# A container's running jobs end with it: they are `lost`, or run again if submitted with --retries.

x-site: &site
  build:
    context: .
    args:
      BUILDER: ${GRIDLB_BUILDER:-rust:1-slim-bookworm}
  command: [start-site, join]
  # The job keeper outlives its parent, so something must reap it.
  init: true
  # Docker allows no namespaces, so guests get a plain sandbox. Without this, they could not use sockets among themselves.
  cap_add: [SYS_PTRACE]
  restart: on-failure
  healthcheck:
    test: [CMD, gridlb, status]
    interval: 5s
    timeout: 5s
    start_period: 60s

services:
  oslo:
    <<: *site
    command: [start-site, found, "5"]
    hostname: oslo
    volumes: [oslo:/state, shared:/shared, invitation:/invitation]
  lima:
    <<: *site
    command: [start-site, join, --http, "0.0.0.0:7412"]
    hostname: lima
    # Its dashboard, on this machine alone. The certificate is self-signed, so a browser asks once.
    ports: ["127.0.0.1:${GRIDLB_DASHBOARD_PORT:-7412}:7412"]
    environment:
      GRIDLB_DASHBOARD_URL: https://127.0.0.1:${GRIDLB_DASHBOARD_PORT:-7412}
    networks: [default, dashboard]
    volumes: [lima:/state, shared:/shared, "invitation:/invitation:ro"]
  cairo:
    <<: *site
    hostname: cairo
    volumes: [cairo:/state, shared:/shared, "invitation:/invitation:ro"]
  perth:
    <<: *site
    hostname: perth
    volumes: [perth:/state, shared:/shared, "invitation:/invitation:ro"]
  kyoto:
    <<: *site
    hostname: kyoto
    volumes: [kyoto:/state, shared:/shared, "invitation:/invitation:ro"]

networks:
  default:
    # The sites need only each other. Take this out if your jobs need the internet.
    internal: true
  # No port can be published from an internal network. Without masquerading, this one gets no answer from the internet.
  dashboard:
    driver_opts:
      com.docker.network.bridge.enable_ip_masquerade: "false"

volumes:
  oslo:
  lima:
  cairo:
  perth:
  kyoto:
  # Jobs may read and write here at every site.
  shared:
  # Carries the founder's invitation to the other sites. Jobs from other sites cannot read it.
  invitation:
