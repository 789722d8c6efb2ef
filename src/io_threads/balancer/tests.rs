//! Runs the balancer against a model of a server with many equal connections.

use super::*;

#[derive(Clone, Copy)]
struct Workload {
    /// The commands per second that the clients would send to an infinitely fast server.
    offered_rate: f64,
    /// Seconds per command.
    socket_cost: f64,
    execution_cost: f64,
    /// The cores that other processes leave to the server.
    available_cores: f64,
}

const SATURATING_WORKLOAD: Workload =
    Workload { offered_rate: 1e9, socket_cost: 9e-6, execution_cost: 1e-6, available_cores: 8.0 };

struct Simulation {
    balancer: Balancer,
    /// The share of all socket work that each thread does.
    socket_shares: Vec<f64>,
    commands_per_second: f64,
    /// The number of times that the serving threads have changed.
    change_count: usize,
}

impl Simulation {
    fn new(thread_count: usize, is_automatic: bool) -> Self {
        let (balancer, mut socket_shares) = (Balancer::new(thread_count, is_automatic), vec![0.0; thread_count]);
        socket_shares[balancer.get_serving_threads().start] = 1.0;
        Self { balancer, socket_shares, commands_per_second: 0.0, change_count: 0 }
    }

    /// Returns the serving threads after `sample_count` samples.
    fn run_samples(&mut self, sample_count: usize, workload: Workload) -> Range<usize> {
        (0..sample_count).for_each(|_| self.run_sample(workload));
        self.balancer.get_serving_threads()
    }

    fn run_sample(&mut self, Workload { offered_rate, socket_cost, execution_cost, available_cores }: Workload) {
        let mut costs = Vec::from_iter(self.socket_shares.iter().map(|share| share * socket_cost));
        costs[0] += execution_cost;
        let max_rate =
            costs.iter().fold(available_cores / (socket_cost + execution_cost), |rate, cost| rate.min(1.0 / cost));
        let rate = offered_rate.min(max_rate);
        let process_cores = rate * (socket_cost + execution_cost);
        let previous_threads = self.balancer.get_serving_threads();
        let transfers = self.balancer.process_sample(&LoadSample {
            busy_fractions: costs.iter().map(|cost| cost * rate).collect(),
            main_socket_fraction: self.socket_shares[0] * socket_cost * rate,
            commands_per_second: rate,
            can_start_trial: true,
            cpu_usage: Some(CpuUsage { process_cores, free_cores: available_cores - process_cores }),
        });
        for Transfer { source_thread, target_thread, load_share } in transfers {
            let moved_share = self.socket_shares[source_thread] * load_share;
            self.socket_shares[source_thread] -= moved_share;
            self.socket_shares[target_thread] += moved_share;
        }
        let serving_threads = self.balancer.get_serving_threads();
        for thread_index in (0..self.socket_shares.len()).filter(|index| !serving_threads.contains(index)) {
            let moved_share = std::mem::take(&mut self.socket_shares[thread_index]) / serving_threads.len() as f64;
            self.socket_shares[serving_threads.clone()].iter_mut().for_each(|share| *share += moved_share);
        }
        self.change_count += usize::from(serving_threads != previous_threads);
        self.commands_per_second = rate;
    }
}

#[test]
fn main_thread_serves_alone_unless_socket_work_saturates_it_and_a_core_is_free() {
    for workload in [
        Workload { offered_rate: 70_000.0, ..SATURATING_WORKLOAD },
        Workload { available_cores: 1.5, ..SATURATING_WORKLOAD },
        Workload { execution_cost: 1e-4, ..SATURATING_WORKLOAD },
    ] {
        let mut simulation = Simulation::new(6, true);
        assert_eq!((simulation.run_samples(200, workload), simulation.change_count), (0..1, 0));
    }
}

#[test]
fn auto_is_at_least_as_fast_as_every_fixed_count() {
    for available_cores in [2.0, 4.0, 8.0, 16.0] {
        for execution_cost in [2e-7, 1e-6, 4e-6, 2e-5] {
            let workload = Workload { available_cores, execution_cost, ..SATURATING_WORKLOAD };
            let get_rate = |thread_count, is_automatic| {
                let mut simulation = Simulation::new(thread_count, is_automatic);
                simulation.run_samples(100, workload);
                simulation.commands_per_second
            };
            let thread_count = (available_cores as usize * 3 / 4).max(2);
            let best_fixed_rate = (1..=thread_count).map(|count| get_rate(count, false)).fold(0.0, f64::max);
            let automatic_rate = get_rate(thread_count, true);
            assert!(
                automatic_rate >= 0.95 * best_fixed_rate,
                "{automatic_rate} < {best_fixed_rate} with {available_cores} cores and cost {execution_cost}"
            );
        }
    }
}

#[test]
fn steady_load_causes_no_oscillation() {
    for execution_cost in [2e-7, 1e-6, 4e-6, 2e-5] {
        for offered_rate in [50_000.0, 120_000.0, 300_000.0, 1e9] {
            let workload = Workload { offered_rate, execution_cost, ..SATURATING_WORKLOAD };
            let mut simulation = Simulation::new(6, true);
            simulation.run_samples(700, workload);
            simulation.change_count = 0;
            simulation.run_samples(TRIAL_BACKOFF_SAMPLES.end as usize, workload);
            assert!(simulation.change_count <= 2, "more than one trial at rate {offered_rate}, cost {execution_cost}");
        }
    }
}

#[test]
fn connections_return_to_the_main_thread_after_the_load_falls_or_the_cores_are_taken() {
    for later_workload in [
        Workload { offered_rate: 10_000.0, ..SATURATING_WORKLOAD },
        Workload { available_cores: 1.2, ..SATURATING_WORKLOAD },
    ] {
        let mut simulation = Simulation::new(6, true);
        assert_eq!(simulation.run_samples(50, SATURATING_WORKLOAD), 1..6);
        assert_eq!(simulation.run_samples(SAMPLES_BEFORE_SHRINK as usize - 1, later_workload), 1..6);
        assert_eq!(simulation.run_samples(30, later_workload), 0..1);
    }
}

#[test]
fn trial_without_gain_is_reverted_and_repeated_less_often() {
    let mut simulation = Simulation::new(6, true);
    let workload = Workload { offered_rate: 90_000.0, ..SATURATING_WORKLOAD };
    assert_eq!(simulation.run_samples(SAMPLES_BEFORE_GROWTH as usize, workload), 0..2);
    assert_eq!(simulation.run_samples(TRIAL_SAMPLES as usize, workload), 0..1);
    assert_eq!((simulation.run_samples(300, workload), simulation.change_count), (0..1, 8));
    assert_eq!(simulation.run_samples(30, SATURATING_WORKLOAD), 1..6, "a higher load ends the backoff");
}

#[test]
fn fixed_count_balances_the_io_threads_and_never_uses_the_main_thread() {
    let mut simulation = Simulation::new(5, false);
    assert_eq!(simulation.run_samples(20, SATURATING_WORKLOAD), 1..5);
    assert_eq!(simulation.socket_shares, [0.0, 0.25, 0.25, 0.25, 0.25]);
    assert_eq!(simulation.run_samples(50, Workload { offered_rate: 0.0, ..SATURATING_WORKLOAD }), 1..5);
}
