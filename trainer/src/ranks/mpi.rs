//! Collectives through MPI, for ranks that `mpirun` has started.

use super::Membership;
use super::library::Opened;

#[cfg(not(feature = "mpi"))]
pub(super) fn open(_: &Membership, _: u16) -> Opened<(String, u16)> {
    Err("this build has no MPI; build it with `--features mpi`, or pass --collective grpc".into())
}

/// Also returns the lead's host and its `port`, which the other ranks need not know beforehand.
#[cfg(feature = "mpi")]
pub(super) fn open(membership: &Membership, mut port: u16) -> Opened<(String, u16)> {
    use std::mem::{ManuallyDrop, take};

    use burn::tensor::TensorData;
    use mpi::collective::SystemOperation;
    use mpi::environment::Universe;
    use mpi::topology::SimpleCommunicator;
    use mpi::traits::{Communicator as _, CommunicatorCollectives, Root};

    use super::library::{Buffers, Operation};

    /// Dropping the universe waits for all ranks, so after a failure it is leaked.
    struct Mpi(ManuallyDrop<Option<Universe>>);

    // MPI's errors end the job, so there are none to return.
    impl super::library::Communicator for Mpi {
        fn is_on_device(&self) -> bool {
            false
        }

        fn run(
            &mut self,
            operation: Operation,
            buffers: Buffers,
        ) -> Result<Option<TensorData>, String> {
            let Buffers::Host { source, mut target } = buffers else {
                unreachable!("MPI is on the host")
            };
            let own: &[f32] = bytemuck::cast_slice(source.as_bytes());
            let result: &mut [f32] = bytemuck::cast_slice_mut(&mut target.bytes);
            let world = SimpleCommunicator::world();
            match operation {
                Operation::Broadcast => {
                    result.copy_from_slice(own);
                    world.process_at_rank(0).broadcast_into(result);
                }
                Operation::Sum => world.all_reduce_into(own, result, SystemOperation::sum()),
                Operation::Scatter => {
                    world.reduce_scatter_block_into(own, result, SystemOperation::sum())
                }
                Operation::Gather => world.all_gather_into(own, result),
            }
            Ok(Some(target))
        }

        fn finish(&mut self) {
            drop(take(&mut *self.0));
        }
    }

    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
        .ok_or("MPI can start only once in a process")?;
    let (world, communicator) = (universe.world(), Mpi(ManuallyDrop::new(Some(universe))));
    let Membership { rank, size, lead_host, .. } = membership;
    if (world.rank() as u32, world.size() as u32) != (*rank, *size) {
        return Err(format!(
            "this is rank {rank} of {size}, but to MPI it is {} of {}; start it with the mpirun of \
             the MPI that it was built with, or pass --collective grpc",
            world.rank(),
            world.size()
        ));
    }
    let own_name = || mpi::environment::processor_name().unwrap_or_default();
    let mut host = lead_host.clone().unwrap_or_else(own_name).into_bytes();
    // No host name is longer.
    host.resize(256, b' ');
    let lead = world.process_at_rank(0);
    lead.broadcast_into(&mut host[..]);
    lead.broadcast_into(&mut port);
    Ok((Box::new(communicator), (String::from_utf8_lossy(&host).trim_end().into(), port)))
}
