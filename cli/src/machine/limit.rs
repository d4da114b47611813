//! The memory that a container or a batch job allows this process.

use std::fs;
use std::path::Path;

/// The least of the limits that apply, if any does. Known on Linux only.
pub(crate) fn memory_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let of_groups = of_control_groups(&groups, Path::new("/sys/fs/cgroup"));
    let of_job = of_slurm(&|name| std::env::var(name).ok());
    of_groups.into_iter().chain(of_job).min()
}

/// `groups` has a line `ID:CONTROLLERS:PATH` for each hierarchy. A group's parents bind it too, and
/// in a container only some of them are to be seen.
fn of_control_groups(groups: &str, mounts: &Path) -> Option<u64> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mounts.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mounts.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // A group with no limit says `max`.
        let limit = |group: &Path| {
            fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit).min()
    };
    groups.lines().filter_map(of_line).min()
}

/// Some clusters enforce a job's memory by polling, with no control group. 0 means the whole node.
fn of_slurm(variable: &dyn Fn(&str) -> Option<String>) -> Option<u64> {
    let number = |name| variable(name)?.parse::<u64>().ok().filter(|&number| number > 0);
    let by_processors = || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(by_processors)?.checked_mul(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mounts = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mounts.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        of_control_groups(groups, mounts.path())
    }

    #[test]
    fn the_tightest_group_counts_in_either_version_and_inside_a_container() {
        assert_eq!(limit("0::/\n", &[("memory.max", "500")]), Some(500));
        assert_eq!(limit("0::/\n", &[("memory.max", "max")]), None);
        let job = [
            ("slurm/job_7/memory.max", "300"),
            ("slurm/job_7/step_0/memory.max", "max"),
            ("slurm/job_8/memory.max", "100"),
        ];
        assert_eq!(limit("0::/slurm/job_7/step_0\n", &job), Some(300));
        // Docker mounts the container's own group as the root, and still shows its whole path.
        let docker = "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/\n";
        assert_eq!(limit(docker, &[("memory/memory.limit_in_bytes", "700")]), Some(700));
    }

    #[test]
    fn slurm_gives_its_limit_for_the_node_or_for_each_processor() {
        let limit = |variables: &[(&str, &str)]| {
            of_slurm(&|name| Some(variables.iter().find(|(key, _)| *key == name)?.1.into()))
        };
        assert_eq!(limit(&[("SLURM_MEM_PER_NODE", "4096")]), Some(4 << 30));
        assert_eq!(
            limit(&[("SLURM_MEM_PER_CPU", "512"), ("SLURM_CPUS_ON_NODE", "4")]),
            Some(2 << 30)
        );
        assert_eq!(limit(&[("SLURM_MEM_PER_NODE", "0")]), None);
    }
}
