//! Fuzzes the request parser: its fast path and slow path must give the same result, however the input is split.

use crate::protocol::request::{ParseProgress, RequestLimits, parse_frame, parse_frame_fast_path, transcode_inline};

pub const TARGET: super::FuzzTarget = super::FuzzTarget { run_input, build_seeds };

fn build_seeds() -> Vec<Vec<u8>> {
    let frames = ["*2\r\n$3\r\nGET\r\n$12\r\nhello, world\r\n", "*0\r\n", "*-1\r\n", "*11\r\n$0\r\n\r\n$16385\r\n"];
    frames.into_iter().chain(["SET \"a\\x41\\n\" 'b\\'c'\r\n", "\n"]).map(Vec::from).collect()
}

fn run_input(input: &[u8]) {
    for is_authenticated in [false, true] {
        let limits = RequestLimits { max_bulk_bytes: 1 << 20, is_authenticated };
        if input.starts_with(b"*") {
            check_frame(input, limits);
        }
    }
    let mut frame = Vec::new();
    if matches!(transcode_inline(input, &mut frame), Ok(Some(_))) && !frame.is_empty() {
        assert_eq!(
            check_frame(&frame, RequestLimits { max_bulk_bytes: u64::MAX, is_authenticated: true }),
            Some(frame.len())
        );
    }
}

fn check_frame(input: &[u8], limits: RequestLimits) -> Option<usize> {
    let (mut slow_path_args, mut fast_path_ranges) = (Vec::new(), Vec::new());
    let expected =
        parse_frame(input, limits, &mut ParseProgress::default(), |range| slow_path_args.push(&input[range]));
    match parse_frame_fast_path(input, limits, |range| fast_path_ranges.push(range)) {
        Some(len) => {
            assert_eq!(expected, Ok(Some(len)));
            assert!(fast_path_ranges.into_iter().map(|range| &input[range]).eq(slow_path_args));
        }
        None => assert!(slow_path_args.is_empty()),
    }
    let mut progress = ParseProgress::default();
    let mut results = (1..=input.len()).map(|len| parse_frame(&input[..len], limits, &mut progress, drop));
    assert_eq!(results.find(|result| *result != Ok(None)).unwrap_or(Ok(None)), expected);
    expected.ok().flatten()
}
