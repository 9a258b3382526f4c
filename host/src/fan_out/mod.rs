//! Many snippets over the results of one retrieval.

mod sharing;

use std::collections::BTreeMap;

use futures_util::StreamExt;
use serde::Serialize;
use serde_json::Value;

use self::sharing::Sharing;
use crate::callback::{check_name, check_shape};
use crate::error::check_range;
use crate::{Controller, Env, Error, ErrorCode, KvForkStats, KvStore, Router, SnippetResult, lock};

/// Snippets to run over the same candidates, each in a child of its own.
#[derive(Clone)]
pub struct FanOut {
    query: String,
    snippets: Vec<String>,
    router: Option<Router>,
    candidate_var: String,
    env: Env,
    max_concurrency: usize,
    kv_page_keys: Option<Vec<String>>,
}

/// What a fan-out did.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct FanOutResult {
    /// What was retrieved for.
    pub query: String,
    /// How many results that had.
    pub candidate_count: usize,
    /// How often the retriever was called.
    pub retrieval_calls: usize,
    /// The rung that ran the first snippet. One that needs more gets another, which it names.
    pub sandbox: Option<&'static str>,
    /// In the order of the snippets.
    pub branches: Vec<BranchResult>,
    /// No rung was available, so nothing ran.
    pub degraded: bool,
    /// Why.
    pub error: Option<String>,
    /// The snapshot of the shared pages, which has been released since.
    pub kv_snapshot_id: Option<u64>,
    /// Its branches, one for each snippet.
    pub kv_branch_ids: Vec<u64>,
    /// What those took before any snippet ran.
    pub kv_fork_stats: Option<KvForkStats>,
    /// Why no pages were shared, though that was not turned off.
    pub kv_fallback: Option<&'static str>,
}

/// What one snippet of a fan-out did.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BranchResult {
    /// Its place among the snippets.
    pub index: usize,
    /// Whether it ran to its end.
    pub ok: bool,
    /// As in [`SnippetResult::stdout`].
    pub stdout: String,
    /// `execution_error:<Class>` if the snippet failed, or `sandbox_error:<code>` if it has no result.
    pub error: Option<String>,
    /// The value that it reported as `out`, else all that it reported, else null.
    pub output: Value,
    /// The rung that ran it.
    pub rung: Option<&'static str>,
}

impl FanOut {
    /// From 1 to 1,000 snippets, which run one at a time and find the results in `candidates`.
    pub fn new(
        query: impl Into<String>,
        snippets: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            query: query.into(),
            snippets: snippets.into_iter().map(Into::into).collect(),
            router: None,
            candidate_var: "candidates".into(),
            env: Env::default(),
            max_concurrency: 1,
            kv_page_keys: None,
        }
    }

    /// Replaces [`Controller::router`], to prefer a rung, raise the floor or fork a snapshot.
    pub fn router(self, router: Router) -> Self {
        Self { router: Some(router), ..self }
    }

    /// Names the global that holds the candidates.
    pub fn candidate_var(self, name: impl Into<String>) -> Self {
        Self { candidate_var: name.into(), ..self }
    }

    /// What each snippet gets, beside the candidates and `branch_index`.
    pub fn env(self, env: Env) -> Self {
        Self { env, ..self }
    }

    /// How many run at a time, up to 256. Zero means one.
    pub fn max_concurrency(self, count: usize) -> Self {
        Self { max_concurrency: count.max(1), ..self }
    }

    /// Shares these pages of [`Controller::kv`], and not the candidates. None turns sharing off.
    pub fn kv_page_keys(self, keys: Vec<String>) -> Self {
        Self { kv_page_keys: Some(keys), ..self }
    }

    fn check(&self) -> Result<(), Error> {
        check_range("the number of snippets", self.snippets.len(), 1..=1000)?;
        check_range("max_concurrency", self.max_concurrency, 1..=256)?;
        check_name("a variable", &self.candidate_var)?;
        self.snippets.iter().try_for_each(|snippet| self.env.check(snippet))
    }
}

impl Controller {
    /// Its pages, which end with it.
    pub fn kv(&self) -> &KvStore {
        &self.0.kv
    }

