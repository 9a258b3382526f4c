//! Which parent already holds what a spec needs, or most of it.

use super::{ParentHandle, WarmSpec};

/// Lower is better, and `None` is of no use. Any parent that holds all the modules comes before
/// those that hold only some, and no other.
pub(super) fn distance(parent: &ParentHandle, wanted: &WarmSpec) -> Option<impl Ord + use<>> {
    let (spec, contents) = (parent.spec(), parent.contents());
    let missing = wanted.preload.difference(&contents).count();
    let surplus = contents.difference(&wanted.preload).count();
    let is_related = spec.backend == wanted.backend && spec.extra == wanted.extra;
    (is_related && (missing == 0 || surplus == 0))
        .then(|| (missing, spec != wanted, surplus, parent.chain().count()))
}
