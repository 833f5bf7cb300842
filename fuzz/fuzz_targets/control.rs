#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (request, reply) = vramp::control::serve_bytes(input);
    assert_eq!(request.is_some(), reply.is_ok());
});
