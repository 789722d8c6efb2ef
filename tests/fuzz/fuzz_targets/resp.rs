#![no_main]

libfuzzer_sys::fuzz_target!(init: ternkv::fuzz::resp::TARGET.write_corpus(), |input: &[u8]| (ternkv::fuzz::resp::TARGET.run_input)(input));
