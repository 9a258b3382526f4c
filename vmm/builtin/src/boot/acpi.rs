//! Hardware-reduced ACPI tables, the only way in which a distribution's kernel finds our devices.

use acpi_tables::Aml;
use acpi_tables::aml::{
    Device, EISAName, IO, Interrupt, Memory32Fixed, Method, Name, Notify, Package, Path,
    ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;

use crate::layout::{self, ACPI_TABLES, SERIAL_PORTS};

const OEM: [u8; 6] = *b"WRMFRK";
const PRODUCT: [u8; 8] = *b"WARMFORK";
const HEADER_BYTES: u32 = 36;
const NO_VGA_AND_NO_CMOS_CLOCK: u16 = 1 << 2 | 1 << 5;

/// The bytes that belong at [`ACPI_TABLES`], starting with the root pointer.
pub fn tables(vcpus: u8) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: Vec<u8>| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = ACPI_TABLES + bytes.len() as u64;
        bytes.extend(table);
        address
    };
    let dsdt = append(table(b"DSDT", 2, &namespace()));
    let listed = [append(fadt(dsdt)), append(table(b"APIC", 5, &interrupt_controllers(vcpus)))];
    let xsdt = append(table(b"XSDT", 1, listed.map(u64::to_le_bytes).as_flattened()));
    bytes[..Rsdp::len()].copy_from_slice(&encode(&Rsdp::new(OEM, xsdt)));
    bytes
}

fn encode(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}

fn table(signature: &[u8; 4], revision: u8, body: &[u8]) -> Vec<u8> {
    let mut table = Sdt::new(*signature, HEADER_BYTES, revision, OEM, PRODUCT, 1);
    table.append_slice(body);
    table.as_slice().to_vec()
}

fn fadt(dsdt: u64) -> Vec<u8> {
    let port = |at: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, at.into());
    let flags = [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt =
        flags.into_iter().fold(FADTBuilder::new(OEM, PRODUCT, 1), FADTBuilder::flag).dsdt_64(dsdt);
    fadt.iapc_boot_arch = NO_VGA_AND_NO_CMOS_CLOCK.into();
    fadt.reset_reg = port(layout::KEYBOARD_PORT);
    fadt.reset_value = layout::RESET_COMMAND;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    encode(&fadt.finalize())
}

/// The MADT's body. Each entry starts with its type and length.
fn interrupt_controllers(vcpus: u8) -> Vec<u8> {
    let no_legacy_pic = 0;
    let mut body = [layout::LOCAL_APIC as u32, no_legacy_pic].map(u32::to_le_bytes).concat();
    for id in 0..vcpus {
        let enabled = 1;
        body.extend([0, 8, id, id, enabled, 0, 0, 0]);
    }
    let first_interrupt = 0;
    body.extend([1, 12, 0, 0]);
    body.extend([layout::IO_APIC as u32, first_interrupt].map(u32::to_le_bytes).concat());
    body
}

/// The DSDT's body.
fn namespace() -> Vec<u8> {
    let name = |name: &str, value: &dyn Aml| Name::new(name.into(), value);
    let resources = |list: &[&dyn Aml]| name("_CRS", &ResourceTemplate::new(list.to_vec()));
    let edge = |pin: u8| Interrupt::new(true, true, false, false, pin.into());
    let path = |device: &str| Path::new(&format!("\\_SB_.{device}"));

    let mut body = encode(&name("_S5_", &Package::new(vec![&layout::SLEEP_TYPE_OFF])));
    let mut device = |device: &str, id: &dyn Aml, [first, second]: [&dyn Aml; 2]| {
        Device::new(path(device), vec![&name("_HID", id), first, second]).to_aml_bytes(&mut body);
    };

    let ports = IO::new(SERIAL_PORTS.start, SERIAL_PORTS.start, 1, SERIAL_PORTS.len() as u8);
    let serial = resources(&[&ports, &edge(layout::SERIAL_PIN)]);
    device("COM1", &EISAName::new("PNP0501"), [&name("_UID", &0_u8), &serial]);

    for (index, slot) in layout::VIRTIO_SLOTS.iter().enumerate() {
        let window = Memory32Fixed::new(true, slot.base as u32, layout::WINDOW_BYTES as u32);
        let virtio = resources(&[&window, &edge(slot.pin)]);
        device(&format!("V{index:03}"), &"LNRO0005", [&name("_UID", &index), &virtio]);
    }

    let halves = Package::new(vec![&layout::GENERATION_ID, &0_u8]);
    device("VGEN", &"VMGENCTR", [&name("_CID", &"VM_Gen_Counter"), &name("ADDR", &halves)]);

    // The event device has one interrupt, so its handler need not ask which came.
    let generation = path("VGEN");
    let changed = Notify::new(&generation, &0x80_u8);
    let handler = Method::new("_EVT".into(), 1, true, vec![&changed]);
    device("GED_", &"ACPI0013", [&resources(&[&edge(layout::GENERATION_PIN)]), &handler]);
    body
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_table_is_reached_from_the_root_with_a_right_checksum() {
        let bytes = tables(32);
        assert!(ACPI_TABLES + bytes.len() as u64 <= layout::FIRMWARE.end);
        let follow = |pointer: &[u8], signature: &[u8]| {
            let address = u64::from_le_bytes(*pointer.first_chunk().unwrap());
            let rest = &bytes[(address - ACPI_TABLES) as usize..];
            let table = &rest[..u32::from_le_bytes(*rest[4..].first_chunk().unwrap()) as usize];
            assert_eq!(&table[..4], signature);
            assert_eq!(table.iter().fold(0_u8, |sum, byte| sum.wrapping_add(*byte)), 0);
            table
        };
        let xsdt = follow(&bytes[24..], b"XSDT");
        let dsdt = follow(&follow(&xsdt[36..], b"FACP")[140..], b"DSDT");
        assert_eq!(dsdt.windows(8).filter(|text| text == b"LNRO0005").count(), 3);
        assert_eq!(follow(&xsdt[44..], b"APIC").len(), 44 + 32 * 8 + 12);
    }
}
