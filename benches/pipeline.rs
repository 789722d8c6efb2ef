//! Measures commands on the main thread's path: dispatch, the handler and the reply, without parsing or sockets.

use divan::Bencher;
use ternkv::bench::{Server, encode_pipeline};

/// Returns `lines` once for each of `indexes`, with `{i}` replaced by the index.
pub fn expand_lines(lines: &[&str], indexes: impl IntoIterator<Item = usize>) -> Vec<String> {
    let expand_for_index = |index: usize| lines.iter().map(move |line| line.replace("{i}", &index.to_string()));
    indexes.into_iter().flat_map(expand_for_index).collect()
}

/// Executes `setup_lines` once, and then measures the pipeline `lines`, which must not change the dataset size.
pub fn measure_pipeline(bencher: Bencher, setup_lines: Vec<String>, lines: Vec<String>) {
    let (mut server, command_count) = (Server::default(), lines.len());
    for lines in [setup_lines, lines] {
        server.parse_pipeline(&encode_pipeline(lines));
        server.execute_and_check_requests();
    }
    bencher.counter(command_count).bench_local(|| server.execute_requests());
}
