//! A mixture of experts. The host never learns the choices in time, so every grid has room for any.
//!
//! - `routing` chooses, and `sorting` puts each expert's pairs together.
//! - `grouped` has the products, and `mixing` the sum of their results.
//! - `gradient` is for experts that are trained.

pub(super) mod gradient;
mod grouped;
pub(super) mod mixing;
pub(super) mod routing;
mod sorting;

use burn_cubecl::CubeRuntime;

use self::grouped::{Product, outer_product};

use super::adapter::Factors;
use super::buffer::Dense;
use super::weight::Weight;
use super::{Gpu, GpuRuntime};
use crate::{Routing, Update};

#[derive(Clone)]
pub struct Choices<R: CubeRuntime> {
    routing: Routing,
    /// The expert of each pair, `[rows, chosen]`.
    experts: Dense<R>,
    /// The logarithm of the denominator of each row's softmax.
    norms: Dense<R>,
    /// See `sorting`.
    sorted: Dense<R>,
}

/// Also returns `x · a`.
pub(super) fn forward<R: GpuRuntime>(
    x: &Dense<R>,
    weight: &Weight<R>,
    choices: &Choices<R>,
    update: Option<&Update<Gpu<R>>>,
) -> (Dense<R>, Option<Dense<R>>) {
    let out = Product { x, weight, choices }.transposed();
    let factors = update.and_then(|update| update.adapter.factors(update.site));
    let reduced = factors.map(|Factors { down, up }| {
        let reduced = Product { x, weight: &down.into(), choices }.transposed();
        Product { x: &reduced, weight: &up.into(), choices }.add_plain(&out);
        reduced
    });
    (out, reduced)
}

/// An update, with the forward pass's input and its reduced input.
type Saved<'a, R> = (&'a Update<Gpu<R>>, [Dense<R>; 2]);

pub(super) fn backward<R: GpuRuntime>(
    grad: &Dense<R>,
    weight: &Weight<R>,
    choices: &Choices<R>,
    saved: Option<Saved<R>>,
) -> Dense<R> {
    let out = Product { x: grad, weight, choices }.plain();
    let Some((Update { adapter, site }, [x, reduced])) = saved else { return out };
    let Factors { down, up } = adapter.factors(*site).expect("only an adapted site saves anything");
    let by_reduced = Product { x: grad, weight: &up.into(), choices }.transposed();
    Product { x: &by_reduced, weight: &down.into(), choices }.add_plain(&out);
    let gradients = adapter.gradients(*site);
    outer_product(&gradients.down, &by_reduced, &x, choices);
    outer_product(&gradients.up, &reduced, grad, choices);
    out
}
