#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| waltee::fuzz::sql(input));
