//! The chart and the files in `deploy/`.
