"""Keywords of Coiled's, and of other cluster managers, that are no option here.

Those that mean the same as one of ours are aliases, beside the option. For the rest, a refusal
says what to write instead. ``{type}`` stands for the cloud's option that names a machine type.
"""

from __future__ import annotations

_BY_ROLE = "Name the workers' with worker_{type}, the scheduler's with scheduler_{type}, or "
_BY_ROLE += "every VM's with {type}."
_DISK = "Use filesystem_size, which sets the disk of every VM, in GB."
_RAW_DISK = "Use disk_type, or give the cloud's own fields in instance_overrides."
_SSH = "Open the port with extra_ports=[22], limit it with allow_ingress_from, and give a key: "
_SSH += "key_name on EC2, ssh_keys elsewhere."
_NO_SERVICE = "It belongs to Coiled's service. Clusters here run in your own cloud account."
_NONE = "There is nothing like it here."
_CPU = "Use worker_cpu, the fewest cores of a worker's VM, or scheduler_cpu."
_MEMORY = "Use worker_memory, the least memory of a worker's VM, or scheduler_memory."
_THREADS = "Use worker_options={'nthreads': 2}, or calls_per_worker in function()."
_SIDECARS = f"{_NONE} A line of extra_bootstrap can start a container."

ADVICE = {
    # Machines
    "vm_type": _BY_ROLE,
    "vm_types": _BY_ROLE,
    "worker_vm_type": "Use worker_{type}.",
    "scheduler_vm_type": "Use scheduler_{type}.",
    "cpu": _CPU,
    "cores": _CPU,
    "worker_cores": _CPU,
    "memory": _MEMORY,
    "memory_limit": "Use worker_options={'memory_limit': ...}. worker_memory chooses the VM.",
    "gpu": "Use worker_gpu, the number of GPUs on a worker's VM, or scheduler_gpu.",
    "threads_per_worker": _THREADS,
    "nthreads": _THREADS,
    "num_workers": "Use n_workers.",
    "max_workers": "Use a range, such as n_workers=[0, 20].",
    "extra_worker_on_scheduler": "Use worker_on_scheduler. Its worker is not one of n_workers.",
    "compute_purchase_option": "Use spot_policy, which takes the same values.",
    "worker_disk_size": _DISK,
    "scheduler_disk_size": _DISK,
    "worker_disk_throughput": "Use disk_throughput, in MiB/s.",
    "worker_disk_config": _RAW_DISK,
    "scheduler_disk_config": _RAW_DISK,
    "skip_ssd_mount": "Use local_ssd=False.",
    # Place and network
    "cloud": "The class chooses the cloud: EC2Cluster for AWS, GCPCluster for Google Cloud.",
    "use_best_zone": "Leave it out: the zones are tried in order until one has the VMs.",
    "allow_cross_zone": "Use multizone, which spreads the workers over the zones.",
    "capacity_retry_timeout": "Use start_timeout, the longest that a start waits for its VMs.",
    "allow_ssh": _SSH,
    "allow_ssh_from": _SSH,
    "open_extra_ports": "Use extra_ports, which opens them on every VM, the workers' too.",
    "backend_options": "Give each as an option of its own, such as spot_policy or multizone, and "
    "the cloud's raw fields in instance_overrides.",
    # Software
    "software": "There are no hosted environments. Leave it out to get this computer's packages, "
    "or use pip, conda or docker_image.",
    "package_sync_conda_extras": "Use env_vars={'EXTRA_CONDA_PACKAGES': 'gdal proj'}.",
    "package_sync_strict": f"{_NONE} The VMs get your exact versions, and a note names any other.",
    "package_sync_fail_on": f"{_NONE} A package that cannot be installed stops the start, unless "
    "it is in package_sync_ignore.",
    "package_sync_use_uv_installer": "Leave it out: the VMs always install with uv.",
    "ignore_container_entrypoint": f"{_NONE} An entrypoint that does not run the command that it "
    "is given is passed over by itself.",
    "host_setup_script": "Use extra_bootstrap, a list of shell lines. For a file, pass its text.",
    "send_dask_config": "The Dask settings that you have changed are always sent. dask_config "
    "adds to them, or sets one back.",
    "unset_single_threading_variables": f"{_NONE} Set OMP_NUM_THREADS and its kin in env_vars.",
    "credentials_duration_seconds": f"{_NONE} forward_credentials renews tokens before they end.",
    "mount_bucket": f"{_NONE} Read buckets by URL, with s3fs or gcsfs, and forward_credentials.",
    "filestores_to_attach": f"{_NONE} files sends local files to every VM.",
    "scheduler_sidecars": _SIDECARS,
    "worker_sidecars": _SIDECARS,
    "jupyter": "Use `dask-vm notebook`, or Manager.notebook().",
    "allow_spark": _NONE,
    # Ending and showing
    "pause_on_exit": "Call cluster.pause() before Python exits. A paused cluster is kept.",
    "custom_widget": "Use progress.",
    "configure_logging": "Use debug or silence_logs.",
    # coiled.function
    "keepalive": "Use keep_warm in function(), or idle_timeout for a cluster.",
    "local": "Call f.local(...) to run a function here, or pass cloud='local' to function().",
    "extra_kwargs": "Give each as an option of its own.",
    # The service
    **dict.fromkeys(("workspace", "account", "private_to_creator"), _NO_SERVICE),
    **dict.fromkeys(
        ("use_dashboard_https", "dashboard_custom_subdomain"),
        "Leave it out: dashboard_link is a tunnel from this computer, over mutual TLS.",
    ),
}
