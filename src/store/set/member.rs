//! A set member as returned by reads, independent of the set's encoding.

use std::hash::{Hash, Hasher};
use std::ops::Deref;

use crate::protocol::ToBulk;
use crate::rdb::compact::Element;

/// The bytes of a member: borrowed, or formatted inline if the set stores the member as an integer.
#[derive(Clone, Copy)]
pub struct Member<'a>(MemberRepr<'a>);

#[derive(Clone, Copy)]
enum MemberRepr<'a> {
    Borrowed(&'a [u8]),
    Digits([u8; 20], u8),
}

impl<'a> Member<'a> {
    /// Returns the bytes with the lifetime of the set, or `None` if the set stores the member as an integer.
    #[inline]
    pub fn as_borrowed(self) -> Option<&'a [u8]> {
        if let MemberRepr::Borrowed(bytes) = self.0 { Some(bytes) } else { None }
    }
}

impl<'a> From<&'a [u8]> for Member<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self(MemberRepr::Borrowed(bytes))
    }
}

impl From<i64> for Member<'_> {
    #[inline]
    fn from(number: i64) -> Self {
        number.with_bytes(|text| {
            let mut digits = [0; 20];
            digits[..text.len()].copy_from_slice(text);
            Self(MemberRepr::Digits(digits, text.len() as u8))
        })
    }
}

impl<'a> From<Element<'a>> for Member<'a> {
    #[inline]
    fn from(element: Element<'a>) -> Self {
        match element {
            Element::Integer(number) => number.into(),
            Element::Text(text) => text.into(),
        }
    }
}

impl Deref for Member<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            MemberRepr::Borrowed(bytes) => bytes,
            MemberRepr::Digits(digits, len) => &digits[..usize::from(*len)],
        }
    }
}

impl PartialEq for Member<'_> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Member<'_> {}

impl Hash for Member<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(self);
    }
}

impl ToBulk for Member<'_> {
    #[inline]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        callback(self)
    }
}
