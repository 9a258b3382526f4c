//! A custom CPU template, which hides features from a guest that boots.

use serde_json::{Value, json};

use crate::kvm::CpuidMask;

pub(super) fn of(masks: &[CpuidMask]) -> Value {
    let modifier = |&CpuidMask { leaf, subleaf, flags, register, kept, set }: &CpuidMask| {
        let digit = |bit: u32| match (kept >> bit & 1, set >> bit & 1) {
            (1, _) => 'x',
            (_, 1) => '1',
            _ => '0',
        };
        let bitmap = format!("0b{}", (0..32).rev().map(digit).collect::<String>());
        let register = ["eax", "ebx", "ecx", "edx"][register];
        json!({
            "leaf": format!("{leaf:#x}"), "subleaf": format!("{subleaf:#x}"), "flags": flags,
            "modifiers": [{"register": register, "bitmap": bitmap}],
        })
    };
    json!({"cpuid_modifiers": masks.iter().map(modifier).collect::<Value>()})
}
