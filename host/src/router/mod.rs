//! Gives each snippet the cheapest rung that can run it, and never one below the floor.

mod analysis;
mod rewards;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use analysis::Analysis;
pub(crate) use rewards::Rewards;

use crate::tenants::Account;
use crate::{
    Controller, Env, Error, ErrorCode, ForkableSandbox, Isolation, RunError, Rung, SnippetResult,
    blocking,
};

/// Longer code is analysed off the async threads.
const QUICK_CODE_BYTES: usize = 16 << 10;

/// Runs snippets on a ladder of rungs.
///
/// ```no_run
/// use warmfork::{Callbacks, Config, Controller, Env};
///
/// # async fn example() -> Result<(), warmfork::Error> {
/// let router = Controller::start(Config::from_env()?).await?.router();
/// let callbacks = Callbacks::default().with("seven", async |_| Ok(7.into()));
/// let env = Env::default().var("n", 6).callbacks(callbacks);
/// let result = router.run("FINAL_VAR('product', n * await seven())", &env).await?;
/// assert_eq!(result.answer(), Some(&42.into()));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Router {
    rungs: Vec<Arc<dyn ForkableSandbox>>,
    floor: Isolation,
    choice: Choice,
    rewards: Arc<Rewards>,
    account: Account,
    /// What a snippet with no limit of its own counts for in a quota.
    usual_mib: u64,
}

#[derive(Clone, PartialEq)]
enum Choice {
    Cheapest,
    Preferred(String),
    Pinned(String),
}

impl Controller {
    /// A router over all five rungs. All its routers share one record of rewards.
    pub fn router(&self) -> Router {
        self.router_over(Rung::ALL.iter().map(|rung| self.rung(*rung)).collect())
    }

    /// A router that forks the snapshot `tag` for every snippet.
    pub async fn router_for_snapshot(&self, tag: &str) -> Result<Router, Error> {
        let rung = self.rung_of_snapshot(tag).await?;
        let usual_mib = self.snapshots().summary(tag).await?.machine.memory_mib.into();
        Ok(Router { usual_mib, ..self.router_over(vec![rung.clone()]).pin(rung.name()) })
    }

    fn router_over(&self, rungs: Vec<Arc<dyn ForkableSandbox>>) -> Router {
        let (rewards, account) = (self.0.rewards.clone(), self.0.account.clone());
        Router { rewards, account, ..Router::new(rungs, self.floor()) }
    }
}

impl Router {
    /// A router over any rungs. It uses none whose isolation is weaker than `floor`.
    pub fn new(rungs: Vec<Arc<dyn ForkableSandbox>>, floor: Isolation) -> Self {
        let (rewards, account) = Default::default();
        Self { rungs, floor, choice: Choice::Cheapest, rewards, account, usual_mib: 512 }
    }

    /// Raises the floor. A lower one changes nothing.
    pub fn min_isolation(self, floor: Isolation) -> Self {
        Self { floor: self.floor.max(floor), ..self }
    }

    /// Uses this rung and no other, with no analysis.
    pub fn pin(self, rung: impl ToString) -> Self {
        Self { choice: Choice::Pinned(rung.to_string()), ..self }
    }

    /// Tries this rung first, if it is available and capable.
    pub fn prefer(self, rung: impl ToString) -> Self {
        Self { choice: Choice::Preferred(rung.to_string()), ..self }
    }

    /// The reward average of each rung that has had an outcome.
    pub fn rewards(&self) -> BTreeMap<String, f64> {
        self.rewards.all()
    }

    /// Runs `code` on the first rung that does not reject it. A failure of the code is a result. A
    /// breakdown of a rung is an error, and no other rung is tried.
    pub async fn run(&self, code: &str, env: &Env) -> Result<SnippetResult, Error> {
        let env = Env { callbacks: env.callbacks.afresh(), ..env.clone() };
        let (mut passed_by, mut lacks) = (Vec::new(), Vec::new());
        let chain = self.chain(code, &env).await?;
        let _charge = self.account.charge(1, env.memory_mib.unwrap_or(self.usual_mib) << 20)?;
        for rung in chain {
            let name = rung.name();
            match rung.execute(code, &env).await {
                Ok(result) => {
                    self.rewards.record(name, true);
                    return Ok(SnippetResult { passed_by, ..result });
                }
                Err(RunError::Rejected { reason, .. }) if !env.callbacks.has_fired() => {
                    lacks.push((name, Error::new(ErrorCode::Unavailable, &reason)));
                    passed_by.push((name, reason));
                }
                Err(RunError::Fatal(error))
                    if error.code() == ErrorCode::Unavailable && !env.callbacks.has_fired() =>
                {
                    lacks.push((name, error));
                }
                Err(failure) => {
                    let error = match failure {
                        RunError::Fatal(error) => error,
                        late => {
                            Error::new(ErrorCode::Internal, format!("after a callback, {late}"))
                        }
                    };
                    if !error.is_the_callers() {
                        self.rewards.record(name, false);
                    }
                    return Err(error);
                }
            }
        }
        // A pinned rung has had no analysis, which may know what is wrong with the code itself.
        analyse(code, &env).await?;
        Err(self.none_could(&lacks))
    }

