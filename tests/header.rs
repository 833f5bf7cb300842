//! The committed header must be the one that the source generates.

use std::fs;

fn generate() -> String {
    let config = cbindgen::Config::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/cbindgen.toml")).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs");
    let mut header = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src(source).generate().unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
}

#[test]
fn the_committed_header_is_current() {
    let generated = generate();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/include/vramp.h");
    if std::env::var_os("UPDATE_HEADER").is_some_and(|value| value == "1") {
        fs::write(path, &generated).unwrap();
    }
    let committed = fs::read_to_string(path).unwrap();
    let line = 1 + committed.lines().zip(generated.lines()).take_while(|(old, new)| old == new).count();
    assert!(
        committed == generated,
        "include/vramp.h is out of date from line {line}; run `UPDATE_HEADER=1 cargo test --test header`"
    );
}
