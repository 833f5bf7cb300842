# Sourced by scripts/cross-test.

TARGET=aarch64-unknown-linux-gnu
install_from_system gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
export CARGO_BUILD_TARGET=$TARGET CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# Pages of 64 KiB, as on Grace.
export VRAMP_TEST_RUNNER="qemu-aarch64 -p 65536 -L /usr/aarch64-linux-gnu"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$VRAMP_TEST_RUNNER
# Printing a backtrace crashes under this emulator, and one test panics on purpose.
export RUST_BACKTRACE=0

run_tests() {
    source scripts/venv.sh
    cargo build --locked --workspace --lib --bins --test behaviour
    cargo test --locked --workspace --test behaviour -- --quiet || status=1
    VRAMP_BUILD_DIR="$CARGO_TARGET_DIR/$TARGET/debug" python -m pytest -q tests/aarch64 || status=1
}
