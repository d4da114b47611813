//! What all ranks do together. Each makes the same calls in the same order, and gets the same result.
//! They block, so they are for the threads that compute.

use burn::tensor::{Tensor, TensorData};
use futures::future::try_join_all;
use rollcage_kernels::{Kernels, read};

use super::Peers;
use super::link::Link;
use super::wire::{Body, Numbers};
use crate::Error;

impl Link {
    async fn receive_numbers(&mut self, len: usize) -> Result<Vec<f64>, Error> {
        let as_numbers = |body| match body {
            Body::Numbers(Numbers { values }) if values.len() == len => Some(values),
            _ => None,
        };
        self.receive(as_numbers).await
    }
}

impl Peers {
    /// Fails once a rank is lost.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.alarm.check()
    }

    /// Replaces each of a few numbers with what `combine` makes of all the ranks', in their order.
    /// It waits for the slowest rank with no limit, which a library's collective would not.
    pub(crate) fn combine(
        &mut self,
        numbers: &mut [f64],
        combine: fn(f64, f64) -> f64,
    ) -> Result<(), Error> {
        let Some(runtime) = self.links.first().map(|link| link.runtime.clone()) else {
            return Ok(());
        };
        let note = |numbers: &[f64]| Body::Numbers(Numbers { values: numbers.into() });
        runtime.block_on(async {
            if self.is_follower {
                self.tell_all(note(numbers)).await?;
                numbers.copy_from_slice(&self.links[0].receive_numbers(numbers.len()).await?);
                return Ok(());
            }
            for link in &mut self.links {
                let theirs = link.receive_numbers(numbers.len()).await?;
                for (number, theirs) in numbers.iter_mut().zip(theirs) {
                    *number = combine(*number, theirs);
                }
            }
            self.tell_all(note(numbers)).await
        })
    }

    /// The sum of all the ranks' tensors.
    pub(crate) fn sum<K: Kernels>(&mut self, own: Tensor<K, 1>) -> Result<Tensor<K, 1>, Error> {
        self.exchange(own, Self::sum_values)
    }

    /// The lead's tensor. The others' only give its size.
    pub(crate) fn broadcast<K: Kernels>(
        &mut self,
        own: Tensor<K, 1>,
    ) -> Result<Tensor<K, 1>, Error> {
        self.exchange(own, Self::broadcast_values)
    }

    /// Tensors travel by way of the host's memory.
    fn exchange<K: Kernels>(
        &mut self,
        own: Tensor<K, 1>,
        collective: impl AsyncFnOnce(&mut Self, Vec<f32>) -> Result<Vec<f32>, Error>,
    ) -> Result<Tensor<K, 1>, Error> {
        let Some(runtime) = self.links.first().map(|link| link.runtime.clone()) else {
            return Ok(own);
        };
        let device = own.device();
        let shape = own.dims();
        let own = read(own);
        let values = runtime.block_on(collective(self, own))?;
        Ok(Tensor::from_data(TensorData::new(values, shape), &device))
    }

    async fn sum_values(&mut self, mut values: Vec<f32>) -> Result<Vec<f32>, Error> {
        if let Some(library) = &self.library {
            return library.sum(values).await;
        }
        for link in &mut self.links {
            if self.is_follower {
                link.send_floats(&values).await?;
            } else {
                let theirs = link.receive_floats(values.len()).await?;
                values.iter_mut().zip(theirs).for_each(|(sum, theirs)| *sum += theirs);
            }
        }
        self.broadcast_values(values).await
    }

    async fn broadcast_values(&mut self, values: Vec<f32>) -> Result<Vec<f32>, Error> {
        if let Some(library) = &self.library {
            return library.broadcast(values).await;
        }
        if self.is_follower {
            return self.links[0].receive_floats(values.len()).await;
        }
        try_join_all(self.links.iter().map(|link| link.send_floats(&values))).await?;
        Ok(values)
    }
}
