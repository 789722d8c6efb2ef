//! HRANDFIELD and SRANDMEMBER on fields, some of which may have expired.

use fastrand::Rng;

use crate::commands::sampling::{Population, SampleRequest};
use crate::engine::{Context, InlineLimit, Result};
use crate::protocol::Reply;
use crate::store::Key;
use crate::store::fields::{Field, FieldType, FieldsRef};

/// Deletes expired fields of `key`, so that sampling normally need not skip any, and returns the remaining fields.
#[cold]
pub fn expire_some_fields<'a, T: FieldType>(cx: &'a mut Context, key: Key) -> Option<FieldsRef<'a, T>> {
    let keyspace = &mut cx.engine.keyspace;
    keyspace.expire_some_members(cx.db, key);
    keyspace.peek_entry(cx.db, key).map(|entry| FieldsRef::new(entry, keyspace.get_expiry_cutoff()))
}

/// Samples the live fields among `fields`, which is `None` if the key does not exist, and writes the complete reply.
pub fn write_sample<T: FieldType>(
    fields: Option<FieldsRef<T>>,
    sample: SampleRequest,
    limit: InlineLimit,
    rng: &mut Rng,
    reply: &mut Reply,
) -> Result {
    if let Some(fields) = fields {
        let scanned_count = if fields.may_have_expired_fields() { fields.len() } else { 0 };
        limit.check_read(fields.estimate_work(sample.estimate_work(fields.len())).max(scanned_count))?;
    }
    sample.write_reply(fields.map(LiveFields::new).filter(|fields| fields.live_count > 0), rng, reply)
}

/// The fields of a collection that have not expired.
struct LiveFields<'a, T> {
    fields: FieldsRef<'a, T>,
    live_count: usize,
    /// Populated only if the collection still contains expired fields, which random selection could otherwise return.
    live_fields: Vec<Field<'a>>,
}

impl<'a, T: FieldType> LiveFields<'a, T> {
    fn new(fields: FieldsRef<'a, T>) -> Self {
        if !fields.may_have_expired_fields() {
            return Self { fields, live_count: fields.len(), live_fields: Vec::new() };
        }
        let live_fields = Vec::from_iter(fields.iter());
        Self { fields, live_count: live_fields.len(), live_fields }
    }
}

impl<'a, T: FieldType> Population for LiveFields<'a, T> {
    type Name = &'a [u8];
    type Value = &'a [u8];

    fn element_count(&self) -> usize {
        self.live_count
    }

    /// Always false: even the packed encoding stores the offset of each field, which gives random access.
    fn is_packed(&self) -> bool {
        false
    }

    fn iter_elements(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.fields.iter().map(|field| (field.name, field.value))
    }

    fn pick_random(&self, rng: &mut Rng) -> (&'a [u8], &'a [u8]) {
        let field = if self.live_fields.is_empty() {
            self.fields.pick_random_field(rng)
        } else {
            self.live_fields[rng.usize(..self.live_count)]
        };
        (field.name, field.value)
    }

    fn write_value(value: &[u8], reply: &mut Reply) {
        reply.write_bulk(value);
    }
}
