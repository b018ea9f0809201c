//! Rejects JSON that is nested too deeply, before it is parsed.
//!
//! serde_json limits the depth of the values that it builds, but not of those that it skips. So this module counts the
//! brackets that are outside strings. Every admission review passes through it, so it has a fast path that treats eight
//! bytes as one `u64` and does not branch on any of them. The plain byte-by-byte scan defines what the fast path must
//! compute, and handles the cases that it cannot.

use crate::k8s::StatusError;

/// Several times the depth of any real Service or DaemonSet.
const MAX_DEPTH: isize = 100;

/// A word with 1 in each byte. Multiplying a byte by it repeats the byte eight times.
const ONES: u64 = u64::from_le_bytes([1; 8]);
/// How far to shift a word to get its last byte.
const LAST_BYTE_SHIFT: u32 = 56;
/// The only bit in which `[` differs from `{`, and `]` from `}`.
const BRACE_BIT: u64 = 0x20;

/// Fails with 400 if `json` is nested more than [`MAX_DEPTH`] levels deep. It does not check that the JSON is valid.
pub fn check_depth(json: &[u8]) -> Result<(), StatusError> {
    let mut scanner = Scanner::default();
    let (words, remainder) = json.as_chunks();

    let is_within_limit = words.iter().all(|word| scanner.scan_word(*word)) && scanner.scan_bytes(remainder);
    if !is_within_limit {
        return Err(StatusError::new(400, format!("the body is nested more than {MAX_DEPTH} levels deep")));
    }
    Ok(())
}

/// The state after the bytes that have been scanned so far.
#[derive(Debug, Default, PartialEq)]
struct Scanner {
    depth: isize,
    in_string: bool,
    /// The previous byte was a backslash that escapes the next one.
    escaped: bool,
}

impl Scanner {
    /// Scans one byte at a time. Returns whether the depth stayed within the limit.
    fn scan_bytes(&mut self, bytes: &[u8]) -> bool {
        for byte in bytes {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'[' | b'{' if !self.in_string => self.depth += 1,
                b']' | b'}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
            if self.depth > MAX_DEPTH {
                return false;
            }
        }
        true
    }

    /// Does the same as [`Self::scan_bytes`] for eight bytes at once.
    fn scan_word(&mut self, bytes: [u8; 8]) -> bool {
        let word = u64::from_le_bytes(bytes);
        let backslashes = mark_bytes(word, b'\\');
        let escaped = backslashes << 8 | u64::from(self.escaped);
        let has_escaped_backslash = backslashes & escaped != 0;
        let could_exceed_limit = self.depth + 8 > MAX_DEPTH;
        if has_escaped_backslash || could_exceed_limit {
            return self.scan_bytes(&bytes);
        }

        // An annotation that holds JSON is full of escaped quotes. Each escaped byte becomes zero, which means nothing.
        let word = word & !(escaped * 0xff);
        self.escaped = backslashes >> LAST_BYTE_SHIFT == 1;

        // A byte is in a string if the number of quotes up to it is odd. A string that is already open counts as one.
        let quotes = mark_bytes(word, b'"') + u64::from(self.in_string);
        let in_string = prefix_sums(quotes) & ONES;

        let brackets_as_braces = word | (ONES * BRACE_BIT);
        let opening = mark_bytes(brackets_as_braces, b'{') & !in_string;
        let closing = mark_bytes(brackets_as_braces, b'}') & !in_string;

        self.depth += count_marks(opening) - count_marks(closing);
        self.in_string = in_string >> LAST_BYTE_SHIFT == 1;
        true
    }
}

/// Returns a word with 1 in each byte in which `word` equals `byte`, and 0 in the others.
fn mark_bytes(word: u64, byte: u8) -> u64 {
    const LOW_BITS: u64 = ONES * 0x7f;

    let differences = word ^ (ONES * u64::from(byte));
    // The addition carries into a byte's top bit if any of its seven low bits is set, and never into the next byte.
    let top_bit_if_different = ((differences & LOW_BITS) + LOW_BITS) | differences;
    !(top_bit_if_different >> 7) & ONES
}

/// Replaces each byte with the sum of the bytes up to and including it.
fn prefix_sums(marks: u64) -> u64 {
    marks.wrapping_mul(ONES)
}

fn count_marks(marks: u64) -> isize {
    (prefix_sums(marks) >> LAST_BYTE_SHIFT) as isize
}

#[cfg(test)]
mod tests {
    use super::{Scanner, check_depth};

    #[test]
    fn scanning_by_words_equals_scanning_by_bytes() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut random_byte = || if random.bool() { random.u8(..) } else { *random.choice(b"\"[]{}]\\").unwrap() };

        let mut by_words = Scanner::default();
        let mut by_bytes = Scanner::default();
        for _ in 0..50_000 {
            let word = std::array::from_fn(|_| random_byte());
            assert_eq!(by_words.scan_word(word), by_bytes.scan_bytes(&word));
            assert_eq!(by_words, by_bytes, "{word:?}");
        }
    }

    #[test]
    fn depth_counts_brackets_outside_strings_only() {
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        assert!(check_depth(nested(100).repeat(3).as_bytes()).is_ok());
        assert!(check_depth(nested(101).as_bytes()).is_err());
        assert!(check_depth(format!(r#"["\"{}"]"#, nested(500)).as_bytes()).is_ok());
        assert!(check_depth(format!(r#"["\\",{}]"#, nested(500)).as_bytes()).is_err());
    }
}
