#![no_main]

libfuzzer_sys::fuzz_target!(init: ternkv::fuzz::bus::TARGET.write_corpus(), |input: &[u8]| (ternkv::fuzz::bus::TARGET.run_input)(input));