    /// The rung that `code` would be tried on first.
    pub(crate) async fn first_available(
        &self,
        code: &str,
        env: &Env,
    ) -> Result<&'static str, Error> {
        let mut lacks = Vec::new();
        for rung in self.chain(code, env).await? {
            match rung.check_available().await {
                Ok(()) => return Ok(rung.name()),
                Err(error) => lacks.push((rung.name(), error)),
            }
        }
        Err(self.none_could(&lacks))
    }

    /// The rungs to try, in order. Each is asked whether it is available only when its turn comes.
    async fn chain(&self, code: &str, env: &Env) -> Result<Vec<&dyn ForkableSandbox>, Error> {
        env.check(code)?;
        let is_allowed = |rung: &dyn ForkableSandbox| {
            let offered = rung.capabilities();
            offered.isolation >= Some(self.floor) && !offered.workspace
        };
        let preferred = match &self.choice {
            Choice::Cheapest => None,
            Choice::Preferred(name) => Some(self.named(name)?.name()),
            Choice::Pinned(name) if is_allowed(self.named(name)?) => {
                return Ok(vec![self.named(name)?]);
            }
            Choice::Pinned(name) => {
                let message = format!(
                    "the {name} rung is below the isolation floor, which is {}",
                    self.floor
                );
                return Err(Error::needing(self.floor.as_str(), message));
            }
        };
        let analysis = analyse(code, env).await?;
        let is_capable = |rung: &dyn ForkableSandbox| {
            let offered = rung.capabilities();
            analysis.fits(&offered) && (env.preload.is_empty() || offered.third_party_libs)
        };
        let rungs = self
            .rungs
            .iter()
            .map(Arc::as_ref)
            .filter(|rung| is_allowed(*rung) && is_capable(*rung));
        let order = |rung: &dyn ForkableSandbox| {
            let rank = rung.capabilities().preference_rank;
            (Some(rung.name()) != preferred, self.rewards.score(rung.name(), rank), rank)
        };
        let mut scored: Vec<_> = rungs.map(|rung| (order(rung), rung)).collect();
        scored.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        Ok(scored.into_iter().map(|(_, rung)| rung).collect())
    }

    fn named(&self, name: &str) -> Result<&dyn ForkableSandbox, Error> {
        self.rungs.iter().map(Arc::as_ref).find(|rung| rung.name() == name).ok_or_else(|| {
            let names: Vec<_> = self.rungs.iter().map(|rung| rung.name()).collect();
            let name: String = name.chars().take(80).collect();
            Error::invalid(format!("{name:?} is not a rung here: use one of {}", names.join(", ")))
        })
    }

    fn none_could(&self, lacks: &[(&str, Error)]) -> Error {
        let mut message = match &self.choice {
            Choice::Pinned(_) => "the chosen rung cannot run this code".to_owned(),
            _ => format!("no rung at or above {} isolation can run this code", self.floor),
        };
        message.extend(lacks.iter().map(|(rung, lack)| format!("; {rung}: {lack}")));
        match lacks.iter().find_map(|(_, lack)| lack.needs()) {
            Some(needs) => Error::needing(needs, message),
            None => Error::new(ErrorCode::Unavailable, message),
        }
    }
}

async fn analyse(code: &str, env: &Env) -> Result<Analysis, Error> {
    if code.len() + env.tool_sources.iter().map(|(_, text)| text.len()).sum::<usize>()
        <= QUICK_CODE_BYTES
    {
        return Analysis::of(code, env);
    }
    let (code, env) = (code.to_owned(), env.clone());
    blocking(move || Analysis::of(&code, &env)).await
}
