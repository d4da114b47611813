//! A frozen linear layer with an optional low-rank update.

use burn_cubecl::tensor::CubeTensor;

use super::adapter::Factors;
use super::buffer::Dense;
use super::few_rows::FewRows;
use super::product::{add, add_product, product, write_product};
use super::weight::Weight;
use super::{Gpu, GpuRuntime};
use crate::{Projection, Update};

/// `x · weight + reduced · other`. The small term comes first, so that it need not be rounded away
/// against the large one.
fn sum_of_products<R: GpuRuntime>(
    x: &Dense<R>,
    weight: CubeTensor<R>,
    reduced: &Dense<R>,
    other: &Dense<R>,
) -> Dense<R> {
    let out = product(reduced.plain(), other.plain(), x.dtype());
    add_product(&out, x.plain(), weight);
    out
}

/// Also returns `x · a`.
pub(super) fn forward<R: GpuRuntime>(
    x: &Dense<R>,
    weight: &Weight<R>,
    update: Option<&Update<Gpu<R>>>,
) -> (Dense<R>, Option<Dense<R>>) {
    let matrix = weight.widened();
    let (out, reduced) = match update.and_then(|update| update.adapter.factors(update.site)) {
        Some(Factors { down, up }) => {
            let reduced = product(x.plain(), down.transposed(), x.dtype());
            (sum_of_products(x, matrix.transposed(), &reduced, &up), Some(reduced))
        }
        None => (product(x.plain(), matrix.transposed(), x.dtype()), None),
    };
    if let Some(bias) = &weight.bias {
        add(&out, bias);
    }
    (out, reduced)
}

pub(super) fn project<R: GpuRuntime>(
    x: &Dense<R>,
    weight: &Weight<R>,
    update: Option<&Update<Gpu<R>>>,
) -> Projection<Gpu<R>> {
    match FewRows::new(x, weight, update) {
        Some(product) => product.in_terms(),
        None => forward(x, weight, update).0.matrix().into(),
    }
}

/// An update, with the forward pass's input and its reduced input.
type Saved<'a, R> = (&'a Update<Gpu<R>>, [Dense<R>; 2]);

pub(super) fn backward<R: GpuRuntime>(
    grad: &Dense<R>,
    weight: &Weight<R>,
    saved: Option<Saved<R>>,
) -> Dense<R> {
    let matrix = weight.widened();
    let Some((Update { adapter, site }, [x, reduced])) = saved else {
        return product(grad.plain(), matrix.plain(), grad.dtype());
    };
    let Factors { down, up } = adapter.factors(*site).expect("only an adapted site saves anything");
    let by_reduced = product(grad.plain(), up.transposed(), grad.dtype());
    let gradients = adapter.gradients(*site);
    write_product(&gradients.down, by_reduced.transposed(), x.plain());
    write_product(&gradients.up, reduced.transposed(), grad.plain());
    sum_of_products(grad, matrix.plain(), &by_reduced, &down)
}
