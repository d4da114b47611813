//! What to do about a failure of NCCL, going by the words of its last warning.

struct Cause {
    /// The warning holds any one of these.
    signs: &'static [&'static str],
    advice: &'static str,
}

/// The first that fits counts.
const CAUSES: [Cause; 10] = [
    Cause {
        signs: &["Duplicate GPU", "same GPU"],
        advice: "give each rank a GPU of its own, or pass --collective grpc",
    },
    Cause { signs: &["Too many open files"], advice: "raise `ulimit -n`" },
    Cause {
        signs: &["/dev/shm", "shared memory segment"],
        advice: "the ranks of a machine need one /dev/shm, with room: give Docker --shm-size=1g, or \
                 raise the chart's trainer.sharedMemory. If its files vanish, set RemoveIPC=no in \
                 logind.conf",
    },
    Cause {
        signs: &["ibv_reg_mr", "ibv_create_cq", "ibv_create_qp", "Unable to register memory"],
        advice: "check that locked memory is unlimited: `ulimit -l unlimited`, Docker's --ulimit \
                 memlock=-1, or srun's --propagate=NONE",
    },
    Cause {
        signs: &["NET/OFI", "NET plugin"],
        advice: "check NCCL_NET and the network plugin; EFA needs aws-ofi-nccl on LD_LIBRARY_PATH",
    },
    Cause {
        signs: &[
            "invalid device ordinal",
            "peer access",
            "peer with device",
            "cudaIpc",
            "nvmlDeviceGetHandleByPciBusId",
        ],
        advice: "each rank has to see all the GPUs that the ranks of its machine use: under Slurm, \
                 ask for --gpus-per-node in place of --gpus-per-task. If they do, try \
                 NCCL_P2P_DISABLE=1",
    },
    Cause {
        signs: &["out of memory", "Failed to CUDA calloc", "Failed to CUDA malloc"],
        advice: "the GPU has no room for NCCL's buffers, so lower --memory-share",
    },
    Cause {
        signs: &["driver version is insufficient"],
        advice: "this NCCL was built for a newer CUDA than the driver's, so upgrade the driver",
    },
    Cause {
        signs: &["closed by remote peer", "Connection reset"],
        advice: "another rank has ended, and its own log may say why",
    },
    Cause {
        signs: &["interface found", "connect to", "Connect to"],
        advice: "set NCCL_SOCKET_IFNAME to an interface on which the machines reach each other, on \
                 all ports",
    },
];

pub(super) fn advice(warning: &str) -> &'static str {
    let cause = CAUSES.iter().find(|cause| cause.signs.iter().any(|sign| warning.contains(sign)));
    cause.map_or(
        "NCCL_DEBUG=INFO makes it say more, and --collective grpc does without it",
        |cause| cause.advice,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_warning_gets_the_advice_for_its_own_cause() {
        for (warning, expected) in [
            ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000", "of its own"),
            ("Multiple Ranks are using the same GPU/Partition.", "of its own"),
            ("Error while creating shared memory segment /dev/shm/nccl-x (size 9)", "--shm-size"),
            ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ulimit -l"),
            ("Failed to initialize any NET plugin", "aws-ofi-nccl"),
            ("Cuda failure 101 'invalid device ordinal'", "--gpus-per-task"),
            ("Cuda failure 2 'out of memory'", "--memory-share"),
            (
                "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
                "driver",
            ),
            ("Call to socket failed: Too many open files", "ulimit -n"),
            ("socketProgress: Connection closed by remote peer node2<40112>", "another rank"),
            ("Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
            (
                "socketPollConnect: connect to node2<1> returned No route to host",
                "NCCL_SOCKET_IFNAME",
            ),
            ("Message truncated : received 8 bytes instead of 4", "NCCL_DEBUG"),
            ("", "NCCL_DEBUG"),
        ] {
            assert!(advice(warning).contains(expected), "{warning}: {}", advice(warning));
        }
    }
}
