//! The routes for a sandbox's files.

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::{StreamExt, stream};
use warmfork::{Download, Files, Upload};

use super::failure::{Body, Failure, Name, Query, Reply, discard};
use super::wire::{
    ErrorBody, FileInfo, FileQuery, MakeFolder, MoveFile, Raw, RemoveQuery, WriteQuery,
};
use super::{Daemon, Shared};

impl Daemon {
    fn files(&self, id: Name, user: &Option<String>) -> Reply<Files> {
        Ok(user.iter().fold(self.controller.sandbox(&id?)?.files(), Files::user))
    }
}

/// Writes the body as a file, which takes its name only when it is whole.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", operation_id = "write_file", params(("id" = String, Path), WriteQuery),
    request_body(content = Raw, content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), (status = "default", body = ErrorBody)))]
pub async fn write(
    daemon: Shared,
    id: Name,
    query: Query<WriteQuery>,
    request: Request,
) -> Reply<Json<FileInfo>> {
    let begin = async {
        let query = query?;
        Ok(daemon.files(id, &query.user)?.upload(&query.path, mode(&query.mode)?).await?)
    };
    Ok(Json(receive(begin.await, request).await?.into()))
}

/// A file's bytes, with its mode in `Warmfork-Mode`. A failure midway breaks the connection.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", operation_id = "read_file", params(("id" = String, Path), FileQuery),
    responses((status = 200, body = Raw, content_type = "application/octet-stream"), (status = "default", body = ErrorBody)))]
pub async fn read(daemon: Shared, id: Name, query: Query<FileQuery>) -> Reply<Response> {
    let query = query?;
    Ok(send(
        daemon.files(id, &query.user)?.download(&query.path).await?,
        "application/octet-stream",
    ))
}

/// Removes a file, a link or a folder.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", operation_id = "remove_file", params(("id" = String, Path), RemoveQuery),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn remove(daemon: Shared, id: Name, query: Query<RemoveQuery>) -> Reply<StatusCode> {
    let query = query?;
    let files = daemon.files(id, &query.user)?;
    match query.recursive {
        true => files.remove_all(&query.path).await?,
        false => files.remove(&query.path).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Describes an entry, without following it if it is a link.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", operation_id = "stat_file", params(("id" = String, Path), FileQuery),
    responses((status = 200, body = FileInfo), (status = "default", body = ErrorBody)))]
pub async fn stat(daemon: Shared, id: Name, query: Query<FileQuery>) -> Reply<Json<FileInfo>> {
    let query = query?;
    Ok(Json(daemon.files(id, &query.user)?.stat(&query.path).await?.into()))
}

/// A folder's entries, by name.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", operation_id = "list_files", params(("id" = String, Path), FileQuery),
    responses((status = 200, body = Vec<FileInfo>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared, id: Name, query: Query<FileQuery>) -> Reply<Json<Vec<FileInfo>>> {
    let query = query?;
    let entries = daemon.files(id, &query.user)?.list(&query.path).await?;
    Ok(Json(entries.into_iter().map(Into::into).collect()))
}

/// Moves an entry within its filesystem, over any file that is there.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", operation_id = "move_file", params(("id" = String, Path)), request_body = MoveFile,
    responses((status = 200, body = FileInfo), (status = "default", body = ErrorBody)))]
pub async fn rename(daemon: Shared, id: Name, request: Body<MoveFile>) -> Reply<Json<FileInfo>> {
    let Json(MoveFile { from, to, user }) = request?;
    Ok(Json(daemon.files(id, &user)?.rename(&from, &to).await?.into()))
}

/// Makes a folder, with its parents, unless it is there.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", params(("id" = String, Path)), request_body = MakeFolder,
    responses((status = 200, body = FileInfo), (status = "default", body = ErrorBody)))]
pub async fn make_folder(
    daemon: Shared,
    id: Name,
    request: Body<MakeFolder>,
) -> Reply<Json<FileInfo>> {
    let Json(request) = request?;
    let files = daemon.files(id, &request.user)?;
    Ok(Json(files.make_folder(&request.path, mode(&request.mode)?).await?.into()))
}

/// Unpacks the body, a tar archive, into a folder.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files/archive", params(("id" = String, Path), FileQuery),
    request_body(content = Raw, content_type = "application/x-tar"),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn write_archive(
    daemon: Shared,
    id: Name,
    query: Query<FileQuery>,
    request: Request,
) -> Reply<StatusCode> {
    let begin = async {
        let query = query?;
        Ok(daemon.files(id, &query.user)?.upload_archive(&query.path).await?)
    };
    receive(begin.await, request).await.map(|_| StatusCode::NO_CONTENT)
}

/// What a folder holds, as a tar archive. A failure midway breaks the connection.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/archive", params(("id" = String, Path), FileQuery),
    responses((status = 200, body = Raw, content_type = "application/x-tar"), (status = "default", body = ErrorBody)))]
pub async fn read_archive(daemon: Shared, id: Name, query: Query<FileQuery>) -> Reply<Response> {
    let query = query?;
    Ok(send(
        daemon.files(id, &query.user)?.download_archive(&query.path).await?,
        "application/x-tar",
    ))
}

fn mode(text: &Option<String>) -> Reply<Option<u32>> {
    let read = |text: &String| {
        let mistake = |_| Failure::invalid(format!("the mode {text:.20?} is not octal, as 644 is"));
        u32::from_str_radix(text, 8).map_err(mistake)
    };
    text.as_ref().map(read).transpose()
}

async fn receive(upload: Reply<Upload>, request: Request) -> Reply<warmfork::FileInfo> {
    let mut body = request.into_body().into_data_stream();
    let store = async {
        let mut upload = upload?;
        while let Some(piece) = body.next().await {
            upload.write(&piece.map_err(Failure::cut_short)?).await?;
        }
        Ok(upload.finish().await?)
    };
    let stored = store.await;
    if stored.is_err() {
        discard(body).await;
    }
    stored
}

fn send(download: Download, content_type: &'static str) -> Response {
    let mode = AppendHeaders(download.mode().map(|mode| ("Warmfork-Mode", format!("{mode:o}"))));
    let pieces = stream::try_unfold(download, async |mut download| {
        let read = download.read().await;
        let read = read.inspect_err(|error| tracing::warn!("a download broke off: {error}"));
        read.map(|piece| piece.map(|piece| (piece, download)))
    });
    let headers = [(CONTENT_TYPE, content_type), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, mode, axum::body::Body::from_stream(pieces)).into_response()
}
