//! The value of `cluster-slot-stats-enabled`.

use super::codec::TextCodec;

bitflags::bitflags! {
    /// The optional metrics of CLUSTER SLOT-STATS.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SlotMetrics: u8 {
        /// `cpu-usec`.
        const CPU = 1;
        /// `network-bytes-in` and `network-bytes-out`.
        const NETWORK = 1 << 1;
        /// `memory-bytes`.
        const MEMORY = 1 << 2;
    }
}

const METRIC_NAMES: [(&str, SlotMetrics); 3] =
    [("cpu", SlotMetrics::CPU), ("net", SlotMetrics::NETWORK), ("mem", SlotMetrics::MEMORY)];

pub(super) struct SlotMetricsCodec;

impl TextCodec<SlotMetrics> for SlotMetricsCodec {
    fn parse(&self, text: &str) -> Result<SlotMetrics, String> {
        let parse_name = |name: &str| match name {
            "no" => Some(SlotMetrics::empty()),
            "yes" => Some(SlotMetrics::all()),
            _ => METRIC_NAMES.iter().find(|(known_name, _)| *known_name == name).map(|&(_, metric)| metric),
        };
        let metrics: Option<SlotMetrics> = text.to_ascii_lowercase().split(' ').map(parse_name).collect();
        metrics.ok_or_else(|| "argument(s) must be one of the following: no, yes, cpu, net, mem".to_owned())
    }

    fn parse_args(&self, args: &[String], _previous: Option<&SlotMetrics>) -> Result<SlotMetrics, String> {
        self.parse(&args.join(" "))
    }

    fn format_text(&self, value: &SlotMetrics) -> String {
        let names = METRIC_NAMES.iter().filter(|(_, metric)| value.contains(*metric)).map(|&(name, _)| name);
        match value {
            _ if value.is_empty() => "no".to_owned(),
            _ if value.is_all() => "yes".to_owned(),
            _ => Vec::from_iter(names).join(" "),
        }
    }

    fn document_syntax(&self) -> String {
        "`no`, `yes`, or any of `cpu`, `net`, `mem`".to_owned()
    }
}
