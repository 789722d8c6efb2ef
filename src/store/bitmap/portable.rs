//! The framing of Roaring's portable serialization of 32-bit offsets: a header that describes each container, followed
//! by the containers' contents. Integers are little-endian.
//!
//! ```text
//! | cookie | count, or a run flag per container | key, cardinality - 1 | content offsets | contents |
//! | 4      | 4, or 1 bit each                   | 2 + 2 each           | 4 each, or none |          |
//! ```
//!
//! A content does not depend on its position. Rewriting only the header therefore joins the serializations of several
//! segments, or splits one into segments. The `roaring` crate encodes, decodes and validates the contents.

use super::CONTAINER_BYTES;

const COOKIE_WITHOUT_RUNS: u32 = 12346;
/// The high half of this cookie is the container count minus one.
const COOKIE_WITH_RUNS: u16 = 12347;
/// With runs and fewer containers than this, the header omits the content offsets.
const MIN_COUNT_WITH_OFFSETS: usize = 4;
/// A container that is not a run container is a bitset above this cardinality, and otherwise an array.
const MAX_ARRAY_CARDINALITY: usize = 4096;

/// The header fields of one container.
#[derive(Clone, Copy)]
pub struct ContainerHeader {
    /// The high 16 bits of the container's offsets.
    pub key: u16,
    cardinality_minus_one: u16,
    is_run_container: bool,
    pub content_len: usize,
}

/// Removes the first `N` bytes from `bytes`.
pub fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Removes one serialization from the start of `bytes`, and returns its containers and their concatenated contents.
/// Returns `None` if it is truncated or its keys are not ascending.
pub fn parse<'a>(bytes: &mut &'a [u8]) -> Option<(Vec<ContainerHeader>, &'a [u8])> {
    let (count, run_flags) = match u32::from_le_bytes(take_array(bytes)?) {
        COOKIE_WITHOUT_RUNS => (u32::from_le_bytes(take_array(bytes)?) as usize, &[][..]),
        cookie if cookie as u16 == COOKIE_WITH_RUNS => {
            let count = (cookie >> 16) as usize + 1;
            (count, bytes.split_off(..count.div_ceil(8))?)
        }
        _ => return None,
    };
    let descriptions = bytes.split_off(..count.checked_mul(4)?)?.as_chunks().0;
    if run_flags.is_empty() || count >= MIN_COUNT_WITH_OFFSETS {
        bytes.split_off(..count * 4)?;
    }
    let (contents, mut containers) = (*bytes, Vec::<ContainerHeader>::new());
    for (index, &[key_low, key_high, cardinality_low, cardinality_high]) in descriptions.iter().enumerate() {
        let key = u16::from_le_bytes([key_low, key_high]);
        let cardinality_minus_one = u16::from_le_bytes([cardinality_low, cardinality_high]);
        let is_run_container = run_flags.get(index / 8).is_some_and(|flags| flags >> (index % 8) & 1 == 1);
        let content_len = match usize::from(cardinality_minus_one) + 1 {
            _ if is_run_container => 2 + 4 * usize::from(u16::from_le_bytes(*bytes.first_chunk()?)),
            cardinality @ ..=MAX_ARRAY_CARDINALITY => 2 * cardinality,
            _ => CONTAINER_BYTES as usize,
        };
        bytes.split_off(..content_len)?;
        if containers.last().is_some_and(|previous| previous.key >= key) {
            return None;
        }
        containers.push(ContainerHeader { key, cardinality_minus_one, is_run_container, content_len });
    }
    Some((containers, &contents[..contents.len() - bytes.len()]))
}

/// Appends the header for `containers` to `out`.
pub fn write_header(containers: &[ContainerHeader], out: &mut Vec<u8>) {
    let (start, count) = (out.len(), containers.len());
    let has_runs = containers.iter().any(|container| container.is_run_container);
    if has_runs {
        out.extend([COOKIE_WITH_RUNS, (count - 1) as u16].map(u16::to_le_bytes).as_flattened());
        let push_flag = |flags: u8, container: &ContainerHeader| flags << 1 | u8::from(container.is_run_container);
        out.extend(containers.chunks(8).map(|group| group.iter().rfold(0, push_flag)));
    } else {
        out.extend([COOKIE_WITHOUT_RUNS, count as u32].map(u32::to_le_bytes).as_flattened());
    }
    for container in containers {
        out.extend([container.key, container.cardinality_minus_one].map(u16::to_le_bytes).as_flattened());
    }
    if !has_runs || count >= MIN_COUNT_WITH_OFFSETS {
        let mut content_offset = out.len() - start + count * 4;
        for container in containers {
            out.extend((content_offset as u32).to_le_bytes());
            content_offset += container.content_len;
        }
    }
}
