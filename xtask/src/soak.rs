//! Mixed load with injected faults, for longer than the tests give it.

use anyhow::Result;

use crate::test;

#[derive(clap::Args)]
pub struct Args {
    /// The most operations on each rung and engine [default: 20,000 without a VM, and 200 with]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    operations: Option<u64>,
    /// The most time for them, on each
    #[arg(long, default_value_t = 1800, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Make the choices of the run that printed this. Their timing differs all the same
    #[arg(long)]
    seed: Option<u64>,
    /// Leave out the microVMs
    #[arg(long)]
    quick: bool,
    /// Also the full sizes of churn, of crowds and of killed daemons
    #[arg(long)]
    all: bool,
}

pub fn main(args: Args) -> Result<u8> {
    let settings =
        [("OPERATIONS", args.operations), ("SECS", Some(args.seconds)), ("SEED", args.seed)];
    for (name, value) in settings.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var(format!("WARMFORK_SOAK_{name}"), value.to_string()) };
    }
    let filter = if args.all { "scale::,recovery,crashes::,power::" } else { "scale::a_soak" };
    test::main(test::Args::at_full_size(filter, args.quick))
}
