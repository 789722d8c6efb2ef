//! The values of `client-output-buffer-limit` and `maxmemory-clients`.

use super::codec::{TextCodec, parse_memory};
use super::value_domain::ValueDomain;

/// The output buffer limits of one client class. A size of zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputBufferLimit {
    /// A client whose output buffer exceeds this size is disconnected immediately.
    pub hard_bytes: u64,
    /// A client whose output buffer exceeds this size for longer than `soft_seconds` is disconnected.
    pub soft_bytes: u64,
    /// The time for which the output buffer may exceed `soft_bytes`.
    pub soft_seconds: u32,
}

/// The output buffer limits of all client classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputBufferLimits {
    pub normal: OutputBufferLimit,
    pub replica: OutputBufferLimit,
    pub pubsub: OutputBufferLimit,
}

/// The codec for [`OutputBufferLimits`]. A value updates only the classes that it lists.
pub(super) struct OutputBufferLimitsCodec;

impl OutputBufferLimitsCodec {
    const DEFAULT_LIMITS: &str = "normal 0 0 0 slave 268435456 67108864 60 pubsub 33554432 8388608 60";

    fn update_limits(mut limits: OutputBufferLimits, text: &str) -> Result<OutputBufferLimits, String> {
        let args: Vec<_> = text.split_whitespace().collect();
        let (class_args @ [_, ..], []) = args.as_chunks() else {
            return Err("Wrong number of arguments in buffer limit configuration.".to_owned());
        };
        for [class, hard_bytes, soft_bytes, seconds] in class_args {
            let limit = match class.to_ascii_lowercase().as_str() {
                "normal" => &mut limits.normal,
                "replica" | "slave" => &mut limits.replica,
                "pubsub" => &mut limits.pubsub,
                _ => return Err("Invalid client class specified in buffer limit configuration.".to_owned()),
            };
            let (Some(hard_bytes), Some(soft_bytes), Ok(soft_seconds)) =
                (parse_memory(hard_bytes), parse_memory(soft_bytes), seconds.parse())
            else {
                return Err("Error in hard, soft or soft_seconds setting in buffer limit configuration.".to_owned());
            };
            *limit = OutputBufferLimit { hard_bytes, soft_bytes, soft_seconds };
        }
        Ok(limits)
    }
}

impl TextCodec<OutputBufferLimits> for OutputBufferLimitsCodec {
    fn parse(&self, text: &str) -> Result<OutputBufferLimits, String> {
        Self::update_limits(Self::update_limits(OutputBufferLimits::default(), Self::DEFAULT_LIMITS)?, text)
    }

    fn parse_update(
        &self,
        args: &[String],
        current: &OutputBufferLimits,
        _is_repeated: bool,
    ) -> Result<OutputBufferLimits, String> {
        Self::update_limits(*current, &args.join(" "))
    }

    fn format_text(&self, limits: &OutputBufferLimits) -> String {
        [("normal", limits.normal), ("slave", limits.replica), ("pubsub", limits.pubsub)]
            .map(|(class, limit)| format!("{class} {} {} {}", limit.hard_bytes, limit.soft_bytes, limit.soft_seconds))
            .join(" ")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        "any number of `CLASS HARD SOFT SECONDS`".to_owned()
    }
}

/// An amount of memory, absolute or relative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryAmount {
    /// A number of bytes.
    Bytes(u64),
    /// A percentage of a total.
    Percent(u8),
}

impl MemoryAmount {
    /// Returns the amount in bytes. A percentage is relative to `total_bytes`.
    pub fn to_bytes(self, total_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (u128::from(total_bytes) * u128::from(percent) / 100) as u64,
        }
    }
}

/// The codec for [`MemoryAmount`].
pub(super) struct MemoryOrPercent;

impl TextCodec<MemoryAmount> for MemoryOrPercent {
    fn parse(&self, text: &str) -> Result<MemoryAmount, String> {
        match (parse_memory(text), text.strip_suffix('%').map(str::parse::<u64>)) {
            (Some(bytes), _) => Ok(MemoryAmount::Bytes(bytes)),
            (_, Some(Ok(percent @ ..=100))) => Ok(MemoryAmount::Percent(percent as u8)),
            (_, Some(Ok(_))) => Err("percentage argument must be less or equal to 100".to_owned()),
            _ => Err("argument must be a memory or percent value".to_owned()),
        }
    }

    fn format_text(&self, amount: &MemoryAmount) -> String {
        match amount {
            MemoryAmount::Bytes(bytes) => bytes.to_string(),
            MemoryAmount::Percent(percent) => format!("{percent}%"),
        }
    }

    fn document_syntax(&self) -> String {
        "a size, or `0%` to `100%`".to_owned()
    }
}
