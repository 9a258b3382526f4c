//! What to copy into a new layer, so that a map is cheaper to open. The bytes never change.

use crate::{BLOCK_BYTES, MAX_LAYERS, Map, Piece, Runs};

/// A map with fewer strokes and layers than this adds little to a fork.
const CHEAP: usize = 256;
/// Beyond this, copying a piece costs more than mapping it ever will.
const LARGE_BYTES: u64 = 1 << 20;

impl Map {
    /// The least copy that makes a map cheap, or else the most that `budget` allows, if that
    /// takes `percent_saved` off its cost.
    pub fn worth_copying(&self, budget: u64, percent_saved: usize) -> Option<Runs> {
        let (goal, mut best) = (self.cost() * (100 - percent_saved) / 100, None);
        if goal < CHEAP {
            return None;
        }
        let shown = self.shown_bytes();
        for small in sizes().take_while(|&small| small <= LARGE_BYTES) {
            let runs = self.fragments(small).union(&self.shown_of(|layer| shown[layer] <= small));
            if runs.bytes() > budget {
                break;
            }
            let cost_after = self.with_layer(&runs).0.cost();
            best = (cost_after <= goal).then_some(runs);
            if cost_after <= CHEAP {
                break;
            }
        }
        best
    }

    /// What must be copied, whatever it costs, if the map has no room for another layer or takes
    /// more than `max_strokes`. That leaves half of the layers, or three quarters of the strokes.
    pub fn must_copy(&self, max_strokes: usize) -> Option<Runs> {
        let mut runs = Runs::default();
        if self.kinds().len() >= MAX_LAYERS {
            let shown = self.shown_bytes();
            let mut smallest: Vec<_> = (1..shown.len()).collect();
            smallest.sort_by_key(|&layer| shown[layer]);
            runs = self.shown_of(|layer| smallest[..MAX_LAYERS / 2].contains(&layer));
        }
        if self.upper_pieces().len() > max_strokes && self.strokes().len() > max_strokes {
            let fits = |runs: &Runs| self.with_layer(runs).0.strokes().len() <= max_strokes / 4 * 3;
            let enough =
                sizes().map(|small| self.fragments(small)).find(|it| fits(&it.union(&runs)))?;
            let up_to = |end: u64| runs.union(&enough.within(0..end).collect());
            let ends: Vec<_> = self.upper_pieces().iter().map(|piece| piece.range.end).collect();
            runs = up_to(
                *ends.get(ends.partition_point(|&end| !fits(&up_to(end)))).unwrap_or(&u64::MAX),
            );
        }
        (!runs.is_empty()).then_some(runs)
    }

    /// Opening a layer costs about as much as mapping a stroke.
    fn cost(&self) -> usize {
        self.strokes().len() + self.kinds().len()
    }

    /// Stretches of pieces that are each at most `small`, and would become one.
    fn fragments(&self, small: u64) -> Runs {
        let pieces: Vec<_> = self.pieces(0..self.size()).collect();
        let is_small = |piece: &Piece| piece.range.end - piece.range.start <= small;
        let stretch = |group: &[Piece]| {
            let mut upper = group.iter().filter(|piece| piece.layer != 0);
            Some(upper.next()?.range.start..upper.next_back()?.range.end)
        };
        pieces
            .chunk_by(|left, right| is_small(left) && is_small(right))
            .filter_map(stretch)
            .collect()
    }
}

fn sizes() -> impl Iterator<Item = u64> {
    (0..32).map(|doublings| BLOCK_BYTES << doublings)
}
