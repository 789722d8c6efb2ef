#![no_main]

libfuzzer_sys::fuzz_target!(init: ternkv::fuzz::dispatch::TARGET.write_corpus(), |input: &[u8]| (ternkv::fuzz::dispatch::TARGET.run_input)(input));