    /// How many fan-outs have shared pages (`forked`), and how many fell back, by reason.
    #[doc(hidden)]
    pub fn sharing_attempts(&self) -> BTreeMap<&'static str, u64> {
        lock(&self.0.sharing_attempts).clone()
    }

    /// Calls `retrieve` with the query, and runs each snippet on copies of what it returns. Its
    /// type allows no second call. A snippet that fails does not fail the others.
    pub async fn fan_out<F: Future<Output = Result<Vec<Value>, Error>>>(
        &self,
        fan_out: FanOut,
        retrieve: impl FnOnce(String) -> F,
    ) -> Result<FanOutResult, Error> {
        fan_out.check()?;
        let FanOut { query, snippets, router, candidate_var, env, max_concurrency, kv_page_keys } =
            fan_out;
        let router = router.unwrap_or_else(|| self.router());
        let mut result = FanOutResult { query: query.clone(), ..FanOutResult::default() };
        let first_rung = match router.first_available("", &env).await {
            Err(error) if error.code() != ErrorCode::Unavailable => return Err(error),
            found => found,
        };
        let counted = |query| {
            result.retrieval_calls += 1;
            retrieve(query)
        };
        let candidates = counted(query).await?;
        result.candidate_count = candidates.len();
        check_shape(&candidates).map_err(|limit| {
            Error::invalid(format!("the candidates are over the limit of {limit}"))
        })?;
        if let Err(error) = first_rung {
            return Ok(FanOutResult { degraded: true, error: Some(error.to_string()), ..result });
        }

        let env = env.var(candidate_var, candidates.clone()).var("branch_index", 0);
        let fits = |env: &Env| env.check("").and_then(|()| env.encoded_vars());
        fits(&env)?;
        let is_wanted = kv_page_keys.as_ref().is_none_or(|keys| !keys.is_empty());
        let attempt = is_wanted.then(|| {
            let sharing = Sharing::begin(self.kv(), kv_page_keys, &candidates, snippets.len())?;
            // Their keys are variables too.
            fits(&sharing.equip(0, env.clone())).map(|_| sharing).map_err(|_| "too_many_pages")
        });
        result.kv_fallback = attempt.as_ref().and_then(|attempt| attempt.as_ref().err().copied());
        if is_wanted {
            *lock(&self.0.sharing_attempts)
                .entry(result.kv_fallback.unwrap_or("forked"))
                .or_default() += 1;
        }
        let sharing = attempt.and_then(Result::ok);
        if let Some(Sharing { snapshot, branches, .. }) = &sharing {
            (result.kv_snapshot_id, result.kv_branch_ids) = (Some(*snapshot), branches.clone());
            result.kv_fork_stats = Some(self.kv().fork_stats(Some(*snapshot)));
        }
        let env_of = |index: usize| {
            sharing
                .iter()
                .fold(env.clone().var("branch_index", index), |env, it| it.equip(index, env))
        };

        let run = async |index: usize| {
            let outcome = router.run(&snippets[index], &env_of(index)).await;
            sharing.iter().for_each(|sharing| sharing.finish(index));
            BranchResult::new(index, outcome)
        };
        let runs: Vec<_> = (0..snippets.len()).map(&run).collect();
        result.branches =
            futures_util::stream::iter(runs).buffer_unordered(max_concurrency).collect().await;
        result.branches.sort_by_key(|branch| branch.index);
        result.sandbox = result.branches.iter().find_map(|branch| branch.rung).or(first_rung.ok());
        Ok(result)
    }
}

impl BranchResult {
    fn new(index: usize, outcome: Result<SnippetResult, Error>) -> Self {
        let SnippetResult { stdout, error, rung, execution, .. } = match outcome {
            Ok(result) => result,
            Err(error) => {
                tracing::warn!("branch {index} of a fan-out has no result: {error}");
                let error = Some(format!("sandbox_error:{}", error.code().as_str()));
                return Self {
                    index,
                    ok: false,
                    stdout: String::new(),
                    error,
                    output: Value::Null,
                    rung: None,
                };
            }
        };
        let mut reported = execution.reported;
        reported.remove("__FINAL__");
        let all = |reported: BTreeMap<_, _>| {
            if reported.is_empty() { Value::Null } else { Value::from_iter(reported) }
        };
        let output = reported.remove("out").unwrap_or_else(|| all(reported));
        let error = error.map(|error| error.split(": ").next().unwrap_or_default().to_owned());
        Self { index, ok: error.is_none(), stdout, error, output, rung: Some(rung) }
    }
}
