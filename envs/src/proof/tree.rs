//! The search tree: which partial program to go on from.

use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a point that has been gone on from gets another try.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Widening {
    /// Each success also leaves a child with the text that it went on from.
    Retry,
    /// Each node owns one child that stands for all its further tries.
    Sibling,
}

struct Node<S> {
    parent: Option<usize>,
    children: Vec<usize>,
    /// `None` for a node with its parent's text.
    step: Option<S>,
    visits: f64,
    value: f64,
    prior: f64,
}

/// `S` is a step. A node is known by its index, and the root's is 0.
pub(super) struct Tree<S> {
    nodes: Vec<Node<S>>,
    widening: Widening,
    discovery_factor: f64,
    widen_prior: f64,
}

impl<S> Tree<S> {
    pub(super) fn new(widening: Widening, discovery_factor: f64, widen_prior: f64) -> Self {
        let mut tree = Self { nodes: Vec::new(), widening, discovery_factor, widen_prior };
        tree.add(None, None, 1.0);
        if widening == Widening::Sibling {
            tree.add(Some(0), None, widen_prior);
        }
        tree
    }

    fn add(&mut self, parent: Option<usize>, step: Option<S>, prior: f64) -> usize {
        let index = self.nodes.len();
        self.nodes.push(Node {
            parent,
            children: Vec::new(),
            step,
            visits: 0.0,
            value: 0.0,
            prior,
        });
        parent.into_iter().for_each(|parent| self.nodes[parent].children.push(index));
        index
    }

    fn ancestry(&self, node: usize) -> Vec<usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent).collect()
    }

    /// The steps from the root to `node`.
    pub(super) fn path(&self, node: usize) -> Vec<&S> {
        self.ancestry(node)
            .into_iter()
            .rev()
            .filter_map(|node| self.nodes[node].step.as_ref())
            .collect()
    }

    pub(super) fn select(&self, random: &mut ChaCha8Rng) -> usize {
        let mut at = 0;
        loop {
            let log_visits = self.nodes[at].visits.max(1.0).ln();
            let score = |child: usize| {
                let Node { ref step, visits, value, prior, .. } = self.nodes[child];
                let value =
                    if step.is_none() && self.widening == Widening::Sibling { 0.0 } else { value };
                value / visits.max(1.0)
                    + self.discovery_factor * prior * (log_visits / visits.max(1.0)).sqrt()
            };
            let children = self.nodes[at].children.iter().copied();
            let best = children.clone().map(score).fold(f64::MIN, f64::max);
            match Vec::from_iter(children.filter(|&child| score(child) == best)).choose(random) {
                Some(&child) => at = child,
                None => return at,
            }
        }
    }

    pub(super) fn back_up(&mut self, node: usize, value: f64) {
        for at in self.ancestry(node) {
            self.nodes[at].visits += 1.0;
            self.nodes[at].value += value;
        }
    }

    /// Adds a good step from `leaf`, and returns its node.
    pub(super) fn grow(&mut self, leaf: usize, step: S) -> usize {
        let is_sibling = self.widening == Widening::Sibling;
        self.nodes[leaf].visits += f64::from(is_sibling);
        let child = self.add(
            if is_sibling { self.nodes[leaf].parent } else { Some(leaf) },
            Some(step),
            1.0,
        );
        self.back_up(child, 1.0);
        self.add(Some(if is_sibling { child } else { leaf }), None, self.widen_prior);
        child
    }

    /// Its nodes, its depth, and the most steps at any one depth.
    pub(super) fn size(&self) -> [usize; 3] {
        let mut widths = vec![1];
        for node in (0..self.nodes.len()).filter(|&node| self.nodes[node].step.is_some()) {
            let depth = self.path(node).len();
            widths.resize(widths.len().max(depth + 1), 0);
            widths[depth] += 1;
        }
        [self.nodes.len(), widths.len(), widths.into_iter().max().unwrap_or(1)]
    }

    pub(super) fn graphviz(&self, text: impl Fn(&S) -> &str) -> String {
        let mut graph = "digraph search {\n  node [shape=box, fontname=monospace];\n".to_owned();
        for (index, Node { parent, step, visits, value, .. }) in self.nodes.iter().enumerate() {
            let label = step
                .as_ref()
                .map_or(if index == 0 { "(start)" } else { "(again)" }, |step| text(step).trim());
            let label = label
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('\n', "\\l")
                .replace(char::is_control, " ");
            graph += &format!("  {index} [label=\"{label}\\lN={visits} W={value}\\l\"];\n");
            graph.extend(parent.map(|parent| format!("  {parent} -> {index};\n")));
        }
        graph + "}\n"
    }
}
