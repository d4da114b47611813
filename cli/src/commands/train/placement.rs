//! Which rank this process is, from the variables that its launcher sets.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rollcage_model::Device;

/// The variables of one kind of launcher.
struct Launcher {
    /// Set by this launcher alone.
    sign: &'static str,
    rank: &'static str,
    size: &'static str,
    /// The process's number on its machine, and how many are there.
    local: Option<[&'static str; 2]>,
    is_mpi: bool,
}

const fn launcher(rank: &'static str, size: &'static str, local: [&'static str; 2]) -> Launcher {
    Launcher { sign: rank, rank, size, local: Some(local), is_mpi: false }
}

const TORCH: Launcher = launcher("RANK", "WORLD_SIZE", ["LOCAL_RANK", "LOCAL_WORLD_SIZE"]);

/// Those that may run inside others come first.
const LAUNCHERS: [Launcher; 5] = [
    TORCH,
    Launcher {
        is_mpi: true,
        ..launcher(
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        )
    },
    // MPICH's and Intel's mpirun.
    Launcher {
        sign: "MPI_LOCALRANKID",
        is_mpi: true,
        ..launcher("PMI_RANK", "PMI_SIZE", ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"])
    },
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
    Launcher {
        sign: "SLURM_STEP_NUM_TASKS",
        ..launcher(
            "SLURM_PROCID",
            "SLURM_STEP_NUM_TASKS",
            ["SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
        )
    },
    Launcher { sign: "WORLD_SIZE", rank: "JOB_COMPLETION_INDEX", local: None, ..TORCH },
];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Placement {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) local_rank: u32,
    /// The ranks on this machine, if the launcher says.
    local_size: Option<u32>,
    pub(super) is_under_mpirun: bool,
    pub(super) lead_host: Option<String>,
    pub(super) lead_port: Option<u16>,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn number<T: FromStr>(variables: Variables, name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| anyhow!("{name} is `{text}`; set it to a whole number that is in range"))
    };
    variables(name).map(parse).transpose()
}

/// The first of a list such as `gpu[07-09,12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((before, after)) =
        rest.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        let (numbers, after) = after.split_once(']').unwrap_or((after, ""));
        host.extend([before].into_iter().chain(numbers.split([',', '-']).take(1)));
        rest = after;
    }
    host.extend(rest.split(',').take(1));
    host
}

impl Placement {
    pub(super) fn of_this_process() -> Result<Self> {
        Self::read(&|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// This machine alone, with the lead on `port`.
    pub(super) fn local(lead_port: Option<u16>) -> Self {
        Self {
            size: 1,
            local_size: Some(1),
            lead_host: Some("127.0.0.1".into()),
            lead_port,
            ..Default::default()
        }
    }

    fn read(variables: Variables) -> Result<Self> {
        let mut lead_port = number::<u16>(variables, "MASTER_PORT")?;
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| variables(launcher.sign).is_some())
        else {
            return Ok(Self::local(lead_port));
        };
        let Launcher { rank: rank_name, size: size_name, .. } = *launcher;
        let size: u32 = number(variables, size_name)?.with_context(|| {
            format!("{rank_name} is set; set {size_name} too, to the number of processes")
        })?;
        let rank: u32 = number(variables, rank_name)?
            .or((size == 1).then_some(0))
            .with_context(|| format!("{size_name} is {size}; set RANK too, from 0"))?;
        ensure!(
            rank < size,
            "{rank_name} is {rank}; it counts from 0, and must be below {size_name}, which is {size}"
        );

        let (mut local_rank, mut local_size) = (0, Some(1));
        if let Some([rank_name, size_name]) = launcher.local
            && let Some(found) = number(variables, rank_name)?
        {
            // Slurm writes `8(x4)`, and for uneven nodes a list, which says nothing of this one.
            let count = variables(size_name).filter(|text| !text.contains(','));
            (local_rank, local_size) =
                (found, count.and_then(|text| text.split('(').next()?.parse().ok()));
        }
        // torchrun itself listens on the port that it names.
        if variables("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True") {
            lead_port = lead_port.map(|port| port.wrapping_add(1));
        }
        let lead_host = variables("MASTER_ADDR")
            .or((local_size == Some(size)).then(|| "127.0.0.1".into()))
            .or(variables("SLURM_STEP_NODELIST")
                .filter(|_| !launcher.is_mpi)
                .map(|list| first_host(&list)));
        Ok(Self {
            rank,
            size,
            local_rank,
            local_size,
            is_under_mpirun: launcher.is_mpi,
            lead_host,
            lead_port,
        })
    }

    pub(super) fn is_alone_on_its_machine(&self) -> bool {
        self.local_size == Some(1)
    }

    /// The variables of one of the `count` ranks that this process starts in its own place.
    pub(super) fn of_child(&self, index: usize, count: usize) -> Vec<(&'static str, String)> {
        let (rank, size) = (self.rank as usize * count + index, self.size as usize * count);
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", size),
            ("LOCAL_RANK", index),
            ("LOCAL_WORLD_SIZE", count),
        ];
        let mut variables = Vec::from(numbers.map(|(name, number)| (name, number.to_string())));
        variables.extend([
            ("MASTER_ADDR", self.lead_host.clone().unwrap_or_default()),
            ("MASTER_PORT", self.lead_port.map_or(String::new(), |port| port.to_string())),
            ("TORCHELASTIC_USE_AGENT_STORE", String::new()),
        ]);
        variables
    }

