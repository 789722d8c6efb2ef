//! Stateless TLS session resumption. The client stores an encrypted ticket, so the server needs no session cache.

use std::sync::Arc;
use std::time::Instant;

use rustls::crypto::ring::Ticketer;
use rustls::server::ProducesTickets;

use super::{Result, create_apply_error};

/// Adds the issue time to each rustls ticket, which would otherwise be valid for hours.
#[derive(Debug)]
struct ExpiringTicketer {
    inner: Arc<dyn ProducesTickets>,
    lifetime_seconds: u32,
    epoch: Instant,
}

/// Creates a ticketer with a new key, which invalidates the tickets of earlier configurations.
pub fn create_ticketer(lifetime_seconds: u32) -> Result<Arc<dyn ProducesTickets>> {
    let inner = Ticketer::new().map_err(|error| create_apply_error("tls-session-caching", error))?;
    Ok(Arc::new(ExpiringTicketer {
        lifetime_seconds: lifetime_seconds.min(inner.lifetime()),
        inner,
        epoch: Instant::now(),
    }))
}

impl ProducesTickets for ExpiringTicketer {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        self.lifetime_seconds
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.inner.encrypt(&[&self.epoch.elapsed().as_secs().to_le_bytes(), session].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let plaintext = self.inner.decrypt(ticket)?;
        let (issued_at, session) = plaintext.split_first_chunk()?;
        (self.epoch.elapsed().as_secs() < u64::from_le_bytes(*issued_at) + u64::from(self.lifetime_seconds))
            .then(|| session.into())
    }
}

#[cfg(test)]
mod tests {
    use super::create_ticketer;

    #[test]
    fn ticket_is_valid_only_within_lifetime_and_for_its_issuer() {
        let [issuer, other_issuer, zero_lifetime_issuer] =
            [300, 300, 0].map(|lifetime_seconds| create_ticketer(lifetime_seconds).unwrap());
        let ticket = issuer.encrypt(b"session").unwrap();
        assert_eq!((issuer.decrypt(&ticket), other_issuer.decrypt(&ticket)), (Some(b"session".into()), None));
        assert_eq!(zero_lifetime_issuer.decrypt(&zero_lifetime_issuer.encrypt(b"session").unwrap()), None);
    }
}
