//! The ways in which other stores differ from MinIO, against which the whole program is tested.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{delete, get, put};
use tokio::net::TcpListener;

use super::*;

/// A bucket that has `routes` and no others.
async fn bucket(routes: Router, silence: Duration) -> Storage {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = AmazonS3Builder::new()
        .with_endpoint(format!("http://{}", listener.local_addr().unwrap()))
        .with_access_key_id("key")
        .with_secret_access_key("secret");
    tokio::spawn(async { axum::serve(listener, routes).await });
    Storage::open_with(&"s3://bucket".parse().unwrap(), settings, silence).unwrap()
}

#[test]
fn a_location_is_a_folder_or_a_bucket_with_no_keys_in_it() {
    let joined = |text: &str| text.parse::<Location>().map(|place| place.join("x").to_string());
    assert_eq!(joined("s3://bucket").unwrap(), "s3://bucket/x");
    assert_eq!(joined("s3://bucket/a/b/").unwrap(), "s3://bucket/a/b/x");
    assert_eq!(joined("runs/a").unwrap(), "runs/a/x");
    for wrong in ["", "s3://", "gs://bucket", "s3://key:secret@bucket", "s3://bucket/../a"] {
        assert!(joined(wrong).is_err(), "{wrong}");
    }
}

#[tokio::test]
async fn an_upload_may_outlast_the_silence_that_ends_a_download() {
    let silence = Duration::from_millis(20);
    let slow = async move |_: Bytes| {
        tokio::time::sleep(10 * silence).await;
        [("etag", "tag")]
    };
    let routes = Router::new().route("/bucket/file", get(std::future::pending::<()>).put(slow));
    let storage = bucket(routes, silence).await;
    storage.put("file", vec![0; 1 << 20].into()).await.unwrap();
    assert_eq!(storage.get("file").await.unwrap_err().kind, Failure::Passing);
}

#[tokio::test]
async fn files_are_deleted_from_a_store_with_no_bulk_delete() {
    static EXISTS: AtomicBool = AtomicBool::new(true);
    let remove = async || {
        if EXISTS.swap(false, Ordering::SeqCst) {
            StatusCode::NO_CONTENT
        } else {
            StatusCode::NOT_FOUND
        }
    };
    let routes = Router::new().route("/bucket/file", delete(remove));
    let storage = bucket(routes.fallback(StatusCode::NOT_IMPLEMENTED), SILENCE).await;
    storage.delete("file").await.unwrap();
    assert!(!EXISTS.load(Ordering::SeqCst));
    storage.delete("file").await.unwrap();
}

#[tokio::test]
async fn an_upload_that_the_store_timed_out_is_worth_another_try() {
    let refuse = async |Path(code): Path<String>, _: Bytes| {
        (StatusCode::BAD_REQUEST, format!("<Error><Code>{code}</Code></Error>"))
    };
    let storage = bucket(Router::new().route("/bucket/{code}", put(refuse)), SILENCE).await;
    for (code, kind) in
        [("RequestTimeout", Failure::Passing), ("InvalidArgument", Failure::Lasting)]
    {
        assert_eq!(storage.put(code, "data".into()).await.unwrap_err().kind, kind);
    }
}
