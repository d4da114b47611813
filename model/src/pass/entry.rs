//! From tokens to what the first layer reads, and back.

use std::f32::consts::FRAC_1_SQRT_2;

use rollcage_kernels::{Kernels, Matrix};

use super::{Carried, Pass};
use crate::{ModelTable, WeightGradients};

impl<K: Kernels> Pass<'_, K> {
    fn embedded(&self) -> Matrix<K> {
        let table = self.model.matrix(ModelTable::EMBEDDING);
        K::embed(table, self.model.architecture().embedding_scale, self.batch)
    }

    fn projection_scale(&self) -> f32 {
        (self.model.architecture().hidden_size as f32).sqrt().recip()
    }

    /// What the embedding adds to the layers' own, before its norm.
    fn projected(&self, embedded: Matrix<K>) -> Matrix<K> {
        let projection = self.model.matrix(ModelTable::LAYER_PROJECTION);
        K::scaled(K::project(embedded, projection, None), self.projection_scale())
    }

    /// What multiplies the rows of the layers' own table.
    fn lookup_scale(&self) -> f32 {
        (self.model.architecture().layer_input_size.unwrap_or_default() as f32).sqrt()
    }

    pub fn embed(&self) -> Carried<K> {
        let residual = self.embedded();
        let layer_inputs = self.model.small.layer_input_norm.as_ref().map(|norm| {
            let table = self.model.matrix(ModelTable::LAYER_EMBEDDING);
            let looked_up = K::embed(table, self.lookup_scale(), self.batch);
            let normed = K::rms_norm(self.projected(residual.clone()).into(), &norm.norm);
            K::scaled(K::add(looked_up, normed.into()).into(), FRAC_1_SQRT_2)
        });
        Carried { residual, lent: Vec::new(), layer_inputs }
    }

    /// `grad` is that of [`Self::embed`]. It reads matrices only if the layers have embeddings.
    pub fn embed_backward(&self, grad: Carried<K>, tokens: &[u32], gradients: &WeightGradients<K>) {
        let mut by_embedded = grad.residual;
        if let Some((grad, norm)) =
            grad.layer_inputs.zip(self.model.small.layer_input_norm.as_ref())
        {
            let by_sum = K::scaled(grad.into(), FRAC_1_SQRT_2);
            let table = ModelTable::LAYER_EMBEDDING;
            gradients.add_embedding(table, by_sum.clone(), self.lookup_scale(), tokens);

            let embedded = self.embedded();
            let projected = self.projected(embedded.clone());
            let of_norm = K::norm_gradient(by_sum.clone(), projected.clone(), &norm.norm);
            gradients.add_small(&norm.places, of_norm);
            let by_projected = K::rms_norm_backward(by_sum, projected, &norm.norm);
            let by_product = K::scaled(by_projected.into(), self.projection_scale());
            gradients.add_linear(ModelTable::LAYER_PROJECTION, by_product.clone(), embedded);
            let projection = self.model.matrix(ModelTable::LAYER_PROJECTION);
            by_embedded =
                K::add(by_embedded, K::linear_backward(by_product, projection, None).into());
        }
        let scale = self.model.architecture().embedding_scale;
        gradients.add_embedding(ModelTable::EMBEDDING, by_embedded, scale, tokens);
    }
}
