//! The rows of a pass, as the CPU's kernels read them.

use std::sync::{Arc, Mutex};

use super::Cpu;
use super::attention::Pattern;
use super::dense::Dense;
use crate::{Attention, Carry, Layout, Routing, Rows, UNROUTED};

pub struct Batch {
    pub(super) tokens: Vec<u32>,
    pub(super) layout: Arc<Layout>,
    windowed: Option<Layout>,
    /// `None` if they are just the rows.
    pub(super) outputs: Option<Vec<u32>>,
    pub(super) routing: Option<Routing>,
    /// The routes that the rows have to take, or none.
    pub(super) given_routes: Vec<u16>,
    pub(super) routes_taken: Mutex<Vec<u16>>,
    pub(super) carries: Vec<Carry>,
}

impl Batch {
    pub(super) fn new(rows: Rows) -> Self {
        let outputs = || rows.outputs.iter().map(|&row| row as u32).collect();
        let routes = rows.tokens.len() * rows.routing.map_or(0, Routing::per_row);
        Self {
            tokens: rows.tokens.to_vec(),
            layout: rows.layout.clone(),
            windowed: rows.windowed(),
            outputs: (!rows.are_all_outputs()).then(outputs),
            routing: rows.routing,
            given_routes: rows.routes.to_vec(),
            routes_taken: Mutex::new(vec![UNROUTED; routes]),
            carries: rows.carries.to_vec(),
        }
    }

    pub(super) fn layout_of(&self, attention: &Attention<Cpu>) -> &Layout {
        self.windowed.as_ref().filter(|_| attention.is_windowed).unwrap_or(&self.layout)
    }

    pub(super) fn with_pattern<T>(
        &self,
        attention: &Attention<Cpu>,
        work: impl FnOnce(Pattern) -> T,
    ) -> T {
        let sinks = attention.sinks.clone().map(Dense::new);
        work(Pattern {
            layout: self.layout_of(attention),
            heads: attention.heads,
            scale: attention.scale,
            sinks: sinks.as_ref().map(Dense::values),
        })
    }
}
