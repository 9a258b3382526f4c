//! The bound on the shape of any JSON that enters or leaves a sandbox.

use serde_json::Value;

const MAX_NODES: usize = 10_000;
const MAX_DEPTH: usize = 16;

/// Fails with the limit that `values` are over, together. A scalar is 0 deep, and a list of them 1.
pub(crate) fn check_shape<'a>(
    values: impl IntoIterator<Item = &'a Value>,
) -> Result<(), &'static str> {
    let mut room = MAX_NODES;
    values.into_iter().try_for_each(|value| visit(value, 0, &mut room))
}

fn visit(value: &Value, depth: usize, room: &mut usize) -> Result<(), &'static str> {
    *room = room.checked_sub(1).ok_or("10,000 nodes")?;
    let mut inner = |value| visit(value, depth + 1, room);
    match value {
        Value::Array(_) | Value::Object(_) if depth == MAX_DEPTH => Err(TOO_DEEP),
        Value::Array(items) => items.iter().try_for_each(&mut inner),
        Value::Object(fields) => fields.values().try_for_each(&mut inner),
        _ => Ok(()),
    }
}

pub(super) const TOO_DEEP: &str = "a depth of 16";

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_limits_are_exact() {
        let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!({"k": inner}));
        assert_eq!(check_shape([&nested(16)]), Ok(()));
        assert_eq!(check_shape([&nested(17)]), Err(TOO_DEEP));
        let wide = json!(vec![0; 9_999]);
        assert_eq!(check_shape([&wide]), Ok(()));
        assert_eq!(check_shape([&wide, &json!(1)]), Err("10,000 nodes"));
    }
}
