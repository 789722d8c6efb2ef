#![no_main]

libfuzzer_sys::fuzz_target!(init: ternkv::fuzz::config::TARGET.write_corpus(), |input: &[u8]| (ternkv::fuzz::config::TARGET.run_input)(input));
