//! The server's threads as reported by `/proc`, and the distribution of connections across them.

use std::collections::BTreeSet;
use std::thread;

use crate::support::procfs::{assert_idle, get_current_thread_cpus, get_thread_cpus};
use crate::support::{Client, Server, for_each_backend, wait_until};

/// Waits until the IO threads are `io_1` to `io_<count>`, and `is_expected` accepts the CPU affinity of each. Threads
/// set their own name and affinity, possibly after the server's first reply.
#[track_caller]
fn assert_io_threads(server: &Server, count: usize, is_expected: impl Fn(&[usize]) -> bool) {
    wait_until(&format!("there are {count} IO threads on the expected CPUs"), || {
        let threads = get_thread_cpus(server.pid(), "io_");
        threads.keys().cloned().eq((1..=count).map(|number| format!("io_{number}")))
            && threads.values().all(|cpus| is_expected(cpus))
    });
}

/// Starts a server whose affinity is restricted to `cpu`.
fn start_on_cpu(cpu: usize, flags: &str) -> Server {
    let start_server = || {
        assert!(core_affinity::set_for_current(core_affinity::CoreId { id: cpu }));
        Server::start(flags)
    };
    thread::scope(|scope| scope.spawn(start_server).join().unwrap())
}

/// Returns true if the CPU quota is smaller than the CPU set, which disables automatic pinning.
fn has_small_cpu_quota() -> bool {
    thread::available_parallelism().unwrap().get() < get_current_thread_cpus().len()
}

#[test]
fn io_threads_counts_the_main_thread() {
    for count in [1, 2, 4] {
        let server = Server::start(&format!("--io-threads {count}"));
        assert_io_threads(&server, count - 1, |_| true);
        wait_until("the lazy-free thread runs", || get_thread_cpus(server.pid(), "bio_").contains_key("bio_lazy_free"));
    }
}

#[test]
fn auto_starts_io_threads_only_with_multiple_cores_and_serves_light_load_on_the_main_thread() {
    let has_multiple_cores = thread::available_parallelism().unwrap().get() > 1;
    let servers = [(Server::start(""), has_multiple_cores), (start_on_cpu(get_current_thread_cpus()[0], ""), false)];
    for (server, expects_io_threads) in servers {
        let mut client = server.connect();
        assert_eq!(client.get_client_info_field("io-thread"), "0");
        assert_eq!(client.get_stat("io_threads_active"), 0);
        assert_eq!(get_thread_cpus(server.pid(), "io_").contains_key("io_1"), expects_io_threads);
    }
}

#[test]
fn each_io_thread_is_pinned_to_one_allowed_cpu() {
    let allowed_cpus = get_current_thread_cpus();
    assert_io_threads(&Server::start("--io-threads 4"), 3, |cpus| match has_small_cpu_quota() {
        true => cpus == allowed_cpus,
        false => matches!(cpus, [cpu] if allowed_cpus.contains(cpu)),
    });
    for cpu in [allowed_cpus[0], allowed_cpus[allowed_cpus.len() - 1]] {
        assert_io_threads(&start_on_cpu(cpu, "--io-threads 3"), 2, |cpus| cpus == [cpu]);
    }
}

/// The servers of other tests also pin threads, so this asserts only what holds while a few of them are running.
#[test]
fn servers_spread_over_the_cpus_in_any_start_order() {
    let allowed_cpus = get_current_thread_cpus();
    let get_cpus = |server: &Server| get_thread_cpus(server.pid(), "io_").into_values().flatten();
    let servers = thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(|| Server::start("--io-threads 2"))).map(|join_handle| join_handle.join().unwrap())
    });
    wait_until("simultaneous servers use different CPUs", || {
        BTreeSet::from_iter(servers.iter().flat_map(get_cpus)).len() >= allowed_cpus.len().min(2)
    });
    for cpu in [allowed_cpus[0], allowed_cpus[allowed_cpus.len() - 1]] {
        let _later_server = Server::start(&format!("--io-threads 41 --io-threads-cpulist {cpu}"));
        let can_migrate = allowed_cpus.len() > 1 && !has_small_cpu_quota();
        wait_until("the earlier servers migrate off the CPU in a later server's io-threads-cpulist", || {
            servers.iter().flat_map(get_cpus).all(|used_cpu| used_cpu != cpu) == can_migrate
        });
    }
}

#[test]
fn io_threads_cpulist_selects_the_cpus() {
    let allowed_cpus = get_current_thread_cpus();
    for cpu in [allowed_cpus[0], allowed_cpus[allowed_cpus.len() - 1]] {
        let server = Server::start(&format!("--io-threads 3 --io-threads-cpulist {cpu}"));
        assert_io_threads(&server, 2, |cpus| cpus == [cpu]);
    }
}

#[test]
fn pinning_can_be_disabled() {
    let server = Server::start("--io-threads 3 --io-threads-pinning no");
    // Once both threads have served a client, they have passed the point at which they would set their affinity.
    let _clients = server.connect_clients(2);
    assert_io_threads(&server, 2, |cpus| cpus == get_current_thread_cpus());
}

#[test]
fn new_connection_goes_to_the_least_loaded_thread() {
    let get_thread_ids = |clients: &mut [Client]| {
        Vec::from_iter(clients.iter_mut().map(|client| client.get_client_info_field("io-thread")))
    };
    let server = Server::start("--io-threads 4");
    let mut clients = server.connect_clients(9);
    let mut thread_ids = get_thread_ids(&mut clients);
    thread_ids.sort();
    assert_eq!(thread_ids, ["1", "1", "1", "2", "2", "2", "3", "3", "3"]);

    clients.retain_mut(|client| client.get_client_info_field("io-thread") != "2");
    clients[0].wait_for_stat("connected_clients", 6);
    assert_eq!(get_thread_ids(&mut server.connect_clients(3)), ["2", "2", "2"]);
}

#[test]
fn idle_server_does_not_busy_poll() {
    for_each_backend("", |server| {
        let _clients = server.connect_clients(4);
        assert_idle(server.pid());
    });
}
