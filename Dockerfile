# One site of the demo in compose.yaml: a static gridlb, and a static busybox to give jobs a shell.

# Any Debian image with Rust and a C compiler. tests/compose/offline-builder.sh makes one without a registry.
ARG BUILDER=rust:1-slim-bookworm

FROM ${BUILDER} AS build
RUN apt-get update && apt-get install -y --no-install-recommends busybox-static
WORKDIR /image
RUN mkdir bin etc && mkdir -m 1777 tmp && mkdir -p var && mkdir -m 1777 var/tmp shared \
    && mkdir -m 700 root state invitation \
    && cp /bin/busybox bin/ && for tool in $(busybox --list | grep -vx busybox); do ln -s busybox "bin/$tool"; done \
    && printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n' > etc/passwd \
    && printf 'root:x:0:\nnogroup:x:65534:\n' > etc/group
WORKDIR /source
COPY . .
RUN binary=$(packaging/compile.sh) && mv "$binary" /image/bin/ && rm -r target

FROM scratch
COPY --from=build /image /
COPY tests/compose/start-site.sh /bin/start-site
ENV PATH=/bin GRIDLB_DIR=/state
WORKDIR /root
CMD ["gridlb", "agent"]
