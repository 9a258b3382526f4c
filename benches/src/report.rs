//! The figures of all runs, as a table and as JSON.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::Measure;
use crate::target::PEER;

/// A row of the report: a measure, or a figure that is given beside one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Figure {
    First,
    FirstCold,
    Floor,
    Restore,
    WholeRestore,
    Resume,
    Renew,
    Eval,
    Exec,
    Delete,
    Cpu,
    Idle,
    Fan10,
    Memory10,
    Fan25,
    Memory,
    Cpu25,
    Fan100,
    Memory100,
    Fan1000,
    Memory1000,
    Pause,
    Heartbeat,
    Branch,
    Pause16,
    Pause256,
    Busy16,
    Busy256,
    Root,
    Leaf,
    LeafCold,
    Changed,
    Stored,
    Unpooled,
    Pooled,
    Exits,
    Faults,
    Faults25,
}

impl Figure {
    pub fn measure(self) -> Measure {
        match self {
            Self::First | Self::FirstCold => Measure::First,
            Self::Exits | Self::Faults | Self::Cpu | Self::Idle => Measure::First,
            Self::Floor | Self::Restore | Self::WholeRestore | Self::Resume | Self::Renew => {
                Measure::First
            }
            Self::Fan10 | Self::Memory10 => Measure::Fan10,
            Self::Unpooled | Self::Pooled => Measure::Pool,
            Self::Eval => Measure::Eval,
            Self::Exec => Measure::Exec,
            Self::Delete => Measure::Delete,
            Self::Fan25 | Self::Cpu25 | Self::Faults25 => Measure::Fan25,
            Self::Memory => Measure::Memory,
            Self::Fan100 | Self::Memory100 => Measure::Fan100,
            Self::Fan1000 | Self::Memory1000 => Measure::Fan1000,
            Self::Pause | Self::Heartbeat => Measure::Pause,
            Self::Branch => Measure::Branch,
            Self::Pause16 | Self::Pause256 | Self::Busy16 | Self::Busy256 => Measure::Dirty,
            Self::Root | Self::Leaf | Self::LeafCold | Self::Changed | Self::Stored => {
                Measure::Tree
            }
        }
    }

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Memory | Self::Memory10 | Self::Memory100 | Self::Memory1000 => "MiB",
            Self::Idle | Self::Changed | Self::Stored => "MiB",
            Self::Exits | Self::Faults | Self::Faults25 => "per fork",
            _ => "ms",
        }
    }
}

pub struct Report {
    targets: Vec<&'static str>,
    runs: u32,
    /// One value a run, by figure and target.
    values: BTreeMap<Figure, BTreeMap<&'static str, Vec<f64>>>,
    notes: BTreeSet<String>,
    /// Wrong answers and failed calls. A report with any is a failure.
    pub problems: Vec<String>,
}

impl Report {
    pub(crate) fn new(targets: impl Iterator<Item = &'static str>, runs: u32) -> Self {
        Self {
            targets: targets.collect(),
            runs,
            values: BTreeMap::new(),
            notes: BTreeSet::new(),
            problems: Vec::new(),
        }
    }

    pub(crate) fn record(&mut self, target: &'static str, figure: Figure, value: f64) {
        self.values.entry(figure).or_default().entry(target).or_default().push(value);
    }

    pub(crate) fn note(&mut self, note: String) {
        self.notes.insert(note);
    }

    /// In Markdown, and lined up for a terminal.
    pub fn table(&self, clock: &str) -> String {
        let has_ratio = |target: &str| target != PEER && self.targets.contains(&PEER);
        let mut heading = vec!["measure".to_owned()];
        for &target in &self.targets {
            heading.push(target.into());
            heading.extend(has_ratio(target).then(|| "ratio".into()));
        }
        let mut rows = vec![heading];
        for (&figure, by_target) in &self.values {
            let mut row = vec![format!("{}, {}", figure.name(), figure.unit())];
            for &target in &self.targets {
                row.push(by_target.get(target).map_or("-".into(), |values| summary(values)));
                let ratio = self.ratio(figure, target).map_or("-".into(), |it| format!("{it:.3}"));
                row.extend(has_ratio(target).then_some(ratio));
            }
            rows.push(row);
        }
        let spread = match self.runs {
            1 => "one run".to_owned(),
            runs => format!("median (least to most) of {runs} runs"),
        };
        let notes = self.notes.iter().map(|note| format!("Note: {note}\n"));
        let problems = self.problems.iter().map(|problem| format!("FAILED: {problem}\n"));
        let remarks: String = notes.chain(problems).collect();
        format!("{}\nTaken on the {clock}; {spread}.\n{remarks}", line_up(&rows))
    }

    pub fn json(&self, clock: &str) -> Value {
        let mut figures = json!({});
        for (&figure, by_target) in &self.values {
            figures[figure.name()]["unit"] = figure.unit().into();
            for (&target, values) in by_target {
                figures[figure.name()][target] = json!({"median": median(values), "runs": values, "ratio": self.ratio(figure, target)});
            }
        }
        json!({"clock": clock, "runs": self.runs, "figures": figures, "notes": self.notes, "problems": self.problems})
    }

    fn ratio(&self, figure: Figure, target: &str) -> Option<f64> {
        let by_target = self.values.get(&figure)?;
        let peer = median(by_target.get(PEER)?);
        (peer > 0.0).then_some(median(by_target.get(target)?) / peer)
    }
}

/// # Panics
/// If there are no values.
pub fn median(values: &[f64]) -> f64 {
    let sorted = sorted(values);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

fn summary(values: &[f64]) -> String {
    let middle = median(values);
    let places = [100.0, 10.0].iter().filter(|&&limit| middle < limit).count();
    match sorted(values)[..] {
        [least, .., most] => format!("{middle:.places$} ({least:.places$} to {most:.places$})"),
        _ => format!("{middle:.places$}"),
    }
}

pub fn line_up(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let rule = (0..rows[0].len()).map(|column| "-".repeat(width(column))).collect();
    let mut text = String::new();
    for row in [&rows[0], &rule].into_iter().chain(&rows[1..]) {
        text += &format!("| {:<1$} |", row[0], width(0));
        for (column, cell) in row.iter().enumerate().skip(1) {
            text += &format!(" {cell:>0$} |", width(column));
        }
        text += "\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_of_medians_and_need_both_sides() {
        let mut report = Report::new([PEER, "builtin"].into_iter(), 2);
        for (peer, ours) in [(300.0, 40.0), (100.0, 60.0)] {
            report.record(PEER, Figure::First, peer);
            report.record("builtin", Figure::First, ours);
        }
        report.record(PEER, Figure::Pause, 2.5);
        assert_eq!(
            report.table("real clock").lines().take(4).collect::<Vec<_>>(),
            [
                "| measure   |             peer |             builtin | ratio |",
                "| --------- | ---------------- | ------------------- | ----- |",
                "| first, ms | 200 (100 to 300) | 50.0 (40.0 to 60.0) | 0.250 |",
                "| pause, ms |             2.50 |                   - |     - |",
            ]
        );
        assert_eq!(report.json("real clock")["figures"]["first"]["builtin"]["ratio"], 0.25);
    }
}
