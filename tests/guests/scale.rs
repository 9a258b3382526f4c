//! Many microVMs, one after another and all at once.

use warmfork_tests::size;

use crate::churn::{Churn, a_crowd_answers};
use crate::world::World;

pub fn churn_with_faults_leaves_nothing(world: &World) {
    world.at_site(|site| {
        let daemon = &site.start();
        Churn { daemon, data_dir: site.data_dir, tag: site.tag }.leaves_nothing(size(4, 500));
    });
}

pub fn a_crowd_all_answers(world: &World) {
    a_crowd_answers(world.daemon(), &world.python(), size(4, 100));
}

pub fn a_soak_loses_and_leaks_nothing(world: &World) {
    world.at_site(crate::soak::run);
}
