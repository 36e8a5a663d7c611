FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release && strip target/release/weir

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/weir /usr/local/bin/weir
COPY LICENSE /usr/share/doc/weir/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/weir"]
