use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;
use warmfork::{Display, Execution, Outcome};

use super::EvalReply;

#[derive(Serialize, ToSchema)]
pub struct CellReply {
    #[serde(flatten)]
    eval: EvalReply,
    /// Figures, and values that can draw themselves.
    images: Vec<Image>,
    /// pandas frames and series.
    tables: Vec<Table>,
    /// The code's own, and so not to be trusted in a page.
    html: Vec<String>,
    exception: Option<Exception>,
}

#[derive(Serialize, ToSchema)]
struct Image {
    /// `image/png`, `image/jpeg` or `image/svg+xml`.
    mime: String,
    /// In base64.
    data: String,
}

/// The first 100 rows and columns.
#[derive(Serialize, ToSchema)]
struct Table {
    columns: Vec<String>,
    index: Vec<Value>,
    rows: Vec<Vec<Value>>,
    total_rows: u64,
}

#[derive(Serialize, ToSchema)]
struct Exception {
    name: String,
    message: String,
    /// Of the cell.
    line: Option<u32>,
}

impl From<Execution> for CellReply {
    fn from(mut execution: Execution) -> Self {
        let (mut images, mut tables, mut html) = (Vec::new(), Vec::new(), Vec::new());
        for display in std::mem::take(&mut execution.displays) {
            match display {
                Display::Image { mime, data, .. } => {
                    images.push(Image { mime: mime.into(), data: STANDARD.encode(data) });
                }
                Display::Table(warmfork::Table { columns, index, rows, total_rows, .. }) => {
                    tables.push(Table { columns, index, rows, total_rows });
                }
                Display::Html(text) => html.push(text),
                _ => {}
            }
        }
        let exception = match execution.outcome.clone() {
            Outcome::Raised(it) => {
                Some(Exception { name: it.class, message: it.message, line: it.line })
            }
            _ => None,
        };
        Self { eval: execution.into(), images, tables, html, exception }
    }
}
