//! Finds the integers that a JSON parser would turn into floats without a word.

/// Whether `json` holds an integer that fits neither `i64` nor `u64`.
pub fn has_wide_integer(json: &[u8]) -> bool {
    let is_numeric = |byte: &u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
    let (mut at, mut is_in_string) = (0, false);
    while let Some(byte) = json.get(at) {
        at += match byte {
            b'\\' => 2,
            b'"' => {
                is_in_string = !is_in_string;
                1
            }
            b'0'..=b'9' | b'-' if !is_in_string => {
                let length = json[at..].iter().take_while(|byte| is_numeric(byte)).count();
                if is_wide(&String::from_utf8_lossy(&json[at..at + length])) {
                    return true;
                }
                length
            }
            _ => 1,
        };
    }
    false
}

fn is_wide(number: &str) -> bool {
    number.len() > 19
        && number[1..].bytes().all(|byte| byte.is_ascii_digit())
        && number.parse::<i64>().is_err()
        && number.parse::<u64>().is_err()
}

#[test]
fn only_a_bare_integer_beyond_64_bits_counts() {
    let exact = r#"[18446744073709551615, -9223372036854775808, 1e30, 0.18446744073709551616,
        184467440737095516160.5, "\"18446744073709551616"]"#;
    assert!(!has_wide_integer(exact.as_bytes()));
    assert!(has_wide_integer(br#"{"\\": 18446744073709551616}"#));
    assert!(has_wide_integer(b"-9223372036854775809"));
}
