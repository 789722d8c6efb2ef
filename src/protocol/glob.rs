//! Glob pattern matching for KEYS, SCAN, PSUBSCRIBE, CONFIG GET and ACL rules.
//!
//! `*` matches any byte sequence, `?` matches one byte, `[a-c]` and `[^a-c]` are character classes, and `\` escapes the
//! next byte. No pattern is invalid. The edge cases follow Redis: an unclosed class extends to the end of the pattern,
//! `]` can end a range, a range may be reversed, ranges compare bytes as signed integers (as Redis does on x86), and
//! the empty string matches only the empty pattern and a single `*`.
//!
//! Every element except `*` consumes exactly one byte, so a mismatch only backtracks to the last `*`. This needs no
//! recursion or allocation, and the worst case is O(pattern length * text length).

/// Returns true if `pattern` matches all of `text`.
pub fn matches(pattern: &[u8], text: &[u8]) -> bool {
    match_with_case_fold(pattern, text, |byte| byte)
}

/// Like [`matches()`], but case-insensitive for ASCII letters.
pub fn matches_ignoring_case(pattern: &[u8], text: &[u8]) -> bool {
    match_with_case_fold(pattern, text, |byte| byte.to_ascii_lowercase())
}

/// Returns true if `pattern` has no metacharacters, so that a lookup can replace a scan.
pub fn is_literal(pattern: &[u8]) -> bool {
    !pattern.iter().any(|byte| matches!(byte, b'*' | b'?' | b'[' | b'\\'))
}

fn match_with_case_fold(mut pattern: &[u8], mut text: &[u8], fold_case: impl Fn(u8) -> u8 + Copy) -> bool {
    if text.is_empty() {
        return matches!(pattern, [] | [b'*']);
    }
    // The pattern after the last `*`, and the text position of the last attempt to match it.
    let mut backtrack_point = None;
    while let Some((&byte, remaining_text)) = text.split_first() {
        if let [b'*', after_star @ ..] = pattern {
            // A literal end of the pattern can match only the end of the text.
            if is_literal(after_star) {
                let is_equal = |(&left, &right): (&u8, &u8)| fold_case(left) == fold_case(right);
                return text.len() >= after_star.len() && after_star.iter().rev().zip(text.iter().rev()).all(is_equal);
            }
            pattern = after_star;
            backtrack_point = Some((pattern, text));
        } else if let Some(remaining_pattern) = match_byte(pattern, byte, fold_case) {
            (pattern, text) = (remaining_pattern, remaining_text);
        } else if let Some((after_star, backtrack_text)) = backtrack_point {
            (pattern, text) = (after_star, &backtrack_text[1..]);
            backtrack_point = Some((pattern, text));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// Returns the rest of `pattern` if its first element matches `byte`.
fn match_byte(pattern: &[u8], byte: u8, fold_case: impl Fn(u8) -> u8) -> Option<&[u8]> {
    let (is_match, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_in_class, rest) = match_class(class, byte, fold_case);
            (!is_in_class, rest)
        }
        [b'[', class @ ..] => match_class(class, byte, fold_case),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (fold_case(*literal) == fold_case(byte), rest),
    };
    is_match.then_some(rest)
}

/// Returns whether the character class at the start of `class` contains `byte`, and the pattern after the class.
fn match_class(mut class: &[u8], byte: u8, fold_case: impl Fn(u8) -> u8) -> (bool, &[u8]) {
    let mut is_in_class = false;
    loop {
        let (is_member, rest) = match class {
            [] => return (is_in_class, class),
            [b']', rest @ ..] => return (is_in_class, rest),
            [b'\\', escaped_byte, rest @ ..] => (*escaped_byte == byte, rest),
            [range_start, b'-', range_end, rest @ ..] => {
                let (low, high) = if (*range_start as i8) <= (*range_end as i8) {
                    (*range_start, *range_end)
                } else {
                    (*range_end, *range_start)
                };
                ((fold_case(low) as i8..=fold_case(high) as i8).contains(&(fold_case(byte) as i8)), rest)
            }
            [literal, rest @ ..] => (fold_case(*literal) == fold_case(byte), rest),
        };
        is_in_class |= is_member;
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn assert_match_results(expected: bool, cases: &[(&str, &str)]) {
        for (pattern, text) in cases {
            assert_eq!(matches(pattern.as_bytes(), text.as_bytes()), expected, "{pattern:?} on {text:?}");
        }
    }

    #[test]
    fn supports_wildcards_classes_and_escapes() {
        assert_match_results(
            true,
            &[("h?t", "hat"), ("h*t*", "ht"), ("*ab", "aab"), ("[a-c][^a-c]", "bd"), (r"\*[\]]", "*]")],
        );
        assert_match_results(
            false,
            &[("h?t", "ht"), ("h*t", "hate"), ("[a-c]", "d"), ("[^a]", "a"), (r"\*", "a"), ("a", "A")],
        );
    }

    #[test]
    fn edge_cases_match_redis() {
        assert_match_results(
            true,
            &[("[a", "a"), ("[a-", "-"), ("[a-]", "^"), ("[^]", "a"), ("[z-a]", "m"), ("\\", "\\")],
        );
        assert_match_results(true, &[("", ""), ("*", "")]);
        assert_match_results(false, &[("[", "["), ("[a-]", "-"), ("[]", "a"), ("[]a]", "a]"), ("**", ""), ("", "a")]);
        assert!(matches(b"[a-\xff]", b"A") && !matches(b"[a-\xff]", b"b"));
    }

    #[test]
    fn case_insensitive_match_folds_ascii_letters() {
        assert!(matches_ignoring_case(b"MAX*[A-Z][y]", b"maxmemorY"));
        assert!(!matches_ignoring_case(b"[^A]", b"a"));
    }

    #[test]
    fn many_stars_cause_no_exponential_backtracking_or_stack_overflow() {
        assert!(!matches(("a*".repeat(50_000) + "b").as_bytes(), &[b'a'; 100_000]));
    }

    fn match_recursively(pattern: &[u8], text: &[u8]) -> bool {
        match (pattern, text) {
            ([b'*', rest @ ..], _) => {
                (0..=text.len()).any(|consumed_len| match_recursively(rest, &text[consumed_len..]))
            }
            (_, []) => pattern.is_empty(),
            (_, [byte, remaining_text @ ..]) => {
                match_byte(pattern, *byte, |b| b).is_some_and(|rest| match_recursively(rest, remaining_text))
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default() })]

        #[test]
        fn backtracking_to_last_star_agrees_with_recursive_matcher(pattern in r"([ab*]|[*?\[\]^\\-]){0,7}", text in "[ab]{1,5}") {
            let (pattern, text) = (pattern.as_bytes(), text.as_bytes());
            prop_assert_eq!(matches(pattern, text), match_recursively(pattern, text));
            if is_literal(pattern) {
                prop_assert_eq!(matches(pattern, text), pattern == text);
            }
        }
    }
}
