#![no_main]

libfuzzer_sys::fuzz_target!(init: ternkv::fuzz::acl::TARGET.write_corpus(), |input: &[u8]| (ternkv::fuzz::acl::TARGET.run_input)(input));