    /// This rank's own, of `listed`.
    pub(super) fn pick(&self, listed: &[Device]) -> Result<Device> {
        match listed.get(self.local_rank as usize) {
            Some(&device) if self.local_size.is_none_or(|size| size as usize == listed.len()) => {
                Ok(device)
            }
            _ => bail!(
                "--trainer-devices lists {}, but {} ranks run on this machine; list one device for each",
                listed.len(),
                self.local_size.unwrap_or(self.local_rank + 1)
            ),
        }
    }

    /// With no list, the ranks of a machine take its `gpus` in turn, from `first` on.
    pub(super) fn count_from(&self, first: Device, gpus: u16) -> Result<Device> {
        // A launcher may show each rank its own GPU alone.
        let (Device::Cuda(first), 2..) = (first, gpus) else { return Ok(first) };
        let own = u32::from(first).saturating_add(self.local_rank);
        ensure!(
            own < gpus.into(),
            "rank {} would use cuda:{own}, but this machine has {gpus} GPUs; start fewer ranks on it",
            self.rank
        );
        Ok(Device::Cuda(own as u16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Placement> {
        Placement::read(&|name| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs
                .rfind(|(key, _)| *key == name)
                .map(|(_, value)| value.to_owned())
                .filter(|value| !value.is_empty())
        })
    }

    const SRUN: &str = "SLURM_PROCID=11 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=3 \
        SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_STEP_NODELIST=gpu[07-08] PMI_RANK=11 PMI_SIZE=16";

    #[test]
    fn each_launcher_is_understood_and_the_innermost_counts() {
        let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
        let torchrun = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=70 TORCHELASTIC_USE_AGENT_STORE=True";
        for (variables, numbers, mpi, host, port) in [
            ("", [0, 1, 0], false, Some("127.0.0.1"), None),
            (
                "SLURM_PROCID=0 SLURM_NTASKS=16 JOB_COMPLETION_INDEX=3",
                [0, 1, 0],
                false,
                Some("127.0.0.1"),
                None,
            ),
            (SRUN, [11, 16, 3], false, Some("gpu07"), None),
            (&format!("{SRUN} {open_mpi}"), [1, 2, 1], true, Some("127.0.0.1"), None),
            (&format!("{SRUN} MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4"), [11, 16, 2], true, None, None),
            (&format!("{SRUN} {torchrun}"), [5, 8, 1], false, Some("a"), Some(71)),
            (
                "JOB_COMPLETION_INDEX=2 WORLD_SIZE=4 MASTER_ADDR=pod-0 MASTER_PORT=9",
                [2, 4, 0],
                false,
                Some("pod-0"),
                Some(9),
            ),
        ] {
            let found = read(variables).unwrap();
            assert_eq!([found.rank, found.size, found.local_rank], numbers, "{variables}");
            assert_eq!(
                (found.is_under_mpirun, found.lead_host.as_deref(), found.lead_port),
                (mpi, host, port)
            );
        }
        for (list, host) in
            [("a,b[1-2]", "a"), ("r[2,4]n[01-09]x,b[1]", "r2n01x"), ("solo", "solo")]
        {
            assert_eq!(first_host(list), host);
        }
    }

    #[test]
    fn mistakes_name_the_variable() {
        for (variables, expected) in [
            ("RANK=1", "set WORLD_SIZE too"),
            ("WORLD_SIZE=2", "set RANK too"),
            ("RANK=2 WORLD_SIZE=2", "must be below WORLD_SIZE"),
            ("RANK=-1 WORLD_SIZE=2", "RANK is `-1`"),
            ("MASTER_PORT=70000", "MASTER_PORT is `70000`"),
        ] {
            assert!(read(variables).unwrap_err().to_string().contains(expected), "{variables}");
        }
    }

    #[test]
    fn a_pods_ranks_follow_those_of_the_pods_before_it_and_each_takes_its_own_gpu() {
        let job = "JOB_COMPLETION_INDEX=2 WORLD_SIZE=4 MASTER_ADDR=pod-0";
        let given = read(job).unwrap().of_child(3, 8).into_iter();
        let child =
            read(&given.fold(job.to_owned(), |all, (name, value)| format!("{all} {name}={value}")))
                .unwrap();
        assert_eq!((child.rank, child.size, child.lead_host.as_deref()), (19, 32, Some("pod-0")));

        let listed = Vec::from_iter((4..12).map(Device::Cuda));
        assert_eq!(child.pick(&listed).unwrap(), Device::Cuda(7));
        assert!(child.pick(&listed[..6]).is_err());
        let counted = |first, gpus| child.count_from(first, gpus).ok();
        assert_eq!(counted(Device::Cuda(0), 8), Some(Device::Cuda(3)));
        assert_eq!(counted(Device::Cuda(0), 1), Some(Device::Cuda(0)));
        assert_eq!(
            (counted(Device::Cpu, 8), counted(Device::Cuda(1), 4)),
            (Some(Device::Cpu), None)
        );
    }
}
