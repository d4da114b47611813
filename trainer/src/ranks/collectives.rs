//! What all ranks do together. Each makes the same calls in the same order, and gets the same result.
//! They block, so they are for the threads that compute.

use burn::tensor::{DType, Tensor, TensorData};
use futures::future::try_join_all;
use rollcage_kernels::{Kernels, read_data};

use super::Peers;
use super::library::{Answer, Buffers, Operation};
use super::link::Link;
use super::wire::{Body, Numbers};
use crate::Error;

/// The result of a collective that may still be under way.
pub(crate) enum Pending<K: Kernels> {
    Done(Tensor<K, 1>),
    OnHost(Answer, K::Device),
    /// A library is filling the tensor.
    OnDevice(Answer, Tensor<K, 1>),
}

fn zeros(len: usize, dtype: DType) -> TensorData {
    match dtype.size() {
        2 => TensorData { dtype, ..TensorData::new(vec![0u16; len], [len]) },
        _ => TensorData::new(vec![0f32; len], [len]),
    }
}

fn upload<K: Kernels>(data: TensorData, device: &K::Device) -> Tensor<K, 1> {
    let dtype = data.dtype;
    Tensor::from_data(data, (device, dtype))
}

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
            if self.is_follower() {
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

    /// Starts a collective, which goes on beside the computing until [`Self::finish`].
    pub(crate) fn start<K: Kernels>(
        &mut self,
        operation: Operation,
        own: Tensor<K, 1>,
    ) -> Result<Pending<K>, Error> {
        if self.split.is_whole() {
            return Ok(Pending::Done(own));
        }
        let device = own.device();
        let dtype = own.dtype();
        let len = operation.target_len(own.dims()[0], self.split.count);
        let Some(runtime) = self.links.first().map(|link| link.runtime.clone()) else {
            return Ok(Pending::Done(Tensor::zeros([len], (&device, dtype))));
        };
        let Some(library) = &self.library else {
            let words = bytemuck::pod_collect_to_vec(read_data(own).as_bytes());
            let words = runtime.block_on(self.over_links(operation, words))?;
            let mut target = zeros(len, dtype);
            target.bytes.copy_from_slice(bytemuck::cast_slice(&words));
            return Ok(Pending::Done(upload(target, &device)));
        };
        if !library.is_on_device {
            let buffers = Buffers::Host { source: read_data(own), target: zeros(len, dtype) };
            return Ok(Pending::OnHost(library.start_call(operation, buffers), device));
        }
        let target = Tensor::empty([len], (&device, dtype));
        let loan = K::lend(&own, &target).expect("NCCL is used only on CUDA");
        let words = own.dims()[0] * dtype.size() / size_of::<f32>();
        Ok(Pending::OnDevice(
            library.start_call(operation, Buffers::Device { loan, words }),
            target,
        ))
    }

    pub(crate) fn finish<K: Kernels>(&self, pending: Pending<K>) -> Result<Tensor<K, 1>, Error> {
        let wait = |answer| {
            let library = self.library.as_ref().expect("a library has started it");
            self.links[0].runtime.block_on(library.finish_call(answer))
        };
        match pending {
            Pending::Done(result) => Ok(result),
            Pending::OnDevice(answer, target) => wait(answer).map(|_| target),
            Pending::OnHost(answer, device) => {
                Ok(upload(wait(answer)?.expect("it was on the host"), &device))
            }
        }
    }

    pub(crate) fn collective<K: Kernels>(
        &mut self,
        operation: Operation,
        own: Tensor<K, 1>,
    ) -> Result<Tensor<K, 1>, Error> {
        let pending = self.start(operation, own)?;
        self.finish(pending)
    }

    /// With no library, the lead takes in what each rank has, and sends each its result.
    async fn over_links(
        &mut self,
        operation: Operation,
        mut words: Vec<f32>,
    ) -> Result<Vec<f32>, Error> {
        let own_len = words.len();
        let len = operation.target_len(own_len, self.split.count);
        if self.is_follower() {
            if operation != Operation::Broadcast {
                self.links[0].send_floats(&words).await?;
            }
            return self.links[0].receive_floats(len).await;
        }
        for link in self.links.iter_mut().filter(|_| operation != Operation::Broadcast) {
            let theirs = link.receive_floats(own_len).await?;
            match operation {
                Operation::Gather => words.extend(theirs),
                _ => words.iter_mut().zip(theirs).for_each(|(sum, theirs)| *sum += theirs),
            }
        }
        let result_of = |link: &Link| match operation {
            Operation::Scatter => &words[link.peer() as usize * len..][..len],
            _ => &words[..],
        };
        try_join_all(self.links.iter().map(|link| link.send_floats(result_of(link)))).await?;
        words.truncate(len);
        Ok(words)
    }
}
