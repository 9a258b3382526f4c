//! Between JSON and Monty's values, as in Python: in order, and with integers of any size.

use jiter::JsonValue;
use monty_types::MontyObject;

pub fn field<'a, 'j>(object: &'a JsonValue<'j>, name: &str) -> Option<&'a JsonValue<'j>> {
    let JsonValue::Object(fields) = object else { return None };
    fields.iter().find(|(key, _)| key == name).map(|(_, value)| value)
}

pub fn text<'a>(value: &'a JsonValue) -> Option<&'a str> {
    if let JsonValue::Str(text) = value { Some(text) } else { None }
}

pub fn to_object(value: &JsonValue) -> MontyObject {
    match value {
        JsonValue::Null => MontyObject::None,
        JsonValue::Bool(value) => MontyObject::Bool(*value),
        JsonValue::Int(value) => MontyObject::Int(*value),
        JsonValue::BigInt(value) => MontyObject::BigInt(value.clone()),
        JsonValue::Float(value) => MontyObject::Float(*value),
        JsonValue::Str(text) => MontyObject::String(text.to_string()),
        JsonValue::Array(items) => MontyObject::List(items.iter().map(to_object).collect()),
        JsonValue::Object(fields) => MontyObject::Dict(
            fields
                .iter()
                .map(|(key, value)| (MontyObject::String(key.to_string()), to_object(value)))
                .collect(),
        ),
    }
}

pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("any text is JSON")
}

/// Fails with the first part of `object` that is no JSON value.
pub fn write<'a>(object: &'a MontyObject, json: &mut String) -> Result<(), &'a MontyObject> {
    match object {
        MontyObject::String(text) => json.push_str(&quote(text)),
        MontyObject::List(items)
        | MontyObject::Tuple(items)
        | MontyObject::NamedTuple { values: items, .. } => {
            json.push('[');
            for (index, item) in items.iter().enumerate() {
                json.push_str(if index == 0 { "" } else { "," });
                write(item, json)?;
            }
            json.push(']');
        }
        MontyObject::Dict(pairs) => {
            json.push('{');
            for (index, (key, value)) in pairs.iter().enumerate() {
                json.push_str(if index == 0 { "" } else { "," });
                json.push_str(&match key {
                    MontyObject::String(text) => quote(text),
                    other => quote(&scalar(other)?),
                });
                json.push(':');
                write(value, json)?;
            }
            json.push('}');
        }
        other => json.push_str(&scalar(other)?),
    }
    Ok(())
}

fn scalar(object: &MontyObject) -> Result<String, &MontyObject> {
    match object {
        MontyObject::None => Ok("null".into()),
        MontyObject::Bool(value) => Ok(value.to_string()),
        MontyObject::Int(value) => Ok(value.to_string()),
        MontyObject::BigInt(value) => Ok(value.to_string()),
        MontyObject::Float(value) if value.is_finite() => Ok(object.py_repr()),
        other => Err(other),
    }
}
