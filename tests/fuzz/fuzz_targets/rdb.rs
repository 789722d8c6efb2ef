#![no_main]

libfuzzer_sys::fuzz_target!(init: ternkv::fuzz::rdb::TARGET.write_corpus(), |input: &[u8]| (ternkv::fuzz::rdb::TARGET.run_input)(input));
